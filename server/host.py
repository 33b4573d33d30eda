"""Keeps a node running. When its disk fails, the node crashes and starts again from that disk.

After a failed write or fsync nothing in memory can be trusted, and crash recovery is the one
path that is known to be right. A full disk seldom gets that far, since the node refuses growth
first and then lives on its reserve. If a write still finds no room, it is down until there is some.
A database that is damaged, or of an older format, is first rewritten.
Any other exception is a broken invariant, and ends the process.
"""

import asyncio
import errno
import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from threading import Event
from typing import Any, TypeVar

import apsw

from quorlite.nodes.checksums import DAMAGE
from quorlite.nodes.directory import Outdated
from quorlite.nodes.reserve import NO_ROOM
from quorlite.protocol import limits
from quorlite.protocol.catalog import Address, Catalog
from quorlite.protocol.errors import OutcomeUnknown, Unavailable
from quorlite.protocol.runtime import Runtime
from quorlite.protocol.supervisor import Supervisor
from quorlite.query.execute.fragment_server import FragmentServer
from quorlite.replication.damage_log import DamageLog
from quorlite.replication.membership.addresses import Addresses, FindCluster
from quorlite.replication.membership.links import Removed, StartAgain
from quorlite.replication.membership.stepping_aside import standing_aside
from quorlite.server.config.file import Config
from quorlite.server.hrana.service import HranaService
from quorlite.server.monitoring.metrics import Metrics
from quorlite.server.node import Coordinator, Node

log = logging.getLogger("quorlite")

Result = TypeVar("Result")

# The disk, or the machine, cannot do what is asked of it now. Any other error of SQLite's is a bug.
DISK_FAILURES = (
    *(OSError, apsw.IOError, apsw.FullError, apsw.CantOpenError),
    *(apsw.ReadOnlyError, apsw.PermissionsError, apsw.BusyError, MemoryError),
)
_NO_ROOM = (*NO_ROOM, errno.EFBIG)
REOPEN_SECONDS = 1.0


