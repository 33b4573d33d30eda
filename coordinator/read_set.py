"""Records what a deferred transaction has read from its snapshot, so that it can be locked later.

The record is bounded. Past its budget, the table that takes most of it counts as read whole. That
can cause a needless conflict, and can never hide a true one.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from quorlite.protocol.catalog import MARKERS, SCHEMA
from quorlite.protocol.items import Item, Row, Span, size_of
from quorlite.protocol.limits import Limits

# These keep the first write's wait for its locks to a fraction of a second.
MOST_ROWS = 10_000
MOST_SPANS = 500
MOST_BYTES = 8 * 1024 * 1024


@dataclass(slots=True)
class TableReads:
    """Holds what has been read of one table."""

    # The table lies in these shards.
    shards: Sequence[int]
    # This says of each item whether it had a row.
    rows: dict[Item, bool] = field(default_factory=dict)
    # Each span comes with the shards in which it was read.
    spans: dict[Span, set[int]] = field(default_factory=dict)
    size: int = 0
    whole: bool = False


class ReadSet:
    """Lists the rows, absent keys, ranges and schema markers that a snapshot has read."""

    def __init__(self, allowed: Limits) -> None:
        self.tables: dict[int, TableReads] = {}
        # This holds the schema's row, and one marker of each table or view. They are never widened.
        self.definitions: dict[Item, bool] = {}
        self._marked: set[bytes] = set()
        # Locks on reads count against the transaction's limits, and must leave room for writes.
        self._most_rows = min(MOST_ROWS, allowed.transaction_rows // 2)
        self._most_spans = min(MOST_SPANS, allowed.transaction_scans // 2)
        self._most_bytes = min(MOST_BYTES, allowed.transaction_bytes // 4)
        self._rows = self._spans = self._bytes = 0

    @property
    def has_schema(self) -> bool:
        """Say whether the schema itself was read, and not just some tables' markers."""
        return any(item.table == SCHEMA.id and not item.key for item in self.definitions)

    def add_row(self, item: Item, row: Row, table_shards: Sequence[int]) -> None:
        live = row.values is not None
        if item.table in (SCHEMA.id, MARKERS.id):
            # A change of schema writes all of a table's markers, so one stands for them all.
            if item.table == SCHEMA.id or item.key not in self._marked:
                self.definitions[item] = live
                self._marked.add(item.key)
            return
        table = self._table(item.table, table_shards)
        if not table.whole and item not in table.rows:
            table.rows[item] = live
            self._rows += 1
            self._count(table, len(item.key) + size_of(row.values))

    def add_span(self, span: Span, shards: Iterable[int], table_shards: Sequence[int]) -> None:
        table = self._table(span.table, table_shards)
        if span.is_whole_table:
            self.widen(span.table)
        elif span in table.spans:
            table.spans[span].update(shards)
        elif not (table.whole or span.empty):
            table.spans[span] = set(shards)
            self._spans += 1
            self._count(table, len(span.low) + len(span.high or b""))

    def _table(self, table: int, shards: Sequence[int]) -> TableReads:
        if table not in self.tables:
            self.tables[table] = TableReads(shards)
        return self.tables[table]

    def _count(self, table: TableReads, size: int) -> None:
        """Count a new entry's bytes, and widen tables until the record is within its budget."""
        table.size += size
        self._bytes += size
        tables = self.tables
        while self._rows > self._most_rows:
            self.widen(max(tables, key=lambda each: len(tables[each].rows)))
        while self._spans > self._most_spans:
            partial = (table for table, reads in tables.items() if not reads.whole)
            self.widen(max(partial, key=lambda each: len(tables[each].spans)))
        while self._bytes > self._most_bytes:
            self.widen(max(tables, key=lambda each: tables[each].size))

    def widen(self, table: int) -> None:
        """Replace all that was read of a table by one span that covers it."""
        reads = self.tables[table]
        if not reads.whole:
            self._rows -= len(reads.rows)
            self._spans -= len(reads.spans)
            self._bytes -= reads.size
            everything = {Span(table): set(reads.shards)}
            self.tables[table] = TableReads(reads.shards, spans=everything, whole=True)
