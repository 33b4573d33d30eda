"""What quotes mean in a CSV file beyond CSV's own rules. The reader and the writer agree on it.

Quotes mark a field as text, which tells "42" from 42 and "" from NULL. Text that a spreadsheet
would run as a formula also gets an apostrophe, as does text that looks as if it had been given one.
"""

import re
from collections.abc import Iterator

# Any of the delimiters, since a reader finds the file's own by counting them.
_NEEDS_QUOTES = re.compile(r'[,;\t|"\r\n]|\A[\s\ufeff]|\s\Z')
# East Asian spreadsheets take the full-width signs too.
_FORMULA = re.compile(r"'*(?:\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r])")


class QuotedText(str):
    """A field that the file marks as text."""

    __slots__ = ()


def needs_quotes(text: str) -> bool:
    return bool(_NEEDS_QUOTES.search(text) or _FORMULA.match(text))


def in_quotes(text: str) -> str:
    guard = "'" if _FORMULA.match(text) else ""
    return '"' + guard + text.replace('"', '""') + '"'


def mark_quoted(values: list[str], record: str, spaced: bool) -> Iterator[str]:
    """The csv module does not say which fields had quotes, so find each in the record's text."""
    position = 0
    for value in values:
        while spaced and record.startswith(" ", position):
            position += 1
        if record.startswith('"', position):
            position += value.count('"') + 2
            guarded = value.startswith("'") and _FORMULA.match(value)
            yield QuotedText(value[1:] if guarded else value)
        else:
            yield value
        position += len(value) + 1


def quotes_by_habit(headings: list[str]) -> bool:
    """A file that quotes a heading for no reason means nothing by its other quotes."""
    return any(isinstance(name, QuotedText) and not needs_quotes(name) for name in headings)
