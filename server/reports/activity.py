"""Merges every node's transactions, lock waits and deadlocks into one listing."""

from collections import Counter
from collections.abc import Container

from msgspec.structs import asdict

from quorlite.protocol import limits, messages
from quorlite.protocol.answers.cluster import (
    Activity,
    BrokenDeadlock,
    IndexBuild,
    LockWait,
    OpenTransaction,
    WantedLock,
)
from quorlite.protocol.answers.data import StatementProgress
from quorlite.protocol.messages import AskActivity, TxnId, Wait
from quorlite.query.schema.lock_names import LockNames
from quorlite.server.monitoring.monitor import shown_id
from quorlite.server.node import Coordinator


async def activity_of(coordinator: Coordinator) -> Activity:
    answers, unreachable = await coordinator.monitor.ask_all(AskActivity())
    names = LockNames(await coordinator.sql.recent_schema())
    waits = [(node, *wait) for node, answer in answers.items() for wait in answer.waits]
    waiting = {wait.txn for _, _, wait in waits}
    # A transaction that queues at several replicas is still one waiter.
    blocked = {(holder, wait.txn) for _, _, wait in waits for holder in wait.holders}
    blocking = Counter(holder for holder, _ in blocked)
    transactions = [
        _transaction(node, opened, waiting, blocking[opened.txn])
        for node, answer in answers.items()
        for opened in answer.transactions
    ]
    deadlocks = [deadlock for answer in answers.values() for deadlock in answer.deadlocks]
    deadlocks.sort(key=lambda deadlock: deadlock[0])
    return Activity(
        transactions=sorted(transactions, key=lambda each: -each.seconds),
        waits=sorted((_wait(names, *wait) for wait in waits), key=lambda each: -each.seconds),
        unlisted=sum(answer.unlisted for answer in answers.values()),
        deadlocks=[
            BrokenDeadlock(
                seconds_ago=round(seconds, 3),
                victim=shown_id(cycle[0].txn),
                cycle=[_wanted(names, wait) for wait in cycle],
            )
            for seconds, cycle in deadlocks[: limits.RECENT_DEADLOCKS]
        ],
        index_builds=[
            IndexBuild(node, names.of_table(table), StatementProgress("indexing", rows, total))
            for node, answer in answers.items()
            for table, rows, total in answer.index_builds
        ],
        unreachable=unreachable,
    )


def _transaction(
    node: str, opened: messages.OpenTransaction, waiting: Container[TxnId], blocking: int
) -> OpenTransaction:
    listed = OpenTransaction(
        id=shown_id(opened.txn),
        node=node,
        interactive=opened.interactive,
        read_only=opened.read_only,
        state="running",
        seconds=round(opened.seconds, 3),
        idle_seconds=None,
        statement=opened.statement,
        blocking=blocking,
        progress=opened.progress,
    )
    if opened.committing:
        listed.state = "committing"
    elif opened.idle_seconds is not None:
        listed.state, listed.idle_seconds = "idle", round(opened.idle_seconds, 3)
    elif opened.txn in waiting:
        listed.state = "waiting"
    return listed


def _wanted(names: LockNames, wait: Wait) -> WantedLock:
    assert wait.wanted
    return WantedLock(
        transaction=shown_id(wait.txn), lock=names.of(wait.wanted), exclusive=wait.wanted.exclusive
    )


def _wait(names: LockNames, node: str, seconds: float, wait: Wait) -> LockWait:
    return LockWait(
        **asdict(_wanted(names, wait)),
        node=node,
        seconds=round(seconds, 3),
        holders=list(map(shown_id, wait.holders)),
        behind=list(map(shown_id, wait.ahead)),
    )
