"""Deletes the keys, and ends the leases, whose ttl has run out.

Every replica of a key has a timer for it, and they act in turn, so the loss of one costs a moment.
The delete is a transaction that finds the key's deadline unchanged, so a plain put cancels it.
"""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.commit import CommitFailure
from quorlite.coordinator.key_leases import KeyLease
from quorlite.coordinator.proposal import build_proposal
from quorlite.coordinator.requests import Requests
from quorlite.coordinator.snapshot import Snapshot
from quorlite.coordinator.transaction import Transaction
from quorlite.nodes.lock_manager import LockOwner
from quorlite.nodes.locks import LockTable
from quorlite.nodes.losses import RowLost
from quorlite.nodes.store import Store
from quorlite.protocol.calls import Call, Dispatcher
from quorlite.protocol.deadlines import deadline_of, lease_timed_by, timed_item
from quorlite.protocol.errors import QuorliteError, RolledBack
from quorlite.protocol.items import Item, Row, Write
from quorlite.protocol.messages import Backlog, Seen, Timer
from quorlite.replication.placement import Group, covers

TICK_SECONDS = 0.05
# The first replica allows for its timer having started before the writer had its answer.
FIRST_GRACE_SECONDS = 0.02
STAGGER_SECONDS = 0.15
# A replica that is working through a backlog holds the others back for this long after it says so.
BACKLOG_SECONDS = 0.4
STUCK_SECONDS = 1.0
TIMERS_A_TICK = 2000
DELETES_AT_ONCE = 1000
DELETES_A_TRANSACTION = 250
WAITERS_AT_ONCE = 1000
LONG_WAIT_SECONDS, GIVE_WAY_SECONDS = 0.2, 0.5


def _item_of(timer: Timer) -> Item:
    key, shard, _ = timer
    return timed_item(key, shard)


def _is_timed_by(timer: Timer, row: Row) -> bool:
    deadline = deadline_of(row)
    return deadline is not None and deadline.started == timer[2]


class _Expire:
    """Deletes a key or ends a lease under its lock, if it still has this timer.

    Whatever kept it waiting has kept the key's renewals waiting too. So after a long wait it gives
    way once, or a long transaction that reads the key would cost a living holder its lock.
    """

    writes = locks_exclusively = True
    nowait = inserts = False
    reads = True
    busy_seconds: float | None = None

    def __init__(self, cluster: Cluster, timer: Timer, now: Callable[[], float]) -> None:
        self.timer = timer
        name = lease_timed_by(timer[0])
        self._lease = None if name is None else KeyLease(cluster, name)
        self.gave_way = False
        self._now = now
        self.gives_way_after = now() + LONG_WAIT_SECONDS

    def ids_wanted(self) -> None:
        return None

    def claims(self) -> None:
        """Stay out of convoys. One may take no lock, and giving way would then let nobody by."""

    async def run(self, txn: Transaction | Snapshot, room: int) -> bytes:
        assert isinstance(txn, Transaction)
        item = _item_of(self.timer)
        if self._lease:
            await txn.lock(self._lease.claims_to_begin_or_end())
        is_due = _is_timed_by(self.timer, await txn.read(item, exclusive=True))
        self.gave_way = is_due and self._now() > self.gives_way_after
        if is_due and not self.gave_way:
            if self._lease:
                await self._lease.end(txn)
            else:
                txn.write(item, None)
        return b"{}"


