"""Compiles a query or a write against an empty copy of the schema, to learn what it needs.

SQLite's own compiler gives the errors, and its authorizer names the columns that are read.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import apsw

from quorlite.protocol import fallbacks
from quorlite.protocol.errors import SqlError, Unsupported
from quorlite.protocol.fallbacks import Fallback
from quorlite.protocol.items import Values
from quorlite.query.analysis.analyzer import shape_of
from quorlite.query.analysis.limited_writes import limited_by_subquery, without_limit
from quorlite.query.analysis.quick_statements import INLINE_CHARACTERS, is_quick
from quorlite.query.analysis.rowids import InsertWithIds, insertion_of
from quorlite.query.analysis.scope import TableReference
from quorlite.query.analysis.shape import Shape
from quorlite.query.parse.statement import LockWait, Statement
from quorlite.query.parse.syntax import UnrecognizedSyntax
from quorlite.query.parse.tokens import (
    Kind,
    Tokens,
    folded,
    tokenize,
    walk,
    words,
)
from quorlite.query.schema.errors import place_of
from quorlite.query.schema.model import SEQUENCE_TABLE, Relation, Schema, View
from quorlite.query.scratch import authorizer
from quorlite.query.scratch.database import ScratchDatabase
from quorlite.query.scratch.worker import Description

_TEMPORARY_SCHEMA = ("sqlite_temp_master", "sqlite_temp_schema")
_SCHEMA_TABLES = ("sqlite_master", "sqlite_schema", *_TEMPORARY_SCHEMA, SEQUENCE_TABLE)
_CHANGES = (apsw.SQLITE_INSERT, apsw.SQLITE_UPDATE, apsw.SQLITE_DELETE)


@dataclass(frozen=True, kw_only=True)
class CompiledStatement:
    """Holds all that is known of a statement under one schema, whatever its parameters are."""

    statement: Statement
    # SQLite runs this text, which takes the statement's parameters.
    sql: str
    shape: Shape
    # A scratch database must be given these slots of each table that is read, by table id.
    slots: dict[int, tuple[int, ...]]
    views: list[View]
    columns: list[str]
    declared_types: list[str | None]
    reads_schema: bool
    uses_sequences: bool
    # This is the table that the statement writes.
    target: Relation | None
    insertion: InsertWithIds | None
    # This is true of an UPDATE that may delete the rows that are in its way.
    replaces: bool
    # This is true if the statement is sure to be quick on a few small rows.
    inline: bool
    # This is true of an UPDATE of a primary key, a shard key or a unique value.
    sets_a_key: bool
    # This is true of a write that reads none of the disabled generated columns that its table has.
    spares_disabled_columns: bool
    # These are the tables that it reads or writes, in the order in which they are locked.
    relations: list[Relation]
    # It locks what it reads of these tables exclusively, and of these without waiting.
    exclusive: set[int]
    nowait: set[int]


class _Accesses:
    """Collects the columns that SQLite's authorizer reports as read or changed."""

    def __init__(self) -> None:
        self.read: dict[str, set[str]] = {}
        self.changed: list[tuple[str, str]] = []

    def observe(self, action: int, table: str, column: str) -> None:
        if action == apsw.SQLITE_READ:
            self.read.setdefault(folded(table), set()).add(folded(column))
        elif action in _CHANGES:
            self.changed.append((folded(table), folded(column)))

    def target_in(self, schema: Schema) -> Relation | None:
        changed = (schema.relations[name] for name, _ in self.changed if name in schema.relations)
        return next(changed, None)


def check(scratch: ScratchDatabase, statement: Statement, sql: str | None = None) -> Description:
    """Compile a statement, or `sql` that stands for it, and describe its columns."""
    columns: Description = []

    def never_run(described: Description) -> bool:
        columns.extend(described)
        return False

    with _placing_errors(scratch, statement, exact=sql is None):
        scratch.execute(sql or statement.text, [None] * len(statement.parameters), never_run)
    return columns


