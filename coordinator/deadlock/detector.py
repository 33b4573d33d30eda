"""Detects deadlocks across nodes. Every node reports its lock waits to every council member.

A member that sees a cycle asks the nodes again, and believes only the waits that are still the
same ones: reports from different moments can show a cycle that never existed. A victim is always
waiting for a lock, so it is never a transaction that has begun to commit.
"""

from msgspec.structs import replace

from quorlite.coordinator.deadlock.wait_graph import choose_victims, find_deadlocks
from quorlite.nodes.lock_manager import LockManager
from quorlite.protocol import limits
from quorlite.protocol.calls import Call, Dispatcher
from quorlite.protocol.messages import BreakWait, ListWaits, TxnId, Wait, Waits
from quorlite.protocol.supervisor import Supervisor
from quorlite.replication.council import Council
from quorlite.replication.peers import Peers

# A node repeats its report while anyone waits there, so an older one is from a node that is gone.
REPORT_LIFE_SECONDS = 0.5


class WaitReporter:
    """Sends this replica's lock waits to the council, for as long as there are any."""

    def __init__(
        self, lock_manager: LockManager, peers: Peers, council: Council, supervisor: Supervisor
    ) -> None:
        self._lock_manager = lock_manager
        self._peers = peers
        self._council = council
        self._supervisor = supervisor
        self._scheduled = False
        self._reported_any = False
        lock_manager.on_wait = lambda: self._schedule(limits.WAIT_REPORT_SECONDS)

    def _schedule(self, seconds: float) -> None:
        if not self._scheduled:
            self._scheduled = True
            self._supervisor.later(seconds, self._report)

    def _report(self) -> None:
        self._scheduled = False
        if not self._council.reachable:
            self._lock_manager.turn_waiters_away()
        waits = self._lock_manager.waits()
        if waits or self._reported_any:
            listening = [member for member in self._council.members if member in self._peers.up]
            self._peers.tell(listening, Waits(waits))
        self._reported_any = bool(waits)
        if self._lock_manager.has_waiters:
            self._schedule(limits.WAIT_REPEAT_SECONDS if waits else limits.WAIT_REPORT_SECONDS)


class DeadlockDetector:
    """Looks for cycles in the waits reported to a council member, and breaks those it confirms."""

    def __init__(self, dispatcher: Dispatcher, peers: Peers, supervisor: Supervisor) -> None:
        self._peers = peers
        self._supervisor = supervisor
        self._reports: dict[str, tuple[float, list[Wait]]] = {}
        self._confirming = False
        dispatcher.handle(Waits, self._receive)

    def _receive(self, report: Waits, call: Call) -> None:
        now = self._supervisor.loop.time()
        self._reports[call.session.peer] = (now, report.waits)
        if self._confirming:
            return
        current: dict[TxnId, tuple[str, Wait]] = {}
        for node, (received, waits) in self._reports.items():
            if now - received < REPORT_LIFE_SECONDS:
                for wait in waits:
                    # A transaction waits in one place. Its latest request says where.
                    if wait.txn not in current or current[wait.txn][1].number < wait.number:
                        current[wait.txn] = (node, wait)
        if choose_victims(wait for _, wait in current.values()):
            self._confirming = True
            self._supervisor.spawn(self._confirm(current))

    async def _confirm(self, suspected: dict[TxnId, tuple[str, Wait]]) -> None:
        nodes = sorted({node for node, _ in suspected.values()})
        result = await self._peers.poll(
            dict.fromkeys(nodes, ListWaits()), [], settled=lambda answers: False
        )
        confirmed = []
        for node, answer in result.answers.items():
            self._reports[node] = (self._supervisor.loop.time(), answer.waits)
            for wait in answer.waits:
                place, before = suspected.get(wait.txn, (None, wait))
                if place == node and before.number == wait.number:
                    blockers = {*before.holders, *before.ahead}
                    holders = tuple(txn for txn in wait.holders if txn in blockers)
                    ahead = tuple(txn for txn in wait.ahead if txn in blockers)
                    confirmed.append(replace(wait, holders=holders, ahead=ahead))
        for cycle in find_deadlocks(confirmed):
            txn, number = cycle[0].txn, cycle[0].number
            self._peers.tell([suspected[txn][0]], BreakWait(txn, number, cycle))
        self._confirming = False
