"""Implements the functions of dates, times and durations that Django's SQL for SQLite calls.

Django stores a moment as `2024-05-06 07:08:09.123456` and a duration as microseconds. Text that is
no date or time gives NULL. `zone` is the one that the query wants, and `stored` that of the column.
"""

import re
from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta
from operator import attrgetter
from typing import Any, TypeVar

from quorlite.nodes.functions.arguments import as_number, as_text, shown
from quorlite.nodes.functions.zones import converted
from quorlite.protocol.sql_values import SqlValue

_CLOCK = r"(\d\d?):(\d\d?):(\d\d?)(?:\.(\d*))?"
_TIME = re.compile(_CLOCK, re.ASCII)
# Django ignores an offset after the time.
_MOMENT = re.compile(rf"(\d{{1,4}})-(\d\d?)-(\d\d?)(?: {_CLOCK}(?:[-+][\d:.]*)?)?", re.ASCII)
_MICROSECOND = timedelta(microseconds=1)

_TIME_PARTS = {name: attrgetter(name) for name in ("hour", "minute", "second", "microsecond")}
_PARTS: dict[str, Callable[[datetime], int]] = {
    **{name: attrgetter(name) for name in ("year", "month", "day")},
    **_TIME_PARTS,
    "quarter": lambda moment: (moment.month + 2) // 3,
    "week": lambda moment: moment.isocalendar().week,
    "iso_year": lambda moment: moment.isocalendar().year,
    "iso_week_day": datetime.isoweekday,
    # Sunday is 1.
    "week_day": lambda moment: moment.isoweekday() % 7 + 1,
}
_FIRST_DAYS: dict[str, Callable[[date], date]] = {
    "year": lambda day: date(day.year, 1, 1),
    "quarter": lambda day: date(day.year, (day.month - 1) // 3 * 3 + 1, 1),
    "month": lambda day: day.replace(day=1),
    "week": lambda day: day - timedelta(days=day.weekday()),
    "day": lambda day: day,
}
_FIRST_TIMES: dict[str, Callable[[time], time]] = {
    "hour": lambda clock: time(clock.hour),
    "minute": lambda clock: time(clock.hour, clock.minute),
    "second": lambda clock: clock.replace(microsecond=0),
}

Choice = TypeVar("Choice")


def extract(
    part: SqlValue, value: SqlValue, zone: SqlValue = None, stored: SqlValue = None
) -> int | None:
    moment = _moment(value, zone, stored)
    return _chosen(_PARTS, part)(moment) if moment else None


def time_extract(part: SqlValue, value: SqlValue) -> int | None:
    clock = _time(value)
    return _chosen(_TIME_PARTS, part)(clock) if clock else None


def cast_date(value: SqlValue, zone: SqlValue, stored: SqlValue) -> str | None:
    moment = _moment(value, zone, stored)
    return str(moment.date()) if moment else None


def cast_time(value: SqlValue, zone: SqlValue, stored: SqlValue) -> str | None:
    moment = _moment(value, zone, stored)
    return str(moment.time()) if moment else None


def date_trunc(unit: SqlValue, value: SqlValue, zone: SqlValue, stored: SqlValue) -> str | None:
    moment = _moment(value, zone, stored)
    return str(_chosen(_FIRST_DAYS, unit)(moment.date())) if moment else None


def time_trunc(unit: SqlValue, value: SqlValue, zone: SqlValue, stored: SqlValue) -> str | None:
    moment = _moment(value, zone, stored)
    clock = moment.time() if moment else _time(value)
    return str(_chosen(_FIRST_TIMES, unit)(clock)) if clock else None


def datetime_trunc(unit: SqlValue, value: SqlValue, zone: SqlValue, stored: SqlValue) -> str | None:
    if (moment := _moment(value, zone, stored)) is None:
        return None
    if unit in _FIRST_TIMES:
        return f"{moment.date()} {_chosen(_FIRST_TIMES, unit)(moment.time())}"
    return f"{_chosen(_FIRST_DAYS, unit)(moment.date())} 00:00:00"


def time_diff(left: SqlValue, right: SqlValue) -> int | None:
    """Give the microseconds from one time of day to another."""
    one, other = _time(left), _time(right)
    if one is None or other is None:
        return None
    return (datetime.combine(date.min, one) - datetime.combine(date.min, other)) // _MICROSECOND


def timestamp_diff(left: SqlValue, right: SqlValue) -> int | None:
    """Give the microseconds from one date or moment to another."""
    one, other = _moment(left), _moment(right)
    return (one - other) // _MICROSECOND if one and other else None


def duration_arithmetic(operator: SqlValue, left: SqlValue, right: SqlValue) -> SqlValue:
    """Add or subtract dates, moments and durations, giving text, or else scale a duration."""
    match as_text(operator).strip():
        case "*":
            return as_number(left) * as_number(right)
        case "/":
            return as_number(left) / as_number(right)
        case "+" | "-" as sign:
            one, other = _operand(left), _operand(right)
            if one is None or other is None:
                return None
            try:
                return str(one + other if sign == "+" else one - other)
            except TypeError:
                raise ValueError(f"{shown(left)} {sign} {shown(right)} has no meaning") from None
    raise ValueError(f"{shown(operator)} is not one of + - * /")


def _operand(value: SqlValue) -> Any:
    return value * _MICROSECOND if isinstance(value, int) else _date_or_moment(value)


def _chosen(choices: Mapping[str, Choice], name: SqlValue) -> Choice:
    if not isinstance(name, str) or name not in choices:
        raise ValueError(f"{shown(name)} is not a unit that it knows")
    return choices[name]


def _moment(value: SqlValue, zone: SqlValue = None, stored: SqlValue = None) -> datetime | None:
    """Read a moment, or a date as its midnight, and give its wall time in a zone."""
    if (read := _date_or_moment(value)) is None:
        return None
    moment = read if isinstance(read, datetime) else datetime.combine(read, time())
    return converted(moment, zone, stored)


def _date_or_moment(value: SqlValue) -> date | None:
    if not isinstance(value, str) or not (found := _MOMENT.fullmatch(value)):
        return None
    year, month, day, *clock = found.groups("")
    try:
        read = date(int(year), int(month), int(day))
        return datetime.combine(read, _time_of(*clock)) if clock[0] else read
    except ValueError:
        return None


def _time(value: SqlValue) -> time | None:
    if not isinstance(value, str) or not (found := _TIME.fullmatch(value)):
        return None
    try:
        return _time_of(*found.groups(""))
    except ValueError:
        return None


def _time_of(hour: str, minute: str, second: str, fraction: str) -> time:
    return time(int(hour), int(minute), int(second), int(fraction[:6].ljust(6, "0")))
