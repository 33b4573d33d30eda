"""Reads a table's stored rows a page at a time, from a majority, for backups and rebuilds.

This is the scan that keys have, cut into pages. A partition is read from one replica instead, so
that it can be filtered there. That will not do for rows which are kept: a disk that has dropped a
write leaves an old page with a good checksum, and only another replica's version shows that.
"""

from quorlite.coordinator.cluster import Cluster
from quorlite.protocol import limits
from quorlite.protocol.items import Change, Span, size_of
from quorlite.protocol.messages import Page, ReadSpan
from quorlite.query.schema.model import Relation

# A page ends after so many rounds even if it is empty, as it is in a long stretch of deleted rows.
ROUNDS_A_PAGE = 16


class _PageFull(Exception):
    def __init__(self, next_key: bytes) -> None:
        self.next_key = next_key


async def table_page(
    cluster: Cluster, relation: Relation, version: int, start: bytes, most_rows: int | None = None
) -> tuple[list[Change], bytes | None]:
    """Return the live rows from a key onwards, and the key at which the next page starts.

    A SELECT would pay for every write since the snapshot again with each page. This does not.
    """
    groups = cluster.placement.groups_of(relation.shards)
    rows: list[Change] = []
    rounds = size = 0

    async def ask(request: ReadSpan) -> dict[str, Page]:
        if rounds == ROUNDS_A_PAGE or size >= limits.SLICE_BYTES or len(rows) == most_rows:
            raise _PageFull(request.span.low)
        return await cluster.peers.quorum(request, groups)

    span = Span(relation.table.id, start)
    try:
        async for changes in cluster.reads.span(span, False, None, version, ask):
            rows += changes
            if most_rows is not None and len(rows) > most_rows:
                return rows[:most_rows], rows[most_rows].item.key
            rounds, size = rounds + 1, size + sum(size_of(c.row.values) for c in changes)
    except _PageFull as full:
        return rows, full.next_key
    return rows, None
