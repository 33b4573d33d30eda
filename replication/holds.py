"""Keeps the history of held snapshots past its time, as for a backup.

A coordinator repeats its oldest to everyone, and a replica that stops hearing of it lets it go.
A hold that is missed costs a `snapshot_too_old`, never a wrong answer.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from quorlite.protocol import limits
from quorlite.protocol.calls import Call, Dispatcher
from quorlite.protocol.messages import Hold
from quorlite.protocol.supervisor import Supervisor
from quorlite.replication.peers import Peers

# Counted in repeats, so that a replica whose own loop stalled does not wake up and let go.
LIFE_REPEATS = 20


class Holds:
    """Announces this node's held snapshots, and remembers those that other nodes announce."""

    def __init__(self, peers: Peers, dispatcher: Dispatcher, supervisor: Supervisor) -> None:
        self._peers = peers
        self._supervisor = supervisor
        self._own: dict[str, int] = {}
        # Each coordinator's oldest, and when it last said so.
        self._heard: dict[str, tuple[int, int]] = {}
        self._repeats = 0
        dispatcher.handle(Hold, self._hear)
        self._repeat()

    def hold(self, owner: str, version: int) -> None:
        self._own[owner] = version
        self._announce()

    def release(self, owner: str) -> None:
        if self._own.pop(owner, None) is not None:
            self._announce()

    @contextmanager
    def holding(self, owner: str, version: int) -> Iterator[None]:
        self.hold(owner, version)
        try:
            yield
        finally:
            self.release(owner)

    def collectable(self, version: int) -> int:
        """Return this version, or the oldest held one if that is lower."""
        since = self._repeats - LIFE_REPEATS
        return min([version, *(held for held, heard in self._heard.values() if heard > since)])

    def _announce(self) -> None:
        self._peers.tell(self._peers.links, Hold(min(self._own.values(), default=None)))

    def _repeat(self) -> None:
        self._repeats += 1
        if self._own:
            self._announce()
        self._supervisor.later(limits.REPAIR_SECONDS, self._repeat)

    def _hear(self, notice: Hold, call: Call) -> None:
        if notice.version is None:
            self._heard.pop(call.session.peer, None)
        else:
            self._heard[call.session.peer] = (notice.version, self._repeats)
