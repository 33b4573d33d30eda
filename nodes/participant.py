"""A replica's side of two-phase commit.

A yes vote means that the piece's writes and locks are on disk, and stay until the decision.

| state    | prepare               | decision      | coordinator lost |
| -------- | --------------------- | ------------- | ---------------- |
| unknown  | vote; now prepared    | ignore        |                  |
| prepared | vote on the new piece | now applying  | ask the council  |
| applying | vote no               | ignore        | ignore           |

A prepare that arrives after its decision makes the commit prepared again. That is harmless:
the council gives the same decision again, or says that it is forgotten.
"""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field

import msgspec

from quorlite.nodes.database import Database
from quorlite.nodes.leases import Lease, Leases
from quorlite.nodes.locks import Target
from quorlite.nodes.store import Store
from quorlite.protocol import limits
from quorlite.protocol.calls import Call, Dispatcher, Session
from quorlite.protocol.items import Change, Row
from quorlite.protocol.messages import (
    ABORT,
    Abandon,
    Apply,
    CommitId,
    Decision,
    Piece,
    Prepare,
    TxnId,
    Validate,
    Votes,
)
from quorlite.protocol.supervisor import Supervisor

_encode = msgspec.msgpack.Encoder().encode
decode_record = msgspec.msgpack.Decoder(tuple[CommitId, list[Piece]]).decode


def changes_of(pieces: Iterable[Piece], decision: Decision) -> list[Change]:
    """The writes that a decision commits."""
    if decision == ABORT:
        return []
    return [
        Change(write.item, Row(decision.version - write.earlier, write.values))
        for piece in pieces
        if piece.txn[2] not in decision.omitted
        for write in piece.writes
    ]


def _locks_of(piece: Piece) -> list[tuple[Target, bool]]:
    locks: list[tuple[Target, bool]] = [(write.item, True) for write in piece.writes]
    if piece.reads:
        locks += [(seen.item, False) for seen in piece.reads]
    if piece.held:
        locks.append((piece.held.span, piece.held.exclusive))
    return locks


@dataclass(eq=False, slots=True)
class Prepared:
    commit: CommitId
    session: Session | None = None
    heard_at: float = 0
    leases: dict[TxnId, Lease] = field(default_factory=dict)
    # The accepted pieces of each prepare message, by their row in the `prepared` table.
    records: dict[int, list[Piece]] = field(default_factory=dict)
    # It was prepared before this run of the node, and so perhaps in an earlier epoch.
    restored: bool = False
    in_doubt: bool = False
    applying: bool = False
    on_settled: dict[Callable[[], None], None] = field(default_factory=dict)


