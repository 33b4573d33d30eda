"""Finds the semijoins that could cut a table down before `join_plan` broadcasts it."""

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
    """Describes one such semijoin, with the share of the rows that it keeps and its cost."""

    edge: JoinEdge
    kept: float
    keys: float
    bytes: float
    work: float
    # If the stream's own rows give the keys, they are first gathered on this node.
    gathered_on: str | None = None


def semijoins_from_tables(
    planner_input: PlannerInput, reference: TableReference
) -> Iterator[BroadcastSemijoin]:
    """Yield a semijoin from each filtered table that a chain of equalities joins to this one."""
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
    """Yield the semijoins whose keys come from the stream's rows, which take `size` bytes.

    Every condition so far has thinned those rows out. They are sent whole, and the plan goes on
    from them. To work them out again might give others: a sum of reals depends on the order of its
    terms.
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
