"""Orders the rows of a table that refers to itself, so that each batch of them has its parents."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from quorlite._blocking.database import Database

_SELF_REFERENCES = """
SELECT id, lower("from"),
  lower(coalesce("to", (SELECT name FROM pragma_table_info(?1) WHERE pk = seq + 1)))
FROM pragma_foreign_key_list(?1) WHERE "table" = ?1 COLLATE NOCASE ORDER BY id, seq
"""


class SelfReferences:
    """Holds the foreign keys from a table to itself, and finds a row's values for them."""

    def __init__(self, db: Database, table: str) -> None:
        self._children: dict[int, list[str]] = {}
        self._parents: dict[int, list[str]] = {}
        for key, child, parent in db.sql(_SELF_REFERENCES, [table]).rows:
            self._children.setdefault(key, []).append(child.lower())
            self._parents.setdefault(key, []).append((parent or "").lower())

    def __bool__(self) -> bool:
        return bool(self._children)

    def links(self, columns: Sequence[str], values: Sequence[Any]) -> tuple[list[str], list[str]]:
        """Return the links that a row offers as a parent, and those that it needs as a child."""
        row = dict(zip(map(str.lower, columns), values, strict=True))
        return _links(self._parents, row), _links(self._children, row)


def _links(keys: Mapping[int, list[str]], row: Mapping[str, Any]) -> list[str]:
    spelled = ([key, *(_loosely(row.get(name)) for name in names)] for key, names in keys.items())
    return [repr(link) for link in spelled if None not in link]


def _loosely(value: Any) -> Any:
    """Give equal results for values that any affinity or collation could make equal.

    A false match only moves a row forward, and the cluster still judges it.
    """
    if isinstance(value, str):
        for number in (int, float):
            with suppress(ValueError):
                return _loosely(number(value))
        return value.rstrip(" ").lower()
    return int(value) if isinstance(value, float) and value.is_integer() else value


def parents_first(rows: int, parents_of: Callable[[int], Iterable[int]]) -> Iterator[list[int]]:
    """Yield the numbers of all rows in order, but with each parent moved ahead of its children.

    Each list has one row, or else the rows of a cycle, which must be written together. This is
    Tarjan's algorithm, and it remembers only the rows that it moves.
    """
    moved: set[int] = set()
    visits = count()
    for first in range(rows):
        # These are the rows that are reached and not yet yielded, each with its time of visit.
        waiting = {} if first in moved else {first: next(visits)}
        lowest = dict(waiting)
        path = [(row, iter(parents_of(row))) for row in waiting]
        while path:
            row, parents = path[-1]
            if (parent := next(parents, None)) is None:
                path.pop()
                if lowest[row] < waiting[row]:
                    child = path[-1][0]
                    lowest[child] = min(lowest[child], lowest[row])
                    continue
                group = [waiting.popitem()[0]]
                while group[-1] != row:
                    group.append(waiting.popitem()[0])
                moved.update(group)
                yield sorted(group)
            elif parent in waiting:
                lowest[row] = min(lowest[row], waiting[parent])
            elif parent > first and parent not in moved:
                waiting[parent] = lowest[parent] = next(visits)
                path.append((parent, iter(parents_of(parent))))
        moved.discard(first)
