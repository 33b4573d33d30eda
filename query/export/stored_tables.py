"""Tables as a backup takes them: their facts, and their stored rows with no statement run."""

from collections.abc import Sequence

from msgspec.structs import replace

from quorlite.coordinator import keys
from quorlite.coordinator.cluster import Cluster
from quorlite.protocol import limits
from quorlite.protocol.backup_api import TableFacts
from quorlite.protocol.catalog import COUNCIL_SHARD, EVERYWHERE_SHARD, KV, Catalog
from quorlite.protocol.deadlines import deadline_of
from quorlite.protocol.items import Change, Row, Span, Values, size_of
from quorlite.protocol.messages import Page, ReadSpan
from quorlite.query.schema.model import Relation
from quorlite.replication.placement import replicas_in

# A page ends after so many rounds even if it is empty, as it is in a long stretch of deleted rows.
ROUNDS_A_PAGE = 16


class _PageFull(Exception):
    def __init__(self, next_key: bytes) -> None:
        self.next_key = next_key


def facts_of(relation: Relation, sequence: Row, catalog: Catalog) -> TableFacts:
    declared = relation.fields[: relation.declared]
    key = (relation.by_slot[part.slot] for part in relation.key[: relation.shard_parts])
    rowid = relation.rowid_slot
    facts = TableFacts(
        name=relation.name,
        columns=[field.name for field in relation.stored_fields],
        rowid=None if rowid is None else relation.by_slot[rowid].name,
        autoincrement=relation.autoincrement,
        highest_id=sequence.values[0] if sequence.values else 0,
        shard_key=[field.name for field in dict.fromkeys(key) if field in declared],
        replicas=None,
        nodes=[],
        disabled=relation.disabled or None,
    )
    if relation.shards == (EVERYWHERE_SHARD,):
        facts.replicas = "all"
    elif relation.shards[0] > COUNCIL_SHARD:
        intended = replace(catalog.target or catalog.map, lost=())
        groups = [replicas_in(intended, shard) for shard in relation.shards]
        nodes = {node for group in groups for node in group}
        facts.replicas = max(map(len, groups))
        facts.nodes = [] if nodes == set(intended.nodes) else sorted(nodes)
    return facts


def in_columns(relation: Relation, stored: Values) -> Values:
    """Replicas may have columns that have been dropped, or that were added after the snapshot."""
    whole = relation.padded(stored)
    return tuple([whole[slot] for slot in relation.slots])


async def _rows_of(cluster: Cluster, relation: Relation, changes: list[Change]) -> list[Values]:
    """A key that has a deadline gets its seconds left as a third value."""
    rows = {c.item: in_columns(relation, c.row.values) for c in changes if c.row.values}
    if relation.table.id == KV.id:
        expiring = {change.item: change.row for change in changes if deadline_of(change.row)}
        left = await keys.seconds_left(cluster, list(expiring.items()))
        for item, seconds in zip(expiring, left, strict=True):
            rows[item] += (seconds,)
    return list(rows.values())


async def page_of(
    cluster: Cluster, relation: Relation, version: int, start: bytes
) -> tuple[Sequence[Values], bytes | None]:
    """Rows from a key onwards, and the key at which the next page starts.

    A SELECT would pay for every write since the snapshot again with each page. This does not.
    """
    groups = cluster.placement.groups_of(relation.shards)
    rows: list[Values] = []
    rounds = size = 0

    async def ask(request: ReadSpan) -> dict[str, Page]:
        if rounds == ROUNDS_A_PAGE or size >= limits.SLICE_BYTES:
            raise _PageFull(request.span.low)
        return await cluster.peers.quorum(request, groups)

    span = Span(relation.table.id, start)
    try:
        async for changes in cluster.reads.span(span, False, None, version, ask):
            found = await _rows_of(cluster, relation, changes)
            rows += found
            rounds, size = rounds + 1, size + sum(map(size_of, found))
    except _PageFull as full:
        return rows, full.next_key
    return rows, None
