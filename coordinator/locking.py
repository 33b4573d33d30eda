"""Takes a transaction's locks. It holds one once a majority of the replicas has granted it.

It asks a majority at once, without waiting, and then the rest if need be. If that gives no
majority, the partial grants go back and the transaction queues at one replica after another, in a
fixed order. Two transactions thus never sit on half of a key's replicas each, and a waiter waits in
only one place.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from itertools import count

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.proposal import HeldLocks
from quorlite.protocol import limits
from quorlite.protocol.catalog import ANSWERS, KEY_LEASES, KV, MARKERS, SCHEMA
from quorlite.protocol.errors import (
    Conflict,
    Deadlock,
    LockNotAvailable,
    QuorliteError,
    TransactionExpired,
)
from quorlite.protocol.items import Item, Row, Span
from quorlite.protocol.messages import (
    Claim,
    Granted,
    HandBack,
    HeldSpan,
    Lock,
    LockKeys,
    LockSpans,
    Reason,
    Release,
    TxnId,
)
from quorlite.replication.peers import (
    Failover,
    check_a_majority_can_search,
    check_a_majority_has_it,
)
from quorlite.replication.placement import Group, covers, has_majority, nodes_of


class BusyTimeout(QuorliteError):
    """A wait for a lock passed `busy_timeout`. Unlike NOWAIT's error, nothing may catch it."""

    code, status = LockNotAvailable.code, LockNotAvailable.status


class LockTimeout(Conflict):
    """A wait for a lock passed `lock_timeout_seconds`. The locks already held are untouched."""


