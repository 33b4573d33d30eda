"""Reads rows from delimited text. The first row names the columns, and fields stay text."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from quorlite.cli.common.terminal import counted, quoted
from quorlite.cli.formats.csv_records import Records
from quorlite.cli.formats.file_layout import FileLayout
from quorlite.cli.formats.rows import BadFile, FileTraits, OnHeader, Record

_DELIMITERS = ",;\t|"
_EXCEL_DELIMITER_LINE = re.compile(r'"?sep=([^"\r\n])"?[\r\n]*')
_QUOTED_TEXT = re.compile(r'"[^"]*("|$)')


def read_csv(
    lines: Iterator[str],
    first_line: int,
    layout: FileLayout,
    traits: FileTraits,
    on_header: OnHeader | None,
) -> Iterator[Record]:
    """Yield the rows of a CSV or TSV file, and record in `traits` what it shows of itself.

    With no delimiter in the layout, the header's most frequent one is used.
    """
    delimiter = layout.delimiter
    for header_line, header in enumerate(lines, first_line):  # noqa: B007
        if declared := _EXCEL_DELIMITER_LINE.fullmatch(header):
            delimiter = delimiter or declared[1]
        elif header.strip(_DELIMITERS + ' "\r\n'):
            break
    else:
        return
    # A spreadsheet's heading may hold a line break, with the first delimiter only after it.
    header_lines = [header]
    quotes = layout.quoting != "none"
    unclosed = quotes and header.startswith('"') and header.count('"') % 2
    while unclosed and len(header_lines) < 10 and (more := next(lines, "")):
        header_lines.append(more)
        unclosed = '"' not in more
    unquoted = _QUOTED_TEXT.sub("x", "".join(header_lines)) if quotes else header
    delimiter = delimiter or _find_delimiter(unquoted, header_line, layout)
    # Someone who types "id, name" does not mean the spaces on the lines below either.
    spaced = 0 < unquoted.count(delimiter) == unquoted.count(delimiter + " ")

    records = Records(layout, delimiter, spaced, traits).read(
        chain(header_lines, lines), header_line
    )
    _, headings, _ = next(records, (header_line, [], 0))
    columns = [heading.strip() for heading in headings]
    for column, count in Counter(columns).items():
        if column and count > 1:
            raise BadFile(header_line, f"the header names the column {quoted(column)} twice.")
    traits.delimiter = delimiter
    traits.commas_separate_columns = delimiter == "," and len(columns) > 1
    first = list(islice(records, 1)) if columns[:1] == [""] else []
    if first and (index := _index_name(columns, first[0][1])):
        columns[0] = traits.index_column = index
    names, width = [column for column in columns if column], len(columns)
    if on_header:
        on_header(header_line, names)
    is_all_named = len(names) == width
    for line, values, length in chain(first, records):
        if values == headings and [*map(type, values)] == [*map(type, headings)]:
            raise BadFile(line, "the header appears again; remove it.")
        if len(values) != width or not is_all_named:
            values = _named_values(values, columns, line, header_line)
        yield line, values, length, names, None


def _find_delimiter(header: str, line: int, layout: FileLayout) -> str:
    counts = Counter({delimiter: header.count(delimiter) for delimiter in _DELIMITERS})
    (first, most), (second, next_most) = counts.most_common(2)
    # A TSV file's headings may hold commas, but one with no tab at all may be misnamed.
    if layout.format == "tsv" and (counts["\t"] or not most):
        return "\t"
    if most == next_most > 0:
        raise BadFile(
            line,
            f"the columns could be separated by {quoted(first)} or by {quoted(second)}; "
            "say which with --delimiter.",
        )
    return first


def _index_name(columns: list[str], first_row: list[str]) -> str | None:
    """Name a first column that has values and no heading, as pandas and R write their index."""
    if columns[:1] != [""] or not any(columns[1:2]) or not first_row[0].strip():
        return None
    name = "index"
    while name in map(str.casefold, columns):
        name += "_"
    return name


def _named_values(values: list[str], columns: list[str], line: int, header_line: int) -> list[str]:
    """Return the values of the columns that have names, and refuse a value that has no column."""
    if len(values) != len(columns):
        raise BadFile(
            line,
            f"the row has {counted(len(values), 'field')}, but the header on line {header_line} "
            f"has {len(columns)}; mend the row, or use --skip-lines if that is not the header.",
        )
    # Spreadsheets save the empty columns beside a table too.
    for number, (column, value) in enumerate(zip(columns, values, strict=True), 1):
        if not column and value.strip():
            raise BadFile(
                line,
                f"column {number} holds {quoted(value)} but has no name on line "
                f"{header_line}; name it, or use --skip-lines if that is not the header.",
            )
    return [value for column, value in zip(columns, values, strict=True) if column]
