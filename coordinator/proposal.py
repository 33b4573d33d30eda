"""Turns a transaction's reads and writes into the proposal that the replicas vote on.

Every commit begins here. `build_proposal` makes the proposal, and `Committer.commit` takes it.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat

from msgspec.structs import replace

from quorlite.protocol import limits
from quorlite.protocol.blocks import pack
from quorlite.protocol.catalog import Table
from quorlite.protocol.items import Item, Write, size_of, total_size_of
from quorlite.protocol.messages import HeldSpan, Seen, TxnId, VoteUnit
from quorlite.replication.placement import Group, Placement

# A vote unit, with the replicas that vote on it.
AddressedVoteUnit = tuple[Group, VoteUnit]
# A locked range, with the groups that hold its rows.
LockedSpan = tuple[HeldSpan, Sequence[Group]]


@dataclass(slots=True)
class HeldLocks:
    """Records at which replicas a transaction holds its locks."""

    spans: list[LockedSpan] = field(default_factory=list)
    # The majority that each key is held at.
    held_at: dict[Item, frozenset[str]] = field(default_factory=dict)
    # The replicas that granted a lock which the others may have given to someone else.
    voters: set[str] = field(default_factory=set)
    # When it first asked for a lock.
    since: float | None = None


@dataclass(slots=True)
class Proposal:
    """Holds one transaction's vote units, in slices that each fit a message."""

    txn: TxnId
    slices: list[list[AddressedVoteUnit]]
    # How much of a batch it fills. A proposal of several slices is never batched.
    rows: int
    size: int
    # The items of a transaction that holds no locks. Nothing but the batch keeps those apart.
    unlocked: Collection[Item]
    # How many versions it needs below the commit's own.
    earlier: int
    # The replicas whose votes it is sure to need.
    voters: Collection[str]
    # The highest id that it writes under each counter of automatic ids.
    ids: Collection[tuple[int, int]] = ()
    # When it first asked for a lock, if it has any.
    locked_at: float | None = None


_NO_LOCKS = HeldLocks()
# So many new rows take the place of one other in a slice. Replicas check and store them together.
NEW_ROWS_FOR_ONE = 5


def build_proposal(
    placement: Placement,
    txn: TxnId,
    reads: Sequence[Seen],
    writes: list[Write],
    locks: HeldLocks | None = None,
    tables: Mapping[int, Table] | None = None,
    earlier: int = 0,
) -> Proposal:
    """Sort reads, writes and locked ranges into vote units, by the replicas that vote on them.

    Without `locks` the transaction is optimistic, and prepare takes its locks. `tables` defines
    the SQL tables that it writes.
    """
    if locks is None and len(writes) == 1 and not (reads or tables):
        # A bare put has nothing to sort, and is frequent enough for the loop's cost to show.
        item, values = writes[0].item, writes[0].values
        only = (placement.group_of[item.shard], VoteUnit(txn, [], writes, None, True))
        return Proposal(txn, [[only]], 1, len(item.key) + size_of(values), (item,), earlier, ())
    optimistic, locks = locks is None, locks or _NO_LOCKS
    slices: list[list[AddressedVoteUnit]] = []
    # Keys that are held at different majorities are voted on apart. A waiter may have taken
    # each one's other replica, and then no majority would accept them together.
    units: dict[tuple[Group, frozenset[str] | None], VoteUnit] = {}
    unlocked: set[Item] = set()
    weight = size = 0
    most_weight, sizes = NEW_ROWS_FOR_ONE * limits.SLICE_ROWS, _sizes_of(writes)
    entries: list[LockedSpan | Seen | Write] = [*locks.spans, *reads, *writes]
    for entry in entries:
        if not slices or weight >= most_weight or size >= limits.SLICE_BYTES:
            slices.append([])
            units, weight, size = {}, 0, 0
        weight += 1 if type(entry) is Write and entry.is_new else NEW_ROWS_FOR_ONE
        if isinstance(entry, tuple):
            held, groups = entry
            size += len(held.span.low) + len(held.span.high or b"")
            slices[-1] += [(group, VoteUnit(txn, [], [], held)) for group in groups]
            continue
        item = entry.item
        group = placement.group_of[item.shard]
        voters = (group, locks.held_at.get(item))
        if (unit := units.get(voters)) is None:
            unit = units[voters] = VoteUnit(txn, [], [], None, optimistic)
            slices[-1].append((group, unit))
        if optimistic:
            unlocked.add(item)
        size += len(item.key)
        if isinstance(entry, Write):
            size += next(sizes)
            unit.writes.append(entry)
        else:
            unit.reads.append(entry)
    if tables:
        slices = [[(group, _finished(unit, tables)) for group, unit in s] for s in slices]
    rows = len(unlocked) or -(-weight // NEW_ROWS_FOR_ONE)
    return Proposal(txn, slices, rows, size, unlocked, earlier, locks.voters, (), locks.since)


def _sizes_of(writes: list[Write]) -> Iterator[int]:
    """Give the size of each write's values. Many small ones are given their mean."""
    rows = [write.values for write in writes]
    if len(rows) > limits.SLICE_ROWS and (total := total_size_of(rows)) < limits.SLICE_BYTES // 2:
        return repeat(total // len(rows))
    return map(size_of, rows)


def _finished(unit: VoteUnit, tables: Mapping[int, Table]) -> VoteUnit:
    """Pack a vote unit's new rows, and add the definitions of the tables that it writes."""
    writes, blocks = pack(unit.writes)
    written = dict.fromkeys([*(b.table for b in blocks), *(write.item.table for write in writes)])
    defined = tuple(tables[table] for table in written if table in tables)
    return replace(unit, writes=writes, tables=defined, blocks=blocks)
