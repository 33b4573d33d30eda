"""Prints rows as a table, CSV or JSON."""

import json
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import click

from quorlite import RawJSON, RowStream
from quorlite.cli.common.terminal import printable
from quorlite.cli.formats.text_writers import heading_field, text_field
from quorlite.protocol.sql_values import to_json

# A table goes through them twice, first to measure them.
Rows = Sequence[Sequence[Any]] | RowStream

# A longer value sticks out of its column, and does not widen every other row.
WIDEST_COLUMN = 60
CHARACTERS_AT_ONCE = 64 * 1024


def print_rows(mode: str, columns: Sequence[str], rows: Rows) -> None:
    lines, characters = [], 0
    for line in FORMATS[mode](columns, rows):
        lines.append(line)
        if (characters := characters + len(line) + 1) >= CHARACTERS_AT_ONCE:
            print_text("\n".join(lines))
            lines, characters = [], 0
    if lines:
        print_text("\n".join(lines))


def print_text(text: str) -> None:
    """Print text as UTF-8 whatever the locale, escaping control characters only on a terminal."""
    click.echo((printable(text, keep="\t\n") if sys.stdout.isatty() else text).encode())


def _table(columns: Sequence[str], rows: Rows) -> Iterator[str]:
    from rich.cells import cell_len

    def cells_of(row: Sequence[Any]) -> list[str]:
        return [printable(_text(value)) for value in row]

    widths = [min(cell_len(cell), WIDEST_COLUMN) for cell in cells_of(columns)]
    numeric = [True] * len(columns)
    for row in rows:
        for place, value in enumerate(row):
            numeric[place] &= isinstance(value, int | float | None)
            if widths[place] < WIDEST_COLUMN:
                width = min(cell_len(printable(_text(value))), WIDEST_COLUMN)
                widths[place] = max(widths[place], width)
    lines = chain([cells_of(columns), ["-" * width for width in widths]], map(cells_of, rows))
    if not numeric[-1]:
        widths[-1] = 0
    for line in lines:
        padded = []
        for cell, width, to_the_right in zip(line, widths, numeric, strict=True):
            padding = " " * (width - cell_len(cell))
            padded.append(padding + cell if to_the_right else cell + padding)
        yield "  ".join(padded)


def _csv(columns: Sequence[str], rows: Rows) -> Iterator[str]:
    def field(value: object, heading: str) -> str:
        text = "" if value is None else _text(value)
        # A key's value that is a number stays one, and is no formula even with a minus.
        is_text = isinstance(value, str) or (
            isinstance(value, RawJSON) and text[0] not in "-0123456789"
        )
        return text_field(text, heading) if is_text else text

    yield ",".join(map(heading_field, columns))
    yield from (",".join(map(field, row, columns)) for row in rows)


def _json(columns: Sequence[str], rows: Rows) -> Iterator[str]:
    def member(name: str, value: Any) -> str:
        return f"{name}:{value.text if isinstance(value, RawJSON) else encode(to_json(value))}"

    encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
    names = [encode(name) for name in _distinct(columns)]
    for number, row in enumerate(rows, 1):
        before, after = "[" if number == 1 else "", "]" if number == len(rows) else ","
        yield before + "{" + ",".join(map(member, names, row)) + "}" + after
    if not rows:
        yield "[]"


def _distinct(columns: Sequence[str]) -> list[str]:
    """Rename repeated columns, since a JSON parser would keep only one member of each name."""
    names: dict[str, None] = {}
    for column in columns:
        name, repeats = column, 0
        while name in names or (repeats and name in columns):
            repeats += 1
            name = f"{column}:{repeats}"
        names[name] = None
    return list(names)


def _text(value: object) -> str:
    match value:
        case None:
            return "NULL"
        case bytes():
            return f"x'{value.hex()}'"
        case float() if math.isinf(value):
            return "Inf" if value > 0 else "-Inf"
        case RawJSON():
            return value.text
    return str(value)


FORMATS: dict[str, Callable[[Sequence[str], Rows], Iterator[str]]] = {
    "table": _table,
    "csv": _csv,
    "json": _json,
}
