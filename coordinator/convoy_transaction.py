"""Keeps apart the writes of a convoy's members, within the one transaction that they share."""

from quorlite.coordinator.base_transaction import NEW_CONNECTION
from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.transaction import Deferred, Transaction, lost_locks
from quorlite.coordinator.write_set import Writes


class ConvoyTransaction(Transaction):
    """Runs several members one after another, and commits each at a version of its own."""

    convoy = True

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster, cluster.wall_micros())
        self._members: list[Writes] = []
        # The members' deferred writes, each with its table and the writes that it belongs among.
        self._members_deferred: list[tuple[int, Deferred, Writes]] = []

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
