"""Defines the routes for keys, transactions and SQL."""

import asyncio
from collections.abc import Sequence
from functools import partial, wraps
from itertools import chain

import msgspec
from msgspec import Raw

from quorlite.coordinator import keys
from quorlite.coordinator.operations import Operation, Program
from quorlite.coordinator.outcome import Outcome
from quorlite.protocol import api, limits
from quorlite.protocol.answers import Empty
from quorlite.protocol.answers.cluster import Location
from quorlite.protocol.answers.data import (
    Begun,
    Cancellation,
    Committed,
    Deleted,
    Entry,
    ProgressReport,
    Results,
    ScanPage,
    SqlResult,
    Written,
)
from quorlite.protocol.errors import BadRequest, NotFound, TooLarge, Unsupported
from quorlite.protocol.operations import Check, Delete, KeyOperation, Put, SqlStatement
from quorlite.query.engine import BoundStatement, RunningStatement
from quorlite.query.scratch.streaming import ResultStream
from quorlite.server.api import read_only
from quorlite.server.api.cursors import Cursor
from quorlite.server.api.route import Handler, Lines, Route, RouteInput, Tagged
from quorlite.server.node import Coordinator

_encode = msgspec.json.Encoder().encode


async def locate(node: Coordinator, request: RouteInput) -> object:
    shard = keys.item_of(node.cluster, request.query.key).shard
    return {"shard": shard, "replicas": node.cluster.placement.queue_order[shard]}


async def get(node: Coordinator, request: RouteInput) -> object:
    query: api.GetQuery = request.query
    entry = await node.requests.get(request.subject, query.consistency == "stale", query.as_of)
    if entry is None:
        raise NotFound(f"There is no key {request.subject!r}.")
    version, expires = entry["version"], "ttl" in entry
    if precondition := request.precondition:
        precondition.check_match(version)
        if precondition.is_excluded(version):
            return Tagged(None, version, expires)
    return Tagged(_encode(entry), version, expires)


def _conditional(request: RouteInput, write: Operation) -> list[Operation]:
    ops: list[Operation] = [request.precondition] if request.precondition else []
    if (version := request.query.if_version) is not None:
        ops.append(Check(op="check", key=request.subject, version=version))
    return [*ops, write]


async def put(node: Coordinator, request: RouteInput) -> object:
    query: api.PutQuery = request.query
    key, value, idempotency = request.subject, request.body, request.idempotency
    expires = query.ttl or query.keep_ttl or query.lease
    if query.if_version is None and not (expires or request.precondition):
        version = await node.requests.put(key, value, idempotency)
    else:
        write = Put(
            op="put",
            key=key,
            value=value,
            ttl=query.ttl,
            keep_ttl=query.keep_ttl,
            lease=query.lease,
        )
        version = (await node.requests.atomic(_conditional(request, write), idempotency)).version
    return Tagged(b'{"version":%d}' % version, version)


async def delete(node: Coordinator, request: RouteInput) -> object:
    write = Delete(op="delete", key=request.subject)
    outcome = await node.requests.atomic(_conditional(request, write), request.idempotency)
    return {"version": outcome.version, **msgspec.json.decode(outcome.results)[-1]}


async def scan(node: Coordinator, request: RouteInput) -> object:
    query: api.ScanQuery = request.query
    span, reverse, version = keys.span_of(node.cluster, query), query.reverse, query.as_of
    limit, most = query.limit or api.DEFAULT_PAGE_ITEMS, node.cluster.limits.transaction_rows
    if query.limit and query.limit > most:
        raise TooLarge(
            f"A page may have {most:,} items (transaction_rows); follow the cursor.",
            "transaction_rows",
        )
    if query.cursor:
        cursor = Cursor.decode(query.cursor)
        if "reverse" in query.model_fields_set and reverse != cursor.reverse:
            raise BadRequest("The cursor is from a scan in the other direction.")
        if version not in (None, cursor.version):
            raise BadRequest("The cursor is from a scan as of another version.")
        span = span.within(cursor.rest.low, cursor.rest.high)
        reverse, version = cursor.reverse, cursor.version
    items, version, rest = await node.requests.page(span, reverse, limit, version)
    return {
        "items": items,
        "version": version,
        "cursor": Cursor(version, reverse, rest).encode() if rest else None,
    }


