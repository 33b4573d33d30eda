"""Founding a cluster, and keeping a link to every member that may vote.

A member is a name together with the data directory that it joined with. A node that comes back
with another directory, or with an older copy of its own, has forgotten its promises. Nobody
counts its answers, itself included. It can still coordinate, since that needs no memory.
"""

import asyncio
import logging
from dataclasses import dataclass

from quorlite.nodes.database import Database
from quorlite.nodes.identity import Identity
from quorlite.nodes.store import stored_marks
from quorlite.protocol import limits
from quorlite.protocol.calls import Dispatcher, LocalLink, RemoteLink
from quorlite.protocol.catalog import Catalog, Plan
from quorlite.protocol.channel import NOTICE, Channel
from quorlite.protocol.errors import StartupError
from quorlite.protocol.messages import PEER_PROTOCOL, Hello, Message
from quorlite.protocol.runtime import Network
from quorlite.protocol.supervisor import Supervisor, fulfil
from quorlite.replication.peers import Peers
from quorlite.replication.placement import found

log = logging.getLogger("quorlite")

CONNECT_SECONDS = 1.0
REDIAL_SECONDS = 0.25


class OutdatedDirectory(Exception):
    """The node must start again without a vote."""


@dataclass(frozen=True)
class Addresses:
    listen: str
    dial: dict[str, str]