class Expiry:
    """Follows this replica's timers, and commits a delete for each key that is due."""

    def __init__(
        self,
        cluster: Cluster,
        requests: Requests,
        store: Store,
        locks: LockTable[LockOwner],
        dispatcher: Dispatcher,
    ) -> None:
        self._cluster = cluster
        self._requests = requests
        self._store = store
        self._timers = store.timers
        self._locks = locks
        self._now = cluster.supervisor.loop.time
        # Each timer whose key is being deleted, with the version that the key had here.
        self._deleting: dict[Timer, int] = {}
        self._waiting: set[Timer] = set()
        self._progressed_at = 0.0
        self._busy_until: dict[str, float] = {}
        dispatcher.handle(Backlog, self._note_backlog)

    async def delete_what_is_due(self) -> None:
        while True:
            await self._timers.until_any()
            await asyncio.sleep(TICK_SECONDS)
            self._timers.save_running_time()
            for timers in self._choose().values():
                for start in range(0, len(timers), DELETES_A_TRANSACTION):
                    some = timers[start : start + DELETES_A_TRANSACTION]
                    self._cluster.supervisor.spawn(self._delete_together(some))
            self._announce_backlog()

    def _note_backlog(self, _: Backlog, call: Call) -> None:
        self._busy_until[call.session.peer] = self._now() + BACKLOG_SECONDS

    def _choose(self) -> dict[Group, list[Timer]]:
        """Choose the overdue timers to act on now, by group.

        The latest come first, so that a backlog, or keys that are stuck, make no others late.
        """
        chosen: dict[Group, list[Timer]] = {}
        name, placement = self._cluster.peers.name, self._cluster.placement
        if len(self._deleting) > DELETES_AT_ONCE // 2 or not self._timers.any_overdue():
            return chosen
        grace = {
            shard: self._grace_seconds(shard) for shard in range(len(placement.catalog.shards))
        }
        shards = [shard for shard, seconds in grace.items() if seconds < math.inf]
        for timer, late in self._timers.overdue(shards, TIMERS_A_TICK):
            if late < grace[timer[1]] or timer in self._waiting or timer in self._deleting:
                continue
            if len(self._deleting) >= DELETES_AT_ONCE:
                break
            group, version = placement.group_of[timer[1]], self._version_timed_by(timer)
            if version is None or name not in group:
                self._timers.stop(timer)
            elif lease_timed_by(timer[0]) is not None:
                self._wait_in_line(timer)
            elif holders := list(self._locks.holders_against(_item_of(timer), True)):
                # One that is prepared is about to let go, and may be this very delete. But a key
                # that has been written since may be a busy counter, which is never free for long.
                if version != timer[2] or not all(lease.commit for lease in holders):
                    self._wait_in_line(timer)
            else:
                if not self._deleting:
                    self._progressed_at = self._now()
                self._deleting[timer] = version
                chosen.setdefault(group, []).append(timer)
        return chosen

    def _version_timed_by(self, timer: Timer) -> int | None:
        """Give the key's version here, if this is still its timer."""
        item, started = _item_of(timer), timer[2]
        # Most keys have not been written since, and their values need not be read.
        if self._store.unchanged_since(Seen(item, started, live=True), throughout=True):
            return started
        # A lost row gets its timer again when it is mended.
        with suppress(RowLost):
            if _is_timed_by(timer, row := self._store.read(item)):
                return row.version
        return None

    def _announce_backlog(self) -> None:
        """Tell the other replicas to hold back while this one works through a backlog.

        They would compete for the same keys, and all would be refused again and again.
        """
        peers, stuck = self._cluster.peers, self._now() > self._progressed_at + STUCK_SECONDS
        if len(self._deleting) >= min(DELETES_A_TRANSACTION, DELETES_AT_ONCE) and not stuck:
            peers.tell(peers.links, Backlog())

    def _grace_seconds(self, shard: int) -> float:
        """Return how late a timer of this shard must be for this node to act on it."""
        peers, placement = self._cluster.peers, self._cluster.placement
        up = [node for node in placement.queue_order[shard] if node in peers.up]
        earlier = up[: up.index(peers.name)] if peers.name in up else []
        in_hand = any(self._now() < self._busy_until.get(node, 0) for node in earlier)
        if in_hand or not covers([placement.council, placement.group_of[shard]], peers.up):
            return math.inf
        return FIRST_GRACE_SECONDS + len(earlier) * STAGGER_SECONDS

    async def _delete_together(self, timers: list[Timer]) -> None:
        """Delete expired keys in one optimistic transaction, and split it if it is refused.

        Prepare refuses them all if any one is locked or has changed.
        """
        cluster = self._cluster
        reads = [Seen(_item_of(timer), self._deleting[timer], live=True) for timer in timers]
        deletes = [Write(seen.item, None) for seen in reads]
        proposal = build_proposal(cluster.placement, next(cluster.txn_ids), reads, deletes)
        outcome: int | CommitFailure = CommitFailure.INTERRUPTED
        with suppress(QuorliteError):
            outcome = await cluster.committer.commit(proposal)
        if outcome is CommitFailure.REFUSED and len(timers) > 1:
            for part in range(min(4, len(timers))):
                cluster.supervisor.spawn(self._delete_together(timers[part::4]))
            return
        for timer in timers:
            del self._deleting[timer]
        if outcome is CommitFailure.REFUSED:
            self._wait_in_line(timers[0])
        elif isinstance(outcome, int):
            for timer in timers:
                self._timers.stop(timer)
            self._progressed_at = self._now()

    def _wait_in_line(self, timer: Timer) -> None:
        """Start deleting one expired key under its lock.

        A key that is always locked would otherwise never expire.
        """
        if len(self._waiting) < WAITERS_AT_ONCE:
            self._waiting.add(timer)
            self._cluster.supervisor.spawn(self._delete_under_lock(timer))

    async def _delete_under_lock(self, timer: Timer) -> None:
        expire = _Expire(self._cluster, timer, self._now)
        with suppress(QuorliteError):
            while True:
                # It keeps its wait from one try to the next.
                with suppress(RolledBack):
                    await self._requests.atomic([expire])
                    if not expire.gave_way:
                        break
                    expire.gives_way_after = math.inf
                    await asyncio.sleep(GIVE_WAY_SECONDS)
            self._timers.stop(timer)
        self._waiting.remove(timer)
