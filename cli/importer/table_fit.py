"""Fits a file's cells to a table's columns, by name and by affinity."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import msgspec

from quorlite.cli.common.exact_json import Number
from quorlite.cli.common.terminal import quoted
from quorlite.cli.formats.cell_values import Cell, all_match, number_of, text_of, value_of
from quorlite.cli.formats.headings import heading_for
from quorlite.cli.formats.numerals import (
    PLAIN_INTEGER,
    PLAIN_REAL,
    Numeral,
    looks_like_number,
    numeral_in,
)
from quorlite.cli.formats.rows import BadFile
from quorlite.cli.importer.column_readings import (
    NUMERIC_AFFINITIES,
    Cells,
    ColumnReading,
    ColumnReadings,
)
from quorlite.cli.importer.new_table import same_column
from quorlite.cli.transfer.tables import ColumnInfo, TableInfo
from quorlite.protocol.items import Values
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.parse.tokens import folded

_LONG_INTEGER = re.compile(r"\s*[-+]?0*[1-9][0-9]{18,}\s*")
# SQLite makes numbers of these, as it does in an INSERT.
_ZEROS_IN_FRONT = {
    "point": re.compile(r"\s*[-+]?0[0-9]+(?:\.[0-9]*)?\s*"),
    "comma": re.compile(r"\s*[-+]?0[0-9]+\s*"),
}
# A NUMERIC column may be one of dates, such as 1.2.2024. None of these is in a date.
_AMOUNT = re.compile(r"[,$€£¥%(]")
_MAPPINGS_CACHED = 256
# Each of these matches an empty cell, or a number that JSON reads just as `_number` would.
_INTEGER = f"{PLAIN_INTEGER.pattern}|"
_SHORT_NUMBER = f"(?!.{{16}})(?:{PLAIN_REAL.pattern}|{_INTEGER})"

_Convert = Callable[[Cell], SqlValue]
_ColumnMapping = tuple[list[str], list[tuple[ColumnInfo, str | None, _Convert]]]


def column_for(table: TableInfo, line: int, name: str) -> ColumnInfo:
    """Find the column that a file's field goes to."""
    columns = {folded(column.name): column for column in table.columns}
    if (found := heading_for(folded(name), columns)) is None:
        raise BadFile(
            line,
            f"the table {quoted(table.name)} has no column {quoted(name)}; it has "
            f"{', '.join(quoted(column.name) for column in table.columns)}. "
            "Mend the heading, or use --skip-lines if that is not the header.",
        )
    return columns[found]


