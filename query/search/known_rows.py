"""Holds the rows that a statement has fetched, and what one run of it used and missed."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from quorlite.coordinator.sorted_rows import Pad, SortedRows
from quorlite.coordinator.write_set import PENDING
from quorlite.protocol.intervals import END, Intervals
from quorlite.protocol.items import ABSENT, Item, Ordering, Row, Span, Values
from quorlite.query.schema.model import Relation

# A range is read either with or without the rows that other transactions have locked.
Reading = tuple[Ordering | None, bool]
# A run may go through its rows this often, as in a nested loop.
FREE_STEPS, STEPS_PER_ROW = 20_000, 10


class NeedsBulk(Exception):
    """Means that a statement cannot be answered by searching indexes, or only too slowly."""

    def __init__(self, reason: str, passing: bool = False) -> None:
        """A `passing` reason will go away by itself."""
        super().__init__(reason)
        self.passing = passing


class RowChange(NamedTuple):
    """Holds a row before and after one change. Its depth is that of the trigger which made it."""

    old: Values | None
    new: Values | None
    depth: int


class Changes(Protocol):
    """Lists the changes that a write has made so far in the run that is under way."""

    count: int

    def changes_to(self, table: int) -> Sequence[RowChange]: ...


class ChangedRows:
    """Holds one table's rows as the run under way has changed them. None is a deleted row."""

    def __init__(self, relation: Relation) -> None:
        self.rows: dict[Item, Values | None] = {}
        self._relation = relation
        self._followed = 0
        self._sorted: dict[Ordering | None, SortedRows] = {}

    def follow(self, changes: Sequence[RowChange]) -> None:
        for old, new, _ in changes[self._followed :]:
            for named, row in ((old, None), (new, new)):
                if named is not None:
                    self.rows[item := self._relation.item(named)] = row
                    for index in self._sorted.values():
                        index.put(item, row)
        self._followed = len(changes)

    def laid_over(
        self, known: "KnownRows", ordering: Ordering | None, low: bytes, high: bytes, reverse: bool
    ) -> Iterator[tuple[bytes, Item]]:
        """Yield the entries of a range as they now are, with their items."""
        entries = known.between(ordering, low, high, reverse)
        if not self.rows:
            return entries
        if ordering not in self._sorted:
            self._sorted[ordering] = SortedRows(ordering, self.rows.items())
        unchanged = (entry for entry in entries if entry[1] not in self.rows)
        own = self._sorted[ordering].between(low, high, reverse)
        return heapq.merge(unchanged, own, reverse=reverse)


class KnownRows:
    """Holds a table's fetched rows and ranges, with the transaction's writes laid over them."""

    def __init__(
        self,
        relation: Relation,
        written: Mapping[Item, Values | None],
        written_in_order: Callable[[Ordering | None, Pad], SortedRows] | None,
        is_new: bool,
    ) -> None:
        """A table that `is_new` was created by the transaction, and has no other rows."""
        self.relation = relation
        self.rows: dict[Item, Row] = {}
        self.covered: defaultdict[Reading, Intervals] = defaultdict(Intervals)
        # A cursor for SKIP LOCKED passes these by.
        self.skipped: set[Item] = set()
        self.is_new = is_new
        self._written = written
        self._written_in_order = written_in_order
        self._sorted: dict[Ordering | None, SortedRows] = {}

    def put(self, item: Item, row: Row) -> None:
        if row.values is not None:
            row = Row(row.version, self.relation.padded(row.values))
        self.rows[item] = row
        for index in self._sorted.values():
            index.put(item, row.values)

    def keep_only(self, items: set[Item], covered: Mapping[Ordering | None, Intervals]) -> None:
        """Forget every row and range but these."""
        self.rows = {item: row for item, row in self.rows.items() if item in items}
        self._sorted.clear()
        self.covered.clear()
        for ordering, intervals in covered.items():
            for low, high in intervals.ranges():
                self.covered[ordering, False].add(low, high)

    def knows(self, item: Item) -> bool:
        return item in self.rows or item in self._written or self.is_new

    def row_of(self, item: Item) -> Row:
        if item in self._written:
            return Row(PENDING, self.values_of(item))
        return self.rows.get(item, ABSENT)

    def values_of(self, item: Item) -> Values | None:
        if item in self._written:
            written = self._written[item]
            return written and self.relation.padded(written)
        return self.rows[item].values if item in self.rows else None

    def reach(
        self, reading: Reading, low: bytes, high: bytes, reverse: bool
    ) -> tuple[bytes, bytes]:
        """Return the fetched part of a range, from the end at which it is entered."""
        if self.is_new:
            return low, high
        covered = self.covered[reading]
        if reverse:
            return max(low, covered.reach_down(high)), high
        return low, min(high, covered.reach_up(low))

    def between(
        self, ordering: Ordering | None, low: bytes, high: bytes, reverse: bool
    ) -> Iterator[tuple[bytes, Item]]:
        """Yield the entries of a range in order, with their items."""
        if ordering not in self._sorted:
            fetched = ((item, row.values) for item, row in self.rows.items())
            self._sorted[ordering] = SortedRows(ordering, fetched)
        entries = self._sorted[ordering].between(low, high, reverse)
        if self._written_in_order is None:
            return entries
        unwritten = (entry for entry in entries if entry[1] not in self._written)
        own = self._written_in_order(ordering, self.relation.padded).between(low, high, reverse)
        return heapq.merge(unwritten, own, reverse=reverse)


