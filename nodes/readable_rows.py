"""Reads around the damaged pages of one SQLite table."""

from collections.abc import Iterator
from typing import Any

import apsw

from quorlite.nodes.checksums import DAMAGE

# Damage from before there were checksums can also spoil text, or a table's definition.
UNREADABLE = (*DAMAGE, UnicodeDecodeError, apsw.SQLError, apsw.TooBigError)
_HIGHEST_ROWID = 2**63 - 1


def is_sound(connection: apsw.Connection, table: str) -> bool:
    """Say whether a table's pages fit together, and its indexes agree with it."""
    try:
        return bool(connection.pragma("integrity_check", table) == "ok")
    except UNREADABLE:
        return False


class ReadableRows:
    """Gives the rows of a table that can be read.

    `whole` then says whether that was all of them.
    """

    def __init__(self, connection: apsw.Connection, table: str) -> None:
        self.whole = True
        self._execute = connection.execute
        self._table = table

    def by_rowid(self) -> Iterator[Any]:
        """Give each row after its rowid, going on from the next readable one after damage."""
        after: int | None = 0
        while after is not None:
            try:
                for row in self._after(after):
                    after = row[0]
                    yield row
                return
            except UNREADABLE:
                self.whole = False
            after = self._next_readable(after)

    def from_both_ends(self, *order: str, columns: str = "*") -> Iterator[Any]:
        """Give rows in an index's order as far as the first damage, and from the end back."""
        for direction in ("ASC", "DESC"):
            terms = ", ".join(f"{column} {direction}" for column in order)
            try:
                yield from self._execute(f"SELECT {columns} FROM {self._table} ORDER BY {terms}")
                return
            except UNREADABLE:
                self.whole = False

    def one(self, rowid: int) -> Any:
        """Give a row after its rowid, or None."""
        try:
            query = f"SELECT rowid, * FROM {self._table} WHERE rowid = ?"
            return self._execute(query, (rowid,)).fetchone()
        except UNREADABLE:
            return None

    def _after(self, rowid: int) -> Any:
        return self._execute(f"SELECT rowid, * FROM {self._table} WHERE rowid > ?", (rowid,))

    def _can_read_after(self, rowid: int) -> bool:
        try:
            self._after(rowid).fetchone()
        except UNREADABLE:
            return False
        return True

    def _next_readable(self, low: int) -> int | None:
        step = 1
        while not self._can_read_after(high := min(low + step, _HIGHEST_ROWID)):
            if high == _HIGHEST_ROWID:
                return None
            low, step = high, 2 * step
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self._can_read_after(middle) else (middle, high)
        return high
