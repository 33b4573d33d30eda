"""Switches whether foreign keys are enforced for connections that have not chosen.

A statement trusts its tables' markers, and does not read the schema's row. So the switch gives a
new revision to every table at either end of a foreign key. Their markers are locked before the
search for orphans, which waits out every writer that still goes by the old setting.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from msgspec.structs import replace

from quorlite.protocol.errors import ConstraintViolation, SqlError
from quorlite.query.execute.session import EVERY_DATABASE, StatementSession
from quorlite.query.parse.tokens import literal
from quorlite.query.schema.foreign_keys import actions_in_words, foreign_keys_in
from quorlite.query.schema.model import Schema
from quorlite.query.schema.orphans import orphans_in_words, orphans_query
from quorlite.query.schema.reindexing import revised
from quorlite.query.write.schema_writes import lock_markers, write_schema

# Given a query and a database's name, such a function runs it in the session's transaction.
Ask = Callable[[str, str], Awaitable[Sequence[Sequence[Any]]]]


async def set_foreign_keys(session: StatementSession, on: bool, ask: Ask) -> list[str]:
    """Store the setting unless orphans forbid it, and return the actions that it lets run."""
    session.enter(EVERY_DATABASE)
    await session.hold_schema(exclusive=True)
    old, shared = session.schema, session.shared
    new = old if old.foreign_keys == on else _switched(session)
    await lock_markers(session, new)
    if on:
        await _refuse_orphans(shared, ask)
    if new is not old:
        await write_schema(session, new)
        session.enter(None)
        await write_schema(session, replace(revised(session.schema, ()), foreign_keys=on))
    every = shared.databases.values() if on else ()
    tables = ({r.name: each.sql_of[name] for name, r in each.relations.items()} for each in every)
    return [action for some in tables for action in actions_in_words(some)]


def _switched(session: StatementSession) -> Schema:
    schema = session.schema
    ends = {name for key in foreign_keys_in(schema) for name in (key.child, key.parent)} - {"kv"}
    relations = [relation for name, relation in schema.relations.items() if name in ends]
    for relation in relations:
        session.require_fresh(relation)
    renewed = (replace(r, table=replace(r.table, revision=schema.revision + 1)) for r in relations)
    return revised(schema, renewed)


async def _refuse_orphans(shared: Schema, ask: Ask) -> None:
    found: list[str] = []
    for database, schema in shared.databases.items():
        where = f" in the database {literal(database)}" if database else ""
        for child in dict.fromkeys(key.child for key in foreign_keys_in(schema)):
            try:
                orphans = await ask(orphans_query(schema.relations[child].name), database)
                found += (each + where for each in orphans_in_words(orphans))
            except SqlError as error:
                found.append(f"a foreign key{where} that cannot be checked ({error.message})")
    if found:
        state = "are on already" if shared.foreign_keys else "stay off"
        raise ConstraintViolation(
            f"Foreign keys {state}, and the cluster has {'; '.join(found)}. PRAGMA "
            "foreign_key_check lists every orphan. Give each a parent or delete it, and try again."
        )
