"""Keeps a snapshot's history for a job or a backup, whichever nodes come and go.

A hold is a read-only transaction, which ends if its node fails or the members change. Replicas keep
its history for ten seconds more, and in that time it is taken again at the same version.
"""

from contextlib import suppress
from threading import Event, Thread

from msgspec import Struct

from quorlite._blocking.database import Database
from quorlite._transport.blocking import run_inline
from quorlite._wire import requests
from quorlite._wire.exchange import Request
from quorlite._wire.statements import sql_op
from quorlite._wire.values import encode
from quorlite.protocol.answers import Empty
from quorlite.protocol.answers.data import Written
from quorlite.protocol.errors import QuorliteError

# This is well under any workable idle_transaction_seconds, which a client is not told.
RENEW_SECONDS = 0.25
REQUEST_SECONDS = 2.0


class _Held(Struct):
    txn: str
    results: list[Written]


class SnapshotHold:
    """Holds one snapshot, which a thread renews until `release`."""

    def __init__(self, db: Database) -> None:
        """Hold a new snapshot. This object takes over `db`, and closes it on release."""
        self._db = db
        self._router = db._core._router
        self._node, self._txn, self.version = self._take(None)
        self._released = Event()
        self._renewer = Thread(target=self._keep_renewing, name="quorlite-hold", daemon=True)
        self._renewer.start()

    def release(self) -> None:
        self._released.set()
        self._renewer.join()

    def _take(self, version: int | None) -> tuple[str, str, int]:
        """Open a hold at `version`, or at a new one, and return its node, id and version."""
        fields = requests.present(read_only=True, hold=True, as_of=version)
        request = Request("POST", "/v1/txns", encode(fields | {"ops": [sql_op("SELECT 1")]}))
        node, held = run_inline(self._router.call_any(request, _Held))
        return node, held.txn, held.results[0].version

    def _keep_renewing(self) -> None:
        with self._db:
            while not self._released.wait(RENEW_SECONDS):
                # A node that is cut off keeps the transaction open, and no replica hears of it.
                if not self._succeeds(requests.HEALTH):
                    self._router.nodes.avoid(self._node)
                elif self._succeeds(requests.run_ops(self._txn, [])):
                    continue
                # Failing here matters only once history is gone, and the next read then says so.
                with suppress(QuorliteError):
                    node, txn, _ = self._take(self.version)
                    self._succeeds(requests.rollback(self._txn))
                    self._node, self._txn = node, txn
            self._succeeds(requests.rollback(self._txn))

    def _succeeds(self, request: Request) -> bool:
        """Send a request to the hold's node, and say whether it succeeded."""
        try:
            run_inline(
                self._router.call_coordinator(self._node, request, Empty, timeout=REQUEST_SECONDS)
            )
        except QuorliteError:
            return False
        return True
