"""Keeps, in a table of the backup, the rows and definitions that SQLite would not take."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import apsw
import msgspec

from quorlite.cli.common.terminal import counted, quoted
from quorlite.cli.transfer.tables import SchemaObject, definition_of
from quorlite.protocol.answers.bulk import TableFacts
from quorlite.protocol.sql_values import SqlValue, from_json, to_json

# A row has its table's name and a JSON object, and a definition has its own name and its SQL.
COLUMNS = "id INTEGER PRIMARY KEY, type TEXT, name TEXT, reason TEXT, content TEXT"


class AsideEntry(NamedTuple):
    """Holds one row or definition that was set aside, with SQLite's reason."""

    id: int
    type: str
    name: str
    reason: str
    content: str


class Aside:
    """Writes and reads a backup's table of what was set aside."""

    def __init__(self, file: apsw.Connection, name: str | None) -> None:
        """`name` is None for a file that has no such table."""
        self._file = file
        self._name = name

    def definition(self, definition: SchemaObject, reason: str) -> None:
        self._add(definition.kind, definition.name, reason, definition.sql)

    def row(self, table: TableFacts, row: Sequence[SqlValue], reason: str) -> None:
        fields = dict(zip(table.columns, map(to_json, row), strict=True))
        self._add("row", table.name, reason, msgspec.json.encode(fields).decode())

    def entries(self) -> Iterator[AsideEntry]:
        return map(AsideEntry._make, self._select("*", "ORDER BY id"))

    def definitions(self) -> list[SchemaObject]:
        found = self._select("content", "WHERE type <> 'row' ORDER BY id")
        return [definition_of(sql) for (sql,) in found]

    def rows(self, table: TableFacts) -> Iterator[tuple[SqlValue, ...]]:
        found = self._select("content", "WHERE type = 'row' AND name = ? ORDER BY id", table.name)
        for (content,) in found:
            fields = msgspec.json.decode(content)
            yield tuple(from_json(fields[column]) for column in table.columns)

    def summary(self) -> list[str]:
        """Name each definition, and count each table's rows, with the reason for the first."""
        groups = self._select("min(id), type, name, reason, count(*)", "GROUP BY 2, 3 ORDER BY 1")
        return [
            f"{counted(rows, 'row') + ' of' if kind == 'row' else 'the ' + kind} {quoted(name)} "
            f"({reason})"
            for _, kind, name, reason, rows in groups
        ]

    def _add(self, *values: str) -> None:
        self._file.execute(f"INSERT INTO {self._name} VALUES (NULL, ?, ?, ?, ?)", values)

    def _select(self, results: str, clauses: str, *params: str) -> Iterator[Any]:
        if self._name:
            yield from self._file.execute(f"SELECT {results} FROM {self._name} {clauses}", params)
