"""Shows users' text without letting it drive the terminal."""

import json
import re
import shutil
import sys
from collections.abc import Iterable

import click

from quorlite.protocol.answers.data import StatementProgress

# Control characters, overrides of the writing direction, and bytes that were not text.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# JSON has already escaped those below the space, except as white space between its tokens.
_JSON_WHITESPACE = "\t\r\n"
_QUOTED_CHARACTERS = 80


def printable(text: str, keep: str = "") -> str:
    """Spell every unsafe character of a text as a JSON escape, but those in `keep`."""
    return _UNSAFE.sub(
        lambda found: found[0] if found[0] in keep else json.dumps(found[0])[1:-1], text
    )


def quoted(text: str) -> str:
    """Quote a key, a column or a value for a message."""
    if len(text) > _QUOTED_CHARACTERS:
        text = text[:_QUOTED_CHARACTERS] + "..."
    return printable(json.dumps(text, ensure_ascii=False))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def progress_in_words(phase: str, rows: int, total: int | None) -> str:
    if total:
        return f"{phase}, {rows:,} of {counted(total, 'row')}"
    return f"{phase}, {counted(rows, 'row')}" if rows else phase


class ProgressLine:
    """Shows a statement's progress on the terminal's last line."""

    def __init__(self) -> None:
        self._shown = ""

    def show(self, progress: StatementProgress | None) -> None:
        """Write over what was shown before, or with None clear it."""
        words = progress_in_words(progress.phase, progress.rows, progress.total) if progress else ""
        # A line that wrapped could not be written over.
        line = printable(words)[: shutil.get_terminal_size().columns - 1]
        if line != self._shown:
            self._shown = line
            click.echo(f"\r{line}\x1b[K", nl=False, err=True)


def tell(sentences: Iterable[str]) -> None:
    """Print each sentence as a line of standard error."""
    for sentence in sentences:
        click.echo(printable(sentence), err=True)


def echo_json(text: str) -> None:
    """Print JSON as UTF-8 whatever the locale: untouched to a pipe, escaped to a terminal."""
    click.echo((printable(text, keep=_JSON_WHITESPACE) if sys.stdout.isatty() else text).encode())
