"""Settling a prepared commit without its coordinator."""

import asyncio
from random import Random

from quorlite.nodes.participant import Prepared
from quorlite.protocol.messages import ABORT, Apply
from quorlite.replication.council import FIRST_BACKOFF_SECONDS, Council
from quorlite.replication.peers import Peers


async def recover(prepared: Prepared, council: Council, peers: Peers, random: Random) -> None:
    # All participants notice at once. The first to finish tells the others.
    await asyncio.sleep(random.uniform(0, FIRST_BACKOFF_SECONDS))
    if prepared.applying:
        return
    decision = await council.resolve(prepared.commit)
    if decision is None:
        # Forgotten: it aborted, or a majority has its writes and anti-entropy will bring them.
        peers.tell([peers.name], Apply(prepared.commit, ABORT))
    else:
        peers.tell(sorted(peers.up), Apply(prepared.commit, decision))
