"""Implements the functions and aggregates of numbers that SQLite lacks.

As SQLite's own do, an aggregate skips NULL, and gives NULL if it is left with too few values.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Protocol

from quorlite.nodes.functions.arguments import as_integer, as_number
from quorlite.protocol.sql_values import SqlValue

# A root with this many bits, the last of which says that there were more, rounds to the right real.
_ROOT_BITS = 64


class Accumulator(Protocol):
    """Takes the values of one group that are not NULL, and then gives its aggregate."""

    def add(self, value: SqlValue) -> None: ...

    def result(self) -> SqlValue: ...


def bitxor(one: SqlValue, other: SqlValue) -> int:
    return as_integer(one) ^ as_integer(other)


def cot(angle: SqlValue) -> float:
    return 1 / math.tan(as_number(angle))


class Spread:
    """Gives a variance or a standard deviation. Its sums are exact, so no order of rows matters."""

    def __init__(self, of_sample: bool, root: bool) -> None:
        self._of_sample = of_sample
        self._root = root
        self._count = 0
        self._sum: int | Fraction = 0
        self._squares: int | Fraction = 0

    def add(self, value: SqlValue) -> None:
        exact = value if isinstance(value, int) else Fraction(as_number(value))
        self._count += 1
        self._sum += exact
        self._squares += exact * exact

    def result(self) -> float | None:
        count, freedom = self._count, self._count - self._of_sample
        if freedom <= 0:
            return None
        variance = Fraction(count * self._squares - self._sum * self._sum, count * freedom)
        return _square_root(variance) if self._root else float(variance)


def _square_root(square: Fraction) -> float:
    """Return the nearest real to a root. Rounding the square first could miss it, or overflow."""
    shift = _ROOT_BITS + square.denominator.bit_length()
    scaled = square * 4**shift
    root = math.isqrt(math.floor(scaled))
    return float(Fraction(root | (root * root != scaled), 2**shift))


class Bits:
    """Combines integers with a bitwise operator."""

    def __init__(self, operator: Callable[[int, int], int]) -> None:
        self._operator = operator
        self._bits: int | None = None

    def add(self, value: SqlValue) -> None:
        bits = as_integer(value)
        self._bits = bits if self._bits is None else self._operator(self._bits, bits)

    def result(self) -> int | None:
        return self._bits


class AnyValue:
    """Gives the first value that it is given."""

    def __init__(self) -> None:
        self._value: SqlValue = None

    def add(self, value: SqlValue) -> None:
        if self._value is None:
            self._value = value

    def result(self) -> SqlValue:
        return self._value
