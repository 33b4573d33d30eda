"""Decides from a whole file how each column's cells are read, and a new column's type.

A new column gets the narrowest type that changes none of its values. Where the file could mean two
things, it is refused with the option that settles it.
"""

import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field

from quorlite.cli.common.exact_json import Number
from quorlite.cli.common.terminal import quoted
from quorlite.cli.formats.cell_values import Cell
from quorlite.cli.formats.csv_quoting import QuotedText
from quorlite.cli.formats.file_layout import FileLayout
from quorlite.cli.formats.numerals import MARKS, Mark, looks_like_number, numeral_in
from quorlite.cli.formats.rows import BadFile, FileTraits
from quorlite.cli.importer.column_survey import CellKind, ColumnSurvey, Place
from quorlite.cli.importer.decimal_marks import mark_of_column, mark_of_file
from quorlite.cli.importer.twin_numbers import TwinNumbers

NUMERIC_AFFINITIES = ("INTEGER", "REAL", "NUMERIC")
_ZERO_IN_FRONT = re.compile(r"0\d+")
_DOTTED = re.compile(r"\s*[-+]?[1-9][0-9]{0,2}\.[0-9]{3}\s*")

Cells = Mapping[str, Cell]


@dataclass
class ColumnReading:
    """How one of a file's columns is read."""

    # That of the table's column, or the one that the user gave. None if the cells decide it.
    affinity: str | None
    is_key: bool
    survey: ColumnSurvey = field(default_factory=ColumnSurvey)
    # The type that the cells call for. The empty one keeps each value's own.
    type: str = ""
    # None if only what is spelled as an export spells a number is one.
    mark: Mark | None = "point"


