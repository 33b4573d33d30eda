"""Keeps the lease on which a stream's temporary objects hang, from the first of them on.

A stream that is idle for long is dropped, so its own statements can do all the renewing.
"""

import secrets
from contextlib import suppress

from quorlite.protocol.errors import CheckFailed
from quorlite.protocol.operations import Grant, Renew, Revoke
from quorlite.server.node import Coordinator


class StreamLease:
    """Grants, renews and revokes one stream's lease."""

    def __init__(self) -> None:
        self.name: str | None = None
        self._renewed_at = 0.0

    async def keep(self, node: Coordinator) -> None:
        """Grant or renew it, so that it outlasts a statement and the stream's next idle spell."""
        allowed, now = node.cluster.limits, node.cluster.supervisor.loop.time()
        idle = max(allowed.idle_stream_seconds, allowed.idle_transaction_seconds)
        needed = idle + allowed.statement_seconds
        if self.name is None:
            grant = Grant(op="grant", lease=secrets.token_hex(16), ttl=3 * needed)
            await node.requests.atomic([grant])
            self.name, self._renewed_at = grant.lease, now
        elif now - self._renewed_at > needed:
            # If it has ended, the statement is told of the loss.
            with suppress(CheckFailed):
                await node.requests.atomic([Renew(op="renew", lease=self.name)])
            self._renewed_at = now

    async def revoke(self, node: Coordinator) -> None:
        if self.name:
            await node.requests.atomic([Revoke(op="revoke", lease=self.name)])
