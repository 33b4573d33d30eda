"""Cuts lines into the shell's commands and SQL statements, looking at each character once.

A statement ends where `sqlite3.complete_statement` would first say so. Asking that at every
semicolon would take quadratic time over a long text that is full of them.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

# `delete` is SQL too, unless a key follows it on the same line.
_COMMAND = re.compile(
    r"[ \t]*+(?:\.|(?:get|put|scan)(?:[\s;]|$)"
    r"|delete[ \t]++(?!from(?:[\s\"'`\[;]|/\*|--|$)|--|/\*|;)\S)",
    re.IGNORECASE,
)
_CLOSERS = {"'": "'", '"': '"', "`": "`", "[": "]", "/*": "*/"}
_TOKEN = re.compile(r"--[^\n]*|/\*|[\w$\x80-\U0010ffff]+|[^ \t\n\f\r]")
# Past its first words, all that matters in an ordinary statement is where it ends.
_UNREMARKABLE = re.compile(r"""(?:[^;'"`\[/-]++|'[^']*+'|"[^"]*+"|-(?!-)|/(?!\*))*+""")

# The state after a token, or under None after any other. A trigger ends only with `; END;`.
_NEXT_STATE: dict[str, dict[str | None, str]] = {
    "start": {";": "start", "EXPLAIN": "explain", "CREATE": "create", None: "ordinary"},
    "ordinary": {";": "start", None: "ordinary"},
    "explain": {
        **dict.fromkeys(["EXPLAIN", "TEMP", "TEMPORARY", "TRIGGER", "END"], "ordinary"),
        ";": "start",
        "CREATE": "create",
        None: "explain",
    },
    "create": {
        **dict.fromkeys(["TEMP", "TEMPORARY"], "create"),
        ";": "start",
        "TRIGGER": "trigger",
        None: "ordinary",
    },
    "trigger": {";": "semicolon", None: "trigger"},
    "semicolon": {";": "semicolon", "END": "end", None: "trigger"},
    "end": {";": "start", None: "trigger"},
}


@dataclass(frozen=True, slots=True)
class ScriptEntry:
    """A command or a statement, without the comments before it, and where it starts."""

    text: str
    line: int
    column: int
    is_command: bool = False


class Splitter:
    def __init__(self) -> None:
        self.lines = 0
        self._state = "start"
        self._closer = ""
        self._pieces: list[str] = []
        self._start = (0, 0)
        self.comment_line = 0

    @property
    def unfinished(self) -> bool:
        return self._state != "start" or bool(self._closer)

    @property
    def in_comment(self) -> bool:
        return self._closer == "*/"

    def feed(self, line: str) -> Iterator[ScriptEntry]:
        """Take one line with its line break, and yield what it completes."""
        self.lines += 1
        if not self.unfinished and _COMMAND.match(line):
            yield ScriptEntry(line.strip(), self.lines, 1, is_command=True)
            return
        start = position = 0
        while token := self._next_token(line, position):
            position, text = token.end(), token[0]
            self._closer = _CLOSERS.get(text, "")
            if text == "/*":
                self.comment_line = self.lines
            if text.startswith(("--", "/*")) or (text == ";" and self._state == "start"):
                continue
            if self._state == "start":
                start, self._start = token.start(), (self.lines, token.start() + 1)
            choices = _NEXT_STATE[self._state]
            self._state = choices.get(text.upper() if text.isascii() else None, choices[None])
            if self._state == "start":
                self._pieces.append(line[start:position])
                yield from self.finish()
        if self._state != "start":
            self._pieces.append(line[start:])

    def finish(self) -> Iterator[ScriptEntry]:
        """Yield the statement so far, since the last one needs no semicolon."""
        text, self._pieces = "".join(self._pieces), []
        if text:
            yield ScriptEntry(text, *self._start)

    def _next_token(self, line: str, position: int) -> re.Match[str] | None:
        if self._closer:
            position = line.find(self._closer, position)
            if position < 0:
                return None
            position, self._closer = position + len(self._closer), ""
        if self._state == "ordinary" and (skipped := _UNREMARKABLE.match(line, position)):
            position = skipped.end()
        return _TOKEN.search(line, position)


def is_complete(text: str) -> bool:
    splitter = Splitter()
    for line in lines_of(text):
        list(splitter.feed(line))
    return not splitter.unfinished


def lines_of(text: str) -> list[str]:
    """Unlike `splitlines`, this breaks only where SQLite ends a comment."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)
