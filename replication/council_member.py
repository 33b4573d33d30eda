"""One council member: a clock, and the acceptor of a single-decree Paxos register per commit.

Ballot 0 belongs to the commit's coordinator and needs no promise. Any other ballot is promised
only if it is strictly the highest so far, so at most one proposer wins a majority for it.
Every answer that binds the member waits for the disk.
"""

from collections.abc import Callable

import msgspec
from msgspec import Struct

from quorlite.nodes.database import Database
from quorlite.protocol.calls import Call, Dispatcher
from quorlite.protocol.messages import (
    Accept,
    Clock,
    CommitId,
    Decision,
    Done,
    Forget,
    Message,
    Promise,
    Promised,
    RaiseClock,
    ReadClock,
    Reason,
    Refusal,
    Seal,
    Unforgotten,
)

NEVER_ACCEPTED = -1
REGISTER = "coordinator = ? AND boot = ? AND number = ?"


class _Floors(Struct):
    """What one coordinator has let the council forget."""

    # Boots below the first may start no more commits; those below the second are forgotten whole.
    sealed_below: int = 0
    forgotten_below: int = 0
    by_boot: dict[int, int] = {}


class CouncilMember:
    def __init__(
        self, dispatcher: Dispatcher, database: Database, wall_micros: Callable[[], int]
    ) -> None:
        self._database = database
        self._wall_micros = wall_micros
        self._clock = self._durable_clock = database.recall("clock", int) or 0
        self._floors = database.recall("floors", dict[str, _Floors]) or {}
        dispatcher.handle(ReadClock, self._read_clock)
        dispatcher.handle(RaiseClock, lambda ask, call: self._answer(call, Done(), ask.version))
        dispatcher.handle(Promise, self._promise)
        dispatcher.handle(Accept, self._accept)
        dispatcher.handle(Forget, self._forget)
        dispatcher.handle(Seal, self._seal)

    def _read_clock(self, _: ReadClock, call: Call) -> None:
        # A snapshot counts this reading as written back, so a crash must not be able to undo it.
        call.reply(Clock(self._durable_clock, self._wall_micros()))

    def _answer(self, call: Call, answer: Message, version: int = 0) -> None:
        """Raise the clock to `version`, and answer once everything so far is on disk."""
        if version > self._clock:
            self._clock = version
            self._database.remember("clock", version)

        def synced() -> None:
            self._durable_clock = max(self._durable_clock, version)
            call.reply(answer)

        self._database.after_sync(synced)

    def _promise(self, request: Promise, call: Call) -> None:
        promised, accepted, decision = self._register(request.commit)
        if self._forgotten(request.commit):
            call.reply(Refusal(Reason.FORGOTTEN))
        elif request.ballot <= promised:
            call.reply(Refusal(Reason.OUTBID, promised))
        else:
            self._store(request.commit, request.ballot, accepted, decision)
            known = msgspec.msgpack.decode(decision, type=Decision) if decision else None
            self._answer(call, Promised(accepted, known))

    def _accept(self, request: Accept, call: Call) -> None:
        coordinator, boot, _ = request.commit
        promised, _, _ = self._register(request.commit)
        sealed = request.ballot == 0 and boot < self._floors_of(coordinator).sealed_below
        if self._forgotten(request.commit):
            call.reply(Refusal(Reason.FORGOTTEN))
        elif request.ballot < promised or sealed:
            call.reply(Refusal(Reason.OUTBID, promised))
        else:
            decision = msgspec.msgpack.encode(request.decision)
            self._store(request.commit, request.ballot, request.ballot, decision)
            self._answer(call, Done(), request.decision.version)

    def _forget(self, notice: Forget, _: Call) -> None:
        coordinator, boot, number = notice.floor
        floors = self._floors_of(coordinator)
        if notice.earlier and boot > floors.forgotten_below:
            floors.forgotten_below = boot
            floors.by_boot = {other: top for other, top in floors.by_boot.items() if other >= boot}
            self._database.execute(
                "DELETE FROM decisions WHERE coordinator = ? AND boot < ?", (coordinator, boot)
            )
        elif self._forgotten(notice.floor):
            return
        floors.by_boot[boot] = max(number, floors.by_boot.get(boot, 0))
        self._database.execute(
            "DELETE FROM decisions WHERE coordinator = ? AND boot = ? AND number <= ?", notice.floor
        )
        self._database.remember("floors", self._floors)
        self._database.after_sync(lambda: None)

    def _seal(self, request: Seal, call: Call) -> None:
        floors = self._floors_of(request.coordinator)
        floors.sealed_below = max(floors.sealed_below, request.boot)
        self._database.remember("floors", self._floors)
        left = self._database.execute(
            "SELECT coordinator, boot, number FROM decisions WHERE coordinator = ? AND boot < ?",
            (request.coordinator, request.boot),
        )
        self._answer(call, Unforgotten(left.fetchall()))

    def _floors_of(self, coordinator: str) -> _Floors:
        if coordinator not in self._floors:
            self._floors[coordinator] = _Floors()
        return self._floors[coordinator]

    def _forgotten(self, commit: CommitId) -> bool:
        # Without the floor, a paused coordinator could commit after its abort was forgotten.
        coordinator, boot, number = commit
        floors = self._floors_of(coordinator)
        return boot < floors.forgotten_below or number <= floors.by_boot.get(boot, 0)

    def _register(self, commit: CommitId) -> tuple[int, int, bytes | None]:
        found: tuple[int, int, bytes | None] | None = self._database.execute(
            f"SELECT promised, accepted, decision FROM decisions WHERE {REGISTER}", commit
        ).fetchone()
        return found or (0, NEVER_ACCEPTED, None)

    def _store(
        self, commit: CommitId, promised: int, accepted: int, decision: bytes | None
    ) -> None:
        self._database.execute(
            "REPLACE INTO decisions VALUES (?, ?, ?, ?, ?, ?)",
            (*commit, promised, accepted, decision),
        )
