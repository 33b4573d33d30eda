"""Reads tables for a backup: their descriptions, and their stored rows with no statement run."""

from collections.abc import Mapping

from quorlite.coordinator import keys
from quorlite.coordinator.cluster import Cluster
from quorlite.protocol.answers.bulk import Manifest, TableFacts
from quorlite.protocol.catalog import KV, Catalog
from quorlite.protocol.deadlines import expires
from quorlite.protocol.items import Row, Values
from quorlite.query.execute.table_pages import table_page
from quorlite.query.schema.model import Relation, Schema
from quorlite.query.schema.table_options import replicas_and_nodes
from quorlite.query.write.sequences import recorded_floor


def manifest_of(
    shared: Schema,
    sequences: Mapping[int, Row],
    written: Mapping[int, int],
    catalog: Catalog,
    version: int,
) -> Manifest:
    """Describe a snapshot's databases for a backup. `sequences` has a row for each table's id."""

    def described(schema: Schema) -> Manifest:
        # Every schema has kv, which is the cluster's own database's.
        left_out = None if schema is shared else "kv"
        relations = (each for each in schema.relations.values() if each.name != left_out)
        return Manifest(
            cluster=catalog.cluster,
            version=version,
            definitions=[each.sql for each in schema.definitions if each.table != left_out],
            tables=[facts_of(r, sequences[r.table.id], written, catalog) for r in relations],
            foreign_keys=shared.foreign_keys,
            user_version=schema.user_version,
            application_id=schema.application_id,
            databases={name: described(each) for name, each in schema.attached},
        )

    return described(shared)


def facts_of(
    relation: Relation, sequence: Row, written: Mapping[int, int], catalog: Catalog
) -> TableFacts:
    """Describe a table for a backup's manifest: its columns, highest id and placement.

    `sequence` is its row of `sequence_item`, and `written` has each counter's highest id.
    """
    declared = relation.fields[: relation.declared]
    key = (relation.by_slot[part.slot] for part in relation.key[: relation.shard_parts])
    rowid = relation.rowid_slot
    replicas, nodes = replicas_and_nodes(relation, catalog)
    return TableFacts(
        name=relation.name,
        columns=[field.name for field in relation.stored_fields],
        rowid=None if rowid is None else relation.by_slot[rowid].name,
        autoincrement=relation.autoincrement,
        highest_id=max(recorded_floor(relation, sequence), written.get(relation.counter, 0)),
        shard_key=[field.name for field in dict.fromkeys(key) if field in declared],
        replicas=replicas,
        nodes=nodes,
        disabled=relation.disabled or None,
    )


def in_columns(relation: Relation, stored: Values) -> Values:
    """Return a stored row's values for just the columns that the table has in this schema.

    Replicas may also have columns that have been dropped, or that were added after the snapshot.
    """
    whole = relation.padded(stored)
    return tuple([whole[slot] for slot in relation.slots])


async def backup_page(
    cluster: Cluster, relation: Relation, version: int, start: bytes
) -> tuple[list[Values], bytes | None]:
    """Return a page of rows as a backup stores them, and the key at which the next page starts.

    In `kv`, a key that has a deadline gets its seconds left as a third value.
    """
    changes, next_key = await table_page(cluster, relation, version, start)
    rows = {c.item: in_columns(relation, c.row.values) for c in changes if c.row.values}
    if relation.table.id == KV.id:
        expiring = {change.item: change.row for change in changes if expires(change.row)}
        left = await keys.seconds_left(cluster, list(expiring.items()))
        for item, seconds in zip(expiring, left, strict=True):
            rows[item] += (seconds,)
    return list(rows.values()), next_key
