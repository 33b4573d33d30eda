"""Defines the SQL schema: the users' own DDL, and how each table's columns and keys are stored.

A slot is a column's place in a stored row. It never changes and is never reused, so a change of
schema rewrites no rows.
"""

import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from hashlib import blake2b
from itertools import repeat
from operator import itemgetter
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from quorlite.nodes import sqlite
from quorlite.nodes.orderings import slots_of
from quorlite.protocol.catalog import COUNCIL_SHARD, KV, MARKERS, SCHEMA, Table
from quorlite.protocol.items import Item, Ordering, Record, Term, Values
from quorlite.protocol.key_encoding import encode
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.parse.tokens import folded, quoted

GENERATED = -1
SEQUENCE_TABLE = "sqlite_sequence"
KV_DEFINITION = "CREATE TABLE kv (key TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID"
# A longer unique value is stood in for by its hash, so that unique text can have any length.
LONGEST_ENTRY_KEY = 256
ROWID_NAMES = ("rowid", "_rowid_", "oid")
# This stands for a collation that this SQLite lacks. Any comparison under it fails.
DISABLED_COLLATION = sqlite.DISABLED.upper()
# This function of scratch databases fails as a constraint does, with the message that it is given.
REFUSE = "quorlite_refuse"


class Definition(Record, frozen=True):
    """Holds one row of sqlite_master."""

    type: str
    name: str
    table: str
    sql: str


class Field(Record, frozen=True):
    """Describes one column of a table as SQL sees it."""

    name: str
    # This is its place in a stored row, or GENERATED.
    slot: int
    affinity: str
    collation: str
    not_null: bool = False
    # Only a generated column has an expression.
    expression: str = ""

    @property
    def is_portable(self) -> bool:
        """Say whether replicas have its values, and compare them as the user's table does."""
        return self.slot != GENERATED and self.collation != DISABLED_COLLATION

    @property
    def is_disabled(self) -> bool:
        """Say whether it is generated, by an expression that this SQLite cannot work out."""
        return self.expression.startswith(f"{sqlite.DISABLED}(")


class KeyPart(Record, frozen=True):
    """Names one column of a key, and the collation that the key compares it by."""

    slot: int
    collation: str


class Unique(Record, frozen=True):
    """Describes a unique constraint. Its hidden table maps each value to the rows that hold it."""

    table: Table
    name: str
    # It has `parts` if it is on plain columns. Otherwise `terms` is SQL over the table's fields.
    parts: tuple[KeyPart, ...]
    terms: str = ""
    collations: tuple[str, ...] = ()
    where: str = ""


class Index(Record, frozen=True):
    """Describes an order in which a table's rows can be read."""

    name: str
    # The keys of `kv` need none.
    ordering: Ordering | None
    # This has the SQL of each of its own terms. The ordering goes on with the row's identity.
    spelled: tuple[str, ...]
    unique: bool
    where: str = ""

    @property
    def terms(self) -> tuple[Term, ...]:
        return self.ordering.terms if self.ordering else (Term(0, "BINARY"),)


ROW_ORDER = "rowid"
KV_ORDER = Index("key", None, ('"key"',), unique=True)


# This says what a materialized view keeps of an expression, for each group.
Keeping = Literal["group", "count", "sum", "distinct", "order"]


class Measure(Record, frozen=True):
    """Describes an expression that a materialized view computes for each row of its base table."""

    keeping: Keeping
    sql: str
    collation: str


class Output(Record, frozen=True):
    """Describes a column of a materialized view."""

    # This is "group", "rows", "distinct", or an aggregate's name.
    function: str
    # This is the place of the term that it shows, or of the measure that it aggregates.
    of: int


class Derivation(Record, frozen=True):
    """Says how a materialized view follows from its base table, by SQL over the fields `reads`."""

    base: int
    reads: tuple[str, ...]
    where: str
    # These are the terms of GROUP BY, in the order of the view's key.
    terms: tuple[Measure, ...]
    measures: tuple[Measure, ...]
    outputs: tuple[Output, ...]

    def measuring_sql(self, table: str) -> str:
        """Return a query that gives the terms and measures of each row that passes the filter."""
        columns = [measure.sql for measure in (*self.terms, *self.measures)]
        return f"SELECT {', '.join(columns) or 1} FROM {table} WHERE {self.where or 1}"


