"""Counts the code paths that only a fault or a small limit leads to, to show they are reached."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from quorlite.chaos.patching import Patch, wrapped
from quorlite.coordinator import deferral, forwarding, interactive, outcome, requests
from quorlite.coordinator.commit import Committer
from quorlite.coordinator.contention import Contention
from quorlite.coordinator.convoys import Convoys
from quorlite.coordinator.expiry import Expiry
from quorlite.coordinator.forwarding import Forwarding
from quorlite.coordinator.transaction import Transaction, WrongGuess
from quorlite.nodes import damaged_rows
from quorlite.nodes.held_blocks import HeldBlocks
from quorlite.nodes.history import History
from quorlite.nodes.identity import Identity
from quorlite.nodes.index_build import IndexBuild
from quorlite.nodes.index_reads import Unindexed
from quorlite.nodes.lock_manager import LockManager
from quorlite.nodes.locks import LockTable
from quorlite.nodes.participant import Participant
from quorlite.nodes.range_reader import RangeReader
from quorlite.nodes.reader import Reader
from quorlite.nodes.stand_ins import StandIns
from quorlite.nodes.store import Store
from quorlite.nodes.tables import StoredTable
from quorlite.protocol.errors import LockNotAvailable, SnapshotTooOld
from quorlite.protocol.items import Arrival, Span
from quorlite.protocol.messages import ABORT, RaiseClock, Reason, Repair
from quorlite.query.execute import searcher
from quorlite.query.execute.search_locks import SearchLocks
from quorlite.query.execute.session import StatementSession
from quorlite.query.execute.transfer import SiteLost
from quorlite.query.rebuild.rebuilder import Rebuilder
from quorlite.query.rebuild.steps import RebuildSteps
from quorlite.query.write import sweeper
from quorlite.query.write.change_capture import ChangeCapture
from quorlite.query.write.new_entries import NewEntries
from quorlite.query.write.spilled_write import SpilledWrite
from quorlite.query.write.staging import StagedTables
from quorlite.query.write.validation import Validation
from quorlite.replication.catch_up import CatchUp
from quorlite.replication.council import Council
from quorlite.replication.delays import Delays
from quorlite.replication.membership import changes
from quorlite.replication.membership.copying import Copier
from quorlite.replication.membership.links import Membership
from quorlite.replication.membership.readiness import Readiness
from quorlite.replication.peers import Peers
from quorlite.server.host import DISK_FAILURES, Host

# Given a call's result and then its arguments, this says whether the call took the path.
Taken = Callable[..., object]


def _always(*_: object) -> bool:
    return True


_PATHS: dict[str, tuple[object, str, Taken]] = {
    "recovery found a commit": (Council, "resolve", lambda found, *_: found and found != ABORT),
    "recovery decided to abort": (Council, "resolve", lambda found, *_: found == ABORT),
    "recovery was told 'forgotten'": (CatchUp, "fetch_applied", _always),
    "a restart found prepared commits": (Participant, "_restore", lambda _, p: p.prepared),
    "a coordinator gave up on an outcome": (Committer, "_give_up", _always),
    "a batch left a transaction out": (Committer, "_decide", lambda decision, *_: decision.omitted),
    "a convoy had several members": (Convoys, "_run_convoy", lambda *a: len(a[2]) > 1),
    "a convoy lost a key to a rival": (Contention, "note_loss", _always),
    "a transaction was forwarded": (Forwarding, "_run_for", _always),
    "a forward got no outcome": (
        forwarding,
        "_outcome_in",
        lambda found, _: not found,
    ),
    "a first read met a prepared write": (
        Reader,
        "settled_rows",
        lambda rows, *_: None in rows,
    ),
    "an insert guessed that its rows were new": (Transaction, "guess_absent", _always),
    "a transaction that had guessed was refused": (WrongGuess, "__init__", _always),
    "an insert's rows were read back": (ChangeCapture, "run_unheard", lambda run, *_: run),
    "a block of rows was appended": (StoredTable, "append", _always),
    "a prepared block stood in a request's way": (HeldBlocks, "meets", lambda meets, *_: meets),
    "a node was found slow": (Delays, "slow_among", lambda slow, *_: slow),
    "a convoy was parted": (Convoys, "_lock", lambda parts, *_: parts),
    "a member left its convoy": (Convoys, "_run_member", lambda result, *_: result is None),
    "a snapshot wrote its clock back": (Peers, "quorum", lambda _, *a: type(a[1]) is RaiseClock),
    "a deadlock was broken": (LockManager, "_break_wait", _always),
    "a lock wait timed out": (LockManager, "_stop_waiting", lambda *a: a[-1] is Reason.TIMED_OUT),
    "a replica was repaired by a read": (Peers, "tell", lambda *a: type(a[-1]) is Repair),
    "anti-entropy fetched writes": (CatchUp, "_fetch", lambda *a: a[-1]),
    "a replica took a peer's horizon": (CatchUp, "_adopt_horizon", lambda *a: a[-1] > a[-2]),
    "history was collected": (History, "drop_before", lambda dropped, *_: dropped),
    "a late write was spliced into the history": (History, "splice", _always),
    "a log entry was collected": (Store, "retire", _always),
    "a snapshot was too old": (SnapshotTooOld, "__init__", _always),
    "a request got its first answer again": (requests, "repeat", _always),
    "a commit got its first answer again": (interactive, "repeat", _always),
    "a failure was confirmed": (outcome, "confirm_failure", _always),
    "a lost commit was fenced": (interactive, "confirm_failure", _always),
    "a deferred transaction's read had changed": (deferral, "_changed", _always),
    "a deferred transaction outlived its history": (interactive, "outlived_history", _always),
    "a disk failure restarted a node": (
        Host,
        "_run_node",
        lambda f, _: isinstance(f, DISK_FAILURES),
    ),
    "a damaged database was rewritten": (Host, "_rewrite", _always),
    "a lost row was mended from a peer": (damaged_rows, "mend", _always),
    "a node gave up votes that were in doubt": (Identity, "_settle_doubt", _always),
    "a node ran without a vote": (Membership, "connect", lambda _, member: not member.voting),
    "a lost directory was replaced": (changes, "admitted", lambda after, *_: after.map.lost),
    "a replica was copied whole": (Copier, "_copy", _always),
    "a new acceptor fetched its state": (Readiness, "fetch_acceptor_state", _always),
    "a move ended": (changes, "finished", _always),
    "an expiry had to wait for its key": (Expiry, "_delete_under_lock", _always),
    "a cached schema was out of date": (StatementSession, "refresh", lambda changed, _: changed),
    "a query lost a replica": (SiteLost, "__init__", _always),
    "a page of derived data was rebuilt": (RebuildSteps, "page", _always),
    "a new constraint caught up with writers": (Validation, "_catch_up", lambda rows, _: rows),
    "new unique entries were staged": (NewEntries, "hand_over", lambda _, new: new._staged),
    "a silent coordinator's locks lapsed": (LockManager, "_yield", _always),
    "a request waited for a rebuild": (Rebuilder, "wait_for", _always),
    "a write was run on disk": (SpilledWrite, "run", _always),
    "staged tables were adopted": (StagedTables, "adopt", _always),
    "staged tables were swept": (sweeper, "drop_if_unowned", _always),
    "an index was built in slices": (IndexBuild, "finish", _always),
    "a table or an index was dropped in slices": (StandIns, "empty_some", _always),
    "a row waited to enter a range": (
        LockTable,
        "enqueue",
        lambda w, *_: type(w.target) is Arrival,
    ),
    "a range of an index waited for its lock": (
        LockTable,
        "enqueue",
        lambda waiter, *_: type(waiter.target) is Span and waiter.target.ordering,
    ),
    "prepare kept a row out of a range": (LockTable, "admits", lambda admits, *_: not admits),
    "a page waited for a prepared write": (RangeReader, "_may_change", lambda may, *_: may),
    "a page ended before its range": (RangeReader, "_page", lambda page, *_: page[0].last),
    "replicas disagreed on a page": (searcher, "read_ranges", lambda found, *_: found.rounds > 1),
    "a row had changed when it was locked": (SearchLocks, "take", lambda same, *_: not same),
    "a page skipped a locked row": (searcher, "read_ranges", lambda found, *_: found.skipped),
    "a row was taken before its lock came": (SearchLocks, "take_or_skip", lambda ok, *_: not ok),
    "a lock was not waited for": (LockNotAvailable, "__init__", _always),
    "a replica could not search an index": (Unindexed, "__init__", _always),
}
NAMES = list(_PATHS)


@contextmanager
def counted() -> Iterator[Counter[str]]:
    """Count how often each rare path is taken during the block."""
    counts: Counter[str] = Counter()
    # This comes before any wrapping, since a wrapper hides that a function is a coroutine.
    waits = {path: inspect.iscoroutinefunction(getattr(o, n)) for path, (o, n, _) in _PATHS.items()}

    def counting(path: str, owner: object, name: str, taken: Taken) -> Patch:
        def note(result: Any, arguments: tuple[Any, ...]) -> Any:
            counts[path] += bool(taken(result, *arguments))
            return result

        def call(original: Any, *arguments: Any, **named: Any) -> Any:
            return note(original(*arguments, **named), arguments)

        async def wait(original: Any, *arguments: Any, **named: Any) -> Any:
            return note(await original(*arguments, **named), arguments)

        return wrapped(owner, name, wait if waits[path] else call)

    with ExitStack() as patches:
        for path, place in _PATHS.items():
            patches.enter_context(counting(path, *place))
        yield counts
