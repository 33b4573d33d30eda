"""Holds the entries of unique constraints that no schema has yet: a few in memory, many staged."""

import asyncio
from collections.abc import Sequence

from quorlite.protocol import limits
from quorlite.protocol.items import Item, Values, Write
from quorlite.query.execute.session import StatementSession
from quorlite.query.execute.unique_entries import Confirm, EntryChanges, merged_entries
from quorlite.query.schema.model import Relation
from quorlite.query.write.schema_writes import write_hidden
from quorlite.query.write.staging import StagedTables

# So many are written by the change of schema itself.
MOST_UNSTAGED = 4 * limits.SLICE_ROWS


class NewEntries:
    """Fills the hidden tables of a relation's constraints. Nobody else knows of them."""

    def __init__(self, session: StatementSession, relation: Relation) -> None:
        self._session = session
        self._relation = relation
        self._tables = [unique.table for unique in relation.uniques]
        self._unstaged: dict[Item, Values | None] = {}
        self._staged: StagedTables | None = None

    async def change(self, changes: EntryChanges, confirm: Confirm) -> None:
        """Make these changes, or raise if a value would have two holders."""
        relation, staged = self._relation, self._staged
        entries = [entry for entry, counts in changes.items() if any(counts.values())]
        if staged and entries and all(-1 not in changes[entry].values() for entry in entries):
            # Most values are new, and the replicas can tell that as they take them.
            guessed = await merged_entries(relation, changes, dict.fromkeys(entries), confirm)
            if await staged.write_if_new(_as_writes(guessed)):
                return
        writes = await merged_entries(relation, changes, await self._read(entries), confirm)
        if staged:
            await staged.overwrite(_as_writes(writes))
            return
        self._unstaged |= writes
        if len(self._unstaged) > MOST_UNSTAGED:
            self._staged = await StagedTables.create(self._session, self._tables, relation.shards)
            await self._staged.write(self._take_unstaged())

    async def hand_over(self) -> None:
        """Make them part of the transaction, which must write a schema that has them."""
        write_hidden(self._session.transaction, self._tables, self._take_unstaged())
        if self._staged:
            await self._staged.adopt()

    def _take_unstaged(self) -> list[Write]:
        writes, self._unstaged = _as_writes(self._unstaged), {}
        return [write for write in writes if write.values]

    async def _read(self, entries: Sequence[Item]) -> dict[Item, Values | None]:
        if not self._staged:
            return {entry: self._unstaged.get(entry) for entry in entries}
        rows = await asyncio.gather(*map(self._session.cluster.reads.item, entries))
        return {entry: row.values for entry, row in zip(entries, rows, strict=True)}


def _as_writes(writes: dict[Item, Values | None]) -> list[Write]:
    return [Write(item, values) for item, values in writes.items()]
