"""Tells a node's peers why it does not vote, while it has no database to serve them from.

They would otherwise take it for stopped, and their status would say to start it.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from quorlite.protocol import limits
from quorlite.protocol.channel import NOTICE, Channel
from quorlite.protocol.messages import SteppedAside
from quorlite.protocol.runtime import Network
from quorlite.protocol.supervisor import Supervisor


@asynccontextmanager
async def standing_aside(network: Network, address: str, reason: str) -> AsyncIterator[None]:
    """Answer every peer's greeting with a reason, for as long as the block lasts."""
    supervisor = Supervisor()
    channels: list[Channel] = []

    def accept() -> Channel:
        channels[:] = [channel for channel in channels if not channel.closed]
        if len(channels) >= limits.UNGREETED_CONNECTIONS:
            channels[0].close()
        channel = Channel(supervisor, lambda *_: channel.send(NOTICE, SteppedAside(reason)))
        channels.append(channel)
        return channel

    supervisor.on_stop(await network.listen(address, accept))
    try:
        yield
    finally:
        supervisor.stop()
        for channel in channels:
            channel.close()
