"""Carries checksummed MessagePack over one TCP connection, with one write per loop turn.

Messages arrive in order or the connection ends. Whoever loses a connection cleans up after it,
so no single message needs to be acknowledged or sent twice.

An end sends heartbeats, and counts the other's silence, only while something depends on the other.
The other answers each one. So a connection that is idle carries nothing, and counts as alive.
"""

import asyncio
import logging
import struct
from collections.abc import Callable
from typing import cast

import msgspec
from xxhash import xxh3_64_intdigest

from quorlite.protocol import limits
from quorlite.protocol.messages import AnyMessage, Heartbeat, Hello, Message, SteppedAside
from quorlite.protocol.supervisor import Supervisor

log = logging.getLogger("quorlite")

# A message's length, that length with its bits inverted, and its checksum. TCP's has only 16 bits.
HEADER = struct.Struct("!IIQ")
HEADER_BYTES = HEADER.size
_ALL_BITS = 2**32 - 1
# The call number of a message that is neither a request nor an answer.
NOTICE = 0

_encode = msgspec.msgpack.Encoder().encode
decode_message = msgspec.msgpack.Decoder(tuple[int, AnyMessage]).decode
# Other messages hold values of any shape, which can cost far more to decode than their size.
_decode_greeting = msgspec.msgpack.Decoder(tuple[int, Hello | SteppedAside | Heartbeat]).decode


def header_for(body: bytes) -> bytes:
    return HEADER.pack(len(body), len(body) ^ _ALL_BITS, xxh3_64_intdigest(body))


class Channel(asyncio.Protocol):
    """Frames the messages of one connection, and tells by heartbeats whether the peer is alive."""

    # How many messages have reached this process damaged.
    damaged_messages = 0

    def __init__(self, supervisor: Supervisor, on_message: Callable[[int, Message], None]) -> None:
        self.on_message = on_message
        # Called when the peer falls silent, speaks again, or is gone.
        self.on_change: Callable[[], None] = lambda: None
        # Set once the peer has said who it is. Until then it gets little memory and little time.
        self.greeted = False
        self.closed = False
        self._supervisor = supervisor
        self._transport: asyncio.Transport | None = None
        self._received = bytearray()
        self._unsent: list[bytes] = []
        self._is_due = False
        self._spare_timer: asyncio.TimerHandle | None = None
        self._silent_beats = 0
        self._ungreeted_beats = 0
        self._heard_by_peer = True
        # Whether the last beat sent a heartbeat, and how many have passed since anything came.
        self._asking = True
        self._idle_beats = 0
        # How often each end has woken the connection. Opening it is the first time.
        self._wakings, self._peer_wakings = 1, 0
        # The beats since this end's latest waking, until the peer echoes it.
        self._waking_beats: int | None = 0
        # How many that took last time. A distant peer is not silent while its answer is on the way.
        self._round_trip_beats = 0

    @property
    def alive(self) -> bool:
        return not self.closed and self._hearing and self._heard_by_peer

    @property
    def _hearing(self) -> bool:
        return self._silent_beats < limits.SUSPECT_AFTER_HEARTBEATS

    def send(self, number: int, message: Message, spare: bool = False) -> None:
        """Queue a message. A `spare` one waits a moment to share the next one's write."""
        if self.closed:
            return
        if not (spare or self._is_due):
            self._is_due = True
            self._supervisor.soon(self._flush)
        elif not self._unsent:
            self._spare_timer = self._supervisor.later(limits.SPARE_SEND_SECONDS, self._flush)
        body = _encode((number, message))
        self._unsent += (header_for(body), body)

    @property
    def _in_doubt(self) -> bool:
        """Say whether the connection has yet to show that it works, whoever needs it."""
        unanswered = self._silent_beats or self._waking_beats is not None
        # The peer's own heartbeats are stuck behind a message that has come only in part.
        unfinished = self._received or not self.greeted or not self._heard_by_peer
        return bool(unanswered or unfinished or self._idle_beats >= limits.TEST_AFTER_HEARTBEATS)

    def beat(self, needed: bool) -> None:
        """Send a heartbeat and count one more period of silence, unless the connection is idle."""
        self._idle_beats += 1
        was_asking, self._asking = self._asking, needed or self._in_doubt
        if not self._asking:
            return
        if not was_asking:
            self._wakings, self._waking_beats = self._wakings + 1, 0
        if self._waking_beats is not None:
            self._waking_beats += 1
        if self._waking_beats is None or self._waking_beats > self._round_trip_beats:
            self._silent_beats += 1
        self._ungreeted_beats = 0 if self.greeted else self._ungreeted_beats + 1
        if max(self._silent_beats, self._ungreeted_beats) >= limits.DISCONNECT_AFTER_HEARTBEATS:
            self.close()
            return
        self.send(NOTICE, Heartbeat(self._hearing, self._peer_wakings, self._wakings))
        if self._silent_beats == limits.SUSPECT_AFTER_HEARTBEATS:
            self.on_change()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._received = bytearray()
            if self._transport:
                self._transport.abort()
            self._supervisor.run(self.on_change)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self.closed:
            self._transport.abort()
        else:
            self._flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self.close()

    def data_received(self, data: bytes) -> None:
        self._supervisor.run(self._receive, data)

    def _receive(self, data: bytes) -> None:
        was_hearing, self._silent_beats, self._idle_beats = self._hearing, 0, 0
        if not was_hearing:
            self.on_change()
        received = self._received
        received += data
        start = 0
        while len(received) - start >= HEADER_BYTES:
            if self.closed or self._supervisor.stopped:
                return
            body = start + HEADER_BYTES
            length, inverted, checksum = HEADER.unpack_from(received, start)
            if length ^ inverted != _ALL_BITS:
                self._close_damaged()
                return
            if length > (limits.MESSAGE_BYTES if self.greeted else limits.GREETING_BYTES):
                self.close()
                return
            if len(received) < body + length:
                break
            start = body + length
            if xxh3_64_intdigest(content := received[body:start]) != checksum:
                self._close_damaged()
                return
            decode = decode_message if self.greeted else _decode_greeting
            try:
                number, message = decode(content)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                self.close()
                return
            if type(message) is not Heartbeat:
                self.on_message(number, message)
            else:
                self._hear(message)
        del received[:start]

    def _hear(self, heartbeat: Heartbeat) -> None:
        if self._waking_beats is not None and heartbeat.echo == self._wakings:
            self._round_trip_beats = min(self._waking_beats - 1, limits.SUSPECT_AFTER_HEARTBEATS)
            self._waking_beats = None
        if heartbeat.waking:
            self._peer_wakings = heartbeat.waking
            if not self._asking:
                self.send(NOTICE, Heartbeat(True, self._peer_wakings))
        if heartbeat.hearing != self._heard_by_peer:
            self._heard_by_peer = heartbeat.hearing
            self.on_change()

    def _close_damaged(self) -> None:
        # Anybody can send a stranger's bytes, which must not fill the log.
        if self.greeted:
            Channel.damaged_messages += 1
            log.warning("a message from a peer was damaged on the way, so its connection is closed")
        self.close()

    def _flush(self) -> None:
        if self._spare_timer:
            self._spare_timer.cancel()
        transport, self._is_due, self._spare_timer = self._transport, False, None
        if transport is None or not self._unsent:
            return
        if transport.is_closing() or transport.get_write_buffer_size() > limits.SEND_QUEUE_BYTES:
            self.close()
            return
        transport.write(b"".join(self._unsent))
        self._unsent.clear()
