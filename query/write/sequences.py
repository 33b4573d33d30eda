"""Gives each table its automatic ids, from one of the council's counters.

A table's `Numbering` names the counter and the floor that its ids start above. A counter never
goes down, so a table that is to start lower gets a new one.
"""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from random import Random

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.snapshot import Snapshot
from quorlite.coordinator.transaction_ids import IdsWanted
from quorlite.protocol.catalog import SEQUENCES
from quorlite.protocol.errors import SqlError, Unavailable
from quorlite.protocol.items import ABSENT, Item, Row, Span, Write
from quorlite.protocol.key_encoding import decode_integer, encode
from quorlite.protocol.limits import HIGHEST_ID
from quorlite.protocol.supervisor import fulfil
from quorlite.query.execute.schema_cache import SchemaCache
from quorlite.query.execute.session import StatementSession
from quorlite.query.schema.model import Relation, marker
from quorlite.replication.counters import Counters
from quorlite.replication.reservations import Grant, Wish

# The rowids of materialized views need only be unique. All take blocks from this one counter.
VIEW_COUNTER = 0
BLOCK_IDS = 1000


def sequence_item(relation: Relation) -> Item:
    """Return the item in which storage format 2 kept the end of a table's last block of ids."""
    return Item(SEQUENCES.id, relation.table.id.to_bytes(8), relation.shards[0])


def recorded_floor(relation: Relation, sequence: Row) -> int:
    """Return the id that a table's counter starts above, given its row of `sequence_item`."""
    if relation.numbering:
        return max(relation.numbering.floor or 0, 0)
    return sequence.values[0] if sequence.values else 0


def last_followed(autoincrement: bool) -> int:
    """Return the highest id that later ones must be above. Past it, SQLite picks any free one."""
    return HIGHEST_ID if autoincrement else HIGHEST_ID - 1


