"""Defines bugs that can be planted in the product, to show that chaos finds them.

Each function returns the patches for one bug, and its docstring states the bug.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

from msgspec.structs import replace

from quorlite.chaos.patching import Patch, replaced, wrapped
from quorlite.coordinator import commit, expiry, locking, requests
from quorlite.coordinator.commit import Committer
from quorlite.coordinator.deferral import Deferral
from quorlite.coordinator.forwarding import Forwarding
from quorlite.coordinator.key_leases import KeyLease
from quorlite.coordinator.transaction import Transaction
from quorlite.nodes.database import Database
from quorlite.nodes.locks import LockTable
from quorlite.nodes.orderings import prefixes_of
from quorlite.nodes.participant import Participant
from quorlite.nodes.range_reader import RangeReader
from quorlite.nodes.reader import Reader
from quorlite.nodes.store import Store
from quorlite.nodes.timers import Timers
from quorlite.protocol.errors import CheckFailed
from quorlite.protocol.items import Item
from quorlite.protocol.messages import ABORT, ReadAtClock, ReadChanges
from quorlite.query.execute import searcher
from quorlite.query.execute.search_locks import SearchLocks
from quorlite.query.execute.session import StatementSession
from quorlite.query.search import virtual_tables
from quorlite.query.search.known_rows import ChangedRows
from quorlite.query.write.deferred_keys import DeferredCheck
from quorlite.query.write.validation import Validation
from quorlite.query.write.whole_tables import WholeTables
from quorlite.replication import council, placement, ranges, reads
from quorlite.replication.catch_up import CatchUp
from quorlite.replication.council import Council
from quorlite.replication.counters import Counters
from quorlite.replication.membership.copying import Copier
from quorlite.replication.membership.links import Membership
from quorlite.replication.membership.reconfigurer import Reconfigurer
from quorlite.replication.peers import Peers
from quorlite.replication.progress import ClusterProgress

# This is above every version.
_NEVER = 2**62


def _returning(result: object) -> Callable[..., Any]:
    async def give(*_: object) -> object:
        return result

    return give


def minority_quorum() -> list[Patch]:
    """One replica counts as a majority."""

    def any_one(group: Any, nodes: Any) -> bool:
        return any(node in nodes for node in group)

    modules = (commit, council, locking, placement, reads)
    return [replaced(module, "has_majority", any_one) for module in modules]


def vote_before_fsync() -> list[Patch]:
    """A replica votes yes before its prepare record is on disk."""

    def prepare(original: Any, self: Any, request: Any, call: Any) -> None:
        with replaced(Database, "after_sync", lambda _, reply, spare: reply()):
            original(self, request, call)

    return [wrapped(Participant, "_prepare", prepare)]


def early_release() -> list[Patch]:
    """A replica frees a transaction's locks when it votes, and not at the decision."""

    def prepare(original: Any, self: Any, request: Any, call: Any) -> None:
        original(self, request, call)
        for owner in self.prepared[request.commit].owners.values():
            self._locks.release(owner)

    return [wrapped(Participant, "_prepare", prepare)]


def no_version_check() -> list[Patch]:
    """Prepare does not check that what was read is unchanged."""
    return [replaced(Store, "unchanged_since", lambda *_, **__: True)]


def new_rows_unchecked() -> list[Patch]:
    """Prepare does not check that a row which was taken for new is so."""
    return [replaced(Store, "still_absent", lambda *_: True)]


def no_lease_check() -> list[Patch]:
    """A replica vouches for a range whose lock it has lost since the read."""

    def acceptable(original: Any, self: Any, vote_unit: Any, owner: Any, throughout: bool) -> Any:
        if vote_unit.held:
            vote_unit = replace(
                vote_unit, held=replace(vote_unit.held, owners={self._name: owner.id})
            )
        return original(self, vote_unit, owner, throughout)

    return [wrapped(Participant, "_acceptable", acceptable)]


def reads_do_not_wait() -> list[Patch]:
    """A read does not wait out a prepared write."""
    return [replaced(Reader, "wait_out", lambda _, __, call, answer: call.reply(answer()))]


