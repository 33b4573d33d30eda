"""Tracks what a replica knows to be lost, until a peer makes it good or an operator gives it up.

A lost row must not read as absent, or as an older version. So the replica refuses to answer for
it, and the other replicas make the majority.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping

from quorlite.nodes.database import Database
from quorlite.protocol.catalog import BUILT_IN_TABLES
from quorlite.protocol.items import Item
from quorlite.protocol.messages import Loss, LossKind, Message, Reason, Refusal

LOST = Refusal(Reason.LOST)
_ITEM = "tbl = ? AND key = ? AND shard = ?"


class RowLost(Exception):
    """This replica cannot answer, because damage has taken a row that the answer depends on."""


def unless_lost(answer: Callable[[], Message]) -> Message:
    """Give an answer, or the refusal that stands for it if it depends on a lost row."""
    try:
        return answer()
    except RowLost:
        return LOST


def forget_shed(database: Database, held: Mapping[int, bool]) -> None:
    """Drop the losses in shards that have left this node. An undone write is the cluster's."""
    shards = database.execute("SELECT DISTINCT shard FROM losses").fetchall()
    database.execute_many(
        f"DELETE FROM losses WHERE shard = ? AND kind <> '{LossKind.UNDONE.value}'",
        [shard for shard in shards if not held[shard[0]]],
    )


class Losses:
    """Keeps the `losses` table, and says which reads a loss makes unsafe."""

    def __init__(self, database: Database) -> None:
        self._database = database
        # For each lost row, the version up to which this replica cannot tell what it held.
        self.rows = {loss.item: loss.version for loss in self.of_kind(LossKind.ROW)}
        # The tables and shards that may lack rows whose keys are not known.
        self.tables = {(loss.item.table, loss.item.shard) for loss in self.of_kind(LossKind.TABLE)}
        self.hides_rows = bool(self.rows or self.tables)
        self._row_lost = asyncio.Event()
        # The tables whose derived data must be rebuilt, each with a count of its repairs.
        self.repaired = Counter(database.recall("repaired", dict[int, int]) or {})
        self._was_repaired = asyncio.Event()

    @property
    def any_own(self) -> bool:
        """Say whether something is lost that the node's damaged database may still hold."""
        return self.hides_rows or LossKind.RECENT in self.counts()

    async def until_rows_are_hidden(self) -> None:
        while not self.hides_rows:
            self._row_lost.clear()
            await self._row_lost.wait()

    async def until_repaired(self) -> None:
        while not self.repaired:
            self._was_repaired.clear()
            await self._was_repaired.wait()

    def note_repairs(self, items: Iterable[Item]) -> None:
        """Remember that rows have been changed by no statement."""
        if tables := {item.table for item in items}.difference(BUILT_IN_TABLES):
            self.repaired.update(sorted(tables))
            self._database.remember("repaired", self.repaired)
            self._was_repaired.set()

    def forget_repairs(self, repairs: Mapping[int, int]) -> None:
        self.repaired -= Counter(repairs)
        self._database.remember("repaired", self.repaired)

    def hides(self, item: Item, version: int) -> bool:
        """Say whether the version that was found for an item may not be the right one."""
        unnamed = not version and (item.table, item.shard) in self.tables
        return unnamed or version <= self.rows.get(item, -(2**63))

    def check(self, item: Item, version: int) -> None:
        if self.hides(item, version):
            raise RowLost

    def check_named(self, table: int | None, shards: Container[int] | None = None) -> None:
        """Raise `RowLost` if a scan could pass by a row without a trace. None stands for any."""
        for lacking, shard in self.tables:
            if table in (None, lacking) and (shards is None or shard in shards):
                raise RowLost

    def of_kind(self, kind: LossKind, limit: int = -1) -> list[Loss]:
        found = self._database.execute(
            "SELECT tbl, key, shard, version FROM losses WHERE kind = ? LIMIT ?",
            (kind.value, limit),
        )
        return [Loss(kind, Item(*item), version) for *item, version in found]

    def counts(self) -> dict[LossKind, int]:
        found = self._database.execute("SELECT kind, count(*) FROM losses GROUP BY kind")
        return {LossKind(kind): count for kind, count in found}

    def report(self, losses: Iterable[Loss]) -> None:
        """Keep losses for an operator to see. A row's must come through `note_row`."""
        self._database.execute_many(
            "REPLACE INTO losses VALUES (?, ?, ?, ?, ?)",
            [(e.kind.value, e.item.table, e.item.key, e.item.shard, e.version) for e in losses],
        )

    def note_row(self, item: Item, through: int) -> None:
        self.rows[item], self.hides_rows = through, True
        self.report([Loss(LossKind.ROW, item, through)])
        self._row_lost.set()

    def forget_row(self, item: Item) -> None:
        if self.rows.pop(item, None) is not None:
            self._database.execute(
                f"DELETE FROM losses WHERE kind = ? AND {_ITEM}",
                (LossKind.ROW.value, item.table, item.key, item.shard),
            )
            self.hides_rows = bool(self.rows or self.tables)

    def forget_table(self, table: int, shard: int) -> None:
        self.tables.discard((table, shard))
        self._database.execute(
            f"DELETE FROM losses WHERE kind = ? AND {_ITEM}",
            (LossKind.TABLE.value, table, b"", shard),
        )
        self.hides_rows = bool(self.rows or self.tables)

    def forget_reports(self) -> None:
        """Drop the losses that hide no row, and are only for an operator to see."""
        hiding = (LossKind.ROW.value, LossKind.TABLE.value)
        self._database.execute("DELETE FROM losses WHERE kind NOT IN (?, ?)", hiding)

    def forget(self, kind: LossKind) -> None:
        """Drop all reports of one kind."""
        self._database.execute("DELETE FROM losses WHERE kind = ?", (kind.value,))
