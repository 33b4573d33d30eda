"""Encodes the results of one HTTP request, within the limit on their size.

A query is refused if its rows do not fit. A write has taken effect by the time that its rows are
counted, so it is answered in full, and it is the statements after it that are refused.
"""

import asyncio
from collections.abc import Iterable

import msgspec
from msgspec import Raw

from quorlite.protocol import limits
from quorlite.protocol.errors import TooLarge
from quorlite.protocol.limits import KIB
from quorlite.server.hrana.messages import Column, StmtResult
from quorlite.server.hrana.preparation import Statement
from quorlite.server.hrana.session import Result
from quorlite.server.hrana.values import encoded_rows

# The event loop has a turn whenever this much has been encoded.
TURN_BYTES = 256 * KIB

_encode = msgspec.json.Encoder().encode


def columns_of(result: Result) -> list[Column]:
    return list(map(Column, result.columns, result.declared_types))


class CursorResult(StmtResult):
    """Holds a result whose rows stay in the engine's form, as JSON lists, until they are sent."""

    pages: Iterable[bytes | Raw]


class ResultEncoder:
    """Turns the engine's results into Hrana's, and counts their bytes against `result_bytes`."""

    def __init__(self, allowed: limits.Limits, for_cursor: bool) -> None:
        self.for_cursor = for_cursor
        self._most = allowed.result_bytes
        self.used = 0

    def check_room(self) -> None:
        if self.used > self._most:
            raise self._too_large()

    def count(self, part: object) -> None:
        self.used += len(_encode(part))

    async def encode(
        self, statement: Statement, result: Result, last_rowid: int, owed: bool
    ) -> StmtResult:
        """Encode a result. Unless it is `owed`, raise `TooLarge` if it does not fit."""
        used_before, columns, rows = self.used, columns_of(result), []
        self.count(columns)
        next_turn = self.used + TURN_BYTES
        kept = [result.rows] if self.for_cursor else encoded_rows(result.rows)
        for row in kept if statement.want_rows else ():
            rows.append(row)
            self.used += len(row)
            if not owed and self.used > self._most:
                self.used = used_before
                raise self._too_large()
            if self.used > next_turn:
                next_turn = self.used + TURN_BYTES
                await asyncio.sleep(0)
        is_query = bool(columns) and not statement.may_write
        has_rowid = result.last_insert_id is not None or (last_rowid and not is_query)
        rowid = str(last_rowid) if has_rowid else None
        if self.for_cursor:
            pages = result.pages if result.pages and statement.want_rows else rows
            return CursorResult(columns, [], result.changes, rowid, pages)
        return StmtResult(columns, rows, result.changes, rowid)

    def _too_large(self) -> TooLarge:
        return TooLarge(
            f"A request's results may have {self._most:,} bytes (result_bytes), and this "
            "statement's do not fit. Give it a LIMIT, or read it through a cursor of its own.",
            "result_bytes",
        )
