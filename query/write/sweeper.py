"""Drops the private databases and the staged tables whose owners have gone.

Each node that stores the schema's shard looks in its own replica for their rows, so nothing is sent
while there are none.
"""

import asyncio
from contextlib import suppress

from quorlite.coordinator.cluster import Cluster
from quorlite.nodes.losses import RowLost
from quorlite.nodes.store import Store
from quorlite.protocol.errors import QuorliteError
from quorlite.protocol.items import Item
from quorlite.query.execute.schema_cache import SchemaCache
from quorlite.query.schema.databases import PRIVATE_ROWS
from quorlite.query.write.private_databases import drop_if_lease_ended
from quorlite.query.write.staging import STAGED_ROWS, drop_if_unowned

SWEEP_SECONDS = 10.0


async def sweep_abandoned_tables(cluster: Cluster, schemas: SchemaCache, store: Store) -> None:
    while True:
        await asyncio.sleep(SWEEP_SECONDS)
        for span, drop in ((PRIVATE_ROWS, drop_if_lease_ended), (STAGED_ROWS, drop_if_unowned)):
            items: list[Item] = []
            # Another replica sweeps while this one has lost a row to damage.
            with suppress(RowLost):
                items += (each.item for each in store.scan(span, False, None) if each.row.values)
            for item in items:
                # What fails is tried again in the next sweep.
                with suppress(QuorliteError):
                    await drop(cluster, schemas, item)
