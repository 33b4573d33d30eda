"""Settles a prepared commit without its coordinator."""

import asyncio
from random import Random

from quorlite.nodes.participant import Prepared
from quorlite.protocol.messages import ABORT, Apply
from quorlite.replication.catch_up import CatchUp
from quorlite.replication.council import FIRST_BACKOFF_SECONDS, Council
from quorlite.replication.peers import Peers


async def recover(
    prepared: Prepared, council: Council, peers: Peers, catch_up: CatchUp, random: Random
) -> None:
    """Learn an in-doubt commit's decision from the council, and have the replicas apply it."""
    # All participants notice at once. The first to finish tells the others.
    await asyncio.sleep(random.uniform(0, FIRST_BACKOFF_SECONDS))
    if prepared.applying:
        return
    decision = await council.resolve(prepared.commit)
    if decision is None:
        # Forgotten: it aborted, or a majority has applied it. Its writes must be here before its
        # locks go. A round that is under way may count this replica with one that answered
        # before it had them, and would then miss the commit.
        vote_units = [vote_unit for record in prepared.records.values() for vote_unit in record]
        await catch_up.fetch_applied(
            shard for vote_unit in vote_units for shard in sorted(vote_unit.written_shards())
        )
        peers.tell([peers.name], Apply(prepared.commit, ABORT))
    else:
        peers.tell(sorted(peers.up), Apply(prepared.commit, decision))
