"""Makes the schemas that a rebuild passes through: stale after REINDEX, then with fresh storage."""

from collections.abc import Callable, Iterable, Mapping

from msgspec.structs import replace

from quorlite.nodes import sqlite
from quorlite.protocol.catalog import KV, Table
from quorlite.query.parse.statement import Statement
from quorlite.query.parse.tokens import folded, tokenize, walk
from quorlite.query.schema.model import Relation, Schema


def covered_by(reindex: Statement, schema: Schema) -> list[Relation]:
    """Give the base tables that a REINDEX is about. SQLite must have accepted its name."""
    named = reindex.tokens[-1].name if len(reindex.tokens) > 1 else "binary"
    # Only an unqualified name can be a collation's, and it then comes before a table's.
    if len(reindex.tokens) <= 2 and named in ("binary", "nocase", "rtrim"):
        tables = {
            folded(definition.table)
            for definition in schema.definitions
            if named == "binary" or any(t.name == named for t in walk(tokenize(definition.sql)))
        }
    else:
        tables = {schema.table_of.get(named, "")}
    if named == "expressions":
        tables |= {name for name, r in schema.relations.items() if r.computes or r.derivation}
    bases = (schema.base_of(r) for name, r in schema.relations.items() if name in tables)
    indexed = (base for base in bases if base.table.id != KV.id or base.table.indexes)
    return list({base.table.id: base for base in indexed}.values())


def reindexed(reindex: Statement, schema: Schema) -> Schema:
    """Mark derived data as stale. The new revisions send every node back for this schema."""
    revision, changed = schema.revision + 1, []
    for base in covered_by(reindex, schema):
        for relation in (base, *schema.views_by_base.get(base.table.id, ())):
            table = replace(
                relation.table, revision=revision, reindexed=relation.table.reindexed + 1
            )
            changed.append(replace(relation, table=table, built_by=""))
    views = {
        name: replace(view, revision=revision)
        for name, view in schema.views.items()
        if len(reindex.tokens) == 1 or reindex.tokens[-1].name == name
    }
    return (
        replace(revised(schema, changed), views=schema.views | views)
        if changed or views
        else schema
    )


def revised(schema: Schema, relations: Iterable[Relation]) -> Schema:
    """Give the next schema, in which these take the place of the relations of the same names."""
    changed = {folded(relation.name): relation for relation in relations}
    return replace(schema, revision=schema.revision + 1, relations=schema.relations | changed)


def emptied(relation: Relation, revision: int, new_id: Callable[[], int]) -> Relation:
    """Give a table fresh hidden tables, or a materialized view fresh storage."""

    def fresh(table: Table) -> Table:
        return replace(table, id=new_id(), revision=revision)

    if relation.tallies:
        return replace(relation, table=fresh(relation.table), tallies=fresh(relation.tallies))
    return replace(
        relation,
        table=replace(relation.table, revision=revision),
        uniques=tuple(replace(unique, table=fresh(unique.table)) for unique in relation.uniques),
        built_by=sqlite.BUILD,
        rebuilding=True,
    )


def with_disabled_views(
    schema: Schema, reasons: Mapping[int, str], new_id: Callable[[], int]
) -> Schema:
    """Disable materialized views and discard their rows. The base's marker tells its writers."""
    revision, changed = schema.revision + 1, []
    for table, reason in reasons.items():
        view = schema.by_id[table]
        base = schema.base_of(view)
        changed.append(replace(emptied(view, revision, new_id), disabled=reason.removesuffix(".")))
        changed.append(replace(base, table=replace(base.table, revision=revision)))
    return revised(schema, changed)
