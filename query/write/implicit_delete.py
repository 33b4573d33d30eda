"""Empties a table that is about to be dropped, as SQLite does if it enforces foreign keys."""

from collections.abc import Awaitable, Callable

from quorlite.protocol.errors import ConstraintViolation
from quorlite.query.analysis.links import Link, links_in
from quorlite.query.execute.session import StatementSession
from quorlite.query.parse.statement import Statement
from quorlite.query.parse.tokens import quoted, words
from quorlite.query.schema.foreign_keys import CHANGING_ACTIONS
from quorlite.query.write.children import Query, violation
from quorlite.query.write.enforcement import unchosen_action


async def delete_before_drop(
    session: StatementSession,
    statement: Statement,
    query: Query,
    execute: Callable[[str], Awaitable[object]],
) -> None:
    """Delete the rows of a DROP TABLE's table, if any of them has a child in another table.

    A transaction that has had foreign keys off deletes none. Drizzle's migrations turn them on
    again after rebuilding one table, and count on SQLite's ignoring that when they drop the next.
    """
    if words(statement.tokens[:2]) != ("DROP", "TABLE") or statement.restoring:
        return
    if session.txn.connection.had_foreign_keys_off:
        return
    await session.hold_schema(exclusive=True)
    *before, named = statement.tokens
    if before[-1].word == "." and before[-2].name != "main":
        return
    table = session.schema.relations.get(name := named.name)
    if table is None or name == "kv" or table.derivation or not session.enforces_foreign_keys:
        return
    links = [link for link in links_in(session.schema).to(table) if link.child is not table]
    in_use = [link for link in links if await query(session, _any_child(link), [], None)]
    changing = [link for link in in_use if link.key.on_delete in CHANGING_ACTIONS]
    if changing and session.settings.foreign_keys is None:
        raise unchosen_action("DROP TABLE", changing[0])
    may_wait = session.settings.defer_foreign_keys or all(link.key.deferred for link in in_use)
    if in_use and not (changing or may_wait):
        raise _unchosen_check(in_use) if session.settings.foreign_keys is None else violation()
    if in_use:
        # The table's own triggers do not fire, though those of its children do.
        for trigger in session.schema.triggers_on.get(name, ()):
            await execute(f"DROP TRIGGER main.{quoted(trigger.name)}")
        await execute(f"DELETE FROM main.{quoted(table.name)}")


def _unchosen_check(links: list[Link]) -> ConstraintViolation:
    """Return SQLite's refusal with its remedy, for a program that never asked for enforcement."""
    children = ", ".join(sorted({link.child.name for link in links}))
    return ConstraintViolation(
        f"{violation().message}: DROP TABLE would delete rows of {links[0].parent.name} that have "
        f"children in {children}. This cluster enforces foreign keys by default. To rebuild or "
        "drop the table and leave the children alone, first run PRAGMA foreign_keys = OFF.",
        violation().sqlite_code,
    )


def _any_child(link: Link) -> str:
    pairs = zip(link.in_parent.fields, link.in_child.fields, strict=True)
    matches = " AND ".join(f"p.{quoted(one.name)} = c.{quoted(other.name)}" for one, other in pairs)
    tables = f"main.{quoted(link.child.name)} AS c JOIN main.{quoted(link.parent.name)} AS p"
    return f"SELECT 1 FROM {tables} ON {matches} LIMIT 1"
