"""Compiling a query or a write against an empty copy of the schema, to learn what it needs.

SQLite's own compiler gives the errors, and its authorizer names the columns that are read.
"""

import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass

from quorlite.protocol.errors import SqlError, Unsupported
from quorlite.query import guard
from quorlite.query.automatic_ids import Insertion, insertion_of
from quorlite.query.expressions import FIXED_TIME
from quorlite.query.failures import place_of
from quorlite.query.schema import Relation, Schema, View
from quorlite.query.scope import Use
from quorlite.query.scratch import Scratch
from quorlite.query.shape import Shape, shape_of
from quorlite.query.statement import WRITES, Statement, parse
from quorlite.query.syntax import Unfamiliar
from quorlite.query.tokens import Kind, Tokens, find, folded, quoted, tokenize, walk, words

SEQUENCE_TABLE = "sqlite_sequence"
_SCHEMA_TABLES = ("sqlite_master", "sqlite_schema", SEQUENCE_TABLE)
BRIEF_CHARACTERS, BRIEF_STEPS, BRIEF_USES = 2000, 300, 2
# In the programs that SQLite compiles statements to.
_COSTLY_STEPS = {b"Concat", b"Gosub", b"InitCoroutine", b"OpenPseudo", b"SorterOpen", b"VOpen"}
_CALLS = (b"Function", b"PureFunc", b"AggStep")
_CHEAP_FUNCTIONS = set(
    b"abs count current_date current_time current_timestamp date datetime length lower max min "
    b"nullif round sum total typeof unixepoch upper".split()
) | {FIXED_TIME.encode()}
_CHANGES = (sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE, sqlite3.SQLITE_DELETE)


@dataclass(frozen=True)
class Compiled:
    statement: Statement
    shape: Shape
    # For each table read, the slots that a scratch database must be given.
    slots: dict[int, tuple[int, ...]]
    views: list[View]
    # The result's columns, counted.
    width: int
    reads_schema: bool
    uses_sequences: bool
    target: Relation | None
    insertion: Insertion | None
    # Whether it is an UPDATE that may delete the rows that are in its way.
    replaces: bool
    # Whether, given a few small rows, it is sure to take next to no time.
    brief: bool
    # Whether it is an UPDATE of a primary key, a shard key or a unique value.
    sets_a_key: bool


class _Accesses:
    def __init__(self) -> None:
        self.read: dict[str, set[str]] = {}
        self.changed: list[tuple[str, str]] = []

    def observe(self, action: int, table: str, column: str) -> None:
        if action == sqlite3.SQLITE_READ:
            self.read.setdefault(folded(table), set()).add(folded(column))
        elif action in _CHANGES:
            self.changed.append((folded(table), folded(column)))


def check(scratch: Scratch, statement: Statement, explain: bool = True) -> sqlite3.Cursor:
    """Compile or run a statement, with its errors saying where they are."""
    names = statement.parameters
    blanks = {name[1:]: None for name in names if name} or [None] * len(names)
    try:
        with scratch.guarded(altering=statement.verb == "ALTER"):
            return scratch.execute("EXPLAIN " * explain + statement.text, blanks)
    except SqlError as failure:
        with scratch.guarded():
            place = place_of(failure, statement, scratch.connection)
        raise SqlError(failure.message + place) from None


