"""Gets a catalog for a node with an empty directory: from a peer, or by founding a cluster."""

import asyncio
from collections.abc import Awaitable, Callable

from quorlite.protocol import limits
from quorlite.protocol.addresses import is_loopback, split_address
from quorlite.protocol.catalog import Catalog, FoundingConfig, Member
from quorlite.protocol.errors import QuorliteError, StartupError
from quorlite.protocol.messages import Hello
from quorlite.replication.membership.addresses import Addresses
from quorlite.replication.membership.changes import founded


class Founding:
    """Asks a new node's peers for their catalog, and founds a cluster if none of them has one."""

    def __init__(
        self,
        own: Hello,
        addresses: Addresses,
        greet: Callable[[str], Awaitable[Hello | None]],
        note: Callable[[str, str], None],
        may_found: bool,
    ) -> None:
        """`may_found` is false if the database is damaged beyond reading: its cluster had data."""
        self._may_found = may_found
        self._own = own
        self._addresses = addresses
        self._greet = greet
        self._note = note
        self._others = [node for node in own.plan.nodes if node != own.name]
        self._offered: Catalog | None = None
        self.awaited = self._others if may_found and not addresses.find_cluster else []

    def offer(self, catalog: Catalog) -> None:
        """Take a catalog from a peer that called, which this node's config may not list."""
        member = catalog.members.get(self._own.name)
        if member and member.address.peer == self._own.address.peer:
            self._offered = catalog

    async def catalog(self) -> Catalog:
        if self._addresses.find_cluster:
            return await self.ask_the_cluster()
        if not self._others:
            # Until any peer has tried again. Only a host that was off keeps a caller waiting.
            local = is_loopback(split_address(self._own.address.peer)[0])
            await asyncio.sleep(1.5 * limits.REDIAL_SECONDS + (not local) * limits.CONNECT_SECONDS)
        return await self._found(self._own.plan)

    async def ask_the_cluster(self) -> Catalog:
        assert self._addresses.find_cluster
        while True:
            try:
                found = await self._addresses.find_cluster()
            except QuorliteError as failure:
                found = {}
                self._note(self._own.name, f"The cluster to join was not reached: {failure}")
            found.pop(self._own.name, None)
            self._addresses.heard.update(found)
            for peer in found:
                if (hello := await self._greet(peer)) and hello.catalog:
                    return hello.catalog
            await asyncio.sleep(limits.REPAIR_SECONDS)

    async def _found(self, plan: FoundingConfig) -> Catalog:
        # Two equal rounds: in one alone, a peer could have founded a cluster just after it
        # answered, with a directory that was then wiped before its owner was asked.
        previous: dict[str, Member] | None = None
        while True:
            if self._offered:
                return self._offered
            hellos = [self._own]
            for peer in self._others:
                hello = await self._greet(peer)
                if hello and hello.catalog:
                    return hello.catalog
                if hello and hello.plan != plan:
                    differs = "has other nodes, zones, replicas or shards in its config."
                    self._note(peer, f"{peer} {differs}")
                elif hello:
                    hellos.append(hello)
            if not self._may_found:
                self._note(
                    self._own.name,
                    f"The database of {self._own.name} is damaged beyond reading, and no other "
                    "node has answered for its cluster. Start one, or restore a backup into a new "
                    "cluster.",
                )
                await asyncio.sleep(limits.REPAIR_SECONDS)
                continue
            if plan.replicas > len(plan.nodes):
                raise StartupError(
                    f"replicas = {plan.replicas} needs as many nodes, and the config file lists "
                    f"{len(plan.nodes)}. To add this node to a running cluster, use --join URL."
                )
            members = {h.name: Member(h.directory, h.address, founder=True) for h in hellos}
            self.awaited = [peer for peer in self._others if peer not in members]
            if not self.awaited and members == previous:
                return founded(plan, members)
            previous = members
            await asyncio.sleep(limits.HEARTBEAT_SECONDS if self.awaited else 0)
