"""Answers when any node asks this one what it is doing, or to cancel a transaction."""

import asyncio
import logging
from collections.abc import Callable
from itertools import islice
from typing import Any

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.interactive import InteractiveTransaction, InteractiveTransactions
from quorlite.coordinator.snapshot import Snapshot
from quorlite.nodes.lock_manager import LockManager
from quorlite.nodes.store import Store
from quorlite.protocol import limits
from quorlite.protocol.calls import Dispatcher
from quorlite.protocol.messages import (
    Activity,
    Answer,
    AskActivity,
    AskTraffic,
    Cancellation,
    CancelTransaction,
    OpenTransaction,
    Refusal,
    Request,
    Traffic,
    TxnId,
)
from quorlite.protocol.runtime import Runtime
from quorlite.query.engine import Engine, RunningStatement
from quorlite.server.monitoring import metrics

log = logging.getLogger("quorlite")


def shown_id(txn: TxnId) -> str:
    # A node that is no founder names its transactions `node/directory`, which is long to read.
    origin, boot, number = txn
    return f"{origin.partition('/')[0]}:{boot}:{number}"


def coordinator_of(shown: str) -> str:
    return shown.partition(":")[0]


class Monitor:
    """Reports this node's traffic, transactions and lock waits, and asks the others for theirs."""

    def __init__(
        self,
        cluster: Cluster,
        dispatcher: Dispatcher,
        transactions: InteractiveTransactions,
        sql: Engine,
        lock_manager: LockManager | None,
        store: Store | None,
        runtime: Runtime,
    ) -> None:
        self._peers = cluster.peers
        self._now = cluster.supervisor.loop.time
        self._transactions = transactions
        self._sql = sql
        self._lock_manager = lock_manager
        self._store = store
        self._metrics = metrics.of_this_host.get()
        self._metrics.clock = runtime.workers.clock
        self._answers: dict[type[Request[Any]], Callable[[Any], Any]] = {
            AskActivity: self._activity,
            AskTraffic: self._traffic,
            CancelTransaction: self._cancel,
        }
        for kind in self._answers:
            dispatcher.handle(kind, lambda request, call: call.reply(self._answer(request)))

    @property
    def nodes(self) -> list[str]:
        return sorted({self._peers.name, *self._peers.links})

    async def ask(self, node: str, request: Request[Answer]) -> Answer | None:
        # A node without a vote has no link to itself.
        if node == self._peers.name:
            return self._answer(request)
        answer = await self._peers.ask(node, request)
        return None if isinstance(answer, Refusal) else answer

    async def ask_all(self, request: Request[Answer]) -> tuple[dict[str, Answer], list[str]]:
        """Ask every node, and give the answers and the names of those that gave none."""
        nodes = self.nodes
        given = await asyncio.gather(*[self.ask(node, request) for node in nodes])
        answers = {node: got for node, got in zip(nodes, given, strict=True) if got is not None}
        return answers, [node for node in nodes if node not in answers]

    def _answer(self, request: Request[Answer]) -> Answer:
        answer: Answer = self._answers[type(request)](request)
        return answer

    def _traffic(self, _: AskTraffic) -> Traffic:
        by_route = self._metrics.requests.items()
        requests = {" ".join(route): list(latencies.buckets) for route, latencies in by_route}
        return Traffic(requests, dict(self._metrics.errors), self._now())

    def _activity(self, _: AskActivity) -> Activity:
        now, lock_manager = self._now(), self._lock_manager
        opened, alone = self._transactions.by_token.values(), self._single_requests()
        running = {run.txn: str(run.bound) for run in self._sql.running}
        listed = [
            _interactive(each, running.get(each.txn), now)
            for each in islice(opened, limits.LISTED_ROWS)
        ]
        listed += [_single(run, now) for run in alone[: limits.LISTED_ROWS]]
        unlisted = len(opened) + len(alone) - len(listed)
        if lock_manager is None:
            return Activity(listed, [], unlisted, [], [])
        waits = lock_manager.longest_waits()
        deadlocks = [(now - broken, cycle) for broken, cycle in lock_manager.deadlocks]
        builds = self._store.index_builds()[: limits.LISTED_ROWS] if self._store else []
        unlisted += lock_manager.waiters - len(waits)
        return Activity(listed, waits, unlisted, deadlocks, builds)

    def _single_requests(self) -> list[RunningStatement]:
        interactive = {each.txn for each in self._transactions.by_token.values()}
        # A convoy's statements are brief, and share one id that would name now one, now another.
        return [
            run
            for run in self._sql.running
            if run.txn not in interactive and (isinstance(run.txn, Snapshot) or not run.txn.convoy)
        ]

    def _cancel(self, request: CancelTransaction) -> Cancellation:
        for token, opened in self._transactions.by_token.items():
            if shown_id(opened.id) == request.id:
                if not self._transactions.cancel(token):
                    return Cancellation(found=True, cancelled=False)
                runs = [run for run in self._sql.running if run.txn is opened.txn]
                break
        else:
            runs = [run for run in self._single_requests() if shown_id(run.id) == request.id]
            if not runs:
                return Cancellation(found=False, cancelled=False)
        for run in runs:
            self._sql.stop(run)
        log.warning("a transaction was cancelled", extra={"transaction": request.id})
        return Cancellation(found=True, cancelled=True)


def _interactive(
    opened: InteractiveTransaction, running: str | None, now: float
) -> OpenTransaction:
    return OpenTransaction(
        opened.id,
        interactive=True,
        read_only=opened.read_only,
        committing=opened.committing,
        seconds=now - opened.began,
        idle_seconds=None if opened.idle_since is None else now - opened.idle_since,
        statement=running or opened.latest,
        progress=opened.txn.progress.shown(),
    )


def _single(run: RunningStatement, now: float) -> OpenTransaction:
    return OpenTransaction(
        run.id,
        interactive=False,
        read_only=isinstance(run.txn, Snapshot),
        committing=False,
        seconds=now - run.began,
        idle_seconds=None,
        statement=str(run.bound),
        progress=run.txn.progress.shown(),
    )
