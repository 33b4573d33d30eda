"""Keeps each key's deadline through an UPDATE of `kv`, since SQL itself never sees deadlines."""

from quorlite.coordinator import keys
from quorlite.coordinator.key_leases import KeyLease
from quorlite.protocol.deadlines import RunningTtl, expires, lease_of
from quorlite.protocol.items import Item
from quorlite.protocol.messages import Claim
from quorlite.query.execute.session import StatementSession
from quorlite.query.write.change_capture import TableWrite


async def keep_deadlines(session: StatementSession, run: TableWrite) -> None:
    """Give each updated row the deadline that it had before, even if its key has changed."""
    cluster, txn = session.cluster, session.transaction
    sources: dict[Item, Item] = {}
    for key, earlier_key in run.earlier_keys.items():
        if run.writes.get(item := keys.item_of(cluster, key)):
            sources[item] = keys.item_of(cluster, earlier_key)
    await txn.lock(Claim(item, True, True) for item in sorted(sources.values()))
    rows = {item: txn.seen(source) for item, source in sources.items()}
    kept = {item: keys.kept_deadline(row) for item, row in rows.items() if expires(row)}
    moved = {item: lease_of(rows[item]) for item in kept if item != sources[item]}
    leases = {item: KeyLease(cluster, name) for item, name in moved.items() if name}
    # Those leases cannot end meanwhile, since that would delete the keys which are locked here.
    await txn.lock(lease.claim_of_member(item) for item, lease in leases.items())
    for item, lease in leases.items():
        lease.list_member(txn, item)
    # A timer belongs to its key, so a key that is renamed starts another with the time left.
    renamed = [item for item in moved if item not in leases]
    left = await keys.seconds_left(cluster, [(sources[item], rows[item]) for item in renamed])
    for item, seconds in zip(renamed, left, strict=True):
        kept[item] = (RunningTtl(seconds, cluster.supervisor.loop.time()),)
    for item, deadline in kept.items():
        run.writes[item] = (*(run.writes[item] or ()), *deadline)
