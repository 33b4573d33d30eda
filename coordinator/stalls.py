"""Carries transactions through the stall of a node: their own, or a replica that has their lock."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from functools import partial

from quorlite.protocol import limits
from quorlite.protocol.messages import Answer, Reason, Reclaim, Refusal, Request, TxnId
from quorlite.protocol.patience import patience_seconds
from quorlite.replication.peers import Peers, Replies


def reclaim_locks_on_return(peers: Peers, lock_holders: Collection[TxnId]) -> None:
    """Tell each node that is in touch again which of this node's transactions still go on."""
    in_touch = set(peers.up)

    def changed() -> None:
        nonlocal in_touch
        returned, in_touch = peers.up - in_touch, set(peers.up)
        peers.tell(sorted(returned), Reclaim(list(lock_holders)))

    peers.on_change.append(changed)


async def wait_for_silent(
    peers: Peers,
    requests: Mapping[str, Request[Answer]],
    replies: Replies[Answer],
    locked_at: float,
    is_undecided: Callable[[], object],
) -> None:
    """Prolong a round that only its silent nodes can decide, and ask them again as they return.

    No other replica can stand in for one that holds a lock. The requests must be safe to repeat.
    """

    def receive(node: str, answer: Answer | Refusal) -> None:
        if isinstance(answer, Refusal):
            replies.refusals[node] = answer
        else:
            replies.answers[node] = answer

    seconds = patience_seconds(asyncio.get_running_loop().time() - locked_at)
    # Pauses are counted, since this node may be the one that stalls.
    for _ in range(int(seconds / limits.RETRY_SECONDS)):
        if not is_undecided():
            return
        for node in sorted(peers.up.intersection(replies.refusing(Reason.UNREACHABLE))):
            del replies.refusals[node]
            peers.links[node].call(requests[node], partial(receive, node))
        await asyncio.sleep(limits.RETRY_SECONDS)
