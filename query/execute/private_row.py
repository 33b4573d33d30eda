"""Reads and writes the row that holds a connection's private databases.

Every statement of the connection reads it, so no node's copy can be out of date. The row is deleted
only after its lease has ended. Without either, the databases are lost, and not merely empty.
"""

from typing import NamedTuple

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.key_leases import KeyLease
from quorlite.coordinator.transaction import Transaction
from quorlite.nodes import sqlite
from quorlite.protocol.catalog import KV
from quorlite.protocol.errors import LOST_CONNECTION, SqlError, Unsupported
from quorlite.protocol.items import Item, Row
from quorlite.query.schema.databases import NOTHING_PRIVATE, Private, lease_of_private, private_in


class PrivateRow(NamedTuple):
    """Holds that row as a transaction sees it. A connection without a lease has no item."""

    item: Item | None = None
    contents: Private = NOTHING_PRIVATE

    @classmethod
    def of(cls, item: Item, row: Row) -> "PrivateRow":
        return cls(item, private_in(row.values[1]) if row.values else NOTHING_PRIVATE)

    def require_item(self) -> Item:
        if self.item is None:
            raise Unsupported(
                "A temporary object or a database in memory lasts as long as its connection, and "
                "this statement has none. Grant a lease, and name it in `settings.lease`."
            )
        return self.item

    async def check_kept(self, cluster: Cluster) -> None:
        """Raise if the databases have been dropped, or were made by another build of SQLite."""
        lease = KeyLease(cluster, lease_of_private(self.require_item()))
        is_kept = self.contents is not NOTHING_PRIVATE or await lease.is_granted()
        if not is_kept or self.contents.built_by != sqlite.BUILD:
            lost = SqlError(
                "This connection has lost its temporary objects, since it was out of touch with "
                "the cluster for too long or the cluster was upgraded. Open a new connection."
            )
            lost.sqlite_code = LOST_CONNECTION
            raise lost

    @property
    def tables(self) -> set[int]:
        return {t for schema in self.contents.schemas.values() for t in schema.by_id} - {KV.id}

    def written(self, txn: Transaction, contents: Private) -> "PrivateRow":
        """Write the row, which must be locked exclusively, and return it as it then is."""
        item, encoded = self.require_item(), contents.encode()
        txn.write(item, (0, encoded))
        new = PrivateRow(item, private_in(encoded))
        # A table that a migration copies its rows through must not halve the limit on those.
        txn.uncounted.update(new.tables - self.tables)
        return new
