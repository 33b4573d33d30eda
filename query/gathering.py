"""Filling a scratch database with the rows that a statement needs.

A statement whose every table is reached by key reads those rows from a majority, as a get does.
Any other locks what it will read, takes a snapshot version, and has one replica of each shard
run its fragments at that version.
"""

from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial

from quorlite.protocol import fallbacks, limits
from quorlite.protocol.errors import SnapshotTooOld, SqlError
from quorlite.protocol.fallbacks import Fallback
from quorlite.protocol.items import Item, Values, size_of
from quorlite.protocol.messages import Reason
from quorlite.protocol.operations import Strategy
from quorlite.protocol.runtime import Result
from quorlite.query import explain, planner
from quorlite.query.brief import BRIEF_BYTES, BRIEF_ROWS
from quorlite.query.compiling import Compiled
from quorlite.query.delivering import Courier
from quorlite.query.entries import holders_in
from quorlite.query.execution import Execution, FragmentFailed
from quorlite.query.finishing import Finishing, finishing_of
from quorlite.query.lookups import ByKey, BySpan, lookup_of
from quorlite.query.parameters import Parameters
from quorlite.query.plan import Plan
from quorlite.query.problem import Problem
from quorlite.query.rounds import Rounds
from quorlite.query.schema import Relation
from quorlite.query.scope import Use
from quorlite.query.scratch import REUSABLE_BYTES, Scratch
from quorlite.query.session import Session
from quorlite.query.sites import Sites
from quorlite.query.statistics import Probe, Statistics, column_probe, filter_probe, filters_key
from quorlite.query.transfer import SiteLost
from quorlite.replication.peers import check_some_replica_has_it
from quorlite.replication.progress import ClusterProgress

# A replica that is further behind than this would be slow to catch up for a query.
LAGGING_SECONDS = 4 * limits.REPAIR_SECONDS


@dataclass(frozen=True)
class Knowledge:
    """What this node knows that bears on plans."""

    statistics: Statistics
    progress: ClusterProgress


async def rows_by_key(
    session: Session,
    relation: Relation,
    items: Sequence[Item],
    exclusive: bool,
    most_holders: int | None = None,
) -> dict[Item, Values | None]:
    """The rows that these items are, or that these hidden rows name."""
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


