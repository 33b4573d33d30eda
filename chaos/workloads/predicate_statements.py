"""Makes up statements that search a range of an ordering, or that move rows through such ranges.

Each has only one right result in a given state, so that a replay can check it.
"""

import json
from collections.abc import Iterator
from random import Random

from quorlite.chaos.workloads.attempts import Json, put, search_strategy, sql
from quorlite.chaos.workloads.indexed_tables import KEYS, OWNERS, Ordering, Row

LIMITS = (1, 1, 2, 3, 7)
FORMS = 3


class Statements:
    """Makes up the statements for one ordering."""

    def __init__(
        self, space: str, ordering: Ordering, random: Random, numbers: Iterator[int]
    ) -> None:
        self.ordering = ordering
        self.table = ordering.table
        self.view = f"{space}_view_of_{self.table.name}"
        self._owners = f"{space}_owners"
        self._random = random
        self._numbers = numbers
        # As in an application, a few texts come again and again with other parameters. Each of
        # these seeds makes the choices that decide one text.
        self._forms = [random.getrandbits(32) for _ in range(FORMS)]
        # These values put a row at an end of the latest range.
        self._aim: Row = {}

    def rows(self, locking: str = "") -> Json:
        """Return a query for the whole rows of a range, or for the first few of them."""
        form = self._form("rows")
        source = form.choice((self.table.name, self.table.name, self.view))
        where, params = self._range(form)
        first = self._first(form) if form.random() < 0.5 else ""
        return self._sql(f"SELECT * FROM {source} WHERE {where}{first}{locking}", params)

    def query(self) -> Json:
        """Return a query of any form over a range."""
        if self._random.random() < 0.4:
            return self.rows()
        table, owners, term = self.table, self._owners, self.ordering.term
        where, params = self._range(form := self._form("query"))
        found, key = f"FROM {table.name} WHERE {where}", ", ".join(table.key)
        # Names that differ only in case tie, so either may be the least.
        extreme = f"{form.choice(('min', 'max'))}({term})"
        level = f"(SELECT level FROM {owners} WHERE number = {table.owner})"
        joined = f"JOIN {owners} ON number = {table.owner}"
        choices = (
            f"SELECT lower({extreme}) {found}" if "NOCASE" in term else f"SELECT {extreme} {found}",
            f"SELECT EXISTS (SELECT 1 {found})",
            f"SELECT count(*), sum({table.note}) {found}",
            f"SELECT {key}, {level} {found}{self._first(form)}",
            f"SELECT * FROM {table.name} {joined} WHERE {where}",
            f"SELECT * FROM (SELECT * {found}{self._first(form)}) {joined} ORDER BY {key}",
            f"SELECT * FROM {owners} WHERE EXISTS (SELECT 1 {found} AND {table.owner} = number)",
        )
        return self._sql(form.choice(choices), params)

    def write_by_key(self, seen: list[Json] | None = None) -> Json:
        """Return an update or a delete of one row: the one that was `seen`, or else any."""
        row = self._row() | dict(zip(self.table.key, seen or (), strict=False))
        if self._random.random() < 0.75:
            return self._update(row, self._random.random() < 0.7)
        if self.table.name == "kv" and self._random.random() < 0.7:
            return {"op": "delete", "key": row["key"]}
        return self._by_key(f"DELETE FROM {self.table.name}", [], row)

    def phantom(self) -> Json:
        """Return a write that puts a row at an end of the latest range, or just outside it."""
        row = self._row(aim=self._aim)
        if self.ordering.index and self._random.random() < 0.8:
            return self._update(row, moves=True)
        return self._insert([row])

    def insert(self, count: int = 1) -> Json:
        """Return an insert, which skips or replaces the rows that exist."""
        return self._insert([self._row(key) for key in self._random.sample(range(KEYS), count)])

    def write_by_predicate(self) -> Json:
        """Return a write whose rows, or whose condition, come from a search of a range."""
        table, key = self.table.name, ", ".join(self.table.key)
        form, row = self._form("write"), self._row()
        where, params = self._range(form)
        changes, values = self._changes(row, moves=form.random() < 0.7)
        found = f"FROM {table} WHERE {where}"
        first = f"({key}) IN (SELECT {key} {found}{self._first(form)})"
        if_few = f"SELECT {', '.join('?' * len(row))} WHERE (SELECT count(*) {found}) < 5"
        summary = f"(SELECT total({self.table.note}) {found})"
        choices: list[tuple[str, list[Json]]] = [
            (f"UPDATE {table} SET {changes} WHERE {where}", [*values, *params]),
            (f"UPDATE {table} SET {changes} WHERE {first} RETURNING *", [*values, *params]),
            (f"DELETE FROM {table} WHERE {first} RETURNING *", params),
            (f"DELETE {found} AND {self.table.note} % 3 = 0", params),
            (f"REPLACE INTO {table} {if_few}", [*row.values(), *params]),
            (
                f"UPDATE {self._owners} SET level = {summary} WHERE number = ?",
                [*params, self._random.choice(OWNERS)],
            ),
        ]
        return self._sql(*form.choice(choices))

    def write_in_bulk(self) -> Json:
        """Return a write of many rows, which no index helps to find."""
        table, (changes, values) = self.table, self._changes(self._row())
        some, rest = f"{table.note} % 4 = ?", self._random.randrange(4)
        update = self._sql(f"UPDATE {table.name} SET {changes} WHERE {some}", [*values, rest])
        delete = self._sql(f"DELETE FROM {table.name} WHERE {some}", [rest])
        return self._random.choice((update, update, delete, self.insert(8), self.insert(8)))

    def _form(self, kind: str) -> Random:
        return Random(f"{kind} {self._random.choice(self._forms)}")

    def _range(self, form: Random) -> tuple[str, list[Json]]:
        """Return a condition that the ordering can search, with its parameters."""
        ordering, random, term = self.ordering, self._random, self.ordering.term
        # Wide ranges leave few rows outside them that could enter, and hold up everyone else.
        low, width = random.randrange(len(ordering.bounds)), random.choice((2, 3, 3, 4, 10))
        ends = [ordering.bounds[low], ordering.bounds[low : low + width][-1]]
        choices: list[tuple[str, list[Json]]] = [
            (f"{term} = ?", ends[:1]),
            (f"{term} IN (?, ?)", ends),
            (f"{term} BETWEEN ? AND ?", ends),
            (f"{term} >= ? AND {term} < ?", ends),
            (f"{term} > ? AND {term} <= ?", ends),
        ]
        # Other workloads' keys lie on both sides of these.
        if self.table.name != "kv" and form.random() < 0.5:
            choices += [
                (f"{term} >= ?", ends[:1]),
                (f"{term} < ?", ends[1:]),
                (f"({term} IS NULL OR {term} = ?)", ends[1:]),
                ("1", []),
            ]
        where, params = form.choice(choices)
        self._aim = {ordering.column: random.choice(params or ends)}
        if ordering.leading:
            self._aim[ordering.leading] = owner = random.choice(OWNERS)
            where, params = f"{ordering.leading} = ? AND {where}", [owner, *params]
        if ordering.state:
            self._aim["state"] = ordering.state
            where += f" AND state = '{ordering.state}'"
        # The rows that this rejects were read all the same, and a write can make them count.
        if form.random() < 0.2:
            where += f" AND {self.table.note} % 2 = 0"
        return where, params

    def _first(self, form: Random) -> str:
        """Return the clauses that take the first few rows from either end of a range."""
        backwards = form.random() < 0.4
        terms = {self.ordering.term: backwards != self.ordering.descending}
        terms = terms | {column: backwards for column in self.table.key if column not in terms}
        order = ", ".join(term + " DESC" * descending for term, descending in terms.items())
        return f" ORDER BY {order} LIMIT {form.choice(LIMITS)}"

    def _insert(self, rows: list[Row]) -> Json:
        marks = ", ".join([f"({', '.join('?' * len(rows[0]))})"] * len(rows))
        verb = self._random.choice(("INSERT OR IGNORE", "REPLACE"))
        values = [value for row in rows for value in row.values()]
        return self._sql(f"{verb} INTO {self.table.name} VALUES {marks}", values)

    def _update(self, row: Row, moves: bool) -> Json:
        if self.table.name == "kv" and self._random.random() < 0.7:
            return put(row["key"], json.loads(row["value"]))
        changes, values = self._changes(row, moves)
        return self._by_key(f"UPDATE {self.table.name} SET {changes}", values, row)

    def _by_key(self, statement: str, values: list[Json], row: Row) -> Json:
        named = " AND ".join(f"{column} = ?" for column in self.table.key)
        return sql(f"{statement} WHERE {named}", *values, *(row[c] for c in self.table.key))

    def _changes(self, row: Row, moves: bool = True) -> tuple[str, list[Json]]:
        """Return a SET clause for a row's last column, and if it `moves`, for its indexed ones."""
        ordering = self.ordering
        indexed = (ordering.column, ordering.leading, ordering.state and "state") if moves else ()
        *others, last = (column for column in row if column not in self.table.key)
        columns = [*(column for column in others if column in indexed), last]
        return ", ".join(f"{name} = ?" for name in columns), [row[name] for name in columns]

    def _row(self, key: int | None = None, aim: Row | None = None) -> Row:
        key = self._random.randrange(KEYS) if key is None else key
        return self.table.row(key, next(self._numbers), aim or {})

    def _sql(self, text: str, params: list[Json]) -> Json:
        return sql(text, *params, strategy=search_strategy(self._random))
