"""The catalog: who the members are, where each shard lives, and which tables exist."""

from xxhash import xxh3_64_intdigest

from quorlite.protocol.items import Item, Record


class Column(Record, frozen=True):
    name: str
    type: str


class Table(Record, frozen=True):
    id: int
    name: str
    columns: tuple[Column, ...]


KV = Table(1, "kv", (Column("key", "TEXT"), Column("value", "TEXT")))
# The first answer to each idempotency key: the results, or an error's code and message.
ANSWERS = Table(
    2, "answers", (Column("request", "BLOB"), Column("error", "TEXT"), Column("body", "BLOB"))
)
BUILT_IN_TABLES = (KV, ANSWERS)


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
    tables: tuple[Table, ...] = BUILT_IN_TABLES

    def item(self, table: Table, key: bytes) -> Item:
        return Item(table.id, key, xxh3_64_intdigest(key) % len(self.shards))