class ColumnReadings:
    def __init__(
        self,
        layout: FileLayout,
        found: FileTraits,
        new_reading: Callable[[int, str], ColumnReading],
    ) -> None:
        """`new_reading` is told of each of the file's columns, and the line that first has it."""
        self._layout = layout
        self._found = found
        self._new_reading = new_reading
        self.by_name: dict[str, ColumnReading] = {}

    @property
    def may_not_fit(self) -> bool:
        """Whether a column that must hold numbers has a cell which converting it may refuse."""
        unusual = (CellKind.WORD, CellKind.COMMAS, CellKind.RESPELLED)
        return any(
            any(sight in r.survey.first for sight in unusual)
            or r.survey.numbers["point"].inexact
            or (r.mark == "comma" and CellKind.POINT in r.survey.first)
            for r in self.by_name.values()
            if r.affinity in NUMERIC_AFFINITIES
        )

    def see(self, line: int, cells: Cells) -> None:
        for name, cell in cells.items():
            reading = self.by_name.get(name)
            if reading is None:
                reading = self.by_name[name] = self._new_reading(line, name)
            if reading.affinity != "TEXT":
                reading.survey.see(line, self.unmarked(reading, cell))

    def unmarked(self, reading: ColumnReading, cell: Cell) -> Cell:
        """Give a quoted cell as a bare one, if its quotes do not show that it is text."""
        if not isinstance(cell, QuotedText) or reading.affinity == "BLOB":
            return cell
        is_numeric = reading.affinity in NUMERIC_AFFINITIES
        # SQLite would make a number of "1.200" whatever its quotes meant.
        if is_numeric and (self._layout.decimal or _DOTTED.fullmatch(cell)):
            return str(cell)
        return str(cell) if self._found.delimiter == "," and "," in cell else cell

    def settle(self, rows_again: Callable[[], Iterable[tuple[int, Cells]]]) -> None:
        """Decide, once every row has been seen. Few files need to be read again for it."""
        of_file = mark_of_file((r.survey for r in self.by_name.values()), self._found)
        for name, reading in self.by_name.items():
            if reading.affinity is None:
                self._settle_type(name, reading, of_file)
            elif reading.affinity != "TEXT":
                self._settle_mark(name, reading, of_file)
        suspects = {name: r for name, r in self.by_name.items() if self._may_have_twins(r)}
        if suspects:
            self._find_twins(suspects, rows_again())
        for name, reading in self.by_name.items():
            self._note_separators(name, reading)

    def _settle_mark(self, name: str, reading: ColumnReading, of_file: Mark | None) -> None:
        survey = reading.survey
        if reading.affinity == "BLOB" and _first_code(survey):
            reading.mark = None
            return
        try:
            reading.mark = self._layout.decimal or mark_of_column(
                name, survey, reading.affinity == "INTEGER", of_file, self._found
            )
        except BadFile as error:
            advice = "say which mark the file has with --decimal point or --decimal comma"
            if reading.affinity not in NUMERIC_AFFINITIES:
                advice += f", or keep the column as it is with {_type_option(name, 'text')}"
            raise BadFile(error.line, f"{error.problem}; {advice}.") from None
        word = survey.first.get(CellKind.WORD)
        if word and reading.affinity in ("INTEGER", "REAL") and not _is_convertible(word.text):
            self._found.notes[f"type {name}"] = (
                f"The {reading.affinity} column {quoted(name)} got text, such as "
                f"{quoted(word.text)} on line {word.line}. SQL sorts text above every number."
            )

    def _settle_type(self, name: str, reading: ColumnReading, of_file: Mark | None) -> None:
        survey, first = reading.survey, reading.survey.first
        text, why = first.get(CellKind.WORD), "which is not a plain number"
        if not text and (text := _first_code(survey)):
            why = "which looks like a code"
        if not text and (text := self._first_exported_text(survey)):
            why = "and all of its values are in quotes, which is how an export marks text"
        if not text:
            _refuse_if_perhaps_codes(name, survey)
            self._settle_mark(name, reading, of_file)
            text = first.get(CellKind.COMMA if reading.mark == "point" else CellKind.POINT)
            why = f"which is no number with a decimal {reading.mark}"
        numbers = survey.numbers[reading.mark or "point"]
        types = survey.types | numbers.types
        if not text:
            text = numbers.inexact or (numbers.long_integer if float in types else None)
            why = "which SQLite would round"
            if text and text is not numbers.inexact and self._layout.is_json and not reading.is_key:
                return
        if not text and reading.is_key and (text := numbers.padded):
            why = "whose last zero may matter in a key"
            types = set()
        if text and (bytes in types or (self._layout.is_json and types)):
            reading.mark = None
        elif text:
            # No type would make a number of $5.
            is_amount = looks_like_number(text.text) and not _is_convertible(text.text, MARKS)
            why = f"line {text.line} holds {quoted(text.text)}, {why}"
            self._keep_as_text(name, reading, why, has_way_out=not is_amount)
            is_expected = self._layout.is_json or _ZERO_IN_FRONT.fullmatch(text.text)
            if is_expected or survey.numbers_less_words <= 0:
                self._found.notes.pop(f"type {name}")
        elif types <= {int, float}:
            reading.type = "REAL" if float in types else "INTEGER" if types else "TEXT"
        elif types == {bytes}:
            reading.type = "BLOB"

    def _first_exported_text(self, survey: ColumnSurvey) -> Place | None:
        """A column of nothing but "1,200" is just what `export` writes for such text."""
        found = self._found
        if self._layout.decimal or CellKind.BARE in survey.first:
            return None
        if found.delimiter == "," and found.ends_lines_with_lf and found.quotes_mark_text:
            return min(survey.first.values(), default=None)
        return None

    def _may_have_twins(self, reading: ColumnReading) -> bool:
        if reading.type == "TEXT" or reading.affinity not in (None, "BLOB"):
            return False
        if reading.is_key and reading.affinity is None:
            return reading.type == "REAL" or CellKind.RESPELLED in reading.survey.first
        numbers = reading.survey.numbers[reading.mark or "point"]
        return bool(numbers.padded) and len(numbers.widths) > 1 and not self._layout.is_json

    def _find_twins(
        self, suspects: dict[str, ColumnReading], rows: Iterable[tuple[int, Cells]]
    ) -> None:
        with closing(TwinNumbers()) as twins:
            for line, cells in rows:
                for name in suspects.keys() - twins.found.keys():
                    reading = suspects[name]
                    cell = self.unmarked(reading, cells.get(name))
                    text = cell.text if isinstance(cell, Number) else cell
                    if type(text) is str and (numeral := numeral_in(text, reading.mark or "point")):
                        twins.see(name, Place(line, text), numeral, reading.is_key)
        for name, (one, other) in sorted(twins.found.items()):
            why = (
                f"line {one.line} holds {quoted(one.text)} and line {other.line} "
                f"{quoted(other.text)}, which look like versions or codes"
            )
            self._keep_as_text(name, suspects[name], why)

    def _keep_as_text(
        self, name: str, reading: ColumnReading, why: str, has_way_out: bool = True
    ) -> None:
        reading.type, reading.mark = "TEXT", None
        self._found.notes.pop(f"mark {name}", None)
        options = f"{_type_option(name, 'real')} or {_type_option(name, 'integer')}"
        advice = f" For numbers, import it with {options}." if has_way_out else ""
        self._found.notes[f"type {name}"] = (
            f"The column {quoted(name)} is text, because {why}.{advice}"
        )

    def _note_separators(self, name: str, reading: ColumnReading) -> None:
        """Say how a column was read whose mark is a comma, or whose commas were dropped."""
        first = reading.survey.first
        sights = (CellKind.DOTTED, CellKind.COMMA) if reading.mark == "comma" else ()
        place = next(
            filter(None, map(first.get, (CellKind.WITH_COMMA, *sights, CellKind.COMMAS))), None
        )
        if place and reading.mark and not self._layout.decimal:
            numeral = numeral_in(place.text, reading.mark)
            assert numeral
            self._found.notes[f"mark {name}"] = (
                f"Read the column {quoted(name)} with a decimal {reading.mark}: "
                f"{quoted(place.text)} on line {place.line} is {numeral.plain}."
            )


def _first_code(survey: ColumnSurvey) -> Place | None:
    return None if CellKind.QUANTITY in survey.first else survey.first.get(CellKind.CODE)


def _refuse_if_perhaps_codes(name: str, survey: ColumnSurvey) -> None:
    if CellKind.NO_CODE not in survey.first and (place := survey.first.get(CellKind.PERHAPS_CODE)):
        raise BadFile(
            place.line,
            f"every value in the column {quoted(name)} is like {quoted(place.text)}, which could "
            f"be a number or a code; say which with {_type_option(name, 'integer')} or "
            f"{_type_option(name, 'text')}.",
        )


def _is_convertible(text: str, marks: Iterable[Mark] = ("point",)) -> bool:
    return any(numeral_in(text.lstrip("0") or "0", mark) for mark in marks)


def _type_option(name: str, type_name: str) -> str:
    return f"--type {shlex.quote(f'{name}={type_name}')}"
