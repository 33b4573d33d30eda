"""Builds the SQL that measures a row, so that a page can be sized before its rows are read."""

from collections.abc import Sequence

# Every value counts for at least this much, even a NULL.
VALUE_BYTES = 8


def size_sql(values: Sequence[str]) -> str:
    """Return an expression for the bytes that these expressions' values take together."""
    return f"{_lengths(values)} + {VALUE_BYTES * len(values)}"


def _lengths(values: Sequence[str]) -> str:
    """Sum the lengths in nested halves, since SQLite limits how deep an expression is."""
    if half := len(values) // 2:
        return f"({_lengths(values[:half])} + {_lengths(values[half:])})"
    return f"ifnull(length(CAST({values[0]} AS BLOB)), 0)"
