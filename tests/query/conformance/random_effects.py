"""Random foreign keys, triggers and writes that set them off.

SQLite takes the rows of a write that has triggers in the order of their keys, and every query here
is an aggregate or is sorted. So the order of all effects is defined, and the table `log` shows it.
"""

from random_schemas import SURVIVING_PLACEMENTS

TABLES = ("t0", "t1", "t2")
COLUMNS = ("id", "a", "b", "c")
ACTIONS = ("NO ACTION", "RESTRICT", "CASCADE", "CASCADE", "CASCADE", "SET NULL", "SET DEFAULT")
CONFLICTS = ("", "", "", "", " OR IGNORE", " OR REPLACE", " OR FAIL")
EVENTS = ("INSERT", "UPDATE", "DELETE")
KEYS = (
    ("id INTEGER PRIMARY KEY", ""),
    ("id INTEGER PRIMARY KEY", ""),
    ("id INT PRIMARY KEY", ""),
    ("id INTEGER PRIMARY KEY", "WITHOUT ROWID"),
    ("id TEXT PRIMARY KEY", "WITHOUT ROWID"),
)
# Each is a child's columns, and the parent's.
REFERENCES = (("a", ""), ("a", "(id)"), ("b", ""), ("c", "(id)"), ("a, b", "(id, c)"))


