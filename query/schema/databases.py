"""Describes the databases that one connection sees, and finds names in them as SQLite does.

Each database has a `Schema` of its own, with the user's own definitions. Those that all connections
share are stored in the schema's row, inside that of `main`. A connection's private ones, `temp` and
any that are attached as ':memory:', have another row, so changing them holds up nobody else.

A statement that stays within one database runs on that schema, as if it were `main`. One that does
not runs on a combined schema, which is worked out from the others and never stored.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from quorlite.nodes import sqlite
from quorlite.protocol.catalog import COUNCIL_SHARD, SCHEMA
from quorlite.protocol.errors import SqlError, Unsupported
from quorlite.protocol.items import Item, Span
from quorlite.query.parse.definition_text import Edit, TableText
from quorlite.query.parse.table_names import Mention, Name, names_in_definition, subject_of
from quorlite.query.parse.tokens import (
    folded,
    literal,
    quoted,
    source_text,
    tokenize,
    unquoted,
    walk,
)
from quorlite.query.parse.trigger_text import TriggerText
from quorlite.query.schema.model import SEQUENCE_TABLE, Definition, Relation, Schema, View
from quorlite.query.schema.renaming import MAIN, TEMP, Meaning, flat_name, flat_sql, renamed

# A combined schema's scratch database has tables of such names for the databases' own lists.
APART_PREFIX = "pragma_apart_"
LISTING = "sqlite_master"
LISTINGS = (LISTING, "sqlite_schema")
TEMP_LISTINGS = ("sqlite_temp_master", "sqlite_temp_schema")
# A table of one of these PRAGMAs describes an object in any database, unless it is told which.
DESCRIBING_PRAGMAS = (
    *("table_info", "table_xinfo", "table_list", "foreign_key_list"),
    *("index_info", "index_xinfo", "index_list"),
)
# A temporary view has this id, and no marker.
UNMARKED = 0

_PRIVATE = b"private "
PRIVATE_ROWS = Span(SCHEMA.id, _PRIVATE, _PRIVATE + b"\xff")
_AUTOMATIC_INDEX = "sqlite_autoindex_"


def private_item(lease: bytes) -> Item:
    """Return the item that holds the private databases of the connection that has this lease."""
    return Item(SCHEMA.id, _PRIVATE + lease, COUNCIL_SHARD)


def lease_of_private(item: Item) -> bytes:
    return item.key.removeprefix(_PRIVATE)


class Private(Struct, array_like=True, frozen=True, eq=False):
    """Holds a connection's private databases, which are stored as a single row."""

    schemas: dict[str, Schema] = {}
    # These are the temporary views and triggers. Alone of all definitions they can name objects of
    # any database, so they are in no schema but the combined one.
    roaming: tuple[Definition, ...] = ()
    built_by: str = sqlite.BUILD

    def encode(self) -> bytes:
        return zlib.compress(msgspec.msgpack.encode(self), 1)


NOTHING_PRIVATE = Private()


# Statements stay compiled for as long as their schema is the same object.
@lru_cache(maxsize=256)
def private_in(stored: bytes) -> Private:
    return msgspec.msgpack.decode(zlib.decompress(stored), type=Private)


class Place(NamedTuple):
    """Says which database an alias stands for."""

    alias: str
    # The cluster's own database has the empty name.
    name: str
    is_private: bool = False
    read_only: bool = False
    # A table of this name is being created in it, and is found only with the alias.
    hidden: str = ""


class Combined(Schema, frozen=True, dict=True, eq=False, kw_only=True):
    """Holds the objects of all of a connection's databases, under their flat names."""

    databases_apart: "Databases"


