"""Cuts the lines of a script into the shell's commands and SQL statements."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from quorlite.protocol.sql_lexer import ScriptStatement, StatementSplitter

# `delete` is SQL too, unless a key follows it on the same line.
_COMMAND = re.compile(
    r"[ \t]*+(?:\.|(?:get|put|scan)(?:[\s;]|$)"
    r"|delete[ \t]++(?!from(?:[\s\"'`\[;]|/\*|--|$)|--|/\*|;)\S)",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class ScriptEntry(ScriptStatement):
    """Holds a command or a statement, and the line and column of its start."""

    is_command: bool = False


class Splitter(StatementSplitter):
    """Splits a script into statements, and recognizes the commands on lines between them."""

    def feed(self, line: str) -> Iterator[ScriptEntry]:
        if not self.unfinished and _COMMAND.match(line):
            self.lines += 1
            return iter([ScriptEntry(line.strip(), self.lines, 1, is_command=True)])
        return map(_entry, super().feed(line))

    def finish(self) -> Iterator[ScriptEntry]:
        return map(_entry, super().finish())


def _entry(statement: ScriptStatement) -> ScriptEntry:
    return ScriptEntry(statement.text, statement.line, statement.column)


def is_complete(text: str) -> bool:
    """Say whether the text ends outside any statement, quote or comment."""
    splitter = Splitter()
    for line in lines_of(text):
        list(splitter.feed(line))
    return not splitter.unfinished


def lines_of(text: str) -> list[str]:
    """Split text at line feeds only.

    `splitlines` would also break where SQLite does not end a comment.
    """
    return re.findall(r"[^\n]*\n|[^\n]+", text)
