"""Holds one query's state on a node that runs its fragments. This code runs on a worker thread.

A table is read as of the query's version: its current rows that are no newer, and for each item
that has been written since, the row that the history holds. The second part is usually
empty and then left out, and the first is read through the table's indexes.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import apsw
import msgspec

from quorlite.nodes.bulk_insert import insert_rows
from quorlite.nodes.history import replaced_since
from quorlite.nodes.sqlite import define
from quorlite.protocol import limits
from quorlite.protocol.fragments import Form, Fragment, FragmentInput, TableRead
from quorlite.protocol.runtime import Workers
from quorlite.protocol.spool import Spool
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.planner.bloom import bloom_test
from quorlite.query.planner.chunks import pack, unpack
from quorlite.query.scratch.worker import Description, Worker

# After more input than this, the connection is closed, which frees its temporary file.
REUSABLE_BYTES = 1 * limits.MIB


class Output:
    """Holds a fragment's output until it is pulled, on disk unless it is small."""

    def __init__(self) -> None:
        self.rows = 0
        self.spool = Spool(memory_bytes=2 * limits.CHUNK_BYTES)
        # These are the places in the spool of each part's chunks.
        self._parts: defaultdict[int, list[int]] = defaultdict(list)

    def add(self, part: int, rows: int, chunk: bytes) -> None:
        if len(chunk) > limits.MESSAGE_BYTES - limits.MIB:
            raise OverflowError("a row is too long to send")
        self.rows += rows
        self._parts[part].append(len(self.spool))
        self.spool.append(chunk)

    def chunk(self, part: int, number: int) -> tuple[bytes, bool]:
        """Return one chunk of a part, and whether it is the part's last."""
        places = self._parts[part]
        if number >= len(places):
            return b"", True
        return self.spool[places[number]], number + 1 == len(places)


class Workspace(Worker):
    """Runs a query's fragments on a read connection to the replica, and holds their inputs."""

    def __init__(self, reader: apsw.Connection, workers: Workers, at: int) -> None:
        super().__init__(reader, workers)
        self.outputs: dict[int, Output] = {}
        self.received: set[int] = set()
        self._at = at
        # Once SQLite has compiled the latest fragment, any error is about its rows.
        self.compiled = True
        self._input_tables: list[str] = []
        self._input_bytes = 0
        self._filters: defaultdict[int, list[bytes]] = defaultdict(list)

    def receive(self, given: FragmentInput, chunk: bytes) -> None:
        """Store a chunk of a fragment's input, in a temporary table or as a Bloom filter."""
        self._input_bytes += len(chunk)
        if given.form is Form.BLOOM:
            self._filters[given.step] += [chunk] if chunk else []
            return
        table = f"temp.s{given.step}"
        self.execute("BEGIN")
        if table not in self._input_tables:
            self.execute(f"CREATE TABLE {table} ({given.columns})")
            self._input_tables.append(table)
            if given.index:
                self.execute(f"CREATE INDEX {table}_index ON s{given.step} ({given.index})")
        if chunk:
            insert_rows(self.connection, table, unpack(given.form, chunk))
        self.execute("COMMIT")

    def evaluate(
        self, fragments: list[Fragment], parameters: dict[str, Any], clock: Callable[[], float]
    ) -> list[float]:
        """Spool each fragment's output, and give the seconds that each took."""
        seconds = []
        # The histories and the tables must be read in one transaction.
        self.execute("BEGIN")
        for fragment in fragments:
            started = clock()
            self._define_functions(fragment)
            self.compiled = False
            viewed = (read for read in fragment.reads if read.slots is not None)
            views = ", ".join(_view(read, self._has_changed(read.table)) for read in viewed)
            sql = f"WITH {views} {fragment.sql}" if views else fragment.sql
            output = self.outputs[fragment.step] = Output()
            rows = self.execute(sql, parameters | {"at": self._at}, self._note_compiled)
            for packed in pack(fragment, rows):
                output.add(*packed)
            seconds.append(clock() - started)
        self.execute("COMMIT")
        return seconds

    def reset(self) -> bool:
        """Free everything, and say whether the connection can serve another query."""
        for output in self.outputs.values():
            output.spool.close()
        if self.stopped or self.connection.in_transaction or self._input_bytes > REUSABLE_BYTES:
            return False
        for table in self._input_tables:
            self.execute(f"DROP TABLE {table}")
        return True

    def _has_changed(self, table: int) -> bool:
        query = f"{replaced_since(table, '1', '?1')} LIMIT 1"
        return bool(list(self.execute(query, (self._at,))))

    def _note_compiled(self, _: Description) -> bool:
        self.compiled = True
        return True

    def _define_functions(self, fragment: Fragment) -> None:
        for given in fragment.inputs:
            if given.step in self._filters:
                test = bloom_test(self._filters.pop(given.step))
                define(self.connection, f"s{given.step}", test, 2, deterministic=True)
        if "width(" in fragment.sql:
            define(self.connection, "width", _width, 1)


def _width(value: SqlValue) -> int:
    return len(msgspec.msgpack.encode(value))


def _in_mask(shards: tuple[int, ...]) -> str | None:
    """Return a bit test for membership in these shards, if a mask can hold them.

    A long IN searches a tree for every row, which adds a fifth to a scan.
    """
    if len(shards) <= 2 or max(shards) >= 64:
        return None
    return f"1 << shard & {sum(1 << shard for shard in shards):#x}"


def _view(read: TableRead, changed: bool) -> str:
    """Return the common table expressions by which a fragment reads a table as of `:at`."""
    columns = ", ".join(f"c{slot} AS c{read.reference}_{slot}" for slot in read.slots or ()) or "1"
    shards = ", ".join(map(str, read.shards))
    table = read.table
    wanted = _in_mask(read.shards) or f"+shard IN ({shards})"
    sql = f"SELECT {columns} FROM rows_{table} WHERE {wanted} AND live AND version <= :at"
    view = f"u{read.reference}"
    if not changed:
        return f"{view} AS NOT MATERIALIZED ({sql})"
    # A join would otherwise go through the later writes again for each of its outer rows.
    return (
        f"{view}_past AS MATERIALIZED ({replaced_since(table, columns, ':at')} AND {wanted}), "
        f"{view} AS NOT MATERIALIZED ({sql} UNION ALL SELECT * FROM {view}_past)"
    )
