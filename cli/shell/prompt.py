"""Runs the shell at a terminal, with line editing, history and completion."""

import os
import signal
import sys
from pathlib import Path

import click
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import ThreadedCompleter
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.lexers import PygmentsLexer
from prompt_toolkit.output import create_output
from prompt_toolkit.styles import Style
from prompt_toolkit.utils import get_cwidth
from pygments.lexers.sql import SqlLexer

from quorlite._core.transaction import State
from quorlite.cli.common.failure import describe
from quorlite.cli.common.interrupts import Interrupted, unwind_on_signals
from quorlite.cli.common.terminal import printable
from quorlite.cli.shell.completion import ShellCompleter
from quorlite.cli.shell.errors import ScriptError
from quorlite.cli.shell.script import Script
from quorlite.cli.shell.splitter import is_complete, lines_of
from quorlite.cli.shell.state import Shell

HISTORY_FILE = "~/.quorlite_history"
# This much of a long line is shown on each side of an error.
CONTEXT_CHARACTERS = 35

_MARKS = {None: "", State.OPEN: "*", State.FAILED: "!", State.IN_DOUBT: "?"}
_ADVICE = {
    State.FAILED: "The transaction is rolled back. Type ROLLBACK; to go on.",
    State.IN_DOUBT: "Type COMMIT; again to find out whether it committed.",
}
# The terminal's own colours suit its background, whichever that is.
_STYLE = {
    "prompt": "bold",
    "pygments.keyword": "ansiblue bold",
    "pygments.name.builtin": "ansicyan",
    "pygments.literal.string": "ansigreen",
    "pygments.literal.number": "ansimagenta",
    "pygments.comment": "ansibrightblack",
}


def converse(shell: Shell) -> None:
    """Prompt until Ctrl-D or `.quit`."""
    completer = ShellCompleter(shell.session.database)
    editor: PromptSession[str] = PromptSession(
        multiline=True,
        key_bindings=_enter_runs_what_is_complete(),
        prompt_continuation=lambda width, *_: "...> ".rjust(width),
        history=_history(),
        lexer=PygmentsLexer(SqlLexer),
        style=Style.from_dict(_STYLE),
        include_default_pygments_style=False,
        completer=ThreadedCompleter(completer),
        complete_while_typing=False,
        # Rows may be going to a file. Only with None does a dumb terminal get a plain prompt.
        output=None if sys.stdout.isatty() else create_output(always_prefer_tty=True),
    )
    click.echo("Type .help for help, and Ctrl-D to leave.", err=True)
    while True:
        unwind_on_signals()  # It lets only one signal through, so it is set up each time.
        completer.forget_schema()
        try:
            _run(shell, editor.prompt(f"quorlite{_MARKS[shell.session.state]}> "))
        except EOFError:
            return
        except KeyboardInterrupt as interruption:
            if _ends_the_shell(interruption):
                raise


def _run(shell: Shell, text: str) -> None:
    lines = lines_of(text)
    try:
        Script(shell).run([lines])
    except ScriptError as error:
        if _ends_the_shell(error.__cause__):
            raise
        typed = error.file is None
        message = error.problem if typed and len(lines) == 1 and not error.position else str(error)
        click.secho(printable(f"Error: {message}"), fg="red", err=True)
        if typed and error.position:
            line, column = error.position
            _point_at(lines[line - 1].rstrip("\n").replace("\t", " "), column - 1)
        if (state := shell.session.state) in _ADVICE:
            click.echo(_ADVICE[state], err=True)


def _point_at(line: str, offset: int) -> None:
    """Print part of a line, with a caret under the character at `offset`."""
    before = printable(line[:offset][-CONTEXT_CHARACTERS:])
    after = printable(line[offset:][:CONTEXT_CHARACTERS])
    click.echo(f"  {before}{after}\n  {' ' * get_cwidth(before)}^", err=True)


def _ends_the_shell(error: BaseException | None) -> bool:
    return isinstance(error, Interrupted) and error.signal_number != signal.SIGINT


def _enter_runs_what_is_complete() -> KeyBindings:
    bindings = KeyBindings()

    @bindings.add("enter", filter=~is_searching)
    def _(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if is_complete(buffer.text):
            buffer.validate_and_handle()
        else:
            buffer.newline(copy_margin=False)

    return bindings


def _history() -> History:
    path = Path(os.path.expanduser(HISTORY_FILE))
    try:
        # Statements hold data, so others may not read the file.
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
    except OSError as error:
        click.echo(printable(f"The history will not be kept. {describe(error)}"), err=True)
        return InMemoryHistory()
    return FileHistory(path)