@dataclass(slots=True)
class RangeUse:
    """Names a range that a cursor has gone through, or would have gone on into."""

    ordering: Ordering | None
    low: bytes
    high: bytes
    shards: tuple[int, ...]
    skipping: bool = False
    reverse: bool = False
    # The cursor had read this many rows when it came to the range. None means that it wants all.
    rows_before: int | None = None

    def span_in(self, table: int) -> Span:
        high = None if self.high >= END and self.ordering else self.high
        return Span(table, self.low, high, self.ordering)


@dataclass(slots=True)
class TableUse:
    """Lists what one run has used of a table, and what it has missed."""

    # This says of each row or absent key whether it was met only by cursors that skip locks.
    items: dict[Item, bool] = field(default_factory=dict)
    ranges: list[RangeUse] = field(default_factory=list)
    missing_items: dict[Item, None] = field(default_factory=dict)
    missing_ranges: list[RangeUse] = field(default_factory=list)


class Run:
    """Records one run of a statement. Only one with no `misses` has the statement's true result."""

    def __init__(self, tables: Mapping[int, KnownRows], most_steps: int) -> None:
        self.tables = tables
        self.uses: defaultdict[int, TableUse] = defaultdict(TableUse)
        self.misses = 0
        # A row's handle is its place here.
        self.handles: dict[Item, int] = {}
        # Once it is known which rows a SKIP LOCKED query returns, it is shown no others.
        self.claimed: set[Item] | None = None
        # Triggers are about to change the rows that have these handles.
        self.wanted: set[object] = set()
        self._steps_left = most_steps
        self._changed: dict[int, ChangedRows] = {}
        self._changes_counted = 0

    def changed_in(self, table: int, changes: Changes | None) -> ChangedRows:
        """Return what the run has changed in a table so far. Each change earns it more steps."""
        if table not in self._changed:
            self._changed[table] = ChangedRows(self.tables[table].relation)
        if changes and (made := changes.changes_to(table)):
            self._changed[table].follow(made)
        if changes and changes.count > self._changes_counted:
            self._steps_left += STEPS_PER_ROW * (changes.count - self._changes_counted)
            self._changes_counted = changes.count
        return self._changed[table]

    def items_of(self, handles: Container[object]) -> list[Item]:
        return [item for item, handle in self.handles.items() if handle in handles]

    def claim(self, handles: Container[object]) -> None:
        """Keep only these rows for SKIP LOCKED, and lock nothing that was used to choose them."""
        self.claimed = set(self.items_of(handles))
        for use in self.uses.values():
            use.items, use.ranges = {}, []

    def skips(self, known: KnownRows, item: Item) -> bool:
        return item in known.skipped or (self.claimed is not None and item not in self.claimed)

    def step(self) -> None:
        self._steps_left -= 1
        if self._steps_left < 0:
            raise NeedsBulk("it goes through its rows too many times")
