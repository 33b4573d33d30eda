"""Imports a text file into a table: checks it, creates the table if needed, and writes."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import chain, repeat
from typing import Any, BinaryIO

from rich.progress import Progress

import quorlite
from quorlite._blocking.parents_first import SelfReferences
from quorlite._wire.requests import Op
from quorlite._wire.statements import sql_op
from quorlite.cli.common.failure import Failure
from quorlite.cli.common.progress import check_rows, import_bar, progress_bars
from quorlite.cli.common.terminal import counted, quoted
from quorlite.cli.formats.cell_values import cells_of, json_text_of
from quorlite.cli.formats.file_layout import FileLayout, format_of
from quorlite.cli.formats.headings import heading_for
from quorlite.cli.formats.key_column import keyed
from quorlite.cli.formats.readers import read_runs
from quorlite.cli.formats.rows import FileTraits, RowRun
from quorlite.cli.importer.column_readings import Cells, ColumnReadings
from quorlite.cli.importer.existing_table import ExistingTable
from quorlite.cli.importer.failure import IMPORT_ERRORS, import_failure
from quorlite.cli.importer.key_import import lifetime_of
from quorlite.cli.importer.new_table import NewTable
from quorlite.cli.importer.row_order import RowOrder
from quorlite.cli.importer.table_fit import TableFit
from quorlite.cli.transfer.batch_writer import BatchWriter, Outgoing
from quorlite.cli.transfer.lifetimes import Countdown, Lifetime
from quorlite.cli.transfer.table_writer import Insertion, table_writer
from quorlite.cli.transfer.tables import TableInfo, describe_table, has_conflict_clause
from quorlite.protocol.errors import NOTHING_WRITTEN
from quorlite.query.parse.tokens import folded
from quorlite.query.parse.tokens import quoted as identifier

_See = Callable[[Sequence[int], Cells], object]


def import_table(
    db: quorlite.Database,
    path: str | os.PathLike[str],
    table: str,
    key: str | None = None,
    countdown: Countdown | None = None,
) -> int:
    """Import a file with the default options, as `TableImport.run` does."""
    file_format = format_of(path)
    if file_format is None:
        raise Failure(f"The name {path} does not end in .csv, .tsv, .json or .jsonl.")
    with open(path, "rb") as file:
        return TableImport(
            db, file, FileLayout(file_format), table, key, countdown or Countdown()
        ).run()


class TableImport:
    """Runs one import of a text file, and tracks what it has written in case it fails."""

    def __init__(
        self,
        db: quorlite.Database,
        file: BinaryIO,
        layout: FileLayout,
        table: str,
        key: str | None,
        countdown: Countdown,
    ) -> None:
        self._countdown = countdown
        self._has_keys = layout.is_json and folded(table) == "kv"
        self._db = db
        self._file = file
        self._file_name = file.name
        self._layout = layout
        self._name = table
        self._key = key
        self._writer: BatchWriter[Insertion] | None = None
        self._order: RowOrder | None = None
        # This is counted only for a table that has triggers.
        self._inserted: int | None = None
        self._traits = FileTraits()
        self._existing: ExistingTable | None = None
        self._creation = ""
        self.definition: str | None = None
        """The statement that created the table, or None if the table existed."""

    def run(self, on_interrupt: Callable[[], None] | None = None) -> int:
        """Return the number of rows, or raise a Failure that says which were written."""
        with ExitStack() as cleanup:
            try:
                existing = self._existing_table()
                if not self._file.seekable():
                    self._spool(cleanup.enter_context(tempfile.TemporaryFile()))
                progress = cleanup.enter_context(progress_bars())
                table, fit, total = self._prepare(existing, progress)
                if existing and total and self._has_rows(table):
                    self._traits.notes["added"] = (
                        f"The table {quoted(table.name)} already had rows, and has kept them, "
                        "including any from an earlier import of this file."
                    )
                runs = read_runs(self._file, self._layout)
                rows: Iterable[Outgoing[Insertion]]
                rows = chain.from_iterable(self._outgoing(fit, run) for run in runs)
                if references := SelfReferences(self._db, table.name):
                    self._order = cleanup.enter_context(closing(RowOrder(references)))
                    rows = self._order.of(rows)
                overrule = has_conflict_clause(self._ask, table.name)
                send = self._send_to_triggers if self._has_triggers(table) else self._db.atomic
                self._writer = table_writer(
                    send, table.name, self._countdown, on_interrupt, overrule
                )
                self._writer.write(rows, import_bar(progress, total))
            except IMPORT_ERRORS as error:
                raise import_failure(error, self._file_name, self._what_was_written()) from error
        skipped = 0 if self._inserted is None else self._writer.rows_written - self._inserted
        if skipped:
            self._traits.notes["skipped"] = f"A trigger skipped {counted(skipped, 'row')}."
        self._traits.report()
        return self._writer.rows_written - skipped

    def _has_rows(self, table: TableInfo) -> bool:
        return bool(self._ask(f"SELECT 1 FROM {identifier(table.name)} LIMIT 1", []))

    def _has_triggers(self, table: TableInfo) -> bool:
        query = "SELECT 1 FROM sqlite_master WHERE type = 'trigger' AND tbl_name = ? COLLATE NOCASE"
        return bool(self._ask(query, [table.name]))

    def _send_to_triggers(self, ops: list[Op]) -> None:
        """Commit inserts, and count the rows that went in, which RAISE(IGNORE) may make fewer."""
        # A request of one statement would keep the rows before a trigger's RAISE(FAIL).
        results = self._db.atomic([*ops, sql_op("SELECT 1")]).results
        self._inserted = (self._inserted or 0) + sum(result["changes"] for result in results)

    def _ask(self, sql: str, params: Sequence[Any]) -> list[list[Any]]:
        return self._db.sql(sql, params).rows

    def _existing_table(self) -> TableInfo | None:
        table = describe_table(self._ask, self._name)
        if table and table.is_view:
            raise Failure(f"{quoted(table.name)} is a view. {NOTHING_WRITTEN}")
        if (
            table
            and self._key
            and [*map(str.casefold, table.primary_key)] != [self._key.casefold()]
        ):
            raise Failure(
                f"The table {quoted(table.name)} exists, and its primary key is not "
                f"{quoted(self._key)}; leave out the key, or name a new table. {NOTHING_WRITTEN}"
            )
        return table

    def _spool(self, copy: BinaryIO) -> None:
        """Copy a pipe to a file, since the rows are read more than once."""
        shutil.copyfileobj(self._file, copy)
        copy.seek(0)
        self._file = copy

    def _prepare(
        self, existing: TableInfo | None, progress: Progress
    ) -> tuple[TableInfo, TableFit, int]:
        """Check the whole file and create any new table. The result ends with the row count."""
        new = NewTable(self._name, self._key, self._layout.types)
        self._existing = (
            ExistingTable(existing, self._layout.types, self._traits) if existing else None
        )
        readings = ColumnReadings(self._layout, self._traits, (self._existing or new).add_column)
        fit = TableFit(existing, readings) if existing else None

        def see(lines: Sequence[int], cells: Cells) -> None:
            readings.see(lines, cells)
            if fit:
                fit.check_names(lines[0], cells)

        total = check_rows(self._check(see), self._file, progress)
        named = {"--type": self._layout.types, "--decimal": self._layout.column_decimals}
        for option, names in named.items():
            for name in names:
                if heading_for(name, readings.by_name) is None:
                    raise Failure(
                        f"{option} names {quoted(name)}, which the file lacks. {NOTHING_WRITTEN}"
                    )
        readings.settle(self._read_again)
        table = existing or new.table()
        fit = fit or TableFit(table, readings)
        if readings.may_not_fit:
            for lines, cells in self._read_again():
                fit.records(lines, cells)
        if not existing:
            self._create(new)
        return table, fit, total

    def _check(self, see: _See) -> Iterator[int]:
        """Check a run of rows at each step, pass its cells to `see`, and yield its length."""

        def on_header(line: int, names: list[str]) -> None:
            see([line], self._without_row_number([line], dict.fromkeys(names, (None,))))

        runs = read_runs(self._file, self._layout, self._traits, on_header)
        if self._key is not None:
            runs = (run for _, run in keyed(runs, self._key))
        for run in runs:
            see(run.lines, self._cells(run))
            self._lifetimes(run)
            yield len(run.lines)

    def _read_again(self) -> Iterator[tuple[Sequence[int], Cells]]:
        """Yield every run's lines and cells once more, and then rewind the file."""
        start = self._file.tell()
        for run in read_runs(self._file, self._layout):
            yield run.lines, self._cells(run)
        self._file.seek(start)

    def _outgoing(self, fit: TableFit, run: RowRun) -> Iterator[Outgoing[Insertion]]:
        columns, rows = fit.records(run.lines, self._cells(run))
        insertions = map(Insertion, repeat(columns), rows, self._lifetimes(run))
        return map(Outgoing, run.lines, repeat(run.characters // len(rows)), insertions)

    def _without_row_number(self, lines: Sequence[int], cells: Cells) -> Cells:
        return self._existing.without_row_number(lines, cells) if self._existing else cells

    def _cells(self, run: RowRun) -> Cells:
        cells = self._without_row_number(run.lines, cells_of(run))
        if self._has_keys:
            cells = {name: column for name, column in cells.items() if name not in Lifetime._fields}
            # kv holds JSON text, in which a string keeps its quotes and null is not NULL.
            if value := heading_for("value", cells):
                cells[value] = [json_text_of(row, value) for row in run.rows()]
        return cells

    def _lifetimes(self, run: RowRun) -> Iterable[Lifetime | None]:
        return list(map(lifetime_of, run.rows())) if self._has_keys else repeat(None)

    def _create(self, new: NewTable) -> None:
        table = new.table()
        names = [column.name for column in table.columns]
        if not names or (self._key is not None and not table.primary_key):
            missing = f"no column {quoted(self._key)}" if names and self._key else "no columns"
            raise Failure(f"{self._file_name} has {missing} to make a table of. {NOTHING_WRITTEN}")
        self._creation = "may have been created"
        try:
            self._db.sql(new.definition())
        except quorlite.QuorliteError as error:
            if not isinstance(error, quorlite.OutcomeUnknown):
                self._creation = ""
            raise
        self._creation, self.definition = "was created", new.definition()

    def _what_was_written(self) -> str:
        rows = NOTHING_WRITTEN
        if (
            self._writer
            and self._order
            and (line := self._order.first_line_after(self._writer.rows_written))
        ):
            rows = (
                f"{self._writer.what_was_written()} Parents went before their children, so those "
                f"are all the rows above line {line}, and some below it."
            )
        elif self._writer:
            rows = self._writer.what_was_written(lambda row: f"line {row.line}")
        if not self._creation:
            return rows
        created = f"The table {quoted(self._name)} {self._creation}"
        return f"{created}, with no rows." if rows == NOTHING_WRITTEN else f"{created}. {rows}"
