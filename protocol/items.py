"""Defines items, their rows and ranges of them, as stored and as sent between nodes."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

from msgspec import Struct

from quorlite.protocol.intervals import END

# One SQLite value a column. None in place of the whole tuple is a tombstone, or no row at all.
Values = tuple[Any, ...]

_FIXED_SIZE = {int, float, type(None)}
_ROWS_FOR_COLUMNS = 32


class Record(Struct, array_like=True, frozen=True, gc=False):
    """Holds plain data. Fields are encoded by position, so new ones go last and have defaults."""


class Item(Record, frozen=True, order=True):
    """Names a row. Keys compare as bytes, in the order of the table's primary key."""

    table: int
    key: bytes
    shard: int


class Row(Record, frozen=True):
    """Holds one version of an item. Its values are None if the item is deleted or absent."""

    version: int
    values: Values | None


ABSENT = Row(0, None)


class Write(Record, frozen=True):
    """Holds a write that has not committed, and so has no version yet."""

    item: Item
    values: Values | None
    # How far its version is below its commit's, in a convoy.
    earlier: int = 0
    # The indexed values of the row that it replaces, if they are known. See `Arrival`.
    before: Values | None = None
    # The item was read as never written, which prepare checks as it does any other read.
    is_new: bool = False


class Change(Record, frozen=True):
    """Holds a committed write."""

    item: Item
    row: Row


class Computation(Record, frozen=True):
    """Says how SQLite computes a value from some slots of a row."""

    slots: tuple[int, ...]
    # This SQL creates `table`, whose stored columns are those slots.
    table: str
    definition: str
    expression: str


class Term(Record, frozen=True):
    """Describes one term of an index. With no `slot`, its value is computed."""

    slot: int | None
    # A rowid has no collation.
    collation: str = ""
    descending: bool = False
    computation: Computation | None = None


class Ordering(Record, frozen=True):
    """Describes an index. Its last terms are the row's identity, so no two entries are equal."""

    terms: tuple[Term, ...]
    # A partial index has only the rows for which this gives 1.
    condition: Computation | None = None

    @property
    def computations(self) -> list[Computation]:
        return list(filter(None, (self.condition, *(term.computation for term in self.terms))))


class Arrival(Record, frozen=True):
    """Names a row that a write may bring into a range of an index, by its indexed values.

    It enters a range that holds `after` and does not hold `before`.
    """

    table: int
    before: Values | None
    after: Values


class Span(Record, frozen=True):
    """Names a table's keys from `low` up to but not including `high`. No `high` means no end.

    With an `ordering` it names entries of that index instead.
    """

    table: int
    low: bytes = b""
    high: bytes | None = None
    ordering: Ordering | None = None

    @property
    def end(self) -> bytes:
        return END if self.high is None else self.high

    @property
    def is_whole_table(self) -> bool:
        return not self.low and self.high is None and self.ordering is None

    @property
    def empty(self) -> bool:
        return self.high is not None and self.high <= self.low

    def contains(self, key: bytes) -> bool:
        return self.low <= key and (self.high is None or key < self.high)

    def covers(self, item: Item) -> bool:
        return item.table == self.table and self.ordering is None and self.contains(item.key)

    def meets(self, keys: "Span") -> bool:
        """Say whether it covers some item in a range of keys."""
        return keys.table == self.table and self.ordering is None and self.overlaps(keys)

    def within(self, low: bytes, high: bytes | None) -> "Span":
        ends = [end for end in (self.high, high) if end is not None]
        return Span(self.table, max(self.low, low), min(ends, default=None), self.ordering)

    def overlaps(self, other: "Span") -> bool:
        return not self.within(other.low, other.high).empty

    def past(self, key: bytes, reverse: bool) -> "Span":
        """Return what a scan has left once it has covered `key`."""
        return self.within(b"", key) if reverse else self.within(key + b"\0", None)


def keys_of(items: Iterable[Item]) -> Iterator[bytes]:
    return map(attrgetter("key"), items)


def by_table(items: Iterable[Item]) -> dict[int, list[Item]]:
    tables: dict[int, list[Item]] = {}
    for table, run in groupby(items, attrgetter("table")):
        tables.setdefault(table, []).extend(run)
    return tables


def size_of(values: Sequence[Any] | None) -> int:
    """Estimate the bytes that a row takes. Text beyond ASCII is counted as it is encoded."""
    size = 0
    for value in values or ():
        if isinstance(value, str):
            size += len(value) if value.isascii() else len(value.encode())
        else:
            size += len(value) if isinstance(value, bytes) else 8
    return size


def total_size_of(rows: Iterable[Values | None]) -> int:
    """Add up `size_of` for some rows. Many are taken a column at a time, which is far quicker."""
    size = 0
    for _, alike in groupby(filter(None, rows), len):
        run = list(alike)
        if len(run) < _ROWS_FOR_COLUMNS:
            size += sum(map(size_of, run))
        else:
            size += sum(map(_size_of_column, zip(*run, strict=True)))
    return size


def _size_of_column(column: Values) -> int:
    types = set(map(type, column))
    if types <= _FIXED_SIZE:
        return 8 * len(column)
    if types != {str}:
        return size_of(column)
    return sum(map(len, column if all(map(str.isascii, column)) else map(str.encode, column)))
