"""Disables just those parts of a stored definition that this SQLite cannot compile.

Another build may have had a function or a collation that this one lacks. An expression that names
one becomes a call of `quorlite_disabled` on its own text and its columns, and a collation becomes
`quorlite_disabled`. Both fail if they are ever used. The change is for good, as a dump would show.
The same goes for an expression that replicas could compute differently.
"""

from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import count, pairwise

import apsw
from msgspec.structs import replace

from quorlite.nodes import sqlite
from quorlite.nodes.sqlite import DISABLED, connect, define
from quorlite.protocol.errors import SqlError, Unsupported
from quorlite.query.parse.definition_text import (
    Clause,
    Edit,
    IndexText,
    TableText,
    edited,
    names_in,
)
from quorlite.query.parse.statement import Statement, parse
from quorlite.query.parse.tokens import (
    Kind,
    Tokens,
    find,
    folded,
    literal,
    quoted,
    source_text,
    split,
    tokenize,
    walk,
    words,
)
from quorlite.query.schema.introspection import Introspector
from quorlite.query.schema.model import (
    DISABLED_COLLATION,
    GENERATED,
    Definition,
    KeyPart,
    Relation,
    Schema,
)
from quorlite.query.schema.stored_expressions import check_stored_expressions
from quorlite.query.scratch.database import ScratchDatabase

_COLLATIONS = ("BINARY", "NOCASE", "RTRIM", DISABLED_COLLATION)
# A function may take 1,000 arguments.
_MOST_COLUMNS = 999
# SQLite raises the first for a definition, and `check_stored_expressions` the others.
_REFUSALS = (apsw.SQLError, SqlError, Unsupported)


def usable_schema(stored: bytes) -> Schema:
    """Decode a schema, and make it one that this SQLite accepts, whichever build stored it."""
    schema = Schema.decode(stored)
    if schema.accepted_by == sqlite.BUILD:
        return schema
    attached = tuple((name, _usable_database(each)) for name, each in schema.attached)
    return replace(_usable_database(schema), attached=attached)


def _usable_database(schema: Schema) -> Schema:
    by_table: dict[str, list[Definition]] = {}
    for definition in schema.definitions:
        # SQLite looks up a trigger's functions and collations only when it is about to fire.
        if definition.type != "trigger":
            by_table.setdefault(folded(definition.table), []).append(definition)
    usable: dict[Definition, str] = {}
    relations = dict(schema.relations)
    for name, (first, *indexes) in by_table.items():
        if name not in relations:
            stand_in = f"CREATE VIEW {quoted(first.name)} AS SELECT {_disabled_call(first.sql, ())}"
            usable[first] = first.sql if _accepts(first.sql) else stand_in
            continue
        table = usable_table(first.sql)
        if _columns_of(table) != _declared(relations[name]):
            table = _read_only_table(relations[name], first.sql)
        sqls = {first: table} | {index: usable_index(table, index.sql) for index in indexes}
        usable |= sqls
        if relations[name].computes or any(d.sql != sql for d, sql in sqls.items()):
            again = described_again(relations[name], list(sqls.values()))
            # Replicas build indexes only for a new revision, which recording them brings.
            outdated = relations[name].indexes is None
            relations[name] = replace(again, indexes=None) if outdated else again
    definitions = tuple(replace(d, sql=usable.get(d, d.sql)) for d in schema.definitions)
    return replace(schema, definitions=definitions, relations=relations)


def usable_statement(create: Statement, schema: Schema) -> Statement:
    """Give a CREATE from a backup with whatever this SQLite lacks disabled."""
    tokens, text = create.tokens, create.text
    on = tokens[find(tokens, "ON") + 1 :]
    if words(tokens[1:2]) == ("TABLE",) and find(tokens, "AS") == len(tokens):
        text = usable_table(text) if any(token.kind is Kind.GROUP for token in tokens) else text
    elif "INDEX" in words(tokens[1:3]) and len(on) > 1 and on[0].name in schema.relations:
        text = usable_index(schema.sql_of[on[0].name], text) if on[1].items else text
    if text == create.text:
        return create
    usable = parse(text)
    usable.options, usable.restoring = create.options, True
    return usable


def stand_in_for_missing(scratch: ScratchDatabase, statement: Statement) -> None:
    """Define whatever a query names and this SQLite lacks, so that its columns can be found."""

    def compare(one: str, other: str) -> int:
        return (one > other) - (one < other)

    scratch.reusable = False
    scratch.connection.create_collation(DISABLED, compare)
    scratch.connection.collation_needed(lambda database, n: database.create_collation(n, compare))
    for name, group in pairwise(walk(statement.tokens[find(statement.tokens, "AS") :])):
        if not name.is_name or group.kind is not Kind.GROUP or name.word == "CAST":
            continue
        arguments = len(split(group.items))
        if not _accepts(f"EXPLAIN SELECT {name.text}({', '.join(['NULL'] * arguments)})"):
            define(scratch.connection, name.name, lambda *_: None, arguments, deterministic=True)
            scratch.stand_ins.add(name.name)


def usable_table(sql: str) -> str:
    """Return a CREATE TABLE with as few parts disabled as this SQLite needs to accept it.

    It is returned as it is if SQLite accepts it, or refuses it for some other reason.
    """
    if _columns_of(sql):
        return sql
    table = TableText(sql)
    collated = (c.tokens for c in table.of_kind("COLLATE", "PRIMARY", "UNIQUE"))
    collations = [edit for tokens in collated for edit in _missing_collations(tokens)]
    clauses = enumerate(table.of_kind("CHECK", "DEFAULT", "AS"))
    disabled = [_disabled_clause(sql, table, clause, number) for number, clause in clauses]
    if not _columns_of(edited(sql, collations + disabled)):
        return sql
    for edit in list(disabled):
        others = [other for other in disabled if other is not edit]
        if _columns_of(edited(sql, collations + others)):
            disabled = others
    return edited(sql, collations + disabled)


