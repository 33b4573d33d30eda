"""PEP 249's type objects and constructors, and the binding of dates and times."""

import datetime
from collections.abc import Mapping
from typing import Any

from quorlite._statements import Params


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
Binary = bytes


def DateFromTicks(ticks: float) -> datetime.date:
    return TimestampFromTicks(ticks).date()


def TimeFromTicks(ticks: float) -> datetime.time:
    return TimestampFromTicks(ticks).time()


def TimestampFromTicks(ticks: float) -> datetime.datetime:
    return Timestamp.fromtimestamp(ticks)


def adapted(params: Params | None) -> Params | None:
    if isinstance(params, Mapping):
        return {name: _adapted(value) for name, value in params.items()}
    if isinstance(params, list | tuple):
        return [_adapted(value) for value in params]
    return params


def _adapted(value: Any) -> Any:
    # A timestamp has a space in it, as those of SQLite's date functions have.
    return str(value) if isinstance(value, Date | Time) else value
