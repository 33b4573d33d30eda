"""Random writes and changes of schema."""

from random_queries import QueryMaker, terms_of
from random_schemas import check_of, column_definition, create_index, values_clause

CONFLICT_CLAUSES = (
    "",
    "",
    "",
    " OR IGNORE",
    " OR IGNORE",
    " OR REPLACE",
    " OR REPLACE",
    " OR FAIL",
)


class WriteMaker(QueryMaker):
    def write(self, table):
        make = self.dice.pick((self._insert,) * 4 + (self._update,) * 4 + (self._delete,))
        sql = make(table)
        # Without RETURNING, SQLite may change rows as it finds them, in the order of any index.
        # That order is left open, and shows in conflicts and in subqueries.
        order_shows = sql.startswith("UPDATE") or (sql.startswith("DELETE") and "SELECT" in sql)
        if order_shows or self.dice.chance(0.3):
            returned = self.dice.pick(("*", self.dice.pick(table.columns).name + " || 'r'"))
            sql += f" RETURNING {returned}"
        return sql

    def _insert(self, table):
        dice = self.dice
        columns = [column for column in table.stored if column.is_rowid or dice.chance(0.85)]
        columns = dice.random.sample(columns, len(columns)) or table.stored
        if dice.chance(0.6):
            source = values_clause(dice, columns, dice.between(1, 5))
        else:
            query = self.query(width=len(columns))
            values = [_settable(column, f"r{n}") for n, column in enumerate(columns)]
            order = ", ".join(f"quote(r{n}) COLLATE BINARY" for n in range(len(columns)))
            source = f"SELECT {', '.join(values)} FROM ({query.sql}) ORDER BY {order} LIMIT 8"
        verb = dice.pick(("REPLACE", *(f"INSERT{clause}" for clause in CONFLICT_CLAUSES)))
        names = ", ".join(column.name for column in columns)
        sql = f"{verb} INTO {table.name} ({names}) {source}"
        if dice.chance(0.4):
            scope = terms_of(table, table.name) + terms_of(table, "excluded")
            targets = [f"({unique}) " for unique in table.uniques if dice.chance(0.5)]
            for target in targets or [""]:
                action = f"UPDATE SET {self._assignments(table, scope)}"
                action += dice.maybe(0.3, f" WHERE {self.condition(scope)}")
                sql += f" ON CONFLICT {target}DO {'NOTHING' if dice.chance(0.25) else action}"
        return sql

    def _update(self, table):
        dice = self.dice
        scope, joined, conditions = terms_of(table, table.name), "", []
        if dice.chance(0.25):
            source, columns = self.source()
            joined, conditions = f" FROM {source}", [self.equality(scope, columns)]
            conditions += [self.condition(columns)] * dice.chance(0.5)
            # Which of several partners gives the new value is left open, so they must all agree.
            partner, own = dice.pick(columns), dice.pick(scope)
            if dice.chance(0.5):
                conditions[0] = (
                    f"{partner.sql} = {own.sql} AND quote({partner.sql}) = quote({own.sql})"
                )
                scope += [partner] * 3
        head = f"UPDATE{dice.pick(CONFLICT_CLAUSES)} {table.name}"
        return (
            f"{head} SET {self._assignments(table, scope)}{joined}{self._where(table, conditions)}"
        )

    def _delete(self, table):
        return f"DELETE FROM {table.name}{self._where(table, [])}"

    def _assignments(self, table, scope):
        dice = self.dice
        assignments = []
        for column in dice.some(table.stored, 2):
            options = (dice.value_for(column), f"{table.name}.{column.name} + 1")
            value = self.expression(scope).sql if dice.chance(0.5) else dice.pick(options)
            assignments.append(f"{column.name} = {value}")
        return ", ".join(assignments)

    def _where(self, table, conditions):
        dice, scope = self.dice, terms_of(table, table.name)
        if table.uniques and dice.chance(0.3):
            keyed = dice.pick(table.uniques).split(", ")
            for column in (column for column in table.columns if column.name in keyed):
                listed = ", ".join(dice.value_for(column) for _ in range(dice.between(1, 8)))
                conditions.append(f"{table.name}.{column.name} IN ({listed})")
        elif dice.chance(0.9):
            conditions.append(self.condition(scope))
        return f" WHERE {' AND '.join(conditions)}" if conditions else ""


