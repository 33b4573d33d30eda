"""The SQL schema: the users' own DDL, and for each table how its columns and keys are stored."""

import zlib
from collections.abc import Sequence
from functools import cached_property
from hashlib import blake2b
from typing import Literal

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_intdigest

from quorlite.protocol.catalog import KV, MARKERS, Table
from quorlite.protocol.items import Item, Record, Values
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.encoding import encode
from quorlite.query.tokens import folded, quoted

GENERATED = -1
SEQUENCE_TABLE = "sqlite_sequence"
# A longer unique value is stood in for by its hash, so that unique text can have any length.
LONGEST_ENTRY_KEY = 256
ROWID_NAMES = ("rowid", "_rowid_", "oid")


class Definition(Record, frozen=True):
    """A row of sqlite_master."""

    type: str
    name: str
    table: str
    sql: str


class Field(Record, frozen=True):
    name: str
    # Its place in a stored row, or GENERATED.
    slot: int
    affinity: str
    collation: str
    not_null: bool = False


class KeyPart(Record, frozen=True):
    slot: int
    collation: str


class Unique(Record, frozen=True):
    """A unique constraint, held in a hidden table from the unique value to the row's item."""

    table: Table
    name: str
    # Plain columns. Failing those, SQL over the table's fields, with each term's collation.
    parts: tuple[KeyPart, ...]
    terms: str = ""
    collations: tuple[str, ...] = ()
    where: str = ""


# What a materialized view keeps of an expression, for each group.
Keeping = Literal["group", "count", "sum", "distinct", "order"]


class Measure(Record, frozen=True):
    keeping: Keeping
    sql: str
    collation: str


class Output(Record, frozen=True):
    """A column of a materialized view: "group", "rows", "distinct", or an aggregate's name."""

    function: str
    # Which term it shows, or of which measure it is.
    of: int


class Derivation(Record, frozen=True):
    """How a materialized view follows from its base table. Its SQL is over the fields `reads`."""

    base: int
    reads: tuple[str, ...]
    where: str
    # Those of GROUP BY, in the order of the view's key.
    terms: tuple[Measure, ...]
    measures: tuple[Measure, ...]
    outputs: tuple[Output, ...]

    def measuring_sql(self, table: str) -> str:
        """A query with a row for each that passes the filter: the terms, and then the measures."""
        columns = [measure.sql for measure in (*self.terms, *self.measures)]
        return f"SELECT {', '.join(columns) or 1} FROM {table} WHERE {self.where or 1}"


