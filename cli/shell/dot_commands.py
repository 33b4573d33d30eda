"""Runs the shell's commands that begin with a dot."""

import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import click

from quorlite.cli.common.failure import Failure
from quorlite.cli.common.node_table import print_nodes
from quorlite.cli.common.terminal import counted, printable, quoted
from quorlite.cli.formats.rows import BadFile
from quorlite.cli.shell.keys import KEY_COMMANDS
from quorlite.cli.shell.output import FORMATS, print_text
from quorlite.cli.shell.splitter import is_complete
from quorlite.cli.shell.state import Quit, Shell, ShellError
from quorlite.cli.transfer.backup_calls import BackupCalls
from quorlite.cli.transfer.lifetimes import Countdown
from quorlite.cli.transfer.placement_text import shown_definitions
from quorlite.query.schema.view_tables import view_sql_in


class DotCommand(NamedTuple):
    """Describes a command for `.help`, and holds the function that runs it."""

    arguments: str
    summary: str
    run: Callable[..., Path | None]


def run_dot_command(shell: Shell, line: str) -> Path | None:
    """Run a command, and return the path of the script to run next if it names one."""
    try:
        name, *arguments = shlex.split(line.removesuffix(";"))
    except ValueError as error:
        raise ShellError(f"{error}.") from None
    command = DOT_COMMANDS.get(".quit" if name == ".exit" else name)
    if command is None:
        raise ShellError(f"There is no command {quoted(name)}; .help lists them.")
    most = len(command.arguments.split())
    if not most - command.arguments.count("[") <= len(arguments) <= most or "\0" in line:
        advice = ", with quotes around a name that has spaces" if 0 < most < len(arguments) else ""
        raise ShellError(f"Write it as: {name} {command.arguments}".rstrip() + f"{advice}.")
    return command.run(shell, *arguments)


def _tables(shell: Shell, pattern: str = "%") -> None:
    for [name] in _schema_rows(shell, "name", "type IN ('table', 'view')", pattern):
        print_text(printable(name))


def _schema(shell: Shell, pattern: str = "%") -> None:
    rows = _schema_rows(shell, "tbl_name, sql", "sql IS NOT NULL AND type <> 'trigger'", pattern)
    # Materialized views come last, since one cannot be created before its base table.
    materialized = {table for table, sql in rows if view_sql_in(sql)}
    db = shell.session.database
    manifest = BackupCalls(db).manifest(db.sql("SELECT 1 FROM sqlite_master LIMIT 1").version)
    placed = shown_definitions(manifest)
    rows.sort(key=lambda row: row[0] in materialized)
    # The order in which triggers are created decides that in which they fire.
    rows += _schema_rows(shell, "tbl_name, sql", "type = 'trigger'", pattern, order="rowid")
    for _, stored in rows:
        sql = view_sql_in(stored) or placed.get(stored, stored)
        if stored not in placed and sql.startswith("CREATE TABLE"):
            print_text("-- Any WITH (...) of this table is shown once it is committed.")
        # A view's text can end in a comment.
        print_text(f"{sql};" if is_complete(f"{sql};") else f"{sql}\n;")
    for name in ("user_version", "application_id") if pattern == "%" else ():
        if value := shell.session.target.sql(f"PRAGMA {name}").rows[0][0]:
            print_text(f"PRAGMA {name} = {value};")


def _schema_rows(
    shell: Shell,
    columns: str,
    condition: str,
    pattern: str,
    order: str = "type = 'view', tbl_name COLLATE NOCASE, type = 'index', name",
) -> list[list[str]]:
    return shell.session.target.sql(
        f"SELECT {columns} FROM quorlite_schema"
        f" WHERE {condition} AND tbl_name LIKE ? AND name NOT GLOB 'sqlite_*' ORDER BY {order}",
        [pattern],
    ).rows


def _mode(shell: Shell, mode: str | None = None) -> None:
    if mode is None:
        click.echo(shell.mode)
    elif mode in FORMATS:
        shell.mode = mode
    else:
        raise ShellError(f"There is no mode {quoted(mode)}; choose from {', '.join(FORMATS)}.")


def _timer(shell: Shell, setting: str) -> None:
    if setting.lower() not in ("on", "off"):
        raise ShellError("Write it as: .timer on|off.")
    shell.timer = setting.lower() == "on"


def _read(shell: Shell, name: str) -> Path:
    return Path(os.path.expanduser(name))


def _import(shell: Shell, file: str, table: str) -> None:
    from quorlite.cli.importer.table_import import import_table

    if shell.session.transaction:
        # It would wait for that transaction's locks, and a ROLLBACK would not undo it.
        raise ShellError("An import commits by itself, so end the transaction first.")
    shell.session.connection.check_can_write()
    countdown = Countdown(shell.ttl_from_now)
    try:
        path = os.path.expanduser(file)
        count = import_table(shell.session.database, path, table, None, countdown)
    except Failure as failure:
        if isinstance(failure.__cause__, BadFile) and " --" in failure.message:
            advice = "`quorlite import` has the options that .import lacks."
            raise ShellError(f"{failure.message} {advice}") from failure
        raise
    countdown.report()
    shell.remark(f"Imported {counted(count - countdown.left_out, 'row')}.")


def _nodes(shell: Shell) -> None:
    print_nodes(shell.session.database.status())


def _help(shell: Shell) -> None:
    for name, (arguments, summary, *_) in (DOT_COMMANDS | KEY_COMMANDS).items():
        click.echo(f"{f'{name} {arguments}':<24}{summary}")
    click.echo(
        "Anything else is SQL, and ends with a semicolon. BEGIN opens a transaction.\n"
        "Tab completes, Ctrl-R searches the history, and Ctrl-C cancels."
    )


def _quit(shell: Shell) -> None:
    raise Quit


DOT_COMMANDS = {
    ".tables": DotCommand("[PATTERN]", "List tables and views.", _tables),
    ".schema": DotCommand("[PATTERN]", "Show their CREATE statements.", _schema),
    ".mode": DotCommand(f"[{'|'.join(FORMATS)}]", "Show or set how rows are printed.", _mode),
    ".timer": DotCommand("on|off", "Time each statement.", _timer),
    ".read": DotCommand("FILE", "Run a script.", _read),
    ".import": DotCommand("FILE TABLE", "Load a CSV, TSV, JSON or JSON Lines file.", _import),
    ".nodes": DotCommand("", "Show the cluster's nodes.", _nodes),
    ".help": DotCommand("", "Show this.", _help),
    ".quit": DotCommand("", "Leave, as Ctrl-D does.", _quit),
}
