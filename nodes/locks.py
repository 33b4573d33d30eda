"""Keeps the lock table: shared and exclusive locks on keys and spans, with fair queues.

A request is granted when it conflicts with no holder and with no earlier waiter. The one
exception is a waiter that the requester itself blocks: queueing behind it would be a deadlock
of our own making, so upgrades go first. Every key lock leaves an intention on its table, so a
span (a whole table is one too) looks only at the owners that could conflict with it.

A span of an index keeps rows from entering it: it conflicts with an `Arrival`. It does not guard
the rows that are in it already, which its holder locks by key.

A block of new rows is locked as one thing, which conflicts with whatever one of its keys would.

This is plain synchronous code. Owners, timeouts and deadlocks are handled elsewhere.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, repeat
from typing import Generic, TypeVar

from quorlite.nodes.held_blocks import HeldBlocks
from quorlite.nodes.held_ranges import HeldArrivals, HeldSpans, SpanFilter, enters
from quorlite.protocol.blocks import Block
from quorlite.protocol.items import Arrival, Item, Span, Values, Write, by_table

Owner = TypeVar("Owner")
Target = Item | Span | Arrival

# Every release looks at every table, so few are kept that nobody is using.
IDLE_TABLES = 8


def overlap(one: Target, other: Target) -> bool:
    if one.table != other.table:
        return False
    if not isinstance(one, Span):
        if isinstance(other, Span):
            return overlap(other, one)
        return isinstance(one, Item) and one == other
    if isinstance(other, Item):
        return one.covers(other)
    if isinstance(other, Arrival):
        return enters(other, one)
    if one.ordering == other.ordering:
        return one.overlaps(other)
    return one.is_whole_table or other.is_whole_table


@dataclass(eq=False, slots=True)
class Waiter(Generic[Owner]):
    """Stands in the queue for one lock. Lower tickets came earlier."""

    owner: Owner
    target: Target
    exclusive: bool
    ticket: int
    on_grant: Callable[[], None]


class _TableLocks(Generic[Owner]):
    def __init__(self) -> None:
        # True stands for exclusive throughout: here, for "intends exclusive".
        self.intentions: dict[Owner, bool] = {}
        # Keys that were granted together share a dict of holders, so none is changed in place.
        self.keys: dict[Item, dict[Owner, bool]] = {}
        self.blocks: dict[Owner, HeldBlocks] = {}
        self.spans: dict[Owner, HeldSpans] = {}
        self.span_filter = SpanFilter(self.spans)
        self.arrivals: dict[Owner, HeldArrivals] = {}
        self.key_queues: dict[Item, list[Waiter[Owner]]] = {}
        # Those who wait for a span, or to enter one.
        self.span_queue: list[Waiter[Owner]] = []

    @property
    def idle(self) -> bool:
        return not (
            self.intentions or self.spans or self.arrivals or self.key_queues or self.span_queue
        )

    def blocks_of_others(self, owner: Owner) -> list[HeldBlocks]:
        return [blocks for other, blocks in self.blocks.items() if other != owner]

    def waiters_on(self, target: Target) -> list[Waiter[Owner]]:
        if isinstance(target, Span):
            queues = (queue for item, queue in self.key_queues.items() if overlap(item, target))
            waiters = [waiter for queue in queues for waiter in queue]
        else:
            waiters = list(self.key_queues.get(target, ())) if isinstance(target, Item) else []
        waiters += (waiter for waiter in self.span_queue if overlap(waiter.target, target))
        waiters.sort(key=lambda waiter: waiter.ticket)
        return waiters


class LockTable(Generic[Owner]):
    """Grants, queues and releases locks.

    An owner waits for at most one lock at a time, and takes no other meanwhile.
    """

    def __init__(self) -> None:
        self._tables: defaultdict[int, _TableLocks[Owner]] = defaultdict(_TableLocks)
        # Each owner's grants in order: the target, the mode, and whether it was an upgrade.
        self._grants: dict[Owner, list[tuple[Target, bool, bool]]] = {}
        # Prepared writes become arrivals only when a span of an index is asked about.
        self._prepared_writes: dict[Owner, list[Sequence[Write]]] = {}
        self._tickets = count()

    def __bool__(self) -> bool:
        return bool(self._grants)

    def available(self, owner: Owner, target: Target, exclusive: bool) -> bool:
        table = self._tables[target.table]
        queued = table.key_queues or table.span_queue
        shared = queued or table.spans or table.blocks
        if not (isinstance(target, Span) or shared or target in table.keys):
            return True
        return self._holds(owner, target, exclusive) or not self._blocked(owner, target, exclusive)

    def all_available(self, owner: Owner, items: Iterable[Item], exclusive: bool) -> bool:
        for number, run in by_table(items).items():
            table, own = self._tables[number], {owner: True}
            if table.blocks and any(any(map(b.meets, run)) for b in table.blocks_of_others(owner)):
                return False
            # A key with waiters has a holder, or lies in a span that is held or awaited.
            if not (table.spans or table.span_queue):
                held = filter(table.keys.__contains__, run)
                run = [item for item in held if table.keys[item] != own]
            if not all(self.available(owner, item, exclusive) for item in run):
                return False
        return True

    def is_clear_for(self, owner: Owner, block: Block) -> bool:
        """Say whether a block's table has no lock or waiter that could be in its way."""
        table = self._tables[block.table]
        return not (
            table.keys
            or table.spans
            or table.span_queue
            or any(held.bounds.overlaps(block.bounds) for held in table.blocks_of_others(owner))
        )

    def take(self, owner: Owner, target: Target, exclusive: bool) -> bool:
        """Take the lock if that needs no waiting."""
        granted = self.available(owner, target, exclusive)
        if granted:
            self.grant(owner, target, exclusive)
        return granted

    def take_untouched(self, owner: Owner, items: list[Item]) -> bool:
        """Take many distinct keys exclusively, if nobody holds or awaits anything near them."""
        for number, table in self._tables.items():
            if table.spans or table.span_queue or not table.keys.keys().isdisjoint(items):
                return False
            if table.blocks and number in by_table(items):
                return False
        self.grant_all(owner, items, True)
        return True

    def grant_all(self, owner: Owner, items: Iterable[Item], exclusive: bool) -> None:
        """Record locks on keys that are known to be available."""
        own = {owner: exclusive}
        for number, run in by_table(items).items():
            table, free = self._tables[number], dict.fromkeys(run, own)
            if not table.keys.keys().isdisjoint(free):
                for item in [item for item in free if item in table.keys]:
                    del free[item]
                    if not table.keys[item].get(owner):
                        self.grant(owner, item, exclusive)
            table.keys.update(free)
            table.intentions[owner] = exclusive or table.intentions.get(owner, False)
            self._grants.setdefault(owner, []).extend(zip(free, repeat(exclusive), repeat(False)))

    def grant_block(self, owner: Owner, block: Block) -> None:
        """Lock a prepared block's keys and entries, until the owner releases all its locks."""
        table = self._tables[block.table]
        if owner in table.blocks:
            table.blocks[owner].add(block)
        else:
            table.blocks[owner] = HeldBlocks(block)
        table.intentions[owner] = True
        self._grants.setdefault(owner, [])

    def grant(self, owner: Owner, target: Target, exclusive: bool) -> None:
        """Record a lock that is known to be available."""
        table = self._tables[target.table]
        if isinstance(target, Item):
            holders = table.keys.get(target, {})
            before = holders.get(owner)
            table.keys[target] = {**holders, owner: exclusive or bool(before)}
            table.intentions[owner] = exclusive or table.intentions.get(owner, False)
        elif isinstance(target, Span):
            before = table.spans.setdefault(owner, HeldSpans()).add(target, exclusive)
            if before is None:
                table.span_filter.add(target)
        else:
            if owner not in table.arrivals:
                table.arrivals[owner] = HeldArrivals()
            before = table.arrivals[owner].add(target)
        if before is None or (exclusive and not before):
            self._grants.setdefault(owner, []).append((target, exclusive, before is not None))

    def admits(self, owner: Owner, writes: Sequence[Write]) -> bool:
        """Say whether none of these writes enters a span of an index that another has locked."""
        if not any(table.spans for table in self._tables.values()):
            return True
        for write in writes:
            table = self._tables.get(write.item.table)
            if table and table.spans and write.values is not None:
                arrival = Arrival(write.item.table, write.before, write.values)
                if any(holder != owner for holder in self.holders_against(arrival, True)):
                    return False
        return True

    def note_prepared(self, owner: Owner, writes: Sequence[Write]) -> None:
        """Keep later spans off the entries of these writes, until the owner releases its locks."""
        self._prepared_writes.setdefault(owner, []).append(writes)

    def enqueue(
        self, owner: Owner, target: Target, exclusive: bool, on_grant: Callable[[], None]
    ) -> Waiter[Owner]:
        """Wait for a lock that `take` has just refused."""
        waiter = Waiter(owner, target, exclusive, next(self._tickets), on_grant)
        table = self._tables[target.table]
        if isinstance(target, Item):
            table.key_queues.setdefault(target, []).append(waiter)
        else:
            table.span_queue.append(waiter)
        return waiter

    def cancel(self, waiter: Waiter[Owner]) -> None:
        self._dequeue(waiter)
        self._wake([waiter.target])

    def mark(self, owner: Owner) -> int:
        """Return a point in the owner's grants that `release` can go back to."""
        return len(self._grants.get(owner, ()))

    def release(self, owner: Owner, mark: int = 0) -> None:
        """Undo the owner's grants since `mark`; by default, all of them."""
        grants = self._grants.get(owner, [])
        undone = grants[mark:]
        del grants[mark:]
        for target, _, upgraded in reversed(undone):
            table = self._tables[target.table]
            if isinstance(target, Item):
                holders = table.keys.pop(target)
                if upgraded:
                    table.keys[target] = {**holders, owner: False}
                elif len(holders) > 1:
                    table.keys[target] = {o: mode for o, mode in holders.items() if o != owner}
            elif isinstance(target, Arrival):
                table.arrivals[owner].remove(target)
            else:
                table.spans[owner].undo(target, upgraded)
                if not table.spans[owner].modes:
                    del table.spans[owner]
                if not upgraded:
                    table.span_filter.note_released()
        if not grants:
            self._grants.pop(owner, None)
            self._prepared_writes.pop(owner, None)
            for table in self._tables.values():
                table.intentions.pop(owner, None)
                table.arrivals.pop(owner, None)
                if owner in table.blocks:
                    undone.append((table.blocks.pop(owner).bounds, True, False))
            if len(self._tables) > IDLE_TABLES:
                for number in [number for number, table in self._tables.items() if table.idle]:
                    del self._tables[number]
        if undone and any(table.key_queues or table.span_queue for table in self._tables.values()):
            self._wake([target for target, _, _ in undone])

    def holders_against(self, target: Target, exclusive: bool) -> Iterator[Owner]:
        """Give the owners whose locks conflict with this one. An owner may come twice."""
        table = self._tables[target.table]
        if isinstance(target, Item):
            for owner, mode in table.keys.get(target, {}).items():
                if exclusive or mode:
                    yield owner
            suspects = [*table.spans, *table.blocks]
        elif isinstance(target, Arrival):
            suspects = list(table.spans) if table.span_filter.may_be_entered(target) else []
        elif target.ordering:
            self._take_in_prepared_writes(target.table)
            suspects = [*table.arrivals, *table.spans]
        else:
            intending = (owner for owner, mode in table.intentions.items() if exclusive or mode)
            suspects = [*intending, *table.spans]
        yield from (owner for owner in suspects if self._stands_against(owner, target, exclusive))

    def holders_of_table(self, table: int) -> list[Owner]:
        held = self._tables[table].spans
        return [owner for owner, spans in held.items() if Span(table) in spans.modes]

    def ahead_of(self, waiter: Waiter[Owner]) -> list[Owner]:
        """Return the earlier waiters that this one must let go first, nearest first."""
        owners = []
        for earlier in self._earlier(waiter.owner, waiter.target, waiter.exclusive, waiter.ticket):
            owners.append(earlier.owner)
            # That one waits for all before it in turn. Listing them would be quadratic.
            if earlier.exclusive and earlier.target == waiter.target:
                break
        return owners

    def _holds(self, owner: Owner, target: Target, exclusive: bool) -> bool:
        table = self._tables[target.table]
        if isinstance(target, Item):
            mode = table.keys.get(target, {}).get(owner)
        elif isinstance(target, Span):
            mode = table.spans[owner].modes.get(target) if owner in table.spans else None
        else:
            return target in table.arrivals.get(owner, ())
        return mode is not None and (mode or not exclusive)

    def _stands_against(self, owner: Owner, target: Target, exclusive: bool) -> bool:
        """Say whether this owner holds a lock that conflicts with the one described."""
        table = self._tables[target.table]
        if owner in table.spans and table.spans[owner].conflict_with(target, exclusive):
            return True
        if owner in table.blocks and table.blocks[owner].meets(target):
            return True
        if not isinstance(target, Span):
            return isinstance(target, Item) and self._holds(owner, target, not exclusive)
        if target.ordering:
            return owner in table.arrivals and table.arrivals[owner].enter(target)
        return any(
            (exclusive or mode) and isinstance(held, Item) and overlap(target, held)
            for held, mode, _ in (self._grants.get(owner, ()) if owner in table.intentions else ())
        )

    def _take_in_prepared_writes(self, table: int) -> None:
        """Make arrivals of all prepared writes, and of the rows in one table's blocks."""
        for owner, lists in self._prepared_writes.items():
            for write in (write for writes in lists for write in writes):
                if write.values is not None:
                    self._arrive(owner, write.item.table, write.values)
        self._prepared_writes = {}
        for owner, blocks in self._tables[table].blocks.items():
            for row in blocks.take_rows():
                self._arrive(owner, table, row)

    def _arrive(self, owner: Owner, table: int, row: Values) -> None:
        # The earlier row is left out. A replica that missed it could not list it to a reader.
        arrivals = self._tables[table].arrivals
        held = arrivals.get(owner) or arrivals.setdefault(owner, HeldArrivals())
        held.add_prepared(Arrival(table, None, row))

    def _earlier(
        self, owner: Owner, target: Target, exclusive: bool, ticket: int | None
    ) -> Iterator[Waiter[Owner]]:
        for waiter in reversed(self._tables[target.table].waiters_on(target)):
            if (
                (ticket is None or waiter.ticket < ticket)
                and (exclusive or waiter.exclusive)
                and not self._stands_against(owner, waiter.target, waiter.exclusive)
            ):
                yield waiter

    def _blocked(
        self, owner: Owner, target: Target, exclusive: bool, ticket: int | None = None
    ) -> bool:
        return any(holder != owner for holder in self.holders_against(target, exclusive)) or any(
            self._earlier(owner, target, exclusive, ticket)
        )

    def _dequeue(self, waiter: Waiter[Owner]) -> None:
        table = self._tables[waiter.target.table]
        if isinstance(waiter.target, Item):
            table.key_queues[waiter.target].remove(waiter)
            if not table.key_queues[waiter.target]:
                del table.key_queues[waiter.target]
        else:
            table.span_queue.remove(waiter)

    def _wake(self, freed: list[Target]) -> None:
        candidates: dict[int, Waiter[Owner]] = {}
        for target in freed:
            table = self._tables[target.table]
            if table.key_queues:
                candidates.update((waiter.ticket, waiter) for waiter in table.waiters_on(target))
        # A prepared write holds up a span of an index without overlapping it.
        for number in dict.fromkeys(target.table for target in freed):
            candidates.update((waiter.ticket, waiter) for waiter in self._tables[number].span_queue)
        granted = []
        for ticket, waiter in sorted(candidates.items()):
            if not self._blocked(waiter.owner, waiter.target, waiter.exclusive, ticket):
                self._dequeue(waiter)
                self.grant(waiter.owner, waiter.target, waiter.exclusive)
                granted.append(waiter)
        for waiter in granted:
            waiter.on_grant()
