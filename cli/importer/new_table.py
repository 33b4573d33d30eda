"""Defines a new table for a file, with the types that its cells call for."""

from collections.abc import Mapping

from quorlite.cli.common.terminal import quoted
from quorlite.cli.formats.headings import heading_for
from quorlite.cli.formats.rows import BadFile
from quorlite.cli.importer.column_readings import ColumnReading
from quorlite.cli.transfer.tables import ColumnInfo, TableInfo
from quorlite.query.parse.tokens import folded
from quorlite.query.parse.tokens import quoted as identifier
from quorlite.query.schema.introspection import MOST_SLOTS, affinity_of


class NewTable:
    """Collects a file's columns, and defines the table once their types are decided."""

    def __init__(self, name: str, key: str | None, types: Mapping[str, str]) -> None:
        """`types` holds the SQL types that the user gave, by column name."""
        self._name = name
        self._key = key
        self._types = types
        self._readings: dict[str, ColumnReading] = {}

    def add_column(self, line: int, name: str) -> ColumnReading:
        for other in self._readings:
            if folded(other) == folded(name):
                raise same_column(line, other, name)
        if len(self._readings) >= MOST_SLOTS - 1:  # The rowid takes one.
            raise BadFile(line, f"a table cannot have more than {len(self._readings):,} columns.")
        typed = heading_for(name, self._types)
        self._readings[name] = ColumnReading(None if typed is None else self._types[typed], False)
        key = None if self._key is None else heading_for(self._key, self._readings)
        for other, reading in self._readings.items():
            reading.is_key = other == key
        return self._readings[name]

    def table(self) -> TableInfo:
        columns = [
            ColumnInfo(name, affinity_of(reading.affinity or reading.type, strict=False))
            for name, reading in self._readings.items()
        ]
        return TableInfo(self._name, columns, [n for n, r in self._readings.items() if r.is_key])

    def definition(self) -> str:
        columns = (
            f"{identifier(name)} {reading.affinity or reading.type}".rstrip()
            + (" NOT NULL PRIMARY KEY" if reading.is_key else "")
            for name, reading in self._readings.items()
        )
        return f"CREATE TABLE {identifier(self._name)} ({', '.join(columns)})"


def same_column(line: int, first: str, second: str) -> BadFile:
    """Return the error for two headings that SQL takes for one name."""
    return BadFile(
        line, f"{quoted(first)} and {quoted(second)} are the same column in SQL; rename one."
    )
