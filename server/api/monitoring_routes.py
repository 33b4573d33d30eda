"""Defines the routes that show how a cluster is doing."""

from msgspec.structs import asdict

from quorlite.protocol import api
from quorlite.protocol.answers.cluster import (
    Activity,
    Health,
    Status,
    Traffic,
    TransactionCancelled,
)
from quorlite.protocol.errors import Unavailable, UnknownTransaction
from quorlite.protocol.messages import AskTraffic, CancelTransaction
from quorlite.server.api import console_routes
from quorlite.server.api.route import Document, Route, RouteInput
from quorlite.server.host import Host
from quorlite.server.monitoring.metrics import BOUNDS_SECONDS
from quorlite.server.monitoring.monitor import coordinator_of
from quorlite.server.node import Coordinator
from quorlite.server.reports import prometheus
from quorlite.server.reports.activity import activity_of
from quorlite.server.reports.conditions import conditions_of, disk_state
from quorlite.server.reports.status import status_of


def health(host: Host) -> Health:
    if problem := host.problem():
        raise Unavailable(problem)
    assert host.node
    replica = host.node.replica
    caught_up = replica is not None and not replica.meter.shortfall().shards
    return Health(node=host.name, caught_up=caught_up, disk=disk_state(host.node.room.use))


async def status(host: Host) -> Status:
    node = host.node.coordinator if host.node else None
    about_tables = await node.sql.findings.problems() if node else []
    return status_of(host, await conditions_of(host), about_tables)


async def metrics(host: Host) -> Document:
    exposition = prometheus.exposition(host, status_of(host, await conditions_of(host)))
    return Document(exposition, {"Content-Type": prometheus.CONTENT_TYPE})


async def traffic(node: Coordinator, _: RouteInput) -> object:
    answers, unreachable = await node.monitor.ask_all(AskTraffic())
    nodes = {name: asdict(answer) for name, answer in answers.items()}
    return {"bounds_seconds": BOUNDS_SECONDS, "nodes": nodes, "unreachable": unreachable}


async def activity(node: Coordinator, _: RouteInput) -> object:
    return await activity_of(node)


async def cancel_transaction(node: Coordinator, request: RouteInput) -> object:
    shown, coordinator = request.body.id, coordinator_of(request.body.id)
    if coordinator in node.monitor.nodes:
        answer = await node.monitor.ask(coordinator, CancelTransaction(shown))
        if answer is None:
            raise Unavailable(
                f"Node {coordinator} has that transaction, and cannot be reached from here. Ask "
                "it directly. If it is down, its transactions have lost their locks already."
            )
        if answer.found:
            return {"cancelled": answer.cancelled}
    raise UnknownTransaction(
        f"No open transaction has the id {shown!r}. It has ended, or is a single request on "
        "keys, which ends by itself. `quorlite activity` lists those that can be cancelled."
    )


ROUTES = (
    Route("GET", "/v1/health", "Whether this node can commit", Health, on_host=health, public=True),
    Route("GET", "/v1/status", "The members and their health", Status, on_host=status),
    Route("GET", "/metrics", "This node's metrics, for Prometheus", Document, on_host=metrics),
    Route("GET", "/v1/traffic", "Every node's counts of requests", Traffic, traffic),
    Route(
        "GET",
        "/v1/activity",
        "The cluster's open transactions, lock waits and recent deadlocks",
        Activity,
        activity,
    ),
    Route(
        "POST",
        "/v1/activity/cancel",
        "Cancel a transaction on any node",
        TransactionCancelled,
        cancel_transaction,
        body=api.TransactionToCancel,
        administers=True,
    ),
    *console_routes.ROUTES,
)