class Relation(Struct, array_like=True, frozen=True, dict=True):
    name: str
    table: Table
    shards: tuple[int, ...]
    # The declared columns, and after them the rowid if none of them is its alias.
    fields: tuple[Field, ...]
    declared: int
    rowid_slot: int | None
    # A row's key: the shard key, which is the first `shard_parts`, then the rest of its identity.
    key: tuple[KeyPart, ...]
    shard_parts: int
    uniques: tuple[Unique, ...] = ()
    # The slots that SQLite needs in order to accept a row, whatever a statement reads of it.
    required: tuple[int, ...] = ()
    # Whether it has a generated column, or an index that is partial or on an expression.
    computes: bool = False
    has_checks: bool = False
    autoincrement: bool = False
    # Only a materialized view has these. The hidden table holds what outgrows a group's row.
    derivation: Derivation | None = None
    tallies: Table | None = None

    @cached_property
    def tables(self) -> tuple[Table, ...]:
        """Its own, and the hidden ones."""
        hidden = (*(unique.table for unique in self.uniques), self.tallies)
        return (self.table, *filter(None, hidden))

    @cached_property
    def stored_fields(self) -> tuple[Field, ...]:
        return tuple(field for field in self.fields if field.slot != GENERATED)

    @cached_property
    def slots(self) -> tuple[int, ...]:
        return tuple(field.slot for field in self.stored_fields)

    @cached_property
    def by_slot(self) -> dict[int, Field]:
        return {field.slot: field for field in self.stored_fields}

    @cached_property
    def places(self) -> tuple[int | None, ...] | None:
        """Where each slot is among the fields. None if that is the slot itself, for all of them."""
        found = {f.slot: place for place, f in enumerate(self.fields) if f.slot != GENERATED}
        places = tuple(found.get(slot) for slot in range(len(self.table.columns)))
        return None if places == tuple(range(len(self.fields))) else places

    @cached_property
    def whole_loading(self) -> str:
        return self.loading(self.slots)

    def loading(self, slots: Sequence[int]) -> str:
        """SQL that adds a row with these slots to a scratch database. The others get fillers."""
        fields = [self.by_slot[slot] for slot in slots]
        values = ["?"] * len(fields)
        for field in self.stored_fields:
            if field.slot not in slots:
                fields.append(field)
                filler = "x''" if field.affinity == "BLOB" else "0"
                values.append(filler if field.not_null else "NULL")
        names = ", ".join(quoted(field.name) for field in fields)
        # A table that the statement names twice can be sent the same row twice.
        return f"INSERT OR IGNORE INTO {quoted(self.name)} ({names}) VALUES ({', '.join(values)})"

    @cached_property
    def declared_names(self) -> dict[str, Field]:
        return {folded(field.name): field for field in self.fields[: self.declared]}

    @cached_property
    def by_name(self) -> dict[str, Field]:
        """What each name means in a statement, the rowid's three included."""
        if self.rowid_slot is None:
            return self.declared_names
        return dict.fromkeys(ROWID_NAMES, self.by_slot[self.rowid_slot]) | self.declared_names

    @cached_property
    def rowid_index(self) -> Table | None:
        """The table that is keyed by the rowid. Without one, rowids cannot be chosen by hand."""
        keys = [(self.key, self.table), *((unique.parts, unique.table) for unique in self.uniques)]
        by_rowid = (t for parts, t in keys if [part.slot for part in parts] == [self.rowid_slot])
        return next(by_rowid, None)

    def shard_of(self, encoded: bytes) -> int:
        return self.shards[xxh3_64_intdigest(encoded) % len(self.shards)]

    def encode_key(self, values: Sequence[SqlValue]) -> tuple[bytes, int]:
        """The start of a key from the values of its leading parts, and its shard."""
        if self.table.id == KV.id:
            key = values[0].encode() if isinstance(values[0], str) else b""
            return key, self.shard_of(key)
        if len(self.key) == self.shard_parts == 1:
            key = encode(values[0], self.key[0].collation)
            return key, self.shard_of(key)
        parts = [encode(v, part.collation) for v, part in zip(values, self.key, strict=False)]
        return b"".join(parts), self.shard_of(b"".join(parts[: self.shard_parts]))

    def item(self, row: Values) -> Item:
        values = [row[part.slot] for part in self.key]
        key, shard = self.encode_key(values)
        if None in values and self.rowid_slot is not None and not self.derivation:
            # SQLite lets a primary key be NULL in any number of rows.
            key += encode(row[self.rowid_slot])
        return Item(self.table.id, key, shard)

    def entry(self, unique: Unique, values: Sequence[SqlValue]) -> Item | None:
        """The hidden row for a unique value. A value with a NULL conflicts with nothing."""
        if None in values:
            return None
        collations = unique.collations or [part.collation for part in unique.parts]
        key = b"".join(map(encode, values, collations))
        if len(key) > LONGEST_ENTRY_KEY:
            key = blake2b(key).digest()
        return Item(unique.table.id, key, self.shard_of(key))

    def padded(self, row: Values) -> Values:
        """A row from before the last ADD COLUMN, brought up to date."""
        if len(row) >= len(self.table.columns):
            return row
        return (*row, *(column.default for column in self.table.columns[len(row) :]))


class View(Record, frozen=True):
    name: str
    id: int
    revision: int


def marker(object_id: int, shard: int) -> Item:
    return Item(MARKERS.id, object_id.to_bytes(8), shard)


class Schema(Struct, array_like=True, frozen=True, dict=True, eq=False):
    revision: int
    definitions: tuple[Definition, ...]
    # Both by folded name.
    relations: dict[str, Relation]
    views: dict[str, View]

    @classmethod
    def initial(cls, shards: int) -> "Schema":
        fields = (Field("key", 0, "TEXT", "BINARY", True), Field("value", 1, "TEXT", "BINARY"))
        kv = Relation(
            "kv", KV, tuple(range(shards)), fields, 2, None, (KeyPart(0, "BINARY"),), 1, (), (0,)
        )
        sql = "CREATE TABLE kv (key TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID"
        return cls(0, (Definition("table", "kv", "kv", sql),), {"kv": kv}, {})

    @classmethod
    def decode(cls, stored: bytes) -> "Schema":
        return msgspec.msgpack.decode(zlib.decompress(stored), type=cls)

    def encode(self) -> bytes:
        return zlib.compress(msgspec.msgpack.encode(self), 1)

    @cached_property
    def by_id(self) -> dict[int, Relation]:
        return {relation.table.id: relation for relation in self.relations.values()}

    @cached_property
    def views_by_base(self) -> dict[int, list[Relation]]:
        """The materialized views of each table that has any."""
        views: dict[int, list[Relation]] = {}
        for relation in self.relations.values():
            if relation.derivation:
                views.setdefault(relation.derivation.base, []).append(relation)
        return views

    @cached_property
    def sql_of(self) -> dict[str, str]:
        return {folded(definition.name): definition.sql for definition in self.definitions}
