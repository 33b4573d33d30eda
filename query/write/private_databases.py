"""Drops databases, and the private ones of connections whose leases have ended.

A connection's driver renews a lease for as long as it lives, and revokes it as it closes.
"""

from msgspec.structs import replace

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.key_leases import KeyLease
from quorlite.coordinator.transaction import Transaction
from quorlite.protocol.items import Item
from quorlite.query.execute.private_row import PrivateRow
from quorlite.query.execute.schema_cache import SchemaCache
from quorlite.query.execute.session import Scope, StatementSession
from quorlite.query.schema.databases import Place, lease_of_private
from quorlite.query.schema.renaming import MAIN
from quorlite.query.write.schema_writes import lock_markers, write_schema


async def drop_tables_of(session: StatementSession, place: Place) -> None:
    """Empty a database. The row that it is stored in must be locked exclusively."""
    session.enter(Scope((place._replace(alias=MAIN),), MAIN))
    schema = session.schema
    kv = tuple(each for each in schema.definitions if each.table == "kv")
    relations = {"kv": schema.relations["kv"]}
    new = replace(schema, definitions=kv, relations=relations, views={})
    await lock_markers(session, new)
    await write_schema(session, new)


async def drop_if_lease_ended(cluster: Cluster, schemas: SchemaCache, item: Item) -> None:
    """Drop the private databases in a row, unless their connection still has its lease."""
    if await KeyLease(cluster, lease_of_private(item)).is_granted():
        return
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
