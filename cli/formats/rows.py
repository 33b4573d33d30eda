"""Defines the rows that every file reader yields, and the error that it raises."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import click

from quorlite.cli.common.terminal import printable
from quorlite.protocol.limits import KIB, MIB

# No cluster can be set to take a larger value. This keeps an unclosed quote from filling memory.
ROW_CHARACTERS = 64 * MIB

# A run ends at each multiple of these rows, as a batch does, or at so many characters. The first
# runs are short, since each is surveyed by what the earlier ones have shown.
RUN_ROWS, RUN_CHARACTERS = 500, 64 * KIB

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


@dataclass(slots=True)
class RowRun:
    """Holds neighbouring rows that have the same fields, by column, so that they share the work."""

    lines: Sequence[int]
    columns: dict[str, Sequence[Any]]
    # This is about as long as the rows are in the file.
    characters: int
    sources: Sequence[str | None] | None = None

    def rows(self) -> Iterator[FileRow]:
        for place, line in enumerate(self.lines):
            fields = {name: column[place] for name, column in self.columns.items()}
            yield FileRow(line, fields, self.sources[place] if self.sources else None)


Record = tuple[int, Sequence[Any], int, Sequence[str], str | None]
"""A row's line, values, length and names of fields, and its own text if the file is JSON."""


def in_runs(records: Iterable[Record]) -> Iterator[RowRun]:
    """Gather rows into runs. The rows above a fault come before it is raised."""
    run: list[Record] = []
    characters, end = 0, 1
    try:
        for number, record in enumerate(records, 1):
            if run and record[3] != run[0][3]:
                yield _run_of(run, characters)
                run, characters = [], 0
            run.append(record)
            characters += record[2]
            if number == end or characters >= RUN_CHARACTERS:
                yield _run_of(run, characters)
                run, characters = [], 0
                end = min(2 * number, number - number % RUN_ROWS + RUN_ROWS)
    except BadFile:
        if run:
            yield _run_of(run, characters)
        raise
    if run:
        yield _run_of(run, characters)


def _run_of(records: list[Record], characters: int) -> RowRun:
    lines, rows, _, names, sources = zip(*records, strict=True)
    columns: dict[str, Sequence[Any]] = dict(zip(names[0], zip(*rows, strict=True), strict=True))
    return RowRun(lines, columns, characters, sources if sources[0] else None)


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
