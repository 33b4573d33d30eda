"""X"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from quorlite.query.analysis.scope import TableReference
from quorlite.query.analysis.shape import JoinEdge
from quorlite.query.planner.costs import COPY_ROW
from quorlite.query.planner.inputs import PlannerInput
from quorlite.query.planner.semijoin_estimate import Reduction, ReductionEstimate
from quorlite.query.planner.streams import Stream


@dataclass(frozen=True)
class BroadcastSemijoin:
    """One reduction by itself, for a plan of the other kind."""

    edge: JoinEdge
    kept: float
    keys: float
    bytes: float
    work: float
    # The node that gathers the rows so far, if those give the keys and not the source's table.
    gathered_on: str | None = None


def semijoins_from_tables(
    planner_input: PlannerInput, reference: TableReference
) -> Iterator[BroadcastSemijoin]:
    """From each filtered use whose column is joined to one of this use's, through any others."""
    edges = planner_input.edges
    reached = [edge for edge in edges if edge.target.reference == reference.number]
    for edge in reached:
        for earlier in edges:
            chained = JoinEdge(earlier.source, edge.target, edge.collation)
            meets = (earlier.target, earlier.collation) == (edge.source, edge.collation)
            if meets and chained.source.reference != reference.number and chained not in reached:
                reached.append(chained)
        if planner_input.filters(planner_input.reference_of(edge.source)):
            estimate = ReductionEstimate(planner_input, [])
            kept = estimate.would_keep(edge)
            estimate.make(Reduction(edge))
            keys, moved = estimate.sent[0]
            yield BroadcastSemijoin(edge, kept=kept, keys=keys, bytes=moved, work=estimate.work)


def semijoins_from_stream(
    planner_input: PlannerInput,
    stream: Stream,
    size: float,
    edges: list[JoinEdge],
    receivers: Collection[str],
) -> Iterator[BroadcastSemijoin]:
    """From a stream's own rows, of `size` bytes, which every condition so far has thinned out.

    The rows are sent whole, and the plan goes on from them. To work them out again might give
    others: a sum of reals depends on the order of its terms.
    """
    sites = planner_input.sites
    site = sites.here if sites.here in stream.shares else next(iter(stream.shares))
    receivers = dict.fromkeys([*receivers, site])
    moved = sites.broadcast_bytes(stream.shares, size, receivers)
    work = COPY_ROW * stream.rows * len(receivers)
    for edge in edges:
        source, target = (
            planner_input.column(c, edge.collation) for c in (edge.source, edge.target)
        )
        if source and target:
            keys = min(stream.rows, source.distinct)
            kept = target.rows_found_in(source) * keys / max(source.distinct, 1)
            yield BroadcastSemijoin(
                edge, kept=kept, keys=keys, bytes=moved, work=work, gathered_on=site
            )
