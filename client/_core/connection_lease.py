"""Keeps the lease on which a connection's temporary objects hang, from the first of them on.

A thread renews it through sockets of its own, for blocking and asyncio programs alike. So it lasts
while the program's event loop is stopped or busy, and ends only with the connection or the process.
"""

import os
import secrets
import threading
import weakref
from contextlib import suppress

from quorlite._transport.access import Access
from quorlite._transport.blocking import BlockingTransport, run_inline
from quorlite._transport.nodes import Nodes
from quorlite._transport.router import DEFAULT_TIMEOUT_SECONDS, Router
from quorlite._wire import requests
from quorlite.protocol.answers.data import Committed
from quorlite.protocol.errors import CheckFailed, QuorliteError

# A process may be stopped, as in a debugger, or cut off for nearly this long.
TTL_SECONDS = 600.0
RENEWALS_PER_TTL = 10
# Revoking it only frees the storage sooner than its ttl would.
REVOKE_SECONDS = 1.0


class ConnectionLease:
    """Implements `Lease` of `protocol/connection.py` for the Python client."""

    def __init__(self, router: Router, access: Access) -> None:
        self.name: str | None = None
        self._router = router
        self._access = access
        self._chosen_name = secrets.token_hex(16)
        self._process = os.getpid()
        self._ended = threading.Event()

    async def grant(self) -> None:
        router, name = self._router, self._chosen_name
        grant = requests.atomic([{"op": "grant", "lease": name, "ttl": TTL_SECONDS}], None)
        # Another thread may have granted it, or an earlier call whose answer was lost.
        with suppress(CheckFailed):
            await router.call(grant, Committed)
        if self.name is None:
            self.name = name
            weakref.finalize(self, self._ended.set)
            arguments = (self._access, router.nodes, name, self._ended)
            threading.Thread(target=_keep_renewing, args=arguments, daemon=True).start()

    async def revoke(self) -> None:
        """End the lease, unless it belongs to the process that this one was forked from."""
        if self.name and not self._ended.is_set() and self._process == os.getpid():
            self._ended.set()
            self._router.timeout = min(self._router.timeout, REVOKE_SECONDS)
            revoke = requests.atomic([{"op": "revoke", "lease": self.name}], None)
            with suppress(QuorliteError):
                await self._router.call(revoke, Committed)


def _keep_renewing(access: Access, nodes: Nodes, name: str, ended: threading.Event) -> None:
    while not ended.wait(TTL_SECONDS / RENEWALS_PER_TTL):
        router = Router(BlockingTransport(access), nodes.known(), DEFAULT_TIMEOUT_SECONDS, None)
        renew = requests.atomic([{"op": "renew", "lease": name}], None)
        try:
            run_inline(router.call(renew, Committed))
        except CheckFailed:
            # The connection's next statement is told of the loss.
            return
        except QuorliteError:
            continue
        finally:
            run_inline(router.close())
