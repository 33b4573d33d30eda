"""Holds the keys of a dumped export in a temporary database until their ttls have been read.

A dump has the ttls after the keys. A key that was written at once would be seen although it has
expired, and would stay for ever if the dump then broke off.
"""

from collections.abc import Iterator
from contextlib import closing

import apsw

from quorlite._blocking.session import SqlSession
from quorlite._transport.blocking import run_inline
from quorlite._wire.answers import Results
from quorlite.cli.common.terminal import quoted
from quorlite.cli.formats.rows import BadFile
from quorlite.cli.shell.splitter import ScriptEntry
from quorlite.cli.transfer.batch_writer import batches
from quorlite.cli.transfer.lifetimes import Countdown, Lifetime, table_definition
from quorlite.cli.transfer.sqlite_files import REFUSALS, reason_for
from quorlite.cli.transfer.table_writer import BATCH_ROWS, insertion_ops, outgoing
from quorlite.nodes.sqlite import connect
from quorlite.protocol.answers import Empty
from quorlite.query.schema.model import KV_DEFINITION


class HeldRows:
    """Holds a dump's INSERTs by table, in memory that does not grow with them."""

    def __init__(self) -> None:
        self._file = connect("")
        self._file.execute("BEGIN; CREATE TABLE held (name, text, line, position)")

    def close(self) -> None:
        self._file.close()

    def add(self, table: str, entry: ScriptEntry) -> None:
        row = table, entry.text, entry.line, entry.column
        self._file.execute("INSERT INTO held VALUES (?, ?, ?, ?)", row)

    def has(self, table: str) -> bool:
        return bool(self._file.execute("SELECT 1 FROM held WHERE name = ? LIMIT 1", [table]).get)

    def entries(self, table: str) -> Iterator[ScriptEntry]:
        query = "SELECT text, line, position FROM held WHERE name = ? ORDER BY rowid"
        return (ScriptEntry(*row) for row in self._file.execute(query, [table]))


def load_keys(held: HeldRows, ttls: str, session: SqlSession, countdown: Countdown) -> None:
    """Write each held key with what is left of its ttl, and leave out those that have expired."""
    with closing(connect("")) as file:
        file.execute(f"BEGIN; {KV_DEFINITION}; {table_definition(ttls)}")
        line = 0
        for table in ("kv", ttls):
            for entry in held.entries(table):
                line = entry.line
                _evaluate(file, entry)
        unusable = "typeof(ttl) <> 'real' OR typeof(ttl_at) <> 'real'"
        for [key] in file.execute(f"SELECT key FROM {ttls} WHERE {unusable} LIMIT 1"):
            raise BadFile(line, f"the ttl of the key {quoted(str(key))} is not a number.")
        joined = file.execute(f"SELECT * FROM kv LEFT JOIN {ttls} USING (key)")
        keys = (
            outgoing(
                line, ("key", "value"), row[:2], None if row[2] is None else Lifetime(*row[2:])
            )
            for row in joined
        )
        for batch in batches(keys, BATCH_ROWS):
            inserts, puts, expired = insertion_ops("kv", [key.content for key in batch], countdown)
            if inserts and session.transaction:
                session.run(inserts)
                # The client has no call for several puts in an open transaction.
                run_inline(session.transaction._core._send(puts, Results[Empty]))
            elif inserts:
                session.database.atomic([*inserts, *puts])
            countdown.left_out += expired


def _evaluate(file: apsw.Connection, entry: ScriptEntry) -> None:
    """Run an INSERT in SQLite to get its values, since a dump spells some text with functions."""
    try:
        file.execute(entry.text).fetchall()
    except (*REFUSALS, apsw.BindingsError, ValueError) as error:
        raise BadFile(entry.line, f"{reason_for(error)}.") from None
