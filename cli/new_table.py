"""A table for a file, with the types that its columns' readings call for."""

from collections.abc import Mapping

from quorlite.cli.column_readings import Reading
from quorlite.cli.headings import heading_for
from quorlite.cli.rows import BadFile
from quorlite.cli.tables import Column, Table
from quorlite.cli.terminal import quoted
from quorlite.query.describing import MOST_SLOTS, affinity_of
from quorlite.query.tokens import folded
from quorlite.query.tokens import quoted as identifier


class NewTable:
    def __init__(self, name: str, key: str | None, types: Mapping[str, str]) -> None:
        """`types` has those that the user gave, by the columns' names."""
        self._name = name
        self._key = key
        self._types = types
        self._readings: dict[str, Reading] = {}

    def add_column(self, line: int, name: str) -> Reading:
        for other in self._readings:
            if folded(other) == folded(name):
                raise same_column(line, other, name)
        if len(self._readings) >= MOST_SLOTS - 1:  # The rowid takes one.
            raise BadFile(line, f"a table cannot have more than {len(self._readings):,} columns.")
        typed = heading_for(name, self._types)
        self._readings[name] = Reading(None if typed is None else self._types[typed], False)
        key = None if self._key is None else heading_for(self._key, self._readings)
        for other, reading in self._readings.items():
            reading.is_key = other == key
        return self._readings[name]

    def table(self) -> Table:
        columns = [
            Column(name, affinity_of(reading.affinity or reading.type, strict=False))
            for name, reading in self._readings.items()
        ]
        return Table(self._name, columns, [n for n, r in self._readings.items() if r.is_key])

    def definition(self) -> str:
        columns = (
            f"{identifier(name)} {reading.affinity or reading.type}".rstrip()
            + (" NOT NULL PRIMARY KEY" if reading.is_key else "")
            for name, reading in self._readings.items()
        )
        return f"CREATE TABLE {identifier(self._name)} ({', '.join(columns)})"


def same_column(line: int, first: str, second: str) -> BadFile:
    return BadFile(
        line, f"{quoted(first)} and {quoted(second)} are the same column in SQL; rename one."
    )
