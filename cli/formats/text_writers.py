"""Writes rows as CSV, TSV, JSON or JSON Lines, so that `import` reads the same values back."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TextIO

from quorlite import RawJSON
from quorlite.cli.formats.cell_values import INFINITIES, looks_like_value
from quorlite.cli.formats.csv_quoting import (
    heading_needs_quotes,
    in_quotes,
    looks_like_rows,
    needs_quotes,
)
from quorlite.cli.formats.rows import encode_json
from quorlite.protocol.sql_values import SqlValue, to_json
from quorlite.query.parse.tokens import folded

Rows = Iterable[Sequence[SqlValue | RawJSON]]

_INFINITY_NAMES = {value: name for name, value in INFINITIES.items()}


@dataclass
class Written:
    """Counts the rows that were written to a file."""

    rows: int = 0
    empty_rows: int = 0
    """The number of CSV or TSV rows of nothing but NULL, which look like blank lines."""


def write_rows(file: TextIO, file_format: str, columns: Sequence[str], rows: Rows) -> Written:
    names = _distinct(columns)
    if file_format in ("json", "jsonl"):
        return _write_json(file, names, rows, as_array=file_format == "json")
    return _write_csv(file, names, rows, "\t" if file_format == "tsv" else ",")


def _distinct(columns: Sequence[str]) -> list[str]:
    """Make column names unique. A second `id` becomes `id:1`, as it does in SQLite's views."""
    names: dict[str, str] = {}
    for column in columns:
        name, repeats = column, 0
        while folded(name) in names:
            repeats += 1
            name = f"{column}:{repeats}"
        names[folded(name)] = name
    return list(names.values())


def _write_csv(file: TextIO, names: list[str], rows: Rows, delimiter: str) -> Written:
    written = Written()
    header = delimiter.join(map(heading_field, names))
    file.write(header + "\n")
    for row in rows:
        line = delimiter.join(map(_csv_field, row, names))
        is_doubtful = '"' in line and looks_like_rows(line, delimiter, len(names))
        file.write(line + ("\r\n" if is_doubtful else "\n"))
        written.rows += 1
        written.empty_rows += len(line) < len(names)
    return written


def heading_field(name: str) -> str:
    return in_quotes(name) if heading_needs_quotes(name) else name


def text_field(text: str, heading: str) -> str:
    """Spell text so that it stays text, both for `import` and in a spreadsheet."""
    # Unquoted, a row that equals the header would be taken for a repeat of it.
    marked = not text or text == heading or needs_quotes(text) or looks_like_value(text)
    return in_quotes(text) if marked else text


def _csv_field(value: SqlValue | RawJSON, heading: str) -> str:
    if isinstance(value, str):
        return text_field(value, heading)
    if value is None:
        return ""
    if isinstance(value, RawJSON):
        return _csv_field(value.text, heading)
    if isinstance(value, bytes):
        return f"x'{value.hex()}'"
    return _INFINITY_NAMES.get(value) or repr(value)


def _write_json(file: TextIO, names: list[str], rows: Rows, as_array: bool) -> Written:
    written = Written()
    labels = [encode_json(name) + ":" for name in names]
    for row in rows:
        text = "{" + ",".join(map(_json_member, labels, row)) + "}"
        file.write((",\n" if written.rows else "[\n") + text if as_array else text + "\n")
        written.rows += 1
    if as_array:
        file.write("\n]\n" if written.rows else "[]\n")
    return written


def _json_member(label: str, value: SqlValue | RawJSON) -> str:
    if type(value) is int:  # The encoder is slow to start for anything but text.
        return f"{label}{value}"
    return label + (value.text if isinstance(value, RawJSON) else encode_json(to_json(value)))