def perform(scratch: ScratchDatabase, statement: Statement) -> list[Values]:
    """Run a change of schema or a PRAGMA to its end, and give its rows."""
    with _placing_errors(scratch, statement, exact=True):
        return scratch.execute(statement.text, [None] * len(statement.parameters)).fetchall()


@contextmanager
def _placing_errors(scratch: ScratchDatabase, statement: Statement, exact: bool) -> Iterator[None]:
    """Guard the user's SQL, and add the line and column to any error in it."""
    try:
        with scratch.guarded(altering=statement.verb == "ALTER"):
            yield
    except SqlError as failure:
        raise SqlError(failure.message, place_of(failure.__cause__, statement, exact)) from None


def compile_statement(
    scratch: ScratchDatabase, statement: Statement, schema: Schema
) -> CompiledStatement:
    """Check and analyse a statement. It uses the scratch database, so call it through `run`.

    A table that the analysis cannot account for gets a reference with no filters, so that all its
    rows are fetched.
    """
    accesses, sql = _Accesses(), statement.text
    scratch.observer = accesses.observe
    try:
        columns = check(scratch, unlimited := without_limit(statement))
        if unlimited is not statement:
            sql = limited_by_subquery(statement, accesses.target_in(schema))
            check(scratch, statement, sql)
    finally:
        scratch.observer = None
    named = dict.fromkeys(_names(statement.tokens, schema, set()))
    for name in accesses.read:
        if name not in schema.sql_of and authorizer.refused_table(name):
            raise Unsupported(f"Reading {name} is not supported.")

    # Virtual tables such as json_each report writes of their own when they are first used.
    changed = [change for change in accesses.changed if change[0] in schema.relations]
    target = accesses.target_in(schema)
    if target and not named.keys().isdisjoint(_TEMPORARY_SCHEMA):
        raise Unsupported("Reading the temporary schema in a write is not supported.")
    if target and target.derivation:
        base = schema.by_id[target.derivation.base]
        raise SqlError(
            f"cannot modify {target.name} because it is a materialized view; write to {base.name}"
        )
    insertion = None
    if target and statement.verb in ("INSERT", "REPLACE"):
        insertion = insertion_of(statement, target)
    if target:
        _refuse_setting_rowid(target, changed, insertion)

    replaces = bool(target and _may_replace(statement, schema.sql_of[folded(target.name)]))
    try:
        shape = shape_of(statement, schema, replaces)
        unaccounted = accesses.read.keys() - {
            folded(reference.relation.name) for reference in shape.references
        }
        if insertion:
            # The conflict clause and RETURNING read the rows that the insert itself fetches.
            unaccounted -= {changed[0][0]}
    except (UnrecognizedSyntax, RecursionError, IndexError) as failure:
        if isinstance(failure, IndexError):
            fallbacks.unexpected(Fallback.ANALYSIS, failure)
        else:
            fallbacks.expected(Fallback.ANALYSIS, str(failure))
        shape, unaccounted = Shape(natural=True), set(named)
    for name, relation in schema.relations.items() if unaccounted else ():
        if name in unaccounted:
            shape.flat = None
            shape.references.append(TableReference(len(shape.references), relation, ""))

    relations = {reference.relation.table.id: reference.relation for reference in shape.references}
    own_tables = [name for name in named if name not in schema.sql_of]
    locked = [(_tables_in(clause.query, schema), clause.wait) for clause in statement.locking]
    written = {target.table.id: target} if target else {}
    return CompiledStatement(
        relations=[relation for _, relation in sorted((relations | written).items())],
        exclusive=set(written).union(*(tables for tables, _ in locked)),
        nowait={table for tables, wait in locked if wait is LockWait.NOWAIT for table in tables},
        statement=statement,
        sql=insertion.text if insertion else sql,
        shape=shape,
        slots={
            table: _slots(relation, accesses, shape, relation is target)
            for table, relation in relations.items()
        },
        views=[schema.views[name] for name in named if name in schema.views],
        columns=[name for name, _ in columns],
        declared_types=[declared for _, declared in columns],
        reads_schema=any(
            name in _SCHEMA_TABLES or name.startswith("pragma_") for name in own_tables
        ),
        uses_sequences=SEQUENCE_TABLE in named
        and any(r.autoincrement for r in schema.relations.values()),
        target=target,
        insertion=insertion,
        replaces=replaces,
        inline=len(statement.parameters) <= INLINE_CHARACTERS
        and is_quick(scratch, schema, sql, shape, target, named),
        sets_a_key=bool(target and statement.verb == "UPDATE" and _sets_a_key(target, changed)),
        spares_disabled_columns=bool(
            target and statement.verb != "DELETE" and _spares_disabled(target, accesses, shape)
        ),
    )


