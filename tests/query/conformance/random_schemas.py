"""Random tables, indexes and rows, drawn from few values so that joins and conflicts are common."""

from dataclasses import dataclass, field

TYPES = ("INTEGER", "INTEGER", "INT", "TEXT", "TEXT", "VARCHAR(9)", "REAL", "NUMERIC", "BLOB", "")
# With other types, SQLite can ignore a row for its NULL where a cluster refuses it for its type.
STRICT_TYPES = ("ANY",)
COLLATIONS = ("NOCASE", "BINARY", "RTRIM")
# Reals are exact in binary, so that a sum does not depend on the order of adding.
NUMBERS = ("0", "1", "1", "2", "2", "3", "4", "5", "-1", "1.0", "2.0", "2.5")
TEXTS = ("'1'", "'2'", "'1.0'", "'02'", "'a'", "'A'", "'a '", "'b'", "'B'", "''", "'é'", "'[1,2]'")
RARE = ("x''", "x'61'", "x'31'", "'{\"k\":1}'", "' 1'", "'É'", "'it''s'")
HUGE = ("9007199254740993", "9007199254740992.0", "9223372036854775807", "9e999", "-9e999")
SURVIVING_PLACEMENTS = ("replicas = 'all'", "nodes = 'n1,n2,n3'", "nodes = 'n2,n3,n4,n5'")
FRAGILE_PLACEMENTS = ("replicas = 1", "nodes = 'n2'", "nodes = 'n4,n5', replicas = 1")


@dataclass
class Column:
    name: str
    # Whether values that compare equal are identical, unlike 1 and 1.0, or 'a' and 'A' in NOCASE.
    plain: bool = False
    is_rowid: bool = False
    generated: bool = False


@dataclass
class Table:
    name: str
    columns: list[Column]
    uniques: list[str] = field(default_factory=list)
    types: tuple[str, ...] = TYPES

    @property
    def stored(self):
        return [column for column in self.columns if not column.generated]


class Dice:
    def __init__(self, random):
        self.random = random
        self.pick = random.choice
        self.between = random.randint
        self.huge = self.chance(0.2)

    def chance(self, probability):
        return self.random.random() < probability

    def maybe(self, probability, text):
        return text if self.chance(probability) else ""

    def some(self, options, most):
        return self.random.sample(options, self.between(1, min(most, len(options))))

    def literal(self):
        kinds = (NUMBERS, TEXTS, ("NULL",), RARE, HUGE)
        return self.pick(self.random.choices(kinds, (10, 7, 2, 1, 2 * self.huge))[0])

    def value_for(self, column):
        """Never a NULL rowid: which id a row is then given is the cluster's own choice."""
        if column.is_rowid or (column.name == "id" and self.chance(0.7)):
            number = self.between(-1, self.pick((6, 50)))
            return self.pick(("{}", "{}", "{}", "'{}'", "{}.0")).format(number)
        return self.literal()


def column_definition(dice, name, types):
    declared = dice.pick(types)
    collation = dice.maybe(0.3, f" COLLATE {dice.pick(COLLATIONS)}")
    sql = f"{name} {declared}{collation}{dice.maybe(0.2, f' DEFAULT {dice.literal()}')}"
    sql += dice.maybe(0.08, " NOT NULL" + _on_conflict(dice))
    sql += dice.maybe(0.12, f" CHECK ({check_of(dice, name)})")
    return Column(name, declared not in ("BLOB", "", "ANY") and not collation), sql


def check_of(dice, name):
    """`today()` changes as a test goes on, so rows that passed come to fail."""
    return f"{name} IS NOT {dice.pick(('3', 'today()', 'today()'))}"


def _on_conflict(dice):
    return dice.maybe(0.15, f" ON CONFLICT {dice.pick(('IGNORE', 'REPLACE'))}")


def _index_terms(dice, names):
    return ", ".join(
        name + dice.maybe(0.15, f" COLLATE {dice.pick(COLLATIONS)}") + dice.maybe(0.15, " DESC")
        for name in names
    )


def create_table(dice, name, placements, strict_share=0.07):
    strict = dice.chance(strict_share)
    names = ["id", "a", "b", *dice.some(["c", "d", "e"], 2)]
    types = STRICT_TYPES if strict else TYPES
    defined = [column_definition(dice, n, types) for n in names]
    table = Table(name, [column for column, _ in defined], types=types)
    parts, endings = [sql for _, sql in defined], ["STRICT"] * strict
    if dice.chance(0.12):
        expression = dice.pick(("a || b", "lower(a)", "b + 1"))
        parts.append(f"g {'ANY' * strict} AS ({expression}) {dice.pick(('STORED', 'VIRTUAL'))}")
        table.columns.append(Column("g", generated=True))
    kind = dice.pick(("rowid", "rowid", "none", "single", "composite"))
    if kind == "rowid":
        parts[0] = f"id INTEGER PRIMARY KEY{_on_conflict(dice)}{dice.maybe(0.1, ' AUTOINCREMENT')}"
        table.columns[0] = Column("id", plain=True, is_rowid=True)
        table.uniques.append("id")
    elif kind != "none":
        key = ["id"] if kind == "single" else dice.random.sample(["id", dice.pick(names[1:])], 2)
        parts[0] = parts[0].replace("id INTEGER", "id INT")
        parts.append(f"PRIMARY KEY ({_index_terms(dice, key)}){_on_conflict(dice)}")
        endings += ["WITHOUT ROWID"] * dice.chance(0.4)
        table.uniques.append(", ".join(key))
    if dice.chance(0.35):
        unique = dice.some([column.name for column in table.columns[1:]], 2)
        parts.append(f"UNIQUE ({_index_terms(dice, unique)}){_on_conflict(dice)}")
        table.uniques.append(", ".join(unique))
    options = [f"shard_key = '{','.join(dice.some(names[:3], 2))}'"] * dice.chance(0.35)
    options += [dice.pick(placements)] * dice.chance(0.4)
    placing = f" WITH ({', '.join(options)})" if options else ""
    return table, f"CREATE TABLE {name} ({', '.join(parts)}) {', '.join(endings)}{placing}"


def create_index(dice, table, name):
    names = [column.name for column in table.columns]
    terms = dice.some(names, 2)
    if dice.chance(0.2):
        terms[0] = dice.pick(("lower({})", "({} || 'x')", "length({})")).format(terms[0])
    partial = dice.maybe(0.2, f" WHERE {dice.pick(names)} > 1")
    unique = dice.maybe(0.4, "UNIQUE ")
    return f"CREATE {unique}INDEX {name} ON {table.name} ({_index_terms(dice, terms)}){partial}"


def values_clause(dice, columns, count):
    rows = (", ".join(map(dice.value_for, columns)) for _ in range(count))
    return "VALUES " + ", ".join(f"({row})" for row in rows)


def fill(dice, table):
    """In several statements, so that one which is refused does not leave the table empty."""
    size = dice.pick((2, 3, 4, 5, 6, 12))
    for _ in range(0 if dice.chance(0.04) else 4):
        yield f"INSERT OR IGNORE INTO {table.name} {values_clause(dice, table.stored, size)}"


def fill_kv(dice):
    keys = dice.some(["1", "2", "a", "A", "b", "1.0", "é", "a "], 8)
    documents = ("1", "2", "2.5", '"a"', "null", "[1,2]", '{"k":1}', '{"k":"a"}')
    return "INSERT INTO kv VALUES " + ", ".join(f"('{k}', '{dice.pick(documents)}')" for k in keys)
