"""Answers a pipeline or a cursor, from the bytes of its request to those of its answer."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple, TypeVar

import msgspec

from quorlite.protocol.credentials import Caller
from quorlite.protocol.errors import QuorliteError
from quorlite.protocol.limits import KIB, Limits
from quorlite.protocol.runtime import Workers
from quorlite.protocol.sql_lexer import parameters_in
from quorlite.query.scratch.streaming import ResultStream
from quorlite.server.hrana import messages
from quorlite.server.hrana.batches import TURN_STEPS, BatchRun, StepOutcome
from quorlite.server.hrana.errors import failure_of
from quorlite.server.hrana.messages import Failure, Message, StmtResult
from quorlite.server.hrana.preparation import (
    Action,
    Statement,
    characters_in,
    decoded,
    prepare,
)
from quorlite.server.hrana.results import TURN_BYTES, CursorResult, ResultEncoder, columns_of
from quorlite.server.hrana.session import Server, Session
from quorlite.server.hrana.streams import Stream, Streams
from quorlite.server.hrana.values import encoded_rows
from quorlite.server.monitoring.metrics import Metrics

Done = TypeVar("Done")

# More than this is gone through off the event loop.
QUICK_BYTES = 32 * KIB

_encoder = msgspec.json.Encoder()
# These have done their work by the time that the request is prepared, or do it as it ends.
_BARE_RESPONSES: dict[type[messages.StreamRequest], messages.StreamResponse] = {
    messages.StoreSqlRequest: messages.StoreSqlResponse(),
    messages.CloseSqlRequest: messages.CloseSqlResponse(),
    messages.CloseRequest: messages.CloseResponse(),
}


@dataclass(slots=True)
class _Exchange:
    """Holds one HTTP request's use of a stream."""

    session: Session
    actions: list[Action]
    encoder: ResultEncoder
    next_baton: str | None = None


class CursorAnswer(NamedTuple):
    """Holds a cursor's lines, the streams that they are read from, and any open transaction."""

    pieces: Iterator[bytes]
    streams: list[ResultStream]
    transaction: str | None


