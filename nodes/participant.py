"""Runs a replica's side of two-phase commit.

A yes vote means that the vote unit's writes and locks are on disk, and stay until the decision.
Every one leaves through `Participant._vote_yes`.

| state    | prepare               | decision      | coordinator lost |
| -------- | --------------------- | ------------- | ---------------- |
| unknown  | vote; now prepared    | ignore        |                  |
| prepared | vote on the new slice | now applying  | ask the council  |
| applying | vote no               | ignore        | ignore           |

A prepare that arrives after its decision makes the commit prepared again. That is harmless:
the council gives the same decision again, or says that it is forgotten.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

import msgspec

from quorlite.nodes.admission import Admission
from quorlite.nodes.database import Database
from quorlite.nodes.lock_manager import LockManager, LockOwner
from quorlite.nodes.locks import Target
from quorlite.nodes.store import Store
from quorlite.protocol import limits
from quorlite.protocol.blocks import Block
from quorlite.protocol.calls import Call, Dispatcher, PeerSession
from quorlite.protocol.items import Arrival, Change, Item, Row, Span, Write
from quorlite.protocol.messages import (
    ABORT,
    Abandon,
    Apply,
    Clock,
    CommitId,
    Decision,
    Prepare,
    Reason,
    Refusal,
    TxnId,
    Validate,
    Votes,
    VoteUnit,
)
from quorlite.protocol.supervisor import Supervisor

# A request takes many turns of the loop, and would wait behind a large commit's record in each.
# So after this many slices of rows, the commit rests for about as long as each record took.
HURRIED_SLICES, REST_SECONDS_A_ROW = 10, 10e-6

_encode = msgspec.msgpack.Encoder().encode
decode_record = msgspec.msgpack.Decoder(tuple[CommitId, list[VoteUnit]]).decode


def changes_of(vote_units: Iterable[VoteUnit], decision: Decision) -> list[Change]:
    """Return the writes that a decision commits."""
    return _at(decision.version, _unpacked(_committed(vote_units, decision)))


def _committed(vote_units: Iterable[VoteUnit], decision: Decision) -> list[VoteUnit]:
    if decision == ABORT:
        return []
    return [vote_unit for vote_unit in vote_units if vote_unit.txn[2] not in decision.omitted]


def _unpacked(vote_units: Iterable[VoteUnit]) -> Iterator[Write]:
    return (write for vote_unit in vote_units for write in vote_unit.unpacked_writes())


def _at(version: int, writes: Iterable[Write]) -> list[Change]:
    return [Change(write.item, Row(version - write.earlier, write.values)) for write in writes]


def _new_items(writes: Iterable[Write]) -> list[Item]:
    return [write.item for write in writes if write.is_new]


@dataclass(eq=False, slots=True)
class Prepared:
    """Holds a commit that this replica has voted on, until its decision is applied."""

    commit: CommitId
    session: PeerSession | None = None
    heard_at: float = 0
    owners: dict[TxnId, LockOwner] = field(default_factory=dict)
    # The accepted vote units of each prepare message, by their row in the `prepared` table.
    records: dict[int, list[VoteUnit]] = field(default_factory=dict)
    # The bytes of those records, which is about what the writes will add to their tables.
    size: int = 0
    # It was prepared before this run of the node, and so perhaps in an earlier epoch.
    restored: bool = False
    in_doubt: bool = False
    applying: bool = False
    on_settled: dict[Callable[[], None], None] = field(default_factory=dict)


class Participant:
    """Votes on prepares, keeps their locks, and applies the decisions."""

    def __init__(
        self,
        name: str,
        supervisor: Supervisor,
        dispatcher: Dispatcher,
        database: Database,
        store: Store,
        admission: Admission,
        lock_manager: LockManager,
        recover: Callable[[Prepared], None],
    ) -> None:
        self.prepared: dict[CommitId, Prepared] = {}
        # This is told of the writes that were prepared before this run, as they are applied.
        self.on_recovered: Callable[[list[Change]], None] = lambda _: None
        # A council member sets this.
        self.read_clock: Callable[[], Clock | None] = lambda: None
        self._name = name
        self._supervisor = supervisor
        self._database = database
        self._store = store
        self._admission = admission
        self._room = admission.room
        self._room.promised = lambda: sum(prepared.size for prepared in self.prepared.values())
        self._lock_manager = lock_manager
        self._locks = lock_manager.locks
        self._recover = recover
        dispatcher.handle(Prepare, self._prepare)
        dispatcher.handle(Validate, self._validate)
        dispatcher.handle(Apply, lambda notice, _: self.settle(notice.commit, notice.decision))
        dispatcher.handle(Abandon, lambda notice, _: self._doubt(notice.commit))
        dispatcher.on_session_lost.append(self._session_lost)
        dispatcher.sessions_in_use.append(lambda: (each.session for each in self.prepared.values()))
        self._restore()
        self._doubt_the_stalled()

    @property
    def prepared_writes(self) -> int:
        records = (units for each in self.prepared.values() for units in each.records.values())
        return sum(unit.write_count for units in records for unit in units)

    def writers_of(self, target: Target) -> list[Prepared]:
        """Return the prepared commits that may write to this key or span."""
        holders = self._locks.holders_against(target, False)
        return [self.prepared[owner.commit] for owner in holders if owner.commit]

    def writers_in(self, shards: Container[int], span: Span | None = None) -> list[Prepared]:
        """Return the prepared commits that write to these shards, or to a span in them."""
        return [
            prepared
            for prepared in (
                dict.fromkeys(self.writers_of(span)) if span else self.prepared.values()
            )
            if any(
                shard in shards
                for vote_units in prepared.records.values()
                for vote_unit in vote_units
                for shard in vote_unit.written_shards(span)
            )
        ]

    def settle(self, commit: CommitId, decision: Decision) -> None:
        """Apply a commit's decision, unless the commit is unknown here or is being applied."""
        prepared = self.prepared.get(commit)
        if prepared and not prepared.applying:
            prepared.applying = True
            self._apply(prepared, decision)

    def _acceptable(self, vote_unit: VoteUnit, owner: LockOwner, throughout: bool) -> bool:
        """Say whether a vote unit's locks are held or free, and its reads are still true."""
        locks, held, reads, writes = self._locks, vote_unit.held, vote_unit.reads, vote_unit.writes
        # Under another owner, a row may have entered the range between the read and now.
        if held and held.owners.get(self._name) != owner.id:
            return False
        if self._lock_manager.yielding:
            self._make_way_for(vote_unit)
        return (
            (not held or locks.available(owner, held.span, held.exclusive))
            and locks.all_available(owner, [write.item for write in writes], True)
            and locks.all_available(owner, [seen.item for seen in reads], False)
            and locks.admits(owner, writes)
            and self._store.still_absent(_new_items(writes))
            and all(self._store.unchanged_since(seen, throughout) for seen in reads)
            and all(self._is_free(block, owner) for block in vote_unit.blocks)
        )

    def _is_free(self, block: Block, owner: LockOwner) -> bool:
        locks, store = self._locks, self._store
        return (
            locks.is_clear_for(owner, block)
            or (
                locks.all_available(owner, block.items(), True)
                and locks.admits(owner, block.writes())
            )
        ) and (store.has_none_of(block) or store.still_absent(block.items()))

    def _make_way_for(self, vote_unit: VoteUnit) -> None:
        make_way, txn = self._lock_manager.make_way, vote_unit.txn
        writes = vote_unit.unpacked_writes()
        make_way(txn, [seen.item for seen in vote_unit.reads], False)
        make_way(txn, [write.item for write in writes], True)
        make_way(txn, [Arrival(w.item.table, w.before, w.values) for w in writes if w.values], True)

    def _validate(self, request: Validate, call: Call) -> None:
        # This takes no locks, and replicas check at different moments. The reads were all true
        # at one moment only if each has been true ever since it was made.
        refused = [
            place
            for place, vote_unit in enumerate(request.vote_units)
            if not self._acceptable(
                vote_unit, self._lock_manager.find(vote_unit.txn), throughout=True
            )
        ]
        call.reply(Votes(refused))

    def _prepare(self, request: Prepare, call: Call) -> None:
        """Lock each vote unit that is acceptable, and vote on all of them."""
        prepared = self._open(request.commit)
        if prepared.applying:
            call.reply(Votes(list(range(len(request.vote_units)))))
            return
        prepared.session, prepared.heard_at = call.session, self._supervisor.loop.time()
        accepted, refused = [], []
        without_room = self._without_room(request.vote_units) if self._room.is_tight else ()
        if not without_room and self._take_all_at_once(prepared, request.vote_units):
            accepted = request.vote_units
        else:
            for place, vote_unit in enumerate(request.vote_units):
                owner = self._owner_of(prepared, vote_unit)
                if place not in without_room and self._acceptable(vote_unit, owner, False):
                    self._lock(vote_unit, owner)
                    accepted.append(vote_unit)
                else:
                    refused.append(place)
        if accepted:
            self._vote_yes(prepared, accepted, refused, without_room, call, request.spare)
        elif without_room and len(without_room) == len(refused):
            # The coordinator then waits for the other replicas, as if this one were down.
            call.reply(Refusal(Reason.FULL))
        else:
            call.reply(Votes(refused, None, without_room))

    def _without_room(self, vote_units: list[VoteUnit]) -> tuple[int, ...]:
        admitted = (self._admission.admits_writes(unit.unpacked_writes()) for unit in vote_units)
        return tuple(place for place, has_room in enumerate(admitted) if not has_room)

    def _vote_yes(
        self,
        prepared: Prepared,
        accepted: list[VoteUnit],
        refused: list[int],
        without_room: tuple[int, ...],
        call: Call,
        spare: bool,
    ) -> None:
        """Write the prepare record, and send the votes once it is on disk.

        Every yes to a prepare leaves through here. The coordinator may commit on the strength of
        it, so no crash may make this replica forget the writes or their locks.
        """
        record = _encode((prepared.commit, accepted))
        prepared.records[self._store.keep_prepared(record)] = accepted
        prepared.size += (size := len(record))
        self._room.note_written(size)
        self._database.after_sync(
            lambda: call.reply(Votes(refused, self.read_clock(), without_room)), spare
        )

    def _take_all_at_once(self, prepared: Prepared, vote_units: list[VoteUnit]) -> bool:
        """Lock a whole batch in one step if it is all optimistic and uncontested, as most are."""
        if not all(vote_unit.unlocked and not vote_unit.blocks for vote_unit in vote_units):
            return False
        reads = [seen for vote_unit in vote_units for seen in vote_unit.reads]
        writes = [write for vote_unit in vote_units for write in vote_unit.writes]
        items = [write.item for write in writes]
        if reads:
            items = list(dict.fromkeys(items + [seen.item for seen in reads]))
        if not all(self._store.unchanged_since(seen, throughout=False) for seen in reads):
            return False
        if not self._store.still_absent(_new_items(writes)):
            return False
        owner = self._owner_of(prepared, vote_units[0])
        if taken := self._locks.take_untouched(owner, items):
            self._locks.note_prepared(owner, writes)
        return taken

    def _open(self, commit: CommitId) -> Prepared:
        if commit not in self.prepared:
            self.prepared[commit] = Prepared(commit)
        return self.prepared[commit]

    def _owner_of(self, prepared: Prepared, vote_unit: VoteUnit) -> LockOwner:
        owner = prepared.owners.get(vote_unit.txn)
        if owner is None:
            owner = prepared.owners[vote_unit.txn] = self._lock_manager.hand_over(
                vote_unit.txn, prepared.commit
            )
        return owner

    def _lock(self, vote_unit: VoteUnit, owner: LockOwner) -> None:
        self._locks.grant_all(owner, [write.item for write in vote_unit.writes], True)
        self._locks.grant_all(owner, [seen.item for seen in vote_unit.reads], False)
        if held := vote_unit.held:
            self._locks.grant(owner, held.span, held.exclusive)
        for block in vote_unit.blocks:
            self._locks.grant_block(owner, block)
        self._locks.note_prepared(owner, vote_unit.writes)

    def _apply(self, prepared: Prepared, decision: Decision, applied: int = 0) -> None:
        """Apply one record a turn of the loop. Readers wait until the last is done."""
        if prepared.records:
            # Rows that come in key order then fill their pages.
            row = next(iter(prepared.records))
            stored = self._store_record(prepared, row, decision)
            applied += stored
            if prepared.records:
                apply_next = partial(self._apply, prepared, decision, applied)
                if applied > HURRIED_SLICES * limits.SLICE_ROWS:
                    self._supervisor.later(stored * REST_SECONDS_A_ROW, apply_next)
                else:
                    self._supervisor.soon(apply_next)
                return
        for owner in prepared.owners.values():
            self._locks.release(owner)
        del self.prepared[prepared.commit]
        for callback in list(prepared.on_settled):
            callback()

    def _store_record(self, prepared: Prepared, row: int, decision: Decision) -> int:
        """Hand the store the committed writes of one record, and return their number."""
        # An omitted transaction's change of schema never happened.
        committed = _committed(prepared.records.pop(row), decision)
        tables = [table for vote_unit in committed for table in vote_unit.tables]
        # A commit that is restored may have been too much for the disk in the last run.
        if self._room.is_tight or prepared.restored:
            changes = _at(decision.version, _unpacked(committed))
            self._admission.write_in_pieces(changes, tables, row)
            if prepared.restored:
                self.on_recovered(changes)
            return len(changes)
        blocks = [block for vote_unit in committed for block in vote_unit.blocks]
        for block in blocks:
            self._store.write_block(block, decision.version, tables)
        changes = _at(decision.version, [write for unit in committed for write in unit.writes])
        self._store.write(changes, tables, row)
        return len(changes) + sum(block.count for block in blocks)

    def _restore(self) -> None:
        """Take up the prepare records that are on disk, with their locks, and start recovery."""
        # Some of these had been applied but not flushed, so their locks may overlap. That is
        # harmless: everyone else is kept out until all are settled, in whatever order.
        for row, record in self._store.prepared_records():
            commit, vote_units = decode_record(record)
            prepared = self._open(commit)
            prepared.records[row], prepared.restored = vote_units, True
            for vote_unit in vote_units:
                self._lock(vote_unit, self._owner_of(prepared, vote_unit))
        for commit in self.prepared:
            self._doubt(commit)

    def _doubt(self, commit: CommitId) -> None:
        """Start recovering a prepared commit whose coordinator may never send the decision."""
        prepared = self.prepared.get(commit)
        if prepared and not prepared.in_doubt and not prepared.applying:
            prepared.in_doubt = True
            self._recover(prepared)

    def _session_lost(self, session: PeerSession) -> None:
        """Recover a session's commits. That may abort them, so a long one is given some time."""
        now = self._supervisor.loop.time()
        for commit, prepared in self.prepared.items():
            if prepared.session is not session:
                continue
            seconds = max((owner.patience_at(now) for owner in prepared.owners.values()), default=0)
            if seconds and not session.hung_up:
                self._supervisor.later(seconds, self._doubt_if_silent, prepared, session.lapses)
            else:
                self._doubt(commit)

    def _doubt_if_silent(self, prepared: Prepared, lapses: int) -> None:
        session = prepared.session
        if session and not session.alive and session.lapses == lapses:
            self._doubt(prepared.commit)

    def _doubt_the_stalled(self) -> None:
        cutoff = self._supervisor.loop.time() - limits.PREPARED_SECONDS
        for commit, prepared in self.prepared.items():
            if prepared.heard_at < cutoff:
                self._doubt(commit)
        self._supervisor.later(limits.PREPARED_SECONDS / 4, self._doubt_the_stalled)
