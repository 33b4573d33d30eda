"""Reads pages of index ranges from a majority of a table's replicas.

A row's newest version is on one of any majority, so that replica lists it if it is in the range.
But a stale replica may list a row that has since moved away, which the others do not mention. So a
row counts as listed only if all who answered agree on its version. Any other is read by key.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from quorlite.nodes.index_reads import up_to
from quorlite.protocol.items import Item, Row, Span
from quorlite.protocol.messages import RangePages, ReadRanges
from quorlite.replication.peers import Peers
from quorlite.replication.placement import Group, Placement
from quorlite.replication.reads import Reads


@dataclass
class FoundRows:
    """Holds the outcome of one request for pages."""

    # What was covered of each leading range. `rows` has every row in it, and perhaps others.
    covered: list[Span] = field(default_factory=list)
    rows: dict[Item, Row] = field(default_factory=dict)
    # These rows were left out, since another transaction has locked them.
    skipped: set[Item] = field(default_factory=set)
    rounds: int = 1
    bytes_moved: int = 0


async def read_ranges(
    peers: Peers, placement: Placement, reads: Reads, request: ReadRanges, groups: Sequence[Group]
) -> FoundRows:
    """Read a page of as many of the leading ranges as the replicas answer for, at least one."""
    answers: dict[str, RangePages] = await peers.quorum(request, groups, thrifty=len(groups) == 1)
    found = FoundRows(skipped={item for answer in answers.values() for item in answer.skipped})
    listed: dict[Item, dict[str, Row]] = {}
    for place, wanted in enumerate(request.ranges[: min(len(a.pages) for a in answers.values())]):
        pages = {node: answer.pages[place] for node, answer in answers.items()}
        # Past the shortest page, some replica has not been heard.
        ends = [page.last for page in pages.values() if page.last is not None]
        span = up_to(wanted, (max if wanted.reverse else min)(ends)) if ends else wanted.span
        found.covered.append(span)
        for node, page in pages.items():
            for entry, change in zip(page.entries, page.changes, strict=True):
                if span.contains(entry):
                    listed.setdefault(change.item, {})[node] = change.row
    disputed = []
    for item, rows in listed.items():
        heard = answers.keys() & placement.group_of[item.shard]
        if item in found.skipped:
            continue
        agreed = rows.keys() >= heard and len({row.version for row in rows.values()}) == 1
        if agreed and (whole := next((row for row in rows.values() if row.values), None)):
            found.rows[item] = whole
        else:
            disputed.append(item)
    if disputed:
        found.rounds += 1
        newest = await asyncio.gather(*[reads.item(item, request.at) for item in disputed])
        found.rows.update(zip(disputed, newest, strict=True))
    others = (answer for node, answer in answers.items() if node != peers.name)
    found.bytes_moved = sum(len(msgspec.msgpack.encode((request, answer))) for answer in others)
    return found
