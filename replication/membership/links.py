"""Keeps a link to every member that may vote, and follows the catalog.

A member is a name together with the data directory that it joined with. A node that comes back
with another directory, or with an older copy of its own, has forgotten its promises. Nobody
counts its answers, itself included. It can still coordinate, since that needs no memory.

Only nodes with the same epoch of the catalog serve each other. One that hears of a later epoch
stores it and starts again, so nothing in its memory outlives the placement that it was made for.
"""

import asyncio
import logging
import math
from collections.abc import Callable

from quorlite.nodes import sqlite
from quorlite.nodes.database import Database
from quorlite.nodes.identity import Identity
from quorlite.protocol import limits
from quorlite.protocol.calls import Dispatcher, LocalLink, RemoteLink
from quorlite.protocol.catalog import Catalog, FoundingConfig
from quorlite.protocol.channel import NOTICE, Channel
from quorlite.protocol.errors import NotAMember, PeerRefused, StartupError
from quorlite.protocol.messages import PEER_PROTOCOL, Adopt, Hello, Message, Start, SteppedAside
from quorlite.protocol.runtime import Network
from quorlite.protocol.supervisor import Supervisor, fulfil
from quorlite.replication.membership.addresses import Addresses
from quorlite.replication.membership.founding import Founding
from quorlite.replication.peers import Peers
from quorlite.replication.placement import has_majority

log = logging.getLogger("quorlite")

# Before a node starts again in a new epoch, the requests under way get this long to finish.
WIND_DOWN_SECONDS = 0.1


class StartAgain(Exception):
    """The node has a new catalog, or has found that it must not vote."""


class Removed(Exception):
    """The node is no longer a member."""


