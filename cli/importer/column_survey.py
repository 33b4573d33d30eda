"""Summarizes a column's cells in one pass and in constant memory."""

import re
import sys
from collections.abc import Iterable, Sequence
from enum import IntEnum, auto
from typing import NamedTuple

from quorlite.cli.common.exact_json import Number
from quorlite.cli.formats.cell_values import Cell, all_match, number_of, value_of
from quorlite.cli.formats.csv_quoting import QuotedText
from quorlite.cli.formats.numerals import (
    MARKS,
    PLAIN_INTEGER,
    WORD_OR_DATE,
    Mark,
    Numeral,
    is_convertible,
    looks_like_number,
    numeral_in,
)

_LARGEST_EXACT_IN_A_REAL = 2**53
_EXACT_CHARACTERS = sys.float_info.dig
_PHONE_DIGITS = 7
# A blob and Infinity begin as words do.
_PLAIN_WORD = re.compile(f"(?!x'|Infinity)(?:{WORD_OR_DATE.pattern})")
_GROUPS_OF_THREE = re.compile(r"[0-9]{3}(?:(?:,[0-9]{3})+|(?:\.[0-9]{3}){2,})")
_IP_ADDRESS = re.compile(r"(?:(?:1[0-9]{2}|2[0-4][0-9]|25[0-5]|[0-9]{1,2})(?:\.|\Z)){4}")


class CellKind(IntEnum):
    """Classifies a cell, which may be of several kinds. A survey keeps the first of each."""

    WORD = auto()  # It is no number, or is marked as text.
    AMOUNT = auto()  # It is a word that looks like a number, which a numeric column refuses: $5.
    QUOTED = auto()  # It would be a number but for its quotes.
    POINT = auto()  # It is a number only with a decimal point: 1.5 or 1,200.50.
    COMMA = auto()  # It is one only with a decimal comma.
    DOTTED = auto()  # It is a different number with each: 1.234.
    DOTTED_WITH_ZERO = auto()  # The same, and no program writes a real so: 1.200.
    WITH_COMMA = auto()  # 1,200 is a different number with each too.
    INTEGER = auto()  # It is a plain integer.
    CODE = auto()  # It is more often a code than a number: +4915112345678, 12E3 or 612 345.
    PERHAPS_CODE = auto()  # It is as often a code or a list: +44 or 100,250.
    NO_CODE = auto()  # It does not belong in a column of such codes or lists: 44 or 1,250.
    QUANTITY = auto()  # It has a minus or a fraction, so the column is not one of codes.
    COMMAS = auto()  # It is a number with any comma in it.
    BARE = auto()  # It is a number that no export would write for text.
    RESPELLED = auto()  # It is a number that is not spelled as SQL spells it.


class Place(NamedTuple):
    """Holds a cell's line and text, so that a message can point to it."""

    line: int
    text: str


