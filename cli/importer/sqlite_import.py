"""Imports a SQLite database: the schema in one transaction, then each table's rows."""

from collections.abc import Callable
from pathlib import Path

import click

import quorlite
from quorlite._wire.statements import sql_op
from quorlite.cli.common.failure import Failure
from quorlite.cli.common.progress import import_bar, progress_bars
from quorlite.cli.common.terminal import printable, quoted
from quorlite.cli.importer.failure import IMPORT_ERRORS, import_failure
from quorlite.cli.importer.sqlite_source import CopiedTable, SqliteSource
from quorlite.cli.transfer.batch_writer import BatchWriter, RowRefused
from quorlite.cli.transfer.lifetimes import Countdown
from quorlite.cli.transfer.placement_text import imported_definition, members_of
from quorlite.cli.transfer.sqlite_files import READ_ERRORS, reason_for, snapshot_of
from quorlite.cli.transfer.table_writer import Insertion, outgoing, table_writer
from quorlite.protocol.errors import NOTHING_WRITTEN


class SqliteImport:
    """Runs one import of a SQLite file, and tracks what it has written in case it fails."""

    def __init__(
        self, db: quorlite.Database, path: Path, skip_unsupported: bool, countdown: Countdown
    ) -> None:
        self._countdown = countdown
        self._db = db
        self._path = path
        self._skip_unsupported = skip_unsupported
        self._schema = ""
        self._restore_advice = ""
        self._current_table: tuple[str, BatchWriter[Insertion]] | None = None
        self._finished: dict[str, int] = {}

    def run(self, on_interrupt: Callable[[], None] | None = None) -> dict[str, int]:
        """Return each table's number of rows, or raise a Failure that says what was written."""
        try:
            with snapshot_of(self._path) as snapshot:
                source = SqliteSource(snapshot)
                if source.is_backup:
                    self._restore_advice = "`quorlite restore` loads all of a backup, as it is. "
                self._name_unsupported(source.unsupported)
                total = sum(map(source.count, source.tables))
                self._create_schema(source)
                with progress_bars() as progress:
                    show = import_bar(progress, total)
                    for table in source.tables:
                        self._copy(source, table, show, on_interrupt)
        except (*IMPORT_ERRORS, *READ_ERRORS) as error:
            raise self._failure(error) from error
        return self._finished

    def _name_unsupported(self, unsupported: list[str]) -> None:
        """Refuse a file with objects that cannot be imported, or say that they are left out."""
        if unsupported and not self._skip_unsupported:
            raise Failure(
                f"{self._path} has what cannot be imported: {'; '.join(unsupported)}. "
                f"Add --skip-unsupported to import the rest. {self._restore_advice}"
                + NOTHING_WRITTEN
            )
        for what in unsupported:
            click.echo(printable(f"Leaving out {what}."), err=True)

    def _create_schema(self, source: SqliteSource) -> None:
        """Create the tables, indexes and views in one transaction.

        Indexes come before the rows, since filling a unique one later is a single transaction.
        """
        placed = (
            imported_definition(sql, lambda: members_of(self._db)) for sql in source.statements
        )
        statements = [sql_op(sql) for sql in placed] + [
            sql_op("INSERT INTO sqlite_sequence VALUES (?, ?)", counter)
            for counter in source.counters()
        ]
        if not statements:
            return
        self._schema = "may have been created, all or none"
        try:
            self._db.atomic(statements)
        except quorlite.QuorliteError as error:
            if not isinstance(error, quorlite.OutcomeUnknown):
                self._schema = ""
            raise
        self._schema = "was created"

    def _copy(
        self,
        source: SqliteSource,
        table: CopiedTable,
        show: Callable[[int], None],
        on_interrupt: Callable[[], None] | None,
    ) -> None:
        columns, earlier = table.columns, sum(self._finished.values())
        writer = table_writer(self._db, table.name, len(columns), self._countdown, on_interrupt)
        self._current_table = table.name, writer
        rows = (outgoing(number, columns, *row) for number, row in enumerate(source.rows(table), 1))
        writer.write(rows, lambda done: show(earlier + done))
        self._finished[table.name] = writer.rows_written

    def _failure(self, error: BaseException) -> Failure:
        if isinstance(error, RowRefused) and self._current_table:
            place = f"table {quoted(self._current_table[0])}, row {error.line:,}"
            advice = self._restore_advice + self._what_was_written()
            return Failure(f"{self._path}, {place}: {error.problem} {advice}")
        if isinstance(error, READ_ERRORS):
            return Failure(f"{self._path}: {reason_for(error)}. {self._what_was_written()}")
        return import_failure(error, str(self._path), self._what_was_written())

    def _what_was_written(self) -> str:
        sentences = [f"The schema {self._schema}."] if self._schema else []
        if self._finished:
            sentences.append(f"Imported in full: {', '.join(map(quoted, self._finished))}.")
        if self._current_table and self._current_table[0] not in self._finished:
            name, writer = self._current_table
            written = writer.what_was_written()
            sentences.append(f"In {quoted(name)}, {written[0].lower()}{written[1:]}")
        return " ".join([*sentences, "No other table got rows."]) if sentences else NOTHING_WRITTEN
