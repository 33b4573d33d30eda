"""Describes the cluster as one node sees it, in figures and in words."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from quorlite.nodes import sqlite
from quorlite.protocol import limits
from quorlite.protocol.answers.cluster import FOREIGN_KEYS_OFF, NodeStatus, Status
from quorlite.protocol.catalog import Catalog
from quorlite.protocol.messages import Condition
from quorlite.query.schema.lock_names import LockNames
from quorlite.server.host import Host
from quorlite.server.monitoring import damage
from quorlite.server.node import Coordinator
from quorlite.server.reports import zones
from quorlite.server.reports.conditions import catching_up, disk_status, sentences
from quorlite.server.reports.margins import Margins, is_stalled


def status_of(
    host: Host, conditions: Mapping[str, Condition], about_tables: Sequence[str] = ()
) -> Status:
    problem = host.problem()
    coordinator = host.node.coordinator if host.node else None
    catalog = coordinator.cluster.placement.catalog if coordinator else host.last_catalog
    names = catalog.members if catalog else host.addresses.listed
    up = coordinator.cluster.peers.up if coordinator else ()
    conditions = {name: condition for name, condition in conditions.items() if name in up}
    nodes = [_node_status(host, name, catalog, conditions.get(name)) for name in names]
    margins = _margins(coordinator, conditions) if coordinator else None
    losses = _losses(coordinator, conditions) if coordinator else []
    foreign_keys = coordinator.schemas.latest.foreign_keys if coordinator else None
    status = Status(
        node=host.name,
        cluster=catalog.cluster if catalog else None,
        replicas=catalog.replicas if catalog else host.config.replicas,
        shards=len(catalog.shards) if catalog else host.config.shards,
        can_commit=problem is None,
        can_grow=problem is None and margins is not None and margins.can_grow,
        problem=problem,
        nodes=nodes,
        summary="",
        problems=[problem, *losses] if problem else [*losses],
        can_lose=margins.can_lose if margins else 0,
        can_lose_zones=zones.dispensable(catalog, up, margins) if catalog and margins else [],
        changing=_changing(host),
        moving=_moving(coordinator) if coordinator else 0,
        sqlite=sqlite.BUILD,
        damaged=bool(losses),
        idempotency_seconds=host.config.limits.idempotency_seconds,
        placement=[list(replicas) for replicas in catalog.shards] if catalog else [],
        foreign_keys=foreign_keys,
        notices=[FOREIGN_KEYS_OFF] * (foreign_keys is False),
    )
    status.changing |= status.moving > 0
    # A node that is not running knows nothing of the others, and must not call them down.
    if coordinator and margins:
        has_spare = len(coordinator.cluster.placement.catalog.staying) > status.replicas
        for node in nodes:
            condition = conditions.get(node.name)
            status.problems += _troubles(status, node, condition, has_spare, margins)
        status.problems += _frail_tables(coordinator, margins)
        placed = coordinator.reconfigurer.pinned_tables
        status.notices += zones.notices(coordinator.cluster.placement.catalog, placed)
    else:
        status.problems += [node.problem for node in nodes if node.problem]
    status.problems += about_tables
    status.summary = _summary(status, conditions, bool(about_tables))
    return status


def _node_status(
    host: Host, name: str, catalog: Catalog | None, condition: Condition | None
) -> NodeStatus:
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
        behind=catching_up(condition.shortfall) if condition else None,
        disk=disk_status(condition.disk) if condition else None,
        zone=(catalog or host.config.plan).zones.get(name),
    )


def _losses(node: Coordinator, conditions: Mapping[str, Condition]) -> list[str]:
    latest = {name: each.losses for name, each in node.progress.reports.items()}
    latest |= {name: each.losses for name, each in conditions.items()}
    reports = {name: losses for name, losses in latest.items() if losses.counts}
    if not reports:
        return []
    return list(damage.sentences(reports, LockNames(node.schemas.latest), limits.LISTED_LOSSES))


def _state(name: str, catalog: Catalog) -> Literal["member", "joining", "rebuilding", "leaving"]:
    if catalog.members[name].leaving:
        return "leaving"
    if name not in catalog.map.slots:
        return "joining"
    return "rebuilding" if name in catalog.map.lost else "member"


def _margins(node: Coordinator, conditions: Mapping[str, Condition]) -> Margins:
    cluster = node.cluster
    return Margins(cluster.placement, cluster.peers.up, conditions, node.reconfigurer.pinned_tables)


def _frail_tables(node: Coordinator, margins: Margins) -> Iterator[str]:
    """Name the tables that can bear the loss of fewer nodes than the rest."""
    shards: defaultdict[str, list[int]] = defaultdict(list)
    for shard, table in node.reconfigurer.pinned_tables.items():
        shards[table].append(shard)
    for table, own in shards.items():
        if not margins.reaches(own) and margins.reaches(margins.usual):
            yield f"The table {table} has no majority."
        elif (spare := max(0, margins.spare(own))) < margins.spare(margins.usual):
            yield f"The table {table} can spare {spare} of its nodes, which is fewer than the rest."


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
    rezoned = catalog.members[host.name].zone != host.config.nodes[host.name].zone
    return bool(catalog.target or reconfigurer.plan or reconfigurer.proposed or unheard or rezoned)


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


def _troubles(
    status: Status, node: NodeStatus, condition: Condition | None, has_spare: bool, margins: Margins
) -> Iterator[str]:
    if node.problem:
        yield node.problem
    elif condition:
        yield from sentences(node.name, condition, status.can_commit)
    elif node.up:
        yield f"{node.name} is up, but has not answered in time. It may be overloaded."
    elif node.state != "leaving":
        remedy = _remedy(node, has_spare, margins.has_majorities)
        waits = " Shards may not move until then." if status.changing else ""
        yield f"{node.name} is down. {remedy}{waits}"


def _remedy(node: NodeStatus, has_spare: bool, has_majorities: bool) -> str:
    """Say what to do about a node that is down, leaving out what the cluster would refuse."""
    # Nothing has to be copied from a node that is still joining.
    if has_spare and (has_majorities or node.state == "joining"):
        return f"Start it, or `quorlite cluster remove {node.name}`."
    if has_majorities:
        return "Start it. If it is gone for good, first add a node with `quorlite node --join`."
    return "Start it."


def _weaknesses(nodes: list[NodeStatus], conditions: Mapping[str, Condition]) -> Iterator[str]:
    """Say in a few words what keeps each node that is up from counting in full."""
    for node in nodes:
        if (condition := conditions.get(node.name)) is None or is_stalled(condition):
            yield f"{node.name} is slow"
        elif condition.disk.is_full:
            yield f"the disk of {node.name} is full"
        elif node.behind:
            yield f"{node.name} is behind"


def _summary(status: Status, conditions: Mapping[str, Condition], tables_limited: bool) -> str:
    if not status.can_commit:
        return f"Unavailable: node {status.node} cannot commit."
    margin = {0: "No node", 1: "Any one node"}.get(status.can_lose, f"Any {status.can_lose} nodes")
    if not status.can_grow:
        state = "Full: writes that add data are refused. Reads, deletes and backups go on."
    elif missing := [node.name for node in status.nodes if not node.up]:
        margin = margin.replace(" node", " more node")
        state = f"Degraded: node {status.node} can commit, but without {', '.join(missing)}."
    elif status.damaged:
        state = "Damaged: every node is up, but something is lost."
    elif status.changing:
        state = "Changing: every node is up."
    elif weaknesses := " and ".join(_weaknesses(status.nodes, conditions)):
        state = f"Degraded: every node is up, but {weaknesses}."
    elif low := [name for name, condition in conditions.items() if condition.disk.is_low]:
        state = f"Filling: every node is up, but little room is left on {', '.join(sorted(low))}."
    elif tables_limited or any(condition.sort_failure for condition in conditions.values()):
        state = "Limited: every node is up, but some tables are being rebuilt or need attention."
    else:
        copies = "1 replica" if status.replicas == 1 else f"{status.replicas} replicas"
        state = f"Healthy: every node is up, and each of the {status.shards} shards has {copies}."
    if status.moving:
        state += f" {status.moving} of {status.shards} shards are still to be copied."
    state += f" {margin} may be lost."
    if any(node.zone for node in status.nodes):
        state += f" {zones.in_words(status.can_lose_zones)}"
    return state
