"""Serves a replica's side of a query: runs fragments, and keeps their output for others to pull.

Any one replica may be stale, and a filter pushed to it would then be silently wrong. So before
its first fragment it catches up through the query's version, in the tables that the query reads.
"""

import asyncio
import re
from dataclasses import dataclass
from functools import partial

import apsw

from quorlite.nodes.checksums import DAMAGE
from quorlite.nodes.losses import LOST, RowLost
from quorlite.nodes.sqlite import SQLITE_FAILURES
from quorlite.nodes.store import Store
from quorlite.protocol.calls import UNREACHABLE, Call, Dispatcher, PeerSession
from quorlite.protocol.errors import SqlError
from quorlite.protocol.fragments import Form, Fragment, FragmentInput, Report
from quorlite.protocol.limits import MIB
from quorlite.protocol.messages import (
    AskSpooled,
    Chunk,
    EndQuery,
    Message,
    Pull,
    Ran,
    Reason,
    Refusal,
    RunFragments,
    Spooled,
    TxnId,
)
from quorlite.protocol.runtime import Runtime
from quorlite.protocol.supervisor import Supervisor
from quorlite.query.execute.transfer import SiteLost, TrafficMeter
from quorlite.query.execute.workspace import Output, Workspace
from quorlite.query.schema.errors import lacks_room
from quorlite.replication.catch_up import CatchUp
from quorlite.replication.peers import Peers

# A final step's first chunk comes with its report, until the reports together have this much.
ANSWER_BYTES = 8 * MIB
# SQLite has one code for these and for wrong SQL. A fragment can be larger than its statement.
_PAST_A_LIMIT = re.compile(r"^(too many |at most |Recursion limit|Expression tree is too large)")


@dataclass
class _Query:
    """Holds a query's state until its coordinator ends it or falls silent."""

    session: PeerSession
    task: asyncio.Task[None] | None = None
    workspace: Workspace | None = None


def _is_invalid_sql(failure: BaseException) -> bool:
    """Tell SQL that is wrong from SQL that has outgrown a limit, or met a node in trouble."""
    return isinstance(failure, apsw.SQLError) and not _PAST_A_LIMIT.search(str(failure))


