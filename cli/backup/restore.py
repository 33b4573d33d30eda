"""Loads a backup into an empty cluster, from wherever an earlier run stopped.

A backup is a fixed list of steps: its definitions, its rows, and the keys that expire. Each
transaction takes the next few and counts them in a table in the cluster, which is dropped after
the last. Triggers are among the definitions, and the route that takes the rows fires none.

The step of a large table's plain index does nothing. The index is made after the rows, since
replicas sort them far faster than they add each to a scattered page.
"""

import time
from collections.abc import Callable, Sequence
from itertools import chain, islice

import click

import quorlite
from quorlite._wire.requests import Op
from quorlite._wire.statements import sql_op
from quorlite.cli.backup.format import BackupFacts
from quorlite.cli.backup.reader import BackupFile
from quorlite.cli.common.failure import EXPECTED_ERRORS, Failure, cause_of
from quorlite.cli.common.progress import import_bar, progress_bars
from quorlite.cli.common.terminal import printable, quoted
from quorlite.cli.transfer.backup_calls import BackupCalls
from quorlite.cli.transfer.batch_writer import BatchWriter, Outgoing, RowRefused
from quorlite.cli.transfer.lifetimes import Countdown, Lifetime
from quorlite.cli.transfer.placement_options import placed
from quorlite.cli.transfer.placement_text import members_of, primary_key_of
from quorlite.cli.transfer.table_writer import BATCH_ROWS, inserts_of
from quorlite.cli.transfer.tables import SchemaObject, definitions_in
from quorlite.protocol.answers.bulk import TableFacts
from quorlite.protocol.backup_api import HIGHEST_RAISED_VERSION, UNFINISHED_TABLE
from quorlite.protocol.errors import NOTHING_WRITTEN
from quorlite.protocol.items import size_of
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.parse.tokens import folded
from quorlite.query.schema.view_tables import OPENING, view_sql_in
from quorlite.query.scratch.unlisted import WHOLE_SCHEMA

BATCH_DEFINITIONS = 20
INDEXED_LAST_ROWS = 100_000


def clock_floor(facts: BackupFacts, now_micros: int) -> int:
    """Give a version above the backup's and, by this machine's clock, above any given since.

    A cluster's versions follow the wall clock, or else rise by one a commit, which is slower.
    """
    since = facts.latest_version + max(0, now_micros - facts.taken_micros)
    return max(facts.latest_version, min(max(since, now_micros), HIGHEST_RAISED_VERSION))