@dataclass
class _Block:
    ids: range = range(0)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Sequences:
    """Takes the automatic ids of a node's statements, and notes the ids that they write."""

    def __init__(self, cluster: Cluster, random: Random) -> None:
        self._cluster = cluster
        self._random = random
        # The floors that had to be looked up, by counter. None must be looked up again.
        self._floors: dict[int, int | None] = {}
        self._blocks: defaultdict[int, _Block] = defaultdict(_Block)

    def wanted(self, relation: Relation, count: int) -> IdsWanted | None:
        """Describe a request for ids, unless their floor has yet to be looked up."""
        floor = self._known_floor(relation)
        return None if floor is None else IdsWanted(relation.counter, floor, count)

    async def take(
        self, session: StatementSession, relation: Relation, count: int, floor: int, past: int
    ) -> range:
        """Return ids above a floor for a statement to choose from, with `count` above `past`.

        They take the place of any that the statement had for this table.
        """
        txn, counter = session.transaction, relation.counter
        floor = max(floor, await self._floor(session, relation), txn.ids.written.get(counter, 0))
        if relation.table.id in session.context.created:
            # Nobody else can insert into it before the commit, which raises its counter.
            ids = range(floor + 1, min(max(floor, past) + count, HIGHEST_ID) + 1)
        else:
            ids = await txn.ids.take(counter, floor, count, past)
        if ids.stop - max(ids.start, past + 1) >= count:
            return ids
        if relation.autoincrement:
            raise SqlError(f"database or disk is full: the ids of {relation.name} are used up")
        first = self._random.randrange(1, HIGHEST_ID // 2)
        return range(first, first + count)

    def doubt_floor(self, relation: Relation) -> None:
        """Look for the table's highest id again, since a row already had one that was granted."""
        self._floors[relation.counter] = None

    async def highest(self, session: StatementSession, relations: Sequence[Relation]) -> list[int]:
        """Return the highest id that each table has had, as far as its counter goes back."""
        written, txn = await self._cluster.reservations.written(), session.txn
        own = {} if isinstance(txn, Snapshot) else txn.ids.written
        highest = []
        for relation in relations:
            if relation.numbering:
                floor = recorded_floor(relation, ABSENT)
            else:
                floor = await self._floor(session, relation)
            highest.append(max(floor, written[relation.counter], own.get(relation.counter, 0)))
        return highest

    async def carry_over(self, session: StatementSession, was: Relation, now: Relation) -> None:
        """Have a table that gets new storage go on above every id that it has had."""
        [highest] = await self.highest(session, [was])
        session.transaction.ids.note_written(now.counter, highest)

    async def view_rowids(self, view: Relation, count: int) -> range:
        """Return rowids for a materialized view's new groups, from this node's block of them."""
        block = self._blocks[view.table.id]
        async with block.lock:
            if len(block.ids) < count:
                sequence = await self._sequence_row(view)
                granted: asyncio.Future[Grant] = self._cluster.supervisor.loop.create_future()
                wish = Wish(
                    recorded_floor(view, sequence), count + BLOCK_IDS, lambda r: fulfil(granted, r)
                )
                self._cluster.reservations.reserve(VIEW_COUNTER, wish)
                block.ids = (await granted).ids[-wish.count :]
            taken, block.ids = block.ids[:count], block.ids[count:]
            return taken

    def _known_floor(self, relation: Relation) -> int | None:
        # Only a counter that is as old as its table has seen every row.
        saw_all = relation.numbering and relation.numbering.counter is None
        floor = self._floors.get(relation.counter, 0 if saw_all else None)
        return None if floor is None else max(floor, recorded_floor(relation, ABSENT))

    async def _floor(self, session: StatementSession, relation: Relation) -> int:
        """Return the id that the counter starts above, which no stored row may pass either."""
        if (floor := self._known_floor(relation)) is not None:
            return floor
        txn, counter = session.txn, relation.counter
        if (floor := session.context.id_floors.get(counter)) is not None:
            return max(floor, recorded_floor(relation, ABSENT))
        await session.verify()
        # A transaction that has changed the table's definition has the table to itself.
        alone = not isinstance(txn, Snapshot) and txn.wrote(
            marker(relation.table.id, relation.shards[0])
        )
        recorded = recorded_floor(relation, await self._sequence_row(relation))
        floor = max(recorded, await self._highest_stored(session, relation, alone))
        if alone:
            floors = {**session.context.id_floors, counter: floor}
            session.remember(replace(session.context, id_floors=floors))
        else:
            self._floors[counter] = floor
        return floor

    async def _sequence_row(self, relation: Relation) -> Row:
        if relation.numbering:
            return ABSENT
        return await self._cluster.reads.item(sequence_item(relation))

    async def _highest_stored(
        self, session: StatementSession, relation: Relation, with_own_writes: bool
    ) -> int:
        if not (index := relation.rowid_index):
            return 0
        if index is not relation.table:
            session.require_fresh(relation)
        span = Span(index.id, encode(1), encode(last_followed(relation.autoincrement)) + b"\0")
        writes: list[Write] = session.transaction.writes_in(span) if with_own_writes else []
        own = {write.item for write in writes}
        live = [write.item for write in writes if write.values]
        if relation.table.id not in session.context.created:
            groups = self._cluster.placement.groups_of(relation.shards)
            snapshot = await Snapshot.take(self._cluster)
            async for page in snapshot.scan(span, True, len(own) + 1, groups):
                if stored := [change.item for change in page if change.item not in own]:
                    live.append(stored[0])
                    break
        return decode_integer(max(live).key) if live else 0


async def forget_unused_counters(counters: Counters, schemas: SchemaCache, seconds: float) -> None:
    """Delete the counters that no table has had for so many seconds, while snapshots needed them.

    A commit that brings in a counter touches it only after it has prepared its schema. So one that
    is idle, and that a later read of the schema lacks, is gone for good.
    """
    unused: set[int] = set()
    while True:
        await asyncio.sleep(seconds)
        idle = set(counters.idle()) - {VIEW_COUNTER}
        with suppress(Unavailable):
            if idle := idle - schemas.latest.counters:
                idle -= await schemas.counters_in_use()
            earlier, unused = unused, idle
            counters.forget(sorted(earlier & unused))