class EffectMaker:
    def __init__(self, dice):
        self.dice = dice

    def schema(self):
        dice = self.dice
        yield "CREATE TABLE log (n INTEGER PRIMARY KEY, what)"
        for name in TABLES:
            yield self._table(name)
            yield f"CREATE UNIQUE INDEX {name}_key ON {name} (c, id)"
            for column in ("a", "b", "abs(c)"):
                yield from [f"CREATE INDEX '{name} {column}' ON {name} ({column})"] * dice.chance(
                    0.6
                )
        yield f"CREATE VIEW v AS SELECT id, a, b, c FROM {dice.pick(TABLES)} WHERE c IS NOT 0"

    def fill(self, table):
        """Every id gets a row, so that any reference that is made here holds."""
        rows = (f"({n}, {self._small()}, {self._small()}, {self._small()})" for n in range(1, 7))
        return f"INSERT INTO {table} (id, a, b, c) VALUES {', '.join(rows)}"

    def triggers(self):
        dice = self.dice
        moments = [(dice.pick(TABLES), dice.pick(EVENTS)) for _ in range(dice.between(0, 8))]
        moments += [("v", event) for event in EVENTS]
        return [self._trigger(number, *moment) for number, moment in enumerate(moments)]

    def _trigger(self, number, table, event):
        dice = self.dice
        timing = "INSTEAD OF" if table == "v" else dice.pick(("BEFORE", "AFTER", "AFTER"))
        rows = {"INSERT": ["NEW"], "UPDATE": ["NEW", "OLD"], "DELETE": ["OLD"]}[event]
        scope = [f"{row}.{column}" for row in rows for column in COLUMNS]
        event += dice.maybe(0.3 * (event == "UPDATE" and table != "v"), f" OF {dice.pick(COLUMNS)}")
        when = dice.maybe(0.4, f" WHEN {self._condition(scope, scope)}")
        # What a row becomes is undefined if a BEFORE trigger changes it.
        others = [each for each in TABLES if timing != "BEFORE" or each != table]
        body = [self._step(number, scope, others) for _ in range(dice.between(1, 3))]
        head = f"CREATE TRIGGER g{number} {timing} {event} ON {table}{when}"
        return f"{head} BEGIN {'; '.join(body)}; END"

    def write(self, scope=(), tables=(*TABLES * 3, "v")):
        dice, table = self.dice, self.dice.pick(tables)
        own = [f"{table}.{column}" for column in COLUMNS]
        # A view's rows come in any order.
        picked = f"id = {self._value(scope)}" if table == "v" else self._condition(own, scope)
        kind = dice.pick(("insert", "insert", "update", "update", "delete"))
        if kind == "delete":
            return f"DELETE FROM {table} WHERE {picked}"
        sets = ", ".join(f"{c} = {self._set(c, [*own, *scope])}" for c in dice.some(COLUMNS, 2))
        if kind == "update":
            return f"UPDATE{dice.pick(CONFLICTS)} {table} SET {sets} WHERE {picked}"
        if dice.chance(0.7):
            rows = (
                ", ".join(self._set(c, scope) for c in COLUMNS) for _ in range(dice.between(1, 2))
            )
            source = "VALUES " + ", ".join(f"({row})" for row in rows)
        else:
            where = self._condition([f"s.{column}" for column in COLUMNS], scope)
            source = f"SELECT id + 3, a, b, c FROM {dice.pick(TABLES)} s WHERE {where} ORDER BY id"
        upsert = dice.maybe(0.2 * (table != "v"), f" ON CONFLICT (id) DO UPDATE SET {sets}")
        verb = f"INSERT{dice.pick(CONFLICTS)}"
        # Without RETURNING, SQLite may read later rows' values after an earlier row's cascade.
        cascades = "REPLACE" in verb or upsert
        returning = " RETURNING b" * bool(cascades and not scope and table != "v")
        return f"{verb} INTO {table} (id, a, b, c) {source}{upsert}{returning}"

    def _table(self, name):
        dice = self.dice
        key, ending = dice.pick(KEYS)
        types = ("INT", "INT", "INT", "TEXT", "")
        parts = [key, *(f"{c} {dice.pick(types)} DEFAULT {self._small()}" for c in COLUMNS[1:])]
        parts += [f"g AS (a + 1) {dice.pick(('STORED', 'VIRTUAL'))}"] * dice.chance(0.2)
        parts += ["CHECK (b IS NOT 8)"] * dice.chance(0.3)
        for columns, referred in dice.some(REFERENCES, 2) * dice.chance(0.8):
            parts.append(
                f"FOREIGN KEY ({columns}) REFERENCES {dice.pick(TABLES)} {referred} "
                f"ON DELETE {dice.pick(ACTIONS)} ON UPDATE {dice.pick(ACTIONS)}"
                + dice.maybe(0.25, " DEFERRABLE INITIALLY DEFERRED")
            )
        option = dice.pick(("shard_key = 'c'", *SURVIVING_PLACEMENTS))
        return f"CREATE TABLE {name} ({', '.join(parts)}) {ending}" + dice.maybe(
            0.4, f" WITH ({option})"
        )

    def _step(self, number, scope, tables):
        dice = self.dice
        if dice.chance(0.4):
            return (
                f"INSERT INTO log (what) VALUES ('{number} ' || quote({self._value(scope, 0.6)}))"
            )
        if dice.chance(0.2):
            how = dice.pick(("IGNORE", "ABORT, 'no'", "FAIL, 'not quite'"))
            return f"SELECT RAISE({how}) WHERE {dice.pick(scope)} = {self._small()}"
        return self.write(scope, tables)

    def _small(self):
        return str(self.dice.between(1, 6))

    def _set(self, column, scope):
        """Never a NULL id: which one a row is then given is the cluster's own choice."""
        value = self._value(scope)
        return f"ifnull({value}, 9)" if column == "id" else value

    def _value(self, scope, subquery=0.12):
        dice = self.dice
        if dice.chance(subquery):
            inner = [f"q.{column}" for column in COLUMNS]
            shown = dice.pick(("count(*)", "max(q.id)", "min(q.a)", "sum(q.c) % 9"))
            source = dice.pick((*TABLES * 2, "v"))
            return f"(SELECT {shown} FROM {source} q WHERE {self._condition(inner, scope, 0)})"
        if scope and dice.chance(0.6):
            return dice.pick(scope) + dice.maybe(0.25, " + 1")
        return dice.pick(("NULL", str(dice.between(1, 9)), *[self._small()] * 6))

    def _condition(self, own, scope, subquery=0.12):
        dice = self.dice
        column = dice.pick((own[0], *own))
        if dice.chance(subquery * 2):
            listed = f"SELECT {dice.pick(COLUMNS)} FROM {dice.pick(TABLES)}"
            return f"{column} {dice.maybe(0.3, 'NOT ')}IN ({listed})"
        if column.endswith(".c") and dice.chance(0.5):
            column = f"abs({column})"
        return (
            f"{column} {dice.pick(('=', '=', '=', '>', 'IS NOT'))} {self._value(scope, subquery)}"
        )
