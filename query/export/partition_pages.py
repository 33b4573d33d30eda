"""Reads one page of a partition as of a version, from one replica of each shard.

A page takes two fragments, so a replica becomes complete through the version before it filters. The
first scans the keys until it has seen a page's worth of rows. The second reads that far. The next
page starts at that key, so nothing is kept between pages and no row is visited by two.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from operator import itemgetter

from quorlite.coordinator.cluster import Cluster
from quorlite.nodes.history import rowid_as_of
from quorlite.protocol import limits
from quorlite.protocol.errors import SnapshotTooOld, SqlError
from quorlite.protocol.fragments import Form, TableRead
from quorlite.protocol.items import Span, Values
from quorlite.protocol.messages import Reason
from quorlite.query.execute.steps import FragmentFailed, StepExecutor
from quorlite.query.execute.transfer import SiteLost
from quorlite.query.export.partition_select import PartitionSelect
from quorlite.query.export.partitions import shards_by_holders
from quorlite.query.export.row_size import size_sql
from quorlite.query.parse.parameters import Parameters
from quorlite.query.planner.chunks import unpack
from quorlite.query.planner.plan import Step
from quorlite.replication.peers import Failover

# Rows count whether they pass the condition or not, which bounds a page's time as well.
PAGE_BYTES = 2 * limits.MIB
# Every row counts for at least this much, even a deleted one.
ROW_BYTES = 64
# No encoded key starts with this byte, and no UTF-8 has it.
ABOVE_EVERY_KEY = b"\xff"


@dataclass(frozen=True)
class RowPage:
    """Holds a page's rows, the key at which the next starts, and the nodes that were read."""

    # The rows are in key order. Each has its key first, and then the selected columns.
    rows: list[Values]
    next_key: bytes | None
    sites: list[str]


async def read_page(
    cluster: Cluster,
    select: PartitionSelect,
    version: int,
    shards: Sequence[int],
    span: Span,
    lagging: Container[str],
) -> RowPage:
    """Read the first page of a span, from this node's replicas unless they lag or fail."""
    peers, groups = cluster.peers, shards_by_holders(cluster.placement, shards)
    failover = Failover(peers, groups)
    while True:
        await failover.reach()
        by_site: dict[str, list[int]] = {}
        for group, held in groups.items():
            able = [node for node in group if node in peers.up and node not in failover.too_old]
            if not able:
                raise SnapshotTooOld(
                    "This snapshot is older than the history that the cluster keeps "
                    "(history_seconds), and is not held; start the job again."
                )
            site = min(able, key=lambda n: (failover.failures[n], n in lagging, n != peers.name))
            by_site.setdefault(site, []).extend(held)
        try:
            return await _PageReader(cluster, select, version, by_site).page(span)
        except FragmentFailed as failure:
            raise SqlError(f"A node could not read its rows: {failure}") from None
        except SiteLost as lost:
            failover.note(lost.node, lost.reason)
            if lost.reason is not Reason.TOO_OLD:
                await failover.pause()


class _PageReader:
    """Makes one attempt at a page.

    In its SQL, `r` is a current row. If that is newer than the snapshot, `h` is the row as it was.
    """

    def __init__(
        self, cluster: Cluster, select: PartitionSelect, version: int, by_site: dict[str, list[int]]
    ) -> None:
        self._cluster = cluster
        self._select = select
        self._version = version
        self._by_site = by_site
        self._values = [f"iif(r.version <= :at, r.c{f.slot}, h.c{f.slot})" for f in select.fields]

    async def page(self, span: Span) -> RowPage:
        high = span.high or ABOVE_EVERY_KEY
        size = f"{ROW_BYTES} + length(r.key) + {size_sql(self._values)}"
        running = f"sum({size}) OVER (ORDER BY r.key ROWS UNBOUNDED PRECEDING)"
        full = await self._run(
            f"SELECT key FROM (SELECT r.key, {running} AS so_far ",
            f") WHERE so_far >= {PAGE_BYTES // len(self._by_site)} LIMIT 1",
            span.low,
            high,
        )
        next_key = min(key for (key,) in full) + b"\0" if full else None
        # The CASE keeps the condition from rows outside the snapshot, on which it might fail.
        # The condition is spelled twice, since `iif` would lose affinities and collations.
        passes = (
            "CASE WHEN r.version <= :at "
            f"THEN CASE WHEN r.live THEN ({self._select.condition_on('r')}) END "
            f"WHEN h.live THEN ({self._select.condition_on('h')}) END"
        )
        rows = await self._run(
            f"SELECT r.key, {', '.join(self._values)} ",
            f" AND {passes} ORDER BY r.key",
            span.low,
            next_key or high,
        )
        if len(self._by_site) > 1:
            rows.sort(key=itemgetter(0))
        return RowPage(rows, next_key, sorted(self._by_site))

    async def _run(self, before: str, after: str, low: bytes, high: bytes) -> list[Values]:
        """Run SQL, given on either side of its FROM and WHERE, over these keys at each site."""
        table, given = self._select.relation.table.id, self._select.parameters.values
        past = rowid_as_of(table, "r.key", "r.shard", "r.version", ":at")
        steps = []
        for site, shards in self._by_site.items():
            source = (
                f"FROM rows_{table} r LEFT JOIN history_{table} h ON h.rowid = "
                f"CASE WHEN r.version > :at THEN ({past}) END "
                f"WHERE r.key >= :p{len(given) + 1} AND r.key < :p{len(given) + 2} "
                f"AND +r.shard IN ({', '.join(map(str, shards))})"
            )
            # The read names the shards that the site must have whole. It has no view, as that
            # would go through every write since the snapshot again for each page.
            read = TableRead(0, table, None, tuple(shards))
            steps.append(Step("a page", before + source + after, {site: (read,)}))
        parameters = Parameters([*given, low, high])
        execution = StepExecutor(self._cluster, self._version, parameters, lambda *_: None)
        rows: list[Values] = []
        try:
            await execution.run(steps, steps)
            for step in steps:
                async for chunk in execution.output(step):
                    rows += unpack(Form.ROWS, chunk)
        finally:
            execution.end()
        return rows