class Numbering(Record, frozen=True):
    """Says where a table's automatic ids come from. Writes to `sqlite_sequence` change it."""

    # This is one of the council's counters, or None for the one that is named by the table's id.
    counter: int | None = None
    # Ids start above this.
    floor: int | None = None


class Relation(Struct, array_like=True, frozen=True, dict=True):
    """Describes a table or a materialized view: its columns, its keys and its shards."""

    name: str
    table: Table
    shards: tuple[int, ...]
    # The declared columns come first, and then the rowid if none of them is its alias.
    fields: tuple[Field, ...]
    declared: int
    rowid_slot: int | None
    # A row's key is its shard key, which is the first `shard_parts`, then the rest of its identity.
    key: tuple[KeyPart, ...]
    shard_parts: int
    uniques: tuple[Unique, ...] = ()
    # SQLite needs these slots in order to accept a row, whatever a statement reads of it.
    required: tuple[int, ...] = ()
    # This is true if it has a generated column, or an index that is partial or on an expression.
    computes: bool = False
    has_checks: bool = False
    autoincrement: bool = False
    # Only a materialized view has these. The hidden table holds what outgrows a group's row.
    derivation: Derivation | None = None
    tallies: Table | None = None
    # This build of SQLite computes its unique entries and its materialized views, and is
    # `rebuilding` until it has reached every row. REINDEX blanks the build. A view goes by its base
    # table's.
    built_by: str = ""
    rebuilding: bool = False
    # This says why a materialized view cannot be worked out, if it cannot.
    disabled: str = ""
    # The table's own order comes first. None means that it was defined before they were recorded.
    indexes: tuple[Index, ...] | None = None
    # If it was given placement options, this names those that were not given as DEFAULT.
    stated: tuple[str, ...] | None = None
    # None means that storage format 2 defined it, and reserved its ids in blocks.
    numbering: Numbering | None = None
    # If it has been written again whole, this is the id of the storage that it was created with.
    first_id: int | None = None

    @cached_property
    def counter(self) -> int:
        """Return the number of the council's counter that gives its automatic ids."""
        return (self.numbering and self.numbering.counter) or self.table.id

    @property
    def is_built(self) -> bool:
        """Say whether its derived data is whole, and is what this SQLite would compute."""
        return self.built_by == sqlite.BUILD and not self.rebuilding

    @property
    def is_being_built(self) -> bool:
        """Say whether this SQLite's rebuild of it has begun, and not ended."""
        return self.built_by == sqlite.BUILD and self.rebuilding

    @cached_property
    def searchable(self) -> tuple[Index, ...]:
        """Return the indexes by which ranges of it can be read and locked."""
        return self.indexes or (KV_ORDER,) * (self.table.id == KV.id)

    @cached_property
    def indexed_slots(self) -> frozenset[int]:
        orderings = filter(None, (index.ordering for index in self.searchable))
        return frozenset(slot for ordering in orderings for slot in slots_of(ordering))

    @cached_property
    def tables(self) -> tuple[Table, ...]:
        """Return the relation's own stored table, and then its hidden ones."""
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
        """Return each slot's place among the stored fields, or None if each is in its own place."""
        found = {slot: place for place, slot in enumerate(self.slots)}
        places = tuple(found.get(slot) for slot in range(len(self.table.columns)))
        return None if places == tuple(range(len(self.slots))) else places

    @cached_property
    def has_hidden_rowid(self) -> bool:
        return len(self.fields) > self.declared

    @cached_property
    def identity(self) -> tuple[int, ...]:
        """Return the slots that tell any two stored rows apart, whatever constraints they break."""
        if self.has_hidden_rowid:
            return (self.fields[-1].slot,)
        return tuple(dict.fromkeys(part.slot for part in self.key))

    @cached_property
    def key_slots(self) -> tuple[int, ...]:
        """Return the slots that decide a row's item, its unique entries and its rowid."""
        if self.computes:
            return self.slots
        parts = (*self.key, *(part for unique in self.uniques for part in unique.parts))
        rowid = () if self.rowid_slot is None else (self.rowid_slot,)
        return tuple(dict.fromkeys((*(part.slot for part in parts), *rowid)))

    def has_same_keys(self, old: Values, new: Values) -> bool:
        """Say whether an update is sure to have left a row its item, its entries and its rowid."""
        # An expression can tell 1 from 1.0.
        return not self.computes and self._keys_in(old) == self._keys_in(new)

    @cached_property
    def _keys_in(self) -> Callable[[Values], object]:
        return itemgetter(*self.key_slots)

    @cached_property
    def _collations(self) -> list[str]:
        return [part.collation for part in self.key]

    @cached_property
    def uniques_in_key(self) -> list[Unique]:
        """Return the unique constraints whose columns are all in the rows' key.

        The primary key is the first of them, if the shard key keeps it from being the rows' own
        key.
        """
        return [u for u in self.uniques if u.parts and set(u.parts) <= set(self.key)]

    @cached_property
    def disabled_keys(self) -> list[tuple[KeyPart, ...]]:
        """Return the primary key and unique constraints whose collation this SQLite lacks."""
        keys = [unique.parts for unique in self.uniques] + [self.key] * (not self.uniques_in_key)
        return [key for key in keys if any(part.collation == DISABLED_COLLATION for part in key)]

    @cached_property
    def load_all_sql(self) -> str:
        return self.load_sql(self.slots)

    def load_sql(self, slots: Sequence[int]) -> str:
        """Return SQL that adds a row with these slots to a scratch database. Others get fillers."""
        fields = [self.by_slot[slot] for slot in slots]
        values = ["?"] * len(fields)
        for field in self.stored_fields:
            if field.slot not in slots:
                fields.append(field)
                filler = "x''" if field.affinity == "BLOB" else "0"
                values.append(filler if field.not_null else "NULL")
        names = ", ".join(quoted(field.name) for field in fields)
        # A table that the statement names twice can be sent the same row twice. Only a unique
        # constraint that is not the rows' own key can put a different row in the way.
        action = "NOTHING"
        if self.uniques:
            identity = [quoted(self.by_slot[slot].name) for slot in self.identity]
            differs = " OR ".join(f"held.{c} COLLATE BINARY IS NOT excluded.{c}" for c in identity)
            action = (
                f"UPDATE SET {identity[0]} = {REFUSE}(typeof(held.{identity[0]})) WHERE {differs}"
            )
        return (
            f"INSERT OR ABORT INTO main.{quoted(self.name)} AS held ({names}) "
            f"VALUES ({', '.join(values)}) ON CONFLICT DO {action}"
        )

    @cached_property
    def declared_names(self) -> dict[str, Field]:
        return {folded(field.name): field for field in self.fields[: self.declared]}

    @cached_property
    def by_name(self) -> dict[str, Field]:
        """Return the field that each name means in a statement, with the rowid's three names."""
        if self.rowid_slot is None:
            return self.declared_names
        return dict.fromkeys(ROWID_NAMES, self.by_slot[self.rowid_slot]) | self.declared_names

    @cached_property
    def rowid_index(self) -> Table | None:
        """Return the table that is keyed by the rowid. It is added when a user first sets one."""
        keys = [(self.key, self.table), *((unique.parts, unique.table) for unique in self.uniques)]
        by_rowid = (t for parts, t in keys if [part.slot for part in parts] == [self.rowid_slot])
        return next(by_rowid, None)

    def shard_of(self, encoded: bytes) -> int:
        return self.shards[xxh3_64_intdigest(encoded) % len(self.shards)]

    def encode_key(self, values: Sequence[SqlValue]) -> tuple[bytes, int]:
        """Return the start of a key from the values of its leading parts, and its shard."""
        if self.table.id == KV.id:
            key = values[0].encode() if isinstance(values[0], str) else b""
            return key, self.shard_of(key)
        parts = list(map(encode, values, self._collations))
        return b"".join(parts), self.shard_of(b"".join(parts[: self.shard_parts]))

    def item(self, row: Values) -> Item:
        """Return the item that a row is stored as."""
        values = [row[part.slot] for part in self.key]
        key, shard = self.encode_key(values)
        if None in values and self.rowid_slot is not None and not self.derivation:
            # SQLite lets a primary key be NULL in any number of rows.
            key += encode(row[self.rowid_slot])
        return Item(self.table.id, key, shard)

    def items_of(self, rows: Sequence[Values]) -> list[Item]:
        """Do as `item` does for many rows, a column at a time."""
        columns = [[row[part.slot] for row in rows] for part in self.key]
        if self.table.id == KV.id or not self.shard_parts or any(None in c for c in columns):
            return list(map(self.item, rows))
        parts = [
            list(map(encode, column, repeat(part.collation)))
            for column, part in zip(columns, self.key, strict=True)
        ]
        shards, hashes = self.shards, map(xxh3_64_intdigest, _joined(parts[: self.shard_parts]))
        placed = [shards[each % len(shards)] for each in hashes]
        return list(map(Item, repeat(self.table.id), _joined(parts), placed))

    def entry(self, unique: Unique, values: Sequence[SqlValue]) -> Item | None:
        """Return the item of a unique value's entry, or None for a value that has a NULL.

        Such a value conflicts with nothing.
        """
        if None in values:
            return None
        collations = unique.collations or [part.collation for part in unique.parts]
        key = b"".join(map(encode, values, collations))
        if len(key) > LONGEST_ENTRY_KEY:
            key = blake2b(key).digest()
        return Item(unique.table.id, key, self.shard_of(key))

    def in_slots(self, values: Values) -> Values:
        """Give a row as replicas store it, from the values of its stored fields."""
        if self.places is None:
            return values
        return tuple(None if place is None else values[place] for place in self.places)

    def padded(self, row: Values) -> Values:
        """Return a stored row with the defaults of any columns that were added after it."""
        if len(row) >= len(self.table.columns):
            return row
        return (*row, *(column.default for column in self.table.columns[len(row) :]))


