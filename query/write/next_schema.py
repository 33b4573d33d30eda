"""Finds the schema that a DDL statement leads to, by running it on an empty copy."""

from collections.abc import Callable

import apsw
from msgspec.structs import replace

from quorlite.nodes import sqlite
from quorlite.protocol.errors import Unsupported
from quorlite.protocol.operations import Settings
from quorlite.query.analysis.compile import check, perform
from quorlite.query.matview.definitions import create_in, drop_in, with_views
from quorlite.query.parse.statement import Statement, parse
from quorlite.query.parse.tokens import find, folded, source_text, words
from quorlite.query.schema.alterations import replaces_column
from quorlite.query.schema.foreign_keys import declared_in, foreign_keys_in
from quorlite.query.schema.introspection import Introspector, TablePlacement
from quorlite.query.schema.model import KV_DEFINITION, Definition, Relation, Schema, View
from quorlite.query.schema.reindexing import reindexed, revised
from quorlite.query.scratch.database import ScratchDatabase
from quorlite.query.write.column_replacement import replace_column


def next_schema(
    scratch: ScratchDatabase,
    statement: Statement,
    settings: Settings,
    schema: Schema,
    placement: TablePlacement,
    new_id: Callable[[], int],
) -> Schema:
    """Return the schema after a statement, which is the same object if nothing changes.

    This runs on a worker thread.
    """
    if statement.verb in ("ANALYZE", "REINDEX"):
        check(scratch, statement)
        return (
            _analyzed(statement, schema)
            if statement.verb == "ANALYZE"
            else reindexed(statement, schema)
        )
    scratch.execute("BEGIN")
    try:
        made = None
        if statement.verb == "DROP":
            drop_in(scratch, statement, schema)
        elif not statement.materialized:
            perform_with(settings, scratch, _without_rows(scratch, statement))
        elif made := create_in(scratch, statement, schema):
            placement = TablePlacement(schema.by_id[made.base].shards)
        listed = scratch.execute(
            "SELECT type, name, tbl_name, sql FROM sqlite_master "
            "WHERE sql NOTNULL AND name <> 'sqlite_sequence' ORDER BY rowid"
        )
        definitions = tuple(Definition(*row) for row in listed)
        if definitions == schema.definitions:
            return schema
        introspector = Introspector(scratch.connection, schema.revision + 1, new_id)
        new = _with_definitions(schema, definitions, introspector, placement, new_id)
        new = with_views(scratch, schema, new, made, new_id)
        _refuse_unseen_writes(statement, schema, new)
        return with_new_data_built(schema, new)
    finally:
        if scratch.connection.in_transaction:
            scratch.execute("ROLLBACK")


def perform_with(settings: Settings, scratch: ScratchDatabase, statement: Statement) -> None:
    """Run a CREATE or an ALTER under the settings of its connection.

    To SQLite, foreign keys are off unless the connection has turned them on. A program that was
    written so renames a table under `legacy_alter_table` in order that references do not follow.
    """
    if replaces_column(statement):
        replace_column(scratch, statement)
        return
    options = {
        apsw.SQLITE_DBCONFIG_ENABLE_FKEY: bool(settings.foreign_keys),
        apsw.SQLITE_DBCONFIG_LEGACY_ALTER_TABLE: settings.legacy_alter_table,
    }
    chosen = [option for option, is_on in options.items() if is_on and statement.verb == "ALTER"]
    for option in chosen:
        scratch.connection.config(option, 1)
    try:
        perform(scratch, statement)
    finally:
        for option in chosen:
            scratch.connection.config(option, 0)


def _without_rows(scratch: ScratchDatabase, statement: Statement) -> Statement:
    """Give the query of a CREATE TABLE ... AS a LIMIT 0, since it could fail on empty tables."""
    tokens, text = statement.tokens, statement.text
    query = tokens[find(tokens, "AS") + 1 :]
    if words(tokens[:2]) != ("CREATE", "TABLE") or not query:
        return statement
    check(scratch, statement)
    return parse(f"{text[: query[0].start]}SELECT * FROM ({source_text(text, query)}) LIMIT 0")