class Databases:
    """Holds a connection's databases at one moment. They are known by their folded aliases."""

    def __init__(self, shared: Schema, private: Private, places: tuple[Place, ...]) -> None:
        self.shared, self.private = shared, private
        # These are in the order in which names are looked for.
        self.places = {folded(place.alias): place for place in places}
        self.schemas = {alias: self._stored(place) for alias, place in self.places.items()}
        self._roaming = {(d.type, folded(d.name)) for d in private.roaming}
        self.has_temporary_triggers = any(d.type == "trigger" for d in private.roaming)

    def _stored(self, place: Place) -> Schema:
        found = self.private.schemas if place.is_private else self.shared.databases
        return found.get(place.name) or empty_database(len(self.shared.relations["kv"].shards))

    def check_exists(self, database: str) -> None:
        """Refuse to use a database that has been dropped, which would seem to be empty."""
        place = self.places[database]
        if not (place.is_private or place.name in self.shared.databases):
            raise SqlError(f"no such database: {literal(place.name)} is not in this cluster")

    def is_roaming(self, kind: str, name: Name) -> bool:
        """Say whether a name means a temporary view or trigger."""
        in_temp = name.database is None or name.database.name == TEMP
        return in_temp and (kind, name.token.name) in self._roaming

    def holder_of(self, name: Name, kind: str = "table") -> str | None:
        """Return the database in which a name is found, or in which it has been said to be."""
        if name.database:
            database = name.database.name
            if database == TEMP or name.token.name not in TEMP_LISTINGS:
                return database if database in self.places else None
            return None
        return self.search(name.token.name, kind)

    def search(self, name: str, kind: str = "table") -> str | None:
        """Return the first database that has an object of this folded name."""
        if kind == "table" and name in (*LISTINGS, *TEMP_LISTINGS, "kv"):
            return TEMP if name in TEMP_LISTINGS else MAIN
        if ("view" if kind == "table" else kind, name) in self._roaming:
            return TEMP
        shown = (alias for alias, place in self.places.items() if place.hidden != name or not name)
        return next((alias for alias in shown if self.has(alias, name, kind)), None)

    def has(self, database: str, name: str, kind: str = "table") -> bool:
        """Say whether a database's schema has an index, a trigger, or else a table or a view."""
        schema = self.schemas[database]
        if kind != "table":
            automatic = name.removeprefix(_AUTOMATIC_INDEX).rpartition("_")[0]
            if kind == "index" and name.startswith(_AUTOMATIC_INDEX):
                return automatic in schema.relations
            return any(d.type == kind and folded(d.name) == name for d in schema.definitions)
        if name == SEQUENCE_TABLE:
            numbered = (relation.autoincrement for relation in schema.relations.values())
            return schema.keeps_sequence_table or any(numbered)
        is_own = name != "kv" or database == MAIN
        return is_own and (name in schema.relations or name in schema.views)

    def flat_meaning(self, mention: Mention, within: str | None = None) -> Meaning | None:
        """Say what a mention is in the combined schema. It may be in a definition `within` one."""
        name, token = mention.name, mention.name.token
        database = self.holder_of(name)
        if within and not name.database:
            is_built_in = database == MAIN and token.name == "kv"
            database = MAIN if is_built_in else within
        pragma = token.name.removeprefix("pragma_")
        if pragma in DESCRIBING_PRAGMAS and pragma != token.name and not self.search(token.name):
            return Meaning(MAIN, APART_PREFIX + pragma)
        if mention.arguments and not (database and self.has(database, token.name)):
            return Meaning(MAIN)
        if database is None:
            # SQLite would refuse a definition that named another database.
            unknown = name.database.name if name.database else None
            return Meaning(unknown, flat_sql(unknown, token)) if unknown else None
        if token.name in (*LISTINGS, *TEMP_LISTINGS) and database != MAIN:
            return Meaning(database, f"{APART_PREFIX}{LISTING}({literal(database)})")
        relation = self.schemas[database].relations.get(token.name)
        return Meaning(database, flat_sql(database, token), relation)

    @cached_property
    def roaming_mentions(self) -> list[Mention]:
        """Return all that the temporary views and triggers name."""
        every = (tokenize(definition.sql) for definition in self.private.roaming)
        found = (names_in_definition(t, subject) for t in every if (subject := subject_of(t)))
        return [mention for names in found for mention in names.mentions]

    @cached_property
    def combined(self) -> Schema:
        main = self.schemas[MAIN]
        if len(self.places) == 1:
            return main
        definitions, relations = list(main.definitions), dict(main.relations)
        views = dict(main.views)
        for database, schema in self.schemas.items():
            if database == MAIN:
                continue
            own = (d for d in schema.definitions if d.table != "kv")
            definitions += (self._flat_definition(d, database, database) for d in own)
            for relation in (each for name, each in schema.relations.items() if name != "kv"):
                name = folded(flat_name(database, relation.name))
                relations[name] = _flat_relation(relation, database, schema)
            for view in schema.views.values():
                name = flat_name(database, view.name)
                views[folded(name)] = replace(view, name=name)
        for definition in sorted(self.private.roaming, key=lambda d: d.type != "view"):
            flat = self._flat_definition(definition, TEMP, None)
            if flat.type == "view":
                views[folded(flat.name)] = View(flat.name, UNMARKED, 0)
            # As in SQLite, a trigger does nothing while its table is gone or detached, or while
            # a view has taken a table's name or the reverse.
            is_of_view = flat.type == "view" or TriggerText(flat.sql).is_instead
            if folded(flat.table) in (views if is_of_view else relations):
                definitions.append(flat)
        return Combined(
            revision=max(schema.revision for schema in self.schemas.values()),
            definitions=tuple(definitions),
            relations=relations,
            views=views,
            foreign_keys=self.shared.foreign_keys,
            user_version=main.user_version,
            application_id=main.application_id,
            keeps_sequence_table=main.keeps_sequence_table,
            databases_apart=self,
        )

    def _flat_definition(
        self, definition: Definition, database: str, within: str | None
    ) -> Definition:
        tokens = tokenize(definition.sql)
        subject = subject_of(tokens)
        assert subject
        own = subject.name.token
        more = [Edit(own.start, own.end, f" {flat_sql(database, own)} ")] if subject.table else []
        if definition.type == "table":
            more += _names_of_checks(definition.sql)
        table = subject.table or subject.name
        holder = within or (database if table is subject.name else self.holder_of(table))
        names = names_in_definition(tokens, subject)
        return Definition(
            definition.type,
            flat_name(database, definition.name),
            flat_name(holder or "", unquoted(table.token)),
            renamed(definition.sql, names, lambda each: self.flat_meaning(each, within), "", more),
        )

    def apart(self, new: Schema) -> Iterator[tuple[str, Schema]]:
        """Yield the databases whose tables are stored otherwise in a new combined schema."""
        if len(self.places) == 1:
            yield MAIN, new
            return
        for database, schema in self.schemas.items():
            flat = {name: folded(flat_name(database, name)) for name in schema.relations}
            changed = {
                name: _own_relation(new.relations[key], database)
                for name, key in flat.items()
                if new.relations.get(key) != self.combined.relations.get(key)
            }
            if changed:
                relations = schema.relations | changed
                yield database, replace(schema, revision=new.revision, relations=relations)

    def stored(self, changes: Mapping[str, Schema]) -> tuple[Schema, Private]:
        """Return the shared and the private row in which these databases have new schemas."""
        shared, private = self.shared, self.private
        for database, schema in changes.items():
            place = self.places[database]
            if place.name and schema.relations["kv"] != self.schemas[database].relations["kv"]:
                raise Unsupported("Only the cluster's own database can have an index on kv.")
            if place.is_private:
                schemas = private.schemas | {place.name: schema}
                private = replace(private, schemas=schemas)
            elif place.name:
                shared = with_attached(shared, dict(shared.attached) | {place.name: schema})
            else:
                revision = max(schema.revision, shared.revision + 1)
                shared = replace(schema, revision=revision, attached=shared.attached)
        return shared, private


