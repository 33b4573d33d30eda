"""Reads the database as of one version, without locks."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from functools import partial

from quorlite.coordinator.base_transaction import BaseTransaction
from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.read_set import ReadSet
from quorlite.protocol.errors import BadRequest
from quorlite.protocol.items import Change, Item, Row, Span
from quorlite.replication.placement import Group


class Snapshot(BaseTransaction):
    """Is a read-only transaction, all of whose reads see the same version."""

    def __init__(self, cluster: Cluster, version: int) -> None:
        super().__init__()
        self.version = version
        # A deferred transaction has one. Whoever uses a row or a range must add it there.
        self.read_set: ReadSet | None = None
        self._cluster = cluster
        self._reads = cluster.reads
        self._fetched: dict[Item, Row] = {}

    @classmethod
    async def take(
        cls, cluster: Cluster, as_of: int | None = None, first: Sequence[Item] = ()
    ) -> "Snapshot":
        """Take a snapshot of the latest version, or of an earlier one.

        The items that it will read `first` may come in the same round.
        """
        council = cluster.council
        if as_of is None:
            version, rows = await cluster.first_reads.snapshot(first)
            snapshot = cls(cluster, version)
            snapshot._fetched = rows
            return snapshot
        # Commits could still be stamped below a version that the clock has not reached.
        if as_of > council.reached and as_of > await council.snapshot():
            raise BadRequest(
                f"This cluster has not reached version {as_of}; use a version or a cursor that it "
                "has given."
            )
        return cls(cluster, as_of)

    async def prefetch(self, items: Sequence[Item]) -> None:
        """Read these items together, in place of the last lot, so that `read` needs no round."""
        if missing := [item for item in items if item not in self._fetched]:
            known = {item: self._fetched[item] for item in items if item in self._fetched}
            self._fetched = known | dict(zip(missing, await self.read_many(missing), strict=True))

    def drop_prefetched(self) -> None:
        self._fetched = {}

    async def read_many(self, items: Sequence[Item]) -> list[Row]:
        fetched = self._fetched
        missing = dict.fromkeys(item for item in items if item not in fetched)
        asked = {item: self._reads.item(item, self.version) for item in missing}
        if asked:
            await asyncio.gather(*asked.values())
        return [asked[item].result() if item in asked else fetched[item] for item in items]

    async def read(self, item: Item) -> Row:
        return self._fetched.get(item) or await self._reads.item(item, self.version)

    def scan(
        self, span: Span, reverse: bool, wanted: int | None, groups: Sequence[Group] = ()
    ) -> AsyncIterator[list[Change]]:
        """Give a span's live rows by pages. `groups` hold the span, if not the cluster's own."""
        ask = partial(self._cluster.peers.quorum, groups=groups or self._cluster.placement.groups)
        return self._reads.span(span, reverse, wanted, self.version, ask)