async def _parsed(
    node: Coordinator, request: RouteInput, given: Sequence[KeyOperation | SqlStatement]
) -> list[Operation]:
    if request.read_only:
        given = [read_only.named_apart(op) if isinstance(op, SqlStatement) else op for op in given]
    ops: list[Operation] = []
    for op in given:
        ops.append(await node.sql.parse(op) if isinstance(op, SqlStatement) else op)
        if len(ops) % limits.SLICE_ROWS == 0:
            await asyncio.sleep(0)
    if request.read_only:
        read_only.check_operations(node, ops)
    asking = [op for op in ops if isinstance(op, BoundStatement) and op.request.stream]
    # The answer to a write, or to a key, may have to be given again. So it must be whole.
    if asking and not (request.idempotency or _writes(node, ops)):
        request.streams = [ResultStream(node.sql.stream_space) for _ in asking]
        for bound, stream in zip(asking, request.streams, strict=True):
            bound.stream = stream
    return ops


def _writes(node: Coordinator, ops: Sequence[Operation]) -> bool:
    statements = [op for op in ops if isinstance(op, BoundStatement)]
    if len(statements) < len(ops):
        return Program(node.cluster, ops).writes
    return any(op.writes for op in statements)


def _streaming(handler: Handler) -> Handler:
    """Have the rows that a handler's statements have streamed follow its answer, or be freed."""

    @wraps(handler)
    async def with_rows(node: Coordinator, request: RouteInput) -> object:
        try:
            answer = await handler(node, request)
        except BaseException:
            for stream in request.streams:
                stream.close()
            raise
        if not (spools := [stream.pages for stream in request.streams if stream.pages]):
            return answer
        lines = (line + b"\n" for line in chain([_encode(answer)], *spools))
        begun = answer.get("txn") if isinstance(answer, dict) else None
        return Lines(lines, request.streams, begun or request.subject)

    return with_rows


def _transaction(node: Coordinator, request: RouteInput) -> str:
    if request.read_only:
        read_only.check_transaction(node, request.subject)
    return request.subject


async def _run_whole(
    node: Coordinator, request: RouteInput, given: Sequence[KeyOperation | SqlStatement]
) -> Outcome:
    ops = await _parsed(node, request, given)
    if (
        len(ops) == 1
        and isinstance(ops[0], BoundStatement)
        and ops[0].statement.verb == "SAVEPOINT"
    ):
        raise Unsupported(
            "A SAVEPOINT that is its own transaction could undo nothing. Begin a transaction first."
        )
    if request.body.as_of is not None:
        return await node.requests.read_as_of(ops, request.body.as_of)
    return await node.requests.atomic(ops, request.idempotency)


@_streaming
async def atomic(node: Coordinator, request: RouteInput) -> object:
    outcome = await _run_whole(node, request, request.body.ops)
    return {"version": outcome.version, "results": Raw(outcome.results)}


@_streaming
async def sql(node: Coordinator, request: RouteInput) -> object:
    return Raw((await _run_whole(node, request, [request.body])).results[1:-1])


def _named(node: Coordinator, request: RouteInput, statement_id: str) -> list[RunningStatement]:
    """Return the statements with this id. The read-only token finds only its own."""
    runs = node.sql.named(read_only.STATEMENT_PREFIX + statement_id)
    return runs if request.read_only else runs + node.sql.named(statement_id)


async def cancel(node: Coordinator, request: RouteInput) -> object:
    runs = _named(node, request, request.subject or request.body.id)
    for run in runs:
        node.sql.stop(run)
    return {"cancelled": bool(runs)}


async def progress(node: Coordinator, request: RouteInput) -> object:
    runs = _named(node, request, request.query.id)
    return ProgressReport(runs[0].txn.progress.shown() if runs else None)


def _once(handler: Handler) -> Handler:
    """Have a handler run once for each idempotency key of a transaction, or of those that begin."""

    @wraps(handler)
    async def remembering(node: Coordinator, request: RouteInput) -> object:
        async def work() -> bytes:
            return _encode(await handler(node, request))

        if request.idempotency is None:
            return await handler(node, request)
        return Raw(await node.transactions.repeats.once(request.subject, request.idempotency, work))

    return remembering


