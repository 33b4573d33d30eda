"""Defines PEP 249's type objects and constructors, and how dates and times are bound."""

import datetime
from typing import Any


class _TypeObject:
    def __init__(self, *type_codes: type) -> None:
        self._type_codes = type_codes

    def __eq__(self, other: object) -> bool:
        return other is self or other in self._type_codes

    __hash__ = object.__hash__


STRING = _TypeObject(str)
BINARY = _TypeObject(bytes)
NUMBER = _TypeObject(int, float)
# SQLite has neither type: such columns hold text or numbers.
DATETIME = _TypeObject()
ROWID = _TypeObject()

Date = datetime.date
Time = datetime.time
Timestamp = datetime.datetime
Binary = memoryview


def DateFromTicks(ticks: float) -> datetime.date:
    return TimestampFromTicks(ticks).date()


def TimeFromTicks(ticks: float) -> datetime.time:
    return TimestampFromTicks(ticks).time()


def TimestampFromTicks(ticks: float) -> datetime.datetime:
    return Timestamp.fromtimestamp(ticks)


def with_times_as_text(value: Any) -> Any:
    """Return a date or a time as SQLite's date functions write it, and any other value as it is."""
    return str(value) if isinstance(value, Date | Time) else value
