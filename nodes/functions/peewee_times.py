"""Implements `date_part` and `date_trunc`, which peewee's SQL for SQLite calls.

They read a date, a time or both as ISO 8601 writes them, and ignore any offset after the time.
"""

import re
from datetime import datetime

from quorlite.nodes.functions.arguments import as_text, shown
from quorlite.protocol.sql_values import SqlValue

_UNITS = ("year", "month", "day", "hour", "minute", "second")
# A part that is left out has this value. So a time alone is on the first day of 1900.
_FIRST = (1900, 1, 1, 0, 0, 0)
_MOMENT = re.compile(
    r"(?:(\d{4})-(\d\d?)-(\d\d?)(?:[ T](?=\d)|\Z))?"
    r"(?:(\d\d?):(\d\d?)(?::(\d\d?)(?:[.,]\d+)?)?(?:Z|[-+]\d\d[\d:.]*)?)?",
    re.ASCII,
)


def date_part(unit: SqlValue, value: SqlValue) -> int | None:
    return _parts_through(unit, value)[-1] if value else None


def date_trunc(unit: SqlValue, value: SqlValue) -> str | None:
    if not value:
        return None
    kept = _parts_through(unit, value)
    return str(_moment([*kept, *_FIRST[len(kept) :]]))


def _parts_through(unit: SqlValue, value: SqlValue) -> list[int]:
    """Return a moment's parts, from its year down to this unit."""
    if unit not in _UNITS:
        raise ValueError(f"{shown(unit)} is not one of {', '.join(_UNITS)}")
    if not (found := _MOMENT.fullmatch(as_text(value))):
        raise ValueError(f"{shown(value)} is not a date or a time")
    parts = [int(part or first) for part, first in zip(found.groups(), _FIRST, strict=True)]
    return list(_moment(parts).timetuple()[: _UNITS.index(unit) + 1])


def _moment(parts: list[int]) -> datetime:
    year, month, day, hour, minute, second = parts
    return datetime(year, month, day, hour, minute, second)
