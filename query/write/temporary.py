"""Keeps temporary tables, views, indexes and triggers, which last no longer than a transaction.

Nodes keep nothing for a connection. So a temporary object is an ordinary one that its transaction
must drop before it commits: nobody else ever sees it, and its rows never leave the coordinator.
Scratch databases have it in `main`, except when a statement is about the schema itself.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise

from msgspec import structs

from quorlite.coordinator.transaction import Transaction
from quorlite.protocol.catalog import MARKERS
from quorlite.protocol.errors import SqlError, Unsupported
from quorlite.protocol.items import Item
from quorlite.query.analysis.compile import CompiledStatement, names_reached
from quorlite.query.parse.definition_text import Edit, edited
from quorlite.query.parse.statement import Statement, rewritten
from quorlite.query.parse.tokens import Token, folded, walk, words
from quorlite.query.schema.model import Definition, Schema
from quorlite.query.scratch.unlisted import WHOLE_SCHEMA

_LISTINGS = (
    "sqlite_master",
    "sqlite_schema",
    "sqlite_temp_master",
    "sqlite_temp_schema",
    WHOLE_SCHEMA,
)
_CREATED = ("TABLE", "VIEW", "INDEX", "TRIGGER")


def _key(definition: Definition) -> tuple[str, str]:
    return definition.type, folded(definition.name)


def in_main(statement: Statement, schema: Schema) -> Statement:
    """Return a statement with `main.` in the place of `temp.`, where that names an object."""
    if statement.verb == "PRAGMA" or not (schema.temporary or statement.verb == "CREATE"):
        return statement
    own = created_name(statement)
    temporary = {name for _, name in schema.temporary}
    stored = {_key(d)[1] for d in schema.definitions if _key(d) not in schema.temporary}
    is_drop = words(statement.tokens[:2]) in (("DROP", "TABLE"), ("DROP", "VIEW"))
    edits, makes_one = [], statement.temporary
    for (qualifier, dot), (_, name) in pairwise(pairwise(walk(statement.tokens))):
        if dot.word != "." or qualifier.name not in ("main", "temp"):
            continue
        if qualifier.name == "temp" and (name is own or name.name in temporary):
            edits.append(Edit(qualifier.start, qualifier.end, "main".rjust(len(qualifier.text))))
            makes_one |= name is own
        elif qualifier.name == "main" and name is own and statement.temporary:
            raise SqlError("temporary table name must be unqualified")
        elif qualifier.name == "main" and is_drop and name.name in temporary - stored:
            raise _shared_name(name.name)
    if own and words(statement.tokens[1:2]) in (("TABLE",), ("VIEW",)):
        is_temporary = not {("table", own.name), ("view", own.name)}.isdisjoint(schema.temporary)
        if own.name in schema.sql_of and is_temporary != makes_one:
            raise _shared_name(own.name)
    elif own and makes_one and own.name in stored:
        raise _shared_name(own.name)
    if not edits:
        return statement
    return replace(rewritten(statement, edited(statement.source, edits)), temporary=makes_one)


def created_name(statement: Statement) -> Token | None:
    """Return the name of what a CREATE makes."""
    tokens = statement.tokens if statement.verb == "CREATE" else ()
    place = next(
        (n + 1 for n, token in enumerate(tokens[:3]) if token.word in _CREATED), len(tokens)
    )
    place += 3 * (words(tokens[place : place + 2]) == ("IF", "NOT"))
    place += 2 * (words(tokens[place + 1 : place + 2]) == (".",))
    return tokens[place] if place < len(tokens) else None


def _shared_name(name: str) -> Unsupported:
    return Unsupported(
        f"Using the name {name} both in temp and in main is not supported; choose another."
    )


def with_temporary_marked(statement: Statement, old: Schema, new: Schema) -> Schema:
    """Complete the schema that a statement leads to with the list of its temporary objects."""
    if not (statement.temporary or old.temporary):
        return new
    before, after = (set(map(_key, schema.definitions)) for schema in (old, new))
    is_renamed = not (before - after).isdisjoint(old.temporary)
    marked = after.intersection(old.temporary)
    if statement.temporary or is_renamed:
        marked |= after - before
    tables = {name for kind, name in marked if kind in ("table", "view")}
    keys = (_key(d) for d in new.definitions if _key(d) in marked or folded(d.table) in tables)
    return structs.replace(new, temporary=tuple(keys))


@lru_cache(maxsize=4)
def with_temporary_apart(schema: Schema) -> Schema:
    """Return a schema whose temporary objects a scratch database would create in `temp`."""

    def apart(definition: Definition) -> Definition:
        # An index goes where its table is.
        if definition.type == "index" or _key(definition) not in schema.temporary:
            return definition
        return structs.replace(definition, sql=definition.sql.replace("CREATE", "CREATE TEMP", 1))

    definitions = tuple(map(apart, schema.definitions))
    return structs.replace(schema, definitions=definitions) if schema.temporary else schema


def schema_shown_to(compiled: CompiledStatement, schema: Schema) -> Schema:
    """Return the schema to run a statement on, in which a listing has each object in its place."""
    if not (schema.temporary and compiled.reads_schema):
        return schema
    used = [("table", folded(each.name)) for each in compiled.relations]
    used += [("view", folded(each.name)) for each in compiled.views]
    if not compiled.statement.writes and set(used).isdisjoint(schema.temporary):
        return with_temporary_apart(schema)
    if not names_reached(compiled.statement.tokens, schema).isdisjoint(_LISTINGS):
        raise Unsupported(
            "While there is a temporary object, reading sqlite_master in a write, or together with "
            "a temporary table, is not supported."
        )
    return schema


def note_temporary(txn: Transaction, schema: Schema) -> None:
    """Have the commit refused while the schema has temporary objects, whose rows do not count."""
    tables = (schema.relations[name] for kind, name in schema.temporary if kind == "table")
    txn.uncounted.update(relation.table.id for relation in tables)
    txn.defer(MARKERS.id, _Undropped(*schema.temporary[0]) if schema.temporary else None)


@dataclass(frozen=True)
class _Undropped:
    """Fails a commit, which would end a temporary object that the program may go on to need."""

    kind: str
    name: str

    async def items(self) -> Iterable[Item]:
        return ()

    async def further_items(self, txn: Transaction) -> Iterable[Item]:
        return ()

    async def write(self, txn: Transaction) -> None:
        raise Unsupported(
            f"Keeping the temporary {self.kind} {self.name} past the end of its transaction is not "
            "supported, so nothing was committed. Create, use and drop it in one transaction, or "
            "make it an ordinary one."
        )
