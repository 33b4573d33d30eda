"""Changes the catalog: for an operator, for a node that wants in, and to carry a move through.

Each epoch's catalog is one Paxos decision of the epoch before. A move has three steps: majorities
of both sets, the copy, which each new replica makes for itself, and the new set alone. The
reconfigurer keeps nothing that it cannot work out again, so any node can carry on for another.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import count

from quorlite.protocol import limits
from quorlite.protocol.catalog import COUNCIL_SHARD, Catalog, Member
from quorlite.protocol.errors import BadRequest, NotFound, OutcomeUnknown, Unavailable
from quorlite.protocol.messages import AskProgress, Decision
from quorlite.replication.acceptor import Acceptor, epoch_register
from quorlite.replication.council import Council
from quorlite.replication.membership import changes
from quorlite.replication.membership.links import Membership
from quorlite.replication.peers import Peers
from quorlite.replication.placement import (
    Group,
    Placement,
    Unit,
    covers,
    has_majority,
    holders_of,
    nodes_of,
    sets_of,
)
from quorlite.replication.progress import ClusterProgress

TICKS_BETWEEN_LOOKUPS = 10


class Reconfigurer:
    """Works out the next catalog, and proposes it to the council."""

    def __init__(
        self,
        membership: Membership,
        placement: Placement,
        peers: Peers,
        council: Council,
        electors: Council,
        acceptor: Acceptor | None,
        progress: ClusterProgress,
        tables_by_shard: Callable[[], Awaitable[dict[int, str]]],
    ) -> None:
        """`electors` are the council without any new set, so that a move can always be given up."""
        # The pinned shards in use, with a table of each, as of a few seconds ago.
        self.pinned_tables: dict[int, str] = {}
        self._electors = electors
        self._catalog = catalog = placement.catalog
        self._membership = membership
        self._placement = placement
        self._peers = peers
        self._council = council
        self._acceptor = acceptor
        self._progress = progress
        self._tables_by_shard = tables_by_shard
        self._register = epoch_register(catalog.epoch + 1)
        self.plan = None if catalog.target else changes.planned(catalog)
        # The units that move, and a version that no commit of an earlier epoch is above.
        self._to_copy: tuple[list[Unit], int] | None = None

    @property
    def proposed(self) -> Catalog | None:
        """Return any next catalog that this node has accepted, which may not have been chosen."""
        decision = self._acceptor.accepted(self._register) if self._acceptor else None
        return decision.catalog if decision else None

    async def run(self, own: Member) -> None:
        while True:
            await asyncio.sleep(limits.REPAIR_SECONDS)
            with suppress(Unavailable, OutcomeUnknown):
                # Left lying, it would take effect with some later change, however unwise by then.
                if catalog := self.proposed or await self._next_step(own):
                    await self._change(catalog)

    async def follow_tables(self) -> None:
        """Keep `pinned_tables` and the placement's `unused` shards up to date."""
        known = 0
        for tick in count():
            await asyncio.sleep(limits.REPAIR_SECONDS)
            pinned = {shard for shard in self._placement.pinned if shard > COUNCIL_SHARD}
            if len(pinned) > known or (pinned and tick % TICKS_BETWEEN_LOOKUPS == 0):
                with suppress(Unavailable):
                    tables = (await self._tables_by_shard()).items()
                    self.pinned_tables = {s: name for s, name in tables if s > COUNCIL_SHARD}
                    self._placement.unused = pinned - self.pinned_tables.keys()
                    known = len(pinned)

    async def remove(self, name: str) -> None:
        catalog = self._catalog
        if name not in catalog.members:
            raise NotFound(f"There is no node {name!r}, only {', '.join(catalog.members)}.")
        if catalog.members[name].leaving:
            return None
        if len(catalog.staying) <= catalog.replicas:
            raise BadRequest(
                f"Without {name} there would be fewer nodes than the {catalog.replicas} that each "
                "shard is kept on. Add a node first, with `quorlite node --join`."
            )
        # Just after a step of another change, the nodes are still finding each other.
        with suppress(Unavailable):
            soon = asyncio.get_running_loop().time() + 2 * limits.REDIAL_SECONDS
            await self._peers.reach([(member,) for member in catalog.members], soon)
        # Its directory is written off only where a shard could not move otherwise.
        for lost in (False,) if name in self._peers.up else (False, True):
            after = changes.dismissed(catalog, name, lost)
            if not (problem := await self._uncopyable(after, self._peers.up)):
                return await self._change(after)
        raise BadRequest(f"{name} cannot be removed now. {problem}")

    async def set_replicas(self, replicas: int) -> None:
        if replicas > (nodes := len(self._catalog.staying)):
            raise BadRequest(
                f"{replicas} replicas need as many nodes, and the cluster has {nodes}. "
                "Add some first, with `quorlite node --join`."
            )
        if replicas != self._catalog.replicas:
            await self._change(changes.with_replicas(self._catalog, replicas))

    async def _change(self, catalog: Catalog) -> None:
        deadline = self._peers.deadline()
        await self._peers.reach([self._electors.members], deadline)
        try:
            async with asyncio.timeout_at(deadline):
                chosen = await self._electors.resolve(self._register, Decision(0, (), catalog))
        except TimeoutError:
            raise OutcomeUnknown(
                f"Node {self._peers.name} lost the council in the middle of the change, which may "
                "yet take effect. It is safe to ask again."
            ) from None
        assert chosen and chosen.catalog
        self._membership.adopt(chosen.catalog)
        if chosen.catalog != catalog:
            raise Unavailable("Another change to the cluster came first; ask again.")

    async def _next_step(self, own: Member) -> Catalog | None:
        if not self._membership.voting:
            return await self._admission(own)
        listed = self._catalog.members[self._peers.name]
        # Founders find each other by their config files, and later members by the catalog.
        if self._catalog.epoch and listed.address != own.address:
            return changes.readdressed(self._catalog, self._peers.name, own.address)
        if listed.zone != own.zone:
            return changes.rezoned(self._catalog, self._peers.name, own.zone)
        if self._peers.name != min(self._peers.up, default=None):
            return None
        if self._catalog.target:
            return changes.finished(self._catalog) if await self._copied() else None
        return self.plan if self._ready().issuperset(self._catalog.staying) else None

    async def _admission(self, own: Member) -> Catalog | None:
        """Return the catalog that admits this node's directory, or None while that is unsafe."""
        name, peers = self._peers.name, self._peers
        after = changes.admitted(self._catalog, name, own)
        if name in self._catalog.members:
            # Giving the old directory up is for good, so it must be neither in use nor needed.
            asked = dict.fromkeys(peers.links, AskProgress())
            reports = (await peers.poll(asked, [], lambda answers: False)).answers
            if any(name not in report.down for report in reports.values()):
                problem = "Another node is running under that name; stop one, or rename this one."
            else:
                sources = {*reports, name} if self._membership.salvaged else {*reports}
                problem = await self._uncopyable(after, sources)
            if problem:
                self._membership.note(name, f"{name} does not vote and is not rebuilt. {problem}")
                return None
        return after

    async def _uncopyable(self, catalog: Catalog, up: set[str]) -> str:
        """Describe a shard that would have no majority among these nodes to be copied from."""
        after = Placement(catalog)

        def lacking(what: str, shards: list[int]) -> str:
            stuck = [shard for shard in shards if not has_majority(after.group_of[shard], up)]
            if not stuck:
                return ""
            down = sorted({*nodes_of(map(holders_of, self._placement.groups_of(stuck)))} - up)
            return (
                f"{what} no majority without {', '.join(down)}. Start those nodes on the "
                "directories that they last ran with, or restore a backup into a new cluster."
            )

        if problem := lacking("Some shards have", [COUNCIL_SHARD, *range(len(catalog.shards))]):
            return problem
        tables = (await self._tables_by_shard()).items()
        problems = (lacking(f"The table {table} has", [shard]) for shard, table in tables)
        return next(filter(None, problems), "")

    def _ready(self) -> set[str]:
        reports = self._progress.reports
        return {node for node in self._peers.up if node in reports and reports[node].ready}

    async def _copied(self) -> bool:
        """Say whether the new replicas and council members have all they need to stand alone."""
        placement = self._placement
        if self._to_copy is None:
            units = dict.fromkeys(map(placement.unit_of, await self._tables_by_shard()))
            moving = [unit for unit in units if len(sets_of(placement.units[unit])) > 1]
            # Once an old majority has waited out what it had prepared, all of that is stamped.
            if not covers([holders_of(placement.units[unit]) for unit in moving], self._ready()):
                return False
            self._to_copy = (moving, await self._council.snapshot() or 1)
        moving, version = self._to_copy
        for unit in moving:
            filled = [node for node, mark in self._progress.marks(unit).items() if mark >= version]
            if not self._enough(placement.units[unit], filled):
                return False
        has_acceptor_state = [
            node for node, report in self._progress.reports.items() if report.has_acceptor_state
        ]
        return len(sets_of(placement.council)) == 1 or self._enough(
            placement.council, has_acceptor_state
        )

    def _enough(self, group: Group, done: list[str]) -> bool:
        """Say whether a majority of the new set is done, and so is every member that is up.

        Safety needs only the majority.
        """
        new = sets_of(group)[-1]
        return has_majority(new, done) and self._peers.up.intersection(new).issubset(done)