class Membership:
    """Connects a node to its cluster, and decides whose votes it counts."""

    def __init__(
        self,
        plan: FoundingConfig,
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
        # Whether this run is about to end, and should take no more requests.
        self.ending = False
        self.before_ending: Callable[[], None] = lambda: None
        # This is told of a peer that counts an older copy's vote, and how complete that was.
        self.on_misled: Callable[[Hello, int], None] = lambda _, __: None
        self._plan = plan
        self._addresses = addresses
        self._identity = identity
        self._database = database
        self._network = network
        self._supervisor = supervisor
        self._dispatcher = dispatcher
        self._peers = peers
        self._voters: dict[str, Start] = {}
        # What each peer that has stepped aside last said, and when.
        self._reasons: dict[str, tuple[str, float]] = {}
        self._serving = False
        self._channels: list[Channel] = []
        self._links: list[RemoteLink] = []
        # Every commit depends on the council, so its members' connections are never idle.
        self._within_council: set[Channel] = set()
        self._redial: dict[str, asyncio.Event] = {}
        self.founding = Founding(
            self._hello(), addresses, self._greet, self.note, may_found=not identity.votes_in_doubt
        )
        dispatcher.handle(Adopt, lambda notice, _: self.adopt(notice.catalog))
        supervisor.on_stop(self._close_channels)

    @property
    def salvaged(self) -> bool:
        """Say whether the directory has what could be read of a damaged one."""
        return self._identity.salvaged

    @property
    def voting(self) -> bool:
        identity = self._identity
        return self.catalog is not None and self.catalog.admits(identity.name, identity.directory)

    async def join(self) -> Catalog:
        """Listen for peers, and return the cluster's catalog as soon as there is one."""
        self._supervisor.on_stop(await self._network.listen(self._addresses.listen, self._accept))
        self._beat()
        identity, catalog = self._identity, self.catalog
        if catalog is None:
            identity.adopt(catalog := await self.founding.catalog())
        elif identity.directory in catalog.removed:
            await self._take_leave(catalog)
            raise Removed
        elif identity.directory in catalog.replaced:
            identity.renew()
        elif self._addresses.find_cluster and (
            identity.name not in catalog.members or len(catalog.members) == 1
        ):
            self._supervisor.spawn(self._look_up(catalog))
        await self._database.synced()
        self.catalog = catalog
        if identity.name not in catalog.members and not self._addresses.find_cluster:
            raise NotAMember(
                f"Node {identity.name} is not a member of the cluster, which has "
                f"{', '.join(catalog.members)}. To add it, start it with --join URL."
            )
        return catalog

    def connect(self) -> None:
        """Start taking requests, and making them."""
        assert self.catalog
        self._serving = True
        name = self._peers.name
        if self.voting:
            self._peers.links[name] = LocalLink(name, self._supervisor, self._dispatcher)
        for peer in self.catalog.members:
            if peer != name:
                self._redial[peer] = asyncio.Event()
                link = self._peers.links[peer] = RemoteLink(self._peers.refresh)
                self._links.append(link)
                self._supervisor.spawn(self._keep_linked(peer, link))
        self._peers.refresh()

    def adopt(self, catalog: Catalog) -> None:
        """Go over to a catalog that the council has chosen, if it is news."""
        before = self._identity.catalog
        assert before
        if catalog.epoch > before.epoch:
            for name, member in catalog.members.items():
                if name in before.members and member.address != before.members[name].address:
                    self._addresses.heard[name] = member.address
            log.info("the cluster is in epoch %d", catalog.epoch)
            self._identity.adopt(catalog)
            self._peers.tell(self._peers.links, Adopt(catalog))
            self._start_again(WIND_DOWN_SECONDS)

    def note(self, node: str, problem: str) -> None:
        if self.problems.get(node) != problem:
            self.problems[node] = problem
            log.warning("%s", problem)

    async def _look_up(self, catalog: Catalog) -> None:
        """Ask the cluster at --join for its addresses, and check that it is this directory's.

        The catalog may have the addresses wrong.
        """
        if (await self.founding.ask_the_cluster()).cluster != catalog.cluster:
            raise StartupError(
                "The data directory belongs to another cluster than the one at --join. "
                "To join, start on an empty directory."
            )

    async def _take_leave(self, catalog: Catalog) -> None:
        """Wait until a majority of the council has heard of this node's removal.

        Without that catalog, those who stay would wait for this node for ever.
        """
        if self._database.recall("left", bool):
            return
        log.info("waiting for the council to hear that this node is removed")
        told: list[str] = []
        while not has_majority(catalog.map.council, told):
            await asyncio.sleep(limits.HEARTBEAT_SECONDS)
            for peer in catalog.members:
                hello = None if peer == self._peers.name else await self._greet(peer)
                if hello and hello.catalog and hello.catalog.epoch >= catalog.epoch:
                    told.append(peer)
        self._database.remember("left", True)
        await self._database.synced()

    def _start_again(self, seconds: float) -> None:
        self.ending = True

        def end() -> None:
            self.before_ending()
            self._database.after_sync(lambda: self._supervisor.stop(StartAgain()))

        self._supervisor.later(seconds, end)

    async def _keep_linked(self, peer: str, link: RemoteLink) -> None:
        while True:
            self._redial[peer].clear()
            channel, hello = await self._dial(peer)
            if hello and self._in_step(hello) and self._may_vote(hello):
                self.problems.pop(peer, None)
                self._voters[peer] = hello.starts[-1]
                self._take_into_use(channel, peer)
                link.attach(channel)
                log.info("connected to %s", peer)
                while not channel.closed:
                    await asyncio.sleep(limits.HEARTBEAT_SECONDS)
                log.info("lost the connection to %s", peer)
                continue
            channel.close()
            # A peer that dials us has just come up, so there is no need to wait out the pause.
            timer = self._supervisor.later(limits.REDIAL_SECONDS, self._redial[peer].set)
            await self._redial[peer].wait()
            timer.cancel()

    async def _greet(self, peer: str) -> Hello | None:
        channel, hello = await self._dial(peer)
        channel.close()
        return hello

    async def _dial(self, peer: str) -> tuple[Channel, Hello | None]:
        self._forget_old_reason(peer)
        first: asyncio.Future[Message | None] = self._supervisor.loop.create_future()
        channel = self._open(Channel(self._supervisor, lambda _, message: fulfil(first, message)))
        channel.on_change = lambda: fulfil(first, None) if channel.closed else None
        channel.send(NOTICE, self._hello())
        address = self._addresses.to_dial(peer, self.catalog)
        try:
            async with asyncio.timeout(limits.CONNECT_SECONDS):
                await self._network.connect(address, lambda: channel)
            hello = await first
        except PeerRefused as refusal:
            self.problems[peer] = str(refusal)
            return channel, None
        except OSError:
            return channel, None
        if isinstance(hello, SteppedAside):
            self.note(peer, hello.reason)
            self._reasons[peer] = hello.reason, self._supervisor.loop.time()
        if not isinstance(hello, Hello):
            return channel, None
        if hello.name != peer:
            self.note(peer, f"The address of {peer} is answered by a node named {hello.name}.")
            return channel, None
        return channel, hello

    def _forget_old_reason(self, peer: str) -> None:
        """Drop a peer's reason for stepping aside once it no longer gives it."""
        reason, heard_at = self._reasons.get(peer, ("", math.inf))
        if heard_at + limits.CONNECT_SECONDS < self._supervisor.loop.time():
            del self._reasons[peer]
            if self.problems.get(peer) == reason:
                del self.problems[peer]

    def _accept(self) -> Channel:
        def greeted(_: int, hello: Message) -> None:
            if not isinstance(hello, Hello):
                channel.close()
                return
            channel.on_message = lambda _, __: channel.close()
            if hello.catalog and not self.catalog:
                self.founding.offer(hello.catalog)
            if self._in_step(hello) and self._serving:
                self._take_into_use(channel, hello.name)
                self._dispatcher.serve(channel, hello.name)
                if hello.name in self._redial and self._may_vote(hello):
                    self._addresses.heard[hello.name] = hello.address
                    self._redial[hello.name].set()
            channel.send(NOTICE, self._hello())

        strangers = [other for other in self._channels if not (other.greeted or other.closed)]
        if len(strangers) >= limits.UNGREETED_CONNECTIONS + len(self._redial):
            strangers[0].close()
        channel = self._open(Channel(self._supervisor, greeted))
        return channel

    def _in_step(self, hello: Hello) -> bool:
        """Say whether a peer is of this cluster and epoch, and follow it if it is ahead."""
        if not (self.catalog and hello.catalog):
            return False
        if hello.protocol != PEER_PROTOCOL:
            self._blame(hello, "runs a version of Quorlite that does not fit.")
            return False
        if hello.catalog.cluster != self.catalog.cluster:
            self._blame(hello, "has a data directory of another cluster.")
            return False
        if hello.sqlite != sqlite.BUILD:
            # Their answers would differ, and so would what they computed for indexes and views.
            problem = f"runs SQLite {hello.sqlite}, and {self._peers.name} {sqlite.BUILD}."
            self._blame(hello, f"{problem} Install the same release of Quorlite and APSW on both.")
            return False
        self._identity.note_starts(hello.starts)
        for start in filter(self._identity.has_gone_back, hello.voters):
            self.on_misled(hello, start.complete)
        if self._identity.is_older_copy(hello.witnessed):
            self._give_up_the_vote()
            return False
        self.adopt(hello.catalog)
        return hello.catalog.epoch == self.catalog.epoch

    def _give_up_the_vote(self) -> None:
        """Start again as a new directory, since this is an older copy of one that has voted."""
        log.error("the data directory is an older copy of itself, so the node gives its vote up")
        self._identity.renew()
        self._close_channels()
        self._serving = False
        self._peers.links.pop(self._peers.name, None)
        self._peers.refresh()
        self._start_again(0)

    def _may_vote(self, hello: Hello) -> bool:
        assert self.catalog
        if self.catalog.admits(hello.name, hello.directory):
            return hello.voting
        if hello.name not in self._peers.up:
            self._blame(
                hello,
                "does not vote, because its data directory is empty, damaged or an older copy.",
            )
        return False

    def _blame(self, hello: Hello, problem: str) -> None:
        if self.catalog and hello.name in self.catalog.members:
            self.note(hello.name, f"{hello.name} {problem}")

    def _hello(self) -> Hello:
        identity = self._identity
        return Hello(
            PEER_PROTOCOL,
            identity.name,
            identity.directory,
            self._addresses.listed[identity.name],
            self._plan,
            self.catalog,
            self.voting and self._serving,
            identity.witnessed,
            identity.starts,
            sqlite.BUILD,
            list(self._voters.values()),
            self._database.recall("complete", dict[int, int]) or {},
        )

    def _open(self, channel: Channel) -> Channel:
        self._channels.append(channel)
        return channel

    def _take_into_use(self, channel: Channel, peer: str) -> None:
        assert self.catalog
        channel.greeted = True
        if {peer, self._peers.name}.issubset(self.catalog.map.council):
            self._within_council.add(channel)

    def _beat(self) -> None:
        self._channels = [channel for channel in self._channels if not channel.closed]
        self._within_council.intersection_update(self._channels)
        awaited = (link.channel for link in self._links if link.is_waiting)
        needed = {*self._within_council, *awaited, *self._dispatcher.channels_in_use()}
        for channel in list(self._channels):
            channel.beat(channel in needed)
        self._supervisor.later(limits.HEARTBEAT_SECONDS, self._beat)

    def _close_channels(self) -> None:
        for channel in self._channels:
            channel.close()
