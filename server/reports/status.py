"""Describes the cluster as one node sees it, in figures and in words."""

from collections.abc import Iterable, Sequence
from typing import Literal

from quorlite.nodes import sqlite
from quorlite.protocol import limits
from quorlite.protocol.answers.cluster import FOREIGN_KEYS_OFF, NodeStatus, Status
from quorlite.protocol.catalog import Catalog
from quorlite.query.schema.lock_names import LockNames
from quorlite.replication.placement import Group, majority, sets_of
from quorlite.server.host import Host
from quorlite.server.monitoring import damage
from quorlite.server.node import Coordinator

WORRYING_LAG_SECONDS = 10


def status_of(host: Host, about_tables: Sequence[str] = ()) -> Status:
    problem = host.problem()
    coordinator = host.node.coordinator if host.node else None
    catalog = coordinator.cluster.placement.catalog if coordinator else host.last_catalog
    names = catalog.members if catalog else host.addresses.listed
    nodes = [_node_status(host, name, catalog) for name in names]
    margin, frail_tables = _margins(coordinator) if coordinator else (-1, [])
    losses = _losses(coordinator) if coordinator else []
    foreign_keys = coordinator.schemas.latest.foreign_keys if coordinator else None
    status = Status(
        node=host.name,
        cluster=catalog.cluster if catalog else None,
        replicas=catalog.replicas if catalog else host.config.replicas,
        shards=len(catalog.shards) if catalog else host.config.shards,
        can_commit=problem is None,
        problem=problem,
        nodes=nodes,
        summary="",
        problems=[problem, *losses] if problem else [*losses],
        can_lose=max(0, margin),
        changing=_changing(host),
        moving=_moving(coordinator) if coordinator else 0,
        sqlite=sqlite.BUILD,
        damaged=bool(losses),
        idempotency_seconds=host.config.limits.idempotency_seconds,
        placement=[list(replicas) for replicas in catalog.shards] if catalog else [],
        foreign_keys=foreign_keys,
        notices=[FOREIGN_KEYS_OFF] * (foreign_keys is False),
    )
    changing = status.changing or status.moving > 0
    has_spare = catalog is not None and len(catalog.staying) > catalog.replicas
    troubles = [
        trouble
        for node in nodes
        if (trouble := _trouble(node, changing, has_spare, has_majorities=margin >= 0))
    ]
    status.changing = changing
    status.problems += [*troubles, *frail_tables, *about_tables]
    status.summary = _summary(status, bool(about_tables))
    return status


def _node_status(host: Host, name: str, catalog: Catalog | None) -> NodeStatus:
    node = host.node
    up = node is not None and name in node.peers.up
    report = node.coordinator.progress.reports.get(name) if node and node.coordinator else None
    lag = report.lag_seconds if report and up else None
    address = host.addresses.of(name, catalog)
    return NodeStatus(
        name=name,
        up=up,
        http=address.http,
        peer=address.peer,
        state=_state(name, catalog) if catalog else "joining",
        shards=sum(name in replicas for replicas in catalog.shards) if catalog else 0,
        council=catalog is not None and name in catalog.map.council,
        lag_seconds=None if lag is None else round(lag, 3),
        rows_copied=report.rows_copied if report else 0,
        mended=host.damage.latest if name == host.name else report.mended if report else None,
        problem=node.membership.problems.get(name) if node else None,
    )


def _losses(node: Coordinator) -> list[str]:
    reports = {name: r.losses for name, r in node.progress.reports.items() if r.losses.counts}
    if not reports:
        return []
    return list(damage.sentences(reports, LockNames(node.schemas.latest), limits.LISTED_LOSSES))


def _state(name: str, catalog: Catalog) -> Literal["member", "joining", "rebuilding", "leaving"]:
    if catalog.members[name].leaving:
        return "leaving"
    if name not in catalog.map.slots:
        return "joining"
    return "rebuilding" if name in catalog.map.lost else "member"


