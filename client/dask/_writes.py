"""Writes each partition of a result once, however often, and however late, its task is run.

A partition has a progress key, which counts the rows that are written and changes in the same
transaction as each batch. Rows are sorted, so a count names the same rows in any attempt, and the
key holds their digest, so an attempt with other rows is caught. Each batch checks the key's
version, which lets only one of two simultaneous attempts through.

The keys are made before any task starts, and a task writes nothing without its key. Deleting them
therefore ends the write for good, even for a worker that was given up on and is still running.
"""

import hashlib
import json
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from quorlite._blocking.database import Database
from quorlite._blocking.parents_first import SelfReferences, parents_first
from quorlite._transport.router import backoff_seconds
from quorlite._wire.requests import Op
from quorlite._wire.statements import sql_op
from quorlite._wire.values import RawJSON, encode
from quorlite.dask._cluster import JobCluster
from quorlite.dask._reads import quoted
from quorlite.protocol.errors import BadRequest, Cancelled, CheckFailed, QuorliteError, TooLarge

PROGRESS_PREFIX = "quorlite/dask/"
BATCH_ROWS = 1000
BATCH_BYTES = 1_000_000
# SQLite may allow only 32,766 parameters.
BATCH_VALUES = 30_000


class TableTarget:
    """Encodes rows, and builds the op that inserts a batch of them into a table."""

    def __init__(self, table: str, columns: Sequence[str], replace: bool) -> None:
        self.batch_rows = max(1, min(BATCH_ROWS, BATCH_VALUES // len(columns)))
        self._table = table
        self._columns = columns
        self.references: SelfReferences | None = None
        verb = "REPLACE" if replace else "INSERT"
        self._head = f"{verb} INTO {quoted(table)} ({', '.join(map(quoted, columns))}) VALUES "
        self._row = f"({','.join('?' * len(columns))})"

    def check(self, db: Database) -> None:
        """Raise now if there is no such table or column, and learn if rows refer to each other."""
        db.sql(f"EXPLAIN {self._head}{self._row}", [None] * len(self._columns))
        if (references := SelfReferences(db, self._table)) and db.sql("PRAGMA foreign_keys").rows[
            0
        ][0]:
            self.references = references

    def grouped(self, rows: list[bytes]) -> list[bytes]:
        """Put parents before their children, and join the rows of each cycle by line feeds."""
        if not self.references:
            return rows
        links = [self.references.links(self._columns, json.loads(b"[%s]" % row)) for row in rows]
        offered = {link: number for number, (offers, _) in enumerate(links) for link in offers}
        groups = parents_first(len(rows), lambda n: (offered.get(link, n) for link in links[n][1]))
        return [b"\n".join(rows[number] for number in group) for group in groups]

    def encoded(self, row: Sequence[object]) -> bytes:
        values = sql_op("", dict(zip(self._columns, row, strict=True)))["params"]
        return encode(list(values.values()))[1:-1]

    def ops(self, groups: list[bytes]) -> list[Op]:
        rows, most = b"\n".join(groups).split(b"\n"), self.batch_rows
        ops = [self._insert(rows[start : start + most]) for start in range(0, len(rows), most)]
        # A cycle may be split between statements.
        deferred = {"settings": {"defer_foreign_keys": True}} if len(ops) > 1 else {}
        return [{**op, **deferred} for op in ops]

    def rows_in(self, group: bytes) -> int:
        return group.count(b"\n") + 1

    def _insert(self, rows: list[bytes]) -> Op:
        sql = self._head + ",".join([self._row] * len(rows))
        return {"op": "sql", "sql": sql, "params": RawJSON(f"[{b','.join(rows).decode()}]")}


class KeysTarget:
    """Encodes pairs of a key and a value, and builds the ops that put a batch of them."""

    batch_rows = BATCH_ROWS

    def encoded(self, pair: object) -> bytes:
        match pair:
            case (str(key), value) if key and not key.startswith(PROGRESS_PREFIX):
                # A NUL can separate the two, since JSON text never contains one.
                return encode(value) + b"\0" + encode(key)
        raise BadRequest(
            f"write_keys takes pairs of a key and a value, and {pair!r:.100} is not one. A key "
            f"is a str that is not empty and does not begin with {PROGRESS_PREFIX!r}."
        )

    def grouped(self, rows: list[bytes]) -> list[bytes]:
        return rows

    def rows_in(self, group: bytes) -> int:
        return 1

    def ops(self, rows: list[bytes]) -> list[Op]:
        pairs = (row.decode().split("\0") for row in rows)
        return [{"op": "put", "key": RawJSON(key), "value": RawJSON(value)} for value, key in pairs]


class PartitionWrite:
    """Writes the partitions of one result, and keeps each one's progress in the cluster."""

    def __init__(self, cluster: JobCluster, target: TableTarget | KeysTarget) -> None:
        self._cluster = cluster
        self._target = target
        self._prefix = f"{PROGRESS_PREFIX}{secrets.token_hex(16)}/"

    def __repr__(self) -> str:
        return f"<a write with its progress under {self._prefix}>"

    def __dask_tokenize__(self) -> str:
        return self._prefix

    @contextmanager
    def tracking_progress(self, partitions: int) -> Iterator[None]:
        """Create the progress keys, and delete them when the block ends.

        The job's own process runs the tasks inside this block.
        """
        with self._cluster.connect() as db:
            try:
                for start in range(0, partitions, BATCH_ROWS):
                    numbers = range(start, min(start + BATCH_ROWS, partitions))
                    db.atomic(self._progress(number, None, 0, 0) for number in numbers)
                yield
            except BaseException as failure:
                failure.add_note(self._abandon(db, partitions))
                raise
            # Every row is written. To raise now would have the caller write them again.
            with suppress(QuorliteError):
                db.delete_range(self._prefix)

    def apply(self, rows: Iterable[Any], number: int) -> int:
        """Write what is left of one partition, and return the number of all its rows."""
        encoded = sorted(map(self._target.encoded, rows))
        digest = hashlib.blake2b(digest_size=16)
        for row in encoded:
            digest.update(row + b"\n")
        with self._cluster.connect() as db:
            self._write(db, self._target.grouped(encoded), number, digest.hexdigest())
        return len(encoded)

    def _write(self, db: Database, groups: list[bytes], number: int, digest: str) -> None:
        """Write batches from wherever the progress key says, until every row is written."""
        most, failures = self._target.batch_rows, 0
        give_up = time.monotonic() + self._cluster.timeout
        while True:
            batch: list[bytes] = []
            try:
                version, written, rows = self._read_progress(db, number, digest)
                if written == len(groups):
                    return
                batch = _batch(groups[written : written + most])
                rows += sum(map(self._target.rows_in, batch))
                db.atomic(
                    [
                        {"op": "check", "key": self._key(number), "version": version},
                        self._progress(number, digest, written + len(batch), rows),
                        *self._target.ops(batch),
                    ]
                )
            except CheckFailed:
                pass  # Another attempt has written this batch.
            except TooLarge:
                if len(batch) <= 1:
                    raise
                most = len(batch) // 2
            except QuorliteError as failure:
                # Whether the batch went in or not, or still may, the key's version settles it.
                if not failure.retryable or time.monotonic() >= give_up:
                    raise
                failures += 1
                time.sleep(backoff_seconds(failures))
                continue
            failures, give_up = 0, time.monotonic() + self._cluster.timeout

    def _read_progress(self, db: Database, number: int, digest: str) -> tuple[int, int, int]:
        """Return the progress key's version, and how many groups and rows are written."""
        progress = db.get_item(self._key(number))
        if progress is None:
            raise Cancelled(
                f"The key {self._key(number)} is gone, so this task writes no more. Its write has "
                "ended, or the key was deleted."
            )
        if progress.value["digest"] not in (None, digest):
            raise BadRequest(
                f"Partition {number} was computed again and gave other rows than those being "
                "written. Make the computation repeatable, or store it first, as with to_parquet."
            )
        return progress.version, progress.value["groups"], progress.value["rows"]

    def _abandon(self, db: Database, partitions: int) -> str:
        """Stop the tasks that are still running, and say what was written."""
        ops = [{"op": op, "prefix": self._prefix} for op in ("scan", "delete_range")]
        try:
            progress = db.atomic(ops).results[0]["items"]
        except QuorliteError:
            return (
                "Some rows may be written, and running tasks may write more. The keys under "
                f"{self._prefix} count them; delete those to end the write."
            )
        if len(progress) < partitions:
            return "Some rows may be written, and stay. No more will be."
        rows = sum(item["value"]["rows"] for item in progress)
        return f"Rows written before this, which stay: {rows:,}. No more will be."

    def _key(self, number: int) -> str:
        return f"{self._prefix}{number}"

    def _progress(self, number: int, digest: str | None, groups: int, rows: int) -> Op:
        value = {"digest": digest, "groups": groups, "rows": rows}
        return {"op": "put", "key": self._key(number), "value": value}


def _batch(rows: list[bytes]) -> list[bytes]:
    """Return the first rows, up to about `BATCH_BYTES` of them."""
    size = 0
    for count, row in enumerate(rows, 1):
        size += len(row)
        if size >= BATCH_BYTES:
            return rows[:count]
    return rows
