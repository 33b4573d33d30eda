"""Keeps streams between their requests, each under a baton.

A baton is random, is good for one request, and only with the token that opened its stream. A stream
holds no locks itself. Its transaction does, and the coordinator ends that once it has been idle.
"""

import asyncio
import secrets
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field

from quorlite.protocol import limits
from quorlite.protocol.credentials import Caller
from quorlite.protocol.errors import Overloaded
from quorlite.server.hrana.errors import StreamExpired
from quorlite.server.hrana.preparation import characters_in
from quorlite.server.hrana.session import Session

BATON_BYTES = 24


@dataclass(eq=False, slots=True)
class Stream:
    """Holds all that a node keeps for one stream."""

    session: Session
    caller: Caller
    stored: Mapping[int, str] = field(default_factory=dict)
    idle_since: float = 0.0


class Streams:
    """Holds a node's open streams, within the limits on their number and their stored SQL."""

    def __init__(self, node_name: str, allowed: limits.Limits) -> None:
        self._node_name = node_name
        self._allowed = allowed
        # These are idle or in use, each with the size of its stored SQL.
        self._open: dict[Stream, int] = {}
        self._characters = 0
        # The one that has been idle longest is first.
        self._idle: OrderedDict[str, Stream] = OrderedDict()

    def __len__(self) -> int:
        return len(self._open)

    def take(self, baton: str, caller: Caller) -> Stream:
        """Return a baton's stream, and spend the baton."""
        self._drop_expired()
        stream = self._idle.get(baton)
        if stream is None or stream.caller != caller:
            raise StreamExpired(
                f"Node {self._node_name} has no stream with this baton. It was idle for too long, "
                "or the baton is spent, another node's or another token's. Nothing was run."
            )
        del self._idle[baton]
        return stream

    def reserve(self, stream: Stream, stored: Mapping[int, str]) -> None:
        """Find room for a stream that is to outlast its request, before the request runs."""
        self._drop_expired()
        self.close(stream)
        size = characters_in(stored)
        for baton in self._to_make_room(size):
            self.close(self._idle.pop(baton))
        self._open[stream], stream.stored = size, stored
        self._characters += size

    def put_back(self, stream: Stream) -> str:
        """Keep a stream that has been given room, and return its next baton."""
        baton = secrets.token_urlsafe(BATON_BYTES)
        self._idle[baton], stream.idle_since = stream, asyncio.get_running_loop().time()
        return baton

    def close(self, stream: Stream) -> None:
        """Forget a stream that is not idle."""
        self._characters -= self._open.pop(stream, 0)

    def _to_make_room(self, size: int) -> list[str]:
        """Choose the idle streams to drop for one with this much stored SQL, or raise.

        A stream is chosen only if that helps, since its client loses its settings with it.
        """
        streams_over = len(self._open) + 1 - self._allowed.open_streams
        characters_over = self._characters + size - limits.NODE_STORED_SQL_CHARACTERS
        chosen: list[str] = []
        for baton, idle in self._idle.items():
            if streams_over <= 0 and characters_over <= 0:
                break
            if (streams_over > 0 or self._open[idle]) and self._can_spare(idle):
                chosen.append(baton)
                streams_over -= 1
                characters_over -= self._open[idle]
        if streams_over > 0 or characters_over > 0:
            raise Overloaded(
                f"Node {self._node_name} has {len(self._open):,} streams in use (open_streams, "
                "or their stored SQL). Nothing was run; wait and try again."
            )
        return chosen

    def _can_spare(self, stream: Stream) -> bool:
        return stream.session.transaction is None or self._outlasts_transaction(stream, 0)

    def _drop_expired(self) -> None:
        while self._idle:
            baton, stream = next(iter(self._idle.items()))
            if not self._outlasts_transaction(stream, self._allowed.idle_stream_seconds):
                return
            self.close(self._idle.pop(baton))

    def _outlasts_transaction(self, stream: Stream, seconds: float) -> bool:
        """Say whether a stream has been idle for that long, and too long to have a transaction."""
        idle_seconds = asyncio.get_running_loop().time() - stream.idle_since
        return idle_seconds > max(seconds, self._allowed.idle_transaction_seconds)
