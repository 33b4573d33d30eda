"""Holds the entries of unique constraints that no schema has yet.

They are gathered in a file on this node, and then staged in the order of their keys. In the order
of their rows, nearly every entry would cost each replica a page of its log and of a checkpoint.
"""

import asyncio
from collections.abc import Callable, Mapping
from functools import cached_property

from quorlite.protocol import limits
from quorlite.protocol.items import Item, Values, Write
from quorlite.query.execute.session import StatementSession
from quorlite.query.execute.unique_entries import Confirm, EntryChanges, merged_entries
from quorlite.query.schema.model import Relation
from quorlite.query.scratch.spilling import SpillDatabase
from quorlite.query.write.entry_file import FIRST, EntryFile, Place, place_of
from quorlite.query.write.schema_writes import write_hidden
from quorlite.query.write.staging import StagedTables

# Fewer than this are written by the change of schema itself. More are staged so many at a time.
STAGED_AT_ONCE = 4 * limits.SLICE_ROWS


class NewEntries:
    """Fills the hidden tables of a relation's constraints. Nobody else knows of them."""

    def __init__(
        self, session: StatementSession, relation: Relation, on_disk: Callable[[], SpillDatabase]
    ) -> None:
        self._session = session
        self._relation = relation
        self._on_disk = on_disk
        self._tables = [unique.table for unique in relation.uniques]
        self._staged: StagedTables | None = None
        # The entries after this place are in the file, and the rest are staged. None is the end.
        self._staged_through: Place | None = FIRST
        # This many entries are in the file and have yet to be staged.
        self.unstaged = 0

    async def change(self, changes: EntryChanges, confirm: Confirm) -> None:
        """Make these changes, or raise if a value would have two holders."""
        filed, staged, through = list[Item](), list[Item](), self._staged_through
        for entry, counts in changes.items():
            if any(counts.values()):
                (filed if through and place_of(entry) > through else staged).append(entry)
        if filed:
            found = await self._file.read(filed)
            writes = await merged_entries(self._relation, changes, found, confirm)
            await self._file.write(writes)
            self.unstaged += _count_held(writes) - _count_held(found)
        if staged:
            assert self._staged
            rows = await asyncio.gather(*map(self._session.cluster.reads.item, staged))
            found = {entry: row.values for entry, row in zip(staged, rows, strict=True)}
            writes = await merged_entries(self._relation, changes, found, confirm)
            await self._staged.overwrite(list(map(Write, writes, writes.values())))

    async def stage_some(self) -> int:
        """Stage the next entries, if there are any that must be, and say how many those were."""
        if not self._staged and self.unstaged >= STAGED_AT_ONCE:
            shards = self._relation.shards
            self._staged = await StagedTables.create(self._session, self._tables, shards)
        if not (self._staged and self._staged_through):
            return 0
        writes = await self._file.following(self._staged_through, STAGED_AT_ONCE)
        await self._staged.write(writes)
        self._staged_through = place_of(writes[-1].item) if len(writes) == STAGED_AT_ONCE else None
        self.unstaged -= len(writes)
        return len(writes)

    async def hand_over(self) -> None:
        """Give the transaction the entries, once `stage_some` has no more.

        It must write a schema that has them.
        """
        few = await self._file.following(FIRST, self.unstaged) if self.unstaged else []
        write_hidden(self._session.transaction, self._tables, few)
        if self._staged:
            await self._staged.adopt()

    @cached_property
    def _file(self) -> EntryFile:
        return EntryFile(self._on_disk())


def _count_held(entries: Mapping[Item, Values | None]) -> int:
    return sum(map(bool, entries.values()))
