"""Reads the names of time zones, and moves a time from one zone to another.

Only a place's name needs the host's rules. UTC and a fixed offset mean the same on every node.
"""

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache, lru_cache
from importlib import import_module

from quorlite.nodes.functions.arguments import as_text, shown
from quorlite.protocol.sql_values import SqlValue

_FIXED = re.compile(r"UTC|(?:UTC|GMT)?([-+])([01]?\d|2[0-3])(?::?([0-5]\d))?", re.ASCII)


def converted(moment: datetime, wanted: SqlValue, stored: SqlValue) -> datetime:
    """Give the wall time in the zone `wanted` of one in the zone `stored`. NULL is no zone."""
    if wanted is None or wanted == stored:
        return moment
    if stored is None:
        raise ValueError("a time cannot be converted from no zone")
    return moment.replace(tzinfo=_zone(as_text(stored))).astimezone(_zone(as_text(wanted)))


def needs_rules(wanted: str | None, stored: str | None) -> bool:
    """Say whether `converted` would read the host's rules for these zones."""
    if wanted is None or stored is None or wanted == stored:
        return False
    return not (_FIXED.fullmatch(wanted) and _FIXED.fullmatch(stored))


@lru_cache(maxsize=1024)
def _zone(name: str) -> tzinfo:
    if fixed := _FIXED.fullmatch(name):
        sign, hours, minutes = fixed.groups("0")
        offset = timedelta(hours=int(hours), minutes=int(minutes))
        return timezone(-offset if sign == "-" else offset) if offset else UTC
    # A name is a path to `ZoneInfo`, so only one that the host itself lists is ever opened.
    if name not in _places():
        raise ValueError(f"there is no time zone {shown(name)}")
    place: tzinfo = import_module("zoneinfo").ZoneInfo(name)
    return place


@cache
def _places() -> set[str]:
    # The module is loaded only when needed, since every command imports this one.
    return set(import_module("zoneinfo").available_timezones()) - {"localtime"}
