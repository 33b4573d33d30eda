"""Fills a scratch database with the rows that a statement needs, by key or in bulk.

A statement whose every table is reached by key reads those rows from a majority, as a get does.
A bulk plan locks the tables that it will read, takes a snapshot version, and has one replica of
each shard run its fragments at that version. `search_choice` says when neither is used.
"""

from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from quorlite.protocol import fallbacks, limits
from quorlite.protocol.answers.plan import RejectedPlan, Strategy
from quorlite.protocol.errors import SnapshotTooOld, SqlError
from quorlite.protocol.fallbacks import Fallback
from quorlite.protocol.items import Item, Values, size_of
from quorlite.protocol.messages import Reason
from quorlite.protocol.runtime import Result
from quorlite.query.analysis.access_paths import ByKey, BySpan
from quorlite.query.analysis.compile import CompiledStatement
from quorlite.query.analysis.inline import INLINE_BYTES, INLINE_ROWS
from quorlite.query.analysis.scope import TableReference
from quorlite.query.analysis.wholesale import written_for_each_row
from quorlite.query.execute.loader import StepLoader
from quorlite.query.execute.recursion import RecursionExecutor
from quorlite.query.execute.session import StatementSession
from quorlite.query.execute.steps import FragmentFailed, StepExecutor
from quorlite.query.execute.transfer import SiteLost
from quorlite.query.execute.unique_entries import holders_in
from quorlite.query.parse.parameters import Parameters
from quorlite.query.planner import choose as planner
from quorlite.query.planner import explain
from quorlite.query.planner.inputs import PlannerInput
from quorlite.query.planner.plan import Plan
from quorlite.query.planner.rejections import rejected_plans
from quorlite.query.planner.replica_choice import ReplicaChoice
from quorlite.query.planner.split_select import FinalStage, final_stage_of
from quorlite.query.planner.statistics import (
    Probe,
    Statistics,
    column_probe,
    filter_probe,
    filters_key,
    size_probe,
)
from quorlite.query.schema.errors import no_temporary_room
from quorlite.query.schema.model import Relation
from quorlite.query.scratch.database import REUSABLE_BYTES, ScratchDatabase
from quorlite.replication.peers import Failover
from quorlite.replication.progress import ClusterProgress

# A replica that is further behind than this would be slow to catch up for a query.
LAGGING_SECONDS = 4 * limits.REPAIR_SECONDS


@dataclass(frozen=True)
class PlannerContext:
    """Holds what this node knows that bears on plans: statistics, and how far replicas lag."""

    statistics: Statistics
    progress: ClusterProgress


async def rows_by_key(
    session: StatementSession,
    relation: Relation,
    items: Sequence[Item],
    exclusive: bool,
    most_holders: int | None = None,
) -> dict[Item, Values | None]:
    """Read rows by primary key, or through the unique entries that name them.

    `most_holders` limits how many rows are read for an entry that names several.
    """
    rows: dict[Item, Values | None] = {}
    named = []
    for item, values in zip(items, await session.read(relation, items, exclusive), strict=True):
        if item.table == relation.table.id:
            rows[item] = values
        else:
            named += holders_in(relation, values)[:most_holders]
    if named:
        rows.update(zip(named, await session.read(relation, named, exclusive), strict=True))
    return rows


