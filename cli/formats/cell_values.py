"""Converts a file's cells to SQL values. What SQLite cannot hold exactly stays text."""

import math
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import msgspec

from quorlite.cli.common.exact_json import Number
from quorlite.cli.formats.csv_quoting import QuotedText
from quorlite.cli.formats.numerals import looks_like_number
from quorlite.cli.formats.rows import FileRow, RowRun
from quorlite.protocol.sql_values import SqlValue, from_json

Cell = str | Number | bool | bytes | float | None
"""A plain `str` is a CSV field that may spell any value. Text that is surely text is QuotedText."""

INFINITIES = {"Infinity": math.inf, "-Infinity": -math.inf}

# This matches values as an export spells them. Other spellings of numbers depend on their column.
_SPELLED_VALUE = re.compile(
    r"(?P<integer>0|-?[1-9][0-9]*)"
    r"|(?P<real>-?(?:0|[1-9][0-9]*)(?:\.[0-9]+(?:[eE][-+]?[0-9]+)?|[eE][-+][0-9]+))"
    r"|(?P<infinity>-?Infinity)"
    r"|x'(?P<blob>(?:[0-9a-f]{2})*+)'"
)
_LONGEST_INTEGER = len(str(-(2**63)))
_split_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def cells_of(run: RowRun) -> Mapping[str, Sequence[Cell]]:
    """Return a run's cells by column name."""
    if run.sources is None:
        return run.columns
    rows = list(run.rows())
    return {name: [_json_cell(row, name, row.fields[name]) for row in rows] for name in run.columns}


def json_text_of(row: FileRow, name: str) -> QuotedText:
    """Return the JSON text of a row's member, as the file spells it."""
    return QuotedText(_split_object(row.json)[name], "utf-8")


def value_of(cell: Cell) -> SqlValue:
    """Return the value of a cell, reading numbers and blobs only as `export` spells them."""
    if type(cell) is str:
        return _spelled_value(cell) if cell else None
    if isinstance(cell, Number):
        return number_of(cell.text)
    return int(cell) if isinstance(cell, bool) else cell


def number_of(plain: str) -> int | float | str:
    """Parse a number in JSON's spelling, or return the text if SQLite would round it."""
    return _integer(plain) if plain.lstrip("-").isdigit() else _real(plain)


def text_of(cell: Cell) -> SqlValue:
    """Return a cell's value for a TEXT column, spelled as the file spells it."""
    if type(cell) is str:
        return cell or None
    if isinstance(cell, Number):
        return cell.text
    return str(cell).lower() if isinstance(cell, bool) else cell


def all_match(pattern: str, cells: Sequence[Any]) -> bool:
    """Whether every cell is a bare field of one line that matches, going by a single search."""
    if set(map(type, cells)) != {str}:
        return False
    lines = "\n".join(cells) + "\n"
    return lines.count("\n") == len(cells) and bool(re.fullmatch(f"(?:(?:{pattern})\n)*+", lines))


def looks_like_value(text: str) -> bool:
    """Whether a CSV field with this text, and no quotes, could be taken for a number or a blob."""
    if _SPELLED_VALUE.fullmatch(text):
        return True
    # Any other row of digits has a zero in front, and is read as text.
    return not text.isdigit() and looks_like_number(text)


def _json_cell(row: FileRow, name: str, value: Any) -> Cell:
    if isinstance(value, str):
        return QuotedText(value)
    if isinstance(value, dict):
        with suppress(ValueError):
            tagged = from_json(value)
            assert isinstance(tagged, bytes | float)
            return tagged
    cell: Cell = json_text_of(row, name) if isinstance(value, dict | list) else value
    return cell


def _spelled_value(text: str) -> SqlValue:
    found = _SPELLED_VALUE.fullmatch(text)
    if found is None:
        return text
    match found.lastgroup:
        case "integer":
            return _integer(text)
        case "real":
            return _real(text)
        case "infinity":
            return INFINITIES[text]
    return bytes.fromhex(found["blob"])


def _integer(text: str) -> int | str:
    if len(text) <= _LONGEST_INTEGER and -(2**63) <= (number := int(text)) < 2**63:
        return number
    return text


def _real(text: str) -> float | str:
    """Parse a real, or return the text if the nearest real has other digits."""
    nearest = float(text)
    if len(text) <= sys.float_info.dig and "e" not in text and "E" not in text:
        return nearest
    shortest = repr(nearest)
    with suppress(ArithmeticError):  # The exponent has more than 18 digits.
        if shortest == text or Decimal(shortest) == Decimal(text):
            return nearest
    return text
