"""Serves the routes behind `quorlite backup` and `quorlite restore`."""

import asyncio
import sys

from msgspec import Raw

from quorlite.coordinator.operations import Operation
from quorlite.protocol import api, backup_api
from quorlite.protocol.answers import Empty
from quorlite.protocol.answers.bulk import Manifest, RowsPage
from quorlite.protocol.answers.data import Written
from quorlite.protocol.errors import NotFound
from quorlite.protocol.messages import RaiseClock
from quorlite.protocol.operations import Sql
from quorlite.query.export.stored_tables import backup_page, manifest_of
from quorlite.query.parse.statement import restoring
from quorlite.query.parse.tokens import folded
from quorlite.query.schema.databases import everything_in
from quorlite.query.schema.model import Relation, Schema
from quorlite.query.scratch.results import result_of
from quorlite.query.write.sequences import sequence_item
from quorlite.server.api.route import Route, RouteInput
from quorlite.server.node import Coordinator


def _database(shared: Schema, name: str) -> Schema:
    if name not in shared.databases:
        raise NotFound(f"There is no database {name[:100]!r}.")
    return shared.databases[name]


def _table(schema: Schema, name: str) -> Relation:
    if folded(name) not in schema.relations:
        raise NotFound(f"There is no table {name[:100]!r}.")
    return schema.relations[folded(name)]


async def backup_manifest(node: Coordinator, request: RouteInput) -> object:
    cluster, version = node.cluster, request.query.version
    schema = await node.schemas.as_of(version)
    relations, catalog = everything_in(schema).by_id, cluster.placement.catalog
    marks = await asyncio.gather(
        *[cluster.reads.item(sequence_item(r), version) for r in relations.values()]
    )
    written = await cluster.reservations.written()
    return manifest_of(schema, dict(zip(relations, marks, strict=True)), written, catalog, version)


async def backup_rows(node: Coordinator, request: RouteInput) -> object:
    query: backup_api.RowsQuery = request.query
    schema = _database(await node.schemas.as_of(query.version), query.database)
    relation = _table(schema, query.table)
    if relation.derivation and relation.derivation.base in schema.stale and not relation.disabled:
        return {"rows": [], "cursor": None}
    await node.schemas.check_kept(relation, query.version)
    rows, rest = await backup_page(
        node.cluster, relation, query.version, bytes.fromhex(query.cursor)
    )
    return {
        "rows": Raw(result_of((), rows, sys.maxsize).rows),
        "cursor": None if rest is None else rest.hex(),
    }


async def restore_clock(node: Coordinator, request: RouteInput) -> object:
    cluster = node.cluster
    await cluster.peers.quorum(RaiseClock(request.body.version), [cluster.council.members])
    return {}


async def restore_ids(node: Coordinator, request: RouteInput) -> object:
    schema = _database(await node.schemas.as_of(None), request.body.database)
    relation = _table(schema, request.body.table)
    await node.cluster.reservations.raise_to(relation.counter, request.body.highest_id)
    return {}


async def restore_rows(node: Coordinator, request: RouteInput) -> object:
    ops: list[Operation] = []
    for op in request.body.ops:
        if not isinstance(op, Sql):
            ops.append(op)
            continue
        bound = await node.sql.parse(op)
        if bound.statement.verb in ("INSERT", "CREATE"):
            bound.statement = restoring(bound.statement)
        ops.append(bound)
    return {"version": (await node.requests.atomic(ops, request.idempotency)).version}


ROUTES = (
    Route(
        "GET",
        "/v1/backup/manifest",
        "A snapshot's schema",
        Manifest,
        backup_manifest,
        query=backup_api.ManifestQuery,
    ),
    Route(
        "GET",
        "/v1/backup/rows",
        "One page of a table in a snapshot",
        RowsPage,
        backup_rows,
        query=backup_api.RowsQuery,
    ),
    Route(
        "POST",
        "/v1/restore/clock",
        "Give later commits versions above this one",
        Empty,
        restore_clock,
        body=backup_api.ClockFloor,
        administers=True,
    ),
    Route(
        "POST",
        "/v1/restore/ids",
        "Start a new table's automatic ids above this one",
        Empty,
        restore_ids,
        body=backup_api.IdFloor,
        administers=True,
    ),
    Route(
        "POST",
        "/v1/restore/rows",
        "A transaction that stores rows and definitions as they are given",
        Written,
        restore_rows,
        body=api.Atomic,
        commits=True,
        administers=True,
    ),
)
