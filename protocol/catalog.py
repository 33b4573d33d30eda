"""Defines the catalog: who the members are, where each shard lives, and how tables are stored."""

from typing import Any

from msgspec import field
from xxhash import xxh3_64_intdigest

from quorlite.protocol.items import Item, Record


class Column(Record, frozen=True):
    """Describes a column as replicas store it."""

    affinity: str
    collation: str = "BINARY"
    # What it holds in the rows that were written before it was added.
    default: Any = None


class Table(Record, frozen=True):
    """Describes a table as replicas store it. Columns have no names, and are only ever appended."""

    id: int
    columns: tuple[Column, ...]
    # The terms of each index, as SQL over c0, c1 and so on.
    indexes: tuple[str, ...] = ()
    revision: int = 0
    # Raised by REINDEX. A replica that sees it change rebuilds its own indexes of the table.
    reindexed: int = 0
    # No schema has named it yet. If it is dropped so, no snapshot can have a use for its rows.
    staged: bool = False


def _built_in(number: int, *affinities: str) -> Table:
    return Table(number, tuple(map(Column, affinities)))


# Key and value, as SQL sees them. Replicas store a deadline after those.
KV = _built_in(1, "TEXT", "TEXT")
STORED_KV = _built_in(KV.id, "TEXT", "TEXT", "REAL", "INTEGER")
# The first answer to each idempotency key: the request's digest, an error's code, and the body.
ANSWERS = _built_in(2, "BLOB", "TEXT", "BLOB")
# One row: the SQL schema's revision, and the schema.
SCHEMA = _built_in(3, "INTEGER", "BLOB")
# A row in every shard of every table and view: its revision, and its encoded Table.
MARKERS = _built_in(4, "INTEGER", "BLOB")
# The highest automatic id that storage format 2 had reserved for each table.
SEQUENCES = _built_in(5, "INTEGER")
# The leases over keys: the ttl that each was granted, and a deadline in the same place as a key's.
KEY_LEASES = _built_in(6, "REAL", "BLOB", "REAL", "INTEGER")
BUILT_IN_TABLES = {
    table.id: table for table in (STORED_KV, ANSWERS, SCHEMA, MARKERS, SEQUENCES, KEY_LEASES)
}

# It lives wherever the council does, and holds the schema. Pinned shards are numbered above it.
COUNCIL_SHARD = 1 << 16
# It lives on every node, those that join later too.
EVERYWHERE_SHARD = COUNCIL_SHARD + (1 << 62)
# A pinned shard with this added to its number may leave its nodes, to be spread over zones.
MOVABLE = 1 << 62


class FoundingConfig(Record, frozen=True):
    """Holds what the config files of a new cluster must agree on."""

    nodes: tuple[str, ...]
    replicas: int
    shards: int
    # The zone of each node that has one.
    zones: dict[str, str] = field(default_factory=dict)


class Address(Record, frozen=True):
    """Says where a node can be reached, by clients and by its peers."""

    http: str
    peer: str


class Member(Record, frozen=True):
    """Describes one node of the cluster."""

    # The data directory that it joined with. No other may vote under its name.
    directory: str
    address: Address
    founder: bool = False
    leaving: bool = False
    # The nodes of one zone may fail together. It is empty for a node that has none.
    zone: str = ""


class ShardMap(Record, frozen=True):
    """Says which nodes hold the council and each shard."""

    council: tuple[str, ...]
    # Each shard's replicas, in the order in which transactions queue at them.
    shards: tuple[tuple[str, ...], ...]
    # The node that each bit of a pinned shard's number stands for, or "" if it has left.
    slots: tuple[str, ...]
    # Nodes that have lost their directory. What is listed for them counts as down for good.
    lost: tuple[str, ...] = ()
    # The zones for which this map was made, by node.
    zones: dict[str, str] = field(default_factory=dict)

    @property
    def nodes(self) -> list[str]:
        return [node for node in self.slots if node]


class Catalog(Record, frozen=True):
    """Describes a cluster's members and its placement of shards in one epoch."""

    cluster: str
    replicas: int
    members: dict[str, Member]
    map: ShardMap
    # During a move, a majority means one of `map` and one of this.
    target: ShardMap | None = None
    epoch: int = 0
    moves_ended: int = 0
    # The directories that will never vote again.
    replaced: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()
    # This is the setting until a schema is stored. A cluster of format 2 began without any.
    starts_with_foreign_keys: bool = False

    @property
    def shards(self) -> tuple[tuple[str, ...], ...]:
        return self.map.shards

    @property
    def staying(self) -> list[str]:
        return [name for name, member in self.members.items() if not member.leaving]

    @property
    def zones(self) -> dict[str, str]:
        """Return the zone of each member that has one."""
        return {name: member.zone for name, member in self.members.items() if member.zone}

    def admits(self, name: str, directory: str) -> bool:
        return name in self.members and self.members[name].directory == directory

    def item(self, table: Table, key: bytes) -> Item:
        return Item(table.id, key, xxh3_64_intdigest(key) % len(self.map.shards))