def recovery_aborts() -> list[Patch]:
    """Recovery takes every commit in doubt for aborted."""
    return [replaced(Council, "resolve", _returning(ABORT))]


def wall_clock_versions() -> list[Patch]:
    """A version is a wall clock's reading, whatever came before."""

    async def stamp(self: Any, *_: object) -> Any:
        return min(clock.wall_micros for clock in (await self._clocks()).values())

    return [replaced(Council, "stamp", stamp)]


def early_own_clock() -> list[Patch]:
    """A coordinator stamps with its own clock as it was before the peers had voted."""
    before: dict[object, Any] = {}

    async def vote(original: Any, self: Any, *arguments: Any) -> Any:
        own = self._council.own_reading()
        voting = await original(self, *arguments)
        # Its own vote is the first, and is no later a reading.
        others = [votes.clock for n, votes in voting.answers.items() if n != self._peers.name]
        voting.highest_clock = max((clock.version for clock in others if clock), default=0)
        before[self._council] = own
        return voting

    def own_reading(original: Any, self: Any) -> Any:
        return before.pop(self, None) or original(self)

    return [wrapped(Committer, "_vote", vote), wrapped(Council, "own_reading", own_reading)]


def any_vote_stamps() -> list[Patch]:
    """The clock in every vote counts, even if it was read before a majority had prepared."""

    def readings(self: Any, coordinator: str) -> Any:
        return {node: votes.clock for node, votes in self.answers.items() if votes.clock}

    return [replaced(commit._Voting, "readings_after_prepare", readings)]


def vote_clocks_ignored() -> list[Patch]:
    """A stamp that needs a round of its own may fall below a clock in a vote."""
    return [wrapped(Council, "stamp", lambda stamp, self, readings, _: stamp(self, readings, 0))]


def first_read_alone() -> list[Patch]:
    """A snapshot's first read takes this node's clock, whatever the peer's is."""

    def poll(original: Any, self: Any, requests: Any, *arguments: Any, **named: Any) -> Any:
        asked = {
            node: replace(request, exactly=True) if type(request) is ReadAtClock else request
            for node, request in requests.items()
        }
        return original(self, asked, *arguments, **named)

    return [wrapped(Peers, "poll", poll)]


def forwarded_twice() -> list[Patch]:
    """A forwarded transaction runs without its idempotency key."""

    async def run_for(original: Any, self: Any, request: Any, *arguments: Any) -> None:
        await original(self, replace(request, key=f"other {request.key}"), *arguments)

    return [wrapped(Forwarding, "_run_for", run_for)]


def early_collection() -> list[Patch]:
    """A tombstone is collected before every replica has it."""
    return [replaced(ClusterProgress, "on_every_replica", lambda *_: _NEVER)]


def wiped_node_votes() -> list[Patch]:
    """A node votes from an empty directory."""
    return [
        replaced(Membership, "voting", True),
        replaced(Membership, "_may_vote", lambda _, hello: hello.voting),
        wrapped(Membership, "_hello", lambda hello, self: replace(hello(self), witnessed={})),
    ]


def move_without_copy() -> list[Patch]:
    """A move ends without waiting for the new replicas to be filled."""

    async def at_once(*_: object) -> bool:
        return True

    return [replaced(Reconfigurer, "_copied", at_once), replaced(Copier, "logs_suffice", at_once)]


def no_idempotency() -> list[Patch]:
    """A repeated request is applied again."""
    return [wrapped(requests.Requests, "atomic", lambda atomic, self, ops, *_: atomic(self, ops))]


def stale_sql_replica() -> list[Patch]:
    """A replica runs a query's fragments without catching up."""
    return [replaced(CatchUp, "complete_tables", _returning(True))]


def no_table_locks() -> list[Patch]:
    """A statement scans a table without locking it."""
    return [replaced(Transaction, "protect", _returning(None))]


def trusted_schema() -> list[Patch]:
    """A node trusts the schema that it has cached."""
    return [replaced(StatementSession, "rely_on", lambda *_: None)]


