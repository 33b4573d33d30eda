"""Decides from a whole file how each column's cells are read, and a new column's type.

A new column gets the narrowest type that changes none of its values. Where the file could mean two
things, it is refused with the option that settles it.
"""

import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field

from quorlite.cli.common.exact_json import Number
from quorlite.cli.common.terminal import quoted
from quorlite.cli.formats.cell_values import Cell
from quorlite.cli.formats.csv_quoting import QuotedText
from quorlite.cli.formats.file_layout import FileLayout
from quorlite.cli.formats.headings import heading_for
from quorlite.cli.formats.numerals import MARKS, Mark, is_convertible, numeral_in
from quorlite.cli.formats.rows import BadFile, FileTraits
from quorlite.cli.importer.column_survey import CellKind, ColumnSurvey, Place
from quorlite.cli.importer.decimal_marks import columns_by_mark, mark_of_column
from quorlite.cli.importer.number_collisions import NumberCollisions

NUMERIC_AFFINITIES = ("INTEGER", "REAL", "NUMERIC")
_ZERO_IN_FRONT = re.compile(r"0\d+")
_DOTTED = re.compile(r"\s*[-+]?[1-9][0-9]{0,2}\.[0-9]{3}\s*")

Cells = Mapping[str, Sequence[Cell]]
"""The cells of a run of rows, by column name."""


@dataclass
class ColumnReading:
    """Holds what is known and decided about one of a file's columns."""

    # The affinity of the table's column, or the one that the user gave. None if the cells decide.
    affinity: str | None
    is_key: bool
    # The decimal mark that the user gave for this column, or for the whole file.
    given_mark: Mark | None = None
    survey: ColumnSurvey = field(default_factory=ColumnSurvey)
    # The type that the cells call for. With an empty type, each value keeps its own.
    type: str = ""
    # The decimal mark. With None, a cell is a number only if it is spelled as an export spells one.
    mark: Mark | None = "point"


