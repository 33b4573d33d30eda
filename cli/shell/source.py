"""Reads the lines of a script, in the groups in which they arrive."""

import re
from collections.abc import Iterator
from io import BufferedIOBase

from quorlite.cli.formats.rows import BadFile
from quorlite.protocol.limits import MIB

READ_BYTES = 1 * MIB
_QUOTED = re.compile(r"'[^']*'")
_LONE_RETURN = re.compile(r"\r[^\r\n]")


def read_lines(file: BufferedIOBase) -> Iterator[Iterator[str]]:
    """Yield groups of lines, each of which is all that could be read without waiting.

    The caller should run a group before it asks for the next, which may be slow to come.
    """
    lines_read = 0
    partial_line = bytearray()
    while chunk := file.read1(READ_BYTES):
        partial_line += chunk
        if b"\n" in chunk:
            *lines, partial_line = partial_line.split(b"\n")
            yield (_decode(line + b"\n", n) for n, line in enumerate(lines, lines_read + 1))
            lines_read += len(lines)
    yield iter([_decode(partial_line, lines_read + 1)])


def _decode(line: bytearray, number: int) -> str:
    if number == 1 and line.startswith(b"SQLite format 3\0"):
        raise BadFile(1, "this is a database, not a script; load it with `quorlite import`.")
    try:
        text = line.decode("utf-8-sig" if number == 1 else "utf-8")
    except UnicodeDecodeError:
        raise BadFile(number, "the text is not UTF-8; convert it, as with iconv.") from None
    # The first comment in such a file would silently swallow the rest of it.
    if number == 1 and _LONE_RETURN.search(_QUOTED.sub("", text)):
        raise BadFile(1, "the lines end with CR alone; save the script with LF or CRLF.")
    return text
