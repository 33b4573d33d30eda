"""Carries requests and answers over a channel: a link at the asking end, a session at the other."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, Protocol, TypeVar, get_args

from quorlite.protocol.channel import NOTICE, Channel
from quorlite.protocol.messages import Accept, Answer, Message, Prepare, Reason, Refusal, Request
from quorlite.protocol.supervisor import Supervisor

UNREACHABLE = Refusal(Reason.UNREACHABLE)

Handled = TypeVar("Handled", bound=Message)


class PeerSession:
    """Stands for one connection from a coordinator. Locks and prepared commits belong to it."""

    def __init__(self, peer: str, channel: Channel | None = None) -> None:
        self.channel = channel
        self.peer = peer
        self.alive = True
        # It was closed with no silence before, as when its process dies.
        self.hung_up = False
        # How often it has ceased to be alive.
        self.lapses = 0


class Call:
    """Holds a received message's origin, and the way to answer it."""

    __slots__ = ("reply", "session")

    def __init__(self, session: PeerSession, reply: Callable[[Message], None]) -> None:
        self.session = session
        self.reply = reply


class Dispatcher:
    """Runs each message's handler at once, so that messages take effect in the order sent."""

    def __init__(self) -> None:
        self._handlers: dict[type[Message], Callable[[Any, Call], None]] = {}
        self.on_session_lost: list[Callable[[PeerSession], None]] = []
        # Each lists the sessions for which a part keeps something. Only their silence is noticed.
        self.sessions_in_use: list[Callable[[], Iterable[PeerSession | None]]] = []

    def channels_in_use(self) -> set[Channel]:
        sessions = {session for listed in self.sessions_in_use for session in listed()}
        return {session.channel for session in sessions if session and session.channel}

    def handle(self, kind: type[Handled], handler: Callable[[Handled, Call], None]) -> None:
        self._handlers[kind] = handler

    def dispatch(self, message: Message, call: Call) -> None:
        if handler := self._handlers.get(type(message)):
            handler(message, call)
        else:
            call.reply(UNREACHABLE)

    def serve(self, channel: Channel, peer: str) -> None:
        session = PeerSession(peer, channel)

        def receive(number: int, message: Message) -> None:
            self.dispatch(message, Call(session, lambda answer: channel.send(number, answer)))

        def changed() -> None:
            if session.alive and not channel.alive:
                session.hung_up = channel.closed
                session.lapses += 1
            session.alive = channel.alive
            if not channel.alive:
                for callback in self.on_session_lost:
                    callback(session)

        channel.on_message, channel.on_change = receive, changed


class Link(Protocol):
    """Sends requests and notices to one node."""

    # How many requests it has sent over the network.
    calls: int

    @property
    def up(self) -> bool: ...

    def call(self, request: Request[Answer], done: Callable[[Answer | Refusal], None]) -> None:
        """Send a request, and call `done` once with its answer, perhaps at once.

        UNREACHABLE does not mean that the request was not delivered.
        """

    def send(self, notice: Message) -> None: ...

    def deliver(self) -> None:
        """Have the receiver handle now what has been sent to it, if it is this very node."""


@cache
def _answers_to(request: Any) -> tuple[type[Message], ...]:
    return (*get_args(request.__orig_bases__[0]), Refusal)


class RemoteLink:
    """Links to another node over a channel, and refuses the pending calls when that fails."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self.channel: Channel | None = None
        self._pending: dict[int, tuple[Any, Callable[[Any], None]]] = {}
        self.calls = NOTICE
        self.up = False

    @property
    def is_waiting(self) -> bool:
        return bool(self._pending)

    def attach(self, channel: Channel) -> None:
        self.channel = channel
        channel.on_message, channel.on_change = self._receive, self._changed
        self._changed()

    def call(self, request: Request[Answer], done: Callable[[Answer | Refusal], None]) -> None:
        if self.channel is None or not self.up:
            done(UNREACHABLE)
            return
        self.calls += 1
        self._pending[self.calls] = (type(request), done)
        spare = isinstance(request, (Prepare, Accept)) and request.spare
        self.channel.send(self.calls, request, spare)

    def send(self, notice: Message) -> None:
        # A silent peer still gets its notices: if it wakes, it must hear what to release.
        if self.channel:
            self.channel.send(NOTICE, notice)

    def deliver(self) -> None:
        """Do nothing. The channel writes what has been sent once this turn of the loop is over."""

    def _receive(self, number: int, answer: Message) -> None:
        if number in self._pending:
            request, done = self._pending[number]
            if type(answer) in _answers_to(request):
                del self._pending[number]
                done(answer)
            elif self.channel:
                self.channel.close()

    def _changed(self) -> None:
        self.up = self.channel is not None and self.channel.alive
        if not self.up:
            abandoned, self._pending = self._pending, {}
            for _, done in abandoned.values():
                done(UNREACHABLE)
        self._on_change()


class LocalLink:
    """Links a node to itself. Messages are not encoded, so nobody may change one once sent."""

    up = True
    calls = 0

    def __init__(self, name: str, supervisor: Supervisor, dispatcher: Dispatcher) -> None:
        self._supervisor = supervisor
        self._dispatch = dispatcher.dispatch
        self._session = PeerSession(name)
        self._unanswered = Call(self._session, lambda answer: None)
        self._undelivered: deque[tuple[Message, Call]] = deque()

    def call(self, request: Request[Answer], done: Callable[[Any], None]) -> None:
        self._post(request, Call(self._session, done))

    def send(self, notice: Message) -> None:
        self._post(notice, self._unanswered)

    def deliver(self) -> None:
        while self._undelivered:
            self._supervisor.run(self._dispatch, *self._undelivered.popleft())

    def _post(self, message: Message, call: Call) -> None:
        if not self._undelivered:
            self._supervisor.soon(self.deliver)
        self._undelivered.append((message, call))