def _with_definitions(
    schema: Schema,
    definitions: tuple[Definition, ...],
    introspector: Introspector,
    placement: TablePlacement,
    new_id: Callable[[], int],
) -> Schema:
    """Build the schema that has these definitions, describing only the tables that changed."""
    different = set(definitions).symmetric_difference(schema.definitions)
    changed = {folded(definition.table) for definition in different}
    if not any(d.name == "kv" and d.sql == KV_DEFINITION for d in definitions):
        raise Unsupported("Altering or dropping the table kv is not supported.")
    names = {folded(definition.name) for definition in definitions if definition.type != "trigger"}
    # One statement cannot both drop a table and create another, so that is a rename.
    vanished = [relation for name, relation in schema.relations.items() if name not in names]
    revision = schema.revision + 1
    relations: dict[str, Relation] = {}
    views: dict[str, View] = {}
    for definition in definitions:
        name = folded(definition.name)
        if definition.type == "view":
            view = schema.views.get(name) or View(definition.name, new_id(), revision)
            views[name] = replace(view, revision=revision) if name in changed else view
        elif definition.type == "table" and name in changed:
            before = schema.relations.get(name) or (vanished[0] if vanished else placement)
            relations[name] = introspector.describe(definition.name, definition.sql, before)
        elif definition.type == "table":
            relations[name] = schema.relations[name]
    if "kv" in changed:
        relations["kv"] = _checked_kv(relations["kv"], definitions)
    # A parent's marker tells the nodes that write it of its children.
    for definition in (each for each in different if each.type == "table"):
        for key in declared_in(folded(definition.name), definition.sql):
            if (parent := relations.get(key.parent)) and key.parent != "kv":
                table = replace(parent.table, revision=revision)
                relations[key.parent] = replace(parent, table=table)
    drops_last_sequence = not any(each.autoincrement for each in relations.values()) and any(
        each.autoincrement for each in vanished
    )
    return replace(
        schema,
        revision=revision,
        definitions=definitions,
        relations=relations,
        views=views,
        keeps_sequence_table=schema.keeps_sequence_table or drops_last_sequence,
    )


def _refuse_unseen_writes(statement: Statement, old: Schema, new: Schema) -> None:
    """Refuse a new trigger on, or foreign key to, a table that changes without SQL's seeing it."""
    unseen = {"kv": "kv, since puts, deletes and expiry would pass it by"} | {
        name: f"the materialized view {relation.name}"
        for name, relation in new.relations.items()
        if relation.derivation
    }
    for name in unseen.keys() & new.triggers_on.keys():
        raise Unsupported(f"A trigger is not supported on {unseen[name]}.")
    # An earlier version accepted such keys.
    accepted = old.relations.keys() & {key.parent for key in foreign_keys_in(old)}
    for key in () if statement.restoring else foreign_keys_in(new):
        if key.parent in unseen and key.parent not in accepted:
            raise Unsupported(f"A foreign key may not refer to {unseen[key.parent]}.")


def _checked_kv(kv: Relation, definitions: tuple[Definition, ...]) -> Relation:
    """Refuse a unique index on `kv`. Once its last index goes, replicas keep none of it."""
    if kv.uniques:
        raise Unsupported(
            "A unique index on kv is not supported, since a put checks no constraint. Leave out "
            "UNIQUE, or keep the values in a table of your own."
        )
    if any(d.type == "index" and folded(d.table) == "kv" for d in definitions):
        return kv
    bare = Schema.initial(len(kv.shards)).relations["kv"]
    return replace(bare, table=replace(bare.table, revision=kv.table.revision))


def with_new_data_built(old: Schema, new: Schema) -> Schema:
    """Mark a table's first unique constraint or materialized view as built by this SQLite."""
    built = {
        folded(relation.name): replace(relation, built_by=sqlite.BUILD)
        for table, relation in new.stale.items()
        if table not in old.stale
    }
    return replace(new, relations=new.relations | built)


def _analyzed(statement: Statement, schema: Schema) -> Schema:
    """Give the analyzed tables a new revision, which makes each node measure them again."""
    named = statement.tokens[-1].name if len(statement.tokens) > 1 else "main"
    tables = schema.relations.keys() if named == "main" else {schema.table_of.get(named)}
    revision = schema.revision + 1
    renewed = [
        replace(relation, table=replace(relation.table, revision=revision))
        for name, relation in schema.relations.items()
        if name in tables and name != "kv"
    ]
    return revised(schema, renewed) if renewed else schema
