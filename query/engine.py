"""Parses a node's SQL statements, and runs them within their limits. SQL enters here."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Collection
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.keys import PENDING_MARK
from quorlite.coordinator.locking import BusyTimeout
from quorlite.coordinator.outcome import STATEMENT_FAILURES, PartialViolation
from quorlite.coordinator.snapshot import Snapshot
from quorlite.coordinator.transaction import Transaction, lost_locks
from quorlite.coordinator.transaction_ids import IdsWanted
from quorlite.protocol import limits
from quorlite.protocol.errors import Cancelled, Overloaded, QuorliteError, TooLarge, Unavailable
from quorlite.protocol.messages import Claim, TxnId
from quorlite.protocol.operations import Settings, SqlStatement
from quorlite.protocol.runtime import Runtime
from quorlite.query.analysis.compile import CompiledStatement
from quorlite.query.commands import connection
from quorlite.query.commands.batched import check_batched
from quorlite.query.commands.fixed_pragmas import OwnFile
from quorlite.query.databases.router import (
    Router,
    drops_private,
    has_other_databases,
    needs_routing,
)
from quorlite.query.describing_runner import DescribingRunner
from quorlite.query.execute.fetch import PlannerContext
from quorlite.query.execute.schema_cache import SchemaCache
from quorlite.query.execute.session import StaleSchema, StatementSession, rules_of
from quorlite.query.parse.parameters import Parameters, bind
from quorlite.query.parse.statement import LockWait, Statement, for_update, parse
from quorlite.query.planner.statistics import Statistics
from quorlite.query.rebuild.findings import Findings
from quorlite.query.rebuild.rebuilder import Rebuilder
from quorlite.query.rebuild.steps import RebuildSteps
from quorlite.query.schema.model import Schema
from quorlite.query.schema.staleness import Rebuilding
from quorlite.query.scratch.caches import RecentlyUsed
from quorlite.query.scratch.database import ScratchPool
from quorlite.query.scratch.streaming import ResultStream, StreamSpace
from quorlite.query.services import Services
from quorlite.query.statement_runner import StatementRunner
from quorlite.query.tracking_runner import Provenances, TrackingRunner
from quorlite.query.write.schema_writes import ID_RANGE
from quorlite.query.write.sequences import Sequences
from quorlite.replication.progress import ClusterProgress

log = logging.getLogger("quorlite")

# Each statement cache holds this much SQL. Its tokens take about fifty times as many bytes.
CACHED_CHARACTERS = 400_000
# A longer request is parsed off the event loop.
QUICK_BYTES = 8 * limits.KIB

_wait_of = attrgetter("wait")


class BoundStatement(Struct, eq=False):
    """Pairs a statement with its parameters, as one of a request's operations."""

    engine: "Engine"
    request: SqlStatement
    statement: Statement
    parameters: Parameters
    writes: bool
    locks_exclusively: bool
    nowait: bool
    reads: bool
    busy_seconds: float | None
    # A transaction that is run again gives more time only to a finished bulk statement.
    deadline: float = 0
    # Under `statement_timeout` it is stopped at this time, however it advances.
    cutoff: float = math.inf
    cancelled: bool = False
    bytes_moved: int = 0
    # It is only compiled, for its columns.
    describes: bool = False
    # Whoever is to send its rows sets this, if they need not fit in the answer.
    stream: ResultStream | None = None
    _claims: list[Claim] | None = None

    def __str__(self) -> str:
        """Return the SQL, shortened for listings and logs."""
        text, shown = self.request.sql, limits.SHOWN_SQL_CHARACTERS
        return text if len(text) <= shown else text[:shown] + "..."

    @property
    def inserts(self) -> bool:
        return self.statement.verb in ("INSERT", "REPLACE")

    def ids_wanted(self) -> IdsWanted | None:
        return self.engine.ids_wanted(self)

    def claims(self) -> list[Claim] | None:
        if self._claims is None:
            self._claims = self.engine.claims(self)
        return self._claims

    def run(self, txn: Transaction | Snapshot, room: int) -> Awaitable[bytes]:
        return self.engine.run(self, txn, room)


class RunningStatement(Struct, eq=False):
    """Describes one run of a statement, so that it can be listed and cancelled."""

    bound: BoundStatement
    txn: Transaction | Snapshot
    # This is the transaction's id. A snapshot has none, so a statement in one gets a new id.
    id: TxnId
    began: float
    task: asyncio.Task[Any]
    # Its task has been cancelled, in order to stop it.
    interrupted: bool = False


