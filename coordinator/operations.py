"""Runs a request's operations, in a transaction or on a snapshot.

A key operation is declared in `protocol/operations.py`. Here `Program._add` says what it locks, and
`Program._run_on_key` what it does.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, Protocol, assert_never

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from quorlite.coordinator import keys
from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.key_leases import KeyLease
from quorlite.coordinator.preconditions import ABSENT, EveryVersion, Precondition
from quorlite.coordinator.snapshot import Snapshot
from quorlite.coordinator.transaction import Transaction, too_many_rows
from quorlite.coordinator.transaction_ids import IdsWanted
from quorlite.coordinator.write_set import PENDING
from quorlite.protocol import limits
from quorlite.protocol.deadlines import lease_of
from quorlite.protocol.errors import BadRequest, CheckFailed, TooLarge, query_only_failure
from quorlite.protocol.items import Change, Item, Row, size_of
from quorlite.protocol.messages import Claim
from quorlite.protocol.operations import (
    Add,
    Check,
    Delete,
    DeleteRange,
    Get,
    Grant,
    KeyOperation,
    LeaseOperation,
    Put,
    Range,
    Renew,
    Revoke,
    Scan,
)

# Few enough that rows of the largest size cannot exhaust memory before they are counted.
PREFETCH_KEYS = 64

_encode = msgspec.json.Encoder().encode


class SqlOperation(Protocol):
    """Stands for a parsed SQL statement, which the layer above knows how to run."""

    writes: bool
    locks_exclusively: bool
    # Whether it has a FOR UPDATE NOWAIT.
    nowait: bool
    # Whether it uses the database at all, as SAVEPOINT does not.
    reads: bool
    busy_seconds: float | None

    @property
    def inserts(self) -> bool: ...

    def ids_wanted(self) -> IdsWanted | None:
        """Return the automatic ids that it is sure to need, if that is known before it runs."""

    def claims(self) -> list[Claim] | None:
        """Return the keys that it is expected to read, or None if it is large or needs others."""

    def run(self, txn: Transaction | Snapshot, room: int) -> Awaitable[bytes]:
        """Run the statement and return its result as JSON, unless that would pass `room` bytes."""


_OnKeys = KeyOperation | Precondition
Operation = _OnKeys | SqlOperation


class Program:
    """Holds a request's operations, checked against the limits before anything is locked."""

    def __init__(self, cluster: Cluster, ops: Sequence[Operation]) -> None:
        self.ops = ops
        self.writes = self.locks_exclusively = self.nowait = self.reads = False
        # This is the shortest `busy_timeout` that any of its statements has.
        self.busy_seconds = math.inf
        # Whether it is likely to succeed with every key that it reads taken for absent.
        self.blind = True
        self._cluster = cluster
        self._items: list[Item | None] = []
        self._claims: dict[Item, Claim] = {}
        self._result_bytes = 0
        self._entries = keys.Entries(cluster)
        for op in ops:
            self._add(op)
        if len(self._claims) > cluster.limits.transaction_rows:
            raise too_many_rows(cluster.limits.transaction_rows)

    def claims(self) -> list[Claim]:
        """Return the key locks needed, sorted: programs that follow one order cannot deadlock."""
        return [self._claims[item] for item in sorted(self._claims)]

    def expected_claims(self) -> list[Claim]:
        """Return the claims of its key operations, and those that its statements can foresee."""
        statements = (op for op in self.ops if not isinstance(op, _OnKeys))
        return [*self._claims.values(), *(c for op in statements for c in op.claims() or ())]

    def first_reads(self) -> list[Item]:
        """Return the items that it is expected to read, if they are few."""
        claims = self.expected_claims() if len(self.ops) <= PREFETCH_KEYS else ()
        return [claim.item for claim in claims] if len(claims) <= PREFETCH_KEYS else []

    def all_claims(self) -> list[Claim] | None:
        """Return the claims of both key operations and statements, or None if it fits no convoy.

        A get does not fit one, since it could not tell its version there.
        """
        claims = list(self._claims.values())
        for op in self.ops:
            # To such a check, an earlier member's write would look like its own.
            checks_own = isinstance(op, Check) and op.version == PENDING
            if checks_own or isinstance(op, (Get, Range, Revoke)):
                return None
            if not isinstance(op, _OnKeys):
                if (expected := op.claims()) is None:
                    return None
                claims += expected
        return claims

    def ids_wanted(self) -> list[IdsWanted]:
        statements = (op for op in self.ops if not isinstance(op, _OnKeys) and op.inserts)
        return [wanted for op in statements if (wanted := op.ids_wanted())]

    def bound_waits_of(self, txn: Transaction) -> None:
        """Apply its `busy_timeout` to the locks that are taken before its first statement."""
        if self.busy_seconds < math.inf and "busy_timeout" not in txn.connection.pragmas:
            txn.connection = replace(txn.connection, busy_seconds=self.busy_seconds)

    async def run(self, txn: Transaction | Snapshot) -> bytes:
        """Run the operations in order, and return their results as a JSON list."""
        if self._claims and isinstance(txn, Transaction):
            await txn.lock(self.claims())
        self._result_bytes, self._entries = 0, keys.Entries(self._cluster)
        results: list[dict[str, Any] | Raw] = []
        for place, (op, item) in enumerate(zip(self.ops, self._items, strict=True)):
            if isinstance(txn, Snapshot) and place % PREFETCH_KEYS == 0:
                await txn.prefetch([i for i in self._items[place : place + PREFETCH_KEYS] if i])
            if place % limits.SLICE_ROWS == limits.SLICE_ROWS - 1:
                await asyncio.sleep(0)
            if isinstance(op, Range):
                results.append(await self._run_on_range(txn, op))
            elif isinstance(op, LeaseOperation):
                results.append(await self._run_on_lease(_writable(txn), op))
            elif isinstance(op, _OnKeys):
                assert item
                results.append(await self._run_on_key(txn, op, item))
            else:
                encoded = await self._run_statement(txn, op, place)
                self._count_result(len(encoded))
                results.append(Raw(encoded))
        if isinstance(txn, Snapshot):
            txn.drop_prefetched()
        await self._entries.add_ttls()
        # The running count is only an estimate, since escaping can make a key six times longer.
        encoded, self._result_bytes = _encode(results), 0
        self._count_result(len(encoded))
        return encoded

    async def _run_statement(
        self, txn: Transaction | Snapshot, op: SqlOperation, place: int
    ) -> bytes:
        """Run a statement. Consecutive inserts share a round for their automatic ids."""
        room = self._cluster.limits.result_bytes - self._result_bytes
        if isinstance(txn, Snapshot) or txn.convoy:
            return await op.run(txn, room)
        ahead = 0
        try:
            txn.ids.statements_ahead = self._inserts_after[place] if len(self.ops) > 1 else 0
            encoded = await op.run(txn, room)
            ahead = txn.ids.statements_ahead
            return encoded
        finally:
            if not ahead:
                txn.ids.give_back_unused()

    @cached_property
    def _inserts_after(self) -> list[int]:
        """Return how many inserts directly follow each insert, and 0 for any other operation."""
        counts: list[int] = []
        for inserts, ops in groupby(
            self.ops, lambda op: not isinstance(op, _OnKeys) and op.inserts
        ):
            counts += [inserts * left for left in reversed(range(len(list(ops))))]
        return counts

    def _add(self, op: Operation) -> None:
        """Check one operation, and note what it locks and whether it writes."""
        if not isinstance(op, _OnKeys):
            self.writes |= op.writes
            self.locks_exclusively |= op.locks_exclusively
            self.nowait |= op.nowait
            self.reads |= op.reads
            if op.busy_seconds is not None:
                self.busy_seconds = min(self.busy_seconds, op.busy_seconds)
            self.blind = False
            self._items.append(None)
            return
        writes = not isinstance(op, (Get, Check, Scan, Precondition))
        exclusive = writes or (isinstance(op, Get) and op.for_update)
        self.reads = True
        self.writes |= writes
        self.locks_exclusively |= exclusive
        overwrites = isinstance(op, Put) and not op.keep_ttl
        self.blind &= (isinstance(op, Put) and overwrites and not op.lease) or _expects_absent(op)
        if isinstance(op, Range):
            keys.span_of(self._cluster, op)
            self._items.append(None)
            return
        if isinstance(op, LeaseOperation):
            lease, renews = self._lease(op.lease), isinstance(op, Renew)
            for claim in lease.claims_to_renew() if renews else lease.claims_to_begin_or_end():
                self._claim(claim)
            self._items.append(None)
            return
        if isinstance(op, Put):
            self._check_put(op)
        elif isinstance(op, Add):
            for name, number in (("by", op.by), ("min", op.min), ("max", op.max)):
                if number is not None:
                    keys.number_in(number, f"`{name}`")
        item = keys.item_of(self._cluster, op.key)
        self._items.append(item)
        self._claim(Claim(item, exclusive, fetch=not overwrites))
        if isinstance(op, Put) and op.lease:
            for claim in self._lease(op.lease).claims_to_attach(item):
                self._claim(claim)

    def _claim(self, claim: Claim) -> None:
        first = self._claims.setdefault(claim.item, claim)
        if claim.exclusive and not first.exclusive:
            self._claims[claim.item] = Claim(claim.item, True, first.fetch)

    def _lease(self, name: str) -> KeyLease:
        return KeyLease(self._cluster, name.encode())

    def _check_put(self, op: Put) -> None:
        if len(op.value) > self._cluster.limits.value_bytes:
            raise TooLarge(
                f"A value may have {self._cluster.limits.value_bytes:,} bytes (value_bytes), "
                f"and that of {op.key[:100]!r} has {len(op.value):,}.",
                "value_bytes",
            )

    async def _run_on_key(
        self,
        txn: Transaction | Snapshot,
        op: Get | Put | Delete | Check | Add | Precondition,
        item: Item,
    ) -> dict[str, Any]:
        if isinstance(op, Put):
            deadline = keys.new_deadline(op.ttl)
            if op.keep_ttl:
                deadline = keys.kept_deadline(await txn.read(item))
            elif op.lease:
                deadline = await self._lease(op.lease).attach(_writable(txn), item)
            _writable(txn).write(item, (op.key, str(op.value, "utf-8"), *deadline))
            return {}
        row = await txn.read(item)
        if isinstance(txn, Snapshot) and txn.read_set:
            txn.read_set.add_row(item, row, self._key_shards)
        if isinstance(op, Get):
            return self._entry(item, row)
        if isinstance(op, Check):
            _check(op, row)
            return {}
        if isinstance(op, Precondition):
            op.check(ABSENT if row.values is None else row.version)
            return {}
        if isinstance(op, Add):
            total = keys.added(op, row)
            deadline = keys.kept_deadline(row) if row.values else keys.new_deadline(op.ttl)
            _writable(txn).write(item, (op.key, total, *deadline))
            self._count_result(len(total))
            return {"value": Raw(total)}
        if isinstance(op, Delete):
            if row.values is not None:
                self._delete(_writable(txn), item, row)
            return {"deleted": row.values is not None}
        assert_never(op)

    def _delete(self, txn: Transaction, item: Item, row: Row) -> None:
        txn.write(item, None)
        if name := lease_of(row):
            KeyLease(self._cluster, name).unlist_member(txn, item)

    async def _run_on_lease(self, txn: Transaction, op: LeaseOperation) -> dict[str, Any]:
        lease = self._lease(op.lease)
        if isinstance(op, Revoke):
            return {"deleted": await lease.revoke(txn)}
        await (lease.grant(txn, op.ttl) if isinstance(op, Grant) else lease.renew(txn))
        return {}

    async def _run_on_range(self, txn: Transaction | Snapshot, op: Range) -> dict[str, Any]:
        span = keys.span_of(self._cluster, op)
        if isinstance(op, DeleteRange):
            txn, deleted = _writable(txn), 0
            async for change in _first(op.limit, txn.scan(span, op.reverse, op.limit, True)):
                self._delete(txn, change.item, change.row)
                deleted += 1
            return {"deleted": deleted}
        items = []
        async for change in _first(op.limit, txn.scan(span, op.reverse, op.limit)):
            items.append(self._entry(change.item, change.row))
            if len(items) > self._cluster.limits.transaction_rows:
                raise too_many_rows(self._cluster.limits.transaction_rows)
            if len(items) == op.limit:
                # What lies past the last item has no bearing on the answer.
                key = change.item.key
                span = span.within(key, None) if op.reverse else span.within(b"", key + b"\0")
        if isinstance(txn, Snapshot) and txn.read_set:
            txn.read_set.add_span(span, self._key_shards, self._key_shards)
        return {"items": items}

    @property
    def _key_shards(self) -> range:
        return range(len(self._cluster.placement.catalog.shards))

    def _entry(self, item: Item, row: Row) -> dict[str, Any]:
        self._count_result(size_of(row.values or (item.key,)) + keys.ENTRY_BYTES)
        return self._entries.entry(item, row)

    def _count_result(self, size: int) -> None:
        self._result_bytes += size
        if self._result_bytes > self._cluster.limits.result_bytes:
            raise TooLarge(
                f"A request's results may have {self._cluster.limits.result_bytes:,} bytes "
                "(result_bytes); give the scan a limit, or page through GET /v1/kv.",
                "result_bytes",
            )


async def _first(limit: int | None, pages: AsyncIterator[list[Change]]) -> AsyncIterator[Change]:
    count = 0
    async for page in pages:
        for change in page:
            yield change
            count += 1
            if count == limit:
                return


def _writable(txn: Transaction | Snapshot) -> Transaction:
    if isinstance(txn, Snapshot):
        raise BadRequest("A read-only transaction cannot write; begin one without read_only.")
    if txn.connection.pragmas.get("query_only"):
        raise query_only_failure()
    return txn


def _expects_absent(op: _OnKeys) -> bool:
    if isinstance(op, Precondition):
        return op.match is None and isinstance(op.none_match, EveryVersion)
    return isinstance(op, Check) and op.version == 0


def _check(op: Check, row: Row) -> None:
    version = 0 if row.values is None else row.version
    if version != op.version:
        states = {0: "is absent", PENDING: "has just been written"}
        actual = states.get(version, f"has version {version}")
        wanted = f"to have version {op.version}" if op.version else "to be absent"
        raise CheckFailed(f"{op.key!r} was expected {wanted}, but it {actual}.")
