"""Plans that join and aggregate on the nodes, and send the coordinator only the outcome.

The largest table stays where it is, and the others join it one at a time. Every row so far is on
exactly one node, and each new table is brought to wherever its partners are. That keeps the
meaning of a LEFT JOIN as well, provided that the tables are taken in the order written.
The tables of subqueries come last, and are brought to the rows that they test in the same ways.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import prod

from quorlite.protocol.answers.plan import Strategy
from quorlite.protocol.catalog import KV
from quorlite.protocol.fragments import TableRead
from quorlite.query.analysis.expressions import ColumnRef, Rewritten
from quorlite.query.analysis.scope import TableReference
from quorlite.query.analysis.shape import Condition, FlatSelect, JoinEdge
from quorlite.query.analysis.subqueries import Subquery
from quorlite.query.planner.inputs import PlannerInput
from quorlite.query.planner.join_order import LoopInput, leads_an_index
from quorlite.query.planner.plan import (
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
from quorlite.query.planner.semijoin_plan import (
    Semijoin,
    gathering_semijoins,
    keys_step,
    semijoins_of,
)
from quorlite.query.planner.split_select import FinalStage, definition
from quorlite.query.planner.streams import Distribution, Stream, shares_of, spread_alike, spread_by

# Guesses, for what is not measured.
OTHER_CONDITION_KEEPS = 1 / 3
COMPUTED_GROUPS = 500
AGGREGATE_WIDTH = 6


def joining_plan(
    planner_input: PlannerInput, final_stage: FinalStage, strategy: Strategy | None
) -> Plan:
    """`strategy` is local, broadcast or repartition; or None, for the best at each join."""
    assert planner_input.shape.flat
    return _Joiner(planner_input, planner_input.shape.flat, final_stage, strategy).plan()


class _Joiner:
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
        self._pending = [condition for condition in flat.conditions if not condition.spent]
        self._steps: list[Step] = []
        self._used: dict[Strategy, None] = {}
        self._bytes = self._work = 0.0

    def plan(self) -> Plan:
        waiting = list(self._joined_references)
        first = waiting[0] if self._nullable else max(waiting, key=self._reason_to_stay)
        waiting.remove(first)
        stream = self._table(first)
        while waiting:
            reference = waiting[0]
            if not self._nullable:
                reference = min(
                    waiting, key=lambda u: (not self._links(stream, u), self._rows(stream, u))
                )
            waiting.remove(reference)
            stream = self._join(stream, reference)
        for condition in list(self._pending):
            stream = self._apply(stream, condition)
        step = self._last_step(stream)
        return Plan(
            [Delivery(step)],
            list(self._used),
            self._bytes,
            self._work,
            self._final_stage.sql,
            self._steps,
        )

    def _needed(self, references: set[int]) -> list[ColumnRef]:
        later = [column for condition in self._pending for column in condition.rewritten.columns]
        later += [c for condition in self._pending for n in condition.nested for c in n.columns]
        return sorted({c for c in (*self._final_stage.needed, *later) if c.reference in references})

    def _reason_to_stay(self, reference: TableReference) -> tuple[bool, float]:
        """A table that is everywhere already can join any other in place."""
        sites = {site for other in self._joined_references for site in self._sites.of(other)}
        size = self._input.rows(reference) * self._input.width(self._needed({reference.number}))
        return not self._is_whole_on(reference, sites), size

    def _is_whole_on(self, reference: TableReference, sites: Iterable[str]) -> bool:
        return all(self._sites.holds_all(site, reference) for site in sites)

    def _slots(self, reference: TableReference) -> set[int]:
        return {c.slot for c in self._needed({reference.number})} | self._input.filter_slots(
            reference
        )

    def _table(self, reference: TableReference) -> Stream:
        planner_input, relation = self._input, reference.relation
        sql = f"(SELECT * FROM u{reference.number}{where(planner_input.filters(reference))})"
        stream = Stream(
            planner_input.described(reference),
            [
                LoopInput(
                    sql, frozenset([reference.number]), planner_input.rows(reference), reference
                )
            ],
            self._sites.reads(reference, self._slots(reference)),
            self._sites.shares(reference),
            planner_input.rows(reference),
            {reference.number},
        )
        # Keys of kv are hashed as plain bytes, unlike any other column.
        if relation.table.id != KV.id and (route := self._sites.route(reference)):
            parts = relation.key[: relation.shard_parts]
            key = tuple(ColumnRef(reference.number, part.slot) for part in parts)
            stream.spread = Distribution([key], tuple(part.collation for part in parts), route)
        return stream

    def _deciding(self, stream: Stream, reference: TableReference) -> list[Condition]:
        """The conditions that say which rows of the use a row of the stream is joined to."""
        matches = reference.number if reference.number in self._nullable else None
        reach = stream.references | {reference.number}
        return self._due(matches, reach)

    def _due(self, matches: int | None, references: set[int]) -> list[Condition]:
        pending = (c for c in self._pending if c.matches == matches and not c.nested)
        return [condition for condition in pending if condition.rewritten.references <= references]

    def _links(self, stream: Stream, reference: TableReference) -> list[JoinEdge]:
        """Its equalities with the stream, each from the stream's column to the use's."""
        equalities = [c.equality for c in self._deciding(stream, reference) if c.equality]
        both_ways = [*equalities, *(JoinEdge(e.target, e.source, e.collation) for e in equalities)]
        return [link for link in both_ways if link.target.reference == reference.number]

    def _rows(self, stream: Stream, reference: TableReference) -> float:
        shares, links = [], self._links(stream, reference)
        # Parts of a key find at most one row together, however many each finds alone.
        if {part.slot for part in reference.relation.key} <= {link.target.slot for link in links}:
            shares.append(1 / max(self._input.table_rows(reference), 1))
        for link in links:
            source, target = (
                self._input.column(c, link.collation) for c in (link.source, link.target)
            )
            if source and target:
                shares.append(target.pairs_matching(source))
        others = sum(not condition.equality for condition in self._deciding(stream, reference))
        rows = stream.rows * self._input.rows(reference) * min(shares, default=1)
        rows = min(rows * OTHER_CONDITION_KEEPS**others, 1e30)
        return max(rows, stream.rows) if reference.number in self._nullable else rows

    def _join(self, stream: Stream, reference: TableReference) -> Stream:
        links, rows = self._links(stream, reference), self._rows(stream, reference)
        if met := self._left_side_everywhere(stream, reference, links):
            rows = max(rows, stream.rows * len(met[1].reads))
        stream, table, choice = met or self._bring_together(stream, reference, links)
        (source,) = table.sources
        stream.sources.append(source)
        stream.references |= table.references
        stream.take_in(table)
        matching, due = (
            self._due(reference.number, stream.references),
            self._due(None, stream.references),
        )
        stream.conditions += due
        self._done(*matching, *due)
        if reference.number in self._nullable:
            on = where([condition.rewritten.sql for condition in matching])
            stream.matching[source] = on.replace("WHERE", "ON", 1)
        elif stream.spread and table.spread:
            stream.spread.keys += table.spread.keys
        kind = "left join" if reference.number in self._nullable else "join"
        stream.title += f", {choice} {kind} {table.title}"
        self._work += SCAN_ROW * (stream.rows + table.rows + rows)
        stream.rows = rows
        return stream

    def _done(self, *conditions: Condition) -> None:
        done = {id(condition) for condition in conditions}
        self._pending = [condition for condition in self._pending if id(condition) not in done]

    def _apply(self, stream: Stream, condition: Condition) -> Stream:
        """Test the stream's rows by a condition that no join has seen to."""
        sql = condition.rewritten.sql
        for place, nested in enumerate(condition.nested):
            # Rows that were brought for an earlier subquery would not follow the stream elsewhere.
            links = self._nested_links(nested)
            stream, table, choice = self._bring_together(
                stream, nested.reference, links, nested, may_move=place == 0
            )
            # SQLite would scan the rows that were sent, once for each row that it tests.
            for step in table.inputs:
                step.index = ", ".join(f"{k.target} COLLATE {k.collation}" for k in links)
            stream.take_in(table)
            sql = sql.replace(nested.blank, table.sources[0].sql)
            stream.title += f", {choice} subquery of {table.title}"
            self._work += SCAN_ROW * (stream.rows + table.rows)
        stream.conditions.append(replace(condition, rewritten=Rewritten(sql)))
        stream.rows *= OTHER_CONDITION_KEEPS ** bool(condition.nested)
        self._done(condition)
        return stream

    def _nested_links(self, nested: Subquery) -> list[JoinEdge]:
        shape, own = self._input.shape, nested.reference.number
        found = filter(None, (shape.link(*pair) for pair in nested.equalities))
        links = (
            JoinEdge(k.target, k.source, k.collation) if k.source.reference == own else k
            for k in found
        )
        # By a looser collation than its own, a link could take part of one of the groups.
        return [
            link
            for link in links
            if link.source.reference != own == link.target.reference
            and shape.field_of(link.target).collation in (link.collation, "BINARY")
        ]

    def _bring_together(
        self,
        stream: Stream,
        reference: TableReference,
        links: list[JoinEdge],
        nested: Subquery | None = None,
        may_move: bool = True,
    ) -> tuple[Stream, Stream, Strategy]:
        """The stream and the use's rows, once each row of the one has its partners beside it."""
        table = self._table(reference)
        alike = spread_alike(stream.spread, table.spread, links)
        costs: dict[Strategy, float] = {}
        if alike or self._is_whole_on(reference, stream.reads):
            costs["local"] = 0
        costs["broadcast"] = self._broadcast_cost(table, stream)
        if links and may_move:
            spreads = [self._spread_for(link, stream, table) for link in links]
            shuffles = [self._shuffle_cost(*spread, stream, table) for spread in spreads]
            costs["repartition"] = min(shuffles)
        semijoin = None
        if not self._forced and "local" not in costs:
            for candidate in self._semijoins(stream, table, reference, links if may_move else []):
                fewer = replace(table, rows=self._rows_after(table, candidate, nested))
                site = candidate.gathered_on
                receiver = replace(stream, reads={site: ()}) if site else stream
                cost = candidate.bytes + candidate.work + self._broadcast_cost(fewer, receiver)
                if cost < costs["broadcast"]:
                    semijoin, costs["broadcast"] = candidate, cost
        choice = self._forced if self._forced in costs else min(costs, key=costs.__getitem__)
        assert choice
        if choice == "repartition":
            link, route = spreads[shuffles.index(min(shuffles))]
            stream = self._repartitioned(stream, link.source, link.collation, route)
            table = self._repartitioned(table, link.target, link.collation, route)
        elif choice == "broadcast":
            if semijoin:
                stream = self._reduce(stream, table, semijoin, nested)
            table = self._broadcast(table, stream)
        elif not alike:
            table = self._whole_on(reference, stream)
        self._used[choice] = None
        return stream, table, choice

    def _semijoins(
        self, stream: Stream, table: Stream, reference: TableReference, links: list[JoinEdge]
    ) -> Iterator[Semijoin]:
        yield from semijoins_of(self._input, reference)
        size = self._bytes_of(stream)
        yield from gathering_semijoins(self._input, stream, size, links, table.reads)

    def _whole_on(self, reference: TableReference, other: Stream) -> Stream:
        read = self._sites.read(
            reference, self._slots(reference), self._sites.shards[reference.number]
        )
        reads: dict[str, tuple[TableRead, ...]] = dict.fromkeys(other.reads, (read,))
        return replace(self._table(reference), reads=reads, shares=other.shares, spread=None)

    @staticmethod
    def _rows_after(table: Stream, semijoin: Semijoin, nested: Subquery | None) -> float:
        if _one_row_a_key(nested, semijoin.link):
            return semijoin.keys * len(table.reads)
        return table.rows * semijoin.kept

    def _reduce(
        self, stream: Stream, table: Stream, semijoin: Semijoin, nested: Subquery | None
    ) -> Stream:
        """Keep only the rows of a table that can have a partner. The stream may move for that."""
        link, (source,) = semijoin.link, table.sources
        if site := semijoin.gathered_on:
            target, given = map(self._input.named, (link.target, link.source))
            title = f"semijoin: keep {target} if among {given} of the rows of {stream.title}"
            stream = self._sent(stream, title, semijoin.bytes, {site: 1}, None)
            (step,), (rows,) = stream.inputs, stream.sources
            keys = (
                f"(SELECT DISTINCT {link.source} COLLATE {link.collation} AS key FROM {rows.sql})"
            )
        else:
            step = keys_step(self._input, semijoin)
            keys = numbered(self._steps, step)
            self._bytes += semijoin.bytes
        self._work += semijoin.work
        column = f"{link.target} COLLATE {link.collation}"
        sql = f"(SELECT * FROM {source.sql} WHERE {column} IN {keys})"
        table.rows = self._rows_after(table, semijoin, nested)
        if _one_row_a_key(nested, link):
            found = f"EXISTS (SELECT 1 FROM {source.sql} WHERE {column} = key)"
            sql = f"(SELECT key AS {link.target} FROM {keys} WHERE {found})"
        table.sources = [replace(source, sql=sql)]
        table.inputs.append(step)
        self._used["semijoin"] = None
        return stream

    def _left_side_everywhere(
        self, stream: Stream, reference: TableReference, links: list[JoinEdge]
    ) -> tuple[Stream, Stream, Strategy] | None:
        """A last LEFT JOIN can leave its right side in place, and have its left on every node.

        A row then goes unmatched on each node that lacks its partners, so that must not show.
        """
        if not (
            reference.number in self._nullable
            and all(c.matches == reference.number for c in self._pending)
            and len(stream.references) + 1 == len(self._joined_references)
            and self._final_stage.ignores_unmatched(reference.number)
            and self._forced != "repartition"
        ):
            return None
        table, first = self._table(reference), self._joined_references[0]
        if spread_alike(stream.spread, table.spread, links) or self._is_whole_on(
            reference, stream.reads
        ):
            return None
        choice: Strategy
        if len(stream.references) == 1 and self._is_whole_on(first, table.reads):
            stream, choice = self._whole_on(first, table), "local"
        elif self._broadcast_cost(stream, table) < self._broadcast_cost(table, stream):
            stream, choice = self._broadcast(stream, table), "broadcast"
        else:
            return None
        self._used[choice] = None
        return stream, table, choice

    def _broadcast_cost(self, table: Stream, stream: Stream) -> float:
        return self._broadcast_bytes(table, stream) + COPY_ROW * table.rows * len(stream.reads)

    def _bytes_of(self, stream: Stream) -> float:
        return stream.rows * self._input.width(self._needed(stream.references))

    def _broadcast_bytes(self, table: Stream, stream: Stream) -> float:
        return self._sites.broadcast_bytes(table.shares, self._bytes_of(table), stream.reads)

    def _broadcast(self, table: Stream, stream: Stream) -> Stream:
        moved = self._broadcast_bytes(table, stream)
        self._work += COPY_ROW * table.rows * len(stream.reads)
        return self._sent(table, f"broadcast: {table.title}", moved, stream.shares, None)

    def _spread_for(
        self, link: JoinEdge, stream: Stream, table: Stream
    ) -> tuple[JoinEdge, tuple[str, ...]]:
        """The route to hash a join's two sides by: one that either has already, if possible."""
        sides = [(stream, link.source), (table, link.target)]
        for side, column in sorted(sides, key=lambda side: -self._bytes_of(side[0])):
            if side.spread and spread_by(side, column, link.collation, side.spread.route):
                return link, side.spread.route
        return link, tuple(sorted({*stream.reads, *table.reads}))

    def _shuffle_bytes(self, side: Stream, route: tuple[str, ...]) -> float:
        targets = shares_of(route)
        crossing = sum(share * (1 - targets.get(site, 0)) for site, share in side.shares.items())
        pulls = sum(sender != receiver for sender in side.shares for receiver in targets)
        return (
            self._sites.step_bytes(side.shares)
            + self._bytes_of(side) * crossing
            + PULL_BYTES * pulls
        )

    def _shuffle_cost(
        self, link: JoinEdge, route: tuple[str, ...], stream: Stream, table: Stream
    ) -> float:
        return sum(
            self._shuffle_bytes(side, route) + (HASH_ROW + COPY_ROW) * side.rows
            for side, column in ((stream, link.source), (table, link.target))
            if not spread_by(side, column, link.collation, route)
        )

    def _repartitioned(
        self, side: Stream, column: ColumnRef, collation: str, route: tuple[str, ...]
    ) -> Stream:
        if spread_by(side, column, collation, route):
            return side
        self._work += (HASH_ROW + COPY_ROW) * side.rows
        title = f"repartition by {self._input.named(column)}: {side.title}"
        by = Partitioning(self._needed(side.references).index(column), collation, route)
        sent = self._sent(side, title, self._shuffle_bytes(side, route), shares_of(route), by)
        sent.spread = Distribution([(column,)], (collation,), route)
        return sent

    def _sent(
        self, side: Stream, title: str, moved: float, shares: Shares, by: Partitioning | None
    ) -> Stream:
        """Make a step of a stream, and give the stream that its receivers then have."""
        columns = self._needed(side.references)
        results = ", ".join(map(str, columns)) or "NULL"
        step = Step(
            title, side.select(self._input, results), side.reads, side.inputs, partitioning=by
        )
        shape = self._input.shape
        step.columns = (
            ", ".join(definition(shape, column) for column in columns) or "nothing_needed"
        )
        step.estimated_rows, step.estimated_bytes = side.rows, moved
        self._bytes += moved
        self._work += START_STEP
        names = " and ".join(
            shape.references[reference].label for reference in sorted(side.references)
        )
        reads: dict[str, tuple[TableRead, ...]] = dict.fromkeys(shares, ())
        source = LoopInput(numbered(self._steps, step), frozenset(side.references), side.rows)
        return Stream(names, [source], reads, shares, side.rows, side.references, None, [step])

    def _last_step(self, stream: Stream) -> Step:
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
                min(rows, self._groups() * len(stream.reads)),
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
        numbered(self._steps, step)
        return step

    def _groups(self) -> float:
        """Columns of one table cannot make more groups than it has rows."""
        planner_input = self._input

        def distinct(column: ColumnRef) -> float:
            known = planner_input.column(column, "BINARY")
            return (
                max(known.distinct, 1)
                if known
                else planner_input.rows(planner_input.shape.references[column.reference])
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


def _one_row_a_key(nested: Subquery | None, link: JoinEdge) -> bool:
    """Whether a subquery asks only if the key is there, and an index can tell."""
    return bool(
        nested
        and nested.any_row
        and nested.columns == [link.target]
        and leads_an_index(nested.reference, link.target.slot, link.collation)
    )
