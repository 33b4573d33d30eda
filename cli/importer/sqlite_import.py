"""Imports a SQLite database: the schema in one transaction, then each table's rows.

The rows have had the effects of their triggers already, and may be orphans. So they are checked
here, and then sent as a restore sends them, which fires no trigger and heeds no foreign key.
"""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import quorlite
from quorlite._wire.statements import sql_op
from quorlite.cli.common.failure import Failure
from quorlite.cli.common.progress import import_bar, progress_bars
from quorlite.cli.common.terminal import counted, quoted, tell
from quorlite.cli.importer.failure import IMPORT_ERRORS, import_failure
from quorlite.cli.importer.foreign_key_notices import foreign_key_notices
from quorlite.cli.importer.sqlite_source import BrokenRow, CopiedTable, SqliteSource
from quorlite.cli.importer.trial_schema import TrialSchema
from quorlite.cli.transfer.backup_calls import BackupCalls
from quorlite.cli.transfer.batch_writer import BatchWriter, RowRefused
from quorlite.cli.transfer.lifetimes import Countdown
from quorlite.cli.transfer.placement_text import imported_definition, members_of
from quorlite.cli.transfer.sqlite_files import READ_ERRORS, asking, reason_for, snapshot_of
from quorlite.cli.transfer.table_writer import Insertion, outgoing, table_writer
from quorlite.cli.transfer.tables import SchemaObject, definitions_in
from quorlite.protocol.errors import NOTHING_WRITTEN
from quorlite.query.parse.tokens import folded
from quorlite.query.schema.view_tables import view_sql_in


class SqliteImport:
    """Runs one import of a SQLite file, and tracks what it has written in case it fails."""

    def __init__(
        self, db: quorlite.Database, path: Path, skip_unsupported: bool, countdown: Countdown
    ) -> None:
        self._countdown = countdown
        self._db = db
        self._calls = BackupCalls(db)
        self._path = path
        self._skip_unsupported = skip_unsupported
        self._schema = ""
        self._restore_advice = ""
        self._current_table: tuple[str, BatchWriter[Insertion]] | None = None
        self._finished: dict[str, int] = {}

    def run(self, on_interrupt: Callable[[], None] | None = None) -> dict[str, int]:
        """Return each table's number of rows, or raise a Failure that says what was written."""
        try:
            with snapshot_of(self._path) as snapshot, closing(TrialSchema()) as trial:
                source = SqliteSource(snapshot, trial)
                if source.is_backup:
                    self._restore_advice = "`quorlite restore` loads all of a backup, as it is. "
                self._name_unsupported(source.unsupported)
                self._refuse_taken_names(source.definitions)
                total = sum(map(source.count, source.tables))
                enforced = self._pragma("foreign_keys") == 1
                tables = {d.name: d.sql for d in source.definitions if d.kind == "table"}
                notices = [*foreign_key_notices(asking(snapshot), tables, enforced)]
                notices += self._create_schema(source)
                tell([*source.notices, *notices])
                for name, highest_id in source.counters().items():
                    self._calls.raise_ids(name, highest_id)
                with progress_bars() as progress:
                    show = import_bar(progress, total)
                    for table in source.tables:
                        self._copy(source, table, show, on_interrupt)
        except BrokenRow as error:
            raise Failure(
                f"{self._path}, {error} {self._restore_advice}{NOTHING_WRITTEN}"
            ) from None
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
        tell([f"Leaving out {what}." for what in unsupported])

    def _refuse_taken_names(self, definitions: list[SchemaObject]) -> None:
        """Refuse names that are in use, and warn that a killed import leaves all of them so."""
        existing = definitions_in(lambda sql, params: self._db.sql(sql, params).rows)
        names = {(each.is_trigger, folded(each.name)) for each in existing}
        taken = [each for each in definitions if (each.is_trigger, folded(each.name)) in names]
        if not taken:
            return
        problem = f"The cluster already has the name of the {taken[0].kind} {quoted(taken[0].name)}"
        if len(taken) > 1:
            problem += f", and {counted(len(taken) - 1, 'other name')} of {self._path}"
        if len(taken) == len(definitions):
            problem += (
                ". If an earlier import of this file was cut short, its tables lack rows: "
                "drop its tables and views, and import it again"
            )
        raise Failure(f"{problem}. {NOTHING_WRITTEN}")

    def _pragma(self, name: str) -> int:
        return int(self._db.sql(f"PRAGMA {name}").rows[0][0])

    def _create_schema(self, source: SqliteSource) -> list[str]:
        """Create the whole schema in one transaction, and say which settings that replaced.

        Indexes come before the rows, so that a row that breaks one is refused by itself.
        """
        texts = (view_sql_in(each.sql) or each.sql for each in source.definitions)
        placed = (imported_definition(sql, lambda: members_of(self._db)) for sql in texts)
        statements, replaced = [sql_op(sql) for sql in placed], []
        for name, value in source.header_values().items():
            statements.append(sql_op(f"PRAGMA {name} = {value}"))
            if (earlier := self._pragma(name)) not in (0, value):
                replaced.append(
                    f"The cluster's {name} was {earlier}, and is now the file's {value}."
                )
        if not statements:
            return []
        self._schema = "may have been created, all or none"
        try:
            self._db.atomic(statements)
        except quorlite.QuorliteError as error:
            if not isinstance(error, quorlite.OutcomeUnknown):
                self._schema = ""
            raise
        self._schema = "was created"
        return replaced

    def _copy(
        self,
        source: SqliteSource,
        table: CopiedTable,
        show: Callable[[int], None],
        on_interrupt: Callable[[], None] | None,
    ) -> None:
        columns, earlier = table.columns, sum(self._finished.values())
        writer = table_writer(self._calls.commit, table.name, self._countdown, on_interrupt)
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
