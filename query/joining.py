"""Plans that join and aggregate on the nodes, and send the coordinator only the outcome.

The largest table stays where it is, and the others join it one at a time. Every row so far is on
exactly one node, and each new table is brought to wherever its partners are. That keeps the
meaning of a LEFT JOIN as well, provided that the tables are taken in the order written.
"""

from collections import Counter
from dataclasses import dataclass, field
from math import prod

from quorlite.protocol.catalog import KV
from quorlite.protocol.fragments import Read
from quorlite.protocol.operations import Strategy
from quorlite.query.expressions import ColumnRef
from quorlite.query.finishing import Finishing, definition
from quorlite.query.plan import (
    COPY_ROW,
    HASH_ROW,
    PULL_BYTES,
    SCAN_ROW,
    START_STEP,
    Delivery,
    Partitioning,
    Plan,
    Shares,
    Step,
    numbered,
    where,
)
from quorlite.query.problem import Problem
from quorlite.query.scope import Use
from quorlite.query.shape import Condition, Flat, Link

# Guesses, for what is not measured.
OTHER_CONDITION_KEEPS = 1 / 3
COMPUTED_GROUPS = 500
AGGREGATE_WIDTH = 6


@dataclass
class _Spread:
    """Rows that agree on any of `keys` are on one node: `route[hash, modulo its length]`."""

    keys: list[tuple[ColumnRef, ...]]
    collations: tuple[str, ...]
    route: tuple[str, ...]


@dataclass
class _Stream:
    """Rows that are spread over some nodes, and the FROM clause that gives them there."""

    title: str
    source: str
    reads: dict[str, tuple[Read, ...]]
    shares: Shares
    rows: float
    uses: set[int]
    spread: _Spread | None = None
    inputs: list[Step] = field(default_factory=list)
    conditions: list[str] = field(default_factory=list)


def joining_plan(problem: Problem, finishing: Finishing, strategy: Strategy | None) -> Plan:
    """`strategy` is local, broadcast or repartition; or None, for the best at each join."""
    assert problem.shape.flat
    return _Joiner(problem, problem.shape.flat, finishing, strategy).plan()


