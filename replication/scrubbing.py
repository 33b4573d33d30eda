"""Looking for damage in data that nobody is reading, in the background or when asked."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from quorlite.nodes.database import Database
from quorlite.nodes.rewrite import COMPARISON_DUE
from quorlite.nodes.store import Store
from quorlite.protocol import limits
from quorlite.protocol.calls import Dispatcher
from quorlite.protocol.errors import Unavailable
from quorlite.protocol.items import Item
from quorlite.protocol.messages import Scrub, Scrubbed
from quorlite.protocol.runtime import Disk
from quorlite.replication.comparison import BEFORE_ALL, compare_page
from quorlite.replication.council import Council
from quorlite.replication.peers import Peers
from quorlite.replication.placement import Placement

# With a pause of REPAIR_SECONDS after each slice, that is 2 MiB a second.
PAGES_A_SLICE = 256
# The rest after a pass is this long, and some times as long as the pass.
REST_SECONDS, RESTS_A_PASS = 10, 4
COMPARE_EVERY_SECONDS = 24 * 3600


class Scrubber:
    """A damaged page raises, which stops the node until its database is rewritten."""

    def __init__(
        self,
        placement: Placement,
        peers: Peers,
        council: Council,
        dispatcher: Dispatcher,
        disk: Disk,
        database: Database,
        store: Store,
    ) -> None:
        self.passes = 0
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
        """At once after an upgrade, and then daily. One node does it for all."""
        if self._database.recall(COMPARISON_DUE, bool):
            await self._compare_all(lambda: True)
            self._database.remember(COMPARISON_DUE, False)
        while True:
            await asyncio.sleep(COMPARE_EVERY_SECONDS)
            await self._compare_all(lambda: self._peers.name == min(self._peers.up))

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

    async def _compare_all(self, is_own_turn: Callable[[], bool]) -> None:
        after: Item | None = BEFORE_ALL
        while after and is_own_turn():
            began, pause = self._now(), limits.HEARTBEAT_SECONDS
            if self._peers.up.issuperset(self._placement.catalog.members):
                with suppress(Unavailable):
                    page = await compare_page(self._placement, self._peers, self._council, after)
                    if not page.unheard:
                        after, pause = page.last, RESTS_A_PASS * (self._now() - began)
            await asyncio.sleep(pause)
