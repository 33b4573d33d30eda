"""Lets a migration drop a table that it is rebuilding, and checks that no child is orphaned."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from quorlite.protocol.errors import ConstraintViolation
from quorlite.sqlalchemy._session import EngineSession

# A parent that has been renamed since cannot be told from the others, so all are then checked.
_CHILDREN = """
SELECT DISTINCT child.name FROM sqlite_master AS child, pragma_foreign_key_list(child.name) AS key
WHERE child.type = 'table' AND (key."table" = ?1 COLLATE NOCASE
  OR NOT EXISTS (SELECT 1 FROM sqlite_master WHERE name = ?1 COLLATE NOCASE))
"""
_ORPHAN = "SELECT parent FROM pragma_foreign_key_check(?) LIMIT 1"


@contextmanager
def children_left_alone(session: EngineSession, parent: str) -> Iterator[None]:
    """Turn foreign keys off for a block, and have the commit check those that refer to `parent`.

    Outside a transaction nothing could be undone, so there they stay as they are.
    """
    if not (session.transaction and _rows(session, "PRAGMA foreign_keys")[0][0]):
        yield
        return
    session.unchecked_parents.add(parent)
    with session.without_foreign_keys():
        yield


def check_children(session: EngineSession) -> None:
    """Raise if a table that refers to a rebuilt one has a row with no parent."""
    parents = session.unchecked_parents
    children = {name for parent in parents for [name] in _rows(session, _CHILDREN, parent)}
    for child in sorted(children):
        for [parent] in _rows(session, _ORPHAN, child):
            raise ConstraintViolation(
                f"FOREIGN KEY constraint failed: after the rebuild, {child} has a row with no "
                f"parent in {parent}. The migration is rolled back."
            )


def _rows(session: EngineSession, sql: str, *parameters: str) -> list[list[Any]]:
    result = session.execute(sql, parameters)
    assert result
    return result.rows