class TableFit:
    """Converts a file's rows to a table's columns, and refuses cells that do not fit."""

    def __init__(self, table: TableInfo, readings: ColumnReadings) -> None:
        self._table = table
        self._readings = readings
        self._cached_mapping = lru_cache(_MAPPINGS_CACHED)(self._map_columns)
        self._column_for = lru_cache(None)(lambda name: column_for(table, self._line, name))
        self._line = 0

    def check_names(self, line: int, names: Iterable[str]) -> None:
        """Raise BadFile unless each of a row's fields has a column of its own in the table."""
        self._line = line
        self._cached_mapping(tuple(names))

    def records(self, lines: Sequence[int], cells: Cells) -> tuple[list[str], list[Values]]:
        """Return the columns that a run of rows sets, and each row's values for them.

        The columns' readings must have been settled.
        """
        self._line = lines[0]
        names, sources = self._cached_mapping(tuple(cells))
        columns: list[Sequence[SqlValue]] = []
        awkward: list[tuple[Sequence[Cell], _Convert, list[SqlValue]]] = []
        for column, name, convert in sources:
            values = [None] * len(lines) if name is None else self._plain(column, name, cells[name])
            if name is not None and values is None:
                awkward.append((cells[name], convert, values := []))
            assert values is not None
            columns.append(values)
        # Going by rows finds the first fault in the file.
        for place, self._line in enumerate(lines) if awkward else ():
            for given, convert, converted in awkward:
                converted.append(convert(given[place]))
        return names, list(zip(*columns, strict=True))

    def _plain(self, column: ColumnInfo, name: str, cells: Sequence[Any]) -> Sequence[Any] | None:
        """Convert a whole column of mere text, or of plain numbers, as most are."""
        if column.affinity == "TEXT" and set(map(type, cells)) == {str}:
            return cells if column.not_null or all(cells) else [cell or None for cell in cells]
        is_real = column.affinity == "REAL" and self._readings.by_name[name].mark == "point"
        pattern = _SHORT_NUMBER if is_real else _INTEGER
        if column.affinity not in NUMERIC_AFFINITIES or not all_match(pattern, cells):
            return None
        listed = ",".join(cells if all(cells) else [cell or "null" for cell in cells])
        return msgspec.json.decode(f"[{listed}]", type=list[int | float | None])

    def _map_columns(self, names: tuple[str, ...]) -> _ColumnMapping:
        """Return the columns that a row with these fields sets, and the source of each."""
        given: dict[ColumnInfo, str] = {}
        for name in names:
            if (first := given.setdefault(self._column_for(name), name)) != name:
                raise same_column(self._line, first, name)
        # Naming every column that has no default lets rows with other fields share a statement.
        columns = [
            column
            for column in self._table.columns
            if not column.generated and (column in given or not column.has_default)
        ]
        if not columns:
            raise BadFile(self._line, "the row has no fields to store.")
        sources = [(c, given.get(c), self._converter(c, given.get(c))) for c in columns]
        return [column.name for column in columns], sources

    def _converter(self, column: ColumnInfo, name: str | None) -> _Convert:
        if column.affinity == "TEXT" and column.not_null:
            return lambda cell: "" if cell == "" else text_of(cell)
        if column.affinity == "TEXT" or name is None:
            return text_of
        reading = self._readings.by_name[name]
        if column.affinity in NUMERIC_AFFINITIES:
            return lambda cell: self._number(column, reading, cell)
        return lambda cell: _untyped(reading, cell)

    def _number(self, column: ColumnInfo, reading: ColumnReading, cell: Cell) -> SqlValue:
        """Convert a cell for a column with INTEGER, REAL or NUMERIC affinity."""
        if type(cell) is str and PLAIN_INTEGER.fullmatch(cell):
            return int(cell)
        is_real = column.affinity == "REAL" and reading.mark == "point"
        if type(cell) is str and is_real and PLAIN_REAL.fullmatch(cell):
            return number_of(cell)
        cell, mark = self._readings.unquoted(reading, cell), reading.mark or "point"
        if isinstance(cell, Number) and (numeral := numeral_in(cell.text, "point")):
            return self._exact(column, cell.text, numeral)
        if type(cell) is str and (numeral := numeral_in(cell, mark)):
            return self._exact(column, cell, numeral)
        value = value_of(cell)
        if not isinstance(value, str) and (type(cell) is not str or not looks_like_number(cell)):
            return value
        text, is_bare = str(cell), type(cell) is str
        if column.affinity != "REAL" and _LONG_INTEGER.fullmatch(text):
            raise self._misfit(column, text, "only a TEXT column keeps all of its digits")
        if not looks_like_number(text) or _ZEROS_IN_FRONT[mark].fullmatch(text):
            is_empty = not text.strip() if is_bare else not text and column.affinity != "NUMERIC"
            return None if is_empty else text
        is_numeric = column.affinity == "NUMERIC"
        if is_bare and (not is_numeric or _AMOUNT.search(text) or numeral_in(text, "point")):
            raise self._misfit(column, text, f"write it as a plain number with a decimal {mark}")
        if "," in text and not is_numeric:
            raise self._misfit(column, text, "give --decimal to read a number that is in quotes")
        return text

    def _exact(self, column: ColumnInfo, text: str, numeral: Numeral) -> SqlValue:
        """Return a numeral's value, or refuse it if the column would change it."""
        value = number_of(numeral.plain)
        if column.affinity == "REAL":
            return value
        # SQLite would go through a real, and round a long integer.
        if not numeral.exponent and not (numeral.fraction or "").strip("0"):
            whole = number_of(numeral._replace(fraction=None).plain)
            if isinstance(whole, str):
                raise self._misfit(column, text, "only a TEXT column keeps all of its digits")
            return whole
        if column.affinity == "INTEGER" and "," in text:
            raise self._misfit(column, text, "it is not a whole number")
        return value

    def _misfit(self, column: ColumnInfo, text: str, reason: str) -> BadFile:
        return BadFile(
            self._line,
            f"{quoted(text)} does not fit the {column.affinity} column {quoted(column.name)}; "
            f"{reason}.",
        )


def _untyped(reading: ColumnReading, cell: Cell) -> SqlValue:
    """Convert a cell for a column that keeps each value's own type."""
    if "TEXT" in (reading.affinity, reading.type):
        return text_of(cell)
    if type(cell) is not str or reading.mark is None:
        return value_of(cell)
    if numeral := numeral_in(cell, reading.mark):
        number = number_of(numeral.plain)
        return cell if isinstance(number, str) else number
    return cell if numeral_in(cell, "point") else value_of(cell)
