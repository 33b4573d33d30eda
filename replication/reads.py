"""Reads by majority: asks the replicas, takes the highest version, and repairs those behind."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable

from quorlite.protocol import limits
from quorlite.protocol.errors import QuorliteError
from quorlite.protocol.items import ABSENT, Change, Item, Row, Span
from quorlite.protocol.messages import (
    Page,
    ReadItems,
    ReadSpan,
    ReadStale,
    Reason,
    Refusal,
    Repair,
    Rows,
)
from quorlite.protocol.supervisor import Supervisor, fulfil
from quorlite.replication.peers import Failover, Peers, check_some_replica_has_it
from quorlite.replication.placement import Group, Placement, has_majority

_Batch = list[tuple[Item, asyncio.Future[Row]]]
PageSource = Callable[[ReadSpan], Awaitable[dict[str, Page]]]


class Reads:
    """Reads items and spans from their replicas, without locks."""

    def __init__(self, placement: Placement, peers: Peers, supervisor: Supervisor) -> None:
        self._placement = placement
        self._peers = peers
        self._supervisor = supervisor
        self._batches: dict[tuple[Group, int | None], _Batch] = {}

    def item(self, item: Item, at: int | None = None) -> asyncio.Future[Row]:
        """Read an item. Those asked for in one turn of the loop share a round."""
        row: asyncio.Future[Row] = self._supervisor.loop.create_future()
        kind = (self._placement.group_of[item.shard], at)
        batch = self._batches.get(kind)
        if batch is None or len(batch) >= limits.SLICE_ROWS:
            batch = self._batches[kind] = []
            self._supervisor.spawn(self._read_batch(*kind, batch))
        batch.append((item, row))
        return row

    async def stale(self, item: Item) -> Row:
        """Read an item from any one replica: this node's own, if it holds one."""
        group = self._placement.group_of[item.shard]
        failover = Failover(self._peers, deadline=self._peers.deadline())
        while True:
            lacking = set()
            for node in sorted(group, key=lambda node: node != self._peers.name):
                answer = await self._peers.ask(node, ReadStale(item))
                if not isinstance(answer, Refusal):
                    return answer.rows[0] or ABSENT
                if answer.reason is Reason.LOST:
                    lacking.add(node)
                    check_some_replica_has_it([group], lacking)
            await failover.pause()

    def newest(self, item: Item, rows: dict[str, Row]) -> Row:
        """Return the newest of the replicas' rows, and send it to those that lack it."""
        best, differ = None, False
        for row in rows.values():
            if best is None:
                best = row
            elif row.version != best.version:
                differ = True
                best = row if row.version > best.version else best
        assert best is not None
        if differ:
            behind = [node for node, row in rows.items() if row.version < best.version]
            self._peers.tell(behind, Repair([Change(item, best)]))
        return best

    async def span(
        self,
        span: Span,
        reverse: bool,
        wanted: int | None,
        at: int | None,
        source: PageSource,
    ) -> AsyncIterator[list[Change]]:
        """Give a span's live rows in order, a page at a time. `wanted` sizes the first page."""
        limit = min(wanted or limits.SLICE_ROWS, limits.SLICE_ROWS)
        while not span.empty:
            pages = await source(ReadSpan(span, reverse, limit, at))
            # Past the shortest page some replica has not been heard, and it may be the one
            # with the newest version or the tombstone.
            ends = [page.last for page in pages.values() if page.last is not None]
            frontier = (max if reverse else min)(ends, default=None)
            beyond = None if frontier is None else span.past(frontier, reverse)
            yield self._merge(pages, beyond, reverse)
            if beyond is None:
                return
            span, limit = beyond, min(4 * limit, limits.SLICE_ROWS)

    def _merge(self, pages: dict[str, Page], beyond: Span | None, reverse: bool) -> list[Change]:
        by_item: dict[Item, dict[str, Row]] = {}
        for node, page in pages.items():
            for change in page.changes:
                if beyond is not None and beyond.contains(change.item.key):
                    break
                by_item.setdefault(change.item, {})[node] = change.row
        merged = []
        for item in sorted(by_item, reverse=reverse):
            rows = by_item[item]
            for node in self._placement.group_of[item.shard]:
                if node in pages:
                    rows.setdefault(node, ABSENT)
            row = self.newest(item, rows)
            if row.values is not None:
                merged.append(Change(item, row))
        return merged

    async def _read_batch(self, group: Group, at: int | None, batch: _Batch) -> None:
        if self._batches.get((group, at)) is batch:
            del self._batches[group, at]
        deadline = self._peers.deadline()
        request = ReadItems([item for item, _ in batch], at, wait=False)
        asked = dict.fromkeys(group, request)
        answers = (await self._peers.poll(asked, [group], thrifty=True)).answers
        for place, (item, future) in enumerate(batch):
            rows = _rows_at(answers, place)
            if has_majority(group, rows):
                fulfil(future, self.newest(item, rows))
            else:
                self._supervisor.spawn(self._read_alone(group, at, item, future, deadline))

    async def _read_alone(
        self, group: Group, at: int | None, item: Item, future: asyncio.Future[Row], deadline: float
    ) -> None:
        try:
            answers = await self._peers.quorum(ReadItems([item], at, wait=True), [group], deadline)
        except QuorliteError as failure:
            fulfil(future, failure)
        else:
            fulfil(future, self.newest(item, _rows_at(answers, 0)))


def _rows_at(answers: dict[str, Rows], place: int) -> dict[str, Row]:
    return {node: row for node, answer in answers.items() if (row := answer.rows[place])}
