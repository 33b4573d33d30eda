"""Defines what a route is. Both the HTTP server and the OpenAPI document are made from routes."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Raw

from quorlite.coordinator.outcome import Idempotency
from quorlite.coordinator.preconditions import Precondition
from quorlite.coordinator.watch.batches import ChangeBatch
from quorlite.protocol import api
from quorlite.protocol.answers import Answer
from quorlite.protocol.answers.data import Results, SqlResult
from quorlite.protocol.credentials import Caller
from quorlite.protocol.operations import Model
from quorlite.query.scratch.streaming import ResultStream
from quorlite.server.host import Host
from quorlite.server.hrana.messages import Message
from quorlite.server.node import Coordinator

READING_METHODS = ("GET", "HEAD")
NDJSON = "application/x-ndjson"


@dataclass(frozen=True, slots=True)
class Document:
    """Holds an answer that is not JSON."""

    body: bytes
    headers: Mapping[str, str]


@dataclass(slots=True)
class Tagged:
    """Holds an answer about one version of a key, which becomes its ETag."""

    # None says that the client has this version already.
    body: bytes | None
    version: int
    # The body has the key's time left, so a cache's copy would be wrong at the same version.
    expires: bool = False


@dataclass(slots=True)
class StreamAnswer:
    """Holds an endless answer. It outlives runs of the node, so each batch is served apart."""

    after: int
    # Already read, so that a watch which cannot start is refused with a status.
    first: ChangeBatch | None
    following: Callable[[int], Callable[[Coordinator], Awaitable[ChangeBatch]]]


@dataclass(slots=True)
class Lines:
    """Holds an answer in JSON Lines, which is made a piece at a time as its client reads it."""

    pieces: Iterator[bytes]
    # The pieces are read from these.
    streams: Sequence[ResultStream]
    # This transaction is not idle for as long as its client goes on reading.
    transaction: str | None

    def close(self) -> None:
        for stream in self.streams:
            stream.close()


@dataclass(slots=True)
class RouteInput:
    """Holds a parsed request. `query` and `body` have the types that its route names."""

    # The key or the transaction in the path.
    subject: str
    query: Any
    body: Any
    idempotency: Idempotency | None
    caller: Caller
    precondition: Precondition | None = None
    # Its statements that may be streamed have these, in order.
    streams: Sequence[ResultStream] = ()

    @property
    def read_only(self) -> bool:
        """Say whether it came with the read-only token."""
        return self.caller.read_only


Handler = Callable[[Coordinator, RouteInput], Awaitable[object]]


@dataclass(frozen=True)
class Route:
    """Ties a method and a path to a handler, with the shapes of its request and its answer."""

    method: str
    path: str
    summary: str
    answer: type[Answer] | type[Message] | type[Document] | type[StreamAnswer] | type[Lines]
    # A route has one of these three. Those on the host answer even when the node cannot.
    handler: Handler | None = None
    on_host: Callable[[Host], Answer | Document | Awaitable[Answer | Document]] | None = None
    # It is given its body as bytes, and has the node serve each of its statements apart.
    on_stream: Callable[[Host, RouteInput], Awaitable[bytes | Lines]] | None = None
    query: type[Model] = api.Query
    body: type[Model] | type[Message] | type[Raw] | None = None
    commits: bool = False
    # It answers the repeats of a request from its node's memory.
    remembers: bool = False
    # It changes the cluster or others' work, so it is not for the read-only token.
    administers: bool = False
    # It needs no token at all.
    public: bool = False
    # It is not a GET, and yet can read. Its handler refuses the rest to the read-only token.
    reads: bool = False
    # What the OpenAPI document calls it, if another route has the same handler.
    name: str | None = None

    @property
    def methods(self) -> tuple[str, ...]:
        return READING_METHODS if self.method == "GET" else (self.method,)

    @property
    def takes_conditions(self) -> bool:
        return self.path.startswith("/v1/kv/")

    @property
    def may_stream(self) -> bool:
        """Say whether it runs statements whose rows may follow its answer as lines."""
        return self.answer is SqlResult or issubclass(self.answer, Results)

    @property
    def takes_idempotency_key(self) -> bool:
        return self.commits or self.remembers

    @property
    def takes_read_token(self) -> bool:
        return not self.administers and (self.method == "GET" or self.reads)
