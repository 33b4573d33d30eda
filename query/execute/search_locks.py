"""Locks the rows and ranges of one table that a run of a statement has used.

The run read them without locks, so that it locks nothing that it turns out not to need. Each lock
brings the latest rows, and the run counts only if they are the ones that it used.
"""

from collections import defaultdict

from quorlite.protocol.errors import LockNotAvailable
from quorlite.protocol.intervals import Intervals
from quorlite.protocol.items import Item, Ordering, Span
from quorlite.protocol.messages import Claim
from quorlite.query.execute.session import StatementSession
from quorlite.query.search.known_rows import KnownRows, NeedsBulk, RangeUse, TableUse

MOST_RANGES = 2000


def merged_spans(table: int, uses: list[RangeUse]) -> dict[tuple[int, ...], list[Span]]:
    """Return the fewest spans that cover these ranges, in order, by the shards that they lie in."""
    merged: dict[tuple[Ordering | None, tuple[int, ...]], Intervals] = defaultdict(Intervals)
    for use in uses:
        merged[use.ordering, use.shards].add(use.low, use.high)
    spans: dict[tuple[int, ...], list[Span]] = defaultdict(list)
    for (ordering, shards), intervals in merged.items():
        ranges = (RangeUse(ordering, low, high, shards) for low, high in intervals.ranges())
        spans[shards] += [each.span_in(table) for each in ranges]
    return spans


class SearchLocks:
    """Takes one statement's locks on one table."""

    def __init__(
        self, session: StatementSession, known: KnownRows, exclusive: bool, wait: bool
    ) -> None:
        # These rows have been read under their locks, so no other reading may replace them.
        self.items: set[Item] = set()
        self._session = session
        self._known = known
        self._exclusive = exclusive
        self._wait = wait
        self._ranges: dict[Ordering | None, Intervals] = defaultdict(Intervals)

    async def take_or_skip(self, use: TableUse) -> bool:
        """Lock the rows that SKIP LOCKED has met, and say whether all were free and unchanged."""
        wanted = sorted(
            item for item, skips in use.items.items() if skips and item not in self.items
        )
        txn, all_free = self._session.transaction, True
        while wanted:
            try:
                return await self._read(wanted, exclusive=True, wait=False) and all_free
            except LockNotAvailable:
                unlocked = (item for item in wanted if not txn.wrote(item))
                taken = next(item for item in unlocked if not txn.has(Claim(item, True, True)))
                self._known.skipped.add(taken)
                wanted.remove(taken)
                all_free = False
        return all_free

    async def take(self, use: TableUse) -> bool:
        """Lock what a run has used, and say whether it was up to date."""
        session, table = self._session, self._known.relation.table.id
        items = dict.fromkeys(use.items)
        new = [
            each
            for each in use.ranges
            if not (each.skipping or self._ranges[each.ordering].covers(each.low, each.high))
        ]
        by_shards = merged_spans(table, new)
        if sum(map(len, by_shards.values())) > MOST_RANGES:
            raise NeedsBulk("it reads too many ranges to lock each")
        for shards, spans in by_shards.items():
            groups = session.cluster.placement.groups_of(shards)
            listed = await session.transaction.lock_ranges(
                spans, self._exclusive, groups, self._wait
            )
            items.update(dict.fromkeys(listed))
            for span in spans:
                self._ranges[span.ordering].add(span.low, span.end)
        wanted = [item for item in items if item not in self.items]
        if await self._read(wanted, self._exclusive, self._wait):
            return True
        # The rest was read as long ago, and following it would lock rows that have gone.
        self._known.keep_only(self.items, self._ranges)
        return False

    async def _read(self, items: list[Item], exclusive: bool, wait: bool) -> bool:
        """Lock and read rows, and say whether each is as it was known."""
        known, txn, unchanged = self._known, self._session.transaction, True
        if items:
            await self._session.lock_rows(known.relation, items, exclusive, wait)
        self.items.update(items)
        for item in items:
            if not txn.wrote(item):
                row, before = txn.seen(item), known.rows.get(item)
                if before is None or before.version != row.version:
                    unchanged &= row.values is None and not (before and before.values)
                # A page has only the columns that the statement reads.
                known.put(item, row)
        return unchanged
