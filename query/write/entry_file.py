"""Keeps unique entries in a temporary file, in the order of their keys."""

from collections.abc import Iterable, Mapping

from quorlite.nodes.bulk_insert import in_one_transaction, insert_rows
from quorlite.protocol.items import Item, Values, Write
from quorlite.query.scratch.spilling import SpillDatabase

_ENTRIES = 'temp."quorlite entries"'
_ITEM = "(tbl, key, shard)"
CACHE_KIB = 32 * 1024

# Entries are in the order of their tables, keys and shards.
Place = tuple[int, bytes, int]
FIRST: Place = (-1, b"", 0)


def place_of(entry: Item) -> Place:
    return entry.table, entry.key, entry.shard


class EntryFile:
    """Maps entries to the one row that holds each. Its work is done on a worker's thread."""

    def __init__(self, scratch: SpillDatabase) -> None:
        self._scratch = scratch
        self._connection = scratch.connection
        scratch.defer(self._create)

    async def read(self, entries: Iterable[Item]) -> dict[Item, Values | None]:
        found: dict[Item, Values | None] = dict.fromkeys(entries)
        query = f"SELECT * FROM {_ENTRIES} WHERE {_ITEM} = (?, ?, ?)"

        def look_up() -> list[Write]:
            with in_one_transaction(self._connection):
                return _as_writes(self._connection.executemany(query, map(place_of, found)))

        return found | {write.item: write.values for write in await self._scratch.run(look_up)}

    async def write(self, entries: Mapping[Item, Values | None]) -> None:
        def store() -> None:
            held = [(*place_of(entry), *values) for entry, values in entries.items() if values]
            gone = [place_of(entry) for entry, values in entries.items() if not values]
            with in_one_transaction(self._connection):
                insert_rows(self._connection, _ENTRIES, held, "REPLACE")
                self._connection.executemany(
                    f"DELETE FROM {_ENTRIES} WHERE {_ITEM} = (?, ?, ?)", gone
                )

        await self._scratch.run(store)

    async def following(self, after: Place, most: int) -> list[Write]:
        query = f"SELECT * FROM {_ENTRIES} WHERE {_ITEM} > (?, ?, ?) ORDER BY 1, 2, 3 LIMIT ?"
        execute = self._connection.execute
        return await self._scratch.run(lambda: _as_writes(execute(query, (*after, most))))

    def _create(self) -> None:
        # Nothing is ever rolled back, since a failure ends the file's use.
        self._connection.execute(
            f"PRAGMA temp.journal_mode = OFF; PRAGMA temp.cache_size = -{CACHE_KIB};"
            f"CREATE TABLE {_ENTRIES} (tbl, key, shard, holder, holders_shard, "
            f"PRIMARY KEY {_ITEM}) WITHOUT ROWID"
        ).fetchall()


def _as_writes(rows: Iterable[Values]) -> list[Write]:
    return [Write(Item(*row[:3]), row[3:]) for row in rows]
