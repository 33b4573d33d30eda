"""Tells the council which of this coordinator's decisions it may forget.

A replica that is told "forgotten" fetches what a majority has applied, and then drops the commit.
That is safe once the commit can never be chosen, or once a majority of every shard has its writes
on disk. So an absent node does not hold up the collection of decisions.
"""

import asyncio
from collections.abc import Iterable
from itertools import count

from quorlite.protocol import limits
from quorlite.protocol.messages import CommitId, Forget, Refusal, Seal
from quorlite.replication.council import Council
from quorlite.replication.peers import Peers
from quorlite.replication.placement import Group
from quorlite.replication.progress import ClusterProgress


class DecisionCollector:
    """Numbers this coordinator's commits, and announces the floor below which all are settled."""

    def __init__(
        self, coordinator: str, boot: int, peers: Peers, council: Council, progress: ClusterProgress
    ) -> None:
        self._coordinator = coordinator
        self._boot = boot
        self._peers = peers
        self._council = council
        self._progress = progress
        self._numbers = count(1)
        self._latest = 0
        self._undecided: dict[int, None] = {}
        # This boot's last commit on each group, so that an unused one may be down.
        self._newest: dict[Group, int] = {}
        self._earlier_boots_settled = False

    def begin(self) -> CommitId:
        self._latest = next(self._numbers)
        self._undecided[self._latest] = None
        return (self._coordinator, self._boot, self._latest)

    def decided(self, commit: CommitId, version: int, groups: Iterable[Group]) -> None:
        """Record that a commit is decided. `version` is 0 for an abort."""
        del self._undecided[commit[2]]
        for group in groups:
            self._newest[group] = max(version, self._newest.get(group, 0))

    async def forget_this_boot(self) -> None:
        while True:
            floor = next(iter(self._undecided), self._latest + 1) - 1
            await self._until_applied(dict(self._newest))
            # Repeated even when idle, for a member that was away.
            notice = Forget((self._coordinator, self._boot, floor), self._earlier_boots_settled)
            self._peers.tell([m for m in self._council.members if m in self._peers.up], notice)

    async def forget_earlier_boots(self) -> None:
        # Every member must answer. A decision that only an absent one had accepted could still
        # be chosen later, after others had called it forgotten.
        left: dict[CommitId, None] = {}
        for member in self._council.members:
            seal = Seal(self._coordinator, self._boot)
            while isinstance(answer := await self._peers.ask(member, seal), Refusal):
                await asyncio.sleep(limits.REPAIR_SECONDS)
            left.update(dict.fromkeys(answer.commits))
        for commit in left:
            await self._council.resolve(commit)
        await self._until_applied(dict.fromkeys(self._progress.groups(), self._council.reached))
        self._earlier_boots_settled = True

    async def _until_applied(self, versions: dict[Group, int]) -> None:
        """Wait until each group's commits through its version are on a majority's disks."""
        await asyncio.sleep(limits.REPAIR_SECONDS)
        while not self._progress.on_majorities(versions):
            await asyncio.sleep(limits.REPAIR_SECONDS)
