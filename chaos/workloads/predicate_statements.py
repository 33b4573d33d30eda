"""Makes up statements that search a range of an ordering, or that move rows through such ranges.

Each has only one right result in a given state, so that a replay can check it.
"""

import json
from collections.abc import Iterator
from random import Random
from typing import get_args

from quorlite.chaos.workloads.attempts import Json, put, sql
from quorlite.chaos.workloads.indexed_tables import KEYS, OWNERS, Ordering, Row
from quorlite.protocol.answers.plan import Strategy

LIMITS = (1, 1, 2, 3, 7)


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

    def rows(self, locking: str = "") -> Json:
        """Return a query for the whole rows of a range, or for the first few of them."""
        source = self._random.choice((self.table.name, self.table.name, self.view))
        where, params = self._range()
        first = self._first() if self._random.random() < 0.5 else ""
        return self._sql(f"SELECT * FROM {source} WHERE {where}{first}{locking}", params)

    def query(self) -> Json:
        """Return a query of any form over a range."""
        if self._random.random() < 0.4:
            return self.rows()
        table, owners, term = self.table, self._owners, self.ordering.term
        where, params = self._range()
        found, key = f"FROM {table.name} WHERE {where}", ", ".join(table.key)
        # Names that differ only in case tie, so either may be the least.
        extreme = f"{self._random.choice(('min', 'max'))}({term})"
        level = f"(SELECT level FROM {owners} WHERE number = {table.owner})"
        joined = f"JOIN {owners} ON number = {table.owner}"
        forms = (
            f"SELECT lower({extreme}) {found}" if "NOCASE" in term else f"SELECT {extreme} {found}",
            f"SELECT EXISTS (SELECT 1 {found})",
            f"SELECT count(*), sum({table.note}) {found}",
            f"SELECT {key}, {level} {found}{self._first()}",
            f"SELECT * FROM {table.name} {joined} WHERE {where}",
            f"SELECT * FROM (SELECT * {found}{self._first()}) {joined} ORDER BY {key}",
            f"SELECT * FROM {owners} WHERE EXISTS (SELECT 1 {found} AND {table.owner} = number)",
        )
        return self._sql(self._random.choice(forms), params)

    def write_by_key(self, seen: list[Json] | None = None) -> Json:
        """Return a write of one row: the one that was `seen`, or else any."""
        table, row, random = self.table, self._row(), self._random
        key = seen[: len(table.key)] if seen else [row[column] for column in table.key]
        named = " AND ".join(f"{column} = ?" for column in table.key)
        changes, values = self._changes()
        if table.name == "kv" and random.random() < 0.7:
            deletes = random.random() < 0.2
            return (
                {"op": "delete", "key": key[0]}
                if deletes
                else put(key[0], json.loads(row["value"]))
            )
        update = self._sql(f"UPDATE {table.name} SET {changes} WHERE {named}", [*values, *key])
        delete = self._sql(f"DELETE FROM {table.name} WHERE {named}", key)
        return random.choice((update, update, update, delete, *(() if seen else (self.insert(),))))

    def insert(self, count: int = 1) -> Json:
        """Return an insert, which skips or replaces the rows that exist."""
        rows = [self._row(key) for key in self._random.sample(range(KEYS), count)]
        marks = ", ".join([f"({', '.join('?' * len(rows[0]))})"] * count)
        verb = self._random.choice(("INSERT OR IGNORE", "REPLACE"))
        values = [value for row in rows for value in row.values()]
        return self._sql(f"{verb} INTO {self.table.name} VALUES {marks}", values)

    def write_by_predicate(self) -> Json:
        """Return a write whose rows, or whose condition, come from a search of a range."""
        table, key = self.table.name, ", ".join(self.table.key)
        (where, params), (changes, values), row = self._range(), self._changes(), self._row()
        found = f"FROM {table} WHERE {where}"
        first = f"({key}) IN (SELECT {key} {found}{self._first()})"
        if_few = f"SELECT {', '.join('?' * len(row))} WHERE (SELECT count(*) {found}) < 5"
        summary = f"(SELECT total({self.table.note}) {found})"
        forms: list[tuple[str, list[Json]]] = [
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
        return self._sql(*self._random.choice(forms))

    def write_in_bulk(self) -> Json:
        """Return a write of many rows, which no index helps to find."""
        table, (changes, values) = self.table, self._changes()
        some, rest = f"{table.note} % 4 = ?", self._random.randrange(4)
        update = self._sql(f"UPDATE {table.name} SET {changes} WHERE {some}", [*values, rest])
        delete = self._sql(f"DELETE FROM {table.name} WHERE {some}", [rest])
        return self._random.choice((update, update, delete, self.insert(8), self.insert(8)))

    def _range(self) -> tuple[str, list[Json]]:
        """Return a condition that the ordering can search, with its parameters."""
        ordering, random, term = self.ordering, self._random, self.ordering.term
        low, high = sorted(random.choices(range(len(ordering.bounds)), k=2))
        ends = [ordering.bounds[low], ordering.bounds[high]]
        forms: list[tuple[str, list[Json]]] = [
            (f"{term} = ?", ends[:1]),
            (f"{term} IN (?, ?)", ends),
            (f"{term} BETWEEN ? AND ?", ends),
            (f"{term} >= ? AND {term} < ?", ends),
            (f"{term} > ? AND {term} <= ?", ends),
        ]
        # Other workloads' keys lie on both sides of these.
        if self.table.name != "kv":
            forms += [
                (f"{term} >= ?", ends[:1]),
                (f"{term} < ?", ends[1:]),
                (f"({term} IS NULL OR {term} = ?)", ends[1:]),
                ("1", []),
            ]
        where, params = random.choice(forms)
        if ordering.leading:
            where, params = f"{ordering.leading} = ? AND {where}", [random.choice(OWNERS), *params]
        if ordering.condition:
            where += f" AND {ordering.condition}"
        # The rows that this rejects were read all the same, and a write can make them count.
        if random.random() < 0.2:
            where += f" AND {self.table.note} % 2 = 0"
        return where, params

    def _first(self) -> str:
        """Return the clauses that take the first few rows from either end of a range."""
        backwards = self._random.random() < 0.4
        terms = {self.ordering.term: backwards != self.ordering.descending}
        terms = terms | {column: backwards for column in self.table.key if column not in terms}
        order = ", ".join(term + " DESC" * descending for term, descending in terms.items())
        return f" ORDER BY {order} LIMIT {self._random.choice(LIMITS)}"

    def _changes(self) -> tuple[str, list[Json]]:
        """Return a SET clause that moves a row in the ordering, or changes some other column."""
        row = self._row()
        free = [column for column in row if column not in self.table.key]
        deciding = [self.ordering.column] * 3 + [self.ordering.leading, free[-1]]
        deciding += ["state"] * 2 * bool(self.ordering.condition)
        column = self._random.choice([column for column in deciding if column in free])
        columns = dict.fromkeys((column, free[-1]))
        return ", ".join(f"{name} = ?" for name in columns), [row[name] for name in columns]

    def _row(self, key: int | None = None) -> Row:
        key = self._random.randrange(KEYS) if key is None else key
        return self.table.row(key, next(self._numbers))

    def _sql(self, text: str, params: list[Json]) -> Json:
        forced = self._random.choice(get_args(Strategy)) if self._random.random() < 0.2 else None
        return sql(text, *params, strategy=forced)
