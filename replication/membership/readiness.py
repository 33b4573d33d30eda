"""Prepares a node at the start of each epoch, before a move can count on it."""

import asyncio
import math
from collections.abc import Mapping

from quorlite.nodes.database import Database
from quorlite.nodes.participant import Participant
from quorlite.nodes.shedding import drop_rows
from quorlite.nodes.store import Store
from quorlite.protocol import limits
from quorlite.protocol.catalog import Catalog
from quorlite.protocol.messages import AskAcceptorState, AskLosses, CommitId, LossKind, Refusal
from quorlite.replication.acceptor import Acceptor
from quorlite.replication.peers import Peers
from quorlite.replication.placement import Group, has_majority

# A replica that has lost rows asks for them several times within this.
MENDING_SECONDS = 4 * limits.REPAIR_SECONDS


class Readiness:
    """Settles what earlier epochs left, and says when this node is ready for a move."""

    def __init__(self, database: Database, peers: Peers) -> None:
        self.ready = self.has_acceptor_state = False
        self._database = database
        self._peers = peers

    async def get_ready(
        self, catalog: Catalog, participant: Participant, store: Store, held: Mapping[int, bool]
    ) -> None:
        """Wait out the commits that earlier epochs left prepared, then shed what has moved away."""
        while any(prepared.restored for prepared in participant.prepared.values()):
            await asyncio.sleep(limits.HEARTBEAT_SECONDS)
        store.flush()
        occasion = (catalog.members[self._peers.name].directory, catalog.moves_ended)
        if self._database.recall("shed", tuple[str, int]) != occasion:
            if self._peers.name in catalog.map.lost:
                await self._let_peers_mend(catalog)
            await drop_rows(self._database, store, held)
            self._database.remember("shed", occasion)
        await self._database.synced()
        self.ready = True

    async def fetch_acceptor_state(self, member: Acceptor, old_council: Group) -> None:
        """Merge the clocks, floors and registers of a majority of the council that is moving."""
        heard: list[str] = []
        while not has_majority(old_council, heard):
            await asyncio.sleep(limits.HEARTBEAT_SECONDS)
            for node in old_council:
                if node not in heard and await self._merge_from(node, member):
                    heard.append(node)
        await self._database.synced()
        self.has_acceptor_state = True

    async def _let_peers_mend(self, catalog: Catalog) -> None:
        """Wait while others' lost rows grow fewer, since this node may have the only copies."""
        others = [name for name in catalog.members if name != self._peers.name]
        before = math.inf
        # The others are starting again too, in this epoch.
        await asyncio.sleep(limits.REPAIR_SECONDS)
        while True:
            asked = dict.fromkeys(others, AskLosses(0))
            reports = (await self._peers.poll(asked, [(name,) for name in others])).answers
            lost = sum(report.counts.get(LossKind.ROW, 0) for report in reports.values())
            if not 0 < lost < before:
                return
            before = lost
            await asyncio.sleep(MENDING_SECONDS)

    async def _merge_from(self, node: str, member: Acceptor) -> bool:
        after: CommitId = ("", 0, 0)
        while not isinstance(
            state := await self._peers.ask(node, AskAcceptorState(after)), Refusal
        ):
            member.merge(state)
            if len(state.registers) < limits.SLICE_ROWS:
                return True
            after = state.registers[-1][0]
        return False