def _is_short(request: SqlStatement) -> bool:
    return len(request.sql) + len(request.params or b"") < QUICK_BYTES


def _parsed(sql: str, locks: bool) -> Statement:
    return for_update(parse(sql)) if locks else parse(sql)


def _stopped(bound: BoundStatement, seconds: float) -> QuorliteError:
    if bound.cancelled:
        return Cancelled("The statement was cancelled, and its transaction wrote nothing.")
    if bound.deadline == bound.cutoff:
        return TooLarge(
            "The statement ran for longer than its connection allows (statement_timeout). "
            "It was stopped, and its transaction wrote nothing.",
            "statement_timeout",
        )
    return TooLarge(
        f"A statement may run for {seconds:g} s (statement_seconds). "
        "This one was stopped, and its transaction wrote nothing.",
        "statement_seconds",
    )


class Engine:
    """Parses, runs and cancels the SQL statements that this node coordinates."""

    def __init__(
        self,
        cluster: Cluster,
        progress: ClusterProgress,
        runtime: Runtime,
        schemas: SchemaCache,
        own_file: OwnFile,
    ) -> None:
        self._cluster = cluster
        self._workers = runtime.workers
        self._loop = cluster.supervisor.loop
        self._now = self._loop.time
        self._schemas = schemas
        self._parsed: RecentlyUsed[str, Statement] = RecentlyUsed(CACHED_CHARACTERS)
        self._parsed_for_update: RecentlyUsed[str, Statement] = RecentlyUsed(CACHED_CHARACTERS)
        self._provenances: Provenances = RecentlyUsed(CACHED_CHARACTERS)
        self._running: dict[RunningStatement, None] = {}
        # One timer serves every statement's deadline, since hardly any is ever reached.
        self._next_deadline = math.inf
        self.slow_statements = 0
        allowed = cluster.limits
        self.stream_space = StreamSpace(allowed)
        pool = ScratchPool(
            runtime.workers, max(allowed.result_bytes, 4 * allowed.value_bytes, limits.MIB)
        )
        cluster.supervisor.on_stop(pool.close)
        sequences = Sequences(cluster, runtime.random)
        steps = RebuildSteps(pool, sequences, lambda: runtime.random.randrange(*ID_RANGE))
        self.rebuilder = Rebuilder(cluster, self._schemas, steps)
        # Statements on kv check no marker, so only this tells an idle node of its indexes.
        progress.on_report.append(lambda report: self.rebuilder.expect_revision(report.kv_revision))
        self.findings = Findings(cluster, self._schemas, self.rebuilder)
        self._services = Services(
            pool,
            PlannerContext(Statistics(self._now), progress),
            sequences,
            RecentlyUsed(CACHED_CHARACTERS),
            RecentlyUsed(CACHED_CHARACTERS),
            RecentlyUsed(CACHED_CHARACTERS),
            runtime.random,
            self.rebuilder,
            own_file,
        )

    async def parse(self, request: SqlStatement) -> BoundStatement:
        locks = request.settings is not None and request.settings.for_update
        cache = self._parsed_for_update if locks else self._parsed
        statement = cache.get(request.sql)
        if _is_short(request):
            statement = statement or _parsed(request.sql, locks)
            parameters = bind(statement, request.params)
        else:
            statement = statement or await self._workers.start(partial(_parsed, request.sql, locks))
            parameters = await self._workers.start(partial(bind, statement, request.params))
        cache.put(request.sql, statement, len(request.sql))
        nowait = LockWait.NOWAIT in map(_wait_of, statement.locking)
        drops = statement.names_database and drops_private(statement, request.settings)
        return BoundStatement(
            self,
            request,
            statement,
            parameters,
            statement.writes or drops,
            statement.locks_exclusively or drops,
            nowait,
            statement.command is None or statement.command.reads,
            connection.busy_seconds(request.settings),
        )

    async def parse_forwarded(self, request: SqlStatement) -> BoundStatement:
        """Parse a statement, and compile it if it is new here, so that it can join a convoy."""
        bound = await self.parse(request)
        if bound.claims() is None:
            snapshot = await Snapshot.take(self._cluster)
            await self.run(replace(bound, describes=True), snapshot, room=0)
        return bound

    async def description_of(self, sql: str, settings: Settings) -> BoundStatement:
        """Return an operation that gives a statement's columns, and only reads the schema."""
        request = SqlStatement(sql=sql, settings=settings)
        statement = self._parsed.get(sql) or (
            parse(sql) if _is_short(request) else await self._workers.start(lambda: parse(sql))
        )
        self._parsed.put(sql, statement, len(sql))
        return BoundStatement(
            self,
            request,
            statement,
            Parameters([None] * len(statement.parameters)),
            writes=False,
            locks_exclusively=False,
            nowait=False,
            reads=True,
            busy_seconds=None,
            describes=True,
        )

    def claims(self, bound: BoundStatement) -> list[Claim] | None:
        """Return the locks that a statement will need, if known, so that it can join a convoy."""
        if not ((compiled := self._compiled(bound)) and _is_short(bound.request)):
            return None
        if compiled.target and compiled.target.table.id in self._schemas.latest.stale:
            return None
        return compiled.recipe.expected_claims(bound.parameters)

    def ids_wanted(self, bound: BoundStatement) -> IdsWanted | None:
        """Return the automatic ids that an insert will need, if that is known."""
        compiled = self._compiled(bound)
        if compiled and compiled.target and compiled.insertion and compiled.insertion.ids:
            return self._services.sequences.wanted(compiled.target, compiled.insertion.ids)
        return None

    def _compiled(self, bound: BoundStatement) -> CompiledStatement | None:
        if has_other_databases(bound.request.settings):
            return None
        schema = self._schemas.latest
        rules = rules_of(bound.request.settings, schema)
        return self._services.compiled.get((schema, bound.statement, rules))

    @property
    def running(self) -> Collection[RunningStatement]:
        return self._running

    def named(self, name: str) -> list[RunningStatement]:
        """Return the running statements that have this client-given id."""
        return [run for run in self._running if run.bound.request.id == name]

    def stop(self, run: RunningStatement) -> None:
        run.bound.cancelled = True
        self._interrupt(run)

    def _watch_deadline(self, deadline: float) -> None:
        if deadline < self._next_deadline:
            self._next_deadline = deadline
            self._cluster.supervisor.later(deadline - self._now(), self._time_is_up, deadline)

    def _time_is_up(self, deadline: float) -> None:
        """Stop the statements that are due. A write or a stream that advances gets more time."""
        if deadline != self._next_deadline:
            return
        self._next_deadline = math.inf
        seconds = self._cluster.limits.statement_seconds
        for run in self._running:
            bound = run.bound
            has_writes = bound.writes or (isinstance(run.txn, Transaction) and run.txn.has_writes)
            may_go_on = (has_writes or bound.stream) and bound.deadline < bound.cutoff
            if bound.deadline > deadline:
                self._watch_deadline(bound.deadline)
            elif may_go_on and run.txn.progress.earns_more_time(seconds):
                bound.deadline = min(self._now() + seconds, bound.cutoff)
                self._watch_deadline(bound.deadline)
            else:
                self._interrupt(run)

    def _interrupt(self, run: RunningStatement) -> None:
        if not run.interrupted:
            run.interrupted = True
            run.task.cancel()

    async def recent_schema(self) -> Schema:
        """Return a schema for naming tables. It needs no majority, and may be out of date."""
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(limits.HEARTBEAT_SECONDS):
                row = await self._cluster.reads.stale(self._schemas.item)
            await self._schemas.from_row(row)
        return self._schemas.latest

    async def run(self, bound: BoundStatement, txn: Transaction | Snapshot, room: int) -> bytes:
        """Run a statement in a transaction, and return its result as JSON of up to `room` bytes."""
        allowed, now, task = self._cluster.limits, self._now(), asyncio.current_task(self._loop)
        assert task
        if len(self._running) >= allowed.concurrent_statements:
            raise Overloaded(
                f"Node {self._cluster.peers.name} is running {len(self._running):,} statements "
                "(concurrent_statements). Nothing was written; wait and try again."
            )
        bound.deadline = bound.deadline or now + allowed.statement_seconds
        self._watch_deadline(bound.deadline)
        txn_id = txn.id if isinstance(txn, Transaction) else next(self._cluster.txn_ids)
        run, error = RunningStatement(bound, txn, txn_id, now, task), None
        self._running[run], cancellations = None, task.cancelling()
        try:
            try:
                # A transaction that is run again does not undo a cancellation.
                if not bound.cancelled:
                    encoded = await self._on_current_schema(bound, txn, room)
                    if not run.interrupted:
                        if txn.meter:
                            # If its commit is refused, all that bulk work must be done again.
                            bound.deadline = 0
                        return encoded
            except asyncio.CancelledError:
                # Someone else may have cancelled the task too.
                if task.cancelling() > cancellations + run.interrupted or not run.interrupted:
                    raise
            raise _stopped(bound, allowed.statement_seconds)
        except QuorliteError as failure:
            # Only the code is logged, since a message may quote a parameter.
            error = failure.code
            raise
        finally:
            del self._running[run]
            txn.meter = None
            if run.interrupted:
                task.uncancel()
            if (seconds := self._now() - now) >= allowed.slow_statement_seconds:
                self._note_slow(bound, seconds, error)

    def _note_slow(self, bound: BoundStatement, seconds: float, error: str | None) -> None:
        self.slow_statements += 1
        log.warning(
            "slow statement",
            extra={
                "seconds": round(seconds, 3),
                "sql": str(bound),
                "bytes_moved": bound.bytes_moved,
                "error": error,
            },
        )

    def _runner(
        self, bound: BoundStatement, session: StatementSession, room: int
    ) -> StatementRunner:
        services, request, parameters = self._services, bound.request, bound.parameters
        if bound.describes:
            return DescribingRunner(services, session, parameters, None, room)
        if request.report_shown or request.report_overwritten_after is not None:
            return TrackingRunner(
                services, session, parameters, request, room, self._provenances, self._workers
            )
        return StatementRunner(services, session, parameters, request.strategy, room)

    async def _on_current_schema(
        self, bound: BoundStatement, txn: Transaction | Snapshot, room: int
    ) -> bytes:
        """Run a statement, and run it again whenever the cached schema proves out of date."""
        version = b"%d" % txn.version if isinstance(txn, Snapshot) else PENDING_MARK
        rebuild_deadline = None
        settings = connection.begin_statement(txn, bound.request, bound.statement)
        if settings.statement_timeout:
            bound.cutoff = min(bound.cutoff, self._now() + settings.statement_timeout / 1000)
            bound.deadline = min(bound.deadline, bound.cutoff)
            self._watch_deadline(bound.deadline)
        if bound.stream:
            bound.stream.progress = txn.progress
        while True:
            self.rebuilder.start_rebuilds()
            session = StatementSession(self._cluster, self._schemas, txn, settings)
            session.stream = bound.stream
            attempt = self._runner(bound, session, room)
            try:
                statement = bound.statement
                if needs_routing(statement, settings):
                    router = Router(self._services, session, attempt, self._workers, room)
                    result = await router.run(statement, bound.describes)
                    statement = router.resolved or statement
                else:
                    result = await attempt.run(statement)
                if counts := connection.count_write(session, bound.statement):
                    result.total_changes = counts.total_changes
                    if bound.request.separate_rows or bound.request.separate_commit:
                        await check_batched(session, bound.request, statement)
                if bound.stream:
                    bound.stream.keep(result.pages)
                return result.encode(version, session.work)
            except PartialViolation as failure:
                failure.kept = connection.count_kept(session, bound.statement)
                raise
            except BusyTimeout:
                raise
            except StaleSchema:
                if not await session.refresh():
                    raise lost_locks() from None
            except STATEMENT_FAILURES:
                # A missing table may be one that this node has not heard of yet. If it is truly
                # missing, that is a read like any other, and needs its lock.
                if session.verified or not await session.refresh(hold=True):
                    raise
            except Rebuilding as rebuilding:
                if await session.refresh():
                    continue
                # Otherwise the request waits once its transaction has ended.
                if not session.can_wait_for(rebuilding.base):
                    raise
                rebuild_deadline = rebuild_deadline or self.rebuilder.deadline()
                await self.rebuilder.wait_for(rebuilding.base, rebuild_deadline)
            except Unavailable:
                # The table may since have been made anew on other nodes.
                if session.verified or not self._cluster.council.reachable:
                    raise
                if not await session.refresh():
                    raise
            finally:
                bound.bytes_moved = session.bytes_moved
