"""The cluster as one node sees it."""

from quorlite.protocol.api import NodeStatus, Status
from quorlite.server.host import Host


def status_of(host: Host) -> Status:
    node, problem = host.node, host.problem()
    coordinator = node.coordinator if node else None
    catalog = coordinator.cluster.placement.catalog if coordinator else None
    members = []
    for name, addresses in host.config.nodes.items():
        up = node is not None and name in node.peers.up
        report = coordinator.progress.reports.get(name) if coordinator and up else None
        lag = report.lag_seconds if report else None
        members.append(
            NodeStatus(
                name=name,
                up=up,
                http=addresses.http,
                shards=sum(name in replicas for replicas in catalog.shards) if catalog else 0,
                council=catalog is not None and name in catalog.council,
                lag_seconds=None if lag is None else round(lag, 3),
                problem=node.membership.problems.get(name) if node else None,
            )
        )
    return Status(
        node=host.name,
        cluster=catalog.cluster if catalog else None,
        replicas=host.config.replicas,
        shards=host.config.shards,
        can_commit=problem is None,
        problem=problem,
        nodes=members,
    )