class Locker:
    """Asks the replicas for one transaction's locks, and records where they are held."""

    def __init__(self, cluster: Cluster, txn: TxnId, age: int) -> None:
        self._cluster = cluster
        self._peers = cluster.peers
        self._txn = txn
        self.age = age
        self._numbers = count(1)
        self._asked: dict[str, None] = {}
        self._released = False
        self.held = HeldLocks(since=cluster.supervisor.loop.time())
        cluster.lock_holders[txn] = None
        self.rounds = 0
        self.busy_seconds: float | None = None

    def release(self) -> None:
        """Free whatever is not prepared, and end any wait."""
        if not self._released:
            del self._cluster.lock_holders[self._txn]
        self._released = True
        if self._asked:
            self._peers.tell(self._asked, Release(self._txn))
            self._asked = {}

    async def lock_keys(self, claims: Sequence[Claim], wait: bool = True) -> list[Row]:
        """Lock a leading run of the claims, at least one, and give their newest rows."""
        claims = claims[: limits.SLICE_ROWS]
        grants = await self._try_keys(claims) or [await self._queue_for_key(claims[0], wait)]
        for claim, rows in zip(claims, grants, strict=False):
            self.held.held_at[claim.item] = frozenset(rows)
        newest = self._cluster.reads.newest
        return [newest(claim.item, rows) for claim, rows in zip(claims, grants, strict=False)]

    async def lock_spans(
        self, spans: list[Span], exclusive: bool, groups: Sequence[Group], listing: bool, wait: bool
    ) -> tuple[list[HeldSpan], list[Item]]:
        """Lock a leading run of the spans, at least one.

        With `listing`, also return every item that some granting replica has in them.
        """
        nodes, spans = nodes_of(groups), spans[: limits.SLICE_ROWS]

        def request(number: int, wait: bool) -> Lock:
            return LockSpans(self._txn, self.age, number, wait, spans, exclusive, listing)

        number = self._next_request(nodes)
        # Wait for all, not just a majority: only replicas that granted it can vouch for a
        # range at prepare, and a bare majority would not survive the loss of one.
        result = await self._peers.poll(
            dict.fromkeys(nodes, request(number, False)),
            groups,
            lambda answers: False,
            patient=False,
        )
        grants, locked = dict(result.answers), 0
        while locked < len(spans) and covers(groups, _granting(grants, locked)):
            locked += 1
        if locked < len(spans):
            self._peers.tell(nodes, HandBack(self._txn, number, locked))
        if not locked:
            spans, locked = spans[:1], 1
            grants = await self._queue(nodes, groups, request, described(spans[0]), wait)
        held, listed = [], {}
        for place, span in enumerate(spans[:locked]):
            granting = _granting(grants, place)
            self.held.voters.update(granting)
            held.append(HeldSpan(span, exclusive, {node: grants[node].owner for node in granting}))
            self.held.spans.append((held[-1], groups))
            for node in granting if listing else ():
                listed.update(dict.fromkeys(grants[node].listed[place]))
        return held, list(listed)

    def _next_request(self, nodes: Collection[str]) -> int:
        if self._released:
            raise TransactionExpired("The transaction was rolled back while it waited for a lock.")
        self._asked.update(dict.fromkeys(nodes))
        self.rounds += 1
        return next(self._numbers)

    async def _try_keys(self, claims: Sequence[Claim]) -> list[dict[str, Row]]:
        """Ask the replicas without waiting, and return the leading claims' rows by replica."""
        placement = self._cluster.placement
        groups = [placement.group_of[claim.item.shard] for claim in claims]
        places: dict[str, list[int]] = {}
        for place, group in enumerate(groups):
            for node in group:
                places.setdefault(node, []).append(place)
        distinct = dict.fromkeys(groups)

        def all_granted(answers: "dict[str, Granted]") -> bool:
            whole = [node for node, got in answers.items() if len(got.rows) == len(places[node])]
            return covers(distinct, whole)

        number = self._next_request(places)
        requests = {
            node: LockKeys(self._txn, self.age, number, False, [claims[place] for place in held])
            for node, held in places.items()
        }
        # Waiters must queue behind this transaction at their first replica. One that got that
        # replica's lock would be in the way of an upgrade, or of a commit that has lost a node.
        heads = [placement.queue_order[claim.item.shard][0] for claim in claims]
        result = await self._peers.poll(
            requests, distinct, all_granted, len(distinct) == 1, patient=False, including=heads
        )
        grants: list[dict[str, Row]] = [{} for _ in claims]
        for node, granted in result.answers.items():
            for place, row in zip(places[node], granted.rows, strict=False):
                grants[place][node] = row
        for place, group in enumerate(groups):
            if not has_majority(group, grants[place]):
                # Later keys go back too. Holding them while waiting would break the sorted order.
                for node, held in places.items():
                    keep = sum(other < place for other in held)
                    self._peers.tell([node], HandBack(self._txn, number, keep))
                return grants[:place]
            if len(grants[place]) < len(result.answers.keys() & group):
                self.held.voters.update(grants[place])
        return grants

    async def _queue_for_key(self, claim: Claim, wait: bool) -> dict[str, Row]:
        placement = self._cluster.placement
        grants = await self._queue(
            placement.queue_order[claim.item.shard],
            [placement.group_of[claim.item.shard]],
            lambda number, wait: LockKeys(self._txn, self.age, number, wait, [claim]),
            described(claim.item),
            wait,
        )
        self.held.voters.update(grants)
        return {node: granted.rows[0] for node, granted in grants.items()}

    async def _queue(
        self,
        order: Sequence[str],
        groups: Collection[Group],
        request: Callable[[int, bool], Lock],
        what: str,
        wait: bool,
    ) -> dict[str, Granted]:
        """Ask for a lock at one replica after another, until each group's majority grants it.

        Without `wait` the first replica decides between rivals, so that one of them gets it.
        """
        failover, give_up = Failover(self._peers, groups), self._busy_deadline() if wait else None
        # Nodes may differ on who is slow. Changing the order for that would let waiters deadlock.
        nodes = self._peers.without_slow(order, groups)
        while True:
            await failover.reach()
            grants: dict[str, Granted] = {}
            numbers: dict[str, int] = {}
            refusals: dict[Reason, list[str]] = defaultdict(list)
            taken = False
            for node in nodes:
                if all(node not in group or has_majority(group, grants) for group in groups):
                    continue
                number = numbers[node] = self._next_request([node])
                try:
                    async with asyncio.timeout_at(give_up):
                        answer = await self._peers.ask(node, request(number, wait))
                except TimeoutError:
                    for asked in (*grants, node):
                        self._peers.tell([asked], HandBack(self._txn, numbers[asked], 0))
                    raise BusyTimeout(
                        f"Another transaction held {what} for over {self.busy_seconds:g} s "
                        "(busy_timeout). The statement is undone."
                    ) from None
                if isinstance(answer, Granted) and answer.rows:
                    grants[node] = answer
                elif isinstance(answer, Granted):
                    taken = True
                    if not grants:
                        break
                elif answer.reason is Reason.DEADLOCK:
                    raise Deadlock(
                        f"The transaction was the youngest in a deadlock, waiting for {what}. "
                        "It is rolled back; run all of it again."
                    )
                elif answer.reason is Reason.TIMED_OUT:
                    raise lock_timeout(what, self._cluster.limits.lock_timeout_seconds)
                else:
                    refusals[answer.reason].append(node)
                    self._peers.tell([node], HandBack(self._txn, number, 0))
            if covers(groups, grants):
                return grants
            for node in grants:
                self._peers.tell([node], HandBack(self._txn, numbers[node], 0))
            if taken:
                raise LockNotAvailable(
                    f"Another transaction has locked {what}, and the statement has NOWAIT."
                )
            check_a_majority_has_it(groups, refusals[Reason.LOST])
            check_a_majority_can_search(groups, self._peers.up, refusals[Reason.UNINDEXED])
            nodes = order
            await failover.pause()

    def _busy_deadline(self) -> float | None:
        if self.busy_seconds is None:
            return None
        # The replicas hold a commit's locks for a moment after its client has been answered.
        seconds = max(self.busy_seconds, limits.STRAGGLER_SECONDS)
        return self._cluster.supervisor.loop.time() + seconds


def _granting(grants: dict[str, Granted], place: int) -> list[str]:
    return [node for node, granted in grants.items() if place < len(granted.rows)]


def described(target: Item | Span) -> str:
    if target.table in (SCHEMA.id, MARKERS.id):
        return "a table's definition"
    if target.table == KEY_LEASES.id:
        return "a lease"
    if isinstance(target, Span):
        if target.ordering:
            return "a range of an index"
        return "a range of keys" if target.table == KV.id else "a table"
    return f"the key {target.key.decode()!r}" if target.table in (KV.id, ANSWERS.id) else "a row"


def lock_timeout(what: str, seconds: float) -> Conflict:
    return LockTimeout(
        f"Another transaction held {what} for over {seconds:g} s (lock_timeout_seconds). "
        "This one is rolled back; run all of it again."
    )
