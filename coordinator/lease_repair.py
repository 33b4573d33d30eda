"""Makes key leases whole again after rows of theirs have been given up as lost.

Without its timer row a lease would never end, and without its member row a key would outlive it.
Either could keep a lock for ever. Each key names its lease and the ttl, so both can be made anew.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.key_leases import KEYS_A_ROUND, KeyLease, lease_anchored_by
from quorlite.coordinator.snapshot import Snapshot
from quorlite.coordinator.transaction import Transaction
from quorlite.protocol.catalog import KEY_LEASES, KV
from quorlite.protocol.deadlines import lease_of
from quorlite.protocol.errors import RolledBack
from quorlite.protocol.items import Item, Span


async def repair_leases(cluster: Cluster) -> None:
    """Go through every lease and every key, and write the rows that are missing."""
    snapshot = await Snapshot.take(cluster)
    async for page in snapshot.scan(Span(KEY_LEASES.id), False, None):
        for change in page:
            if name := lease_anchored_by(change.item.key):
                await _repair(cluster, name, [])
    most = max(1, min(KEYS_A_ROUND, cluster.limits.transaction_rows // 4))
    async for page in snapshot.scan(Span(KV.id), False, None):
        leased = sorted((name, c.item) for c in page if (name := lease_of(c.row)))
        for name, pairs in groupby(leased, lambda pair: pair[0]):
            keys = [key for _, key in pairs]
            for start in range(0, len(keys), most):
                await _repair(cluster, name, keys[start : start + most])


async def _repair(cluster: Cluster, name: bytes, keys: Sequence[Item]) -> None:
    age = cluster.wall_micros()
    while True:
        txn = Transaction(cluster, age)
        try:
            with suppress(RolledBack):
                await KeyLease(cluster, name).repair(txn, keys)
                await txn.commit()
                return
        finally:
            txn.release()