class Participant:
    def __init__(
        self,
        name: str,
        supervisor: Supervisor,
        dispatcher: Dispatcher,
        database: Database,
        store: Store,
        leases: Leases,
        recover: Callable[[Prepared], None],
    ) -> None:
        self.prepared: dict[CommitId, Prepared] = {}
        # Is told of the writes that were prepared before this run, as they are applied.
        self.on_recovered: Callable[[list[Change]], None] = lambda _: None
        self._name = name
        self._supervisor = supervisor
        self._database = database
        self._store = store
        self._leases = leases
        self._locks = leases.locks
        self._recover = recover
        dispatcher.handle(Prepare, self._prepare)
        dispatcher.handle(Validate, self._validate)
        dispatcher.handle(Apply, lambda notice, _: self.settle(notice.commit, notice.decision))
        dispatcher.handle(Abandon, lambda notice, _: self._doubt(notice.commit))
        dispatcher.on_session_lost.append(self._session_lost)
        self._restore()
        self._doubt_the_stalled()

    def writers_of(self, target: Target) -> list[Prepared]:
        """The prepared commits that may write there."""
        holders = self._locks.holders_against(target, False)
        return [self.prepared[lease.commit] for lease in holders if lease.commit]

    def writers_in(self, shards: Container[int]) -> list[Prepared]:
        """The prepared commits that write to these shards."""
        return [
            prepared
            for prepared in self.prepared.values()
            if any(
                write.item.shard in shards
                for pieces in prepared.records.values()
                for piece in pieces
                for write in piece.writes
            )
        ]

    def settle(self, commit: CommitId, decision: Decision) -> None:
        prepared = self.prepared.get(commit)
        if prepared and not prepared.applying:
            prepared.applying = True
            self._apply(prepared, decision)

    def _acceptable(self, piece: Piece, lease: Lease, throughout: bool) -> bool:
        # Under another lease, a row may have entered the range between the read and now.
        if piece.held and piece.held.leases.get(self._name) != lease.id:
            return False
        for target, exclusive in _locks_of(piece):
            if not self._locks.available(lease, target, exclusive):
                return False
        return all(self._store.unchanged_since(seen, throughout) for seen in piece.reads)

    def _validate(self, request: Validate, call: Call) -> None:
        # This takes no locks, and replicas check at different moments. The reads were all true
        # at one moment only if each has been true ever since it was made.
        refused = [
            place
            for place, piece in enumerate(request.pieces)
            if not self._acceptable(piece, self._leases.find(piece.txn), throughout=True)
        ]
        call.reply(Votes(refused))

    def _prepare(self, request: Prepare, call: Call) -> None:
        prepared = self._open(request.commit)
        if prepared.applying:
            call.reply(Votes(list(range(len(request.pieces)))))
            return
        prepared.session, prepared.heard_at = call.session, self._supervisor.loop.time()
        accepted, refused = [], []
        if self._take_all_at_once(prepared, request.pieces):
            accepted = request.pieces
        else:
            for place, piece in enumerate(request.pieces):
                lease = self._lease_of(prepared, piece)
                if self._acceptable(piece, lease, throughout=False):
                    self._lock(piece, lease)
                    accepted.append(piece)
                else:
                    refused.append(place)
        if not accepted:
            call.reply(Votes(refused))
            return
        prepared.records[self._store.keep_prepared(_encode((request.commit, accepted)))] = accepted
        self._database.after_sync(lambda: call.reply(Votes(refused)), request.spare)

    def _take_all_at_once(self, prepared: Prepared, pieces: list[Piece]) -> bool:
        """The usual batch, of plain writes that nobody contests, needs no look at each."""
        if not all(piece.unlocked for piece in pieces):
            return False
        reads = [seen for piece in pieces for seen in piece.reads]
        items = [write.item for piece in pieces for write in piece.writes]
        if reads:
            items = list(dict.fromkeys(items + [seen.item for seen in reads]))
        if not all(self._store.unchanged_since(seen, throughout=False) for seen in reads):
            return False
        return self._locks.take_untouched(self._lease_of(prepared, pieces[0]), items)

    def _open(self, commit: CommitId) -> Prepared:
        if commit not in self.prepared:
            self.prepared[commit] = Prepared(commit)
        return self.prepared[commit]

    def _lease_of(self, prepared: Prepared, piece: Piece) -> Lease:
        lease = prepared.leases.get(piece.txn)
        if lease is None:
            lease = prepared.leases[piece.txn] = self._leases.hand_over(piece.txn, prepared.commit)
        return lease

    def _lock(self, piece: Piece, lease: Lease) -> None:
        for target, exclusive in _locks_of(piece):
            self._locks.grant(lease, target, exclusive)

    def _apply(self, prepared: Prepared, decision: Decision) -> None:
        """Apply one record a turn of the loop. Readers wait until the last is done."""
        if prepared.records:
            row, pieces = prepared.records.popitem()
            # An omitted transaction's change of schema never happened.
            committed = (piece for piece in pieces if piece.txn[2] not in decision.omitted)
            tables = [table for piece in committed for table in piece.tables]
            changes = list(changes_of(pieces, decision))
            self._store.write(changes, tables, row)
            if prepared.restored:
                self.on_recovered(changes)
        if prepared.records:
            self._supervisor.soon(self._apply, prepared, decision)
            return
        for lease in prepared.leases.values():
            self._locks.release(lease)
        del self.prepared[prepared.commit]
        for callback in list(prepared.on_settled):
            callback()

    def _restore(self) -> None:
        # Some of these had been applied but not flushed, so their locks may overlap. That is
        # harmless: everyone else is kept out until all are settled, in whatever order.
        for row, record in self._store.prepared_records():
            commit, pieces = decode_record(record)
            prepared = self._open(commit)
            prepared.records[row], prepared.restored = pieces, True
            for piece in pieces:
                self._lock(piece, self._lease_of(prepared, piece))
        for commit in self.prepared:
            self._doubt(commit)

    def _doubt(self, commit: CommitId) -> None:
        prepared = self.prepared.get(commit)
        if prepared and not prepared.in_doubt and not prepared.applying:
            prepared.in_doubt = True
            self._recover(prepared)

    def _session_lost(self, session: Session) -> None:
        for commit, prepared in self.prepared.items():
            if prepared.session is session:
                self._doubt(commit)

    def _doubt_the_stalled(self) -> None:
        cutoff = self._supervisor.loop.time() - limits.PREPARED_SECONDS
        for commit, prepared in self.prepared.items():
            if prepared.heard_at < cutoff:
                self._doubt(commit)
        self._supervisor.later(limits.PREPARED_SECONDS / 4, self._doubt_the_stalled)
