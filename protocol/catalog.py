"""The catalog: who the members are, where each shard lives, and how tables are stored."""

from typing import Any

from xxhash import xxh3_64_intdigest

from quorlite.protocol.items import Item, Record


class Column(Record, frozen=True):
    affinity: str
    collation: str = "BINARY"
    # What it holds in the rows that were written before it was added.
    default: Any = None


class Table(Record, frozen=True):
    """A table as replicas store it. Columns have no names, and are only ever appended."""

    id: int
    columns: tuple[Column, ...]
    # The terms of each index, as SQL over c0, c1 and so on.
    indexes: tuple[str, ...] = ()
    revision: int = 0


def _built_in(number: int, *affinities: str) -> Table:
    return Table(number, tuple(map(Column, affinities)))


# Key and value.
KV = _built_in(1, "TEXT", "TEXT")
# The first answer to each idempotency key: the request's digest, an error's code, and the body.
ANSWERS = _built_in(2, "BLOB", "TEXT", "BLOB")
# One row: the SQL schema's revision, and the schema.
SCHEMA = _built_in(3, "INTEGER", "BLOB")
# A row in every shard of every table and view: its revision, and its encoded Table.
MARKERS = _built_in(4, "INTEGER", "BLOB")
# The highest automatic id that has been reserved for each table.
SEQUENCES = _built_in(5, "INTEGER")
BUILT_IN_TABLES = {table.id: table for table in (KV, ANSWERS, SCHEMA, MARKERS, SEQUENCES)}


class Plan(Record, frozen=True):
    """What the config files of a new cluster must agree on."""

    nodes: tuple[str, ...]
    replicas: int
    shards: int


class Catalog(Record, frozen=True):
    cluster: str
    replicas: int
    # The data directory that each member joined with. No other may vote under its name.
    directories: dict[str, str]
    council: tuple[str, ...]
    # Each shard's replicas, in the order in which transactions queue at them.
    shards: tuple[tuple[str, ...], ...]

    def item(self, table: Table, key: bytes) -> Item:
        return Item(table.id, key, xxh3_64_intdigest(key) % len(self.shards))