class Gathering:
    def __init__(
        self,
        session: Session,
        knowledge: Knowledge,
        compiled: Compiled,
        parameters: Parameters,
        strategy: Strategy | None = None,
    ) -> None:
        self.plan: Plan | None = None
        self.statistics_bytes = 0
        # The rows that were loaded by key.
        self.loaded: set[Item] = set()
        self._session = session
        self._knowledge = knowledge
        self._compiled = compiled
        self._parameters = parameters
        self._strategy = strategy
        self._uses = compiled.shape.uses
        self._lookups = [lookup_of(use, parameters) for use in self._uses]
        self._by_key = all(isinstance(lookup, ByKey) for lookup in self._lookups)
        self._shards: dict[int, Sequence[int]] = {}
        self._own_writes: dict[int, dict[Item, Values | None]] = {}
        self._alternatives: dict[Strategy, Plan | None] = {}
        self._at = self._size = 0
        # Set once a fragment has failed. Whole tables are then fetched, which is always right.
        self._cautious = False

    async def fill(self, scratch: Scratch) -> None:
        for use, lookup in zip(self._uses, self._lookups, strict=True):
            if isinstance(lookup, BySpan):
                continue
            rows = await rows_by_key(
                self._session, use.relation, lookup.items, self._exclusive(use)
            )
            self._shards[use.number] = sorted({item.shard for item in rows})
            if self._by_key:
                self.loaded.update(rows)
                self._size += sum(map(size_of, rows.values()))
                self._load_rows(scratch, use.relation, [row for row in rows.values() if row])
        if self._by_key:
            return
        await self._prepare_scans(lock=True)
        await self._on_sites(partial(self._fill_from, scratch))

    @property
    def is_small(self) -> bool:
        return self._by_key and len(self.loaded) <= BRIEF_ROWS and self._size < BRIEF_BYTES

    async def foresee(self) -> None:
        """Choose a plan, without locks and without running it."""
        if not self._by_key:
            await self._prepare_scans(lock=False)
            await self._on_sites(lambda ranks: self._choose(self._problem(ranks), ranks))

    def choice(self) -> explain.Choice:
        """Return how the statement gets its rows, for EXPLAIN."""
        if self.plan:
            return explain.Choice(self.plan, self._alternatives)
        gets = []
        for use, lookup in zip(self._uses, self._lookups, strict=True):
            assert isinstance(lookup, ByKey)
            through = f"through {lookup.unique.name}" if lookup.unique else "by primary key"
            shards = explain.counted(len({item.shard for item in lookup.items}), "shard")
            keys = explain.counted(len(lookup.items), "key")
            gets.append(f"get {use.label} {through}: {keys} in {shards}")
        return explain.Choice(gets=gets)

    def _exclusive(self, use: Use) -> bool:
        return self._compiled.statement.for_update or use.relation is self._compiled.target

    @staticmethod
    def _load_rows(scratch: Scratch, relation: Relation, rows: list[Values]) -> None:
        if rows:
            scratch.reusable &= sum(map(size_of, rows)) < REUSABLE_BYTES
            scratch.defer(scratch.load_whole, relation, rows)

    async def _prepare_scans(self, lock: bool) -> None:
        session = self._session
        for use, lookup in zip(self._uses, self._lookups, strict=True):
            if isinstance(lookup, BySpan):
                self._shards[use.number] = sorted({s for _, shards in lookup.spans for s in shards})
            elif use.number not in self._shards and not lookup.unique:
                self._shards[use.number] = sorted({item.shard for item in lookup.items})
            if not self._shards.get(use.number):
                self._shards[use.number] = use.relation.shards[:1]
        narrow = [u for u in self._uses if len(self._shards[u.number]) < len(u.relation.shards)]
        await session.verify({use.relation.table.id: self._shards[use.number][0] for use in narrow})
        # In one order, so that two statements do not deadlock over their tables.
        for use in sorted(self._uses, key=lambda use: use.relation.table.id):
            lookup = self._lookups[use.number]
            for span, shards in lookup.spans if lock and isinstance(lookup, BySpan) else ():
                await session.protect(span, shards, self._exclusive(use))
        for table, relation in {u.relation.table.id: u.relation for u in self._uses}.items():
            if writes := session.own_writes(relation):
                self._own_writes[table] = {write.item: write.values for write in writes}
        self._at = await session.version()

    async def _on_sites(self, work: Callable[[dict[str, int]], Awaitable[Result]]) -> Result:
        """Do the work on one replica of each shard, and on others if some of those fail."""
        cluster, reports = self._session.cluster, self._knowledge.progress.reports
        groups = cluster.placement.groups_of(s for shards in self._shards.values() for s in shards)
        failures: dict[str, int] = {}
        too_old: set[str] = set()
        lacking: set[str] = set()
        deadline = None
        while True:
            await cluster.peers.reach(groups, deadline or cluster.peers.deadline())
            ranks = {}
            for node in cluster.peers.up:
                lag = reports[node].lag_seconds if node in reports else None
                ranks[node] = 2 * failures.get(node, 0) + ((lag or 0) > LAGGING_SECONDS)
            try:
                return await work(ranks)
            except FragmentFailed as failure:
                if self._cautious:
                    raise SqlError(f"A node could not read its rows: {failure}") from None
                self._cautious = True
                if failure.malformed:
                    fallbacks.unexpected(Fallback.FRAGMENT, failure)
                else:
                    # Not SQLite's message, which may quote a row.
                    fallbacks.expected(Fallback.FRAGMENT, "a row, or a limit of SQLite's")
            except SiteLost as lost:
                if lost.reason is Reason.TOO_OLD and lost.node in too_old:
                    raise SnapshotTooOld(
                        "This snapshot is older than the history that the cluster keeps "
                        "(history_seconds); start the transaction again."
                    ) from None
                if lost.reason is Reason.TOO_OLD:
                    too_old.add(lost.node)
                if lost.reason is Reason.LOST:
                    lacking.add(lost.node)
                    check_some_replica_has_it(groups, lacking)
                failures[lost.node] = failures.get(lost.node, 0) + 1
                deadline = deadline or cluster.peers.deadline()
                await cluster.peers.pause(deadline)

    def _problem(self, ranks: dict[str, int]) -> Problem:
        context, compiled, cluster = self._session.context, self._compiled, self._session.cluster
        uses = [use for use in self._uses if use.relation.table.id not in context.created]
        slots, unsettled, opaque, changing = {}, set(), set(), set()
        for use in uses:
            table = use.relation.table
            slots[use.number] = compiled.slots[table.id]
            if table.id in self._own_writes or table.id in context.altered:
                slots[use.number] = tuple(range(context.altered.get(table.id, len(table.columns))))
            changed = use.relation is compiled.target and not use.target
            if changed or table.id in self._own_writes:
                unsettled.add(use.number)
            if changed and not compiled.shape.reads_first:
                changing.add(use.number)
            if table.id in context.altered or self._cautious:
                opaque.add(use.number)
        keyed = {
            n: len(lookup.items)
            for n, lookup in enumerate(self._lookups)
            if isinstance(lookup, ByKey)
        }
        sites = Sites(cluster.placement, cluster.peers.name, self._shards, ranks)
        return Problem(
            compiled.shape, uses, slots, sites, self._parameters, unsettled, opaque, keyed, changing
        )

    async def _choose(self, problem: Problem, ranks: dict[str, int]) -> Plan:
        finishing = finishing_of(problem.shape)
        explaining = self._compiled.statement.explain is not None
        if explaining or (self._strategy != "ship" and planner.has_choices(problem, finishing)):
            await self._measure(problem, finishing, ranks, explaining)
        self.plan = planner.choose(problem, finishing, self._strategy)
        if explaining and len(problem.uses) > 1:
            self._alternatives = {
                s: planner.forced_plan(problem, finishing, s) for s in planner.STRATEGIES
            }
        return self.plan

    async def _measure(
        self, problem: Problem, finishing: Finishing | None, ranks: dict[str, int], fully: bool
    ) -> None:
        statistics, cluster = self._knowledge.statistics, self._session.cluster
        # Statistics are of whole tables, which a statement by key must not come to depend on.
        uses = [
            use
            for use in problem.uses
            if use.number not in problem.opaque
            and not any(
                cluster.peers.missing([g]) for g in cluster.placement.groups_of(use.relation.shards)
            )
        ]
        whole: dict[int, Sequence[int]] = {use.number: use.relation.shards for use in uses}
        sites = Sites(cluster.placement, cluster.peers.name, whole, ranks)
        probes: dict[object, Probe] = {}
        for use in uses:
            table = use.relation.table.id
            if known := statistics.of(use.relation):
                problem.statistics[table] = known
            else:
                probes[table] = statistics.table_probe(use, sites, problem.statistics)
        await self._probe(probes.values())
        if planner.is_small(problem) and not fully:
            return
        probes = {}
        for column, collation in planner.columns_to_measure(problem, finishing):
            use = problem.shape.uses[column.use]
            table = use.relation.table.id
            if use.number in whole and not problem.column(column, collation):
                probe = column_probe(use, column.slot, collation, sites, problem.statistics[table])
                probes[table, column.slot, collation] = probe
        for use in uses if fully or len(problem.uses) > 1 else ():
            known = problem.statistics[use.relation.table.id]
            if (
                use.filters
                and use.number not in problem.keyed
                and filters_key(use) not in known.matching
            ):
                probes[use.number] = filter_probe(use, problem.sites, known)
        await self._probe(probes.values())

    async def _probe(self, probes: Collection[Probe]) -> None:
        if not probes:
            return
        heard: list[tuple[str, int, int]] = []
        execution = Execution(
            self._session.cluster, self._at, self._parameters, lambda *writes: heard.append(writes)
        )
        try:
            steps = [probe.step for probe in probes]
            await execution.run(steps, steps)
            for probe in probes:
                probe.record([chunk async for chunk in execution.output(probe.step)])
        finally:
            execution.end()
            self.statistics_bytes += execution.meter.bytes
        for writes in heard:
            self._knowledge.statistics.note_writes(*writes)

    async def _fill_from(self, scratch: Scratch, ranks: dict[str, int]) -> None:
        session = self._session
        scratch.start_over(session.schema)
        problem = self._problem(ranks)
        plan = await self._choose(problem, ranks)
        on_writes = self._knowledge.statistics.note_writes
        new_execution = partial(Execution, session.cluster, self._at, self._parameters, on_writes)
        courier = Courier(session, scratch, self._own_writes, new_execution)
        await courier.deliver(plan.steps, plan.deliveries)
        for relation in {use.relation.table.id: use.relation for use in self._uses}.values():
            written = self._own_writes.get(relation.table.id, {})
            self._load_rows(scratch, relation, [row for row in written.values() if row])
        for walk in plan.walks:
            await Rounds(walk, problem, courier).run()
