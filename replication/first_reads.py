"""Takes a snapshot and reads its first rows, in one round.

It needs one peer that makes a majority with this node, of the council and of the rows' shards. The
peer raises its clock to this node's, and reads as of its own. This node then raises its clock to
that, and reads too. So the version has every finished commit, and is on a majority's disks.

A commit that both reads missed was prepared at one of the two after that one had read. Its vote
carried a clock at or above this version, and every commit is stamped above the clocks in its votes.

This is the one round that needs two particular nodes. So it is given up if either is late, and the
snapshot is then taken from any majority.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from quorlite.nodes.reader import Reader
from quorlite.protocol import limits
from quorlite.protocol.calls import Call, Dispatcher
from quorlite.protocol.items import Item, Row
from quorlite.protocol.messages import ReadAtClock, RowsAtClock
from quorlite.protocol.supervisor import Supervisor, fulfil
from quorlite.replication.acceptor import Acceptor
from quorlite.replication.council import Council
from quorlite.replication.peers import Peers
from quorlite.replication.placement import Group, Placement, covers
from quorlite.replication.reads import Reads

# A version, and those of the rows at it that no prepared write was in the way of.
FirstRead = tuple[int, dict[Item, Row]]
_Batch = tuple[dict[Item, None], asyncio.Future[FirstRead | None]]


def serve_first_reads(dispatcher: Dispatcher, acceptor: Acceptor, reader: Reader) -> None:
    """Have a council member answer reads at its clock."""

    def read(request: ReadAtClock, call: Call) -> None:
        def answer() -> None:
            version = request.version if request.exactly else acceptor.reading().version
            call.reply(RowsAtClock(version, reader.settled_rows(request.items, version)))

        acceptor.after_reaching(request.version, answer)

    dispatcher.handle(ReadAtClock, read)


class FirstReads:
    """Starts snapshots whose first rows are known. Those of one turn of the loop share a round."""

    def __init__(
        self,
        placement: Placement,
        peers: Peers,
        council: Council,
        reads: Reads,
        supervisor: Supervisor,
    ) -> None:
        self._placement = placement
        self._peers = peers
        self._council = council
        self._reads = reads
        self._supervisor = supervisor
        self._batches: dict[tuple[str, ...], _Batch] = {}

    async def snapshot(self, items: Sequence[Item]) -> FirstRead:
        """Take a snapshot, with as many of these rows as come in the same round."""
        partners = self._partners(self._placement.groups_of(item.shard for item in items))
        if items and partners:
            batch = self._batches.get(partners)
            if batch is None or len(batch[0]) >= limits.SLICE_ROWS:
                batch = self._batches[partners] = {}, self._supervisor.loop.create_future()
                self._supervisor.spawn(self._read_batch(partners, batch))
            batch[0].update(dict.fromkeys(items))
            if read := await asyncio.shield(batch[1]):
                version, rows = read
                return version, {item: rows[item] for item in items if item in rows}
        return await self._council.snapshot(), {}

    def _partners(self, groups: list[Group]) -> tuple[str, ...]:
        """Return the nodes that would each do for the peer. This node will, if it needs none."""
        name, members = self._peers.name, self._council.members
        if self._council.own_reading() is None or not all(name in group for group in groups):
            return ()
        prompt = [node for node in members if self._peers.is_prompt(node)]
        able = (node for node in prompt if covers([members, *groups], (name, node)))
        return tuple(n for n in able if all(n in g for g in groups)) if name in prompt else ()

    async def _read_batch(self, partners: tuple[str, ...], batch: _Batch) -> None:
        if self._batches.get(partners) is batch:
            del self._batches[partners]
        read = None
        with suppress(TimeoutError):
            async with asyncio.timeout(limits.STRAGGLER_SECONDS + 2 * self._peers.usual_delay):
                read = await self._read(partners, list(batch[0]))
        fulfil(batch[1], read)

    async def _read(self, partners: tuple[str, ...], items: list[Item]) -> FirstRead | None:
        peers, own = self._peers, self._council.own_reading()
        if own is None:
            return None
        requests = {peers.name: ReadAtClock([], own.version)}
        requests |= dict.fromkeys(partners, ReadAtClock(items, own.version))
        answers = (await peers.poll(requests, [self._council.members], thrifty=True)).answers
        partner = next((node for node in answers if node in partners), None)
        if partner is None:
            return None
        theirs = answers[partner]
        ours = await peers.ask(peers.name, ReadAtClock(items, theirs.version, exactly=True))
        if not isinstance(ours, RowsAtClock):
            return None
        self._council.note_snapshot(ours.version)
        return ours.version, {
            item: self._reads.newest(item, {peers.name: mine, partner: other})
            for item, mine, other in zip(items, ours.rows, theirs.rows, strict=True)
            if mine and other
        }