def one_replica_feed() -> list[Patch]:
    """A change feed reads the history of a single replica."""

    async def quorum(original: Any, self: Any, request: Any, *more: Any, **named: Any) -> Any:
        answers = await original(self, request, *more, **named)
        return dict([min(answers.items())]) if type(request) is ReadChanges else answers

    return [wrapped(Peers, "quorum", quorum)]


def expiry_despite_rewrite() -> list[Patch]:
    """A timer deletes its key whatever has been written since."""
    return [
        replaced(Timers, "stop_replaced", lambda *_: None),
        replaced(expiry, "_is_timed_by", lambda _, row: row.values is not None),
    ]


def lease_ends_unlocked() -> list[Patch]:
    """A key is put on a lease without the lock that keeps the lease from ending."""

    async def attach(lease: KeyLease, txn: Transaction, key: Item) -> tuple[float, bytes]:
        granted_here = txn.wrote(lease._anchor)
        anchor = await (txn.read if granted_here else lease._cluster.reads.item)(lease._anchor)
        if not anchor.values:
            raise CheckFailed("The lease has ended.")
        lease.list_member(txn, key)
        return anchor.values[0], lease._name

    return [
        replaced(KeyLease, "claims_to_attach", lambda *_: []),
        replaced(KeyLease, "attach", attach),
    ]


def deferred_rows_unchecked() -> list[Patch]:
    """A deferred transaction locks the rows that it read, and does not check their versions."""

    def lock_rows(original: Any, self: Any, rows: Any, exclusive: Any, since: int) -> Any:
        return original(self, rows, exclusive, _NEVER)

    return [wrapped(Deferral, "_lock_rows", lock_rows)]


def deferred_spans_unchecked() -> list[Patch]:
    """A deferred transaction locks the ranges of keys that it read, and does not check them."""
    return [replaced(Deferral, "_check_log", _returning(None))]


def deferred_index_unchecked() -> list[Patch]:
    """A deferred transaction does not check that no row has entered the index ranges it read."""
    return [wrapped(Deferral, "_lock_index_spans", lambda lock, *a: lock(*a[:-1], _NEVER))]


def no_arrival_check() -> list[Patch]:
    """Prepare lets a row enter a range of an index that another transaction has locked."""
    return [replaced(LockTable, "admits", lambda *_: True)]


def span_passes_prepared() -> list[Patch]:
    """A range of an index is locked, and read, although a prepared write is about to enter it."""
    return [replaced(LockTable, "note_prepared", lambda *_: None)]


def no_row_locks() -> list[Patch]:
    """A search locks its ranges, and not the rows that are in them."""
    return [replaced(SearchLocks, "_read", _returning(True))]


def listed_rows_ignored() -> list[Patch]:
    """A search locks the rows that it had read, and not those that came before it had the range."""

    async def lock_ranges(original: Any, *arguments: Any) -> list[Any]:
        await original(*arguments)
        return []

    return [wrapped(Transaction, "lock_ranges", lock_ranges)]


def no_rerun() -> list[Patch]:
    """A statement does not run again when its locks show that a row has changed."""

    async def read(original: Any, *arguments: Any, **named: Any) -> bool:
        await original(*arguments, **named)
        return True

    return [wrapped(SearchLocks, "_read", read)]


def short_span() -> list[Patch]:
    """A search that stops early locks its range only as far as the value before its last row's."""

    def before_value(ordering: Any, entry: bytes) -> bytes:
        return prefixes_of(ordering, entry)[0][1] if ordering else entry

    return [replaced(virtual_tables, "after", before_value)]


def unconfirmed_rows() -> list[Patch]:
    """A row that only some replicas list in a range is used without being read by its key."""

    async def read_ranges(original: Any, peers: Any, _: Any, *arguments: Any) -> Any:
        # With this placement, no replica is expected to have listed any row.
        return await original(peers, SimpleNamespace(group_of=defaultdict(tuple)), *arguments)

    return [replaced(searcher, "read_ranges", partial(read_ranges, ranges.read_ranges))]


def pages_do_not_wait() -> list[Patch]:
    """A page of an index does not wait out the prepared writes that would change it."""
    return [replaced(RangeReader, "_may_change", lambda *_: False)]


