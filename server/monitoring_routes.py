"""The routes that show how a cluster is doing."""

from quorlite.protocol import api
from quorlite.protocol.errors import Unavailable
from quorlite.server.host import Host
from quorlite.server.route import Route
from quorlite.server.status import status_of


def health(host: Host) -> api.Health:
    if problem := host.problem():
        raise Unavailable(problem)
    return api.Health(node=host.name)


ROUTES = (
    Route(
        "GET", "/v1/health", "Whether this node can commit", api.Health, on_host=health, public=True
    ),
    Route("GET", "/v1/status", "The members and their health", api.Status, on_host=status_of),
)
