"""Rebuilds stale derived data in the background, and makes requests wait for it.

Every node looks for stale tables when it starts, when a peer comes or goes, and when a statement
meets one. It leaves a table to another node for as long as that one advances the cursor. Each
table has a task of its own, so one whose shards are down holds up no other.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.transaction import Transaction
from quorlite.protocol.errors import QuorliteError, Unavailable
from quorlite.protocol.runtime import Result
from quorlite.query.execute.schema_cache import SchemaCache
from quorlite.query.execute.session import EVERY_DATABASE, StaleSchema, StatementSession
from quorlite.query.rebuild.steps import RebuildSteps
from quorlite.query.schema.databases import everything_in
from quorlite.query.schema.model import Relation
from quorlite.query.schema.staleness import (
    RebuildCursor,
    Rebuilding,
    progress_item,
    rebuild_in_words,
)

log = logging.getLogger("quorlite")

# A request waits this long for a rebuild before it fails, and polls this often.
WAIT_SECONDS = 3.0
POLL_SECONDS = 0.02
# A cursor that has not moved for this long is taken over, and a step that failed is tried again.
STALL_SECONDS = 0.5
# A step holds the schema's lock while it waits for a table's users. Other tables need it too.
SCHEMA_STEP_SECONDS = 2.0
# Each page in hand has its rows, entries and groups in memory.
PAGES_AT_ONCE = 4
# A page is bounded by its rows. What they lead to must fit, whatever the limits of users.
_UNLIMITED = {"transaction_rows": 2**62, "transaction_bytes": 2**62}


class Rebuilder:
    """Runs this node's rebuilds, with one task for each stale table."""

    def __init__(self, cluster: Cluster, schemas: SchemaCache, steps: RebuildSteps) -> None:
        self._cluster = replace(cluster, limits=cluster.limits.model_copy(update=_UNLIMITED))
        self._schemas = schemas
        self.steps = steps
        self._now = cluster.supervisor.loop.time
        self._under_way: set[int] = set()
        self._pages = asyncio.Semaphore(PAGES_AT_ONCE)
        # These tables' rebuilds are waiting to begin or end, and can share one change of schema.
        self._awaiting_schema_change: dict[int, None] = {}
        self._schema_change_lock = asyncio.Lock()
        self._due = asyncio.Event()
        self._reindexing = self._started = False
        cluster.peers.on_change.append(self._due.set)

    async def run(self) -> None:
        """Look for stale tables whenever that is due, until the node stops."""
        self._started = True
        self._due.set()
        while await self._due.wait():
            self._due.clear()
            try:
                await self._schemas.current()
            except QuorliteError:
                self._due.set()
                await asyncio.sleep(STALL_SECONDS)
            self.start_rebuilds()

    def start_rebuilds(self) -> None:
        """Start a task for each table that is stale or outdated, and has none yet."""
        schema = everything_in(self._schemas.latest)
        for table in (*schema.stale, *schema.outdated):
            if self._started and table not in self._under_way:
                self._under_way.add(table)
                self._cluster.supervisor.spawn(self._rebuild(table))

    def expect_revision(self, revision: int) -> None:
        """Read the schema again, unless this node has it at this revision or a later one."""
        if revision > self._schemas.latest.revision:
            self._due.set()

    def expect_reindex(self) -> None:
        """Look again as soon as the transaction that now holds the schema's lock has ended."""

        async def watch_lock() -> None:
            while True:
                with suppress(QuorliteError):
                    await self._in_transaction(lambda session: session.hold_schema(), commit=False)
                    break
                await asyncio.sleep(POLL_SECONDS)
            self._reindexing = False
            self._due.set()

        if not self._reindexing:
            self._reindexing = True
            self._cluster.supervisor.spawn(watch_lock())

    async def wait_for(self, base: Relation, deadline: float | None = None) -> None:
        """Wait until a table is no longer stale. At the deadline, raise with its progress."""
        deadline = deadline or self.deadline()
        while base.table.id in everything_in(await self._schemas.current()).stale:
            self.start_rebuilds()
            if self._now() >= deadline:
                progress = await self._progress(base.table.id)
                raise Unavailable(
                    f"{rebuild_in_words(base.name, progress)} Nothing was written; try again."
                )
            await asyncio.sleep(POLL_SECONDS)

    def deadline(self) -> float:
        return self._now() + WAIT_SECONDS

    async def patiently(self, request: Callable[[], Awaitable[Result]], repeatable: bool) -> Result:
        """Serve a request, and if it meets a rebuild, wait for that and serve it again.

        The request has released its locks by then, so it does not hold the rebuild up.
        """
        deadline, met = None, None
        while True:
            try:
                return await request()
            except Rebuilding as rebuilding:
                deadline = deadline or self.deadline()
                await self.wait_for(rebuilding.base, deadline)
                # A request that names its snapshot would meet the same schema for ever.
                if not repeatable or rebuilding.revision == met or self._now() >= deadline:
                    raise
                met = rebuilding.revision

    async def _rebuild(self, table: int) -> None:
        """Advance one table's rebuild until it ends, unless another node is advancing it."""
        peers, seen = self._cluster.peers, None
        while base := self._awaiting_rebuild(table):
            try:
                await peers.reach(self._cluster.placement.groups_of(base.shards), peers.deadline())
                progress = await self._progress(table) if base.is_being_built else None
                if progress and progress != seen and progress.worker in peers.up - {peers.name}:
                    seen = progress
                    await asyncio.sleep(STALL_SECONDS)
                elif progress and progress.next_key is not None:
                    await self._page(table)
                    continue
                else:
                    await self._begin_or_end(table)
                await self._schemas.current()
            except StaleSchema:
                self._due.set()
                await asyncio.sleep(POLL_SECONDS)
            except (QuorliteError, TimeoutError) as failure:
                cause = getattr(failure, "code", "the table is in use")
                log.info("a rebuild must wait", extra={"table": base.name, "cause": cause})
                self._due.set()
                await asyncio.sleep(STALL_SECONDS)
        self._under_way.remove(table)
        self.start_rebuilds()

    def _awaiting_rebuild(self, table: int) -> Relation | None:
        schema = everything_in(self._schemas.latest)
        return schema.stale.get(table, schema.outdated.get(table))

    async def _page(self, table: int) -> None:
        async def step(session: StatementSession) -> dict[int, str]:
            base = session.schema.stale.get(table)
            return await self.steps.page(session, base) if base and base.is_being_built else {}

        async with self._pages:
            reasons = await self._in_transaction(step)
        if reasons:
            async with asyncio.timeout(SCHEMA_STEP_SECONDS):
                await self._in_transaction(partial(self.steps.disable, reasons=reasons))
            await self._schemas.current()

    async def _begin_or_end(self, table: int) -> None:
        """Begin or end a table's rebuild, in one change of schema with any others that wait."""
        self._awaiting_schema_change[table] = None
        async with self._schema_change_lock:
            if table not in self._awaiting_schema_change:
                return
            tables, self._awaiting_schema_change = list(self._awaiting_schema_change), {}
            try:
                await self._change_schema(tables)
            except (QuorliteError, TimeoutError):
                if len(tables) == 1:
                    raise
                # One of them may be what is in the way, so each tries alone.
                for each in tables:
                    with suppress(QuorliteError, TimeoutError):
                        await self._change_schema([each])

    async def _change_schema(self, tables: Collection[int]) -> None:
        async def step(session: StatementSession) -> None:
            async with asyncio.timeout(SCHEMA_STEP_SECONDS):
                await self.steps.begin_or_end(session, tables)

        await self._in_transaction(step)

    async def _progress(self, table: int) -> RebuildCursor | None:
        return RebuildCursor.in_row(await self._cluster.reads.item(progress_item(table)))

    async def _in_transaction(
        self, step: Callable[[StatementSession], Awaitable[Result]], commit: bool = True
    ) -> Result:
        txn = Transaction(self._cluster, self._cluster.wall_micros())
        try:
            session = StatementSession(self._cluster, self._schemas, txn)
            session.enter(EVERY_DATABASE)
            result = await step(session)
            if commit:
                await txn.commit()
            return result
        finally:
            txn.release()