class RowFetcher:
    """Gets one statement's rows into its scratch database, by key or by running a plan."""

    def __init__(
        self,
        session: StatementSession,
        planner_context: PlannerContext,
        compiled: CompiledStatement,
        parameters: Parameters,
        strategy: Strategy | None = None,
    ) -> None:
        self.plan: Plan | None = None
        self.statistics_bytes = 0
        # These rows were loaded by key.
        self.loaded: set[Item] = set()
        self._session = session
        self._planner_context = planner_context
        self._compiled = compiled
        self._parameters = parameters
        self._strategy = None if strategy == "index" else strategy
        self._references = compiled.shape.references
        self._lookups = [path.lookup(parameters) for path in compiled.recipe.paths]
        self.by_key = compiled.recipe.is_by_key
        self._shards: dict[int, Sequence[int]] = {}
        self._own_writes: dict[int, dict[Item, Values | None]] = {}
        self._rejected: list[RejectedPlan] = []
        self._at = self._size = 0
        # The plan that an estimate made is used again, if it was for the same replicas and shards.
        self._estimated_for: object = None
        # Once a fragment has failed, whole tables are fetched, which is always right.
        self._fetches_whole_tables = False

    async def fill(self, scratch: ScratchDatabase) -> None:
        """Load every row that the statement needs. A transaction locks them first."""
        for reference, lookup in zip(self._references, self._lookups, strict=True):
            if isinstance(lookup, BySpan):
                continue
            rows = await rows_by_key(
                self._session, reference.relation, lookup.items, self._exclusive(reference)
            )
            if self.by_key:
                self.loaded.update(rows)
                self._load_rows(scratch, reference.relation, rows.values())
            else:
                self._shards[reference.number] = sorted({item.shard for item in rows})
        if self.by_key:
            return
        await self._prepare_scans(lock=True)
        await self._with_failover(partial(self._fill_from, scratch))

    @property
    def is_small(self) -> bool:
        """Whether so little was loaded that the statement can run on the event loop."""
        return self.by_key and len(self.loaded) <= INLINE_ROWS and self._size < INLINE_BYTES

    async def plan_only(self) -> None:
        """Choose a plan, without locks and without running it."""
        if not self.by_key:
            await self._prepare_scans(lock=False)
            await self._with_failover(lambda ranks: self._choose(self._planner_input(ranks), ranks))

    def known_rows_in(self, tables: Collection[int]) -> int:
        """Return the rows of those of these tables that have been measured."""
        relations = (each for each in self._compiled.relations if each.table.id in tables)
        measured = map(self._planner_context.statistics.of, relations)
        return sum(known.rows for known in measured if known)

    async def estimate_copied_rows(self) -> float:
        """Choose a plan, and return how many of the tables' own rows it would copy to this node."""
        if self.plan is None:
            await self._prepare_scans(lock=False)
            await self._with_failover(
                lambda ranks: self._choose(self._planner_input(ranks), ranks, measure=True)
            )
        assert self.plan
        deliveries = [] if self.plan.final_sql else self.plan.deliveries
        return sum(delivery.step.estimated_rows for delivery in deliveries)

    async def is_sure_to_outgrow(self, most_rows: int, most_bytes: int) -> bool:
        """Say whether a write has more rows than fit, as far as a count without locks can tell.

        It then need not load them to find out, nor lock its table against readers.
        """
        context, reference = self._session.context, written_for_each_row(self._compiled)
        if reference is None or self.by_key:
            return False
        table, counts = reference.relation.table.id, [0, 0]
        if table in context.created or table in context.altered:
            return False
        known = self._planner_context.statistics.of(reference.relation)
        rows, width = (2 * known.rows, sum(known.widths.values())) if known else (most_rows, 0)
        if rows < most_rows and rows * width < most_bytes:
            return False
        slots = () if self._compiled.statement.verb == "DELETE" else self._compiled.slots[table]

        def record(rows: int, size: int) -> None:
            counts[:] = rows, size

        async def count(ranks: dict[str, int]) -> None:
            if not self._fetches_whole_tables:
                sites = self._planner_input(ranks).sites
                await self._probe([size_probe(reference, slots, sites, most_rows + 1, record)])

        await self._prepare_scans(lock=False)
        await self._with_failover(count)
        return counts[0] > most_rows or counts[1] > most_bytes

    def choice(self) -> explain.Choice:
        """Return how the statement gets its rows, for EXPLAIN."""
        if self.plan:
            return explain.Choice(self.plan, self._rejected)
        gets = []
        for reference, lookup in zip(self._references, self._lookups, strict=True):
            assert isinstance(lookup, ByKey)
            through = f"through {lookup.unique.name}" if lookup.unique else "by primary key"
            shards = explain.counted(len({item.shard for item in lookup.items}), "shard")
            keys = explain.counted(len(lookup.items), "key")
            gets.append(f"get {reference.label} {through}: {keys} in {shards}")
        return explain.Choice(gets=gets)

    def _exclusive(self, reference: TableReference) -> bool:
        return reference.relation.table.id in self._compiled.exclusive

    def _load_rows(
        self, scratch: ScratchDatabase, relation: Relation, rows: Iterable[Values | None]
    ) -> None:
        if live := list(filter(None, rows)):
            self._size += (size := sum(map(size_of, live)))
            scratch.reusable &= size < REUSABLE_BYTES
            scratch.defer(scratch.load_whole, relation, live)

    async def _prepare_scans(self, lock: bool) -> None:
        """Find each table's shards, check the schema, lock the spans, and then take a version."""
        session = self._session
        for reference, lookup in zip(self._references, self._lookups, strict=True):
            if isinstance(lookup, BySpan):
                self._shards[reference.number] = sorted(
                    {s for _, shards in lookup.spans for s in shards}
                )
            elif reference.number not in self._shards and not lookup.unique:
                self._shards[reference.number] = sorted({item.shard for item in lookup.items})
            if not self._shards.get(reference.number):
                self._shards[reference.number] = reference.relation.shards[:1]
        narrow = [
            each
            for each in self._references
            if len(self._shards[each.number]) < len(each.relation.shards)
        ]
        await session.verify(
            {reference.relation.table.id: self._shards[reference.number][0] for reference in narrow}
        )
        # Tables are locked in one order, so that two statements do not deadlock over their tables.
        for reference in sorted(
            self._references, key=lambda reference: reference.relation.table.id
        ):
            lookup = self._lookups[reference.number]
            for span, shards in lookup.spans if lock and isinstance(lookup, BySpan) else ():
                wait = span.table not in self._compiled.nowait
                await session.lock_span(span, shards, self._exclusive(reference), wait)
        for table, relation in {
            each.relation.table.id: each.relation for each in self._references
        }.items():
            if writes := session.own_writes(relation):
                self._own_writes[table] = {write.item: write.values for write in writes}
        self._at = await session.version()

    async def _with_failover(self, work: Callable[[dict[str, int]], Awaitable[Result]]) -> Result:
        """Do the work on one replica of each shard, and on others if some of those fail.

        The work is given a rank for each node that is up, and prefers the lowest.
        """
        cluster, reports = self._session.cluster, self._planner_context.progress.reports
        groups = cluster.placement.groups_of(s for shards in self._shards.values() for s in shards)
        failover = Failover(cluster.peers, groups)
        while True:
            await failover.reach()
            ranks = {}
            for node in cluster.peers.up:
                lag = reports[node].lag_seconds if node in reports else None
                ranks[node] = 2 * failover.failures[node] + ((lag or 0) > LAGGING_SECONDS)
            began = cluster.supervisor.loop.time()
            try:
                return await work(ranks)
            except FragmentFailed as failure:
                if self._fetches_whole_tables and failure.lacks_room:
                    raise no_temporary_room(failure) from None
                if self._fetches_whole_tables:
                    raise SqlError(f"A node could not read its rows: {failure}") from None
                self._fetches_whole_tables = True
                if failure.malformed:
                    fallbacks.unexpected(Fallback.FRAGMENT, failure)
                else:
                    # SQLite's message is not logged, since it may quote a row.
                    fallbacks.expected(Fallback.FRAGMENT, "a row, or a limit of SQLite's")
            except SiteLost as lost:
                if lost.reason is Reason.TOO_OLD and lost.node in failover.too_old:
                    raise SnapshotTooOld(
                        "This snapshot is older than the history that the cluster keeps "
                        "(history_seconds); start the transaction again."
                    ) from None
                was_long = cluster.supervisor.loop.time() - began > LAGGING_SECONDS
                if was_long and lost.reason is Reason.UNREACHABLE:
                    failover.renew()
                failover.note(lost.node, lost.reason)
                await failover.pause()

    def _planner_input(self, ranks: dict[str, int]) -> PlannerInput:
        context, compiled, cluster = self._session.context, self._compiled, self._session.cluster
        references = [
            reference
            for reference in self._references
            if reference.relation.table.id not in context.created
        ]
        slots, unsettled, opaque, changing = {}, set(), set(), set()
        written = {relation.table.id for relation in compiled.effects.written}
        for reference in references:
            table = reference.relation.table
            slots[reference.number] = compiled.slots[table.id]
            if table.id in self._own_writes or table.id in context.altered:
                slots[reference.number] = tuple(
                    range(context.altered.get(table.id, len(table.columns)))
                )
            changed = table.id in written and not reference.target
            if changed or table.id in self._own_writes:
                unsettled.add(reference.number)
            if changed and not compiled.shape.reads_first:
                changing.add(reference.number)
            if table.id in context.altered or self._fetches_whole_tables:
                opaque.add(reference.number)
        keyed = {
            n: len(lookup.items)
            for n, lookup in enumerate(self._lookups)
            if isinstance(lookup, ByKey)
        }
        sites = ReplicaChoice(cluster.placement, cluster.peers.name, self._shards, ranks)
        return PlannerInput(
            compiled.shape,
            references,
            slots,
            sites,
            self._parameters,
            unsettled,
            opaque,
            keyed,
            changing,
        )

    async def _choose(
        self, planner_input: PlannerInput, ranks: dict[str, int], measure: bool = False
    ) -> Plan:
        circumstances = (ranks, dict(self._shards), self._fetches_whole_tables)
        estimated_for, self._estimated_for = self._estimated_for, measure and circumstances
        if self.plan and estimated_for == circumstances and not self.plan.recursion_plans:
            return self.plan
        final_stage = final_stage_of(planner_input.shape)
        explaining = self._compiled.statement.explain is not None
        has_choices = self._strategy != "ship" and planner.has_choices(planner_input, final_stage)
        if explaining or measure or has_choices:
            fully = explaining or (measure and len(planner_input.references) == 1)
            await self._gather_statistics(planner_input, final_stage, ranks, fully)
        self.plan = planner.choose(planner_input, final_stage, self._strategy)
        if explaining:
            self._rejected = rejected_plans(planner_input, final_stage, self._strategy, self.plan)
        return self.plan

    async def _gather_statistics(
        self,
        planner_input: PlannerInput,
        final_stage: FinalStage | None,
        ranks: dict[str, int],
        fully: bool,
    ) -> None:
        """Measure the tables, columns and filters for which the planner has no statistics."""
        statistics, cluster = self._planner_context.statistics, self._session.cluster
        # Statistics are of whole tables, which a statement by key must not come to depend on.
        references = [
            reference
            for reference in planner_input.references
            if reference.number not in planner_input.opaque
            and not any(
                cluster.peers.missing([g])
                for g in cluster.placement.groups_of(reference.relation.shards)
            )
        ]
        whole: dict[int, Sequence[int]] = {
            reference.number: reference.relation.shards for reference in references
        }
        sites = ReplicaChoice(cluster.placement, cluster.peers.name, whole, ranks)
        probes: dict[object, Probe] = {}
        for reference in references:
            table = reference.relation.table.id
            if known := statistics.of(reference.relation):
                planner_input.statistics[table] = known
            else:
                probes[table] = statistics.table_probe(reference, sites, planner_input.statistics)
        await self._probe(probes.values())
        if planner.is_small(planner_input) and not fully:
            return
        probes = {}
        for column, collation in planner.columns_to_measure(planner_input, final_stage):
            reference = planner_input.shape.references[column.reference]
            table = reference.relation.table.id
            if reference.number in whole and not planner_input.column(column, collation):
                probe = column_probe(
                    reference, column.slot, collation, sites, planner_input.statistics[table]
                )
                probes[table, column.slot, collation] = probe
        for reference in references if fully or len(planner_input.references) > 1 else ():
            known = planner_input.statistics[reference.relation.table.id]
            if (
                reference.filters
                and reference.number not in planner_input.keyed
                and filters_key(reference) not in known.matching
            ):
                probes[reference.number] = filter_probe(reference, planner_input.sites, known)
        await self._probe(probes.values())

    async def _probe(self, probes: Collection[Probe]) -> None:
        if not probes:
            return
        write_counts: list[tuple[str, int, int]] = []
        execution = StepExecutor(
            self._session.cluster,
            self._at,
            self._parameters,
            lambda *writes: write_counts.append(writes),
        )
        try:
            steps = [probe.step for probe in probes]
            await execution.run(steps, steps)
            for probe in probes:
                probe.record([chunk async for chunk in execution.output(probe.step)])
        finally:
            execution.end()
            self.statistics_bytes += execution.meter.bytes
            self._session.rounds += execution.meter.rounds
        for writes in write_counts:
            self._planner_context.statistics.note_writes(*writes)

    async def _fill_from(self, scratch: ScratchDatabase, ranks: dict[str, int]) -> None:
        """Choose a plan for the replicas as they are ranked, run it, and load its rows."""
        session = self._session
        scratch.start_over(session.schema)
        planner_input = self._planner_input(ranks)
        plan = await self._choose(planner_input, ranks)
        on_writes = self._planner_context.statistics.note_writes
        new_execution = partial(
            StepExecutor, session.cluster, self._at, self._parameters, on_writes
        )
        loader = StepLoader(session, scratch, self._own_writes, new_execution)
        await loader.deliver(plan.steps, plan.deliveries)
        for relation in {
            reference.relation.table.id: reference.relation for reference in self._references
        }.values():
            written = self._own_writes.get(relation.table.id, {})
            self._load_rows(scratch, relation, written.values())
        for recursion_plan in plan.recursion_plans:
            await RecursionExecutor(recursion_plan, planner_input, loader).run()
