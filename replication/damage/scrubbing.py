"""Looks for damage in data that nobody is reading, in the background or when asked."""

import asyncio
import logging
from contextlib import suppress

from quorlite.nodes.database import Database
from quorlite.nodes.rewrite import COMPARED, COMPARISON_DUE, HOLDS_REQUESTS
from quorlite.nodes.store import Store
from quorlite.protocol import limits
from quorlite.protocol.calls import Dispatcher
from quorlite.protocol.errors import Unavailable
from quorlite.protocol.items import Item
from quorlite.protocol.messages import Scrub, Scrubbed
from quorlite.protocol.runtime import Disk
from quorlite.replication.council import Council
from quorlite.replication.damage.comparison import BEFORE_ALL, compare_page
from quorlite.replication.peers import Peers
from quorlite.replication.placement import Placement
from quorlite.replication.progress import ClusterProgress

log = logging.getLogger("quorlite")

# With a pause of REPAIR_SECONDS after each slice, that is 2 MiB a second.
PAGES_A_SLICE = 256
# The rest after a pass is this long, and some times as long as the pass.
REST_SECONDS, RESTS_A_PASS = 10, 4
COMPARE_EVERY_SECONDS = 24 * 3600
# Requests wait this long for a comparison that stands still, as for a node that is down. A larger
# database adds about the time that another node may need to upgrade it.
STALL_SECONDS, UPGRADED_PAGES_A_SECOND = 5, 2500
ENDED = -1


class Scrubber:
    """Checks the stored pages, and compares the replicas.

    A damaged page raises, which stops the node until its database is rewritten.
    """

    def __init__(
        self,
        placement: Placement,
        peers: Peers,
        council: Council,
        progress: ClusterProgress,
        dispatcher: Dispatcher,
        disk: Disk,
        database: Database,
        store: Store,
    ) -> None:
        self.passes = 0
        # Damage from before an upgrade would be served, and written on, until it is outvoted.
        self.holds_requests = bool(database.recall(HOLDS_REQUESTS, bool))
        self._progress = progress
        self._placement = placement
        self._peers = peers
        self._council = council
        self._disk = disk
        self._database = database
        self._store = store
        self._now = asyncio.get_running_loop().time
        dispatcher.handle(Scrub, lambda ask, call: call.reply(Scrubbed(self._slice(ask.start))))

    async def check_pages(self) -> None:
        while True:
            began, start = self._now(), self._slice(0)
            while start is not None:
                await asyncio.sleep(limits.REPAIR_SECONDS)
                start = self._slice(start)
            self.passes += 1
            await asyncio.sleep(REST_SECONDS + RESTS_A_PASS * (self._now() - began))

    async def compare_replicas(self) -> None:
        """Compare the replicas at once after an upgrade, and then daily.

        One node does it for all.
        """
        if self._database.recall(COMPARISON_DUE, bool):
            await self._compare_after_upgrade()
        while True:
            await asyncio.sleep(COMPARE_EVERY_SECONDS)
            after: Item | None = BEFORE_ALL
            while after and self._does_the_comparing():
                after = await self._compare_page(after)

    async def discard_damaged_files(self) -> None:
        """Wait until all that this node should hold is here again, and delete what it has kept."""
        catalog, store = self._placement.catalog, self._store
        if catalog.target or self._peers.name in catalog.map.lost:
            return
        while store.losses.any_own or any(
            store.blank(unit[0]) for unit in self._placement.units_on(self._peers.name)
        ):
            await asyncio.sleep(limits.REPAIR_SECONDS)
        await self._database.synced()
        self._disk.discard_damaged()

    def _slice(self, start: int) -> int | None:
        return self._disk.scrub(start, PAGES_A_SLICE)

    async def _compare_after_upgrade(self) -> None:
        database = self._database
        stall_seconds = (
            STALL_SECONDS + database.connection.pragma("page_count") / UPGRADED_PAGES_A_SECOND
        )
        # A sole node has nothing to compare with.
        after = BEFORE_ALL if len(self._placement.catalog.members) > 1 else None
        pages, seen, give_up = 0, 0, self._now() + stall_seconds
        while after:
            reported = [report.compared for report in self._progress.reports.values()]
            if ENDED in reported:
                break
            if sum(reported) != seen:
                seen, give_up = sum(reported), self._now() + stall_seconds
            if self.holds_requests and self._now() > give_up:
                log.warning("the node serves before all replicas could be compared")
                self._release_requests()
            if not self._does_the_comparing():
                await asyncio.sleep(limits.HEARTBEAT_SECONDS)
            elif (last := await self._compare_page(after)) != after:
                after, pages = last, pages + 1
                database.remember(COMPARED, pages)
        database.remember(COMPARED, ENDED)
        database.remember(COMPARISON_DUE, False)
        self._release_requests()

    def _release_requests(self) -> None:
        self.holds_requests = False
        self._database.remember(HOLDS_REQUESTS, False)

    def _does_the_comparing(self) -> bool:
        return self._peers.name == min(self._peers.up)

    async def _compare_page(self, after: Item) -> Item | None:
        """Compare one page and give the place to go on from, the same if a node was not heard."""
        began = self._now()
        if self._peers.up.issuperset(self._placement.catalog.members):
            with suppress(Unavailable):
                page = await compare_page(self._placement, self._peers, self._council, after)
                if not page.unheard:
                    if not self.holds_requests:
                        await asyncio.sleep(RESTS_A_PASS * (self._now() - began))
                    return page.last
        await asyncio.sleep(limits.HEARTBEAT_SECONDS)
        return after
