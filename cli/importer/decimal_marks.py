"""Settles a column's decimal mark from its own cells, the other columns or the file's delimiter."""

from collections.abc import Iterable

from quorlite.cli.common.terminal import quoted
from quorlite.cli.formats.numerals import Mark, numeral_in
from quorlite.cli.formats.rows import BadFile, FileTraits
from quorlite.cli.importer.column_survey import CellKind, ColumnSurvey, Place

_PROOFS: dict[Mark, CellKind] = {"point": CellKind.POINT, "comma": CellKind.COMMA}


def mark_of_file(surveys: Iterable[ColumnSurvey], found: FileTraits) -> Mark | None:
    """Give the mark that the columns of numbers show, if they agree."""
    numeric = (s for s in surveys if CellKind.WORD not in s.first and CellKind.QUANTITY in s.first)
    shown = {mark for s in numeric for mark, sight in _PROOFS.items() if sight in s.first}
    if found.delimiter == ",":
        shown.discard("comma")  # There "12,50" may be an export's text.
    return shown.pop() if len(shown) == 1 else None


def mark_of_column(
    name: str, survey: ColumnSurvey, holds_integers: bool, of_file: Mark | None, found: FileTraits
) -> Mark:
    """Raises BadFile, with no advice, if the column's numbers could be read in two ways."""
    first = survey.first
    point, comma = first.get(CellKind.POINT), first.get(CellKind.COMMA)
    if point and comma:
        raise BadFile(
            comma.line,
            f"{quoted(comma.text)} in the column {quoted(name)} is a number only with a decimal "
            f"comma, and {quoted(point.text)} on line {point.line} only with a point",
        )
    if comma and found.delimiter == ",":
        raise BadFile(
            comma.line,
            f"{quoted(comma.text)} in the column {quoted(name)} is a number only with a decimal "
            "comma, which is unusual where commas separate the fields",
        )
    if point or comma:
        return "point" if point else "comma"
    dotted = first.get(CellKind.DOTTED_WITH_ZERO) or first.get(CellKind.DOTTED)
    with_comma = first.get(CellKind.WITH_COMMA)
    # A column of integers may follow the others only if that gives it integers.
    doubtful = (dotted if of_file == "point" else with_comma) if holds_integers else None
    if of_file is None:
        doubtful = with_comma or (
            dotted if holds_integers or not _has_points(survey, found) else None
        )
    if doubtful:
        raise _either(name, doubtful)
    if dotted and of_file is None and not found.commas_separate_columns:
        found.notes[f"mark {name}"] = (
            f"Read {quoted(dotted.text)} on line {dotted.line} with a decimal point. "
            "--decimal comma reads the point as a separator of thousands."
        )
    return of_file or "point"


def _has_points(survey: ColumnSurvey, found: FileTraits) -> bool:
    """Whether 1.234 is as a program writes a real, where nothing else shows the mark."""
    if CellKind.DOTTED_WITH_ZERO not in survey.first:
        return found.delimiter in (",", "\t", None)
    # A program that writes 1.200 for 1.2 would write 3.000 for 3.
    return found.commas_separate_columns and CellKind.INTEGER not in survey.first


def _either(name: str, place: Place) -> BadFile:
    point, comma = numeral_in(place.text, "point"), numeral_in(place.text, "comma")
    assert point and comma
    return BadFile(
        place.line,
        f"{quoted(place.text)} in the column {quoted(name)} is {float(point.plain):g} with a "
        f"decimal point, and {float(comma.plain):g} with a decimal comma",
    )
