"""Cuts delimited text into records, and works out whether its quotes are CSV's or mere text."""

import csv
from collections.abc import Iterator
from itertools import chain

from quorlite.cli.common.terminal import quoted
from quorlite.cli.formats.cell_values import looks_like_value
from quorlite.cli.formats.csv_quoting import (
    QuotedText,
    heading_needs_quotes,
    is_guarded,
    looks_like_rows,
    mark_quoted,
    quotes_everything,
)
from quorlite.cli.formats.file_layout import FileLayout
from quorlite.cli.formats.rows import ROW_CHARACTERS, BadFile, FileTraits

Record = tuple[int, list[str], int]
"""A record is the number of the line that it starts on, its fields, and its length."""

_QUOTING_ADVICE = (
    "give --quoting none if quotes are mere text in this file, and else --quoting csv."
)


class _NotQuoted(Exception):
    """A record that begins a field with a quote cannot be read as quoted."""


class Records:
    """Reads one file's records, and keeps the evidence so far of whether it quotes fields."""

    def __init__(
        self, layout: FileLayout, delimiter: str, spaced: bool, traits: FileTraits
    ) -> None:
        self._layout = layout
        self._delimiter = delimiter
        self._spaced = spaced
        self._traits = traits
        # CSV has a standard that quotes. Files with tabs or bars often do not.
        self._may_not_quote = layout.quoting is None and delimiter not in ",;"
        self._surely_quotes = layout.quoting == "csv"
        self._headings: list[str] = []
        self._first_quoted = self._first_stray = 0

    def read(self, lines: Iterator[str], first_line: int) -> Iterator[Record]:
        """Yield each record that is not empty, the header first."""
        csv.field_size_limit(ROW_CHARACTERS)
        if self._layout.quoting == "none":
            yield from self._unquoted(lines, first_line)
            return
        record_lines: list[str] = []

        def remembered() -> Iterator[str]:
            for text in lines:
                record_lines.append(text)
                yield text

        reader = csv.reader(
            remembered(), delimiter=self._delimiter, skipinitialspace=self._spaced, strict=True
        )
        line = first_line
        try:
            for values in reader:
                record = "".join(record_lines)
                if '"' in record or not self._headings:
                    values = self._with_quotes(values, record, line)
                record_lines.clear()
                if "".join(values).strip() or QuotedText in map(type, values):
                    yield line, values, len(record)
                line = first_line + reader.line_num
        except (csv.Error, _NotQuoted) as error:
            if not self._may_not_quote or self._first_quoted:
                raise BadFile(
                    line,
                    f'a quoted field in this row is not closed properly ({error}); end it with " '
                    'and write any quote inside it as "", or give --quoting none if quotes are '
                    "mere text in this file.",
                ) from None
            self._traits.notes["quotes"] = (
                f"Line {line} shows that the file does not quote its fields, so its quotes were "
                "kept as text."
            )
            yield from self._unquoted(chain(record_lines, lines), line)

    def _unquoted(self, lines: Iterator[str], first_line: int) -> Iterator[Record]:
        for line, text in enumerate(lines, first_line):
            values = text.rstrip("\r\n").split(self._delimiter)
            if "".join(values).strip():
                yield line, [v.lstrip(" ") for v in values] if self._spaced else values, len(text)

    def _with_quotes(self, values: list[str], record: str, line: int) -> list[str]:
        """Check the header or a record that has quotes, and mark its quoted fields as text."""
        marked = list(mark_quoted(values, record, self._spaced))
        if not self._headings:
            if len(marked) > 1:
                self._check_merged_rows(marked, len(marked), record, line)
            self._headings = marked
            self._traits.quotes_mark_text = not quotes_everything(marked)
            self._traits.ends_lines_with_lf = not record.endswith(("\r", "\r\n"))
            if QuotedText in map(type, marked):
                self._surely_quotes, self._first_quoted = True, line
        else:
            self._check_merged_rows(marked, len(self._headings), record, line)
            if not self._surely_quotes:
                self._infer_quoting(marked, record, line)
        return (
            [self._unguarded(v, line) for v in marked] if self._traits.quotes_mark_text else values
        )

    def _check_merged_rows(self, fields: list[str], width: int, record: str, line: int) -> None:
        """Refuse or report a record of several lines, each of which could be a row of its own."""
        if self._layout.quoting or not looks_like_rows(record, self._delimiter, width):
            return
        is_exported = self._traits.ends_lines_with_lf and record.endswith("\r\n")
        # Text seldom has just the right number of tabs or bars, whatever other quotes suggest.
        is_quoted = not (self._may_not_quote and width > 1) and (
            self._surely_quotes or any('"' in f for f in fields if isinstance(f, QuotedText))
        )
        if not (is_exported or is_quoted):
            raise BadFile(
                line,
                "a quote here is closed on a later line, yet each line between looks like a row; "
                + _QUOTING_ADVICE,
            )
        self._traits.notes.setdefault(
            "merged rows",
            f"A quote on line {line} is closed on a later line, so those lines were read as one "
            "row, although each looks like a row. --quoting none reads them as separate rows.",
        )

    def _infer_quoting(self, fields: list[str], record: str, line: int) -> None:
        """Learn from a record whether the file quotes its fields."""
        width, delimiter = len(self._headings), self._delimiter
        in_quotes = [field for field in fields if isinstance(field, QuotedText)]
        if self._may_not_quote and len(fields) != width == record.count(delimiter) + 1:
            raise _NotQuoted("the row would have too few fields")
        self._first_quoted = self._first_quoted or (line if in_quotes else 0)
        if any(mark in field for field in in_quotes for mark in ('"', delimiter, "\n", "\r")):
            self._surely_quotes = True
            self._traits.notes.pop("quotes", None)
        elif self._may_not_quote:
            self._check_needless_quotes(fields, in_quotes, line)

    def _check_needless_quotes(
        self, fields: list[str], in_quotes: list[QuotedText], line: int
    ) -> None:
        """Report needless quotes, or refuse them if the file also has quotes as text."""
        if not self._first_stray and any('"' in field for field in fields):
            self._first_stray = line
        if self._first_stray and self._first_quoted:
            raise BadFile(
                line,
                f"line {self._first_quoted} has a field in quotes, but line {self._first_stray} "
                f"has a quote as mere text; {_QUOTING_ADVICE}",
            )
        for field in in_quotes:
            has_reason = not field or heading_needs_quotes(field) or looks_like_value(field)
            if not has_reason and field not in self._headings:
                self._traits.notes.setdefault(
                    "quotes",
                    f"Dropped the quotes around {quoted(field)} on line {line}, and around any "
                    "other field. --quoting none keeps them.",
                )

    def _unguarded(self, field: str, line: int) -> str:
        """Drop the apostrophe that `export` puts before a formula, and report that."""
        if self._layout.keep_apostrophes or not is_guarded(field):
            return field
        self._traits.notes.setdefault(
            "apostrophes",
            f"Dropped the apostrophe of {quoted(field)} on line {line}, and of any field like it, "
            "since export puts one before a formula. --keep-apostrophes keeps them.",
        )
        return QuotedText(field[1:])
