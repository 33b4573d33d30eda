"""Sends rounds of requests to other nodes. No round waits for one particular node."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Generic

from quorlite.nodes.index_reads import Unindexed
from quorlite.protocol import limits
from quorlite.protocol.calls import UNREACHABLE, Link
from quorlite.protocol.errors import DataLost, SnapshotTooOld, Unavailable
from quorlite.protocol.messages import Answer, Message, Reason, Refusal, Request
from quorlite.protocol.supervisor import Supervisor, fulfil
from quorlite.replication.delays import Delays
from quorlite.replication.placement import (
    LOST,
    Group,
    Joint,
    covers,
    has_majority,
    majority,
    nodes_of,
    sets_of,
)


class Replies(Generic[Answer]):
    """Holds a round's answers and refusals. Late ones are still added after it is over."""

    def __init__(self) -> None:
        self.answers: dict[str, Answer] = {}
        self.refusals: dict[str, Refusal] = {}
        self.on_late: Callable[[str, Answer], None] | None = None

    def refusing(self, reason: Reason) -> list[str]:
        return [node for node, refusal in self.refusals.items() if refusal.reason is reason]


def check_a_majority_has_it(groups: Collection[Group], lacking: Collection[str]) -> None:
    """Raise if the nodes that have lost a row leave no majority, whoever else comes back."""
    if lacking and not covers(groups, {*nodes_of(groups)}.difference(lacking)):
        raise _data_lost(lacking)


def check_some_replica_has_it(groups: Iterable[Group], lacking: set[str]) -> None:
    """Raise if every replica of a group has lost a row, for a read that needs just one of them."""
    if any(map(lacking.issuperset, groups)):
        raise _data_lost(lacking)


def check_a_majority_can_search(groups: Collection[Group], up: set[str], unable: list[str]) -> None:
    """Raise if the replicas that cannot search an index leave no majority of those that are up."""
    if unable and not covers(groups, up.difference(unable)):
        raise Unindexed


def _data_lost(nodes: Iterable[str]) -> DataLost:
    return DataLost(
        f"Damage to the disk of {', '.join(sorted(nodes))} has taken a row that this request "
        "needs. `quorlite status` names it, and says what to do. Nothing was written."
    )


