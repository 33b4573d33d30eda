"""Tracks how complete every replica is. Collection and the forgetting of decisions wait on this."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

from quorlite.nodes.identity import Identity
from quorlite.protocol import limits
from quorlite.protocol.messages import AskProgress, Progress, Refusal, Sighting
from quorlite.protocol.supervisor import Supervisor
from quorlite.replication.peers import Peers
from quorlite.replication.placement import Group, Placement, Unit, held_by_majority


class ClusterProgress:
    """Polls every node for its progress, and keeps the latest report of each."""

    def __init__(
        self, placement: Placement, peers: Peers, supervisor: Supervisor, identity: Identity
    ) -> None:
        self.reports: dict[str, Progress] = {}
        self.on_report: list[Callable[[Progress], None]] = []
        self._placement = placement
        self._peers = peers
        self._supervisor = supervisor
        self._identity = identity
        peers.on_change.append(lambda: self._ask(sorted(peers.up - self.reports.keys())))
        self._ask_everyone()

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

    def _ask_everyone(self) -> None:
        self._ask(self._peers.links)
        self._supervisor.later(limits.REPAIR_SECONDS, self._ask_everyone)

    def _ask(self, nodes: Iterable[str]) -> None:
        now = self._supervisor.loop.time()
        for node in nodes:
            self._peers.links[node].call(AskProgress(), partial(self._note, node, now))

    def _note(self, node: str, asked_at: float, report: Progress | Refusal) -> None:
        if isinstance(report, Progress):
            self.reports[node] = report
            seconds = self._supervisor.loop.time() - asked_at + report.sync_seconds
            self._peers.note_delay(node, seconds, self._peers.name in report.slow)
            self._placement.learn(report.pinned)
            for callback in self.on_report:
                callback(report)
            if node != self._peers.name:
                catalog = self._placement.catalog
                complete = max(report.complete.values(), default=0)
                seen = Sighting(catalog.epoch, complete, report.boot)
                self._identity.witness(catalog.members[node].directory, seen)
