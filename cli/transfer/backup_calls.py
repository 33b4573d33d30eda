"""Sends the requests of a backup, an export and a restore, for which the client has no methods."""

import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar
from urllib.parse import quote, urlencode

import msgspec
from msgspec import Raw

import quorlite
from quorlite._blocking.database import send_request
from quorlite._blocking.hold import SnapshotHold
from quorlite._wire import requests
from quorlite._wire.exchange import Request
from quorlite._wire.values import encode
from quorlite.cli.common.failure import Failure
from quorlite.protocol.answers import Empty
from quorlite.protocol.answers.bulk import Manifest, RowsPage
from quorlite.protocol.answers.cluster import ForeignKeysSet
from quorlite.protocol.deadlines import TTL_SLOT
from quorlite.protocol.sql_values import SqlValue, from_json

Shape = TypeVar("Shape")


class BackupCalls:
    """Calls the backup and restore routes through a client's connections."""

    def __init__(self, db: quorlite.Database) -> None:
        self._db = db

    def manifest(self, version: int) -> Manifest:
        answer = self._call(Request("GET", f"/v1/backup/manifest?version={version}"), Raw)
        try:
            return msgspec.json.decode(answer, type=Manifest)
        except msgspec.ValidationError:
            # This version would leave out of the backup whatever it does not know.
            raise Failure("The cluster runs a newer Quorlite; back it up with that.") from None

    def pages(self, version: int, table: str, database: str = "") -> Iterator[list[list[SqlValue]]]:
        """Yield a table's rows a page at a time. A key that expires ends with its `Lifetime`.

        Any node can give any page, so the loss of one does not end the backup.
        """
        cursor: str | None = ""
        while cursor is not None:
            query = urlencode(
                {"version": version, "table": table, "database": database, "cursor": cursor},
                quote_via=quote,
            )
            page = self._call(Request("GET", f"/v1/backup/rows?{query}"), RowsPage)
            for row in page.rows if table == "kv" else ():
                if len(row) > TTL_SLOT:
                    row.append(time.time())
            yield [
                list(map(from_json, row)) if dict in map(type, row) else row for row in page.rows
            ]
            cursor = page.cursor

    def raise_clock(self, version: int) -> None:
        self._call(Request("POST", "/v1/restore/clock", encode({"version": version})), Empty)

    def raise_ids(self, table: str, highest_id: int, database: str | None = None) -> None:
        """Raise a table's automatic ids, by default in the database that the client uses."""
        chosen = database or self._db._core._connection.settings.get("database", "")
        body = encode({"table": table, "database": chosen, "highest_id": highest_id})
        self._call(Request("POST", "/v1/restore/ids", body), Empty)

    def set_foreign_keys(self, on: bool) -> list[str]:
        """Change the cluster's setting, and return the cascades that will now run."""
        body = encode({"foreign_keys": on})
        return self._call(Request("POST", "/v1/cluster/set", body), ForeignKeysSet).cascades

    def commit(self, statements: Iterable[requests.Op]) -> None:
        """Commit statements that store rows and definitions exactly as they are given."""
        ops = self._db._core._connection.attach(list(statements))
        self._call(requests.atomic(ops, None)._replace(target="/v1/restore/rows"), Empty)

    def _call(self, request: Request, shape: type[Shape]) -> Shape:
        return send_request(self._db, request, shape)


def connect_to(url: str | None, database: str | None) -> quorlite.Database:
    """Connect to a cluster, with one of its other databases as `main` if that is named."""
    db = quorlite.connect(url)
    if database:
        db._core._connection.settings = {"database": database}
    return db


@contextmanager
def held_snapshot(url: str | None) -> Iterator[tuple[BackupCalls, Manifest]]:
    """Take a snapshot, whose history the cluster keeps until the block ends."""
    with ExitStack() as cleanup:
        calls = BackupCalls(cleanup.enter_context(quorlite.connect(url)))
        hold = SnapshotHold(cleanup.enter_context(quorlite.connect(url)))
        cleanup.callback(hold.release)
        yield calls, calls.manifest(hold.version)
