"""Builds plans that join and aggregate on the nodes, and send the coordinator only the outcome.

The largest table starts a stream of rows, and the others join it one at a time. Every row so far is
on exactly one node, and each new table is brought to the rows that it matches. That keeps the
meaning of a LEFT JOIN as well, provided that the tables are taken in the order written. The tables
of subqueries come last, and are brought to the rows that they test in the same ways.

A strategy is a way to get the two sides of one join onto the same nodes. To add one, name it in
`protocol.answers.plan.Strategy`, write a method like `_repartition_option`, and list that in
`_bring_together` and in the console's menu.
Afterwards each row of the stream must still be on exactly one node, with one
copy of every row of the table that it matches. `_send` makes the step that moves rows.
Give a side a `distribution` only if its rows are hashed that way, since later joins trust it.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from math import prod

from quorlite.protocol.answers.plan import Strategy
from quorlite.protocol.catalog import KV
from quorlite.protocol.fragments import TableRead
from quorlite.query.analysis.expressions import ColumnRef, Rewritten
from quorlite.query.analysis.scope import TableReference
from quorlite.query.analysis.shape import Condition, FlatSelect, JoinEdge
from quorlite.query.analysis.subqueries import Subquery
from quorlite.query.planner.broadcast_semijoins import (
    BroadcastSemijoin,
    semijoins_from_stream,
    semijoins_from_tables,
)
from quorlite.query.planner.costs import COPY_ROW, HASH_ROW, PULL_BYTES, SCAN_ROW, START_STEP
from quorlite.query.planner.inputs import PlannerInput
from quorlite.query.planner.join_order import LoopInput, leads_an_index
from quorlite.query.planner.plan import Delivery, Partitioning, Plan, Shares, Step, add_step, where
from quorlite.query.planner.semijoin_plan import key_step
from quorlite.query.planner.split_select import FinalStage, column_definition
from quorlite.query.planner.streams import (
    Distribution,
    Stream,
    are_colocated,
    is_distributed_by,
    shares_of,
)

# These are guesses at what the statistics do not measure.
OTHER_CONDITION_KEEPS = 1 / 3
COMPUTED_GROUPS = 500
AGGREGATE_WIDTH = 6


def plan_joins_on_nodes(
    planner_input: PlannerInput, final_stage: FinalStage, strategy: Strategy | None
) -> Plan:
    """Build a plan that does the statement's joins on the nodes.

    Each join uses `strategy` if that is given and applies, and otherwise the cheapest.
    """
    assert planner_input.shape.flat
    return _JoinPlanner(planner_input, planner_input.shape.flat, final_stage, strategy).plan()


@dataclass(frozen=True)
class _Join:
    """Describes one join: the rows so far, and the table that is to be joined to them."""

    stream: Stream
    table: Stream
    reference: TableReference
    # The equalities between the two, each from the stream's column to the table's.
    edges: list[JoinEdge]
    # The subquery that reads the table, if it is not in the SELECT's own FROM.
    subquery: Subquery | None
    # Whether the stream's rows may be sent to other nodes.
    may_move: bool


@dataclass(frozen=True)
class _Option:
    """Holds what one strategy would cost for a join, and the function that carries it out."""

    cost: float
    # This adds the strategy's steps, bytes and work to the plan. It returns the stream and the
    # table as they are afterwards, on the same nodes. Only the chosen option's is called.
    apply: Callable[[], tuple[Stream, Stream]]


class _JoinPlanner:
    """Builds one plan a join at a time, and adds up its cost as it goes."""

    def __init__(
        self,
        planner_input: PlannerInput,
        flat: FlatSelect,
        final_stage: FinalStage,
        strategy: Strategy | None,
    ) -> None:
        self._input = planner_input
        self._sites = planner_input.sites
        self._nullable = flat.nullable
        self._joined_references = [reference for reference in flat.scope.references if reference]
        self._final_stage = final_stage
        self._forced = strategy
        self._pending = [condition for condition in flat.conditions if not condition.pushed_down]
        self._steps: list[Step] = []
        self._strategies: dict[Strategy, None] = {}
        self._bytes = self._work = 0.0

    def plan(self) -> Plan:
        """Join the tables, apply the subqueries, and add the step that feeds the coordinator.

        With only inner joins, the next table is the one that an equality joins to the stream with
        the fewest resulting rows.
        """
        waiting = list(self._joined_references)
        first = waiting[0] if self._nullable else max(waiting, key=self._reason_to_stay)
        waiting.remove(first)
        stream = self._scan(first)
        while waiting:
            reference = waiting[0]
            if not self._nullable:
                reference = min(
                    waiting,
                    key=lambda r: (not self._edges(stream, r), self._joined_rows(stream, r)),
                )
            waiting.remove(reference)
            stream = self._join(stream, reference)
        for condition in list(self._pending):
            stream = self._apply_condition(stream, condition)
        step = self._last_step(stream)
        return Plan(
            deliveries=[Delivery(step)],
            strategies=list(self._strategies),
            bytes=self._bytes,
            work=self._work,
            final_sql=self._final_stage.sql,
            steps=self._steps,
        )

    def _needed_columns(self, references: set[int]) -> list[ColumnRef]:
        """Return the columns of these references that a later condition or the result reads."""
        later = [column for condition in self._pending for column in condition.rewritten.columns]
        later += [c for condition in self._pending for s in condition.subqueries for c in s.columns]
        return sorted({c for c in (*self._final_stage.needed, *later) if c.reference in references})

    def _reason_to_stay(self, reference: TableReference) -> tuple[bool, float]:
        """Return a sort key that is highest for the table that should stay in place.

        That is the largest, unless every site has it in full and so can join it to any other.
        """
        sites = {site for other in self._joined_references for site in self._sites.of(other)}
        width = self._input.width(self._needed_columns({reference.number}))
        return not self._is_whole_on(reference, sites), self._input.rows(reference) * width

    def _is_whole_on(self, reference: TableReference, sites: Iterable[str]) -> bool:
        """Say whether each of these nodes has all the rows of a reference."""
        return all(self._sites.holds_all(site, reference) for site in sites)

    def _slots(self, reference: TableReference) -> set[int]:
        needed = self._needed_columns({reference.number})
        return {column.slot for column in needed} | self._input.filter_slots(reference)

    def _scan(self, reference: TableReference) -> Stream:
        """Return the stream of a reference's filtered rows, on the nodes that store them."""
        planner_input, relation = self._input, reference.relation
        sql = f"(SELECT * FROM u{reference.number}{where(planner_input.filters(reference))})"
        stream = Stream(
            title=planner_input.described(reference),
            sources=[
                LoopInput(
                    sql, frozenset([reference.number]), planner_input.rows(reference), reference
                )
            ],
            reads=self._sites.reads(reference, self._slots(reference)),
            shares=self._sites.shares(reference),
            rows=planner_input.rows(reference),
            references={reference.number},
        )
        # Keys of kv are hashed as plain bytes, unlike any other column.
        if relation.table.id != KV.id and (route := self._sites.route(reference)):
            parts = relation.key[: relation.shard_parts]
            key = tuple(ColumnRef(reference.number, part.slot) for part in parts)
            stream.distribution = Distribution(
                [key], tuple(part.collation for part in parts), route
            )
        return stream

    def _join_conditions(self, stream: Stream, reference: TableReference) -> list[Condition]:
        """Return the conditions that decide which of a reference's rows match the stream's."""
        left_join = reference.number if reference.number in self._nullable else None
        reach = stream.references | {reference.number}
        return self._ready_conditions(left_join, reach)

    def _ready_conditions(self, left_join: int | None, references: set[int]) -> list[Condition]:
        """Return the pending conditions that read only these references, and have no subquery.

        With `left_join` they come from that join's ON clause. With None, every row must meet them.
        """
        pending = (c for c in self._pending if c.left_join == left_join and not c.subqueries)
        return [condition for condition in pending if condition.rewritten.references <= references]

    def _edges(self, stream: Stream, reference: TableReference) -> list[JoinEdge]:
        """Return a reference's equalities with the stream, each from the stream's column."""
        equalities = [c.equality for c in self._join_conditions(stream, reference) if c.equality]
        both_ways = [*equalities, *(JoinEdge(e.target, e.source, e.collation) for e in equalities)]
        return [edge for edge in both_ways if edge.target.reference == reference.number]

    def _joined_rows(self, stream: Stream, reference: TableReference) -> float:
        """Estimate how many rows the stream will have once a reference is joined to it."""
        shares, edges = [], self._edges(stream, reference)
        # Parts of a key find at most one row together, however many each finds alone.
        if {part.slot for part in reference.relation.key} <= {edge.target.slot for edge in edges}:
            shares.append(1 / max(self._input.table_rows(reference), 1))
        for edge in edges:
            source, target = (
                self._input.column(c, edge.collation) for c in (edge.source, edge.target)
            )
            if source and target:
                shares.append(target.pairs_matching(source))
        others = sum(
            not condition.equality for condition in self._join_conditions(stream, reference)
        )
        rows = stream.rows * self._input.rows(reference) * min(shares, default=1)
        rows = min(rows * OTHER_CONDITION_KEEPS**others, 1e30)
        return max(rows, stream.rows) if reference.number in self._nullable else rows

    def _join(self, stream: Stream, reference: TableReference) -> Stream:
        """Join one more table to the stream, and apply every condition that can then be tested."""
        edges, rows = self._edges(stream, reference), self._joined_rows(stream, reference)
        if met := self._left_side_everywhere(stream, reference, edges):
            rows = max(rows, stream.rows * len(met[1].reads))
        stream, table, strategy = met or self._bring_together(stream, reference, edges)
        (source,) = table.sources
        stream.sources.append(source)
        stream.references |= table.references
        stream.absorb(table)
        matching, due = (
            self._ready_conditions(reference.number, stream.references),
            self._ready_conditions(None, stream.references),
        )
        stream.conditions += due
        self._mark_applied(*matching, *due)
        if reference.number in self._nullable:
            on = where([condition.rewritten.sql for condition in matching])
            stream.on_clauses[source] = on.replace("WHERE", "ON", 1)
        elif stream.distribution and table.distribution:
            stream.distribution.keys += table.distribution.keys
        kind = "left join" if reference.number in self._nullable else "join"
        stream.title += f", {strategy} {kind} {table.title}"
        self._work += SCAN_ROW * (stream.rows + table.rows + rows)
        stream.rows = rows
        return stream

    def _mark_applied(self, *conditions: Condition) -> None:
        done = {id(condition) for condition in conditions}
        self._pending = [condition for condition in self._pending if id(condition) not in done]

    def _apply_condition(self, stream: Stream, condition: Condition) -> Stream:
        """Filter the stream by a condition that no join has applied, with any subqueries in it."""
        sql = condition.rewritten.sql
        for place, subquery in enumerate(condition.subqueries):
            # Rows that were brought for an earlier subquery would not follow the stream elsewhere.
            edges = self._subquery_edges(subquery)
            stream, table, strategy = self._bring_together(
                stream, subquery.reference, edges, subquery, may_move=place == 0
            )
            # SQLite would scan the rows that were sent, once for each row that it tests.
            for step in table.inputs:
                step.index = ", ".join(f"{k.target} COLLATE {k.collation}" for k in edges)
            stream.absorb(table)
            sql = sql.replace(subquery.placeholder, table.sources[0].sql)
            stream.title += f", {strategy} subquery of {table.title}"
            self._work += SCAN_ROW * (stream.rows + table.rows)
        stream.conditions.append(replace(condition, rewritten=Rewritten(sql)))
        stream.rows *= OTHER_CONDITION_KEEPS ** bool(condition.subqueries)
        self._mark_applied(condition)
        return stream

    def _subquery_edges(self, subquery: Subquery) -> list[JoinEdge]:
        """Return the equalities from the outer query's columns to those of a subquery's table."""
        shape, own = self._input.shape, subquery.reference.number
        found = filter(None, (shape.edge_between(*pair) for pair in subquery.equalities))
        edges = (
            JoinEdge(k.target, k.source, k.collation) if k.source.reference == own else k
            for k in found
        )
        # An edge whose collation is looser than the column's could take only part of a group.
        return [
            edge
            for edge in edges
            if edge.source.reference != own == edge.target.reference
            and shape.field_of(edge.target).collation in (edge.collation, "BINARY")
        ]

    def _bring_together(
        self,
        stream: Stream,
        reference: TableReference,
        edges: list[JoinEdge],
        subquery: Subquery | None = None,
        may_move: bool = True,
    ) -> tuple[Stream, Stream, Strategy]:
        """Choose a strategy for one join, and move rows so that those that match share a node.

        Return the stream and the reference's rows as they then are, and the strategy.
        """
        join = _Join(stream, self._scan(reference), reference, edges, subquery, may_move)
        local = self._local_option(join)
        # Each strategy gives None if it does not apply. The earliest wins a tie.
        offered: dict[Strategy, _Option | None] = {
            "local": local,
            "broadcast": self._broadcast_option(join, try_semijoins=not (self._forced or local)),
            "repartition": self._repartition_option(join),
        }
        options = {strategy: option for strategy, option in offered.items() if option}
        strategy = min(options, key=lambda each: (each != self._forced, options[each].cost))
        stream, table = options[strategy].apply()
        self._strategies[strategy] = None
        return stream, table, strategy

    def _local_option(self, join: _Join) -> _Option | None:
        """Offer to move nothing, if the stream's nodes have all the rows that it can match."""
        stream, table = join.stream, join.table
        if are_colocated(stream.distribution, table.distribution, join.edges):
            return _Option(0, lambda: (stream, table))
        if self._is_whole_on(join.reference, stream.reads):
            return _Option(0, lambda: (stream, self._whole_on(join.reference, stream)))
        return None

    def _broadcast_option(self, join: _Join, try_semijoins: bool) -> _Option:
        """Offer to send the table to all the stream's nodes, after a semijoin if one pays."""
        table, semijoin = join.table, None
        best = self._broadcast_cost(table, join.stream)
        for candidate in self._semijoins(join) if try_semijoins else ():
            fewer = replace(table, rows=self._rows_after(table, candidate, join.subquery))
            site = candidate.gathered_on
            receiver = replace(join.stream, reads={site: ()}) if site else join.stream
            cost = candidate.bytes + candidate.work + self._broadcast_cost(fewer, receiver)
            if cost < best:
                semijoin, best = candidate, cost

        def apply() -> tuple[Stream, Stream]:
            stream = join.stream
            if semijoin:
                stream = self._apply_semijoin(stream, table, semijoin, join.subquery)
            return stream, self._broadcast(table, stream)

        return _Option(best, apply)

    def _repartition_option(self, join: _Join) -> _Option | None:
        """Offer to hash both sides to the same nodes, by the join edge that costs the least."""
        stream, table = join.stream, join.table
        if not (join.edges and join.may_move):
            return None
        routes = [self._route_for(edge, stream, table) for edge in join.edges]
        costs = [self._repartition_cost(edge, route, stream, table) for edge, route in routes]
        edge, route = routes[costs.index(min(costs))]

        def apply() -> tuple[Stream, Stream]:
            return (
                self._repartition(stream, edge.source, edge.collation, route),
                self._repartition(table, edge.target, edge.collation, route),
            )

        return _Option(min(costs), apply)

    def _semijoins(self, join: _Join) -> Iterator[BroadcastSemijoin]:
        yield from semijoins_from_tables(self._input, join.reference)
        size, edges = self._bytes_of(join.stream), join.edges if join.may_move else []
        yield from semijoins_from_stream(self._input, join.stream, size, edges, join.table.reads)

    def _whole_on(self, reference: TableReference, other: Stream) -> Stream:
        """Return a stream in which each of `other`'s nodes reads a reference in full, locally."""
        read = self._sites.read(
            reference, self._slots(reference), self._sites.shards[reference.number]
        )
        reads: dict[str, tuple[TableRead, ...]] = dict.fromkeys(other.reads, (read,))
        return replace(self._scan(reference), reads=reads, shares=other.shares, distribution=None)

    @staticmethod
    def _rows_after(table: Stream, semijoin: BroadcastSemijoin, subquery: Subquery | None) -> float:
        """Estimate how many rows of a table a semijoin leaves."""
        if _one_row_per_key(subquery, semijoin.edge):
            return semijoin.keys * len(table.reads)
        return table.rows * semijoin.kept

    def _apply_semijoin(
        self, stream: Stream, table: Stream, semijoin: BroadcastSemijoin, subquery: Subquery | None
    ) -> Stream:
        """Cut `table` down to the rows that can match, and return the stream.

        The stream moves to one node if its own rows give the keys.
        """
        edge, (source,) = semijoin.edge, table.sources
        if site := semijoin.gathered_on:
            target, given = map(self._input.named, (edge.target, edge.source))
            title = f"semijoin: keep {target} if among {given} of the rows of {stream.title}"
            stream = self._send(stream, title, semijoin.bytes, {site: 1}, None)
            (step,), (rows,) = stream.inputs, stream.sources
            keys = (
                f"(SELECT DISTINCT {edge.source} COLLATE {edge.collation} AS key FROM {rows.sql})"
            )
        else:
            step = key_step(self._input, edge, semijoin.keys, semijoin.bytes)
            keys = add_step(self._steps, step)
            self._bytes += semijoin.bytes
        self._work += semijoin.work
        column = f"{edge.target} COLLATE {edge.collation}"
        sql = f"(SELECT * FROM {source.sql} WHERE {column} IN {keys})"
        table.rows = self._rows_after(table, semijoin, subquery)
        if _one_row_per_key(subquery, edge):
            found = f"EXISTS (SELECT 1 FROM {source.sql} WHERE {column} = key)"
            sql = f"(SELECT key AS {edge.target} FROM {keys} WHERE {found})"
        table.sources = [replace(source, sql=sql)]
        table.inputs.append(step)
        self._strategies["semijoin"] = None
        return stream

    def _left_side_everywhere(
        self, stream: Stream, reference: TableReference, edges: list[JoinEdge]
    ) -> tuple[Stream, Stream, Strategy] | None:
        """Try to do a last LEFT JOIN with its right side in place and its left on every node.

        A left row then goes unmatched on each node that lacks its matches, so this applies only if
        the aggregates ignore unmatched rows. Return None if it does not apply or does not pay.
        """
        if not (
            reference.number in self._nullable
            and all(c.left_join == reference.number for c in self._pending)
            and len(stream.references) + 1 == len(self._joined_references)
            and self._final_stage.ignores_unmatched(reference.number)
            and self._forced in (None, "local", "broadcast")
        ):
            return None
        table, first = self._scan(reference), self._joined_references[0]
        if are_colocated(stream.distribution, table.distribution, edges) or self._is_whole_on(
            reference, stream.reads
        ):
            return None
        strategy: Strategy
        if len(stream.references) == 1 and self._is_whole_on(first, table.reads):
            stream, strategy = self._whole_on(first, table), "local"
        elif self._broadcast_cost(stream, table) < self._broadcast_cost(table, stream):
            stream, strategy = self._broadcast(stream, table), "broadcast"
        else:
            return None
        self._strategies[strategy] = None
        return stream, table, strategy

    def _broadcast_cost(self, table: Stream, stream: Stream) -> float:
        return self._broadcast_bytes(table, stream) + COPY_ROW * table.rows * len(stream.reads)

    def _bytes_of(self, stream: Stream) -> float:
        return stream.rows * self._input.width(self._needed_columns(stream.references))

    def _broadcast_bytes(self, table: Stream, stream: Stream) -> float:
        return self._sites.broadcast_bytes(table.shares, self._bytes_of(table), stream.reads)

    def _broadcast(self, table: Stream, stream: Stream) -> Stream:
        """Add the step that sends all of `table` to each of `stream`'s nodes."""
        moved = self._broadcast_bytes(table, stream)
        self._work += COPY_ROW * table.rows * len(stream.reads)
        return self._send(table, f"broadcast: {table.title}", moved, stream.shares, None)

    def _route_for(
        self, edge: JoinEdge, stream: Stream, table: Stream
    ) -> tuple[JoinEdge, tuple[str, ...]]:
        """Choose the route to hash a join's sides by, preferring one that a side has already."""
        sides = [(stream, edge.source), (table, edge.target)]
        for side, column in sorted(sides, key=lambda side: -self._bytes_of(side[0])):
            if side.distribution and is_distributed_by(
                side, column, edge.collation, side.distribution.route
            ):
                return edge, side.distribution.route
        return edge, tuple(sorted({*stream.reads, *table.reads}))

    def _repartition_bytes(self, side: Stream, route: tuple[str, ...]) -> float:
        targets = shares_of(route)
        crossing = sum(share * (1 - targets.get(site, 0)) for site, share in side.shares.items())
        pulls = sum(sender != receiver for sender in side.shares for receiver in targets)
        return (
            self._sites.step_bytes(side.shares)
            + self._bytes_of(side) * crossing
            + PULL_BYTES * pulls
        )

    def _repartition_cost(
        self, edge: JoinEdge, route: tuple[str, ...], stream: Stream, table: Stream
    ) -> float:
        return sum(
            self._repartition_bytes(side, route) + (HASH_ROW + COPY_ROW) * side.rows
            for side, column in ((stream, edge.source), (table, edge.target))
            if not is_distributed_by(side, column, edge.collation, route)
        )

    def _repartition(
        self, side: Stream, column: ColumnRef, collation: str, route: tuple[str, ...]
    ) -> Stream:
        """Add the step that hashes one side's rows along a route, unless they are there already."""
        if is_distributed_by(side, column, collation, route):
            return side
        self._work += (HASH_ROW + COPY_ROW) * side.rows
        title = f"repartition by {self._input.named(column)}: {side.title}"
        by = Partitioning(self._needed_columns(side.references).index(column), collation, route)
        sent = self._send(side, title, self._repartition_bytes(side, route), shares_of(route), by)
        sent.distribution = Distribution([(column,)], (collation,), route)
        return sent

    def _send(
        self, side: Stream, title: str, moved: float, shares: Shares, by: Partitioning | None
    ) -> Stream:
        """Add a step that sends a stream's rows, and return the stream that its receivers have.

        `shares` names the receivers. Each gets every row, unless `by` partitions them. `moved` is
        the estimate of the bytes that cross.
        """
        columns = self._needed_columns(side.references)
        results = ", ".join(map(str, columns)) or "NULL"
        step = Step(
            title, side.select(self._input, results), side.reads, side.inputs, partitioning=by
        )
        shape = self._input.shape
        step.columns = (
            ", ".join(column_definition(shape, column) for column in columns) or "nothing_needed"
        )
        step.estimated_rows, step.estimated_bytes = side.rows, moved
        self._bytes += moved
        self._work += START_STEP
        names = " and ".join(
            shape.references[reference].label for reference in sorted(side.references)
        )
        reads: dict[str, tuple[TableRead, ...]] = dict.fromkeys(shares, ())
        source = LoopInput(add_step(self._steps, step), frozenset(side.references), side.rows)
        return Stream(
            title=names,
            sources=[source],
            reads=reads,
            shares=shares,
            rows=side.rows,
            references=side.references,
            inputs=[step],
        )

    def _last_step(self, stream: Stream) -> Step:
        """Add the step that sends the coordinator its rows, aggregated or limited if possible."""
        planner_input, final_stage = self._input, self._final_stage
        sql = stream.select(planner_input, ", ".join(final_stage.outputs))
        title, rows = stream.title, stream.rows
        width = planner_input.width(final_stage.carried)
        width += AGGREGATE_WIDTH * (len(final_stage.outputs) - len(final_stage.carried))
        if final_stage.grouped:
            # A node with no rows must send none, which an aggregate without GROUP BY would.
            sql += " GROUP BY " + (", ".join(final_stage.grouping) or "NULL")
            title, rows = (
                f"partial aggregate: {title}",
                min(rows, self._group_count() * len(stream.reads)),
            )
        elif (
            final_stage.limit and (first := planner_input.first_rows(final_stage.limit)) is not None
        ):
            order = final_stage.limit.order
            sql += f"{' ORDER BY ' + order if order else ''} LIMIT {first}"
            title += f", the first {first:,} on each node"
            rows = min(rows, first * len(stream.reads))
        step = Step(title, sql, stream.reads, stream.inputs)
        step.columns = ", ".join(final_stage.outputs.values())
        step.estimated_rows = rows
        step.estimated_bytes = self._sites.delivery_bytes(stream.shares, rows * width)
        self._bytes += step.estimated_bytes
        self._work += START_STEP + COPY_ROW * rows
        add_step(self._steps, step)
        return step

    def _group_count(self) -> float:
        """Estimate the groups of an aggregate. One table's columns make no more than its rows."""
        planner_input = self._input

        def distinct(column: ColumnRef) -> float:
            known = planner_input.column(column, "BINARY")
            return (
                max(known.distinct, 1)
                if known
                else planner_input.rows(planner_input.reference_of(column))
            )

        by_reference = (
            min(
                planner_input.rows(reference),
                prod(
                    distinct(c)
                    for c in self._final_stage.carried
                    if c.reference == reference.number
                ),
            )
            for reference in self._joined_references
        )
        return prod(by_reference) * float(COMPUTED_GROUPS**self._final_stage.computed)


def _one_row_per_key(subquery: Subquery | None, edge: JoinEdge) -> bool:
    """Say whether a subquery asks only if a key exists, and an index can tell that."""
    return bool(
        subquery
        and subquery.any_row
        and subquery.columns == [edge.target]
        and leads_an_index(subquery.reference, edge.target.slot, edge.collation)
    )
