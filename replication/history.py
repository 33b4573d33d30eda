"""Reads the writes between two snapshots from a majority, since one replica's log has holes."""

from collections.abc import AsyncIterator, Collection

from quorlite.nodes.write_log import end_of
from quorlite.protocol.items import Change, Span
from quorlite.protocol.messages import LogEntry, ReadChanges
from quorlite.replication.peers import Peers
from quorlite.replication.placement import Group


async def changes_between(
    peers: Peers, span: Span, groups: Collection[Group], after: int, through: int
) -> AsyncIterator[tuple[list[Change], int]]:
    """Give pages of whole versions in order, each with the version that it reaches."""
    position = end_of(after)
    unfinished: list[Change] = []
    while after < through:
        request = ReadChanges(span, position, through)
        pages = (await peers.quorum(request, groups, thrifty=len(groups) == 1)).values()
        # Past the shortest page, some replica has not been heard.
        position = min((page.last for page in pages if page.last), default=end_of(through))
        merged = {_entry(change): change for page in pages for change in page.changes}
        found = [merged[entry] for entry in sorted(merged) if entry <= position]
        if position[0] - 1 == after:
            unfinished += found
            continue
        after, found = position[0] - 1, unfinished + found
        unfinished = [change for change in found if change.row.version > after]
        yield found[: len(found) - len(unfinished)], after


def _entry(change: Change) -> LogEntry:
    item = change.item
    return (change.row.version, item.table, item.key, item.shard)
