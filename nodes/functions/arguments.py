"""Checks the types of a function's arguments. The table turns a `ValueError` into an SQL error."""

from quorlite.protocol.sql_values import SqlValue

_SHOWN_CHARACTERS = 60


def as_text(value: SqlValue) -> str:
    """Return text, or an integer's digits. A real is refused, since it has no one spelling."""
    if not isinstance(value, str | int):
        raise ValueError(f"{shown(value)} is not text")
    return str(value)


def as_integer(value: SqlValue) -> int:
    if not isinstance(value, int):
        raise ValueError(f"{shown(value)} is not an integer")
    return value


def as_number(value: SqlValue) -> int | float:
    if not isinstance(value, int | float):
        raise ValueError(f"{shown(value)} is not a number")
    return value


def shown(value: SqlValue) -> str:
    """Quote the start of a value, for an error."""
    return repr(value[:_SHOWN_CHARACTERS] if isinstance(value, str | bytes) else value)