class _Joiner:
    def __init__(
        self, problem: Problem, flat: Flat, finishing: Finishing, strategy: Strategy | None
    ) -> None:
        self._problem = problem
        self._sites = problem.sites
        self._nullable = flat.nullable
        self._finishing = finishing
        self._forced = strategy
        self._pending = [condition for condition in flat.conditions if not condition.spent]
        self._steps: list[Step] = []
        self._used: dict[Strategy, None] = {}
        self._bytes = self._work = 0.0

    def plan(self) -> Plan:
        waiting = list(self._problem.uses)
        first = waiting[0] if self._nullable else max(waiting, key=self._size)
        waiting.remove(first)
        stream = self._table(first)
        while waiting:
            use = waiting[0]
            if not self._nullable:
                use = min(
                    waiting, key=lambda u: (not self._links(stream, u), self._rows(stream, u))
                )
            waiting.remove(use)
            stream = self._join(stream, use)
        step = self._last_step(stream)
        return Plan(
            [Delivery(step)],
            list(self._used),
            self._bytes,
            self._work,
            self._finishing.sql,
            self._steps,
        )

    def _needed(self, uses: set[int]) -> list[ColumnRef]:
        later = [column for condition in self._pending for column in condition.rewritten.columns]
        return sorted({c for c in (*self._finishing.needed, *later) if c.use in uses})

    def _size(self, use: Use) -> float:
        return self._problem.rows(use) * self._problem.width(self._needed({use.number}))

    def _slots(self, use: Use) -> set[int]:
        return {c.slot for c in self._needed({use.number})} | self._problem.filter_slots(use)

    def _table(self, use: Use) -> _Stream:
        problem, relation = self._problem, use.relation
        stream = _Stream(
            problem.described(use),
            f"(SELECT * FROM u{use.number}{where(problem.filters(use))})",
            self._sites.reads(use, self._slots(use)),
            self._sites.shares(use),
            problem.rows(use),
            {use.number},
        )
        # Keys of kv are hashed as plain bytes, unlike any other column.
        if relation.table.id != KV.id and (route := self._sites.route(use)):
            parts = relation.key[: relation.shard_parts]
            key = tuple(ColumnRef(use.number, part.slot) for part in parts)
            stream.spread = _Spread([key], tuple(part.collation for part in parts), route)
        return stream

    def _deciding(self, stream: _Stream, use: Use) -> list[Condition]:
        """The conditions that say which rows of the use a row of the stream is joined to."""
        matches = use.number if use.number in self._nullable else None
        reach = stream.uses | {use.number}
        return [c for c in self._pending if c.matches == matches and c.rewritten.uses <= reach]

    def _links(self, stream: _Stream, use: Use) -> list[Link]:
        """Its equalities with the stream, each from the stream's column to the use's."""
        equalities = [c.equality for c in self._deciding(stream, use) if c.equality]
        both_ways = [*equalities, *(Link(e.target, e.source, e.collation) for e in equalities)]
        return [link for link in both_ways if link.target.use == use.number]

    def _rows(self, stream: _Stream, use: Use) -> float:
        shares = []
        for link in self._links(stream, use):
            source, target = (
                self._problem.column(c, link.collation) for c in (link.source, link.target)
            )
            if source and target:
                shares.append(target.share_found_in(source) / max(source.distinct, 1))
        others = sum(not condition.equality for condition in self._deciding(stream, use))
        rows = stream.rows * self._problem.rows(use) * min(shares, default=1)
        rows = min(rows * OTHER_CONDITION_KEEPS**others, 1e30)
        return max(rows, stream.rows) if use.number in self._nullable else rows

    def _join(self, stream: _Stream, use: Use) -> _Stream:
        table, links, rows = self._table(use), self._links(stream, use), self._rows(stream, use)
        replicated = all(self._sites.holds_all(site, use) for site in stream.reads)
        costs: dict[Strategy, float] = {}
        if replicated or _spread_alike(stream.spread, table.spread, links):
            costs["local"] = 0
        costs["broadcast"] = self._broadcast_bytes(table, stream)
        if links:
            spreads = [self._spread_for(link, stream, table) for link in links]
            shuffles = [self._shuffle_cost(*spread, stream, table) for spread in spreads]
            costs["repartition"] = min(shuffles)
        choice = self._forced if self._forced in costs else min(costs, key=costs.__getitem__)
        assert choice
        self._used[choice] = None
        if choice == "repartition":
            link, route = spreads[shuffles.index(min(shuffles))]
            stream = self._repartitioned(stream, link.source, link.collation, route)
            table = self._repartitioned(table, link.target, link.collation, route)
        elif choice == "broadcast":
            table = self._broadcast(table, stream)
        elif not _spread_alike(stream.spread, table.spread, links):
            read = self._sites.read(use, self._slots(use), self._sites.shards[use.number])
            table.reads, table.spread = dict.fromkeys(stream.reads, (read,)), None
        return self._joined(stream, table, use, rows, choice)

    def _joined(
        self, stream: _Stream, table: _Stream, use: Use, rows: float, choice: Strategy
    ) -> _Stream:
        if use.number in self._nullable:
            matching = [c for c in self._pending if c.matches == use.number]
            on = where([c.rewritten.sql for c in matching]).replace("WHERE", "ON", 1)
            stream.source += f" LEFT JOIN {table.source}{on}"
        else:
            matching = []
            stream.source += f", {table.source}"
        stream.uses |= table.uses
        due = [c for c in self._pending if c.matches is None and c.rewritten.uses <= stream.uses]
        stream.conditions += [condition.rewritten.sql for condition in due]
        done = {id(condition) for condition in (*matching, *due)}
        self._pending = [condition for condition in self._pending if id(condition) not in done]
        stream.reads = {site: reads + table.reads[site] for site, reads in stream.reads.items()}
        stream.inputs += table.inputs
        if stream.spread and table.spread and use.number not in self._nullable:
            stream.spread.keys += table.spread.keys
        kind = "left join" if use.number in self._nullable else "join"
        stream.title += f", {choice} {kind} {table.title}"
        self._work += SCAN_ROW * (stream.rows + table.rows + rows)
        stream.rows = rows
        return stream

    def _bytes_of(self, stream: _Stream) -> float:
        return stream.rows * self._problem.width(self._needed(stream.uses))

    def _broadcast_bytes(self, table: _Stream, stream: _Stream) -> float:
        return self._sites.broadcast_bytes(table.shares, self._bytes_of(table), stream.reads)

    def _broadcast(self, table: _Stream, stream: _Stream) -> _Stream:
        moved = self._broadcast_bytes(table, stream)
        self._work += COPY_ROW * table.rows * len(stream.reads)
        return self._sent(table, f"broadcast: {table.title}", moved, stream.shares, None)

    def _spread_for(
        self, link: Link, stream: _Stream, table: _Stream
    ) -> tuple[Link, tuple[str, ...]]:
        """The route to hash a join's two sides by: one that either has already, if possible."""
        sides = [(stream, link.source), (table, link.target)]
        for side, column in sorted(sides, key=lambda side: -self._bytes_of(side[0])):
            if side.spread and _spread_by(side, column, link.collation, side.spread.route):
                return link, side.spread.route
        return link, tuple(sorted({*stream.reads, *table.reads}))

    def _shuffle_bytes(self, side: _Stream, route: tuple[str, ...]) -> float:
        targets = _shares_of(route)
        crossing = sum(share * (1 - targets.get(site, 0)) for site, share in side.shares.items())
        pulls = sum(sender != receiver for sender in side.shares for receiver in targets)
        return (
            self._sites.step_bytes(side.shares)
            + self._bytes_of(side) * crossing
            + PULL_BYTES * pulls
        )

    def _shuffle_cost(
        self, link: Link, route: tuple[str, ...], stream: _Stream, table: _Stream
    ) -> float:
        return sum(
            self._shuffle_bytes(side, route) + HASH_ROW * side.rows
            for side, column in ((stream, link.source), (table, link.target))
            if not _spread_by(side, column, link.collation, route)
        )

    def _repartitioned(
        self, side: _Stream, column: ColumnRef, collation: str, route: tuple[str, ...]
    ) -> _Stream:
        if _spread_by(side, column, collation, route):
            return side
        self._work += (HASH_ROW + COPY_ROW) * side.rows
        title = f"repartition by {self._problem.named(column)}: {side.title}"
        by = Partitioning(self._needed(side.uses).index(column), collation, route)
        sent = self._sent(side, title, self._shuffle_bytes(side, route), _shares_of(route), by)
        sent.spread = _Spread([(column,)], (collation,), route)
        return sent

    def _sent(
        self, side: _Stream, title: str, moved: float, shares: Shares, by: Partitioning | None
    ) -> _Stream:
        """Make a step of a stream, and give the stream that its receivers then have."""
        columns = self._needed(side.uses)
        results = ", ".join(map(str, columns)) or "NULL"
        sql = f"SELECT {results} FROM {side.source}{where(side.conditions)}"
        step = Step(title, sql, side.reads, side.inputs, partitioning=by)
        shape = self._problem.shape
        step.columns = (
            ", ".join(definition(shape, column) for column in columns) or "nothing_needed"
        )
        step.estimated_rows, step.estimated_bytes = side.rows, moved
        self._bytes += moved
        self._work += START_STEP
        names = " and ".join(shape.uses[use].label for use in sorted(side.uses))
        reads: dict[str, tuple[Read, ...]] = dict.fromkeys(shares, ())
        return _Stream(
            names, numbered(self._steps, step), reads, shares, side.rows, side.uses, None, [step]
        )

    def _last_step(self, stream: _Stream) -> Step:
        problem, finishing = self._problem, self._finishing
        conditions = stream.conditions + [condition.rewritten.sql for condition in self._pending]
        sql = f"SELECT {', '.join(finishing.outputs)} FROM {stream.source}{where(conditions)}"
        title, rows = stream.title, stream.rows
        width = problem.width(finishing.carried)
        width += AGGREGATE_WIDTH * (len(finishing.outputs) - len(finishing.carried))
        if finishing.grouped:
            # A node with no rows must send none, which an aggregate without GROUP BY would.
            sql += " GROUP BY " + (", ".join(finishing.grouping) or "NULL")
            title, rows = (
                f"partial aggregate: {title}",
                min(rows, self._groups() * len(stream.reads)),
            )
        elif finishing.limit and (first := problem.first_rows(finishing.limit)) is not None:
            order = finishing.limit.order
            sql += f"{' ORDER BY ' + order if order else ''} LIMIT {first}"
            title += f", the first {first:,} on each node"
            rows = min(rows, first * len(stream.reads))
        step = Step(title, sql, stream.reads, stream.inputs)
        step.columns = ", ".join(finishing.outputs.values())
        step.estimated_rows = rows
        step.estimated_bytes = self._sites.delivery_bytes(stream.shares, rows * width)
        self._bytes += step.estimated_bytes
        self._work += START_STEP + COPY_ROW * rows
        numbered(self._steps, step)
        return step

    def _groups(self) -> float:
        """Columns of one table cannot make more groups than it has rows."""
        problem = self._problem

        def distinct(column: ColumnRef) -> float:
            known = problem.column(column, "BINARY")
            return max(known.distinct, 1) if known else problem.rows(problem.shape.uses[column.use])

        by_use = (
            min(
                problem.rows(use),
                prod(distinct(c) for c in self._finishing.carried if c.use == use.number),
            )
            for use in problem.uses
        )
        return prod(by_use) * float(COMPUTED_GROUPS**self._finishing.computed)


def _shares_of(route: tuple[str, ...]) -> Shares:
    return {site: count / len(route) for site, count in sorted(Counter(route).items())}


def _spread_by(side: _Stream, column: ColumnRef, collation: str, route: tuple[str, ...]) -> bool:
    spread = side.spread
    return bool(
        spread
        and (spread.collations, spread.route) == ((collation,), route)
        and (column,) in spread.keys
    )


def _spread_alike(one: _Spread | None, other: _Spread | None, links: list[Link]) -> bool:
    """Whether rows that these links match are sure to be on the same node."""
    if not (one and other) or (one.collations, one.route) != (other.collations, other.route):
        return False
    return any(
        all(
            Link(left, right, collation) in links or Link(left, right, "BINARY") in links
            for left, right, collation in zip(key, other.keys[0], one.collations, strict=True)
        )
        for key in one.keys
    )
