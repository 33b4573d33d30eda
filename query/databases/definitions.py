"""Finds the database that a CREATE, DROP or ALTER changes, and has SQLite judge it among the rest.

The change itself then runs on that database's own schema. Temporary views and triggers are in none,
so they are read back from the SQLite that judged it.
"""

from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import apsw

from quorlite.nodes.sqlite import SQLITE_FAILURES
from quorlite.protocol.errors import Unsupported
from quorlite.protocol.operations import Settings
from quorlite.query.parse.definition_text import Edit
from quorlite.query.parse.statement import Statement, parse
from quorlite.query.parse.table_names import Mention, Subject, names_in_definition
from quorlite.query.parse.tokens import Tokens, find, quoted, source_text, unquoted
from quorlite.query.schema.alterations import replaces_column
from quorlite.query.schema.databases import Databases
from quorlite.query.schema.errors import place_of, translated
from quorlite.query.schema.model import Definition
from quorlite.query.schema.renaming import MAIN, TEMP, Meaning, renamed
from quorlite.query.scratch.apart import Apart


class Verdict(NamedTuple):
    """Holds what a statement that SQLite has accepted comes to."""

    roaming: tuple[Definition, ...]
    # This is the plain CREATE TABLE that a CREATE TABLE ... AS stands for.
    table_sql: str = ""


def target_of(statement: Statement, subject: Subject, databases: Databases) -> str | None:
    """Return the database that a statement changes, or None if it names one that is unknown."""
    name = subject.name
    if statement.verb != "CREATE":
        kind = "table" if subject.kind == "view" else subject.kind
        return databases.holder_of(name, kind) or (None if name.database else MAIN)
    if statement.temporary:
        return TEMP
    if name.database:
        return databases.holder_of(name)
    return TEMP if subject.table and databases.holder_of(subject.table) == TEMP else MAIN


def is_roaming(statement: Statement, subject: Subject, databases: Databases) -> bool:
    """Say whether a statement on `temp` is about a view or a trigger."""
    if statement.verb == "CREATE":
        return subject.kind in ("view", "trigger") and not statement.materialized
    kind = "view" if subject.kind == "table" else subject.kind
    return databases.is_roaming(kind, subject.name)


def refuse_unseen_writes(subject: Subject, databases: Databases) -> None:
    """Refuse a temporary trigger on a table that changes without SQL's seeing it."""
    if subject.table and (holder := databases.holder_of(subject.table)):
        table = databases.schemas[holder].relations.get(subject.table.token.name)
        if table and (table.name == "kv" or table.derivation):
            raise Unsupported("A trigger is not supported on kv or on a materialized view.")


def is_extension(statement: Statement) -> bool:
    """Say whether a statement is one that SQLite does not know."""
    sets_options = statement.verb == "ALTER" and bool(statement.options)
    return statement.materialized or sets_options or replaces_column(statement)


def query_of(statement: Statement, subject: Subject) -> Tokens:
    """Return the query of a CREATE TABLE ... AS, or no tokens for any other statement."""
    is_table = (statement.verb, subject.kind) == ("CREATE", "table")
    return statement.tokens[find(statement.tokens, "AS") + 1 :] if is_table else ()


def judge(
    statement: Statement, subject: Subject, target: str, databases: Databases, settings: Settings
) -> Verdict:
    """Run a statement on empty databases, or raise its error. This runs on a worker's thread."""
    text, query = statement.text, query_of(statement, subject)
    if query:
        text = f"{text[: query[0].start]}SELECT * FROM ({source_text(text, query)}) LIMIT 0"
    if statement.temporary:
        start = statement.tokens[1].start
        text = f"{text[:start]}TEMP {text[start:]}"
    with closing(Apart(databases)) as apart:
        connection = apart.connection
        connection.config(apsw.SQLITE_DBCONFIG_ENABLE_FKEY, bool(settings.foreign_keys))
        connection.config(apsw.SQLITE_DBCONFIG_LEGACY_ALTER_TABLE, settings.legacy_alter_table)
        try:
            connection.execute(text, [None] * len(statement.parameters)).fetchall()
        except SQLITE_FAILURES as failure:
            place = place_of(failure, statement, exact=text == statement.text)
            raise translated(failure, place) from None
        if not query:
            return Verdict(apart.roaming())
        listed = f"SELECT sql FROM {quoted(target)}.sqlite_master WHERE name = ? COLLATE NOCASE"
        tables = connection.execute(f"{listed} AND type = 'table'", [unquoted(subject.name.token)])
        return Verdict(apart.roaming(), tables.get or "")


def at_home(statement: Statement, subject: Subject, target: str) -> Statement:
    """Return a statement without its database's alias, which another connection may not use."""
    if target == MAIN:
        return statement

    def meaning(mention: Mention) -> Meaning | None:
        database = mention.name.database
        if mention.has_namesake:
            raise Unsupported(
                f"A definition in {target} cannot use both a table and a common table of one name."
            )
        return Meaning(target) if database is None or database.name == target else None

    names, own = names_in_definition(statement.tokens, subject), subject.name
    more = [Edit(own.start, own.token.start, " ")] if subject.table and own.database else []
    text = renamed(statement.source, names, meaning, "", more)
    return replace(parse(text), restoring=statement.restoring)
