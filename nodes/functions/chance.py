"""Implements the random functions, over a source that a statement's runs can share."""

import secrets
import time
from collections.abc import Callable
from typing import NamedTuple

_FRACTION_BITS = 53


class Source(NamedTuple):
    """Gives so many random bytes, and the nanoseconds since 1970."""

    draw: Callable[[int], bytes]
    time_ns: Callable[[], int]


SYSTEM = Source(secrets.token_bytes, time.time_ns)


def rand(source: Source) -> float:
    """Give a real from 0 up to, but not including, 1."""
    return _bits(source, _FRACTION_BITS) / (1 << _FRACTION_BITS)


def uuid4(source: Source) -> str:
    return _uuid(4, _bits(source, 60), source)


def uuid7(source: Source) -> str:
    """Give a UUID that starts with the time, in 4,096ths of a millisecond, as RFC 9562 allows."""
    return _uuid(7, source.time_ns() * 4096 // 1_000_000, source)


def _uuid(version: int, head: int, source: Source) -> str:
    """Spell 60 given bits and 62 random ones, with the version and the variant among them."""
    return f"{head >> 12:012x}{version:x}{head & 0xFFF:03x}{2 << 62 | _bits(source, 62):016x}"


def _bits(source: Source, count: int) -> int:
    return int.from_bytes(source.draw(8)) >> (64 - count)
