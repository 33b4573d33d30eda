"""Finds the children of some parents, by queries that lock what they read."""

from collections.abc import Awaitable, Callable, Collection, Iterable

from quorlite.protocol.answers.plan import Strategy
from quorlite.protocol.errors import ConstraintViolation
from quorlite.protocol.items import Values
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.analysis.links import Link
from quorlite.query.execute.session import StatementSession

# So many children are enough to show that a parent may not go.
FIRST_CHILDREN = 100

# This runs a query in the transaction, perhaps by a given strategy, and gives its rows.
Query = Callable[[StatementSession, str, list[SqlValue], Strategy | None], Awaitable[list[Values]]]


def violation() -> ConstraintViolation:
    return ConstraintViolation("FOREIGN KEY constraint failed", "SQLITE_CONSTRAINT_FOREIGNKEY")


async def children_of(
    session: StatementSession, query: Query, link: Link, keys: Iterable[Values], ending: str
) -> list[Values]:
    """Return stored rows, among which are the children of these parents."""
    rows: list[Values] = []
    # With a LIMIT, a scan would first be tried as a search.
    strategy: Strategy | None = None if link.is_indexed else "ship"
    for sql, parameters in link.children_queries(list(keys), ending):
        rows += map(link.child.in_slots, await query(session, sql, parameters, strategy))
    return rows


async def has_children(
    session: StatementSession, query: Query, link: Link, keys: Collection[Values]
) -> bool:
    items = set(map(link.item_of, keys))
    for ending in (f"LIMIT {FIRST_CHILDREN}", ""):
        rows = await children_of(session, query, link, keys, ending)
        if any(link.item_of(link.in_child.of(row)) in items for row in rows):
            return True
        if len(rows) < FIRST_CHILDREN:
            break
    return False
