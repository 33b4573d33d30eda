"""Estimates what a series of semijoins costs, and how many rows it leaves of each table."""

from collections import defaultdict
from dataclasses import dataclass
from math import log2, prod

from quorlite.query.analysis.scope import TableReference
from quorlite.query.analysis.shape import JoinEdge
from quorlite.query.planner.bloom import BLOOM_FALSE_POSITIVES
from quorlite.query.planner.costs import COPY_ROW, HASH_ROW, REREAD_ROW, SCAN_ROW, START_STEP
from quorlite.query.planner.inputs import PlannerInput
from quorlite.query.planner.join_order import FETCH, SEEK, leads_an_index


@dataclass(frozen=True)
class Reduction:
    """Describes one semijoin, in which an edge's source sends its keys to cut down the target."""

    edge: JoinEdge
    # This is the size of its Bloom filter. With 0, the keys themselves are sent.
    bits_per_key: int = 0


class ReductionEstimate:
    """Tracks the rows that are left, and the cost so far, as reductions are made in order."""

    def __init__(self, planner_input: PlannerInput, reductions: list[Reduction]) -> None:
        self._input = planner_input
        self._kept: defaultdict[int, dict[JoinEdge, float]] = defaultdict(dict)
        self.bytes = self.work = 0.0
        # This has the number of keys and of bytes that each reduction sends.
        self.sent: list[tuple[float, float]] = []
        for reduction in reductions:
            self.make(reduction)

    def rows(self, reference: TableReference) -> float:
        return self._input.rows(reference) * prod(self._kept[reference.number].values())

    def key_share(self, edge: JoinEdge, but_for: JoinEdge | None = None) -> float:
        """Estimate the share of the source column's distinct values that is still left."""
        planner_input, source = self._input, edge.source
        reference, known = (
            planner_input.reference_of(source),
            planner_input.column(source, edge.collation),
        )
        total = planner_input.table_rows(reference)
        if not (known and known.distinct and total):
            return 1
        by_value, by_row = 1.0, min(1, planner_input.rows(reference) / total)
        for earlier, kept in self._kept[reference.number].items():
            if earlier != but_for and earlier.target == source:
                by_value *= kept
            elif earlier != but_for:
                by_row *= kept
        return float(by_value * (1 - (1 - by_row) ** max(1, total / known.distinct)))

    def keys(self, edge: JoinEdge) -> float:
        """Estimate how many distinct keys an edge's source would send now."""
        known = self._input.column(edge.source, edge.collation)
        return known.distinct * self.key_share(edge) if known else 0

    def would_keep(self, edge: JoinEdge) -> float:
        """Estimate the share of the target's rows that a semijoin along an edge would keep now."""
        source = self._input.column(edge.source, edge.collation)
        target = self._input.column(edge.target, edge.collation)
        if not (source and target):
            return 1
        # The same join in the other direction dropped only values that the target lacks.
        reverse = JoinEdge(edge.target, edge.source, edge.collation)
        return target.rows_found_in(source) * self.key_share(edge, but_for=reverse)

    def make(self, reduction: Reduction) -> None:
        """Add a reduction's cost to the estimate, and take off the rows that it drops."""
        planner_input, edge = self._input, reduction.edge
        source, target = (
            planner_input.reference_of(edge.source),
            planner_input.reference_of(edge.target),
        )
        known, kept = planner_input.column(edge.source, edge.collation), self.would_keep(edge)
        keys = min(self.keys(edge) * (known.copies if known else 1), self.rows(source))
        if reduction.bits_per_key:
            size = keys * reduction.bits_per_key / 8
            filters = len(planner_input.sites.of(source))
            kept += (1 - kept) * min(1, filters * BLOOM_FALSE_POSITIVES[reduction.bits_per_key])
            self.work += HASH_ROW * planner_input.rows(target)
        else:
            # The gaps between the keys widen as they are thinned out.
            share = max(self.key_share(edge), 1e-9)
            thinning = min(1 - share, 0.25) + log2(1 / share) / 8
            size = keys * ((known.packed_bytes_per_key if known else 1) + thinning)
        moved = planner_input.sites.broadcast_bytes(
            planner_input.sites.shares(source), size, planner_input.sites.of(target)
        )
        self.bytes += moved
        self.work += START_STEP + REREAD_ROW * self._rows_read(source) + SCAN_ROW * keys
        self.sent.append((keys, moved))
        self._kept[target.number][edge] = kept

    def _rows_read(self, reference: TableReference) -> float:
        """Estimate the rows that a pass over a reference reads.

        A scan reads them all, but an index can find just those that an earlier semijoin keeps.
        """
        if reference.number in self._input.keyed:
            return self._input.rows(reference)
        searches = [
            (SEEK + FETCH) * kept
            for edge, kept in self._kept[reference.number].items()
            if leads_an_index(reference, edge.target.slot, edge.collation)
        ]
        return self._input.table_rows(reference) * min([1.0, *searches])

    def delivered(self, reference: TableReference) -> tuple[float, float]:
        """Estimate the rows of a reference that reach the coordinator, and the bytes that move."""
        planner_input, shares = self._input, self._input.sites.shares(reference)
        rows, first = self.rows(reference), limit_rows(planner_input, reference)
        if first is not None:
            rows = min(rows, first * len(shares))
        size = rows * planner_input.row_width(reference, planner_input.slots[reference.number])
        return rows, planner_input.sites.delivery_bytes(shares, size)

    def totals(self) -> tuple[float, float]:
        """Return the bytes and the work of the whole plan, with its deliveries."""
        delivered = [self.delivered(reference) for reference in self._input.references]
        return (
            self.bytes + sum(moved for _, moved in delivered),
            self.work + sum(START_STEP + COPY_ROW * rows for rows, _ in delivered),
        )


def limit_rows(planner_input: PlannerInput, reference: TableReference) -> int | None:
    """Return how many rows of a reference each node need send, if a LIMIT bounds that."""
    unknown = (
        reference.number in planner_input.unsettled or reference.number in planner_input.opaque
    )
    return None if unknown else planner_input.first_rows(reference.limit)
