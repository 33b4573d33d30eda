"""Names the rows that a query shows, and those that a write overwrites.

A client that reads outside a transaction can then tell when it is about to lose another's update.
The node keeps nothing between statements.
"""

import asyncio
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from xxhash import xxh3_64_digest

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.transaction import Transaction
from quorlite.coordinator.write_set import PENDING
from quorlite.protocol import limits
from quorlite.protocol.answers.data import OverwrittenRows
from quorlite.protocol.items import Item, Row, Values
from quorlite.protocol.key_encoding import encode
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.analysis.key_columns import naming_parts
from quorlite.query.analysis.provenance import Provenance, Slots
from quorlite.query.execute.table_pages import table_page
from quorlite.query.schema.model import Relation, Schema, rewriting_item

# This bounds the work for one answer, and its size at under 3 MB.
MOST_NAMED_ROWS = 250_000


class _Namer:
    """Gives a table's rows their names, which are 8-byte hashes of their keys."""

    def __init__(self, relation: Relation) -> None:
        parts = naming_parts(relation)
        self.slots = tuple(part.slot for part in parts)
        self._collations = [part.collation for part in parts]
        self._table = relation.first_id or relation.table.id

    def name(self, key: Iterable[SqlValue]) -> bytes:
        return xxh3_64_digest(b"".join(map(encode, key, self._collations)), self._table)


def _digest(row: Values, places: Iterable[int]) -> bytes:
    return xxh3_64_digest(b"".join(encode(row[place]) for place in places))


