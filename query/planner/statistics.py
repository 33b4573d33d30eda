"""Measures tables when a plan first needs them, and keeps the statistics until they are stale.

It keeps a table's number of rows and each column's width, a sketch of each column that is joined or
grouped, and the rows that pass each set of filters. ANALYZE gives a table a new revision, which has
no statistics.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from quorlite.protocol.fragments import Form
from quorlite.query.analysis.expressions import ColumnRef
from quorlite.query.analysis.scope import TableReference
from quorlite.query.planner.chunks import SKETCH_HASH_BITS, SKETCH_HASHES, Sketch, unpack
from quorlite.query.planner.plan import Step, where
from quorlite.query.planner.replica_choice import ReplicaChoice
from quorlite.query.schema.model import Relation

WIDTH_SAMPLE_ROWS = 500
# Statistics are dropped once this share of a table has been written.
STALE_SHARE = 0.2
# A small table is quickly measured, and can be outgrown through another node unnoticed.
SMALL_TABLE_ROWS = 10_000
SMALL_TABLE_SECONDS = 10
# A value is common if it has this many times the average number of rows.
COMMON = 2
MOST_TABLES = 1000
MOST_FILTERS = 200


@dataclass(frozen=True)
class ColumnStatistics:
    """Summarises a column's values over all nodes, to estimate how it matches another column."""

    distinct: float
    # This is how many nodes hold a value, on average. Each of them would send it.
    copies: float
    packed_bytes_per_key: float
    hashes: frozenset[int]
    # Every value that hashes to this or less is among `hashes`.
    ceiling: int
    # This has the share of the rows that each of the most common values has, by its hash.
    common: dict[int, float]

    def share_found_in(self, other: "ColumnStatistics") -> float:
        """Estimate the share of this column's distinct values that the other has too."""
        if not self.distinct:
            return 0
        most = min(1, other.distinct / self.distinct)
        comparable = [hashed for hashed in self.hashes if hashed <= other.ceiling]
        found = len(other.hashes.intersection(comparable))
        if len(comparable) >= self.distinct:
            return found / len(comparable)
        # With little to compare, suppose that the smaller set lies inside the larger.
        return min(most, (found + most) / (len(comparable) + 1))

    def rows_found_in(self, other: "ColumnStatistics") -> float:
        """Estimate the share of this column's rows whose value the other has too."""
        usual = self.share_found_in(other)
        comparable = {h: share for h, share in self.common.items() if h <= other.ceiling}
        if not comparable:
            return usual
        found = sum(share for hashed, share in comparable.items() if hashed in other.hashes)
        common = sum(self.common.values())
        return common * found / sum(comparable.values()) + (1 - common) * usual

    def pairs_matching(self, other: "ColumnStatistics") -> float:
        """Estimate the share of all pairs of a row from each column whose values are equal."""
        share = self.rows_found_in(other) / max(other.distinct, 1)
        if other.common:
            share = max(share, other.rows_found_in(self) / max(self.distinct, 1))
        return share


@dataclass
class TableStatistics:
    """Holds what has been measured of one revision of a table."""

    revision: int
    measured_at: float
    rows: int
    widths: dict[int, float]
    columns: dict[tuple[int, str], ColumnStatistics] = field(default_factory=dict)
    # This counts the rows that pass each set of filters, by `filters_key`.
    matching: dict[str, int] = field(default_factory=dict)
    # These are each node's first reported count of writes, and the writes made through this node.
    baselines: dict[str, int] = field(default_factory=dict)
    written_here: int = 0


@dataclass(frozen=True)
class Probe:
    """Pairs a step that measures something with the function that records its output's chunks."""

    step: Step
    record: Callable[[list[bytes]], None]


def filters_key(reference: TableReference) -> str:
    """Return a reference's filters as text that is the same in any statement."""
    return where([rewritten.sql for rewritten, _ in reference.filters]).replace(
        f"c{reference.number}_", "c"
    )


def _merged(sketches: list[Sketch]) -> ColumnStatistics:
    """Combine the nodes' sketches of one column."""
    hashes = sorted({hashed for sketch in sketches for hashed in sketch.hashes})[:SKETCH_HASHES]
    sent = sum(sketch.distinct for sketch in sketches)
    distinct: float = len(hashes)
    ceiling = 2**SKETCH_HASH_BITS
    if len(hashes) == SKETCH_HASHES:
        estimate = (SKETCH_HASHES - 1) * ceiling / max(hashes[-1], 1)
        distinct = min(sent, max(estimate, *(sketch.distinct for sketch in sketches)))
        ceiling = hashes[-1]
    packed = sum(sketch.packed_bytes_per_key * sketch.distinct for sketch in sketches)
    rows = sum(sketch.rows for sketch in sketches)
    counts = sum((Counter(sketch.common) for sketch in sketches), Counter[int]())
    common = {hashed: n / rows for hashed, n in counts.items() if n > COMMON * rows / distinct}
    return ColumnStatistics(
        distinct=distinct,
        copies=sent / max(distinct, 1),
        packed_bytes_per_key=packed / max(sent, 1),
        hashes=frozenset(hashes),
        ceiling=ceiling,
        common=common,
    )


