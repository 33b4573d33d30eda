"""Counts a table's stored rows at its replicas, so that progress can be shown against a total."""

from contextlib import suppress

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.progress import Phase
from quorlite.protocol.fragments import Form
from quorlite.query.analysis.scope import TableReference
from quorlite.query.execute.steps import FragmentFailed, StepExecutor
from quorlite.query.execute.transfer import SiteLost
from quorlite.query.parse.parameters import Parameters
from quorlite.query.planner.chunks import unpack
from quorlite.query.planner.plan import Step
from quorlite.query.planner.replica_choice import ReplicaChoice
from quorlite.query.schema.model import Relation


async def find_total(cluster: Cluster, relation: Relation, version: int, phase: Phase) -> None:
    """Set a phase's total to a table's rows. If a replica fails, it is left unknown."""
    peers = cluster.peers
    if peers.missing(cluster.placement.groups_of(relation.shards)):
        return
    ranks = dict.fromkeys(sorted(peers.up), 0)
    sites = ReplicaChoice(cluster.placement, peers.name, {0: relation.shards}, ranks)
    reads = sites.reads(TableReference(0, relation, ""), relation.identity)
    step = Step("", "SELECT count(*) FROM u0", reads)
    execution = StepExecutor(cluster, version, Parameters([]), lambda *_: None)
    try:
        with suppress(SiteLost, FragmentFailed):
            await execution.run([step], [step])
            counts = [n async for c in execution.output(step) for (n,) in unpack(Form.ROWS, c)]
            phase.total = sum(counts)
    finally:
        execution.end()