class RowTracker:
    """Watches what one attempt at a statement fetches and writes."""

    def __init__(self, overwrites_after: int | None) -> None:
        # This is set once a query is compiled.
        self.provenance: Provenance | None = None
        # This is the newest version of the rows read by key. A scan tells no versions, and nor
        # does a row that the transaction has written, or one that may have been staged.
        self.newest = 0
        self.knows_versions = True
        self._overwrites_after = overwrites_after
        self._overwritten: dict[bytes, int] = {}
        self._newest_unnamed = 0
        # For each table and set of shown slots, this maps fetched rows to a hash of those slots.
        self._fetched: dict[tuple[int, Slots], dict[bytes, bytes]] = {}

    def note_rows(self, schema: Schema, rows: Mapping[Item, Row]) -> None:
        """Record whole stored rows that the statement has fetched."""
        matches = self.provenance.matches if self.provenance else {}
        by_table: dict[int, list[Values]] = {}
        for item, row in rows.items():
            self.newest = max(self.newest, row.version)
            relation = schema.by_id.get(item.table)
            self.knows_versions &= row.version != PENDING and not (relation and relation.first_id)
            if row.values and item.table in matches:
                by_table.setdefault(item.table, []).append(row.values)
        for table, stored in by_table.items():
            relation = schema.by_id[table]
            slots = range(len(relation.table.columns))
            self.note_columns(relation, slots, [relation.padded(row) for row in stored])

    def note_columns(
        self, relation: Relation, slots: Sequence[int], rows: Sequence[Values]
    ) -> None:
        """Record rows of which the statement has fetched these slots."""
        table, namer = relation.table.id, _Namer(relation)
        for shown in self.provenance.matches.get(table, ()) if self.provenance else ():
            fetched = self._fetched.setdefault((table, shown), {})
            # A column that the transaction has only just added is not in the rows.
            if len(fetched) > MOST_NAMED_ROWS or not {*namer.slots, *shown}.issubset(slots):
                continue
            key, places = ([slots.index(slot) for slot in some] for some in (namer.slots, shown))
            for row in rows:
                fetched[namer.name(row[place] for place in key)] = _digest(row, places)

    def shown_in(self, rows: Iterable[Values]) -> list[bytes]:
        """Name the stored rows that these result rows show, up to the limit."""
        assert self.provenance
        names: dict[bytes, None] = {}
        keys = [(_Namer(relation), places) for relation, places in self.provenance.keys]
        # Only the looks of fetched rows are counted, so that a large result takes no more memory.
        counts = {shown: dict.fromkeys(each.values(), 0) for shown, each in self._fetched.items()}
        layers = [
            (places, given)
            for (table, shown), given in counts.items()
            for places in self.provenance.matches[table][shown]
        ]
        for number, row in enumerate(rows if layers else islice(rows, MOST_NAMED_ROWS)):
            for namer, places in keys if number < MOST_NAMED_ROWS else ():
                key = [row[place] for place in places]
                # An outer join that found no row leaves NULLs.
                if key.count(None) < len(key):
                    names[namer.name(key)] = None
            for places, given in layers:
                if (look := _digest(row, places)) in given:
                    given[look] += 1
        for fetched, given in zip(self._fetched.values(), counts.values(), strict=True):
            alike = Counter(fetched.values())
            # Where more rows look alike than the result has, it summarizes them or shows only some.
            names.update(
                (name, None) for name, look in fetched.items() if alike[look] <= given[look]
            )
        return list(names)[:MOST_NAMED_ROWS]

    async def note_writes(
        self, cluster: Cluster, txn: Transaction, relation: Relation, items: Iterable[Item]
    ) -> None:
        """Record the committed rows that these locked items hold, before they are overwritten."""
        if self._overwrites_after is None:
            return
        table = relation.table.id
        first_writes = [item for item in items if item.table == table and not txn.wrote(item)]
        rewritten = await self._rewritten_at(cluster, txn, relation) if first_writes else 0
        for start in range(0, len(first_writes), limits.SLICE_ROWS):
            some = first_writes[start : start + limits.SLICE_ROWS]
            rows = [txn.seen(item) for item in some if txn.has_read(item)]
            # A scan fetches no versions. Its lock keeps these rows as they were.
            rows += await asyncio.gather(
                *(cluster.reads.item(i) for i in some if not txn.has_read(i))
            )
            self._note_overwritten(relation, rows, rewritten)

    async def note_rewriting(self, cluster: Cluster, txn: Transaction, relation: Relation) -> None:
        """Record every committed row of a locked table, since a write has too many to list."""
        if self._overwrites_after is None:
            return
        rewritten = await self._rewritten_at(cluster, txn, relation)
        start: bytes | None = b""
        with txn.progress.phase("reading") as phase:
            while start is not None:
                version = await cluster.council.snapshot()
                page, start = await table_page(cluster, relation, version, start)
                rows = (change.row for change in page if not txn.wrote(change.item))
                self._note_overwritten(relation, rows, rewritten)
                phase.advance(len(page))
                txn.progress.note_moved(limits.SLICE_BYTES)

    async def _rewritten_at(self, cluster: Cluster, txn: Transaction, relation: Relation) -> int:
        """Return the version at which a table was last written whole, if that may matter."""
        assert self._overwrites_after is not None
        if not relation.first_id:
            return 0
        # That commit wrote the markers too, so an old one saves a round.
        marker = txn.markers.get(relation.table.id.to_bytes(8))
        if marker and PENDING < txn.seen(marker).version <= self._overwrites_after:
            return 0
        return (await cluster.reads.item(rewriting_item(relation.table.id))).version

    def _note_overwritten(self, relation: Relation, rows: Iterable[Row], rewritten: int) -> None:
        """Record the rows that are new enough. Writing their table whole has changed them all."""
        assert self._overwrites_after is not None
        namer = _Namer(relation)
        for row in rows:
            if not row.values or (version := max(row.version, rewritten)) <= self._overwrites_after:
                continue
            if len(self._overwritten) < MOST_NAMED_ROWS:
                self._overwritten[namer.name(row.values[slot] for slot in namer.slots)] = version
            else:
                self._newest_unnamed = max(self._newest_unnamed, version)

    def overwritten(self) -> OverwrittenRows | None:
        if not self._overwritten:
            return None
        names, versions = b"".join(self._overwritten), list(self._overwritten.values())
        return OverwrittenRows(names, versions, self._newest_unnamed or None)
