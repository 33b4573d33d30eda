"""Tracks how complete every replica is. Collection and the forgetting of decisions wait on this.

The council polls every node. Any other node polls the council, and has one member pass on the
reports that have changed, so that messages grow with the nodes and not with their pairs. A poll
also shows whether a node is alive, and how slow. Nobody takes the council's word for that: a node
polls those whom the council doubts, and judges for itself.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import cycle

from msgspec.structs import replace

from quorlite.nodes.identity import Identity
from quorlite.protocol import limits
from quorlite.protocol.calls import Call, Dispatcher
from quorlite.protocol.messages import (
    AskNews,
    AskProgress,
    News,
    NewsMark,
    Progress,
    Refusal,
    Sighting,
)
from quorlite.protocol.supervisor import Supervisor
from quorlite.replication.delays import RECENT_SAMPLES
from quorlite.replication.peers import Peers
from quorlite.replication.placement import Group, Placement, Unit, held_by_majority

# Enough polls to replace a node's samples, and then to hear what the others make of theirs.
RECHECKS = 2 * RECENT_SAMPLES + 2


def _gist(report: Progress) -> Progress:
    """Return a report without what differs from one to the next on an idle node."""
    lag = None if report.lag_seconds is None else int(report.lag_seconds)
    return replace(report, lag_seconds=lag, sync_seconds=0, serial=0)


class ClusterProgress:
    """Keeps the latest report of each node, from that node or by way of the council."""

    def __init__(
        self,
        placement: Placement,
        peers: Peers,
        dispatcher: Dispatcher,
        supervisor: Supervisor,
        identity: Identity,
    ) -> None:
        self.reports: dict[str, Progress] = {}
        self.on_report: list[Callable[[Progress], None]] = []
        self._placement = placement
        self._peers = peers
        self._supervisor = supervisor
        self._identity = identity
        # How many changes the reports have had, and the count at each node's latest.
        self._changes = 0
        self._changed_at: dict[str, int] = {}
        self._news_marks: dict[str, NewsMark] = {}
        # The nodes whose news this one may have missed.
        self._out_of_touch: set[str] = set()
        # Each council member with a node that it finds slow, and the polls due to check on changes.
        self._slow_verdicts: set[tuple[str, str]] = set()
        self._rechecks: dict[str, int] = {}
        # How many calls each link had made at its last poll. One that has made more is in use.
        self._calls_when_polled: dict[str, int] = {}
        members = sorted(placement.catalog.members)
        self._place = sum(member < peers.name for member in members)
        ring = members[self._place :] + members[: self._place]
        self._in_turn = cycle([n for n in ring if n != peers.name and n not in placement.council])
        dispatcher.handle(AskNews, self._tell_news)
        peers.on_change.append(self._follow_links)
        self._poll()

    def on_every_replica(self, unit: Unit) -> int:
        """Return the version through which all replicas of these shards have every write on disk.

        They have also seen that the others have. Before that, a log entry may still show a loss.
        """
        marks, nodes = self.marks(unit), self._placement.units[unit]
        if any(node not in marks for node in nodes):
            return 0
        audited = (self.reports[node].audited.get(shard, 0) for node in nodes for shard in unit)
        return min(*marks.values(), *audited)

    def on_majorities(self, versions: Mapping[Group, int]) -> bool:
        """Say whether a majority of each group's shards has every write through its version."""
        return all(
            held_by_majority(group, self.marks(unit)) >= versions[group]
            for unit, group in self._placement.units.items()
            if group in versions
        )

    def groups(self) -> list[Group]:
        return list(self._placement.units.values())

    def marks(self, unit: Unit) -> dict[str, int]:
        """Return the version through which each replica has reported these shards complete."""
        return {
            node: min(self.reports[node].complete.get(shard, 0) for shard in unit)
            for node in self._placement.units[unit]
            if node in self.reports
        }

    def _follow_links(self) -> None:
        self._out_of_touch |= self._peers.links.keys() - self._peers.up
        self._ask(sorted(self._peers.up - self.reports.keys()))

    def _poll(self) -> None:
        peers, council = self._peers, self._placement.council
        sources = [member for member in council if member in peers.up and member in self.reports]
        doubted = self._doubted_by(sources)
        # If the doubt is about this node, all that it knows of the others may be out of date.
        if peers.name in council or peers.name in doubted or not sources:
            self._ask(peers.links)
        else:
            # One more in turn, in case only the way between the two has failed.
            wanted = {peers.name, *council, *doubted, *self._out_of_touch, next(self._in_turn, "")}
            self._ask([node for node in peers.links if node in wanted or self._is_in_use(node)])
            sources = [member for member in sources if member not in peers.slow] or sources
            source = sources[self._place % len(sources)]
            request = AskNews(self._news_marks.get(source, (0, 0)))
            peers.links[source].call(request, partial(self._hear_news, source))
        self._supervisor.later(limits.REPAIR_SECONDS, self._poll)

    def _doubted_by(self, members: list[str]) -> set[str]:
        """Return the nodes that these find down, or have lately begun or ceased to find slow.

        Slowness that lasts is no news. A distant zone would otherwise poll and be polled by all.
        """
        verdicts = {(member, node) for member in members for node in self.reports[member].slow}
        self._rechecks = {node: left - 1 for node, left in self._rechecks.items() if left > 1}
        self._rechecks |= {node: RECHECKS for _, node in verdicts ^ self._slow_verdicts}
        self._slow_verdicts = verdicts
        return {*self._rechecks, *(node for each in members for node in self.reports[each].down)}

    def _is_in_use(self, node: str) -> bool:
        return self._peers.links[node].calls != self._calls_when_polled.get(node)

    def _ask(self, nodes: Iterable[str]) -> None:
        now = self._supervisor.loop.time()
        for node in nodes:
            link = self._peers.links[node]
            link.call(AskProgress(), partial(self._hear, node, now))
            self._calls_when_polled[node] = link.calls
            if link.up:
                self._out_of_touch.discard(node)

    def _hear(self, node: str, asked_at: float, report: Progress | Refusal) -> None:
        if isinstance(report, Progress):
            seconds = self._supervisor.loop.time() - asked_at + report.sync_seconds
            self._peers.note_delay(node, seconds, self._peers.name in report.slow)
            self._note(node, report)

    def _tell_news(self, request: AskNews, call: Call) -> None:
        boot = self._identity.boot
        after = request.after[1] if request.after[0] == boot else 0
        changed = {node: self.reports[node] for node, at in self._changed_at.items() if at > after}
        call.reply(News(changed, (boot, self._changes)))

    def _hear_news(self, source: str, news: News | Refusal) -> None:
        if isinstance(news, Refusal):
            return
        self._news_marks[source] = news.mark
        for node, report in news.reports.items():
            # A node that has started again must be heard first hand. The audit counts on a change
            # of connections before any mark of a directory that has gone back in time.
            known = self.reports.get(node)
            if known and known.boot == report.boot and node in self._peers.up:
                self._note(node, report)
            else:
                self._out_of_touch.add(node)

    def _note(self, node: str, report: Progress) -> None:
        known = self.reports.get(node)
        if known and known.boot == report.boot and known.serial >= report.serial:
            return
        self.reports[node] = report
        if known is None or _gist(known) != _gist(report):
            self._changes = self._changed_at[node] = self._changes + 1
        self._placement.learn(report.pinned)
        for callback in self.on_report:
            callback(report)
        if node != self._peers.name:
            catalog = self._placement.catalog
            complete = max(report.complete.values(), default=0)
            seen = Sighting(catalog.epoch, complete, report.boot)
            self._identity.witness(catalog.members[node].directory, seen)
