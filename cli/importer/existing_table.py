"""Matches a file's columns with those of a table that already exists."""

from collections.abc import Mapping, Sequence

from quorlite.cli.common.terminal import quoted
from quorlite.cli.formats.headings import heading_for
from quorlite.cli.formats.rows import BadFile, FileTraits
from quorlite.cli.importer.column_readings import Cells, ColumnReading
from quorlite.cli.importer.table_fit import column_for
from quorlite.cli.transfer.tables import TableInfo
from quorlite.query.parse.tokens import folded


class ExistingTable:
    """Tells how to read each of a file's columns, from the affinities of a table."""

    def __init__(self, table: TableInfo, types: Mapping[str, str], traits: FileTraits) -> None:
        """`types` holds the SQL types that the user gave, by column name."""
        self.table = table
        self._types = types
        self._traits = traits
        self._names = {folded(column.name) for column in table.columns}

    def add_column(self, line: int, name: str) -> ColumnReading:
        column, typed = column_for(self.table, line, name), heading_for(name, self._types)
        affinity = column.affinity if typed is None else self._types[typed]
        if column.affinity not in (affinity, "BLOB"):
            raise BadFile(
                line,
                f"the table's column {quoted(column.name)} is {column.affinity}, which --type "
                "cannot change; name a new table.",
            )
        return ColumnReading(affinity, is_key=False)

    def without_row_number(self, lines: Sequence[int], cells: Cells) -> Cells:
        """Leave out an unnamed first column that only numbers the rows, as pandas writes one."""
        index, notes = self._traits.index_column, self._traits.notes
        if index is None or index in self._names:
            return cells
        has_key = all(heading_for(name, cells) for name in self.table.primary_key)
        for line, number in zip(lines, cells[index], strict=True):
            # Pandas counts from 0. Other numbers may be the ids that the file lacks.
            if number is not None and "index" not in notes and (has_key or number == "0"):
                notes["index"] = "Left out the unnamed first column, which numbers the rows."
            if number is not None and not (str(number).isdigit() and "index" in notes):
                raise BadFile(
                    line,
                    f"column 1 has no name, and its {quoted(str(number))} may be more than the "
                    "row's number; name it as the table does, or remove it.",
                )
        return {name: column for name, column in cells.items() if name != index}