class FragmentServer:
    """Answers the messages that run, follow, pull and end a query on this node."""

    def __init__(
        self,
        supervisor: Supervisor,
        dispatcher: Dispatcher,
        peers: Peers,
        store: Store,
        catch_up: CatchUp,
        runtime: Runtime,
    ) -> None:
        self.queries: dict[TxnId, _Query] = {}
        self.open_readers = 0
        self._supervisor = supervisor
        self._peers = peers
        self._store = store
        self._catch_up = catch_up
        self._runtime = runtime
        dispatcher.handle(RunFragments, self._start)
        dispatcher.handle(Pull, self._pull)
        dispatcher.handle(AskSpooled, self._measure)
        dispatcher.handle(EndQuery, lambda notice, _: self._end(notice.query))
        dispatcher.on_session_lost.append(self._session_lost)
        dispatcher.sessions_in_use.append(lambda: (each.session for each in self.queries.values()))
        supervisor.on_stop(lambda: self._session_lost(None))

    def _start(self, request: RunFragments, call: Call) -> None:
        if request.shards is not None:
            self.queries[request.query] = _Query(call.session)
        if query := self.queries.get(request.query):
            query.task = self._supervisor.spawn(self._answer(query, request, call))
            # A task that is cancelled before it starts runs no code of its own.
            query.task.add_done_callback(lambda task: task.cancelled() and call.reply(UNREACHABLE))
        else:
            call.reply(UNREACHABLE)

    async def _answer(self, query: _Query, request: RunFragments, call: Call) -> None:
        """Catch up through the query's version, run its fragments, and reply."""
        if request.shards is not None:
            if not await self._catch_up.complete_tables(request.shards, request.at):
                call.reply(Refusal(Reason.BUSY))
                return
            self._store.publish()
        answer: Message
        reads = [read for fragment in request.fragments for read in fragment.reads]
        try:
            for read in reads:
                self._store.check_whole(read.table, read.shards, request.at)
            if query.workspace is None:
                reader = self._runtime.disk.open_reader()
                self.open_readers += 1
                query.workspace = Workspace(reader, self._runtime.workers, request.at)
            answer = Ran(await self._run(query.workspace, request))
        except SiteLost:
            answer = Refusal(Reason.BUSY)
        except RowLost:
            answer = LOST
        except DAMAGE:
            # This stops the node, and its coordinator goes on at another replica.
            raise
        except (*SQLITE_FAILURES, OSError, SqlError) as failure:
            malformed = query.workspace is not None and not query.workspace.compiled
            # A transaction that has lost its locks may still name a table that is gone by now.
            malformed &= all(read.table in self._store.tables for read in reads)
            malformed &= _is_invalid_sql(failure)
            answer = Ran([], str(failure), malformed, lacks_room(failure))
        # This check comes last, since history may be collected at any time until it is read.
        if any(request.at < self._store.horizon[shard] for read in reads for shard in read.shards):
            answer = Refusal(Reason.TOO_OLD)
        call.reply(answer)

    async def _run(self, workspace: Workspace, request: RunFragments) -> list[Report]:
        fragments = request.fragments
        pulled = [await self._receive(workspace, request.query, f) for f in fragments]
        clock = self._runtime.workers.clock

        def evaluate() -> list[float]:
            for fragment in fragments:
                for chunk in fragment.keys:
                    workspace.receive(FragmentInput(fragment.step, 0, (), Form.KEYS, "key"), chunk)
            return workspace.evaluate(fragments, request.parameters, clock)

        seconds = await workspace.run(evaluate)
        reports, room = [], ANSWER_BYTES
        for fragment, sizes, took in zip(fragments, pulled, seconds, strict=True):
            output = workspace.outputs[fragment.step]
            first, last = output.chunk(0, 0) if fragment.final else (None, True)
            if (room := room - len(first or b"")) < 0 and first:
                first, last = None, False
            writes = tuple(self._store.writes[read.table] for read in fragment.reads)
            reports.append(Report(output.rows, int(took * 1e6), sizes, writes, first, not last))
        return reports

    async def _receive(
        self, workspace: Workspace, query: TxnId, fragment: Fragment
    ) -> tuple[int, ...]:
        """Pull a fragment's inputs from the nodes that made them, and return each one's bytes."""
        sizes = []
        for given in fragment.inputs:
            meter = TrafficMeter(self._peers)
            if given.step not in workspace.received:
                workspace.received.add(given.step)
                empty = True
                for site in given.sites:
                    async for chunk in meter.pull(site, query, given.step, given.part):
                        await workspace.run(workspace.receive, given, chunk)
                        empty = False
                if empty:
                    await workspace.run(workspace.receive, given, b"")
            sizes.append(meter.bytes)
        return tuple(sizes)

    def _pull(self, request: Pull, call: Call) -> None:
        output = self._outputs_of(request.query).get(request.step)
        call.reply(Chunk(*output.chunk(request.part, request.number)) if output else UNREACHABLE)

    def _measure(self, request: AskSpooled, call: Call) -> None:
        # They are copied first, since a worker's thread may be adding one.
        outputs = list(self._outputs_of(request.query).values())
        call.reply(Spooled(sum(output.spool.size for output in outputs)))

    def _outputs_of(self, query_id: TxnId) -> dict[int, Output]:
        query = self.queries.get(query_id)
        return query.workspace.outputs if query and query.workspace else {}

    def _end(self, query_id: TxnId) -> None:
        query = self.queries.pop(query_id, None)
        if query and query.task:
            query.task.cancel()
        if query and query.workspace:
            query.workspace.when_idle(partial(self._release, query.workspace))

    def _release(self, workspace: Workspace) -> None:
        self.open_readers -= 1
        self._runtime.disk.close_reader(workspace.connection, workspace.reset())

    def _session_lost(self, session: PeerSession | None) -> None:
        for query_id, query in list(self.queries.items()):
            if session in (None, query.session):
                self._end(query_id)