def usable_index(table_sql: str, sql: str) -> str:
    """Return a CREATE INDEX as it is, or disabled if this SQLite cannot compute it.

    A unique index that is disabled refuses the writes that need it. Any other does nothing.
    """
    table, index = TableText(table_sql), IndexText(sql)
    named = names_in(index.rest)
    incomparable = {c.column for c in table.of_kind("COLLATE") if c.tokens[1].name == DISABLED}
    if _accepts(table_sql, sql) and (DISABLED in named or not named & incomparable):
        return sql
    call = _disabled_call(source_text(sql, index.rest), _columns_in(table, index.rest))
    return edited(sql, [index.with_terms(call if index.unique else f"CASE WHEN 0 THEN {call} END")])


def _accepts(*statements: str) -> bool:
    with closing(connect()) as connection, suppress(*_REFUSALS):
        for statement in statements:
            connection.execute(statement)
            check_stored_expressions(tokenize(statement))
        return True
    return False


def _columns_of(table_sql: str) -> list[tuple[str, bool]]:
    """Give each column's name and whether it is generated, or none if a row cannot be inserted."""
    with closing(connect()) as connection, suppress(*_REFUSALS):
        connection.execute(table_sql)
        check_stored_expressions(tokenize(table_sql))
        name = connection.execute("SELECT name FROM sqlite_master ORDER BY rowid LIMIT 1").get
        # SQLite looks for the functions of a DEFAULT only when it compiles a use of it.
        connection.execute(f"INSERT INTO {quoted(name)} DEFAULT VALUES", explain=1).close()
        listed = connection.execute("SELECT name, hidden FROM pragma_table_xinfo(?)", (name,))
        return [(column, bool(hidden)) for column, hidden in listed]
    return []


def _declared(relation: Relation) -> list[tuple[str, bool]]:
    return [(field.name, field.slot == GENERATED) for field in relation.fields[: relation.declared]]


def _missing_collations(tokens: Tokens) -> Iterator[Edit]:
    for before, name in pairwise(walk(tokens)):
        if before.keyword == "COLLATE" and name.name.upper() not in _COLLATIONS:
            yield Edit(name.start, name.end, f" {DISABLED} /* {name.name.replace('*/', '')} */")


def _disabled_clause(sql: str, table: TableText, clause: Clause, number: int) -> Edit:
    assert clause.group
    # Naming its columns has SQLite test a CHECK only when one of them is written.
    columns = _columns_in(table, clause.operand) if clause.kind != "DEFAULT" else []
    if clause.kind == "AS":
        generated = {each.column for each in table.of_kind("AS")}
        columns = [name for name in columns if name not in generated]
    call = _disabled_call(source_text(sql, clause.operand), columns)
    # Only a constraint that has a name can be dropped.
    name = f"CONSTRAINT disabled_{number + 1} " * (clause.kind == "CHECK" and not clause.name)
    return Edit(clause.tokens[0].start, clause.group.end, f"{name}{clause.kind} ({call})")


def _columns_in(table: TableText, tokens: Tokens) -> list[str]:
    named = names_in(tokens)
    return [name for name in table.columns if name in named]


def _disabled_call(text: str, columns: Iterable[str]) -> str:
    return f"{DISABLED}({', '.join([literal(text), *map(quoted, columns)][: 1 + _MOST_COLUMNS])})"


def _read_only_table(relation: Relation, sql: str) -> str:
    """Define a table that SQLite no longer reads as it did. Its rows can be read and deleted."""
    parts = []
    for field in relation.fields[: relation.declared]:
        part = f"{quoted(field.name)} {field.affinity} COLLATE {_usable(field.collation)}"
        if field.slot == GENERATED:
            part += f" AS ({_disabled_call(field.name, ())})"
        parts.append(part + " PRIMARY KEY" * (field.slot == relation.rowid_slot))
    stored = (name for name, generated in _declared(relation) if not generated)
    parts.append(f"CONSTRAINT disabled_definition CHECK ({_disabled_call(sql, stored)})")
    if relation.rowid_slot is not None:
        return f"CREATE TABLE {quoted(relation.name)} ({', '.join(parts)})"
    fields = ((relation.by_slot[part.slot], _usable(part.collation)) for part in relation.key)
    key = ", ".join(f"{quoted(f.name)} COLLATE {name}" for f, name in fields if f.not_null)
    parts.append(f"PRIMARY KEY ({key})")
    return f"CREATE TABLE {quoted(relation.name)} ({', '.join(parts)}) WITHOUT ROWID"


def _usable(collation: str) -> str:
    return collation if collation in _COLLATIONS else DISABLED_COLLATION


def described_again(relation: Relation, sqls: list[str]) -> Relation:
    """Return a relation as this SQLite reads it from these usable definitions."""

    def usable(parts: tuple[KeyPart, ...]) -> tuple[KeyPart, ...]:
        return tuple(KeyPart(part.slot, _usable(part.collation)) for part in parts)

    uniques = tuple(replace(unique, parts=usable(unique.parts)) for unique in relation.uniques)
    earlier = replace(relation, key=usable(relation.key), uniques=uniques)
    # A hidden table that is new here is never used, since the rebuild replaces them all.
    unused_ids = count(relation.table.id + 1)
    with closing(connect()) as connection:
        for sql in sqls:
            connection.execute(sql)
        introspector = Introspector(connection, relation.table.revision, lambda: next(unused_ids))
        return introspector.describe(relation.name, sqls[0], earlier)