class Host:
    """Runs a node again and again in one process, and gives each request to the current run."""

    def __init__(
        self,
        config: Config,
        name: str,
        dial: dict[str, str],
        runtime: Runtime,
        find_cluster: FindCluster | None = None,
    ) -> None:
        self.config = config
        self.name = name
        self.node: Node | None = None
        self.metrics = Metrics()
        # Its streams outlast a run of the node, as a client's connection does.
        self.hrana = HranaService(self, name, config.limits, runtime.workers, self.metrics)
        listed = {peer: Address(node.http, node.peer) for peer, node in config.nodes.items()}
        self.addresses = Addresses(config.nodes[name].listen_peer, listed, dial, find_cluster)
        self._runtime = runtime
        # So that status names the members between two runs too.
        self.last_catalog: Catalog | None = None
        self.damage = DamageLog(name, runtime.wall_micros)
        self._upgrading = False
        self._disk_problem: str | None = None
        self._last_site: FragmentServer | None = None
        self._requests: dict[asyncio.Task[Any], None] = {}

    async def run(self) -> None:
        """Return only once the node has been removed from its cluster."""
        while True:
            failure = await self._run_node()
            if isinstance(failure, (*DAMAGE, Outdated)):
                await self._rewrite(failure)
            elif isinstance(failure, DISK_FAILURES):
                await self._wait_for_the_disk(failure)
            elif isinstance(failure, Removed):
                log.warning(
                    "Node %s was removed, and is not a member of the cluster. Its directory can be "
                    "deleted, and must be before the node joins again.",
                    self.name,
                )
                return
            elif not isinstance(failure, StartAgain):
                assert failure
                raise failure

    def problem(self) -> str | None:
        """Say why this node cannot commit now, or give None if it can."""
        node = self.node
        if node is None or node.coordinator is None or node.awaits_comparison:
            return self._not_ready()
        placement = node.coordinator.cluster.placement
        return node.peers.missing([placement.council, *placement.groups])

    async def serve(self, work: Callable[[Coordinator], Awaitable[Result]], writes: bool) -> Result:
        """Run a request on the node, and answer for the node if it crashes meanwhile."""
        node = self.node
        if node is None or not node.takes_requests:
            node = await self._ready_node()
        task = asyncio.current_task()
        assert task and node.coordinator
        self._requests[task] = None
        try:
            return await work(node.coordinator)
        except asyncio.CancelledError:
            if not node.supervisor.stopped or task.uncancel():
                raise
        finally:
            del self._requests[task]
        reason = self._disk_problem or f"Node {self.name} stopped."
        if isinstance(node.supervisor.failure, StartAgain):
            if not writes:
                return await self.serve(work, writes)
            reason = f"Node {self.name} started again, as the cluster is changing its members."
        if writes:
            raise OutcomeUnknown(
                f"{reason} The write may have committed; repeat it on another node with the "
                "same Idempotency-Key."
            )
        raise Unavailable(f"{reason} Try another node.")

    async def _rewrite(self, cause: Exception) -> None:
        self._upgrading = isinstance(cause, Outdated)
        if self._upgrading:
            log.info("upgrading the database %s", cause)
        else:
            problem = f"The database of node {self.name} is damaged: {cause}."
            self._disk_problem = f"{problem} The node has stepped aside to mend it."
            log.error("%s", self._disk_problem)
        stopping = Event()
        job = partial(
            self._runtime.disk.rewrite, not self._upgrading, lambda: not stopping.is_set()
        )
        try:
            # Damage may be in a page that the next run would not read, so this is not left to it.
            while isinstance(outcome := await self._outcome_of(job), Exception):
                await self._wait_for_the_disk(outcome)
        finally:
            stopping.set()
        if outcome:
            found = "during its upgrade" if self._upgrading else cause
            self.damage.note(f"found its database damaged ({found}), and mended it")
            log.warning("the node has mended its database")
        self._upgrading = False

    async def _outcome_of(self, job: Callable[[], bool]) -> bool | Exception:
        try:
            async with self._standing_aside(self._not_ready()):
                return await self._runtime.workers.start(job)
        except DISK_FAILURES as failure:
            return failure

    async def _wait_for_the_disk(self, failure: Exception) -> None:
        full = isinstance(failure, apsw.FullError) or getattr(failure, "errno", 0) in _NO_ROOM
        if isinstance(failure, MemoryError):
            problem = f"The machine of node {self.name} has run out of memory."
        else:
            problem = f"The disk of node {self.name} {'is full' if full else 'failed'} ({failure})."
        if problem != self._disk_problem:
            log.error("%s The node is down until it can write again.", problem)
        self._disk_problem = problem
        async with self._standing_aside(f"{problem} The node votes again once it can write."):
            await asyncio.sleep(REOPEN_SECONDS)

    def _standing_aside(self, reason: str) -> AbstractAsyncContextManager[None]:
        return standing_aside(self._runtime.network, self.addresses.listen, reason)

    async def _ready_node(self) -> Node:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self.config.limits.majority_timeout_seconds
        while self.node is None or not self.node.takes_requests:
            if self._disk_problem or loop.time() >= deadline:
                raise Unavailable(f"{self._not_ready()} Nothing was written.")
            await asyncio.sleep(limits.RETRY_SECONDS)
        return self.node

    def _not_ready(self) -> str:
        if self._disk_problem:
            return self._disk_problem
        if self._upgrading:
            return f"Node {self.name} is upgrading its database."
        if self.node and self.node.awaits_comparison:
            return f"Node {self.name} has upgraded its database, and is comparing it with others."
        membership = self.node and self.node.membership
        if membership and not membership.catalog:
            awaited = ", ".join(membership.founding.awaited)
            doing = f"waiting for {awaited} to start" if awaited else "looking for its cluster"
            return " ".join([f"Node {self.name} is {doing}.", *membership.problems.values()])
        return f"Node {self.name} is starting."

    async def _run_node(self) -> BaseException | None:
        supervisor = Supervisor()
        stopped = asyncio.Event()
        supervisor.on_stop(stopped.set)
        supervisor.on_stop(self._abandon_requests)
        supervisor.spawn(self._start_node(supervisor))
        try:
            await stopped.wait()
        finally:
            supervisor.stop()
        # Queries take a moment to stop, and the database cannot be opened under them.
        while self._last_site and self._last_site.open_readers:
            await asyncio.sleep(limits.RETRY_SECONDS)
        return supervisor.failure

    async def _start_node(self, supervisor: Supervisor) -> None:
        node = self.node = Node(
            self.config, self.name, self.addresses, self._runtime, supervisor, self.damage
        )
        await node.database.synced()
        self._disk_problem = None
        await node.start()
        self.last_catalog = node.membership.catalog
        self._last_site = node.replica.site if node.replica else None
        log.info("node %s is running", self.name)

    def _abandon_requests(self) -> None:
        self.node = None
        for task in self._requests:
            task.cancel()