class HranaService:
    """Serves the streams of one host."""

    def __init__(
        self, server: Server, node_name: str, allowed: Limits, workers: Workers, metrics: Metrics
    ) -> None:
        self.streams = Streams(node_name, allowed)
        self._server = server
        self._allowed = allowed
        self._workers = workers
        self._metrics = metrics

    async def pipeline(self, body: bytes, caller: Caller) -> bytes:
        given = await self._compute(len(body), partial(decoded, body, messages.PipelineBody))
        results: list[messages.OkResult | messages.ErrorResult] = []
        async with self._exchange(given, len(body), caller) as exchange:
            for action in exchange.actions:
                try:
                    results.append(messages.OkResult(await self._respond(exchange, action)))
                except QuorliteError as error:
                    results.append(messages.ErrorResult(self._failure(error)))
                if len(results) % TURN_STEPS == 0:
                    await asyncio.sleep(0)
        return _encoder.encode(messages.PipelineAnswer(exchange.next_baton, None, results))

    async def cursor(self, body: bytes, caller: Caller) -> CursorAnswer:
        """Run a batch, and give its results as lines. A rerun means that none can go out early."""
        given = await self._compute(len(body), partial(decoded, body, messages.CursorBody))
        pipeline = messages.PipelineBody([messages.BatchRequest(given.batch)], given.baton)
        streams: list[ResultStream] = []
        try:
            async with self._exchange(pipeline, len(body), caller, streams) as exchange:
                result = self._batch_result(await self._run(exchange, exchange.actions[0]))
        except BaseException:
            for stream in streams:
                stream.close()
            raise
        head = messages.Continuation(exchange.next_baton, None)
        transaction = exchange.session.transaction
        return CursorAnswer(
            _pieces(chain([head], _entries(result))),
            streams,
            transaction.token if transaction else None,
        )

    @asynccontextmanager
    async def _exchange(
        self,
        given: messages.PipelineBody,
        size: int,
        caller: Caller,
        result_streams: list[ResultStream] | None = None,
    ) -> AsyncIterator[_Exchange]:
        """Lend a request its stream. As the protocol has it, an HTTP error closes the stream."""
        if given.baton is None:
            stream = Stream(Session(self._server, caller.read_only), caller)
        else:
            stream = self.streams.take(given.baton, caller)
        baton = None
        try:
            actions, stored = await self._compute(
                size + characters_in(stream.stored),
                partial(prepare, given.requests, stream.stored, self._allowed),
            )
            if stored is not None:
                self.streams.reserve(stream, stored)
            stream.session.streams = result_streams
            encoder = ResultEncoder(self._allowed, for_cursor=result_streams is not None)
            yield (exchange := _Exchange(stream.session, actions, encoder))
            if stored is not None:
                baton = exchange.next_baton = self.streams.put_back(stream)
        finally:
            stream.session.streams = None
            if baton is None:
                self.streams.close(stream)
                await stream.session.close()

    async def _respond(self, exchange: _Exchange, action: Action) -> messages.StreamResponse:
        kind = action.kind
        if kind in _BARE_RESPONSES:
            return _BARE_RESPONSES[kind]
        if kind is messages.GetAutocommitRequest:
            return messages.GetAutocommitResponse(exchange.session.transaction is None)
        if kind is messages.DescribeRequest:
            exchange.encoder.check_room()
            description = await self._describe(exchange.session, action.steps[0].statement)
            exchange.encoder.count(description)
            return messages.DescribeResponse(description)
        outcomes = await self._run(exchange, action)
        if kind is messages.BatchRequest:
            return messages.BatchResponse(self._batch_result(outcomes))
        for outcome in outcomes:
            if isinstance(outcome, QuorliteError):
                raise outcome
        if kind is messages.SequenceRequest:
            return messages.SequenceResponse()
        assert isinstance(outcomes[0], StmtResult)
        return messages.ExecuteResponse(outcomes[0])

    async def _run(self, exchange: _Exchange, action: Action) -> list[StepOutcome]:
        seconds = self._allowed.lock_timeout_seconds
        return await BatchRun(exchange.session, action.steps, exchange.encoder, seconds).run()

    async def _describe(self, session: Session, statement: Statement) -> messages.DescribeResult:
        if statement.control:
            return messages.DescribeResult([], [], False, statement.control != "BEGIN IMMEDIATE")
        parsed, result = await session.describe(statement)
        parameters = await self._compute(len(statement.sql), partial(_parameters, statement.sql))
        return messages.DescribeResult(
            parameters, columns_of(result), bool(parsed.explain), not parsed.locks_exclusively
        )

    def _batch_result(self, outcomes: list[StepOutcome]) -> messages.BatchResult:
        return messages.BatchResult(
            [each if isinstance(each, StmtResult) else None for each in outcomes],
            [self._failure(each) if isinstance(each, QuorliteError) else None for each in outcomes],
        )

    def _failure(self, error: QuorliteError) -> Failure:
        """Report an error. Its answer has the status 200, so nothing else would count it."""
        self._metrics.failed(error.code)
        return failure_of(error)

    async def _compute(self, size: int, job: Callable[[], Done]) -> Done:
        return job() if size < QUICK_BYTES else await self._workers.start(job)


def _parameters(sql: str) -> list[messages.Parameter]:
    names: dict[int, str | None] = {}
    for _, spelling, number in parameters_in(sql):
        names[number] = names.get(number) or (None if spelling == "?" else spelling)
    return [messages.Parameter(names.get(place + 1)) for place in range(max(names, default=0))]


def _pieces(entries: Iterator[Message]) -> Iterator[bytes]:
    """Encode entries as lines, so few at a time that the event loop has its turns."""
    piece = bytearray()
    for entry in entries:
        _encoder.encode_into(entry, piece, -1)
        piece += b"\n"
        if len(piece) >= TURN_BYTES:
            yield bytes(piece)
            piece.clear()
    if piece:
        yield bytes(piece)


def _entries(batch: messages.BatchResult) -> Iterator[Message]:
    for step, (result, error) in enumerate(zip(batch.step_results, batch.step_errors, strict=True)):
        if error:
            yield messages.StepErrorEntry(step, error)
        elif result:
            assert isinstance(result, CursorResult)
            yield messages.StepBeginEntry(step, result.cols)
            for page in result.pages:
                yield from map(messages.RowEntry, encoded_rows(page))
            yield messages.StepEndEntry(result.affected_row_count, result.last_insert_rowid)
