"""Finds the tokens, parameters and statements in SQL text, by SQLite's rules.

The nodes, the client and the shell all read SQL through this module, so they agree on where a
string, a comment or a statement ends. It judges nothing: any text has tokens, and SQLite gives the
errors. Every program that imports the client loads it, so it uses only the standard library.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain

# SQLite takes every character beyond ASCII for a letter. These classes list the characters that
# they leave out, because `re` takes milliseconds to compile each range that reaches U+10FFFF.
_LETTER = r"[^\x00-@\[-^`{-\x7f]"
_LETTER_DIGIT_OR_DOLLAR = r"[^\x00-#%-/:-@\[-^`{-\x7f]"

# Other patterns may be built from these. A quote that is never closed runs to the end of the text.
BLOB = r"[xX]'[^']*+'"
STRING = r"'(?:[^']++|'')*+'?"
QUOTED = r'"(?:[^"]++|"")*+"?|`(?:[^`]++|``)*+`?|\[[^\]]*+\]?'
NUMBER = r"0[xX][0-9a-fA-F_]+|(?:[0-9][0-9_]*\.?|\.[0-9])[0-9_]*(?:[eE][+-]?[0-9_]+)?"
WORD = rf"{_LETTER}{_LETTER_DIGIT_OR_DOLLAR}*+"

# One match skips spaces and comments and then takes one token, whose kind is its `lastgroup`. That
# is None at the end of the text, and `open_comment` if the text ends inside a comment.
TOKEN = re.compile(
    r"(?:[ \t\n\f\r\ufeff]++|--[^\n]*+|/\*.*?\*/)*+(?:"
    rf"(?P<blob>{BLOB})|(?P<string>{STRING})|(?P<quoted>{QUOTED})|(?P<number>{NUMBER})"
    rf"|(?P<parameter>\?[0-9]*|[:@$#](?:{_LETTER_DIGIT_OR_DOLLAR}|::)++(?:\([^\s()]*+\))?)"
    rf"|(?P<word>{WORD})"
    r"|(?P<open_comment>/\*.*)"
    r"|(?P<symbol>->>?|\|\||<<|>>|<>|[<>!=]=|.)"
    r"|\Z)",
    re.DOTALL,
)


def token_texts(sql: str) -> Iterator[str]:
    """Yield the text of each token."""
    for match in TOKEN.finditer(sql):
        if (kind := match.lastgroup) and kind != "open_comment":
            yield match[kind]


class Numbering:
    """Numbers a statement's parameters as SQLite does, given their spellings in order."""

    def __init__(self) -> None:
        self.named: dict[str, int] = {}
        self.highest = 0

    def of(self, spelling: str) -> int:
        if spelling[0] != "?":
            number = self.named.setdefault(spelling, self.highest + 1)
        else:
            number = int(spelling[1:].lstrip("0")[:9] or 0) if spelling[1:] else self.highest + 1
        self.highest = max(self.highest, number)
        return number


def parameters_in(sql: str) -> Iterator[tuple[int, str, int]]:
    """Yield each parameter's start and spelling, and the number that SQLite would give it."""
    numbering = Numbering()
    for match in TOKEN.finditer(sql):
        if spelling := match["parameter"]:
            yield match.start("parameter"), spelling, numbering.of(spelling)


def replace_parameters(sql: str, replacement: Callable[[str, int], str]) -> str:
    """Replace each parameter with what `replacement` returns for its spelling and its number."""
    parts, end = [], 0
    for start, spelling, number in parameters_in(sql):
        parts += [sql[end:start], replacement(spelling, number)]
        end = start + len(spelling)
    return "".join(parts) + sql[end:]


_CLOSERS = {"'": "'", '"': '"', "`": "`", "[": "]"}
# Past its first words, all that matters in an ordinary statement is where it ends. This skips many
# tokens in one match, and stops at a semicolon or at anything that might hide one.
_SKIPPABLE = re.compile(r"""(?:[^;'"`\[/-]++|'[^']*+'|"[^"]*+"|-(?!-)|/(?!\*))*+""")

# Each state maps a token to the next state, and None stands for any other token. The states are
# needed because a trigger has semicolons inside it, and ends only with `; END;`.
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
class ScriptStatement:
    """Holds a statement without the comments before it, and the line and column of its start."""

    text: str
    line: int
    column: int


class StatementSplitter:
    """Cuts a script into statements as its lines arrive, looking at each character once.

    A statement ends where `sqlite3.complete_statement` would first say so. Asking that at every
    semicolon would take quadratic time over a long text that is full of them.
    """

    def __init__(self) -> None:
        self.lines = 0
        # This is the line on which the last comment began that did not end on the same line.
        self.comment_line = 0
        self._state = "start"
        # This ends the quote or comment that an earlier line left open.
        self._closer = ""
        self._parts: list[str] = []
        self._start = (0, 0)

    @property
    def unfinished(self) -> bool:
        return self._state != "start" or bool(self._closer)

    @property
    def in_comment(self) -> bool:
        return self._closer == "*/"

    def feed(self, line: str) -> Iterator[ScriptStatement]:
        """Take one line with its line break, and yield the statements that it completes."""
        self.lines += 1
        start = position = 0
        while (match := self._next_token(line, position)) and (kind := match.lastgroup):
            position, text = match.end(), match[kind]
            if kind == "open_comment":
                self._closer, self.comment_line = "*/", self.lines
                break
            # Only a quote that is still open can take in the line break.
            self._closer = _CLOSERS[text[0]] if text[-1] == "\n" else ""
            if self._state == "start":
                if text == ";":
                    continue
                start = match.start(kind)
                self._start = (self.lines, start + 1)
            choices = _NEXT_STATE[self._state]
            self._state = choices.get(text.upper() if text.isascii() else None, choices[None])
            if self._state == "start":
                self._parts.append(line[start:position])
                yield self._take_statement()
        if self._state != "start":
            self._parts.append(line[start:])

    def finish(self) -> Iterator[ScriptStatement]:
        """Yield the statement so far, since the last one needs no semicolon."""
        if self._parts:
            yield self._take_statement()

    def _take_statement(self) -> ScriptStatement:
        text, self._parts = "".join(self._parts), []
        return ScriptStatement(text, *self._start)

    def _next_token(self, line: str, position: int) -> re.Match[str] | None:
        if self._closer:
            position = line.find(self._closer, position)
            if position < 0:
                return None
            position, self._closer = position + len(self._closer), ""
        if self._state == "ordinary" and (skipped := _SKIPPABLE.match(line, position)):
            position = skipped.end()
        return TOKEN.match(line, position)


def split_statements(script: str) -> Iterator[str]:
    """Yield each statement of a script that is not empty, without the comments before it."""
    splitter = StatementSplitter()
    # Since no line numbers are wanted, the script can be fed as one line.
    for statement in chain(splitter.feed(script), splitter.finish()):
        yield statement.text