class Peers:
    """Knows which nodes are up, and asks them singly or by majorities."""

    def __init__(self, name: str, supervisor: Supervisor, majority_timeout_seconds: float) -> None:
        self.name = name
        # This node is among them only while it may vote.
        self.links: dict[str, Link] = {}
        self.up: set[str] = set()
        self.delays = Delays(name)
        # A minority that takes much longer than the rest, for its distance or its disk.
        self.slow: set[str] = set()
        # The longest that any of the others takes.
        self.usual_delay = 0.0
        self.on_change: list[Callable[[], None]] = []
        self._supervisor = supervisor
        self._loop = supervisor.loop
        self.timeout_seconds = majority_timeout_seconds
        self._changed = asyncio.Event()
        self._preferred: list[str] = []

    def refresh(self) -> None:
        """Work out again which nodes are up, and tell whoever is waiting for a change."""
        self.up = {name for name, link in self.links.items() if link.up}
        self._rank()
        self._changed.set()
        self._changed = asyncio.Event()
        for callback in self.on_change:
            callback()

    def note_delay(self, node: str, seconds: float, calls_this_one_slow: bool) -> None:
        self.delays.note(node, seconds, calls_this_one_slow)
        if self.delays.slow_among(self.up) != self.slow:
            self._rank()
        self.usual_delay = max(map(self.delays.of, self.up - self.slow), default=0)

    def _rank(self) -> None:
        self.slow = self.delays.slow_among(self.up)
        others = self.slow - {self.name}
        # This node, and then those after it in turn, so that all are asked about as often.
        self._preferred = sorted(self.up, key=lambda name: (name in others, name < self.name, name))

    def is_prompt(self, node: str) -> bool:
        """Say whether a node is up and not slow. This node's own distance does not slow it."""
        return node in self.up and (
            node not in self.slow or self.delays.of(node) <= self.usual_delay
        )

    def without_slow(self, nodes: Sequence[str], groups: Collection[Group]) -> Sequence[str]:
        """Leave out the slow nodes, if the rest make a majority of each group."""
        rest = [node for node in nodes if node not in self.slow]
        return rest if covers(groups, self.up.intersection(rest)) else nodes

    def deadline(self) -> float:
        """Return the time at which a request that starts now gives up on finding a majority."""
        return self._loop.time() + self.timeout_seconds

    def enough_for(self, groups: Collection[Group], first: Iterable[str] = ()) -> set[str]:
        """Choose `first`, and as few more nodes that are up as make a majority of each group."""
        chosen = self.up.intersection(first)
        ranked = self._preferred
        for node in sorted(ranked, key=self.slow.__contains__) if self.slow else ranked:
            if covers(groups, chosen):
                break
            chosen.add(node)
        return chosen

    def tell(self, nodes: Iterable[str], notice: Message) -> None:
        for node in nodes:
            if link := self.links.get(node):
                link.send(notice)

    async def ask(self, node: str, request: Request[Answer]) -> Answer | Refusal:
        """Wait for one node's answer for as long as that node stays in touch."""
        if node not in self.up:
            return UNREACHABLE
        answer: asyncio.Future[Answer | Refusal] = self._loop.create_future()
        self.links[node].call(request, partial(fulfil, answer))
        self.links[node].deliver()
        return await answer

    async def poll(
        self,
        requests: Mapping[str, Request[Answer]],
        groups: Collection[Group],
        settled: Callable[[dict[str, Answer]], bool] | None = None,
        thrifty: bool = False,
        patient: bool = True,
        including: Collection[str] = (),
    ) -> Replies[Answer]:
        """Ask every node at once, until a majority of each group has answered or none can.

        If `settled` finds those answers wanting, the other nodes get a moment longer than they
        usually take. Only a `patient` round gives that to slow nodes. A `thrifty` round, of one
        group, asks just a majority, `including` those that are not slow, unless one of them
        refuses, is late or is found wanting.

        This node handles its own request before any other can have been sent theirs.
        """
        result: Replies[Answer] = Replies()
        over: asyncio.Future[None] = self._loop.create_future()
        first: Collection[str] = requests
        spares: list[str] = []
        if thrifty and Joint not in map(type, groups):
            ranked, needed = [n for n in self._preferred if n in requests], len(requests) // 2 + 1
            if len(ranked) == len(requests):
                if including:
                    wanted = requests.keys() & {self.name, *including}.difference(self.slow)
                    ranked.sort(key=wanted.__contains__, reverse=True)
                    needed = max(needed, len(wanted))
                first, spares = ranked[:needed], ranked[needed:]

        # Annotations without quotes would be worked out again for each round.
        def ask(nodes: "Iterable[str]") -> None:
            for node in nodes:
                if node in self.up:
                    self.links[node].call(requests[node], partial(receive, node))
                else:
                    receive(node, UNREACHABLE)

        def ask_spares() -> None:
            waiting, spares[:] = list(spares), []
            if waiting and not over.done():
                self._preferred.sort(
                    key=lambda n: n != self.name and n in first and n not in result.answers
                )
                timers.append(self._loop.call_later(self.timeout_seconds, fulfil, over, None))
                ask(waiting)  # noqa: F821 (deleted only once the round is over)

        if spares:
            timers = [self._supervisor.later(limits.HEDGE_SECONDS, ask_spares)]
        else:
            timers = [self._loop.call_later(self.timeout_seconds, fulfil, over, None)]

        def receive(node: str, answer: "Answer | Refusal") -> None:
            if isinstance(answer, Refusal):
                result.refusals[node] = answer
                ask_spares()
            else:
                result.answers[node] = answer
                if result.on_late:
                    result.on_late(node, answer)
            if over.done():
                return
            if len(result.answers) + len(result.refusals) == len(requests):
                over.set_result(None)
            elif covers(groups, result.answers):
                if settled is None or settled(result.answers):
                    over.set_result(None)
                    return
                ask_spares()
                silent = requests.keys() - result.answers.keys() - result.refusals.keys()
                if awaited := silent if patient else silent - self.slow:
                    seconds = limits.STRAGGLER_SECONDS + max(map(self.delays.of, awaited))
                    timers.append(self._loop.call_later(seconds, fulfil, over, None))
                else:
                    fulfil(over, None)

        ask(first)
        if own := self.links.get(self.name):
            own.deliver()
        try:
            await over
        finally:
            for timer in timers:
                timer.cancel()
            # The three functions name each other, which would keep the answers until a collection.
            del ask
        return result

    async def quorum(
        self,
        request: Request[Answer],
        groups: Collection[Group],
        deadline: float | None = None,
        thrifty: bool = False,
    ) -> dict[str, Answer]:
        """Return answers from a majority of each group, asking again until the deadline."""
        failover = Failover(self, groups, deadline or self.deadline())
        requests = dict.fromkeys(nodes_of(groups), request)
        while True:
            await failover.reach()
            result = await self.poll(requests, groups, thrifty=thrifty)
            if covers(groups, result.answers):
                return result.answers
            check_a_majority_has_it(groups, result.refusing(Reason.LOST))
            check_a_majority_can_search(groups, self.up, result.refusing(Reason.UNINDEXED))
            # Other refusals pass, but a replica never gets its history back.
            too_old = result.refusing(Reason.TOO_OLD)
            if too_old and not covers(groups, self.up.difference(too_old)):
                raise SnapshotTooOld(
                    "This version is older than the history that the cluster keeps "
                    "(history_seconds); read a newer one, or start the scan or watch afresh."
                )
            await failover.pause()

    async def reach(self, groups: Collection[Group], deadline: float) -> None:
        """Wait until a majority of each group is up."""
        while not covers(groups, self.up):
            try:
                async with asyncio.timeout_at(deadline):
                    await self._changed.wait()
            except TimeoutError:
                if problem := self.missing(groups):
                    raise Unavailable(f"{problem} Nothing was written.") from None

    def missing(self, groups: Iterable[Group]) -> str | None:
        """Describe a majority that cannot be reached, or return None if all can."""
        for nodes in (nodes for group in groups for nodes in sets_of(group)):
            if not has_majority(nodes, self.up):
                named = [node for node in nodes if node != LOST]
                down = ", ".join(node for node in named if node not in self.up)
                return (
                    f"Node {self.name} needs {majority(nodes)} of {', '.join(named)} and has no "
                    f"vote from {down}; check that they are running and their disks have room."
                )
        return None


