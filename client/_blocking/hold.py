"""Keeps a snapshot's history for a job or a backup, whichever nodes come and go.

A hold is a read-only transaction, and ends with its node or with a change of members. Replicas
honour it for ten seconds more, in which it is taken again at the same version.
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

# Well under any workable idle_transaction_seconds, which a client is not told.
RENEW_SECONDS = 0.25
PATIENCE_SECONDS = 2.0


class _Held(Struct):
    txn: str
    results: list[Written]


class SnapshotHold:
    def __init__(self, db: Database) -> None:
        """Hold a new snapshot. `db` is this object's to close."""
        self._db = db
        self._router = db._core._router
        self._node, self._txn, self.version = self._take(None)
        self._released = Event()
        self._keeper = Thread(target=self._keep, name="quorlite-hold", daemon=True)
        self._keeper.start()

    def release(self) -> None:
        self._released.set()
        self._keeper.join()

    def _take(self, version: int | None) -> tuple[str, str, int]:
        fields = requests.present(read_only=True, hold=True, as_of=version)
        request = Request("POST", "/v1/txns", encode(fields | {"ops": [sql_op("SELECT 1")]}))
        node, held = run_inline(self._router.call_any(request, _Held))
        return node, held.txn, held.results[0].version

    def _keep(self) -> None:
        with self._db:
            while not self._released.wait(RENEW_SECONDS):
                # A node that is cut off keeps the transaction open, and no replica hears of it.
                if not self._answers(requests.HEALTH):
                    self._router.nodes.avoid(self._node)
                elif self._answers(requests.run_ops(self._txn, [])):
                    continue
                # Failing here matters only once history is gone, and the next read then says so.
                with suppress(QuorliteError):
                    node, txn, _ = self._take(self.version)
                    self._answers(requests.rollback(self._txn))
                    self._node, self._txn = node, txn
            self._answers(requests.rollback(self._txn))

    def _answers(self, request: Request) -> bool:
        try:
            run_inline(
                self._router.call_coordinator(self._node, request, Empty, timeout=PATIENCE_SECONDS)
            )
        except QuorliteError:
            return False
        return True
