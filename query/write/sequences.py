"""Hands out automatic ids, which are unique but neither dense nor ordered.

A node reserves them in blocks, and a block starts above every id that the table has. An id that
someone later inserts by hand into another node's block is found when that node comes to it, and it
then takes a new block.
"""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.snapshot import Snapshot
from quorlite.coordinator.transaction import Transaction
from quorlite.protocol.catalog import SEQUENCES
from quorlite.protocol.errors import ConstraintViolation, OutcomeUnknown, RolledBack
from quorlite.protocol.items import Item, Span
from quorlite.protocol.key_encoding import decode_integer, encode
from quorlite.query.schema.model import Relation
from quorlite.replication.peers import Failover

BLOCK_IDS = 1000
# Ids chosen by hand above this are not followed, or one of them would use up all the rest.
HIGHEST_FOLLOWED = 2**62
HIGHEST_ID = 2**63 - 1


@dataclass
class _Block:
    next: int = 1
    last: int = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


def sequence_item(relation: Relation) -> Item:
    """Return the item that holds the highest id that has been reserved for a table."""
    return Item(SEQUENCES.id, relation.table.id.to_bytes(8), relation.shards[0])


class Sequences:
    """Keeps this node's block of automatic ids for each table."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._blocks: defaultdict[int, _Block] = defaultdict(_Block)

    def skip_past(self, relation: Relation, used: int) -> None:
        """Move this node's next id above one that a row has used."""
        block = self._blocks[relation.table.id]
        if used <= HIGHEST_FOLLOWED:
            block.next = max(block.next, used + 1)

    def give_back(self, relation: Relation, unused: range) -> None:
        """Take back unused ids, so that a lone client seldom sees a gap that SQLite would not."""
        block = self._blocks[relation.table.id]
        if unused and block.next == unused.stop:
            block.next = unused.start

    def abandon(self, relation: Relation) -> None:
        """Drop the rest of this node's block, after one of its ids has proved to be taken."""
        self._blocks[relation.table.id].last = 0

    def has(self, relation: Relation, count: int) -> bool:
        """Whether `take` can do without a new block."""
        block = self._blocks[relation.table.id]
        return block.next + count - 1 <= block.last

    async def remember_highest(self, relation: Relation) -> None:
        """Record a table's highest id before rows are deleted.

        With AUTOINCREMENT, an id that was given by hand must not be handed out later.
        """
        reserved = (await self._cluster.reads.item(sequence_item(relation))).values or (0,)
        used = max(self._blocks[relation.table.id].next - 1, await self._highest_stored(relation))
        if used > reserved[0]:
            await self.raise_to(relation, used)

    async def take(self, relation: Relation, count: int) -> range:
        """Return so many consecutive ids, reserving a new block if this one has too few."""
        block = self._blocks[relation.table.id]
        async with block.lock:
            while not self.has(relation, count):
                floor = max(block.next - 1, await self._highest_stored(relation))
                start, block.last = await self._reserve(
                    relation, floor, count + BLOCK_IDS, block.last
                )
                block.next = max(block.next, start)
            block.next += count
            return range(block.next - count, block.next)

    async def highest(self, relation: Relation) -> int:
        """Return the highest id that is stored or reserved. New blocks start above it."""
        reserved = (await self._cluster.reads.item(sequence_item(relation))).values
        return max(reserved[0] if reserved else 0, await self._highest_stored(relation))

    async def raise_to(self, relation: Relation, used: int) -> None:
        """Make every block that is reserved from now on start above this id."""
        self.skip_past(relation, used)
        await self._reserve(relation, used, 0, 0)

    async def carry_over(self, was: Relation, now: Relation, used: int) -> None:
        """Start the ids of a table's new storage above its mark, and above the highest `used`."""
        if mark := min(max(used, await self.highest(was)), HIGHEST_FOLLOWED):
            await self.raise_to(now, mark)

    async def _highest_stored(self, relation: Relation) -> int:
        if index := relation.rowid_index:
            span = Span(index.id, encode(0), encode(HIGHEST_FOLLOWED + 1))
            groups = self._cluster.placement.groups_of(relation.shards)
            async for page in (await Snapshot.take(self._cluster)).scan(span, True, 1, groups):
                if page:
                    return decode_integer(page[0].item.key)
        return 0

    async def _reserve(
        self, relation: Relation, floor: int, count: int, own: int
    ) -> tuple[int, int]:
        """Reserve ids above the floor in a separate transaction, and return the first and last."""
        cluster, item = self._cluster, sequence_item(relation)
        age = cluster.wall_micros()
        failover = Failover(cluster.peers, deadline=cluster.peers.deadline())
        while True:
            txn = Transaction(cluster, age)
            try:
                (reserved,) = (await txn.read(item, exclusive=True)).values or (0,)
                # If no other node has reserved since, this node's block just grows.
                start = 1 + (floor if reserved == own else max(floor, reserved))
                last = max(reserved, start + count - 1)
                if last > HIGHEST_ID:
                    raise ConstraintViolation(f"The automatic ids of {relation.name} are used up.")
                txn.write(item, (last,))
                await txn.commit()
                return start, last
            except (RolledBack, OutcomeUnknown):
                # A block that may have been reserved is merely never used.
                await failover.pause()
            finally:
                txn.release()