class Numbers:
    """Summarizes a column's numbers as they would be read with one decimal mark."""

    def __init__(self) -> None:
        self.types: set[type] = set()
        self.inexact: Place | None = None
        self.long_integer: Place | None = None
        self.padded: Place | None = None
        self.grouped: Place | None = None
        # The lengths of the fractions that are not zero, of which two are enough to know.
        self.widths: set[int] = set()

    def see(self, line: int, text: str, numeral: Numeral) -> None:
        if numeral.is_grouped and not self.grouped:
            self.grouped = Place(line, text)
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
    """Collects the evidence from which a column's type and decimal mark are decided."""

    def __init__(self) -> None:
        self.first: dict[CellKind, Place] = {}
        self.numbers: dict[Mark, Numbers] = {mark: Numbers() for mark in MARKS}
        # The types of the cells that are no numerals.
        self.types: set[type] = set()
        # This is positive if most cells look like numbers.
        self.numbers_less_words = 0

    @property
    def proven_marks(self) -> list[Mark]:
        """The decimal marks without which some cell would be no number."""
        proofs = zip(MARKS, (CellKind.POINT, CellKind.COMMA), strict=True)
        return [mark for mark, kind in proofs if kind in self.first]

    @property
    def first_code(self) -> Place | None:
        """The first cell that marks a column of numerals as one of codes or lists."""
        first = self.first
        if CellKind.QUANTITY in first:
            return None
        perhaps = None if CellKind.NO_CODE in first else first.get(CellKind.PERHAPS_CODE)
        return first.get(CellKind.CODE) or perhaps

    def see_quoted(self, line: int, text: QuotedText) -> None:
        """Add a cell that quotes mark as text, and note what number it would otherwise be."""
        if not WORD_OR_DATE.match(text) and self._see_numeral(line, text):
            self._note(line, text, CellKind.QUOTED)
        else:
            self._see_typed(line, text)

    def see(self, line: int, cell: Cell) -> None:
        if type(cell) is not str or not cell.strip() or not self._see_numeral(line, cell):
            self._see_typed(line, cell)

    def news_in(self, lines: Iterable[int], cells: Sequence[Cell]) -> list[tuple[int, Cell]]:
        """Count the cells that can add nothing else, as most cannot, and return the others."""
        has_words, known = CellKind.WORD in self.first, self._known_numerals()
        if has_words and all_match(f"{_PLAIN_WORD.pattern}.*+", cells):
            self.numbers_less_words -= len(cells)
            return []
        if known and all_match(f"(?!.{{{_EXACT_CHARACTERS}}}.)(?:{known})", cells):
            self.numbers_less_words += len(cells)
            return []
        news = list(zip(lines, cells, strict=True))
        if has_words:
            is_word = _PLAIN_WORD.match
            news = [new for new in news if not (isinstance(new[1], str) and is_word(new[1]))]
            self.numbers_less_words -= len(cells) - len(news)
        if known:
            is_known, before = re.compile(known).fullmatch, len(news)
            news = [
                (line, cell)
                for line, cell in news
                if not (type(cell) is str and is_known(cell))
                or (len(cell) > _EXACT_CHARACTERS and isinstance(number_of(cell), str))
            ]
            self.numbers_less_words += before - len(news)
        return news

    def _known_numerals(self) -> str:
        """Return a pattern of the plain numbers that are like some which it has seen."""
        first, numbers, patterns = self.first, self.numbers["point"], []
        if CellKind.INTEGER in first:
            patterns.append("0|[1-9][0-9]{0,14}" if CellKind.NO_CODE in first else "[1-9][0-9]{2}")
            if CellKind.QUANTITY in first:
                patterns.append("-[1-9][0-9]{0,14}")
        is_real = CellKind.POINT in first and CellKind.BARE in first and float in numbers.types
        if is_real and numbers.widths:
            width = "+" if len(numbers.widths) > 1 else f"{{{min(numbers.widths)}}}"
            patterns.append(rf"-?(?:0|[1-9][0-9]*)\.[0-9]{width}" + "(?<!0)" * (not numbers.padded))
        return "|".join(patterns)

    def _see_typed(self, line: int, cell: Cell) -> None:
        """Add a cell that is no CSV numeral: a JSON value, a blob, a word or an empty cell."""
        if isinstance(cell, Number) and (numeral := numeral_in(cell.text, "point")):
            for numbers in self.numbers.values():
                numbers.see(line, cell.text, numeral)
            return
        value = value_of(cell)
        if not isinstance(value, str):
            self.types.update([] if value is None else [type(value)])
        elif value.strip() or (value and isinstance(cell, QuotedText)):
            self._note(line, value, CellKind.WORD)
            is_number_like = looks_like_number(value)
            self.numbers_less_words += 1 if is_number_like else -1
            if is_number_like and not is_convertible(value, MARKS):
                self._note(line, value, CellKind.AMOUNT)

    def _see_numeral(self, line: int, text: str) -> bool:
        """Add a cell if it is a number with either decimal mark, and return whether it is."""
        point, comma = numeral_in(text, "point"), numeral_in(text, "comma")
        numeral = point or comma
        if numeral is None:
            return False
        self.numbers_less_words += 1
        if point:
            self.numbers["point"].see(line, text, point)
        if comma:
            self.numbers["comma"].see(line, text, comma)
        kinds = _code_kinds(text, numeral)
        if not (point and comma):
            kinds.append(CellKind.POINT if point else CellKind.COMMA)
        elif point != comma and "," in text:
            kinds.append(CellKind.WITH_COMMA)
        elif point != comma:
            kinds.append(CellKind.DOTTED)
            if text.rstrip().endswith("0"):
                kinds.append(CellKind.DOTTED_WITH_ZERO)
        kinds.append(CellKind.COMMAS if "," in text else CellKind.BARE)
        if PLAIN_INTEGER.fullmatch(text):
            kinds.append(CellKind.INTEGER)
        if numeral.plain != text:
            kinds.append(CellKind.RESPELLED)
        self._note(line, text, *kinds)
        return True

    def _note(self, line: int, text: str, *kinds: CellKind) -> None:
        for kind in kinds:
            if kind not in self.first:
                self.first[kind] = Place(line, text)


def _code_kinds(text: str, numeral: Numeral) -> list[CellKind]:
    """Return what a numeral shows of whether its column holds codes or quantities."""
    text = text.strip()
    if _GROUPS_OF_THREE.fullmatch(text):
        return [CellKind.CODE if _IP_ADDRESS.fullmatch(text) else CellKind.PERHAPS_CODE]
    if numeral.sign == "-" or numeral.fraction is not None or numeral.exponent[1:2] in ("+", "-"):
        return [CellKind.NO_CODE, CellKind.QUANTITY]
    is_phone = numeral.sign and len(numeral.whole) >= _PHONE_DIGITS
    if numeral.exponent or is_phone or " " in text or _IP_ADDRESS.fullmatch(text):
        return [CellKind.CODE]
    if numeral.sign:
        return [CellKind.PERHAPS_CODE]
    # Three digits could be a list of one item.
    return [] if len(text) == 3 else [CellKind.NO_CODE]
