"""Implements one HTTP connection on the event loop, which carries one request at a time.

A request on an open connection costs one future: no task, and as a rule no timer.
"""

import asyncio
import ssl
from collections.abc import Callable
from typing import Any

from quorlite._wire.exchange import CONNECT_SECONDS, Answer, NoAnswer, WaitForAnswer, unreachable
from quorlite._wire.http import AnswerReader
from quorlite.protocol.addresses import split_address

# A host name's next address is tried after this long, if its first has not answered.
NEXT_ADDRESS_SECONDS = 0.25
# Proxies and firewalls drop quiet connections, and a write sent on one would be left in doubt.
IDLE_SECONDS = 15.0


class Connection(asyncio.Protocol):
    """Sends a request and collects its answer.

    After `send`, it serves as the context manager that `Transport.exchange` returns.
    """

    def __init__(
        self,
        address: str,
        tls: ssl.SSLContext | None,
        idle: dict["Connection", None],
        on_close: Callable[["Connection"], None],
    ) -> None:
        """Prepare a connection, which the first `send` opens.

        It keeps itself in `idle` for as long as it can take a request.
        """
        self.address = address
        self._tls = tls
        self._idle = idle
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()
        self._reader = AnswerReader()
        self._socket: asyncio.Transport | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._is_closed = False
        self._outcome: Answer | NoAnswer | None = None
        self._waiter: asyncio.Future[Answer | None] | None = None
        # At this time the current wait ends, or an idle connection is closed.
        self._deadline = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = 0.0

    def close_if_expired(self) -> bool:
        """Close the connection if it has been idle for too long, and say whether it is closed.

        A timer usually does that, but has not run if the program has kept its loop busy.
        """
        if self._deadline < self._loop.time():
            self.close()
        return self._is_closed

    def send(self, message: bytes) -> None:
        if self._socket:
            self._socket.write(message)
        else:
            self._connecting = self._loop.create_task(self._connect_and_send(message))

    def __enter__(self) -> WaitForAnswer:
        return self._wait

    def __exit__(self, *_: object) -> None:
        outcome, self._outcome, self._waiter = self._outcome, None, None
        # An abandoned request's answer must never be taken for the next one's.
        if self._is_closed or outcome is None:
            self.close()
        else:
            self._idle[self] = None
            self._set_deadline(IDLE_SECONDS)

    def close(self, failure: NoAnswer | None = None) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self._idle.pop(self, None)
        self._on_close(self)
        self._reader.abandon()
        # An abandoned coroutine may be collected after its loop is gone.
        if self._loop.is_closed():
            return
        for pending in (self._timer, self._connecting):
            if pending:
                pending.cancel()
        if self._socket:
            self._socket.abort()
        self._settle(failure or NoAnswer("closed the connection"))

    def data_received(self, data: bytes) -> None:
        if self._is_closed or self._outcome is not None or self in self._idle:
            return self.close()
        try:
            answer = self._reader.feed(data)
        except NoAnswer as failure:
            return self.close(failure)
        if answer:
            self._settle(answer)
            # A refusal can come while the request is still going out.
            if not self._reader.is_reusable or (
                self._socket and self._socket.get_write_buffer_size()
            ):
                self.close()
        return None

    def eof_received(self) -> None:
        if not self._is_closed and self._outcome is None and (answer := self._reader.end()):
            self._settle(answer)
        self.close()

    def connection_lost(self, error: Exception | None) -> None:
        self.close()

    async def _connect_and_send(self, message: bytes) -> None:
        host, port = split_address(self.address)
        racing: dict[str, Any] = {}
        if isinstance(self._loop, asyncio.BaseEventLoop):  # uvloop has no such option.
            racing["happy_eyeballs_delay"] = NEXT_ADDRESS_SECONDS
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                socket, _ = await self._loop.create_connection(
                    lambda: self, host, port, ssl=self._tls, **racing
                )
        except OSError as error:
            self.close(unreachable(error))
        else:
            self._connecting, self._socket = None, socket
            socket.write(message)

    def _wait(self, seconds: float) -> asyncio.Future[Answer | None]:
        self._waiter = self._loop.create_future()
        if self._outcome is None:
            self._set_deadline(seconds)
        else:
            self._wake()
        return self._waiter

    def _settle(self, outcome: Answer | NoAnswer) -> None:
        """Record the request's outcome, unless it has one already, and wake whoever waits."""
        if self._outcome is None:
            self._outcome = outcome
            self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            if isinstance(self._outcome, NoAnswer):
                self._waiter.set_exception(self._outcome)
            else:
                self._waiter.set_result(self._outcome)

    def _set_deadline(self, seconds: float) -> None:
        """Set when the current wait or idle period ends.

        A timer that is due sooner is left running, and will look at the deadline again.
        """
        self._deadline = self._loop.time() + seconds
        if self._timer is None or self._deadline < self._timer_due:
            self._start_timer()

    def _start_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer_due = self._deadline
        self._timer = self._loop.call_at(self._deadline, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        if self._timer_due < self._deadline:
            self._start_timer()
        elif self in self._idle:
            self.close()
        else:
            self._wake()