class ColumnReadings:
    """Surveys a file's columns a run of rows at a time, and then decides how each is read."""

    def __init__(
        self,
        layout: FileLayout,
        traits: FileTraits,
        new_reading: Callable[[int, str], ColumnReading],
    ) -> None:
        """`new_reading` is called with each column's first line and its name."""
        self._layout = layout
        self._traits = traits
        self._new_reading = new_reading
        self._marks_in_file: dict[Mark, str] = {}
        self.by_name: dict[str, ColumnReading] = {}

    @property
    def may_not_fit(self) -> bool:
        """Whether a numeric column has a cell that its conversion may refuse."""
        unusual = (CellKind.WORD, CellKind.COMMAS, CellKind.RESPELLED)
        return any(
            any(kind in r.survey.first for kind in unusual)
            or r.survey.numbers["point"].inexact
            or (r.mark == "comma" and CellKind.POINT in r.survey.first)
            for r in self.by_name.values()
            if r.affinity in NUMERIC_AFFINITIES
        )

    def see(self, lines: Sequence[int], cells: Cells) -> None:
        """Add a run of rows to the surveys of its columns."""
        for name, column in cells.items():
            reading = self.by_name.get(name) or self._add_column(lines[0], name)
            if reading.affinity == "TEXT":
                continue
            quotes_may_hide_numbers = reading.affinity is None and not self._layout.is_json
            for line, given in reading.survey.news_in(lines, column):
                cell = self.unquoted(reading, given)
                if type(cell) is QuotedText and quotes_may_hide_numbers:
                    reading.survey.see_quoted(line, cell)
                else:
                    reading.survey.see(line, cell)

    def unquoted(self, reading: ColumnReading, cell: Cell) -> Cell:
        """Return a quoted cell as a bare one, unless its quotes show that it is text."""
        if not isinstance(cell, QuotedText) or reading.affinity == "BLOB":
            return cell
        is_numeric = reading.affinity in NUMERIC_AFFINITIES
        # SQLite would make a number of "1.200" whatever its quotes meant.
        if is_numeric and (reading.given_mark or _DOTTED.fullmatch(cell)):
            return str(cell)
        return str(cell) if self._traits.delimiter == "," and "," in cell else cell

    def settle(self, rows_again: Callable[[], Iterable[tuple[Sequence[int], Cells]]]) -> None:
        """Decide each column's type and decimal mark, once every row has been seen.

        The rows are read again only if two cells of a column may turn out to be one number.
        """
        self._marks_in_file = columns_by_mark({n: r.survey for n, r in self.by_name.items()})
        for name, reading in self.by_name.items():
            if reading.affinity is None:
                self._settle_type(name, reading)
            elif reading.affinity != "TEXT":
                self._settle_existing(name, reading)
        suspects = {name: r for name, r in self.by_name.items() if self._may_collide(r)}
        if suspects:
            self._find_collisions(suspects, rows_again())
        for name, reading in self.by_name.items():
            if reading.mark and (note := self._separator_note(name, reading, reading.mark)):
                self._traits.notes[f"mark {name}"] = note

    def _add_column(self, line: int, name: str) -> ColumnReading:
        reading = self.by_name[name] = self._new_reading(line, name)
        marks = self._layout.column_decimals
        named = heading_for(name, marks)
        reading.given_mark = self._layout.decimal if named is None else marks[named]
        return reading

    def _settle_existing(self, name: str, reading: ColumnReading) -> None:
        """Decide how to read a column whose affinity the table or the user has fixed."""
        if reading.affinity == "BLOB" and self._reason_for_no_numbers(reading):
            reading.mark = None
            return
        self._settle_mark(name, reading)
        word = reading.survey.first.get(CellKind.WORD)
        if word and reading.affinity in ("INTEGER", "REAL") and not is_convertible(word.text):
            self._traits.notes[f"type {name}"] = (
                f"The {reading.affinity} column {quoted(name)} got text, such as "
                f"{quoted(word.text)} on line {word.line}. SQL sorts text above every number."
            )

    def _settle_mark(self, name: str, reading: ColumnReading) -> None:
        holds_integers, delimiter = reading.affinity == "INTEGER", self._traits.delimiter
        try:
            reading.mark = reading.given_mark or mark_of_column(
                name, reading.survey, holds_integers, self._marks_in_file, delimiter
            )
        except BadFile as error:
            options = " or ".join(_option("decimal", name, mark) for mark in MARKS)
            advice = f"say which with {options} (for all columns, --decimal point or comma)"
            if reading.affinity not in NUMERIC_AFFINITIES:
                advice += f", or keep the column as it is with {_option('type', name, 'text')}"
            raise BadFile(error.line, f"{error.problem}; {advice}.") from None

    def _settle_type(self, name: str, reading: ColumnReading) -> None:
        survey, first = reading.survey, reading.survey.first
        text, why = first.get(CellKind.WORD), "which is not a plain number"
        if not text and (text := first.get(CellKind.QUOTED) or self._first_exported_text(reading)):
            why = "which is in quotes, and quotes mark text"
        if not text and (reason := self._reason_for_no_numbers(reading)):
            text, why = reason
        if not text:
            self._settle_mark(name, reading)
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
            self._keep_as_text(name, reading, f"line {text.line} holds {quoted(text.text)}, {why}")
            is_expected = self._layout.is_json or _ZERO_IN_FRONT.fullmatch(text.text)
            if is_expected or survey.numbers_less_words <= 0:
                self._traits.notes.pop(f"type {name}")
        elif types <= {int, float}:
            reading.type = "REAL" if float in types else "INTEGER" if types else "TEXT"
        elif types == {bytes}:
            reading.type = "BLOB"

    def _first_exported_text(self, reading: ColumnReading) -> Place | None:
        """Return the first cell of a column of nothing but "1,200", as `export` writes text."""
        traits, first = self._traits, reading.survey.first
        if reading.given_mark or CellKind.BARE in first:
            return None
        if traits.delimiter == "," and traits.ends_lines_with_lf and traits.quotes_mark_text:
            return first.get(CellKind.COMMAS)
        return None

    def _reason_for_no_numbers(self, reading: ColumnReading) -> tuple[Place, str] | None:
        """Return a cell that shows a column to hold codes or lists, and how it shows that."""
        first = reading.survey.first
        # Where the user has given a mark, a comma is part of a number.
        if reading.given_mark and CellKind.COMMAS in first:
            return None
        if code := reading.survey.first_code:
            return code, "which looks like a code or a list"
        if not reading.given_mark and (comma := first.get(CellKind.COMMA)):
            if (other := self._marks_in_file.get("point")) is not None:
                return comma, f"and the column {quoted(other)} has decimal points"
            if self._traits.delimiter == ",":
                return comma, "and a decimal comma is unusual where commas separate the fields"
        return None

    def _may_collide(self, reading: ColumnReading) -> bool:
        if reading.type == "TEXT" or reading.affinity not in (None, "BLOB"):
            return False
        if reading.is_key and reading.affinity is None:
            return reading.type == "REAL" or CellKind.RESPELLED in reading.survey.first
        numbers = reading.survey.numbers[reading.mark or "point"]
        return bool(numbers.padded) and len(numbers.widths) > 1 and not self._layout.is_json

    def _find_collisions(
        self, suspects: dict[str, ColumnReading], runs: Iterable[tuple[Sequence[int], Cells]]
    ) -> None:
        with closing(NumberCollisions()) as collisions:
            for lines, cells in runs:
                for name, reading in suspects.items():
                    for line, given in zip(lines, cells.get(name, ()), strict=False):
                        if name in collisions.quantities:
                            break
                        cell = self.unquoted(reading, given)
                        text = cell.text if isinstance(cell, Number) else cell
                        mark = reading.mark or "point"
                        if type(text) is str and (numeral := numeral_in(text, mark)):
                            collisions.see(name, Place(line, text), numeral, reading.is_key)
        for name, (one, other) in sorted(collisions.found.items()):
            why = (
                f"line {one.line} holds {quoted(one.text)} and line {other.line} "
                f"{quoted(other.text)}, which look like versions or codes"
            )
            self._keep_as_text(name, suspects[name], why)

    def _keep_as_text(self, name: str, reading: ColumnReading, why: str) -> None:
        reading.type, reading.mark = "TEXT", None
        options = ", or with ".join(_options_for_numbers(name, reading.survey))
        advice = f" For numbers, import it with {options}." if options else ""
        self._traits.notes[f"type {name}"] = (
            f"The column {quoted(name)} is text, because {why}.{advice}"
        )

    def _separator_note(self, name: str, reading: ColumnReading, mark: Mark) -> str | None:
        """Say how a column was read, if it lost separators or its mark was open to doubt."""
        numbers, first = reading.survey.numbers[mark], reading.survey.first
        as_text = _option("type", name, "text")
        is_fixed = reading.affinity in NUMERIC_AFFINITIES
        keep = f"{as_text} keeps the cells as they are{' in a new table' if is_fixed else ''}."
        if place := numbers.grouped:
            how = f"Dropped the thousands separator in the column {quoted(name)}"
        elif reading.given_mark:
            return None
        elif mark == "comma" and (place := first.get(CellKind.COMMAS)):
            how = f"Read the column {quoted(name)} with a decimal comma"
        elif not reading.survey.proven_marks and (place := first.get(CellKind.DOTTED)):
            if self._traits.commas_separate_columns and "comma" not in self._marks_in_file:
                return None
            how = f"Read the column {quoted(name)} with a decimal point"
            keep = f"If the point sets off thousands, give {_option('decimal', name, 'comma')}."
        else:
            return None
        numeral = numeral_in(place.text, mark)
        assert numeral
        return f"{how}: {quoted(place.text)} on line {place.line} is {numeral.plain}. {keep}"


def _options_for_numbers(name: str, survey: ColumnSurvey) -> list[str]:
    """Return each set of options that would read a text column as numbers."""
    first, proven = survey.first, survey.proven_marks
    if CellKind.AMOUNT in first or len(proven) > 1:
        return []
    is_ambiguous = CellKind.DOTTED in first or CellKind.WITH_COMMA in first
    needs_mark = is_ambiguous or CellKind.RESPELLED in first
    options = []
    for mark in proven or (MARKS if is_ambiguous else MARKS[:1]):
        numbers = survey.numbers[mark]
        is_real = float in numbers.types or numbers.inexact
        option = _option("type", name, "real" if is_real else "integer")
        options.append(f"{option} {_option('decimal', name, mark)}" if needs_mark else option)
    return options


def _option(option: str, column: str, value: str) -> str:
    return f"--{option} {shlex.quote(f'{column}={value}')}"
