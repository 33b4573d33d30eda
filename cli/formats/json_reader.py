"""Reads rows from a JSON array or from JSON Lines, holding only a window of the file."""

import json
import re
from collections.abc import Iterator

from quorlite.cli.common.exact_json import DECODER, on_one_line
from quorlite.cli.common.terminal import quoted
from quorlite.cli.formats.rows import ROW_CHARACTERS, BadFile, FileRow
from quorlite.protocol.limits import KIB, MIB

WINDOW_CHARACTERS = 64 * KIB
# A token that the window's end cuts short is reported no further back than this.
_LONGEST_TOKEN = len(r"\ud83d\ude00")
_WHITESPACE = re.compile(r"[ \t\r\n]*")


def read_json(chunks: Iterator[str], first_line: int) -> Iterator[FileRow]:
    """Yield the objects of a JSON array or of JSON Lines.

    The first character tells which it is, since the suffix `.json` is used for both.
    """
    window = _Window(chunks, first_line)
    if not window.take("["):
        while window.peek():
            yield window.take_row()
        return
    if not window.take("]"):
        yield window.take_row()
        while window.take(","):
            yield window.take_row()
        if not window.take("]"):
            raise window.unexpected('"," or "]" after a row')
    if window.peek():
        raise window.unexpected("nothing after the array")


class _Window:
    """Buffers the part of the file that is being parsed, and counts its lines."""

    def __init__(self, chunks: Iterator[str], line: int) -> None:
        self._chunks = chunks
        self._line = line
        self._text = ""
        self._position = 0

    def peek(self) -> str:
        """Skip white space and return the next character, or "" at the end of the file."""
        while True:
            whitespace = _WHITESPACE.match(self._text, self._position)
            assert whitespace
            self._advance(whitespace.end())
            if self._position < len(self._text) or not self._extend():
                return self._text[self._position : self._position + 1]

    def take(self, character: str) -> bool:
        """Consume the next character if it is this one, and return whether it was."""
        if found := self.peek() == character:
            self._position += 1
        return found

    def take_row(self) -> FileRow:
        if self.peek() != "{":
            raise self.unexpected("a row, which is a JSON object in { }")
        while True:
            try:
                fields, end = DECODER.raw_decode(self._text, self._position)
                row = FileRow(self._line, fields, on_one_line(self._text[self._position : end]))
            except json.JSONDecodeError as error:
                self._extend_or_fail(error)
            except RecursionError:
                raise BadFile(self._line, "the row is nested too deeply.") from None
            except ValueError as error:
                raise BadFile(self._line, f"{error}.") from None
            else:
                self._advance(end)
                return row

    def unexpected(self, expected: str) -> BadFile:
        rest = self._text[self._position : self._position + 20].splitlines()
        found = quoted(rest[0]) if rest else "the end of the file"
        return BadFile(self._line, f"expected {expected}, but found {found}.")

    def _extend_or_fail(self, error: json.JSONDecodeError) -> None:
        """Read more if the window's end may have caused the error, and else raise BadFile."""
        cut_short = error.msg.startswith("Unterminated") or (
            len(self._text) - error.pos <= _LONGEST_TOKEN
        )
        if len(self._text) - self._position > ROW_CHARACTERS:
            raise BadFile(self._line, f"the row is longer than {ROW_CHARACTERS // MIB} MiB.")
        line = self._line + self._text.count("\n", self._position, error.pos)
        if not (cut_short and self._extend()):
            where = "" if line == self._line else f", in the row that starts on line {self._line}"
            cause = error.msg.removesuffix(" at").removesuffix(" starting")
            raise BadFile(line, f"invalid JSON ({cause}){where}.") from None

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _extend(self) -> bool:
        # Doubling keeps the repeated parsing of one long row linear.
        wanted = max(WINDOW_CHARACTERS, len(self._text) - self._position)
        more: list[str] = []
        for chunk in self._chunks:
            more.append(chunk)
            wanted -= len(chunk)
            if wanted <= 0:
                break
        self._text = self._text[self._position :] + "".join(more)
        self._position = 0
        return bool(more)
