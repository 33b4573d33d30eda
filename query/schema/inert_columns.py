"""Makes generated columns inert: NULL while rows are loaded, so that they fail only when read.

This is needed because an INSERT works out every generated column, even a virtual one.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import apsw

from quorlite.nodes.sqlite import define
from quorlite.query.parse.tokens import quoted
from quorlite.query.schema.model import GENERATED, Field

LOADING = "quorlite_loading"


def inert_while_loading(expression: str) -> str:
    """Return the AS clause of a virtual column that is NULL while rows are loaded."""
    return f"AS (CASE WHEN {LOADING}() THEN NULL ELSE ({expression}) END)"


def bare_columns(fields: Iterable[Field], rowid_slot: int | None = None) -> str:
    """Define columns that convert, compare and compute as these do, with no constraints."""
    return ", ".join(
        f"{quoted(field.name)} {field.affinity} COLLATE {field.collation} "
        + (inert_while_loading(field.expression) if field.slot == GENERATED else "")
        + "PRIMARY KEY" * (field.slot == rowid_slot)
        for field in fields
    )


class InertColumns:
    """Switches the inert columns of one connection off while rows are loaded."""

    def __init__(self, connection: apsw.Connection) -> None:
        self._loading = False
        # It is constant throughout a statement, which is all that SQLite relies on.
        define(connection, LOADING, lambda: self._loading, 0, deterministic=True)

    @contextmanager
    def loading(self) -> Iterator[None]:
        self._loading = True
        try:
            yield
        finally:
            self._loading = False