def _refuse_setting_rowid(
    target: Relation, changed: list[tuple[str, str]], insertion: InsertWithIds | None
) -> None:
    """Refuse a write that chooses a rowid, if no key of the table could keep that unique."""
    if target.rowid_index is None and target.rowid_slot is not None:
        sets_rowid = any(column not in ("", *target.declared_names) for _, column in changed)
        if sets_rowid or (insertion and insertion.names_rowid):
            raise Unsupported(
                f"Setting the rowid of {target.name} is not supported, since the table is "
                "keyed by other columns."
            )


def _spares_disabled(target: Relation, accesses: _Accesses, shape: Shape) -> bool:
    disabled = {name for name, field in target.declared_names.items() if field.is_disabled}
    read = accesses.read.get(folded(target.name), set()) | shape.using
    return bool(disabled) and disabled.isdisjoint(read) and not shape.natural


def _sets_a_key(target: Relation, changed: list[tuple[str, str]]) -> bool:
    parts = (*target.key, *(part for unique in target.uniques for part in unique.parts))
    fields = (target.by_name.get(column) for _, column in changed)
    return not {part.slot for part in parts}.isdisjoint(field.slot for field in fields if field)


def _may_replace(statement: Statement, table_sql: str) -> bool:
    """Say whether an UPDATE may resolve a conflict by REPLACE, its own or its table's."""
    opening = words(statement.tokens[statement.verb_place :][:3])
    by_default = statement.verb == "UPDATE" and "replace" in folded(table_sql)
    return by_default or opening == ("UPDATE", "OR", "REPLACE")


def _names(tokens: Tokens, schema: Schema, views_seen: set[str]) -> Iterator[str]:
    """Yield everything that could be a table's name, here and in the views that could be meant."""
    for token in walk(tokens):
        if token.kind in (Kind.WORD, Kind.QUOTED, Kind.STRING):
            yield (name := token.name)
            if name in schema.views and name not in views_seen:
                views_seen.add(name)
                yield from _names(tokenize(schema.sql_of[name]), schema, views_seen)


def names_reached(tokens: Tokens, schema: Schema) -> set[str]:
    """Return all that could be a table's or a function's name, here and in any views named."""
    return set(_names(tokens, schema, set()))


def _tables_in(query: Tokens, schema: Schema) -> set[int]:
    names = names_reached(query, schema)
    return {schema.relations[name].table.id for name in names if name in schema.relations}


def _slots(relation: Relation, accesses: _Accesses, shape: Shape, changed: bool) -> tuple[int, ...]:
    """Return the slots of a table that the scratch database needs for the statement."""
    read = accesses.read.get(folded(relation.name))
    # INSERT ... SELECT * can copy a table without the authorizer's hearing of it.
    if read is None or changed or shape.natural:
        return relation.slots
    wanted = {
        relation.by_name[name].slot for name in (read | shape.using) & relation.by_name.keys()
    }
    wanted.update(relation.required, relation.identity)
    return tuple(slot for slot in relation.slots if slot in wanted)
