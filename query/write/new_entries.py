"""Holds the entries of unique constraints that no schema has yet.

They are gathered in a file on this node, and then staged in the order of their keys. In the order
of their rows, nearly every entry would cost each replica a page of its log and of a checkpoint.
"""

import asyncio
from collections.abc import Callable
from functools import cached_property
from itertools import pairwise

from quorlite.nodes.bulk_insert import in_one_transaction
from quorlite.protocol import limits
from quorlite.protocol.items import Item, Write
from quorlite.query.execute.session import StatementSession
from quorlite.query.execute.unique_entries import (
    Confirm,
    EntryChanges,
    entry_values,
    merged_entries,
)
from quorlite.query.schema.model import Relation
from quorlite.query.scratch.spilling import SpillDatabase
from quorlite.query.write.entry_file import FIRST, EntryFile, Place, place_of
from quorlite.query.write.schema_writes import write_hidden
from quorlite.query.write.staging import StagedTables

# Fewer than this are written by the change of schema itself. More are staged so many at a time.
STAGED_AT_ONCE = 4 * limits.SLICE_ROWS


class SharedValue(Exception):
    """Two rows hold one entry of the file."""

    def __init__(self, *holders: Item) -> None:
        self.holders = holders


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
        # At most this many entries are in the file and have yet to be staged.
        self.unstaged = 0
        self._too_few_to_stage: list[Write] = []

    async def change(self, changes: EntryChanges, confirm: Confirm) -> None:
        """Make these changes, or raise if a staged value would have two holders."""
        filed, staged, through = list[tuple[Item, Item, bool]](), list[Item](), self._staged_through
        for entry, counts in changes.items():
            if through and place_of(entry) > through:
                filed += [(entry, row, count > 0) for row, count in counts.items() if count]
            elif any(counts.values()):
                staged.append(entry)
        if filed:
            await self._note(filed)
            self.unstaged += sum(holds for _, _, holds in filed)
        if staged:
            assert self._staged
            rows = await asyncio.gather(*map(self._session.cluster.reads.item, staged))
            found = {entry: row.values for entry, row in zip(staged, rows, strict=True)}
            writes = await merged_entries(self._relation, changes, found, confirm)
            await self._staged.overwrite(list(map(Write, writes, writes.values())))

    async def stage_some(self) -> int:
        """Stage the next entries, if there are any that must be, and say how many those were.

        The changes so far must be those of one snapshot, since this may raise `SharedValue`.
        """
        if not (self.unstaged and self._staged_through):
            return 0
        writes = await self._following(self._staged_through)
        is_last = len(writes) < STAGED_AT_ONCE
        if not self._staged:
            self._too_few_to_stage = writes if is_last else []
            if is_last:
                return 0
            shards = self._relation.shards
            self._staged = await StagedTables.create(self._session, self._tables, shards)
        await self._staged.write(writes)
        self._staged_through = None if is_last else place_of(writes[-1].item)
        self.unstaged -= len(writes)
        return len(writes)

    async def hand_over(self) -> None:
        """Give the transaction the entries, once `stage_some` has no more.

        It must write a schema that has them.
        """
        write_hidden(self._session.transaction, self._tables, self._too_few_to_stage)
        if self._staged:
            await self._staged.adopt()

    async def _note(self, changes: list[tuple[Item, Item, bool]]) -> None:
        scratch, file = self._file
        await scratch.run(in_one_transaction(scratch.connection)(file.note), changes)

    async def _following(self, after: Place) -> list[Write]:
        scratch, file = self._file
        # One more shows whether the last has a second holder.
        found = await scratch.run(lambda: list(file.following(after, STAGED_AT_ONCE + 1)))
        for (entry, holder), (next_entry, next_holder) in pairwise(found):
            if entry == next_entry:
                raise SharedValue(holder, next_holder)
        return [Write(entry, entry_values([holder])) for entry, holder in found[:STAGED_AT_ONCE]]

    @cached_property
    def _file(self) -> tuple[SpillDatabase, EntryFile]:
        scratch = self._on_disk()
        file = EntryFile(scratch.connection)
        scratch.defer(file.create)
        return scratch, file
