"""Serves the routes behind `quorlite.dask`: a table's partitions, and their rows."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakKeyDictionary

from msgspec import Raw

from quorlite.coordinator import keys
from quorlite.protocol import limits, partition_api
from quorlite.protocol.answers.bulk import PartitionPage, Partitions, SelectedColumn
from quorlite.protocol.catalog import KV
from quorlite.protocol.errors import BadRequest, Overloaded, TooLarge
from quorlite.protocol.items import Span, Values
from quorlite.protocol.operations import Range, SqlStatement
from quorlite.query.engine import Engine
from quorlite.query.execute.fetch import LAGGING_SECONDS
from quorlite.query.export.partition_pages import read_page
from quorlite.query.export.partition_select import PartitionSelect, partition_select
from quorlite.query.export.partitions import partitions_of
from quorlite.query.scratch.results import result_of
from quorlite.server.api.route import Route, RouteInput
from quorlite.server.node import Coordinator

_pages_under_way: WeakKeyDictionary[Engine, int] = WeakKeyDictionary()


async def _selection(node: Coordinator, request: RouteInput) -> tuple[PartitionSelect, Span]:
    bound = await node.sql.parse(SqlStatement(sql=request.body.sql, params=request.body.params))
    schema = await node.schemas.as_of(request.query.version)
    select = partition_select(bound.statement, bound.parameters, schema)
    await node.schemas.check_kept(select.relation, request.query.version)
    if select.relation.table.id == KV.id:
        return select, keys.span_of(node.cluster, Range(prefix=request.query.prefix))
    if request.query.prefix:
        raise BadRequest(f"`prefix` is for the table kv; give {select.relation.name} a condition.")
    return select, Span(select.relation.table.id)


async def partitions(node: Coordinator, request: RouteInput) -> object:
    select, _ = await _selection(node, request)
    cluster = node.cluster
    return Partitions(
        columns=[
            SelectedColumn(name=field.name, affinity=field.affinity) for field in select.fields
        ],
        partitions=partitions_of(
            cluster.placement, select.relation.shards, request.query.count, cluster.peers.up
        ),
    )


async def partition_rows(node: Coordinator, request: RouteInput) -> object:
    query: partition_api.PartitionRowsQuery = request.query
    select, span = await _selection(node, request)
    shards = sorted(set(map(int, query.shards.split(","))))
    if strays := set(shards).difference(select.relation.shards):
        raise BadRequest(f"The table {select.relation.name} has no shard {min(strays)}.")
    span = span.within(bytes.fromhex(query.cursor), None)
    reports = node.progress.reports.items()
    lagging = {name for name, report in reports if (report.lag_seconds or 0) > LAGGING_SECONDS}
    async with _within_statement_limits(node):
        page = await read_page(node.cluster, select, query.version, shards, span, lagging)
        return {
            "rows": await _without_keys(page.rows),
            "cursor": None if page.next_key is None else page.next_key.hex(),
            "read_from": page.sites,
        }


@asynccontextmanager
async def _within_statement_limits(node: Coordinator) -> AsyncIterator[None]:
    """Hold the reading of a page to `concurrent_statements` and `statement_seconds`."""
    allowed, under_way = node.cluster.limits, _pages_under_way.get(node.sql, 0)
    if under_way >= allowed.concurrent_statements:
        raise Overloaded(
            f"Node {node.cluster.peers.name} is reading {under_way:,} pages of partitions "
            "(concurrent_statements); wait and try again."
        )
    _pages_under_way[node.sql] = under_way + 1
    try:
        async with asyncio.timeout(allowed.statement_seconds):
            yield
    except TimeoutError:
        raise TooLarge(
            f"A page of a partition may take {allowed.statement_seconds:g} s (statement_seconds).",
            "statement_seconds",
        ) from None
    finally:
        _pages_under_way[node.sql] -= 1


async def _without_keys(rows: list[Values]) -> Raw:
    """Encode rows as JSON without their keys, a slice at a time so that heartbeats keep flowing."""
    slices = []
    for start in range(0, len(rows), limits.SLICE_ROWS):
        selected = (row[1:] for row in rows[start : start + limits.SLICE_ROWS])
        slices.append(result_of((), selected, sys.maxsize).rows[1:-1])
        await asyncio.sleep(0)
    return Raw(b"[" + b",".join(slices) + b"]")


ROUTES = (
    Route(
        "POST",
        "/v1/partitions",
        "Divide a table in a snapshot into groups of shards",
        Partitions,
        partitions,
        query=partition_api.PartitionsQuery,
        body=partition_api.Select,
        reads=True,
    ),
    Route(
        "POST",
        "/v1/partitions/rows",
        "One page of some shards of a table in a snapshot",
        PartitionPage,
        partition_rows,
        query=partition_api.PartitionRowsQuery,
        body=partition_api.Select,
        reads=True,
    ),
)
