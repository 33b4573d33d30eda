"""Drops databases, and the private ones of connections whose leases have ended.

A connection's driver renews a lease for as long as it lives, and revokes it as it closes. Each node
that stores the schema's shard looks in its own replica for private rows, so nothing is sent while
there are none.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress

from msgspec.structs import replace

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.key_leases import KeyLease
from quorlite.coordinator.transaction import Transaction
from quorlite.nodes.losses import RowLost
from quorlite.protocol.errors import QuorliteError
from quorlite.protocol.items import Change, Item
from quorlite.query.execute.private_row import PrivateRow
from quorlite.query.execute.schema_cache import SchemaCache
from quorlite.query.execute.session import Scope, StatementSession
from quorlite.query.schema.databases import Place, lease_of_private
from quorlite.query.schema.renaming import MAIN
from quorlite.query.write.schema_writes import lock_markers, write_schema

SWEEP_SECONDS = 10.0


async def drop_tables_of(session: StatementSession, place: Place) -> None:
    """Empty a database. The row that it is stored in must be locked exclusively."""
    session.enter(Scope((place._replace(alias=MAIN),), MAIN))
    schema = session.schema
    kv = tuple(each for each in schema.definitions if each.table == "kv")
    relations = {"kv": schema.relations["kv"]}
    new = replace(schema, definitions=kv, relations=relations, views={})
    await lock_markers(session, new)
    await write_schema(session, new)


async def drop_abandoned_databases(
    cluster: Cluster, schemas: SchemaCache, local_rows: Callable[[], Iterable[Change]]
) -> None:
    """Keep dropping the private databases whose leases have ended."""
    while True:
        await asyncio.sleep(SWEEP_SECONDS)
        items: list[Item] = []
        # Another replica sweeps while this one has lost a row to damage.
        with suppress(RowLost):
            items += (change.item for change in local_rows() if change.row.values)
        for item in items:
            # What fails is tried again in the next sweep.
            with suppress(QuorliteError):
                if not await KeyLease(cluster, lease_of_private(item)).is_granted():
                    await _drop(cluster, schemas, item)


async def _drop(cluster: Cluster, schemas: SchemaCache, item: Item) -> None:
    txn = Transaction(cluster, cluster.wall_micros())
    try:
        if (row := await txn.read(item, exclusive=True)).values:
            session = StatementSession(cluster, schemas, txn)
            session.private = PrivateRow.of(item, row)
            for name in session.private.contents.schemas:
                await drop_tables_of(session, Place(MAIN, name, is_private=True))
            txn.write(item, None)
            await txn.commit()
    finally:
        txn.release()
