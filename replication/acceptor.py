"""Runs one council member: a clock, and the acceptor of a Paxos register for each commit.

Ballot 0 belongs to the commit's coordinator and needs no promise. Any other ballot is promised
only if it is strictly the highest so far, so at most one proposer wins a majority for it.
Every answer that binds the member waits for the disk, in `Acceptor._reply_after_sync`.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import partial

import msgspec

from quorlite.nodes.database import Database
from quorlite.protocol import limits
from quorlite.protocol.calls import Call, Dispatcher
from quorlite.protocol.messages import (
    Accept,
    AcceptorState,
    AskAcceptorState,
    Clock,
    CommitId,
    Decision,
    Done,
    Floors,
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
from quorlite.replication.counters import Counters

NEVER_ACCEPTED = -1
REGISTER = "coordinator = ? AND boot = ? AND number = ?"


def epoch_register(epoch: int) -> CommitId:
    """Name the register that decides this epoch's catalog. No coordinator has that name."""
    return ("", epoch, 1)


def forget_epochs(database: Database, through: int) -> None:
    """Delete old epochs' registers. Only nodes that are no longer served would ask about one."""
    database.execute("DELETE FROM decisions WHERE coordinator = '' AND boot <= ?", (through,))


class Acceptor:
    """Answers a council member's requests, and keeps its clock, floors and registers on disk."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        database: Database,
        wall_micros: Callable[[], int],
        counters: Counters,
    ) -> None:
        self.counters = counters
        self._database = database
        self._wall_micros = wall_micros
        self._clock = self._durable_clock = database.recall("clock", int) or 0
        self._floors = database.recall("floors", dict[str, Floors]) or {}
        dispatcher.handle(ReadClock, lambda _, call: call.reply(self.reading()))
        dispatcher.handle(
            RaiseClock,
            lambda ask, call: self.after_reaching(ask.version, lambda: call.reply(Done())),
        )
        dispatcher.handle(Promise, self._promise)
        dispatcher.handle(Accept, self._accept)
        dispatcher.handle(Forget, self._forget)
        dispatcher.handle(Seal, self._seal)
        dispatcher.handle(AskAcceptorState, self._state)

    def accepted(self, commit: CommitId) -> Decision | None:
        _, _, decision = self._register(commit)
        return msgspec.msgpack.decode(decision, type=Decision) if decision else None

    def merge(self, state: AcceptorState) -> None:
        """Take over what another member knows, as though its messages had come here too."""
        self._clock = max(self._clock, state.clock)
        self._database.remember("clock", self._clock)
        self.counters.merge(state.counters)
        for coordinator, theirs in state.floors.items():
            ours = self._floors_of(coordinator)
            ours.sealed_below = max(ours.sealed_below, theirs.sealed_below)
            self._raise_floor((coordinator, theirs.forgotten_below, 0), earlier=True)
            for boot, number in theirs.by_boot.items():
                self._raise_floor((coordinator, boot, number), earlier=False)
        self._database.remember("floors", self._floors)
        for commit, promised, accepted, decision in state.registers:
            if not self._forgotten(commit):
                own_promise, own_ballot, own_decision = self._register(commit)
                latest = (
                    (accepted, decision) if accepted > own_ballot else (own_ballot, own_decision)
                )
                self._store(commit, max(promised, own_promise), *latest)
        self._database.after_sync(partial(self._note_durable, self._clock))

    def _note_durable(self, clock: int) -> None:
        self._durable_clock = max(self._durable_clock, clock)

    def _state(self, request: AskAcceptorState, call: Call) -> None:
        stored = self._database.execute(
            "SELECT * FROM decisions WHERE (coordinator, boot, number) > (?, ?, ?) "
            "ORDER BY coordinator, boot, number LIMIT ?",
            (*request.after, limits.SLICE_ROWS),
        )
        registers = [(row[:3], *row[3:]) for row in stored]
        floors, counters = deepcopy(self._floors), self.counters.states()
        self._reply_after_sync(call, AcceptorState(registers, self._clock, floors, counters))

    def reading(self) -> Clock:
        # A snapshot counts this reading as written back, so a crash must not be able to undo it.
        return Clock(self._durable_clock, self._wall_micros())

    def after_reaching(self, version: int, callback: Callable[[], None]) -> None:
        """Raise the clock to a version, and call back once it is that high on disk."""
        if version <= self._durable_clock:
            callback()
        else:
            self._after_sync(callback, version, spare=False)

    def _reply_after_sync(
        self, call: Call, answer: Message, version: int = 0, spare: bool = False
    ) -> None:
        """Raise the clock to `version`, and answer once everything so far is on disk.

        Every accepted decision and every promise leaves through here. The client is told of a
        commit once a majority has answered, so no crash may make a member forget what it said.
        """
        self._after_sync(partial(call.reply, answer), version, spare)

    def _after_sync(self, callback: Callable[[], None], version: int, spare: bool) -> None:
        if version > self._clock:
            self._clock = version
            self._database.remember("clock", version)

        def synced() -> None:
            self._note_durable(version)
            callback()

        self._database.after_sync(synced, spare)

    def _promise(self, request: Promise, call: Call) -> None:
        promised, accepted, decision = self._register(request.commit)
        if self._forgotten(request.commit):
            call.reply(Refusal(Reason.FORGOTTEN))
        elif request.ballot <= promised:
            call.reply(Refusal(Reason.OUTBID, promised))
        else:
            self._store(request.commit, request.ballot, accepted, decision)
            self._reply_after_sync(call, Promised(accepted, self.accepted(request.commit)))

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
            self.counters.note_written(request.decision.ids)
            self._reply_after_sync(call, Done(), request.decision.version, request.spare)

    def _forget(self, notice: Forget, _: Call) -> None:
        if self._raise_floor(notice.floor, notice.earlier):
            self._database.remember("floors", self._floors)
            self._database.after_sync(lambda: None, spare=True)

    def _raise_floor(self, floor: CommitId, earlier: bool) -> bool:
        """Forget a coordinator's decisions through a floor, and say whether that was news."""
        coordinator, boot, number = floor
        floors = self._floors_of(coordinator)
        if earlier and boot > floors.forgotten_below:
            floors.forgotten_below = boot
            floors.by_boot = {other: top for other, top in floors.by_boot.items() if other >= boot}
            self._database.execute(
                "DELETE FROM decisions WHERE coordinator = ? AND boot < ?", (coordinator, boot)
            )
        elif self._forgotten(floor):
            return False
        floors.by_boot[boot] = max(number, floors.by_boot.get(boot, 0))
        self._database.execute(
            "DELETE FROM decisions WHERE coordinator = ? AND boot = ? AND number <= ?", floor
        )
        return True

    def _seal(self, request: Seal, call: Call) -> None:
        floors = self._floors_of(request.coordinator)
        floors.sealed_below = max(floors.sealed_below, request.boot)
        self._database.remember("floors", self._floors)
        left = self._database.execute(
            "SELECT coordinator, boot, number FROM decisions WHERE coordinator = ? AND boot < ?",
            (request.coordinator, request.boot),
        )
        self._reply_after_sync(call, Unforgotten(left.fetchall()))

    def _floors_of(self, coordinator: str) -> Floors:
        if coordinator not in self._floors:
            self._floors[coordinator] = Floors()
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
