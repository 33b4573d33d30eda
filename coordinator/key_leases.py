"""Implements leases over keys: one deadline for many keys, which are deleted together.

A lease is three kinds of row in a table of its own, so that renewing it writes no key and tells no
watcher. Its timer row has the deadline. Its anchor is locked, shared, by whoever attaches a key, so
a long transaction delays the lease's end but not its renewals. A member row names each key that was
attached. A key's own row has the last word, since a later put takes it off the lease unseen.
"""

from collections.abc import Sequence

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.transaction import Transaction
from quorlite.protocol.catalog import KEY_LEASES, KV
from quorlite.protocol.deadlines import SHORTEST_TTL_SECONDS, TTL_SLOT, lease_of, lease_timer_key
from quorlite.protocol.errors import CheckFailed
from quorlite.protocol.items import Item, Span, Values
from quorlite.protocol.messages import Claim

# One transaction deletes up to this many keys of a lease that ends, and then a timer goes on.
KEYS_AT_ONCE = 10_000
# Few enough that values of the largest size cannot exhaust memory before they are counted.
KEYS_A_ROUND = 64
_MEMBER: Values = (None,)
# No UTF-8 has this byte, so the members of one lease are all that follow its anchor.
_MARK = b"\xfe"


def lease_anchored_by(key: bytes) -> bytes | None:
    """Give the name of the lease whose anchor has this key, or None if it is another row's."""
    return key[1:-1] if key.endswith(_MARK) else None


class KeyLease:
    """Names the rows of one lease, and changes them in a transaction."""

    def __init__(self, cluster: Cluster, name: bytes) -> None:
        self._cluster = cluster
        self._name = name
        self._anchor = self._item(_MARK + name + _MARK)
        self._timer = self._item(lease_timer_key(name))

    def claims_to_attach(self, key: Item) -> list[Claim]:
        return [Claim(self._anchor, False, True), self.claim_of_member(key)]

    def claim_of_member(self, key: Item) -> Claim:
        return Claim(self._item(self._anchor.key + key.key), True, False)

    def claims_to_renew(self) -> list[Claim]:
        return [Claim(self._timer, True, True)]

    def claims_to_begin_or_end(self) -> list[Claim]:
        return [Claim(self._anchor, True, True), *self.claims_to_renew()]

    async def is_granted(self) -> bool:
        """Say whether the lease has begun and not ended, from a majority and without a lock."""
        return (await self._cluster.reads.item(self._anchor)).values is not None

    async def grant(self, txn: Transaction, ttl: float) -> None:
        if (await txn.read(self._timer, exclusive=True)).values:
            raise CheckFailed(f"There is already a lease {self._name.decode()!r}.")
        txn.write(self._anchor, (ttl,))
        txn.write(self._timer, (ttl, None, ttl))

    async def renew(self, txn: Transaction) -> None:
        """Start the lease's ttl again."""
        ttl = await self._ttl_in(txn, self._timer)
        txn.write(self._timer, (ttl, None, ttl))

    async def attach(self, txn: Transaction, key: Item) -> Values:
        """List a key as a member, and return what follows the key and the value in its row."""
        ttl = await self._ttl_in(txn, self._anchor)
        self.list_member(txn, key)
        return ttl, self._name

    def list_member(self, txn: Transaction, key: Item) -> None:
        txn.write(self.claim_of_member(key).item, _MEMBER)

    def unlist_member(self, txn: Transaction, key: Item) -> None:
        txn.write(self.claim_of_member(key).item, None)

    async def revoke(self, txn: Transaction) -> int:
        await self._ttl_in(txn, self._anchor)
        return await self.end(txn)

    async def end(self, txn: Transaction) -> int:
        """Delete the lease and its keys, and count those. A timer takes what does not fit."""
        members, more = await self._first_members(txn)
        catalog, deleted = self._cluster.placement.catalog, 0
        keys = sorted(catalog.item(KV, m.key.removeprefix(self._anchor.key)) for m in members)
        for start in range(0, len(keys), KEYS_A_ROUND):
            if start and txn.should_lock_tables:
                more = True
                break
            some = keys[start : start + KEYS_A_ROUND]
            # Their values are read, and must not count against the transaction's limits.
            await txn.lock([Claim(key, True, True) for key in some], in_range=True)
            for key in some:
                if lease_of(txn.seen(key)) == self._name:
                    txn.write(key, None)
                    deleted += 1
                self.unlist_member(txn, key)
        txn.write(self._anchor, None)
        # Without the ttl that it was granted, it can be neither renewed nor granted again.
        txn.write(self._timer, (None, None, SHORTEST_TTL_SECONDS) if more else None)
        return deleted

    async def repair(self, txn: Transaction, keys: Sequence[Item]) -> None:
        """Write whichever rows are missing for the lease, and for those of the keys that it has.

        A new timer has the whole ttl, since the holder may have renewed the lease a moment ago.
        """
        await txn.lock([Claim(key, False, True) for key in keys], in_range=True)
        await txn.lock(self.claims_to_begin_or_end())
        anchor, timer = txn.seen(self._anchor).values, txn.seen(self._timer).values
        ttl = anchor[0] if anchor else None
        for key in keys:
            if (row := txn.seen(key)).values and lease_of(row) == self._name:
                ttl = row.values[TTL_SLOT]
                self.list_member(txn, key)
        # It has ended, or is ending and has no anchor for that reason.
        if ttl is None or (timer and timer[0] is None):
            return
        if not anchor:
            txn.write(self._anchor, (ttl,))
        if not timer:
            txn.write(self._timer, (ttl, None, ttl))

    async def _first_members(self, txn: Transaction) -> tuple[list[Item], bool]:
        """Return as many members as one transaction may end, and whether there are more."""
        allowed = self._cluster.limits
        most, room = (
            min(KEYS_AT_ONCE, allowed.transaction_rows // 4),
            allowed.transaction_bytes // 4,
        )
        span = Span(KEY_LEASES.id, self._anchor.key + b"\0", self._anchor.key + b"\xff")
        members: list[Item] = []
        async for page in txn.scan(span, False, most + 1, exclusive=True):
            for change in page:
                room -= len(change.item.key)
                if members and (len(members) >= most or room < 0):
                    return members, True
                members.append(change.item)
        return members, False

    async def _ttl_in(self, txn: Transaction, item: Item) -> float:
        """Return the ttl that the lease was granted, or raise if it has ended."""
        values = (await txn.read(item)).values
        if not values or values[0] is None:
            raise CheckFailed(f"The lease {self._name.decode()!r} has ended, or was never granted.")
        return float(values[0])

    def _item(self, key: bytes) -> Item:
        return self._cluster.placement.catalog.item(KEY_LEASES, key)