@lru_cache(maxsize=64)
def databases_of(shared: Schema, private: Private, places: tuple[Place, ...] | None) -> Databases:
    """Return the databases in these places, or without any, all that are shared."""
    if places is None:
        places = (Place(MAIN, ""), *(Place(literal(name), name) for name, _ in shared.attached))
    return Databases(shared, private, places)


def everything_in(shared: Schema) -> Schema:
    """Return a schema that has the tables of every shared database, for work in the background."""
    return databases_of(shared, NOTHING_PRIVATE, None).combined if shared.attached else shared


def with_attached(shared: Schema, schemas: Mapping[str, Schema]) -> Schema:
    return replace(shared, revision=shared.revision + 1, attached=tuple(schemas.items()))


@lru_cache(maxsize=1)
def empty_database(shards: int) -> Schema:
    """Return the schema of a new database. Every schema has `kv`, which belongs to `main`."""
    return Schema.initial(shards)


def _names_of_checks(sql: str) -> list[Edit]:
    """Name a table's CHECKs by their text, as SQLite does, if one has a qualified column."""
    unnamed = [each for each in TableText(sql).of_kind("CHECK") if not each.name]
    if all(token.word != "." for each in unnamed for token in walk(each.operand)):
        return []
    places = ((each.tokens[0].start, source_text(sql, each.operand)) for each in unnamed)
    return [Edit(start, start, f" CONSTRAINT {quoted(text)} ") for start, text in places]


def _flat_relation(relation: Relation, database: str, schema: Schema) -> Relation:
    def flat(index: str) -> str:
        if index.startswith(_AUTOMATIC_INDEX):
            return _AUTOMATIC_INDEX + flat_name(database, index.removeprefix(_AUTOMATIC_INDEX))
        is_declared = schema.table_of.get(folded(index)) == folded(relation.name) != folded(index)
        return flat_name(database, index) if is_declared else index

    return _with_names(relation, flat_name(database, relation.name), flat)


def _own_relation(relation: Relation, database: str) -> Relation:
    def own(name: str) -> str:
        return name.replace(flat_name(database, ""), "", 1)

    return _with_names(relation, own(relation.name), own)


def _with_names(relation: Relation, name: str, index_name: Callable[[str], str]) -> Relation:
    indexes = relation.indexes
    return replace(
        relation,
        name=name,
        uniques=tuple(replace(each, name=index_name(each.name)) for each in relation.uniques),
        indexes=indexes and tuple(replace(each, name=index_name(each.name)) for each in indexes),
    )
