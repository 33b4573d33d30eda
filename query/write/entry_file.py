"""Puts unique entries in the order of their keys, in a temporary file.

They are appended as they come, and sorted once. Keeping them in order meanwhile would rewrite
pages all over the file, and commits would wait while the kernel wrote those out.
"""

from collections.abc import Iterable, Iterator

import apsw

from quorlite.nodes.bulk_insert import insert_rows
from quorlite.protocol.items import Item

_NAME = '"quorlite entries"'
_HOLDING = "tbl, key, shard, holders_table, holder, holders_shard"

# Entries are in the order of their tables, keys and shards.
Place = tuple[int, bytes, int]
FIRST: Place = (-1, b"", 0)
# This is an entry and a row that has its value.
Holding = tuple[Item, Item]


def place_of(entry: Item) -> Place:
    return entry.table, entry.key, entry.shard


class EntryFile:
    """Lists the rows that take and give up each entry. Use it on its connection's thread."""

    def __init__(self, connection: apsw.Connection) -> None:
        self._connection = connection

    def create(self) -> None:
        self._connection.execute(f"CREATE TABLE temp.{_NAME} ({_HOLDING}, holds)")

    def note(self, changes: Iterable[tuple[Item, Item, bool]]) -> None:
        """Note whether each entry is now held by its row. The latest word on a pair counts."""
        rows = [(*place_of(entry), *place_of(row), holds) for entry, row, holds in changes]
        insert_rows(self._connection, f"temp.{_NAME}", rows)

    def following(self, after: Place = FIRST, most: int = -1) -> Iterator[Holding]:
        """Yield entries in order, each with every row that holds it. The first call sorts them."""
        self._connection.execute(
            f'CREATE INDEX IF NOT EXISTS temp."quorlite order" ON {_NAME} ({_HOLDING}, holds)'
        )
        # Beside max(), SQLite takes `holds` from the row that has the maximum.
        for row in self._connection.execute(
            f"SELECT {_HOLDING}, max(rowid) FROM temp.{_NAME} WHERE (tbl, key, shard) > (?, ?, ?) "
            f"GROUP BY {_HOLDING} HAVING holds ORDER BY {_HOLDING} LIMIT ?",
            (*after, most),
        ):
            yield Item(*row[:3]), Item(*row[3:6])

    def drop(self) -> None:
        self._connection.execute(f"DROP TABLE temp.{_NAME}")
