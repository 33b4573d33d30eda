"""Parses numbers as people and spreadsheets write them, with either decimal mark."""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

Mark = Literal["point", "comma"]
MARKS: tuple[Mark, ...] = ("point", "comma")

# This matches an amount as a person writes it, readable or not: $1,200.00 or (12) or 7 %.
_NUMBER_LIKE = re.compile(r"[-+\u2212(\s$€£¥]*+[.,]?\d[\d.,'\u2019\s]*+[-)%$€£¥\s]*+")


def _pattern(decimal: str, separator: str) -> re.Pattern[str]:
    """Build the pattern of a number whose thousands may be in strict groups of three."""
    # A zero in front belongs to a code, such as 0042.
    return re.compile(
        rf"\s*+(?P<sign>[-+\u2212]?)(?={decimal}?[0-9])"
        r"(?P<whole>0|[1-9][0-9]*+"
        rf"|[1-9][0-9]{{0,2}}(?P<by>[{separator} '\u2019\u00a0\u2009\u202f])"
        rf"[0-9]{{3}}(?:(?P=by)[0-9]{{3}})*+)?"
        rf"(?:{decimal}(?P<fraction>[0-9]++|(?<=\.)))?(?P<exponent>[eE][-+]?[0-9]++)?\s*+"
    )


_PATTERNS = {"point": _pattern(r"\.", ","), "comma": _pattern(",", ".")}
# Most cells are one of these, and are read without the patterns above.
PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,14}")
PLAIN_REAL = re.compile(r"-?(?:0|[1-9][0-9]*)\.[0-9]+")
WORD_OR_DATE = re.compile(r"[^\W\d]|[0-9]++[-/:][0-9]")
_NOT_DIGITS = re.compile(r"\D")


class Numeral(NamedTuple):
    """Holds the parts of a written number, without its thousands separators."""

    sign: str
    whole: str
    # The digits after the decimal mark, or None if there is no mark.
    fraction: str | None
    exponent: str
    is_grouped: bool

    @property
    def is_integer(self) -> bool:
        return self.fraction is None and not self.exponent

    @property
    def is_padded(self) -> bool:
        """Whether a real would drop a zero that may mean something, as in version 3.10."""
        return bool(self.fraction and self.fraction[-1] == "0" and self.fraction.strip("0"))

    @property
    def plain(self) -> str:
        """The number as Python and SQL spell it."""
        fraction = "" if self.fraction is None else f".{self.fraction or 0}"
        return f"{self.sign.strip('+')}{self.whole}{fraction}{self.exponent}"


def numeral_in(text: str, mark: Mark) -> Numeral | None:
    """Read text as a number with this decimal mark, if it is one."""
    found = _PATTERNS[mark].fullmatch(text)
    if found is None:
        return None
    sign, whole, _, fraction, exponent = found.groups()
    is_grouped = bool(whole) and not whole.isdigit()
    whole = _NOT_DIGITS.sub("", whole) if is_grouped else whole or "0"
    return Numeral(sign.replace("\u2212", "-"), whole, fraction, exponent or "", is_grouped)


def is_convertible(text: str, marks: Iterable[Mark] = ("point",)) -> bool:
    """Whether a numeric column takes this text as a number, as it does 0042."""
    return any(numeral_in(text.lstrip("0") or "0", mark) for mark in marks)


def looks_like_number(text: str) -> bool:
    """Whether a person would take this text for a number or an amount, such as $5."""
    if WORD_OR_DATE.match(text):
        return False
    return bool(_NUMBER_LIKE.fullmatch(text) or any(numeral_in(text, m) for m in MARKS))