def ids_by_hand_ignored() -> list[Patch]:
    """A commit does not raise the counters of automatic ids past the ids that it writes."""

    def note_written(self: Any, ids: Any) -> None:
        # Only `sqlite_sequence` hears of them.
        for number, written in ids:
            counter = self._counter(number)
            counter.written = max(counter.written, written)
            self._store(number, counter)

    return [replaced(Counters, "note_written", note_written)]


def parents_not_locked() -> list[Patch]:
    """A child's parent is read, and not locked."""

    async def read(original: Any, session: Any, table: Any, items: Any, exclusive: bool) -> Any:
        if (
            exclusive
            or not isinstance(session.txn, Transaction)
            or not table.name.endswith("parents")
        ):
            return await original(session, table, items, exclusive)
        own = session.txn.written()
        return [own[i] if i in own else (await session.cluster.reads.item(i)).values for i in items]

    return [wrapped(StatementSession, "read", read)]


def deferred_keys_unchecked() -> list[Patch]:
    """A commit does not look again at the deferred foreign keys that its statements broke."""
    return [replaced(DeferredCheck, "write", _returning(None))]


def triggers_miss_changes() -> list[Patch]:
    """A trigger reads the rows as they were before the statement."""
    return [replaced(ChangedRows, "follow", lambda *_: None)]


def copied_unlocked() -> list[Patch]:
    """A large write copies its tables without keeping other writers out of them."""

    async def lock(self: Any, *_: object) -> None:
        await self._session.verify()

    return [replaced(WholeTables, "lock", lock)]


def build_misses_writes() -> list[Patch]:
    """A new constraint is not brought up to date once its table has been locked."""

    async def finish(original: Any, self: Any, now: Any) -> Any:
        self._version = 0
        return await original(self, now)

    return [wrapped(Validation, "finish", finish)]


PLANTS = {
    plant.__name__.replace("_", "-"): plant
    for plant in (
        *(minority_quorum, vote_before_fsync, early_release, no_version_check, no_lease_check),
        *(reads_do_not_wait, recovery_aborts, wall_clock_versions, early_collection),
        *(wiped_node_votes, no_idempotency, stale_sql_replica, no_table_locks, trusted_schema),
        *(move_without_copy, one_replica_feed, expiry_despite_rewrite, lease_ends_unlocked),
        *(deferred_rows_unchecked, deferred_spans_unchecked, deferred_index_unchecked),
        *(no_arrival_check, span_passes_prepared, no_row_locks, listed_rows_ignored, no_rerun),
        *(short_span, unconfirmed_rows, pages_do_not_wait),
        *(early_own_clock, any_vote_stamps, vote_clocks_ignored, first_read_alone, forwarded_twice),
        *(ids_by_hand_ignored, new_rows_unchecked, build_misses_writes),
        *(parents_not_locked, deferred_keys_unchecked, triggers_miss_changes, copied_unlocked),
    )
}

# Too few seeds would pick the one kind of workload in which these can show.
SHOWN_BY = {
    "no-lease-check": ["ranges"],
    "deferred-rows-unchecked": ["model"],
    "deferred-spans-unchecked": ["model"],
    "deferred-index-unchecked": ["predicates"],
    "no-arrival-check": ["predicates"],
    "span-passes-prepared": ["predicates"],
    "listed-rows-ignored": ["predicates"],
    "lease-ends-unlocked": ["leases"],
    "no-rerun": ["queue"],
    "short-span": ["predicates"],
    "unconfirmed-rows": ["predicates"],
    "pages-do-not-wait": ["predicates"],
    "ids-by-hand-ignored": ["ids"],
    "build-misses-writes": ["unique"],
    "parents-not-locked": ["families"],
    "deferred-keys-unchecked": ["families"],
    "triggers-miss-changes": ["families"],
    "copied-unlocked": ["bulk"],
}


@contextmanager
def planted(name: str | None) -> Iterator[None]:
    """Plant the bug with this name, if one is given, for the length of the block."""
    with ExitStack() as patches:
        for patch in PLANTS[name]() if name else ():
            patches.enter_context(patch)
        yield
