"""Compiles a query or a write against an empty copy of the schema, to learn what it needs.

SQLite's own compiler gives the errors, and its authorizer names the columns that are read.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from quorlite.protocol import fallbacks
from quorlite.protocol.errors import SqlError, Unsupported
from quorlite.protocol.fallbacks import Fallback
from quorlite.protocol.items import Values
from quorlite.query.analysis import foreign_key_check
from quorlite.query.analysis.analyzer import shape_of
from quorlite.query.analysis.effects import Accesses, Effects, effects_of, names_in_statement
from quorlite.query.analysis.foreseen_parents import Reference, references_of
from quorlite.query.analysis.inline import Recipe, locks_in_one_round
from quorlite.query.analysis.limited_writes import limited_by_subquery, without_limit
from quorlite.query.analysis.own_functions import NOTHING, Redefined, check_program
from quorlite.query.analysis.quick_statements import INLINE_CHARACTERS, is_quick
from quorlite.query.analysis.rowids import InsertWithIds, insertion_of
from quorlite.query.analysis.scope import TableReference
from quorlite.query.analysis.shape import Shape
from quorlite.query.parse.statement import WRITES, LockWait, Statement, parse
from quorlite.query.parse.syntax import UnrecognizedSyntax, parse_insert
from quorlite.query.parse.tokens import (
    Tokens,
    folded,
    tokenize,
    words,
)
from quorlite.query.parse.trigger_text import TriggerText
from quorlite.query.schema.errors import place_of
from quorlite.query.schema.foreign_keys import foreign_keys_in
from quorlite.query.schema.model import SEQUENCE_TABLE, Relation, Schema, View
from quorlite.query.schema.parts import SchemaPart, part_for
from quorlite.query.scratch import authorizer
from quorlite.query.scratch.database import ScratchDatabase
from quorlite.query.scratch.unlisted import TABLE_LIST, WHOLE_SCHEMA
from quorlite.query.scratch.worker import Description

_TEMPORARY_SCHEMA = ("sqlite_temp_master", "sqlite_temp_schema")
_SCHEMA_TABLES = (
    "sqlite_master",
    "sqlite_schema",
    *_TEMPORARY_SCHEMA,
    WHOLE_SCHEMA,
    SEQUENCE_TABLE,
)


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
    # A scratch database needs only this of the schema, or if it is None, all of it.
    part: SchemaPart | None
    uses_sequences: bool
    # This is the table that the statement writes. A write of a view has only its effects.
    target: Relation | None
    effects: Effects
    # This is true if its triggers may fire themselves.
    recursive: bool
    insertion: InsertWithIds | None
    # This is true if the statement is sure to be quick on a few small rows.
    inline: bool
    recipe: Recipe
    # It sets the rowids of these tables, which first need a constraint to keep those unique.
    unkeyed_rowids: list[Relation]
    # This is true of a write that reads none of the disabled generated columns that its table has.
    spares_disabled_columns: bool
    # These are the tables that it reads or writes, in the order in which they are locked.
    relations: list[Relation]
    # It locks what it reads of these tables exclusively, and of these without waiting.
    exclusive: set[int]
    nowait: set[int]
    # This is true of a write whose size its text does not bound. If need be it is run on disk.
    may_spill: bool

    @property
    def writes_a_view(self) -> bool:
        return self.target is None and bool(self.effects.triggers)


class Rules(NamedTuple):
    """Holds the settings of a connection that bear on how a statement is compiled."""

    foreign_keys: bool = False
    recursive_triggers: bool = False
    redefined: Redefined = NOTHING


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
        rows = scratch.execute(statement.text, [None] * len(statement.parameters)).fetchall()
    command = statement.command
    lists_tables = command and (command.name, command.value) == (TABLE_LIST, None)
    return scratch.listings.listed_tables(rows) if lists_tables else rows


@contextmanager
def _placing_errors(scratch: ScratchDatabase, statement: Statement, exact: bool) -> Iterator[None]:
    """Guard the user's SQL, and add the line and column to any error in it."""
    try:
        with scratch.guarded(altering=statement.verb == "ALTER"):
            yield
    except SqlError as failure:
        raise SqlError(failure.message, place_of(failure.__cause__, statement, exact)) from None