class Failover:
    """Paces one request's attempts on some groups' replicas, and remembers which replicas failed.

    A caller loops: `reach`, make an attempt, and if that fails, `note` any replica at fault and
    `pause`. Both waits raise `Unavailable` once the deadline has passed. Unless a deadline is
    given, the time counts from the first pause, so that a long attempt can still be repeated.
    """

    def __init__(
        self, peers: Peers, groups: Collection[Group] = (), deadline: float | None = None
    ) -> None:
        # How many attempts each replica has failed, so that the next one can prefer others.
        self.failures: defaultdict[str, int] = defaultdict(int)
        # The replicas that have collected the history which the request needs.
        self.too_old: set[str] = set()
        self._lacking: set[str] = set()
        self._peers = peers
        self._groups = groups
        self._deadline = deadline

    async def reach(self) -> None:
        """Wait until a majority of each group is up."""
        await self._peers.reach(self._groups, self._deadline or self._peers.deadline())

    def note(self, node: str, reason: Reason) -> None:
        """Record that a replica failed a read which any one replica of its group can serve.

        This raises `DataLost` once every replica of a group has lost a row that the read needs.
        """
        self.failures[node] += 1
        if reason is Reason.TOO_OLD:
            self.too_old.add(node)
        elif reason is Reason.LOST:
            self._lacking.add(node)
            check_some_replica_has_it(self._groups, self._lacking)

    def renew(self) -> None:
        """Count the time from the next pause, since the last failure is long past."""
        self._deadline = None

    async def pause(self) -> None:
        """Wait a little before the next attempt, or give up if the deadline has passed."""
        self._deadline = self._deadline or self._peers.deadline()
        if asyncio.get_running_loop().time() >= self._deadline:
            raise Unavailable(
                f"No majority answered within {self._peers.timeout_seconds:g} s, as when a node is "
                "overloaded or a write to this key is in doubt. Nothing was written; try again."
            )
        await asyncio.sleep(limits.RETRY_SECONDS)
