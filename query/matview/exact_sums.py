"""Keeps sums exactly, as integers, so that subtracting a value leaves no rounding error.

Every real is a whole multiple of 2**-1074, so reals are added up in that unit, and rounded once.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

_REAL_BITS = 1074
_INTEGERS = range(-(2**63), 2**63)

# An integer that is too large for msgpack is stored as a shift and the bytes to shift.
Packed = int | tuple[int, bytes]


class ExactSum(NamedTuple):
    """Holds a sum and its counts. Two are combined by adding field to field."""

    values: int
    reals: int
    positive_infinities: int
    negative_infinities: int
    integer_total: int
    real_total: int

    def total(self) -> int | float | None:
        """Return what SQLite's sum() would, or raise OverflowError where it reports an overflow."""
        if self.reals or not self.values:
            return self._as_real()
        if self.integer_total not in _INTEGERS:
            raise OverflowError
        return self.integer_total

    def average(self) -> float | None:
        total = self._as_real()
        return None if total is None else total / self.values

    def _as_real(self) -> float | None:
        if not self.values or (self.positive_infinities and self.negative_infinities):
            return None
        if self.positive_infinities or self.negative_infinities:
            return math.inf if self.positive_infinities else -math.inf
        exact = (self.integer_total << _REAL_BITS) + self.real_total
        try:
            return exact / (1 << _REAL_BITS)
        except OverflowError:
            return math.inf if exact > 0 else -math.inf


def sum_of(numbers: Iterable[int | float]) -> ExactSum:
    values = reals = positive = negative = integer_total = real_total = 0
    for number in numbers:
        values += 1
        if isinstance(number, int):
            integer_total += number
            continue
        reals += 1
        if math.isinf(number):
            positive, negative = positive + (number > 0), negative + (number < 0)
        else:
            numerator, denominator = number.as_integer_ratio()
            real_total += numerator << (_REAL_BITS + 1 - denominator.bit_length())
    return ExactSum(values, reals, positive, negative, integer_total, real_total)


def packed(number: int) -> Packed:
    """Return an integer of any size in a form that msgpack can hold."""
    if number in _INTEGERS:
        return number
    shift = (number & -number).bit_length() - 1
    number >>= shift
    return shift, number.to_bytes(number.bit_length() // 8 + 1, signed=True)


def unpacked(stored: Packed) -> int:
    if isinstance(stored, int):
        return stored
    return int.from_bytes(stored[1], signed=True) << stored[0]