@_streaming
@_once
async def begin(node: Coordinator, request: RouteInput) -> object:
    body: api.Begin = request.body
    if request.read_only and not (body.read_only or body.deferred):
        raise read_only.forbidden("begin a transaction that takes locks; make it `read_only`")
    ops = await _parsed(node, request, body.ops)
    token, results = await node.transactions.begin(
        ops,
        # The read-only token's deferred transaction can never come to write.
        body.read_only or request.read_only,
        body.retry_of,
        body.hold,
        body.as_of,
        request.idempotency,
        body.deferred,
    )
    return {"txn": token, "results": Raw(results)}


@_streaming
@_once
async def run(node: Coordinator, request: RouteInput) -> object:
    ops = await _parsed(node, request, request.body.ops)
    results = await node.transactions.run(_transaction(node, request), ops, request.idempotency)
    return {"results": Raw(results)}


@_streaming
async def commit(node: Coordinator, request: RouteInput) -> object:
    ops = await _parsed(node, request, request.body.ops)
    transactions, token, idempotency = node.transactions, request.subject, request.idempotency

    async def end(node: Coordinator, request: RouteInput) -> object:
        # The key would become a row, and with somebody else's a commit could be fenced off.
        recorded = None if request.read_only else idempotency
        outcome = await transactions.commit(
            _transaction(node, request), ops, recorded, request.body.stay_open
        )
        return {"version": outcome.version, "results": Raw(outcome.results)}

    # A commit that writes records its own answer, for any node to repeat.
    in_memory = idempotency and (
        transactions.repeats.has(token, idempotency) or transactions.only_reads(token, ops)
    )
    return await (_once(end) if in_memory else end)(node, request)


@_once
async def rollback(node: Coordinator, request: RouteInput) -> object:
    await node.transactions.rollback(_transaction(node, request))
    return {}


KEY = "/v1/kv/{key}"
# The same routes with the key as an option, since proxies and browsers rewrite paths.
KEY_IN_QUERY = "/v1/kv/"
TXN = "/v1/txns/{txn}"
CANCEL = "/v1/sql/{id}/cancel"
CANCEL_IN_BODY = "/v1/sql/cancel"

_post = partial(Route, "POST", reads=True)
_step = partial(_post, remembers=True)
_get = partial(Route, "GET", summary="Read a key", answer=Entry, handler=get)
_put = partial(Route, "PUT", summary="Write a key", answer=Written, handler=put, body=Raw)
_delete = partial(Route, "DELETE", summary="Delete a key", answer=Deleted, handler=delete)

ROUTES = (
    Route("GET", "/v1/locate", "Where a key lives", Location, locate, query=api.KeyQuery),
    Route("GET", "/v1/kv", "One page of a scan", ScanPage, scan, query=api.ScanQuery),
    _get(KEY, query=api.GetQuery),
    _put(KEY, query=api.PutQuery, commits=True),
    _delete(KEY, query=api.DeleteQuery, commits=True),
    _get(KEY_IN_QUERY, query=api.KeyedGetQuery, name="get_by_query"),
    _put(KEY_IN_QUERY, query=api.KeyedPutQuery, commits=True, name="put_by_query"),
    _delete(KEY_IN_QUERY, query=api.KeyedDeleteQuery, commits=True, name="delete_by_query"),
    _post("/v1/atomic", "A transaction", Committed, atomic, body=api.AtomicAsOf, commits=True),
    _step("/v1/txns", "Begin a transaction", Begun, begin, body=api.Begin),
    _step(TXN, "Run operations in a transaction", Results, run, body=api.Operations),
    _step(f"{TXN}/commit", "Commit", Committed, commit, body=api.Commit, commits=True),
    _step(f"{TXN}/rollback", "Roll back", Empty, rollback, body=api.Empty),
    _post("/v1/sql", "A SQL statement", SqlResult, sql, body=api.SqlAsOf, commits=True),
    Route(
        "GET",
        "/v1/sql/progress",
        "How far a statement has got",
        ProgressReport,
        progress,
        query=api.StatementQuery,
    ),
    _post(CANCEL, "Cancel a statement", Cancellation, cancel, body=api.Empty),
    _post(
        CANCEL_IN_BODY,
        "Cancel a statement",
        Cancellation,
        cancel,
        body=api.StatementToCancel,
        name="cancel_by_body",
    ),
)
