"""Defines the change feed's two routes: a stream, and the same commits a batch at a time."""

from functools import partial
from math import inf

from msgspec import Raw

from quorlite.coordinator import keys
from quorlite.coordinator.snapshot import Snapshot
from quorlite.coordinator.watch.batches import ChangeBatch, ChangeSource
from quorlite.protocol import api
from quorlite.protocol.answers.data import Changes
from quorlite.query.export.watched import WatchedKeys, WatchedTable
from quorlite.query.parse.tokens import folded
from quorlite.query.schema.staleness import require_built
from quorlite.server.api.route import Route, RouteInput, StreamAnswer
from quorlite.server.node import Coordinator


async def _next(
    query: api.WatchQuery, after: int | None, wait: float, node: Coordinator
) -> ChangeBatch:
    source: ChangeSource = WatchedKeys(node.cluster)
    if query.table is not None and folded(query.table) != "kv":
        source = WatchedTable(query.table, node.cluster, node.schemas)
    return await node.feed.next(source, keys.encoded(node.cluster, query.prefix or ""), after, wait)


async def _start(node: Coordinator, query: api.WatchQuery) -> int:
    """Give the version to follow from. A materialized view can be watched only once it is built."""
    version = (await Snapshot.take(node.cluster, query.after)).version
    if query.table is not None and query.after is None:
        schema = await node.schemas.from_row(
            await node.cluster.reads.item(node.schemas.item, version)
        )
        if (relation := schema.relations.get(folded(query.table))) and relation.derivation:
            require_built(schema, relation)
    return version


async def watch(node: Coordinator, request: RouteInput) -> object:
    after = await _start(node, request.query)
    first = await _next(request.query, after, 0, node)
    return StreamAnswer(after, first, lambda after: partial(_next, request.query, after, inf))


async def changes(node: Coordinator, request: RouteInput) -> object:
    batch = await _next(request.query, await _start(node, request.query), request.query.wait, node)
    return {"commits": [Raw(line) for _, line in batch.lines], "version": batch.through}


WATCH, CHANGES = "/v1/watch", "/v1/changes"

ROUTES = (
    Route("GET", WATCH, "Follow a prefix or a table", StreamAnswer, watch, query=api.WatchQuery),
    Route("GET", CHANGES, "Its next commits", Changes, changes, query=api.ChangesQuery),
)
