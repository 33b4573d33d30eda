"""Defines what quotes mean beyond CSV's own rules, for both the reader and the writer.

Quotes mark a field as text, which tells "42" from 42 and "" from NULL. Text that a spreadsheet
would run as a formula also gets an apostrophe, as does text that looks as if it had been given one.
"""

import re
from collections.abc import Iterator

# East Asian spreadsheets take the full-width signs too.
_SIGN = r"[=+\-@\uff1d\uff0b\uff0d\uff20]"
_FORMULA = re.compile(rf"'*(?:\s*{_SIGN}|[\t\r])")
# Many spreadsheets split at semicolons, and would find a formula after one.
_NEEDS_QUOTES = re.compile(rf'[,\t"\r\n]|\A[\s\ufeff]|\s\Z|;\s*+{_SIGN}')


class QuotedText(str):
    """Holds a field that the file marks as text, so that it is never read as a number."""

    __slots__ = ()


def needs_quotes(text: str) -> bool:
    return bool(_NEEDS_QUOTES.search(text) or _FORMULA.match(text))


def heading_needs_quotes(name: str) -> bool:
    """Whether a heading must be quoted.

    Any delimiter needs quotes there, since a reader finds the file's delimiter by counting.
    """
    return needs_quotes(name) or ";" in name or "|" in name


def in_quotes(text: str) -> str:
    """Quote a field, with an apostrophe in front if a spreadsheet would run it as a formula."""
    guard = "'" if _FORMULA.match(text) else ""
    return '"' + guard + text.replace('"', '""') + '"'


def is_guarded(field: str) -> bool:
    """Whether a field begins with the apostrophe that `in_quotes` puts before a formula."""
    return isinstance(field, QuotedText) and field.startswith("'") and bool(_FORMULA.match(field))


def mark_quoted(values: list[str], record: str, spaced: bool) -> Iterator[str]:
    """Yield a record's values, with those that were in quotes as QuotedText.

    The csv module does not say which had quotes, so each is found in the record's text.
    """
    position = 0
    for value in values:
        while spaced and record.startswith(" ", position):
            position += 1
        if record.startswith('"', position):
            position += value.count('"') + 2
            yield QuotedText(value)
        else:
            yield value
        position += len(value) + 1


def quotes_everything(headings: list[str]) -> bool:
    """Whether a heading has needless quotes, in which case quotes do not mark text."""
    return any(isinstance(name, QuotedText) and not heading_needs_quotes(name) for name in headings)


def looks_like_rows(record: str, delimiter: str, width: int) -> bool:
    """Whether a record with a quoted line break could be rows of a file that does not quote.

    Commas and semicolons are common in text, so two lines that merely have as many are not enough.
    A writer ends such a record with CRLF and the others with LF, to say that it means its quotes.
    """
    lines = record.rstrip("\r\n").replace("\r", "\n").split("\n")
    if len(lines) < 2:
        return False
    rows = [line.split(delimiter) for line in lines if line.replace(delimiter, "").strip()]
    if len(rows) < 2 or any(len(row) != width for row in rows):
        return False
    if delimiter not in ",;":
        return True
    columns = zip(*rows, strict=True)
    return width > 1 and (len(rows) > 2 or any(all(map(str.isdigit, c)) for c in columns))