def compile_statement(
    scratch: ScratchDatabase, statement: Statement, schema: Schema, rules: Rules
) -> CompiledStatement:
    """Check and analyse a statement. It uses the scratch database, so call it through `run`.

    A table that the analysis cannot account for gets a reference with no filters, so that all its
    rows are fetched.
    """
    fires = statement.verb in WRITES and not statement.restoring
    triggers = fires and bool(schema.triggers_on)
    foreign_keys = fires and rules.foreign_keys and any(foreign_keys_in(schema))
    with scratch.firing(triggers, foreign_keys, rules.recursive_triggers):
        sql, columns, accesses = _observed(scratch, statement, schema)
        check_program(scratch, statement, sql, accesses.functions, rules.redefined)
    effects = effects_of(statement, accesses, schema, foreign_keys)
    _refuse_unsupported(accesses, effects, schema)
    target = schema.relations.get(accesses.target or "")
    if foreign_keys or effects.triggers:
        # The rest of the analysis is of the statement's own reads and writes.
        with scratch.firing(target is None, False, False):
            accesses = _observed(scratch, statement, schema)[-1]
    texts = (statement.tokens, *(tokenize(trigger.sql) for trigger in effects.triggers))
    named = dict.fromkeys(n for tokens in texts for n in names_in_statement(tokens, schema, set()))
    if effects.written and not named.keys().isdisjoint(_TEMPORARY_SCHEMA):
        raise Unsupported("Reading the temporary schema in a write is not supported.")
    if foreign_key_check.TABLE in named:
        for name, checked in foreign_key_check.columns_checked(statement, schema).items():
            accesses.read.setdefault(name, set()).update(checked)
    insertion = None
    if target and statement.verb in ("INSERT", "REPLACE"):
        insertion = insertion_of(statement, target)

    replaces = bool(target and _may_replace(statement, schema.sql_of[folded(target.name)]))
    try:
        # A trigger too can give a row new values before the statement comes to it.
        shape = shape_of(statement, schema, replaces or bool(effects.triggers or effects.linked))
        unaccounted = accesses.read.keys() - {
            folded(reference.relation.name) for reference in shape.references
        }
        if insertion:
            # The conflict clause and RETURNING read the rows that the insert itself fetches.
            unaccounted -= {accesses.target}
        if foreign_key_check.TABLE in named:
            unaccounted = set(accesses.read)
    except (UnrecognizedSyntax, RecursionError, IndexError) as failure:
        if isinstance(failure, IndexError):
            fallbacks.unexpected(Fallback.ANALYSIS, failure)
        else:
            fallbacks.expected(Fallback.ANALYSIS, str(failure))
        unaccounted = names_reached(statement.tokens, schema) | accesses.read.keys()
        shape = Shape(natural=True)
    if unaccounted:
        shape = _with_whole(shape, (r for n, r in schema.relations.items() if n in unaccounted))

    relations = {reference.relation.table.id: reference.relation for reference in shape.references}
    own_tables = [name for name in named if name not in schema.sql_of]
    locked = [(_tables_in(clause.query, schema), clause.wait) for clause in statement.locking]
    whole_rows = {each.table.id for each in (*effects.written, *effects.read, *effects.linked)}
    reached = {each.table.id: each for each in (*effects.read, *filter(None, [target]))}
    unkeyed = list(_unkeyed_rowids(statement, effects))
    inline = (
        len(statement.parameters) <= INLINE_CHARACTERS
        and not (effects.triggers or unkeyed)
        and is_quick(scratch, schema, sql, shape, target, named)
    )
    exclusive = {each.table.id for each in effects.written}.union(*(t for t, _ in locked))
    sets_a_key = bool(target and statement.verb == "UPDATE" and _sets_a_key(target, effects))
    parents: list[Reference] | None = None
    if inline and not effects.may_fail_partly and locks_in_one_round(statement, target, sets_a_key):
        if not effects.linked:
            parents = []
        elif target and statement.verb in ("INSERT", "UPDATE"):
            parents = references_of(statement, target, schema)
    reads_schema = any(name in _SCHEMA_TABLES or name.startswith("pragma_") for name in own_tables)
    recipe = Recipe(shape, target, exclusive, parents)
    sets_off = effects.triggers or (effects.linked and (effects.may_replace or not insertion))
    # On disk it would wait for whole tables, whatever NOWAIT or SKIP LOCKED say.
    must_not_spill = statement.explain or not statement.waits_for_locks
    is_itemized = recipe.is_by_key and not (sets_off or inserts_a_query(statement))
    return CompiledStatement(
        may_spill=bool(fires and effects.written and not (must_not_spill or is_itemized)),
        relations=[relation for _, relation in sorted((relations | reached).items())],
        exclusive=exclusive,
        nowait={table for tables, wait in locked if wait is LockWait.NOWAIT for table in tables},
        statement=statement,
        sql=insertion.text if insertion else sql,
        shape=shape,
        slots={
            table: _slots(relation, accesses, shape, table in whole_rows)
            for table, relation in relations.items()
        },
        views=[schema.views[name] for name in named if name in schema.views],
        columns=[name for name, _ in columns],
        declared_types=[declared for _, declared in columns],
        reads_schema=reads_schema,
        part=None if reads_schema else part_for(schema, named, effects.written, effects.linked),
        uses_sequences=SEQUENCE_TABLE in named
        and (
            schema.keeps_sequence_table or any(r.autoincrement for r in schema.relations.values())
        ),
        target=target,
        effects=effects,
        recursive=rules.recursive_triggers,
        insertion=insertion,
        unkeyed_rowids=unkeyed,
        inline=inline,
        recipe=recipe,
        spares_disabled_columns=bool(
            target
            and statement.verb != "DELETE"
            and not effects.triggers
            and _spares_disabled(target, accesses, shape)
        ),
    )


