"""Pulls a fragment's output from the node that made it, one chunk at a time."""

from collections.abc import AsyncIterator

import msgspec

from quorlite.protocol.channel import HEADER_BYTES
from quorlite.protocol.messages import Answer, Pull, Reason, Refusal, Request, TxnId
from quorlite.replication.peers import Peers


class SiteLost(Exception):
    """A node could not do its part of a query, though another replica may be able to."""

    def __init__(self, node: str, reason: Reason) -> None:
        self.node = node
        self.reason = reason


class TrafficMeter:
    """Sends a query's requests to other nodes, and counts the bytes that cross each way."""

    def __init__(self, peers: Peers) -> None:
        self.bytes = self.rounds = 0
        self._peers = peers

    async def ask(self, node: str, request: Request[Answer]) -> Answer:
        answer = await self._peers.ask(node, request)
        if isinstance(answer, Refusal):
            raise SiteLost(node, answer.reason)
        self.count(node, request, answer)
        return answer

    def count(self, node: str, *messages: object) -> None:
        if node != self._peers.name:
            for message in messages:
                self.bytes += HEADER_BYTES + len(msgspec.msgpack.encode((0, message)))

    async def pull(
        self, node: str, query: TxnId, step: int, part: int, number: int = 0
    ) -> AsyncIterator[bytes]:
        """Yield the chunks of one part of a step's output, starting at chunk `number`."""
        while True:
            chunk = await self.ask(node, Pull(query, step, part, number))
            self.rounds += 1
            if chunk.data:
                yield chunk.data
            if chunk.last:
                return
            number += 1
