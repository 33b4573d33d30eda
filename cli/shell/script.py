"""Runs a file, standard input, or what was typed at one prompt, up to its first error."""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import click

from quorlite._blocking.batch import Batch
from quorlite._wire.statements import sql_op
from quorlite._wire.streams import RowStream, streamed
from quorlite.cli.common.failure import EXPECTED_ERRORS, Failure, describe
from quorlite.cli.common.terminal import counted
from quorlite.cli.formats.rows import BadFile
from quorlite.cli.shell.dot_commands import run_dot_command
from quorlite.cli.shell.dumps import Dump
from quorlite.cli.shell.errors import ScriptError
from quorlite.cli.shell.keys import run_key_command
from quorlite.cli.shell.output import print_rows
from quorlite.cli.shell.source import read_lines
from quorlite.cli.shell.splitter import ScriptEntry, Splitter
from quorlite.cli.shell.state import Shell, ShellError
from quorlite.protocol.errors import QuorliteError, TooLarge
from quorlite.protocol.statement_kinds import (
    calls_function,
    changes_rows,
    has_word,
    transaction_control,
)

_TRANSACTION_LIMITS = ("transaction_rows", "transaction_bytes")
_HELD_BACK = "The dump's keys, views and indexes are loaded last, and some or all were not."


class Script:
    """Runs commands and statements in order, and sends consecutive writes in batches."""

    def __init__(self, shell: Shell, file: str | None = None) -> None:
        self._shell = shell
        self._file = file
        self._batch = Batch(shell.session)
        self._batched: list[ScriptEntry] = []
        self._dump = Dump(shell, self._take, self._run_batch)

    def run(self, groups: Iterable[Iterable[str]]) -> None:
        """Run groups of lines, or raise `ScriptError` once everything before the error has run."""
        with closing(self._dump):
            try:
                self._run(groups)
            except ScriptError as error:
                if self._dump.is_holding and not self._shell.session.transaction:
                    error.args = (f"{error} {_HELD_BACK}",)
                raise

    def _run(self, groups: Iterable[Iterable[str]]) -> None:
        splitter = Splitter()
        try:
            for lines in groups:
                for line in lines:
                    for entry in splitter.feed(line):
                        self._pass_to_dump(entry)
                self._run_batch()
            if splitter.in_comment:
                raise BadFile(splitter.comment_line, "the comment is not closed; end it with */.")
            for entry in splitter.finish():
                self._pass_to_dump(entry)
            with self._locating_errors(ScriptEntry("", splitter.lines, 1)):
                self._dump.finish()
            self._run_batch()
        except BadFile as error:
            self._run_batch()
            raise ScriptError(self._file, f"line {error.line}", error.problem) from None
        except KeyboardInterrupt as error:
            reached = self._batched[0].line if self._batched else splitter.lines + 1
            raise ScriptError(self._file, f"before line {reached}", describe(error)) from error

    def _pass_to_dump(self, entry: ScriptEntry) -> None:
        """Pass an entry to the dump loader, which may run it, change it or hold it back."""
        try:
            self._dump.take(entry)
        except (ShellError, QuorliteError) as error:
            self._run_batch()
            raise self._located(error, entry, entry) from error

    def _take(self, entry: ScriptEntry) -> None:
        """Add an entry to the batch, or else run the batch and then the entry."""
        if self._can_batch(entry):
            self._batch.add({"op": "sql", "sql": entry.text})
            self._batched.append(entry)
            if self._batch.full:
                self._run_batch()
            return
        self._run_batch()
        with self._locating_errors(entry):
            if not entry.is_command:
                with self._timed():
                    self._run_statement(entry.text)
            elif not entry.text.startswith("."):
                with self._timed():
                    run_key_command(self._shell, entry.text)
            elif path := run_dot_command(self._shell, entry.text):
                self._read(path)

    def _can_batch(self, entry: ScriptEntry) -> bool:
        if entry.is_command or self._shell.timer or self._shell.at_prompt:
            return False
        sql = entry.text
        if not changes_rows(sql) or has_word(sql, "RETURNING") or "sqlite_" in sql[:30]:
            return False
        # After inserts that a batch has merged, changes() would count the rows of them all.
        return not calls_function(sql, "CHANGES")

    def _run_batch(self) -> None:
        entries, self._batched = self._batched, []
        try:
            self._batch.run()
        except EXPECTED_ERRORS as error:
            sent = self._batch.sent
            raise self._located(error, entries[sent[0]], entries[sent[-1]]) from error

    def _run_statement(self, sql: str) -> None:
        shell = self._shell
        if action := transaction_control(sql):
            # With --autocommit only a SAVEPOINT begins a transaction, which must be able to end.
            if not shell.autocommit or shell.session.transaction:
                shell.session.control(action)
            elif action == "ROLLBACK":
                raise ShellError("With --autocommit, nothing can be rolled back.")
        else:
            with RowStream(*shell.session.run([streamed(sql_op(sql))])) as rows:
                if rows.columns:
                    print_rows(shell.mode, rows.columns, rows)
                    shell.remark(f"({counted(len(rows), 'row')})")
                elif changes_rows(sql):
                    shell.remark(f"Changed {counted(rows.changes, 'row')}.")

    def _read(self, path: Path) -> None:
        reading = self._shell.reading
        with path.open("rb") as file:
            if any(map(path.samefile, reading)):
                raise ShellError(f"{path} is already being read, and would be for ever.")
            reading.append(path)
            try:
                Script(self._shell, str(path)).run(read_lines(file))
            finally:
                reading.pop()

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        if self._shell.timer:
            click.echo(f"Time: {(time.monotonic() - started) * 1000:,.1f} ms", err=True)

    @contextmanager
    def _locating_errors(self, entry: ScriptEntry) -> Iterator[None]:
        """Raise an error from the block as a `ScriptError` at this entry's place."""
        try:
            yield
        except Failure as failure:
            raise self._located(failure, entry, entry) from failure.__cause__
        except (ShellError, *EXPECTED_ERRORS) as error:
            raise self._located(error, entry, entry) from error

    def _located(self, error: BaseException, first: ScriptEntry, last: ScriptEntry) -> ScriptError:
        outgrown = isinstance(error, TooLarge) and error.limit in _TRANSACTION_LIMITS
        if outgrown and self._shell.session.transaction and not self._shell.at_prompt:
            error.add_note(
                "To load the script in many transactions, run: quorlite shell --autocommit < "
                f"{self._file or 'FILE'}."
            )
        return ScriptError.of(error, self._file, first, last)
