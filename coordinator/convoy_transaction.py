"""Keeps apart the writes of a convoy's members, within the one transaction that they share.

It reads uncontended keys from this node's own copy, and saves the round for their locks. That is as
safe as having lost them, since prepare takes the locks and checks the versions that were read.
"""

from quorlite.coordinator.base_transaction import NEW_CONNECTION
from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.contention import Contention
from quorlite.coordinator.transaction import Deferred, Transaction, lost_locks
from quorlite.coordinator.write_set import Writes
from quorlite.protocol.items import Item, Row
from quorlite.protocol.messages import Claim, Peek, Rows


class ConvoyTransaction(Transaction):
    """Runs several members one after another, and commits each at a version of its own."""

    convoy = True

    def __init__(self, cluster: Cluster, contention: Contention, may_peek: bool) -> None:
        super().__init__(cluster, cluster.wall_micros())
        # These were read from this node's copy, without their locks.
        self.peeked: list[Item] = []
        self._contention = contention
        self._may_peek = may_peek
        self._members: list[Writes] = []
        # The members' deferred writes, each with its table and the writes that it belongs among.
        self._members_deferred: list[tuple[int, Deferred, Writes]] = []

    async def _acquire(self, claims: list[Claim], wait: bool) -> list[Row]:
        if self._may_peek and not self._locker and (rows := await self._peek(claims)):
            self.peeked += [claim.item for claim in claims[: len(rows)]]
            return rows
        rounds = self.lock_rounds
        try:
            return await super()._acquire(claims, wait)
        finally:
            # More than one round means that it had to queue for the first key.
            if self.lock_rounds > rounds + 1:
                self._contention.note_wait(claims[0].item)

    async def _peek(self, claims: list[Claim]) -> list[Row] | None:
        """Read a leading run from this node's own copy, if it has every row and sees no rival."""
        peers, group_of = self._cluster.peers, self._cluster.placement.group_of
        items = [claim.item for claim in claims]
        if self._contention.needs_locks(items):
            return None
        if not all(peers.name in group_of[item.shard] for item in items):
            return None
        if not isinstance(answer := await peers.ask(peers.name, Peek(claims)), Rows):
            return None
        if len(rows := [row for row in answer.rows if row]) == len(answer.rows):
            return rows
        self._contention.note_loss(i for i, row in zip(items, answer.rows, strict=False) if not row)
        return None

    def begin_member(self) -> None:
        self.context, self.connection = None, NEW_CONNECTION
        self.save()

    def end_member(self) -> None:
        self._members.append(written := self._writes.since_save())
        if self.deferred:
            self._members_deferred += [(*owed, written) for owed in self.deferred.items()]
            self.deferred = {}

    async def write_deferred_to(self, table: int) -> None:
        if any(table == owed for owed, _, _ in self._members_deferred):
            # Those writes belong to earlier members' versions. Each member then runs alone.
            raise lost_locks()
        await super().write_deferred_to(table)

    async def write_deferred(self) -> None:
        """Make each member's deferred writes at its own version, for the snapshots between."""
        members, self._members_deferred = self._members_deferred, []
        if members:
            await self._lock_for([work for _, work, _ in members])
        for _, work, written in members:
            self.save()
            await work.write(self)
            written.update(self._writes.since_save())

    async def commit(self) -> int:
        """Commit every member, and return the last one's version."""
        assert not (self.deferred or self._members_deferred)
        return await self._finish(self._members)