def compile_statement(scratch: Scratch, statement: Statement, schema: Schema) -> Compiled:
    accesses = _Accesses()
    scratch.observer = accesses.observe
    try:
        width = _width(check(scratch, statement), statement)
    finally:
        scratch.observer = None
    named = dict.fromkeys(_names(statement.tokens, schema, set()))
    for name in accesses.read:
        if name not in schema.sql_of and guard.refused_table(name):
            raise Unsupported(f"Reading {name} is not supported.")

    # Virtual tables such as json_each report writes of their own when they are first used.
    changed = [change for change in accesses.changed if change[0] in schema.relations]
    target = schema.relations[changed[0][0]] if changed else None
    if target and target.derivation:
        base = schema.by_id[target.derivation.base]
        raise SqlError(
            f"cannot modify {target.name} because it is a materialized view; write to {base.name}"
        )
    insertion = None
    if target and statement.verb in ("INSERT", "REPLACE"):
        insertion = insertion_of(statement, target)
    if target and target.rowid_index is None and target.rowid_slot is not None:
        sets_rowid = any(column not in ("", *target.declared_names) for _, column in changed)
        if sets_rowid or (insertion and insertion.names_rowid):
            raise Unsupported(
                f"Setting the rowid of {target.name} is not supported, since the table is "
                "keyed by other columns."
            )

    replaces = bool(target and _may_replace(statement, schema.sql_of[folded(target.name)]))
    try:
        shape = shape_of(statement, schema, replaces)
        unaccounted = accesses.read.keys() - {folded(use.relation.name) for use in shape.uses}
        if insertion:
            # The conflict clause and RETURNING read the rows that the insert itself fetches.
            unaccounted -= {changed[0][0]}
    except Unfamiliar:
        shape, unaccounted = Shape(natural=True), set(named)
    for name, relation in schema.relations.items() if unaccounted else ():
        if name in unaccounted:
            shape.flat = None
            shape.uses.append(Use(len(shape.uses), relation, ""))

    relations = {use.relation.table.id: use.relation for use in shape.uses}
    own_tables = [name for name in named if name not in schema.sql_of]
    # Loading a row for a write tests all its table's CHECKs.
    checked = (r for r in relations.values() if target and r.has_checks)
    loads = [f"INSERT INTO {quoted(relation.name)} DEFAULT VALUES" for relation in checked]
    # A write also works out the expressions of its table's materialized views.
    for view in schema.views_by_base.get(target.table.id, ()) if target else ():
        assert target and view.derivation
        loads.append(view.derivation.measuring_sql(quoted(target.name)))
    return Compiled(
        statement,
        shape,
        {
            table: _slots(relation, accesses, shape, statement, relation is target)
            for table, relation in relations.items()
        },
        [schema.views[name] for name in named if name in schema.views],
        width,
        any(name in _SCHEMA_TABLES or name.startswith("pragma_") for name in own_tables),
        SEQUENCE_TABLE in named and any(r.autoincrement for r in schema.relations.values()),
        target,
        insertion,
        replaces,
        len(shape.uses) <= BRIEF_USES
        and not any(relation.computes for relation in (*relations.values(), target) if relation)
        and all(name not in schema.views and not name.startswith("sqlite_") for name in named)
        and all(_has_no_loops(scratch, each) for each in (statement, *map(parse, loads))),
        bool(target and statement.verb == "UPDATE" and _sets_a_key(target, changed)),
    )


def _sets_a_key(target: Relation, changed: list[tuple[str, str]]) -> bool:
    parts = (*target.key, *(part for unique in target.uniques for part in unique.parts))
    fields = (target.by_name.get(column) for _, column in changed)
    return not {part.slot for part in parts}.isdisjoint(field.slot for field in fields if field)


def _has_no_loops(scratch: Scratch, statement: Statement) -> bool:
    """Other than over its tables. Nor may it call what could make a value much longer."""
    if len(statement.text) > BRIEF_CHARACTERS or any(
        token.word == "WITH" for token in walk(statement.tokens)
    ):
        return False
    scratch.connection.text_factory = bytes
    try:
        program = check(scratch, statement).fetchall()
    finally:
        scratch.connection.text_factory = str
    called = {step[5].partition(b"(")[0] for step in program if step[1] in _CALLS}
    # Nested subqueries can flatten into a program that is far longer than their text.
    if len(program) > BRIEF_STEPS:
        return False
    return called <= _CHEAP_FUNCTIONS and _COSTLY_STEPS.isdisjoint(step[1] for step in program)


def _may_replace(statement: Statement, table_sql: str) -> bool:
    opening = words(statement.tokens[statement.verb_place :][:3])
    by_default = statement.verb == "UPDATE" and "replace" in folded(table_sql)
    return by_default or opening == ("UPDATE", "OR", "REPLACE")


def _width(program: sqlite3.Cursor, statement: Statement) -> int:
    if statement.verb in WRITES and find(statement.tokens, "RETURNING") == len(statement.tokens):
        program.close()
        return 0
    # The listing shows blob literals as text.
    program.connection.text_factory = bytes
    try:
        return max((step[3] for step in program if step[1] == b"ResultRow"), default=0)
    finally:
        program.connection.text_factory = str


def _names(tokens: Tokens, schema: Schema, views_seen: set[str]) -> Iterator[str]:
    """Everything that could be a table's name, here and in the views that could be meant."""
    for token in walk(tokens):
        if token.kind in (Kind.WORD, Kind.QUOTED, Kind.STRING):
            yield (name := token.name)
            if name in schema.views and name not in views_seen:
                views_seen.add(name)
                yield from _names(tokenize(schema.sql_of[name]), schema, views_seen)


def _slots(
    relation: Relation, accesses: _Accesses, shape: Shape, statement: Statement, changed: bool
) -> tuple[int, ...]:
    read = accesses.read.get(folded(relation.name))
    # INSERT ... SELECT * can copy a table without the authorizer's hearing of it.
    if (
        read is None
        or changed
        or shape.natural
        or (statement.verb in WRITES and relation.has_checks)
    ):
        return relation.slots
    wanted = {
        relation.by_name[name].slot for name in (read | shape.using) & relation.by_name.keys()
    }
    return tuple(slot for slot in relation.slots if slot in wanted or slot in relation.required)