def _margin(node: Coordinator, groups: Iterable[Group]) -> int:
    up = node.cluster.peers.up
    return min(len(up.intersection(s)) - majority(s) for group in groups for s in sets_of(group))


def _margins(node: Coordinator) -> tuple[int, list[str]]:
    """Return how many more nodes may be lost, and in words, the tables that bear fewer.

    The number is negative if some majority is lost already.
    """
    placement = node.cluster.placement
    usual = _margin(node, [placement.council, *placement.groups])
    frail: dict[str, int] = {}
    for shard, table in node.reconfigurer.pinned_tables.items():
        if (margin := _margin(node, [placement.group_of[shard]])) < frail.get(table, usual):
            frail[table] = margin
    said = [
        f"The table {table} has no majority."
        if margin < 0
        else f"The table {table} can spare {margin} of its nodes, which is fewer than the rest."
        for table, margin in frail.items()
    ]
    return min([usual, *frail.values()]), said


def _changing(host: Host) -> bool:
    node = host.node
    if not (node and node.coordinator and node.membership.voting) or node.membership.ending:
        return True
    reconfigurer, catalog = (
        node.coordinator.reconfigurer,
        node.coordinator.cluster.placement.catalog,
    )
    # One that has not reported yet may have blank replicas.
    unheard = catalog.epoch and node.peers.up - node.coordinator.progress.reports.keys()
    return bool(catalog.target or reconfigurer.plan or reconfigurer.proposed or unheard)


def _moving(node: Coordinator) -> int:
    catalog, reports = node.cluster.placement.catalog, node.progress.reports
    wanted = (node.reconfigurer.plan or catalog).target or catalog.map

    def lacks(name: str, shard: int) -> bool:
        if name in reports and catalog.epoch:
            return not reports[name].complete.get(shard)
        return name not in catalog.shards[shard] or name in catalog.map.lost

    return sum(
        any(lacks(name, shard) for name in replicas) for shard, replicas in enumerate(wanted.shards)
    )


def _trouble(node: NodeStatus, changing: bool, has_spare: bool, has_majorities: bool) -> str | None:
    if node.problem:
        return node.problem
    if not node.up and node.state != "leaving":
        waits = " Shards may not move until then." if changing else ""
        return f"{node.name} is down. {_remedy(node, has_spare, has_majorities)}{waits}"
    if (node.lag_seconds or 0) > WORRYING_LAG_SECONDS:
        return f"{node.name} is {node.lag_seconds:.0f} s behind, and catching up."
    return None


def _remedy(node: NodeStatus, has_spare: bool, has_majorities: bool) -> str:
    """Say what to do about a node that is down, leaving out what the cluster would refuse."""
    # Nothing has to be copied from a node that is still joining.
    if has_spare and (has_majorities or node.state == "joining"):
        return f"Start it, or `quorlite cluster remove {node.name}`."
    if has_majorities:
        return "Start it. If it is gone for good, first add a node with `quorlite node --join`."
    return "Start it."


def _summary(status: Status, tables_limited: bool) -> str:
    if not status.can_commit:
        return f"Unavailable: node {status.node} cannot commit."
    margin = {0: "No node", 1: "Any one node"}.get(status.can_lose, f"Any {status.can_lose} nodes")
    if missing := [node.name for node in status.nodes if not node.up]:
        margin = margin.replace(" node", " more node")
        state = f"Degraded: node {status.node} can commit, but without {', '.join(missing)}."
    elif status.damaged:
        state = "Damaged: every node is up, but something is lost."
    elif status.changing:
        state = "Changing: every node is up."
    elif tables_limited:
        state = "Limited: every node is up, but some tables are being rebuilt or need attention."
    else:
        copies = "1 replica" if status.replicas == 1 else f"{status.replicas} replicas"
        state = f"Healthy: every node is up, and each of the {status.shards} shards has {copies}."
    if status.moving:
        state += f" {status.moving} of {status.shards} shards are still to be copied."
    return f"{state} {margin} may be lost."
