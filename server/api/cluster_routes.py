"""Defines the routes that change a cluster. They return as soon as the change has begun."""

from quorlite.protocol import api
from quorlite.protocol.answers import Empty
from quorlite.server.api.route import Route, RouteInput
from quorlite.server.node import Coordinator


async def remove(node: Coordinator, request: RouteInput) -> object:
    await node.reconfigurer.remove(request.body.node)
    return {}


async def set_replicas(node: Coordinator, request: RouteInput) -> object:
    await node.reconfigurer.set_replicas(request.body.replicas)
    return {}


ROUTES = tuple(
    Route("POST", f"/v1/cluster/{name}", summary, Empty, handler, body=body, administers=True)
    for name, summary, handler, body in (
        ("remove", "Start to remove a node", remove, api.Removal),
        ("replicas", "Start to change the number of replicas", set_replicas, api.Redundancy),
    )
)