class Restore:
    """Runs the steps of one restore that have not been done yet."""

    def __init__(
        self, db: quorlite.Database, backup: BackupFile, rows: int, countdown: Countdown
    ) -> None:
        self._countdown = countdown
        self._db = db
        self._calls = BackupCalls(db)
        self._backup = backup
        # Each of these comes with the name of its database.
        self._definitions: list[tuple[str, SchemaObject]] = []
        self._tables: list[tuple[str, TableFacts, TableFacts]] = []
        self._disabled: dict[tuple[str, str], str] = {}
        self._rows = rows
        for contents in backup.contents():
            self._plan(*contents)
        self._late_indexes = self._indexes_to_make_last()
        self._steps = len(self._definitions) + self._rows
        self._rows -= backup.count_expiring()
        self._steps_done = 0
        self._begun = False
        self._under_way = ""

    def _plan(
        self,
        database: str,
        definitions: list[SchemaObject],
        tables: list[tuple[TableFacts, TableFacts]],
    ) -> None:
        # A materialized view is made while its base table is empty, and fills as that does.
        views = {d.name for d in definitions if view_sql_in(d.sql)}
        # One that cannot be worked out becomes an ordinary view, which can have no index.
        self._disabled |= {(database, folded(t.name)): t.disabled for t, _ in tables if t.disabled}
        self._definitions += (
            (database, d)
            for d in definitions
            if d.kind != "index" or (database, folded(d.table)) not in self._disabled
        )
        for table, stored in tables:
            if table.name in views:
                self._rows -= sum(1 for _ in self._backup.rows(stored))
            else:
                self._tables.append((database, table, stored))

    def _indexes_to_make_last(self) -> list[SchemaObject]:
        own = [definition for database, definition in self._definitions if not database]
        # A materialized view may name an index, and is made before the rows.
        if any(view_sql_in(d.sql) and "INDEXED" in d.sql.upper() for d in own):
            return []
        tables = (table for database, table, _ in self._tables if not database)
        names = {name for t in tables for name in self._backup.plain_indexes(t, INDEXED_LAST_ROWS)}
        return [d for d in own if d.kind == "index" and d.name in names]

    def run(self) -> None:
        try:
            self._begin()
            # With no rows yet there are no orphans, so those of the backup do not stop the switch.
            if not self._steps_done:
                self._calls.set_foreign_keys(self._backup.facts.foreign_keys)
            self._define()
            self._fill()
            for index in self._late_indexes:
                unless_made = index.sql.replace("CREATE INDEX", "CREATE INDEX IF NOT EXISTS", 1)
                self._calls.commit([sql_op(unless_made)])
            self._put_expiring_keys()
            self._db.sql(f"DROP TABLE {UNFINISHED_TABLE}")
        except (*EXPECTED_ERRORS, RowRefused) as error:
            raise Failure(f"{self._cause(error)} {self._state()}", error) from error

    def _begin(self) -> None:
        with self._db.transaction() as txn:
            defined = definitions_in(lambda sql, params: txn.sql(sql, params).rows, WHOLE_SCHEMA)
            if any(d.name == UNFINISHED_TABLE and not d.is_trigger for d in defined):
                self._resume(txn)
            else:
                _refuse_unless_empty(txn, defined)
                txn.sql(
                    f"CREATE TABLE {UNFINISHED_TABLE} "
                    "(checksum TEXT PRIMARY KEY, steps_done INTEGER NOT NULL, steps INTEGER)"
                )
                txn.sql(
                    f"INSERT INTO {UNFINISHED_TABLE} VALUES (?, 0, ?)",
                    [self._backup.checksum, self._steps + len(self._late_indexes)],
                )
                txn.sql(f"PRAGMA user_version = {self._backup.facts.user_version}")
                txn.sql(f"PRAGMA application_id = {self._backup.facts.application_id}")
                for name, each in self._backup.facts.databases.items():
                    txn.sql("CREATE DATABASE ?", [name])
                    txn.sql("ATTACH ? AS restored", [name])
                    txn.sql(f"PRAGMA restored.user_version = {each.manifest.user_version}")
                    txn.sql(f"PRAGMA restored.application_id = {each.manifest.application_id}")
                    txn.sql("DETACH restored")
            self._calls.raise_clock(clock_floor(self._backup.facts, time.time_ns() // 1000))
            self._begun = True

    def _resume(self, txn: quorlite.Transaction) -> None:
        # Late indexes count, so that a version that would never make them refuses to continue.
        counts = [self._steps, self._steps + len(self._late_indexes)]
        query = f"SELECT steps_done FROM {UNFINISHED_TABLE} WHERE checksum = ? AND steps IN (?, ?)"
        found = txn.sql(query, [self._backup.checksum, *counts]).rows
        if not found:
            raise Failure(
                "The cluster holds an unfinished restore of another backup. Finish it with that "
                f"file, or start a new cluster for this one. {NOTHING_WRITTEN}"
            )
        [[self._steps_done]] = found
        txn.sql(f"UPDATE {UNFINISHED_TABLE} SET steps = ?", counts[1:])
        self._begun = True
        click.echo("Continuing an unfinished restore of this backup.", err=True)

    def _define(self) -> None:
        members = members_of(self._db)
        tables = {(database, table.name): table for database, table, _ in self._tables}
        statements: list[Outgoing[Op | None]] = []
        for number, (database, definition) in enumerate(self._definitions):
            kind, name, _, sql = definition
            if number < self._steps_done:
                continue
            notices: list[str] = []
            if view_sql := view_sql_in(sql):
                sql, notices = self._as_view(database, name, view_sql)
            elif kind == "table":
                table = tables[database, name]
                key = primary_key_of(sql, table) if database else self._backup.primary_key(table)
                sql, notices = placed(sql, table, key, members)
            for notice in notices:
                click.echo(printable(notice), err=True)
            is_late = not database and definition in self._late_indexes
            statement = None if is_late else _in(database, sql_op(sql))
            statements.append(Outgoing(number, len(sql), statement))

        def commit(batch: list[Op | None]) -> None:
            self._commit([statement for statement in batch if statement], len(batch))

        BatchWriter(commit, BATCH_DEFINITIONS, self._db.close).write(statements, lambda _: None)
        for database, table, stored in self._tables:
            if stored.highest_id:
                self._calls.raise_ids(table.name, stored.highest_id, database)

    def _as_view(self, database: str, name: str, view_sql: str) -> tuple[str, list[str]]:
        """Give the statement that restores a materialized view, and a sentence if it changed."""
        reason = self._disabled.get((database, folded(name)))
        if not reason:
            return view_sql, []
        notice = (
            f"{quoted(name)} is now an ordinary view, with no index, since it could not be worked "
            f"out as a materialized one ({reason.removesuffix('.')})."
        )
        return "CREATE VIEW " + view_sql.removeprefix(OPENING), [notice]

    def _fill(self) -> None:
        first_step = len(self._definitions)
        with progress_bars() as progress:
            show = import_bar(progress, self._rows, "Restoring")
            for each in self._tables:
                first_step += self._copy(
                    *each, first_step, lambda _: show(self._steps_done - len(self._definitions))
                )

    def _copy(
        self,
        database: str,
        table: TableFacts,
        stored: TableFacts,
        first_step: int,
        show: Callable[[int], None],
    ) -> int:
        """Write the rows of a table that are still missing, and give its number of rows."""

        def commit(rows: list[Sequence[SqlValue]]) -> None:
            values = list(chain.from_iterable(rows))
            inserts = inserts_of(table.name, table.columns, values)
            self._commit([_in(database, insert) for insert in inserts], len(rows))

        self._under_way = table.name
        numbered = enumerate(self._backup.rows(stored), 1)
        skipped = sum(1 for _ in islice(numbered, self._steps_done - first_step))
        writer = BatchWriter(commit, BATCH_ROWS, self._db.close)
        writer.write((Outgoing(number, size_of(row), row) for number, row in numbered), show)
        return skipped + writer.rows_written

    def _put_expiring_keys(self) -> None:
        """Write the keys that expire. They come last, so that none expires during the restore."""

        def commit(keys: list[tuple[str, str, Lifetime]]) -> None:
            puts = [put for key in keys if (put := self._countdown.put(*key))]
            self._commit(puts, len(keys))
            self._countdown.left_out += len(keys) - len(puts)

        self._under_way = "kv"
        done = self._steps_done - len(self._definitions) - self._rows
        keys = (
            Outgoing(number, len(key) + len(text), (key, text, Lifetime(*lifetime)))
            for number, (key, text, *lifetime) in islice(
                enumerate(self._backup.expiring(), 1), done, None
            )
        )
        BatchWriter(commit, BATCH_ROWS, self._db.close).write(keys, lambda _: None)

    def _commit(self, statements: list[Op], steps: int) -> None:
        # The NULL fails the transaction if another run has taken these steps.
        count = sql_op(
            f"UPDATE {UNFINISHED_TABLE} SET steps_done = iif(steps_done = ?, ?, NULL) "
            "WHERE checksum = ?",
            [self._steps_done, self._steps_done + steps, self._backup.checksum],
        )
        self._calls.commit([count, *statements])
        self._steps_done += steps

    def _cause(self, error: BaseException) -> str:
        if not isinstance(error, RowRefused):
            return cause_of(error)
        if self._db.sql(f"SELECT steps_done FROM {UNFINISHED_TABLE}").rows != [[self._steps_done]]:
            return "Another run is restoring this backup too."
        if self._under_way:
            return f"In table {quoted(self._under_way)}, row {error.line:,}: {error.problem}"
        name = quoted(self._definitions[error.line][1].name)
        return error.problem.replace("the row", f"The definition of {name}", 1)

    def _state(self) -> str:
        if not self._begun:
            return NOTHING_WRITTEN
        return (
            f"The restore is unfinished as long as the cluster has the table {UNFINISHED_TABLE}; "
            "run the same command again to continue it."
        )


def _in(database: str, statement: Op) -> Op:
    return {**statement, "settings": {"database": database}} if database else statement


def _refuse_unless_empty(txn: quorlite.Transaction, defined: list[SchemaObject]) -> None:
    held = [f"the {d.kind} {quoted(d.name)}" for d in defined if d.name != "kv"]
    held += (f"the database {quoted(name)}" for [name] in txn.sql("PRAGMA cluster_databases").rows)
    held = held or [f"the key {quoted(item.key)}" for item in txn.scan(limit=1)]
    if held:
        raise Failure(
            f"The cluster is not empty: it has {held[0]}. Restore into a new cluster, or use "
            f"`quorlite import` to add the file's tables and keys to this one. {NOTHING_WRITTEN}"
        )
