"""Defines `quorlite shell`."""

import sys
from contextlib import closing, suppress
from io import BufferedIOBase
from typing import cast

import click

import quorlite
from quorlite._blocking.session import SqlSession
from quorlite._core.transaction import State
from quorlite.cli.commands.options import ttl_from_now_option, url_option
from quorlite.cli.common.failure import Failure
from quorlite.cli.common.terminal import ProgressLine

_ROLLED_BACK = "The open transaction was rolled back."


@click.command()
@click.option(
    "--command", "-c", "texts", multiple=True, metavar="SQL", help="Run this and exit. Repeatable."
)
@click.option(
    "--format",
    "mode",
    type=click.Choice(["table", "csv", "json"]),
    default="table",
    show_default=True,
    help="How rows are printed.",
)
@click.option(
    "--autocommit",
    is_flag=True,
    help="Pass over BEGIN and COMMIT, to load a dump too large for one transaction.",
)
@ttl_from_now_option
@url_option
def shell(
    texts: tuple[str, ...], mode: str, autocommit: bool, ttl_from_now: bool, url: str | None
) -> None:
    """Run SQL and key commands, at a prompt or from a script.

    If standard input is not a terminal it is the script, which stops at its first error.
    """
    from quorlite.cli.shell.errors import ScriptError
    from quorlite.cli.shell.script import Script
    from quorlite.cli.shell.source import read_lines
    from quorlite.cli.shell.splitter import lines_of
    from quorlite.cli.shell.state import Quit, Shell

    interactive = not texts and sys.stdin.isatty()
    with closing(SqlSession(quorlite.connect(url))) as session:
        state = Shell(session, mode, autocommit, ttl_from_now, interactive=interactive)
        if sys.stderr.isatty():
            session.database._core._router.nodes.on_progress = ProgressLine().show
        try:
            with suppress(Quit):
                for text in texts:
                    Script(state).run([lines_of(text)])
                if interactive:
                    from quorlite.cli.shell.prompt import converse

                    converse(state)
                elif not texts:
                    Script(state).run(read_lines(cast(BufferedIOBase, sys.stdin.buffer)))
        except ScriptError as error:
            undone = session.state in (State.OPEN, State.FAILED)
            message = f"{error} {_ROLLED_BACK}" if undone else str(error)
            raise Failure(message, error.__cause__) from error
        if session.state is State.OPEN:
            if not interactive:
                raise Failure(f"The script ended without a COMMIT. {_ROLLED_BACK}")
            click.echo(_ROLLED_BACK, err=True)
