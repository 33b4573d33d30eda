"""Defines the routes of Hrana, the protocol of libSQL's clients."""

from functools import partial

from quorlite.protocol.answers import Empty
from quorlite.server.api.route import Lines, Route, RouteInput
from quorlite.server.host import Host
from quorlite.server.hrana.messages import CursorBody, PipelineAnswer, PipelineBody


def supported(host: Host) -> Empty:
    return Empty()


async def pipeline(host: Host, request: RouteInput) -> bytes:
    return await host.hrana.pipeline(request.body, request.caller)


async def cursor(host: Host, request: RouteInput) -> Lines:
    return Lines(*await host.hrana.cursor(request.body, request.caller))


# Clients ask this with no token.
_version = partial(
    Route, "GET", summary="Hrana is spoken", answer=Empty, on_host=supported, public=True
)
_pipeline = partial(
    Route,
    "POST",
    summary="Run requests on a Hrana stream",
    answer=PipelineAnswer,
    on_stream=pipeline,
    body=PipelineBody,
    reads=True,
)

ROUTES = (
    _version("/v2", name="hrana_2"),
    _version("/v3", name="hrana_3"),
    _pipeline("/v2/pipeline", name="pipeline_2"),
    _pipeline("/v3/pipeline", name="pipeline_3"),
    Route(
        "POST",
        "/v3/cursor",
        "Run a batch on a Hrana stream, with its results as lines",
        Lines,
        on_stream=cursor,
        body=CursorBody,
        reads=True,
    ),
)
# An error on these has Hrana's shape.
STREAM_PATHS = frozenset(route.path for route in ROUTES if route.on_stream)
