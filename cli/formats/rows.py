"""Defines the rows that every file reader yields, and the error that it raises."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import click

from quorlite.cli.common.terminal import printable
from quorlite.protocol.limits import MIB

# No cluster can be set to take a larger value. This keeps an unclosed quote from filling memory.
ROW_CHARACTERS = 64 * MIB

OnHeader = Callable[[int, list[str]], object]
"""A callback that gets the header's line and column names, even if the file has no rows."""

encode_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


@dataclass(slots=True)
class FileRow:
    """Holds one row of a file, with its fields by column name."""

    line: int
    """Where the row starts in its file, counting from 1."""
    fields: dict[str, Any]
    source: str | None = None
    """The row's own text, if the file is JSON."""

    @property
    def json(self) -> str:
        """The row as one JSON object, with its numbers as the file spells them."""
        return self.source or encode_json(self.fields)


@dataclass
class FileTraits:
    """Records what reading a file has shown of it. Each pass over the file finds the same."""

    # JSON has no delimiter.
    delimiter: str | None = None
    commas_separate_columns: bool = False
    quotes_mark_text: bool = False
    ends_lines_with_lf: bool = False
    # The name that was given to a first column which has values and no heading.
    index_column: str | None = None
    # What the user should know of how the file was read, a sentence or two for each subject.
    notes: dict[str, str] = field(default_factory=dict)

    def report(self) -> None:
        """Print the notes to standard error."""
        for note in self.notes.values():
            click.echo(printable(note), err=True)


class BadFile(Exception):
    """The file cannot be read without guessing or losing something."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")
        self.line = line
        self.problem = problem