def _joined(parts: list[list[bytes]]) -> Iterable[bytes]:
    return parts[0] if len(parts) == 1 else map(b"".join, zip(*parts, strict=True))


class View(Record, frozen=True):
    """Identifies an ordinary view. Its id and revision are those of its marker."""

    name: str
    id: int
    revision: int


def marker(object_id: int, shard: int) -> Item:
    """Return the item that holds a table's or a view's revision in one shard.

    A statement reads one along with its rows, to find out whether its cached schema is stale.
    """
    return Item(MARKERS.id, object_id.to_bytes(8), shard)


def rewriting_item(table: int) -> Item:
    """Return the item whose version is that at which a stored table took the place of another.

    Rows that were staged have lower versions, at which nobody could yet read them.
    """
    return Item(SCHEMA.id, b"rewritten " + table.to_bytes(8), COUNCIL_SHARD)


class Schema(Struct, array_like=True, frozen=True, dict=True, eq=False):
    """Holds one revision of the whole schema, which is stored as a single row."""

    revision: int
    definitions: tuple[Definition, ...]
    # Both of these are keyed by folded name.
    relations: dict[str, Relation]
    views: dict[str, View]
    # This build of SQLite is known to accept every definition.
    accepted_by: str = ""
    # Foreign keys are enforced for connections that have not chosen. Format 2 had no such setting.
    foreign_keys: bool = False
    user_version: int = 0
    application_id: int = 0
    # These are the cluster's other databases, which a connection can attach, with their names.
    attached: tuple[tuple[str, "Schema"], ...] = ()
    # The last AUTOINCREMENT table has once been dropped, which leaves sqlite_sequence behind.
    keeps_sequence_table: bool = False

    @classmethod
    def initial(cls, shards: int, foreign_keys: bool = True) -> "Schema":
        """Return the schema of a new cluster, which has only the table `kv`."""
        fields = (Field("key", 0, "TEXT", "BINARY", True), Field("value", 1, "TEXT", "BINARY"))
        kv = Relation(
            name="kv",
            table=KV,
            shards=tuple(range(shards)),
            fields=fields,
            declared=2,
            rowid_slot=None,
            key=(KeyPart(0, "BINARY"),),
            shard_parts=1,
            uniques=(),
            required=(0,),
        )
        definitions = (Definition("table", "kv", "kv", KV_DEFINITION),)
        return cls(0, definitions, {"kv": kv}, {}, foreign_keys=foreign_keys)

    @classmethod
    def decode(cls, stored: bytes) -> "Schema":
        return msgspec.msgpack.decode(zlib.decompress(stored), type=cls)

    def encode(self) -> bytes:
        return zlib.compress(msgspec.msgpack.encode(replace(self, accepted_by=sqlite.BUILD)), 1)

    @cached_property
    def by_id(self) -> dict[int, Relation]:
        return {relation.table.id: relation for relation in self.relations.values()}

    @cached_property
    def counters(self) -> set[int]:
        return {r.counter for each in self.databases.values() for r in each.relations.values()}

    @property
    def databases(self) -> dict[str, "Schema"]:
        """Return this schema under the empty name, and the other databases' under theirs."""
        return {"": self, **dict(self.attached)}

    @cached_property
    def shards_by_table(self) -> dict[int, Sequence[int]]:
        """Return the shards of every stored table, hidden or not, by its id."""
        return {t.id: each.shards for each in self.relations.values() for t in each.tables}

    @cached_property
    def views_by_base(self) -> dict[int, list[Relation]]:
        """Return the materialized views of each table that has any, by the table's id."""
        views: dict[int, list[Relation]] = {}
        for relation in self.relations.values():
            if relation.derivation:
                views.setdefault(relation.derivation.base, []).append(relation)
        return views

    def base_of(self, relation: Relation) -> Relation:
        """Give a materialized view's base table, or any other table itself."""
        return self.by_id[relation.derivation.base] if relation.derivation else relation

    def working_views(self, base: Relation) -> list[Relation]:
        """Give the materialized views that a write to this table keeps up."""
        return [view for view in self.views_by_base.get(base.table.id, ()) if not view.disabled]

    def has_derived_data(self, relation: Relation) -> bool:
        return bool(relation.uniques) or relation.table.id in self.views_by_base

    @cached_property
    def stale(self) -> dict[int, Relation]:
        """Return the tables whose derived data must be rebuilt before anything uses it."""
        return {
            table: relation
            for table, relation in self.by_id.items()
            if relation.rebuilding or (self.has_derived_data(relation) and not relation.is_built)
        }

    @cached_property
    def outdated(self) -> dict[int, Relation]:
        """Return the tables whose indexes have yet to be recorded, and that await nothing else."""
        return {
            table: relation
            for table, relation in self.by_id.items()
            if relation.indexes is None
            and table != KV.id
            and self.base_of(relation).table.id not in self.stale
        }

    @cached_property
    def sql_of(self) -> dict[str, str]:
        """Return the CREATE statement of each table, view and index, by its folded name."""
        return {folded(d.name): d.sql for d in self.definitions if d.type != "trigger"}

    @cached_property
    def table_of(self) -> dict[str, str]:
        """Map the name of each index to its table's, and that of a table or a view to itself."""
        return {folded(d.name): folded(d.table) for d in self.definitions if d.type != "trigger"}

    @cached_property
    def places_of(self) -> dict[str, list[int]]:
        """Return where in `definitions` each table or view is, with its indexes and triggers."""
        places: dict[str, list[int]] = {}
        for place, definition in enumerate(self.definitions):
            places.setdefault(folded(definition.table), []).append(place)
        return places

    @cached_property
    def triggers_on(self) -> dict[str, list[Definition]]:
        """Return the triggers of each table or view that has any, oldest first."""
        triggers: dict[str, list[Definition]] = {}
        for definition in self.definitions:
            if definition.type == "trigger":
                triggers.setdefault(folded(definition.table), []).append(definition)
        return triggers
