"""Compares the replicas row by row, for differences that no checksum can show.

Damage from before a node had checksums was given a valid one, and so is a write that a disk drops
whole. Replicas that are complete through a version hold the same rows as of it. One that a
majority outvotes takes the row for lost, and mends it as it would any other.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import msgspec
from xxhash import xxh3_64_intdigest

from quorlite.nodes import damaged_rows
from quorlite.nodes.database import Database
from quorlite.nodes.store import Store
from quorlite.protocol import limits
from quorlite.protocol.calls import Call, Dispatcher
from quorlite.protocol.items import Item, size_of
from quorlite.protocol.messages import (
    Done,
    HashRows,
    Loss,
    LossKind,
    Outvote,
    Reason,
    Refusal,
    RowHashes,
)
from quorlite.protocol.supervisor import Supervisor
from quorlite.replication.catch_up import CatchUp
from quorlite.replication.council import Council
from quorlite.replication.damage_log import DamageLog
from quorlite.replication.peers import Peers
from quorlite.replication.placement import Placement, has_majority

BEFORE_ALL = Item(0, b"", 0)

_encode = msgspec.msgpack.Encoder().encode


@dataclass
class Compared:
    """Holds the outcome of comparing one page. `last` is None at the end of the last table."""

    last: Item | None
    rows: int = 0
    # The nodes that gave no answer, and how many rows each of the others was outvoted on.
    unheard: list[str] = field(default_factory=list)
    outvoted: Counter[str] = field(default_factory=Counter)


async def compare_page(
    placement: Placement, peers: Peers, council: Council, after: Item
) -> Compared:
    """Compare the rows that follow an item, as of a new snapshot."""
    at, nodes = await council.snapshot() or 1, list(placement.catalog.members)
    requests = dict.fromkeys(nodes, HashRows(at, after))
    pages = (await peers.poll(requests, [(node,) for node in nodes])).answers
    # Past the shortest page some replica has not been heard.
    compared = Compared(min((page.last for page in pages.values() if page.last), default=None))
    compared.unheard = [node for node in nodes if node not in pages]
    hashes: defaultdict[Item, dict[str, int | None]] = defaultdict(dict)
    for node, page in pages.items():
        for item, row_hash in page.hashes:
            if compared.last is None or item <= compared.last:
                hashes[item][node] = row_hash
    compared.rows = len(hashes)
    verdicts: defaultdict[str, Outvote] = defaultdict(lambda: Outvote(at, [], []))
    for item, found in hashes.items():
        group = placement.group_of[item.shard]
        # 0 stands for no row, and None for one that the replica knows it has lost.
        votes = {n: vote for n in group if n in pages and (vote := found.get(n, 0)) is not None}
        if len({*votes.values()}) > 1:
            best = Counter(votes.values()).most_common(1)[0][0]
            decided = has_majority(group, [node for node, vote in votes.items() if vote == best])
            for node, vote in votes.items():
                if not decided:
                    verdicts[node].disputed.append(item)
                elif vote != best:
                    verdicts[node].wrong.append(item)
    for node, verdict in verdicts.items():
        if isinstance(await peers.ask(node, verdict), Refusal):
            compared.unheard.append(node)
        elif verdict.wrong:
            compared.outvoted[node] = len(verdict.wrong)
    return compared


class RowHasher:
    """Hashes a replica's rows for a comparison, and takes the verdict on them."""

    def __init__(
        self,
        placement: Placement,
        peers: Peers,
        dispatcher: Dispatcher,
        supervisor: Supervisor,
        database: Database,
        store: Store,
        catch_up: CatchUp,
        damage: DamageLog,
    ) -> None:
        self._damage = damage
        self._placement = placement
        self._name = peers.name
        self._supervisor = supervisor
        self._database = database
        self._store = store
        self._catch_up = catch_up
        dispatcher.handle(HashRows, self._start)
        dispatcher.handle(Outvote, self._accept_verdict)

    def _start(self, request: HashRows, call: Call) -> None:
        self._supervisor.spawn(self._answer(request, call))

    async def _answer(self, request: HashRows, call: Call) -> None:
        store = self._store
        # A pinned shard's first writes may still be in memory, and its rows would be left out.
        store.flush()
        self._placement.learn(sorted(store.shards_written))
        shards = {shard for unit in self._placement.units_on(self._name) for shard in unit}
        complete = await self._catch_up.complete(sorted(shards), request.at)
        if not complete or any(request.at < store.horizon[shard] for shard in shards):
            call.reply(Refusal(Reason.BUSY))
            return
        if request.after == BEFORE_ALL:
            store.losses.forget(LossKind.DISPUTED)
        page, size = RowHashes([], None), 0
        for examined, (item, row) in enumerate(
            damaged_rows.comparable(store, request.after, request.at), 1
        ):
            if item.shard not in shards:
                pass
            elif row is None:
                page.hashes.append((item, None))
            elif row.values is not None:
                page.hashes.append((item, xxh3_64_intdigest(_encode(row)) | 1))
                size += len(item.key) + size_of(row.values)
            if examined >= limits.LOG_PAGE_ENTRIES or size > limits.SLICE_BYTES:
                page.last = item
                break
        call.reply(page)

    def _accept_verdict(self, verdict: Outvote, call: Call) -> None:
        store = self._store
        if any(damaged_rows.awaits_audit(store, item, verdict.at) for item in verdict.wrong):
            call.reply(Refusal(Reason.BUSY))
            return
        for item in verdict.wrong:
            damaged_rows.distrust(store, item, verdict.at)
        if verdict.wrong:
            rows = [(item, verdict.at) for item in verdict.wrong]
            self._damage.log_rows("a row is damaged: the other replicas outvote it", rows)
            self._damage.note("found damaged rows that the other replicas outvote, and took theirs")
            store.losses.note_repairs(verdict.wrong)
        store.losses.report(Loss(LossKind.DISPUTED, item, verdict.at) for item in verdict.disputed)
        self._database.after_sync(lambda: call.reply(Done()))
