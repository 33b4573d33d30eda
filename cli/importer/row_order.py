"""Puts a file's rows for a table that refers to itself in an order that its foreign keys allow."""

from collections.abc import Iterable, Iterator

import msgspec

from quorlite._blocking.parents_first import SelfReferences, parents_first
from quorlite.cli.transfer.batch_writer import Outgoing
from quorlite.cli.transfer.table_writer import Insertion, outgoing
from quorlite.nodes.sqlite import connect

# A key that many rows offer is refused as a repeat in any case.
_MOST_PARENTS = 100
_SCHEMA = """
BEGIN;
CREATE TABLE rows (number INTEGER PRIMARY KEY, line, record);
CREATE TABLE offers (link, number, PRIMARY KEY (link, number)) WITHOUT ROWID;
CREATE TABLE needs (number, link, PRIMARY KEY (number, link)) WITHOUT ROWID;
CREATE TABLE sent (line);
"""


class RowOrder:
    """Holds the rows in a temporary database, and gives them back with parents first."""

    def __init__(self, references: SelfReferences) -> None:
        self._references = references
        self._file = connect("")
        self._file.execute(_SCHEMA)

    def close(self) -> None:
        self._file.close()

    def of(self, rows: Iterable[Outgoing[Insertion]]) -> Iterator[Outgoing[Insertion]]:
        """Yield the rows. The first of a cycle brings the others with it."""
        total = 0
        for total, row in enumerate(rows, 1):
            self._hold(total - 1, row)
        for group in parents_first(total, self._parents_of):
            first, *others = members = list(map(self._take, group))
            cycle = msgspec.structs.replace(first.content, cycle=[row.content for row in others])
            yield Outgoing(first.line, sum(row.characters for row in members), cycle, len(members))

    def first_line_after(self, written: int) -> int | None:
        """Give the first line that is not among so many rows, if any later line is among them."""
        query = """
            SELECT min(line) FROM rows
            WHERE line NOT IN (SELECT line FROM sent WHERE rowid <= ?1)
              AND line < (SELECT max(line) FROM sent WHERE rowid <= ?1)
        """
        line: int | None = self._file.execute(query, [written]).get
        return line

    def _hold(self, number: int, row: Outgoing[Insertion]) -> None:
        record = row.content.columns, row.content.values
        stored = number, row.line, msgspec.msgpack.encode(record, enc_hook=str)
        self._file.execute("INSERT INTO rows VALUES (?, ?, ?)", stored)
        offers, needs = self._references.links(*record)
        self._file.executemany("INSERT INTO offers VALUES (?, ?)", [(o, number) for o in offers])
        self._file.executemany("INSERT INTO needs VALUES (?, ?)", [(number, n) for n in needs])

    def _parents_of(self, number: int) -> list[int]:
        query = "SELECT offers.number FROM needs JOIN offers USING (link) WHERE needs.number = ?"
        return [n for (n,) in self._file.execute(f"{query} LIMIT {_MOST_PARENTS}", [number])]

    def _take(self, number: int) -> Outgoing[Insertion]:
        query = "SELECT line, record FROM rows WHERE number = ?"
        line, record = self._file.execute(query, [number]).get
        self._file.execute("INSERT INTO sent VALUES (?)", [line])
        columns, values = msgspec.msgpack.decode(record)
        return outgoing(line, columns, values, None)