class Statistics:
    """Caches this node's statistics of each table."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._tables: dict[int, TableStatistics] = {}

    def of(self, relation: Relation) -> TableStatistics | None:
        """Return a table's statistics, or None if it must be measured again."""
        known = self._tables.get(relation.table.id)
        if known is None or known.revision != relation.table.revision:
            return None
        expired = self._now() - known.measured_at > SMALL_TABLE_SECONDS
        return None if expired and known.rows < SMALL_TABLE_ROWS else known

    def forget(self) -> None:
        self._tables.clear()

    def note_writes(self, node: str, table: int, writes: int) -> None:
        """Take a replica's count of a table's writes, and drop statistics that are now stale."""
        if known := self._tables.get(table):
            self._age(table, abs(writes - known.baselines.setdefault(node, writes)))

    def note_own_writes(self, table: int, writes: int) -> None:
        """Count writes made through this node, and drop statistics that are now stale."""
        if known := self._tables.get(table):
            known.written_here += writes
            self._age(table, known.written_here)

    def _age(self, table: int, writes: int) -> None:
        if writes > STALE_SHARE * self._tables[table].rows:
            del self._tables[table]

    def table_probe(
        self, reference: TableReference, sites: ReplicaChoice, into: dict[int, TableStatistics]
    ) -> Probe:
        """Return a probe of a table's rows and widths, which records them here and in `into`."""
        table, slots = reference.relation.table, reference.relation.slots
        widths = ", ".join(f"total(width({ColumnRef(reference.number, slot)}))" for slot in slots)
        sql = (
            f"SELECT (SELECT count(*) FROM u{reference.number}), count(*), {widths} "
            f"FROM (SELECT * FROM u{reference.number} LIMIT {WIDTH_SAMPLE_ROWS})"
        )

        def record(chunks: list[bytes]) -> None:
            rows, sampled, *sizes = _totals(chunks)
            means = {slot: size / max(sampled, 1) for slot, size in zip(slots, sizes, strict=True)}
            if len(self._tables) >= MOST_TABLES:
                del self._tables[next(iter(self._tables))]
            known = TableStatistics(table.revision, self._now(), rows, means)
            into[table.id] = self._tables[table.id] = known

        return Probe(Step("", sql, sites.reads(reference, slots)), record)


def column_probe(
    reference: TableReference,
    slot: int,
    collation: str,
    sites: ReplicaChoice,
    known: TableStatistics,
) -> Probe:
    """Return a probe that sketches a column, and records that in `known`."""
    column = ColumnRef(reference.number, slot)
    sql = f"SELECT {column}, count(*) FROM u{reference.number} WHERE {column} NOTNULL"
    sql += f" GROUP BY {column} COLLATE {collation}"

    def record(chunks: list[bytes]) -> None:
        sketches = [msgspec.msgpack.decode(chunk, type=Sketch) for chunk in chunks]
        known.columns[slot, collation] = _merged(sketches)

    return Probe(
        Step("", sql, sites.reads(reference, [slot]), form=Form.SKETCH, collation=collation), record
    )


def filter_probe(reference: TableReference, sites: ReplicaChoice, known: TableStatistics) -> Probe:
    """Return a probe that counts the rows that pass a reference's filters, into `known`."""
    filters = [rewritten for rewritten, _ in reference.filters]
    slots = {column.slot for rewritten in filters for column in rewritten.columns}
    sql = (
        f"SELECT count(*) FROM u{reference.number}{where([rewritten.sql for rewritten in filters])}"
    )

    def record(chunks: list[bytes]) -> None:
        if len(known.matching) >= MOST_FILTERS:
            del known.matching[next(iter(known.matching))]
        known.matching[filters_key(reference)] = _totals(chunks)[0]

    return Probe(Step("", sql, sites.reads(reference, slots)), record)


def size_probe(
    reference: TableReference,
    slots: Sequence[int],
    sites: ReplicaChoice,
    most_rows: int,
    record: Callable[[int, int], None],
) -> Probe:
    """Return a probe of the rows that pass a reference's filters, and of their bytes in some slots.

    Each node stops after `most_rows`.
    """
    filters = [rewritten for rewritten, _ in reference.filters]
    read = {column.slot for rewritten in filters for column in rewritten.columns}.union(slots)
    columns = [ColumnRef(reference.number, slot) for slot in slots]
    lengths = [f"octet_length({column}) AS l{column.slot}" for column in columns]
    totals = ["count(*)", *(f"total(l{slot})" for slot in slots)]
    sql = (
        f"SELECT {', '.join(totals)} FROM (SELECT {', '.join(lengths) or 1} "
        f"FROM u{reference.number}{where([each.sql for each in filters])} LIMIT {most_rows})"
    )

    def add_up(chunks: list[bytes]) -> None:
        rows, *sizes = _totals(chunks)
        record(rows, int(sum(sizes)))

    return Probe(Step("", sql, sites.reads(reference, read)), add_up)


def _totals(chunks: Iterable[bytes]) -> list[Any]:
    rows = [row for chunk in chunks for row in unpack(Form.ROWS, chunk)]
    return [sum(column) for column in zip(*rows, strict=True)]
