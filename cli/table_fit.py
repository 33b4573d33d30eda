"""Fits a file's cells to a table's columns, by name and by affinity."""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache

from quorlite.cli.cell_values import Cell, text_of, value_of
from quorlite.cli.new_table import same_column
from quorlite.cli.rows import BadFile
from quorlite.cli.table_writer import Record
from quorlite.cli.tables import Column, Table
from quorlite.cli.terminal import quoted
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.tokens import folded

_LONG_INTEGER = re.compile(r"-?[1-9][0-9]{18,}")
_NUMBER_WITH_COMMAS = re.compile(r"-?[0-9][0-9. ]*,[0-9,.]*[0-9]")
_ARRANGEMENTS_KEPT = 256

_Convert = Callable[[Cell], SqlValue]
_Arrangement = tuple[list[str], list[tuple[str | None, _Convert]]]


class TableFit:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._arrangement = lru_cache(_ARRANGEMENTS_KEPT)(self._arrange)
        self._line = 0

    def record(self, line: int, cells: Mapping[str, Cell]) -> Record:
        self._line = line
        columns, sources = self._arrangement(tuple(cells))
        return columns, [None if name is None else fit(cells[name]) for name, fit in sources]

    def _arrange(self, names: tuple[str, ...]) -> _Arrangement:
        """The columns that a row with these fields sets, and where each gets its value."""
        known = {folded(column.name): column for column in self._table.columns}
        given: dict[str, str] = {}
        for name in names:
            if folded(name) not in known:
                raise BadFile(
                    self._line,
                    f"the table {quoted(self._table.name)} has no column {quoted(name)}; it has "
                    f"{', '.join(quoted(column.name) for column in self._table.columns)}.",
                )
            if (first := given.setdefault(folded(name), name)) != name:
                raise same_column(self._line, first, name)
        # Naming every column that has no default lets rows with other fields share a statement.
        columns = [
            column
            for name, column in known.items()
            if not column.generated and (name in given or not column.has_default)
        ]
        if not columns:
            raise BadFile(self._line, "the row has no fields to store.")
        sources = [(given.get(folded(column.name)), self._converter(column)) for column in columns]
        return [column.name for column in columns], sources

    def _converter(self, column: Column) -> _Convert:
        if column.affinity in ("INTEGER", "REAL"):
            return lambda cell: self._number(column, cell)
        convert = text_of if column.affinity == "TEXT" else value_of
        if column.affinity == "TEXT" and column.not_null:
            return lambda cell: "" if cell == "" else convert(cell)
        return convert

    def _number(self, column: Column, cell: Cell) -> SqlValue:
        value = value_of(cell)
        if not isinstance(value, str):
            return value
        if _NUMBER_WITH_COMMAS.fullmatch(value):
            problem = "write it with a decimal point and no separators"
        elif column.affinity == "INTEGER" and _LONG_INTEGER.fullmatch(value):
            problem = "only a TEXT column keeps all of its digits"
        else:
            return value or None
        raise BadFile(
            self._line,
            f"{quoted(value)} does not fit the {column.affinity} column {quoted(column.name)}; "
            f"{problem}.",
        )