def _settable(column, value):
    return f"ifnull(CAST({value} AS INTEGER) % 50, 7)" if column.is_rowid else value


def alteration(dice, table, number):
    """A statement, and a function that brings `table` up to date if the statement succeeds."""
    column, altering = dice.pick(table.columns[1:] or table.columns), f"ALTER TABLE {table.name}"
    kind = dice.between(0, 12)
    if kind <= 1:
        added, definition = column_definition(dice, f"n{number}", table.types)
        return f"{altering} ADD COLUMN {definition}", lambda: table.columns.append(added)
    # A column of the shard key cannot be dropped, and SQLite has no such rule to compare with.
    if kind == 2 and column.name[0] in "cdeng":
        return f"{altering} DROP COLUMN {column.name}", lambda: table.columns.remove(column)
    if kind == 3:
        name = f"{column.name[0]}{number}"
        sql = f"{altering} RENAME COLUMN {column.name} TO {name}"
        return sql, lambda: setattr(column, "name", name)
    if kind == 4:
        return f"{altering} RENAME TO u{number}", lambda: setattr(table, "name", f"u{number}")
    if kind == 5:
        return f"DROP INDEX IF EXISTS i{dice.between(0, 2)}", lambda: None
    if kind == 6:
        action = dice.pick(("SET", "SET", "DROP"))
        return (
            f"{altering} ALTER {dice.maybe(0.5, 'COLUMN ')}{column.name} {action} NOT NULL",
            lambda: None,
        )
    if kind == 7:
        named = dice.maybe(0.7, f"CONSTRAINT k{dice.between(0, 1)} ")
        return f"{altering} ADD {named}CHECK ({check_of(dice, column.name)})", lambda: None
    if kind == 8:
        return f"{altering} DROP CONSTRAINT k{dice.between(0, 1)}", lambda: None
    if kind == 9:
        return f"REINDEX {dice.pick(('', table.name, 'nocase'))}", lambda: None
    return create_index(dice, table, f"i{dice.between(0, 4)}"), lambda: None


def risky_column(dice, table, name):
    """An added column that SQLite refuses over some rows, or accepts and then fails on."""
    declared = dice.pick(("ANY", "ANY", "INT", "TEXT", "BLOB")) if "ANY" in table.types else ""
    if declared and dice.chance(0.5):
        return f"ALTER TABLE {table.name} ADD {name} {declared} DEFAULT {dice.literal()}"
    expression = dice.pick(("json_extract({}, '$.k')", "json(coalesce({}, 1))"))
    constraint = dice.maybe(0.2, dice.pick((" NOT NULL", f" CHECK ({name} IS NOT 2)")))
    source = expression.format(dice.pick(table.stored).name)
    return f"ALTER TABLE {table.name} ADD {name} {declared} AS ({source}){constraint}"


def mending(dice, table):
    """A write whose outcome does not hang on which rows SQLite works a generated column out for."""
    column, tested = dice.pick(table.stored), dice.pick(table.stored)
    where = f"WHERE {tested.name} {dice.pick(('IS', 'IS', '>', '<>'))} {dice.value_for(tested)}"
    update = f"UPDATE {table.name} SET {column.name} = {dice.value_for(column)}"
    names = ", ".join(each.name for each in table.stored)
    insert = f"INTO {table.name} ({names}) {values_clause(dice, table.stored, 1)}"
    write = dice.pick(
        (
            f"DELETE FROM {table.name} {where}",
            f"{update} {where}",
            f"{update} {where}",
            f"{dice.pick(('INSERT', 'REPLACE'))} {insert}",
            f"INSERT {insert} ON CONFLICT DO {update.replace(f' {table.name} ', ' ')}",
        )
    )
    return f"{write} RETURNING {tested.name}"
