"""Tracks the rows of a plan that joins on the nodes: where they are, and the SQL for them."""

from collections import Counter
from dataclasses import dataclass, field

from quorlite.protocol.fragments import TableRead
from quorlite.query.analysis.expressions import ColumnRef
from quorlite.query.analysis.shape import Condition, JoinEdge
from quorlite.query.planner.inputs import PlannerInput
from quorlite.query.planner.join_order import LoopInput, best_loops
from quorlite.query.planner.plan import Shares, Step, where

# SQLite takes a table to have a million rows, and any other equality to find ten of them.
ONE_ROW = "0.000001"


@dataclass
class Distribution:
    """Says that rows which agree on any of `keys` are on one node.

    That node is `route[hash of the key, modulo the route's length]`.
    """

    keys: list[tuple[ColumnRef, ...]]
    collations: tuple[str, ...]
    route: tuple[str, ...]


@dataclass
class Stream:
    """Describes rows that are spread over some nodes, and the query that gives them there.

    A stream grows as tables are joined to it. It becomes a step only when its rows have to move.
    """

    title: str
    sources: list[LoopInput]
    reads: dict[str, tuple[TableRead, ...]]
    shares: Shares
    rows: float
    references: set[int]
    distribution: Distribution | None = None
    inputs: list[Step] = field(default_factory=list)
    conditions: list[Condition] = field(default_factory=list)
    # This has the ON clause of each source that is the right side of a LEFT JOIN.
    on_clauses: dict[LoopInput, str] = field(default_factory=dict)

    def absorb(self, other: "Stream") -> None:
        """Let this stream's SQL read the other's rows, which are on the same nodes."""
        self.reads = {site: reads + other.reads[site] for site, reads in self.reads.items()}
        self.inputs += other.inputs

    def select(self, planner_input: PlannerInput, results: str) -> str:
        """Return the SQL that gives these result columns, with its loops in the best order."""
        loops = (
            None if self.on_clauses else best_loops(planner_input, self.sources, self.conditions)
        )
        first, *others = loops.sources if loops else self.sources
        sql = f"SELECT {results} FROM {first.sql}"
        for source in others:
            if source in self.on_clauses:
                sql += f" LEFT JOIN {source.sql}{self.on_clauses[source]}"
            else:
                sql += f"{' CROSS JOIN' if loops else ','} {source.sql}"
        terms = {id(condition): condition.rewritten.sql for condition in self.conditions}
        if loops:
            terms |= {id(c): c.rewritten.sql for c in loops.implied}
            terms |= {id(c): f"likelihood({c.rewritten.sql}, {ONE_ROW})" for c in loops.lookups}
            terms |= {id(c): f"+({c.rewritten.sql})" for c in loops.tests}
        return sql + where(list(terms.values()))


def shares_of(route: tuple[str, ...]) -> Shares:
    """Return the fraction of the rows that a route sends to each node."""
    return {site: count / len(route) for site, count in sorted(Counter(route).items())}


def is_distributed_by(
    side: Stream, column: ColumnRef, collation: str, route: tuple[str, ...]
) -> bool:
    """Say whether a stream's rows are already hashed by this column along this route."""
    distribution = side.distribution
    return bool(
        distribution
        and (distribution.collations, distribution.route) == ((collation,), route)
        and (column,) in distribution.keys
    )


def are_colocated(
    one: Distribution | None, other: Distribution | None, edges: list[JoinEdge]
) -> bool:
    """Say whether any two rows that these edges match are sure to be on the same node."""
    if not (one and other) or (one.collations, one.route) != (other.collations, other.route):
        return False
    return any(
        all(
            JoinEdge(left, right, collation) in edges or JoinEdge(left, right, "BINARY") in edges
            for left, right, collation in zip(key, other.keys[0], one.collations, strict=True)
        )
        for key in one.keys
    )