def inserts_a_query(statement: Statement) -> bool:
    if statement.verb not in ("INSERT", "REPLACE"):
        return False
    source = parse_insert(statement.tokens, statement.verb_place).source
    return any(token.word == "SELECT" for token in source)


def with_tables_of_triggers(compiled: CompiledStatement) -> CompiledStatement:
    """Return a write for which every table that its triggers read is fetched whole."""
    read = compiled.effects.read
    slots = compiled.slots | {relation.table.id: relation.slots for relation in read}
    shape = _with_whole(compiled.shape, read)
    return replace(compiled, shape=shape, slots=slots, recipe=Recipe(shape))


def _with_whole(shape: Shape, relations: Iterable[Relation]) -> Shape:
    numbered = enumerate(relations, len(shape.references))
    added = [TableReference(number, relation, "") for number, relation in numbered]
    return replace(shape, references=shape.references + added, flat=None) if added else shape


def _observed(
    scratch: ScratchDatabase, statement: Statement, schema: Schema
) -> tuple[str, Description, Accesses]:
    """Compile a statement, and return the SQL that stands for it, its columns and its accesses."""
    accesses, sql = Accesses(schema), statement.text
    scratch.observer = accesses.observe
    try:
        columns = check(scratch, unlimited := without_limit(statement))
        if unlimited is not statement:
            if accesses.target in schema.views:
                raise Unsupported("ORDER BY and LIMIT are not supported on a write to a view.")
            sql = limited_by_subquery(statement, schema.relations.get(accesses.target or ""))
            check(scratch, statement, sql)
    finally:
        scratch.observer = None
    return sql, columns, accesses


def _refuse_unsupported(accesses: Accesses, effects: Effects, schema: Schema) -> None:
    """Refuse what SQLite has accepted of a statement or its triggers, and cannot be done here."""
    for name in (*accesses.read, *accesses.read_by_triggers):
        if name not in schema.sql_of and authorizer.refused_table(name):
            raise Unsupported(f"Reading {name} is not supported.")
    if effects.triggers and any(name == SEQUENCE_TABLE for _, name, _ in accesses.changed):
        raise Unsupported(f"A trigger may not write {SEQUENCE_TABLE}.")
    for table in effects.written:
        if table.derivation:
            raise SqlError(
                f"cannot modify {table.name} because it is a materialized view; write to "
                f"{schema.base_of(table).name}"
            )


def _unkeyed_rowids(statement: Statement, effects: Effects) -> Iterator[Relation]:
    """Yield the tables in which a write may choose a rowid that no key keeps unique."""
    parts = (text for trigger in effects.triggers for text in TriggerText(trigger.sql).statements)
    inserts = [s for s in (statement, *map(parse, parts)) if s.verb in ("INSERT", "REPLACE")]
    for table in effects.written:
        if table.rowid_index is None and table.rowid_slot is not None:
            name = folded(table.name)
            own = (s for s in inserts if parse_insert(s.tokens, s.verb_place).target == name)
            assigns = not effects.assigned.get(name, set()) <= table.declared_names.keys()
            if assigns or any(insertion_of(insert, table).names_rowid for insert in own):
                yield table


def _spares_disabled(target: Relation, accesses: Accesses, shape: Shape) -> bool:
    disabled = {name for name, field in target.declared_names.items() if field.is_disabled}
    read = accesses.read.get(folded(target.name), set()) | shape.using
    return bool(disabled) and disabled.isdisjoint(read) and not shape.natural


def _sets_a_key(target: Relation, effects: Effects) -> bool:
    """Say whether an UPDATE sets a primary key, a shard key or a unique value."""
    parts = (*target.key, *(part for unique in target.uniques for part in unique.parts))
    fields = (target.by_name.get(column) for column in effects.assigned[folded(target.name)])
    return not {part.slot for part in parts}.isdisjoint(field.slot for field in fields if field)


def _may_replace(statement: Statement, table_sql: str) -> bool:
    """Say whether an UPDATE may resolve a conflict by REPLACE, its own or its table's."""
    opening = words(statement.tokens[statement.verb_place :][:3])
    by_default = statement.verb == "UPDATE" and "replace" in folded(table_sql)
    return by_default or opening == ("UPDATE", "OR", "REPLACE")


def names_reached(tokens: Tokens, schema: Schema) -> set[str]:
    """Return all that could be a table's or a function's name, here and in any views named."""
    return set(names_in_statement(tokens, schema, set()))


def _tables_in(query: Tokens, schema: Schema) -> set[int]:
    names = names_reached(query, schema)
    return {schema.relations[name].table.id for name in names if name in schema.relations}


def _slots(relation: Relation, accesses: Accesses, shape: Shape, changed: bool) -> tuple[int, ...]:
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