class Membership:
    def __init__(
        self,
        plan: Plan,
        addresses: Addresses,
        identity: Identity,
        database: Database,
        network: Network,
        supervisor: Supervisor,
        dispatcher: Dispatcher,
        peers: Peers,
    ) -> None:
        self.catalog = identity.catalog
        # Why a node has no vote, where more is known than that it does not answer.
        self.problems: dict[str, str] = {}
        self._plan = plan
        self._addresses = addresses
        self._identity = identity
        self._database = database
        self._network = network
        self._supervisor = supervisor
        self._dispatcher = dispatcher
        self._peers = peers
        self._serving = False
        self._channels: list[Channel] = []
        self._redial = {peer: asyncio.Event() for peer in addresses.dial}
        self.awaited = list(addresses.dial)
        supervisor.on_stop(self._close_channels)

    @property
    def voting(self) -> bool:
        return self._identity.catalog is not None and not self._identity.outdated

    async def join(self) -> Catalog:
        """Listen for peers, and return the cluster's catalog as soon as there is one."""
        self._supervisor.on_stop(await self._network.listen(self._addresses.listen, self._accept))
        self._beat()
        catalog = self.catalog or await self._form()
        founded = Plan(tuple(catalog.directories), catalog.replicas, len(catalog.shards))
        if (set(founded.nodes), founded.replicas, founded.shards) != (
            (set(self._plan.nodes), self._plan.replicas, self._plan.shards)
        ):
            raise StartupError(
                f"The cluster has nodes {', '.join(founded.nodes)} with {founded.replicas} "
                f"replicas and {founded.shards} shards; make the config file say the same."
            )
        if not self.catalog and catalog.directories[self._peers.name] == self._identity.directory:
            self._identity.join(catalog)
            await self._database.synced()
        self.catalog = catalog
        if not self.voting:
            self._note(self._peers.name, self._amnesia(self._peers.name))
        return catalog

    def connect(self) -> None:
        """Start taking requests, and making them."""
        self._serving = True
        name = self._peers.name
        if self.voting:
            self._peers.links[name] = LocalLink(name, self._supervisor, self._dispatcher)
        for peer in self._addresses.dial:
            link = self._peers.links[peer] = RemoteLink(self._peers.refresh)
            self._supervisor.spawn(self._keep_linked(peer, link))
        self._peers.refresh()

    async def _form(self) -> Catalog:
        # Two equal rounds: in one alone, a peer could have founded a cluster just after it
        # answered, with a directory that was then wiped before its owner was asked.
        previous: dict[str, str] | None = None
        while True:
            directories = {self._peers.name: self._identity.directory}
            for peer in self._addresses.dial:
                channel, hello = await self._dial(peer)
                channel.close()
                if hello and hello.catalog:
                    return hello.catalog
                if hello and hello.plan != self._plan:
                    self._note(peer, f"{peer} has other nodes, replicas or shards in its config.")
                elif hello:
                    directories[peer] = hello.directory
            self.awaited = [peer for peer in self._addresses.dial if peer not in directories]
            if not self.awaited and directories == previous:
                return found(self._plan, directories)
            previous = directories
            await asyncio.sleep(limits.HEARTBEAT_SECONDS if self.awaited else 0)

    async def _keep_linked(self, peer: str, link: RemoteLink) -> None:
        while True:
            self._redial[peer].clear()
            channel, hello = await self._dial(peer)
            if hello and self._of_this_cluster(hello) and self._may_vote(hello):
                self.problems.pop(peer, None)
                channel.greeted = True
                link.attach(channel)
                log.info("connected to %s", peer)
                while not channel.closed:
                    await asyncio.sleep(limits.HEARTBEAT_SECONDS)
                log.info("lost the connection to %s", peer)
                continue
            channel.close()
            # A peer that dials us has just come up, so there is no need to wait out the pause.
            timer = self._supervisor.later(REDIAL_SECONDS, self._redial[peer].set)
            await self._redial[peer].wait()
            timer.cancel()

    async def _dial(self, peer: str) -> tuple[Channel, Hello | None]:
        first: asyncio.Future[Message | None] = self._supervisor.loop.create_future()
        channel = self._open(Channel(self._supervisor, lambda _, message: fulfil(first, message)))
        channel.on_change = lambda: fulfil(first, None) if channel.closed else None
        channel.send(NOTICE, self._hello())
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                await self._network.connect(self._addresses.dial[peer], lambda: channel)
            hello = await first
        except OSError:
            return channel, None
        if not isinstance(hello, Hello):
            return channel, None
        if hello.name != peer:
            self._note(peer, f"The address of {peer} is answered by a node named {hello.name}.")
            return channel, None
        return channel, hello

    def _accept(self) -> Channel:
        def greeted(_: int, hello: Message) -> None:
            if not isinstance(hello, Hello):
                channel.close()
                return
            channel.on_message = lambda _, __: channel.close()
            if self._of_this_cluster(hello) and self._serving:
                channel.greeted = True
                self._dispatcher.serve(channel, hello.name)
                if self._may_vote(hello) and self.voting:
                    self._redial[hello.name].set()
            channel.send(NOTICE, self._hello())

        strangers = [other for other in self._channels if not (other.greeted or other.closed)]
        if len(strangers) >= limits.UNGREETED_CONNECTIONS + len(self._addresses.dial):
            strangers[0].close()
        channel = self._open(Channel(self._supervisor, greeted))
        return channel

    def _of_this_cluster(self, hello: Hello) -> bool:
        if hello.name not in self._addresses.dial or not (self.catalog and hello.catalog):
            return False
        if hello.protocol != PEER_PROTOCOL:
            self._note(hello.name, f"{hello.name} runs a version of Quorlite that does not fit.")
            return False
        if hello.catalog.cluster != self.catalog.cluster:
            self._note(hello.name, f"{hello.name} has a data directory of another cluster.")
            return False
        complete = max(stored_marks(self._database, "complete").values(), default=0)
        if self.voting and hello.witnessed.get(self._peers.name, 0) > complete:
            self._identity.mark_outdated()
            self._close_channels()
            self._serving = False
            self._peers.links.pop(self._peers.name, None)
            self._peers.refresh()
            self._database.after_sync(lambda: self._supervisor.stop(OutdatedDirectory()))
            return False
        return True

    def _may_vote(self, hello: Hello) -> bool:
        assert self.catalog
        if hello.voting and hello.directory == self.catalog.directories[hello.name]:
            return True
        if hello.directory != self.catalog.directories[hello.name] or hello.outdated:
            self._note(hello.name, self._amnesia(hello.name))
        return False

    def _hello(self) -> Hello:
        identity = self._identity
        return Hello(
            PEER_PROTOCOL,
            identity.name,
            identity.directory,
            self._plan,
            self.catalog,
            self.voting and self._serving,
            identity.outdated,
            identity.witnessed,
        )

    @staticmethod
    def _amnesia(node: str) -> str:
        return (
            f"{node} does not vote, because its data directory is empty or an older copy; "
            "start it on the directory that it last ran with."
        )

    def _note(self, node: str, problem: str) -> None:
        if self.problems.get(node) != problem:
            self.problems[node] = problem
            log.warning("%s", problem)

    def _open(self, channel: Channel) -> Channel:
        self._channels.append(channel)
        return channel

    def _beat(self) -> None:
        self._channels = [channel for channel in self._channels if not channel.closed]
        for channel in list(self._channels):
            channel.beat()
        self._supervisor.later(limits.HEARTBEAT_SECONDS, self._beat)

    def _close_channels(self) -> None:
        for channel in self._channels:
            channel.close()
