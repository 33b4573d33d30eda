"""What a column's cells have in common, gathered in one pass and in constant memory."""

import re
from enum import IntEnum, auto
from typing import NamedTuple

from quorlite.cli.common.exact_json import Number
from quorlite.cli.formats.cell_values import Cell, number_of, value_of
from quorlite.cli.formats.csv_quoting import QuotedText
from quorlite.cli.formats.numerals import (
    MARKS,
    PLAIN_INTEGER,
    PLAIN_REAL,
    WORD_OR_DATE,
    Mark,
    Numeral,
    looks_like_number,
    numeral_in,
)

_LARGEST_EXACT_IN_A_REAL = 2**53
_PHONE_DIGITS = 7
_GROUPED_CODE_DIGITS = 9
_IP_ADDRESS = re.compile(r"(?:(?:1[0-9]{2}|2[0-4][0-9]|25[0-5]|[0-9]{1,2})(?:\.|\Z)){4}")


class CellKind(IntEnum):
    """A kind of cell. A survey keeps the first of each."""

    WORD = auto()  # It is no number, or is marked as text.
    POINT = auto()  # It is a number only with a decimal point: 1.5 or 1,200.50.
    COMMA = auto()  # It is one only with a decimal comma.
    DOTTED = auto()  # It is a different number with each: 1.234.
    DOTTED_WITH_ZERO = auto()  # The same, and no program writes a real so: 1.200.
    WITH_COMMA = auto()  # 1,200 is a different number with each too.
    INTEGER = auto()  # It is a plain integer.
    CODE = auto()  # It is more often a code than a number: +4915112345678 or 12E3.
    PERHAPS_CODE = auto()  # It is as often a code: +44 or 555 123 456.
    NO_CODE = auto()
    QUANTITY = auto()  # It has a minus or a fraction, so the column is not one of codes.
    COMMAS = auto()  # It is a number with any comma in it.
    BARE = auto()  # It is a number that no export would write for text.
    RESPELLED = auto()  # It is a number that is not spelled as SQL spells it.


class Place(NamedTuple):
    line: int
    text: str


class Numbers:
    """A column's numbers, if it has a certain decimal mark."""

    def __init__(self) -> None:
        self.types: set[type] = set()
        self.inexact: Place | None = None
        self.long_integer: Place | None = None
        self.padded: Place | None = None
        # The lengths of the fractions that are not zero, of which two are enough to know.
        self.widths: set[int] = set()

    def see(self, line: int, text: str, numeral: Numeral) -> None:
        value = number_of(numeral.plain)
        if isinstance(value, str):
            self.inexact = self.inexact or Place(line, text)
            return
        self.types.add(type(value))
        if isinstance(value, int) and abs(value) > _LARGEST_EXACT_IN_A_REAL:
            self.long_integer = self.long_integer or Place(line, text)
        if numeral.fraction and not numeral.exponent and numeral.fraction.strip("0"):
            if len(self.widths) < 2:
                self.widths.add(len(numeral.fraction))
            if not self.padded and numeral.is_padded:
                self.padded = Place(line, text)


class ColumnSurvey:
    def __init__(self) -> None:
        self.first: dict[CellKind, Place] = {}
        self.numbers: dict[Mark, Numbers] = {mark: Numbers() for mark in MARKS}
        # The types of the cells that are no numerals.
        self.types: set[type] = set()
        self.numbers_less_words = 0

    def see(self, line: int, cell: Cell) -> None:
        if type(cell) is not str or not cell.strip():
            self._see_typed(line, cell)
        # A blob and Infinity begin as words do.
        elif CellKind.WORD in self.first and WORD_OR_DATE.match(cell) and cell[0] not in "xI":
            self.numbers_less_words -= 1
        elif self._is_more_of_the_same(cell):
            self.numbers_less_words += 1
        elif not self._see_numeral(line, cell):
            self._see_typed(line, cell)

    def _is_more_of_the_same(self, text: str) -> bool:
        """Whether it is a plain number that would add nothing to what is known, as most are."""
        if PLAIN_INTEGER.fullmatch(text):
            return CellKind.INTEGER in self.first and (
                text[0] != "-" or CellKind.QUANTITY in self.first
            )
        real = (
            CellKind.POINT in self.first
            and CellKind.BARE in self.first
            and PLAIN_REAL.fullmatch(text)
        )
        numbers = self.numbers["point"]
        if not real or float not in numbers.types or isinstance(number_of(text), str):
            return False
        has_known_width = len(numbers.widths) > 1 or len(real[1]) in numbers.widths
        return has_known_width and (bool(numbers.padded) or text[-1] != "0")

    def _see_typed(self, line: int, cell: Cell) -> None:
        if isinstance(cell, Number) and (numeral := numeral_in(cell.text, "point")):
            for numbers in self.numbers.values():
                numbers.see(line, cell.text, numeral)
            return
        value = value_of(cell)
        if not isinstance(value, str):
            self.types.update([] if value is None else [type(value)])
        elif value.strip() or (value and isinstance(cell, QuotedText)):
            self._note(line, value, CellKind.WORD)
            self.numbers_less_words += 1 if looks_like_number(value) else -1

    def _see_numeral(self, line: int, text: str) -> bool:
        point, comma = numeral_in(text, "point"), numeral_in(text, "comma")
        numeral = point or comma
        if numeral is None:
            return False
        self.numbers_less_words += 1
        if point:
            self.numbers["point"].see(line, text, point)
        if comma:
            self.numbers["comma"].see(line, text, comma)
        sights = _as_code(text, numeral)
        if not (point and comma):
            sights.append(CellKind.POINT if point else CellKind.COMMA)
        elif point != comma and "," in text:
            sights.append(CellKind.WITH_COMMA)
        elif point != comma:
            sights += [CellKind.DOTTED, CellKind.DOTTED_WITH_ZERO][
                : 1 + text.rstrip().endswith("0")
            ]
        sights.append(CellKind.COMMAS if "," in text else CellKind.BARE)
        if PLAIN_INTEGER.fullmatch(text):
            sights.append(CellKind.INTEGER)
        if numeral.plain != text:
            sights.append(CellKind.RESPELLED)
        self._note(line, text, *sights)
        return True

    def _note(self, line: int, text: str, *sights: CellKind) -> None:
        for sight in sights:
            if sight not in self.first:
                self.first[sight] = Place(line, text)


def _as_code(text: str, numeral: Numeral) -> list[CellKind]:
    if numeral.sign == "-" or numeral.fraction is not None or numeral.exponent[1:2] in ("+", "-"):
        return [CellKind.NO_CODE, CellKind.QUANTITY]
    digits = len(numeral.whole)
    if (
        numeral.exponent
        or (numeral.sign and digits >= _PHONE_DIGITS)
        or _IP_ADDRESS.fullmatch(text)
    ):
        return [CellKind.CODE]
    if numeral.sign or (numeral.is_grouped and digits >= _GROUPED_CODE_DIGITS and "," not in text):
        return [CellKind.PERHAPS_CODE]
    return [CellKind.NO_CODE]
