"""Counts the rows that lack their parents, and describes them, in a cluster or in a SQLite file."""

from collections.abc import Iterable, Sequence
from typing import Any

from quorlite.query.parse.tokens import literal

ROWIDS_SHOWN = 5


def orphans_query(table: str) -> str:
    """Return a query with one row for each foreign key of a table that has orphans."""
    return (
        'SELECT "table", parent, count(*), '
        f"group_concat(id, ', ') FILTER (WHERE n <= {ROWIDS_SHOWN}) "
        'FROM (SELECT "table", parent, fkid, rowid AS id, '
        "row_number() OVER (PARTITION BY fkid ORDER BY rowid) AS n "
        f"FROM pragma_foreign_key_check({literal(table)})) GROUP BY fkid"
    )


def orphans_in_words(found: Iterable[Sequence[Any]]) -> list[str]:
    """Turn each row of `orphans_query` into a part of a sentence."""
    return [
        f"{count:,} orphan{'s' * (count > 1)} in {table} with no parent in {parent}"
        + (f" (rowid {rowids}{', ...' * (count > ROWIDS_SHOWN)})" if rowids else "")
        for table, parent, count, rowids in found
    ]
