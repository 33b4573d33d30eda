"""Decides whether a column's decimal mark is a point or a comma.

A value such as 1.200 is a different number with each mark. Another column's commas never decide
it, since they may belong to a list or to a column from another source, and a wrong guess is off by
a factor of 1,000.
"""

import re
from collections.abc import Mapping

from quorlite.cli.common.terminal import quoted
from quorlite.cli.formats.numerals import Mark, numeral_in
from quorlite.cli.formats.rows import BadFile
from quorlite.cli.importer.column_survey import CellKind, ColumnSurvey, Place

_AMOUNT_WITH_COMMA = re.compile(r",[0-9]{1,2}\s*[%$€£¥]|[$€£¥][0-9.\s]+,[0-9]{1,2}\Z")


def columns_by_mark(surveys: Mapping[str, ColumnSurvey]) -> dict[Mark, str]:
    """Return each mark that the file plainly uses, with the first column that has it."""
    columns: dict[Mark, str] = {}
    for name, survey in surveys.items():
        is_text = CellKind.QUOTED in survey.first or survey.first_code
        # Some languages write "first" and "second" as 1. and 2.
        point = survey.first.get(CellKind.POINT)
        has_ordinals = point and point.text.rstrip().endswith(".")
        if not (is_text or has_ordinals) and survey.numbers_less_words >= 0:
            for mark in survey.proven_marks:
                columns.setdefault(mark, name)
        amount = survey.first.get(CellKind.AMOUNT)
        if amount and _AMOUNT_WITH_COMMA.search(amount.text):
            columns.setdefault("comma", name)
    return columns


def mark_of_column(
    name: str,
    survey: ColumnSurvey,
    holds_integers: bool,
    in_file: Mapping[Mark, str],
    delimiter: str | None,
) -> Mark:
    """Return a column's mark, or raise BadFile without advice if it could be either.

    `in_file` is the result of `columns_by_mark`.
    """
    first = survey.first
    point, comma = first.get(CellKind.POINT), first.get(CellKind.COMMA)
    if point and comma:
        raise BadFile(
            comma.line,
            f"{quoted(comma.text)} in the column {quoted(name)} is a number only with a decimal "
            f"comma, and {quoted(point.text)} on line {point.line} only with a point",
        )
    if comma and delimiter == ",":
        raise BadFile(
            comma.line,
            f"{quoted(comma.text)} in the column {quoted(name)} is a number only with a decimal "
            "comma, which is unusual where commas separate the fields",
        )
    if point or comma:
        return "point" if point else "comma"

    only_points, only_commas = in_file.keys() == {"point"}, in_file.keys() == {"comma"}
    if with_comma := first.get(CellKind.WITH_COMMA):
        is_usual = holds_integers and delimiter == "," and not only_commas
        if not (is_usual or (only_points and delimiter != ";")):
            raise _ambiguous(name, with_comma, in_file)
    if dotted := first.get(CellKind.DOTTED_WITH_ZERO) or first.get(CellKind.DOTTED):
        if delimiter == ";":  # Spreadsheets use semicolons where the comma is the decimal mark.
            is_doubtful = not only_points
        elif delimiter == ",":  # An export may have the text "1,2" beside 1.234, but never 1.200.
            is_doubtful = only_commas and CellKind.DOTTED_WITH_ZERO in first
        else:
            is_doubtful = only_commas
        if is_doubtful or holds_integers:
            raise _ambiguous(name, dotted, in_file)
    return "point"


def _ambiguous(name: str, place: Place, in_file: Mapping[Mark, str]) -> BadFile:
    point, comma = numeral_in(place.text, "point"), numeral_in(place.text, "comma")
    assert point and comma
    other = in_file.get("comma")
    return BadFile(
        place.line,
        f"{quoted(place.text)} in the column {quoted(name)} is {float(point.plain):g} with a "
        f"decimal point, and {float(comma.plain):g} with a decimal comma"
        + ("" if other is None else f", which the column {quoted(other)} seems to have"),
    )
