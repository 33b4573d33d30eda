"""Implements the containment of one JSON document in another, for peewee's `JSONField`.

It is that of PostgreSQL's `@>`: an object contains some of its members, and an array some of its
elements, in any order. At the top, an array also contains a scalar that is one of its elements.
"""

import json
from typing import Any

from quorlite.protocol.sql_values import SqlValue

# Arrays of objects are compared pair by pair. This many comparisons take about half a second.
MOST_COMPARISONS = 1_000_000
# Python's own limit depends on its version and on the stack, and replicas must agree.
MOST_DEPTH = 100


def contains(document: SqlValue, part: SqlValue) -> int | None:
    """Say whether a document contains another, or give NULL if either is not JSON."""
    try:
        whole, wanted = _parsed(document), _parsed(part)
    except _NotJson:
        return None
    if isinstance(whole, list) and not isinstance(wanted, dict | list):
        wanted = [wanted]
    return int(_Comparison().contains(whole, wanted))


class _NotJson(Exception):
    """A value is not the text of a JSON document."""


def _parsed(value: SqlValue) -> Any:
    if not isinstance(value, str | bytes):
        raise _NotJson
    too_deep = ValueError(f"a document may be nested {MOST_DEPTH} deep")
    try:
        document = json.loads(value)
    except ValueError:
        raise _NotJson from None
    except RecursionError:
        raise too_deep from None
    level = [document]
    for _ in range(MOST_DEPTH + 1):
        level = [each for each in level if isinstance(each, dict | list)]
        if not level:
            return document
        level = [v for each in level for v in (each.values() if isinstance(each, dict) else each)]
    raise too_deep


class _Comparison:
    def __init__(self) -> None:
        self._left = MOST_COMPARISONS

    def contains(self, whole: Any, part: Any) -> bool:
        self._spend(1)
        if isinstance(part, dict):
            return isinstance(whole, dict) and all(
                name in whole and self.contains(whole[name], value) for name, value in part.items()
            )
        if isinstance(part, list):
            return isinstance(whole, list) and self._has_elements(whole, part)
        return _scalar(whole) == _scalar(part)

    def _has_elements(self, whole: list[Any], part: list[Any]) -> bool:
        self._spend(len(whole) + len(part))
        scalars = {_scalar(each) for each in whole if not isinstance(each, dict | list)}
        return all(
            any(self.contains(each, wanted) for each in whole)
            if isinstance(wanted, dict | list)
            else _scalar(wanted) in scalars
            for wanted in part
        )

    def _spend(self, comparisons: int) -> None:
        self._left -= comparisons
        if self._left < 0:
            raise ValueError(f"the documents need over {MOST_COMPARISONS:,} comparisons")


def _scalar(value: Any) -> tuple[bool, Any]:
    """Return a key under which 1 equals 1.0, and does not equal true."""
    return isinstance(value, bool), value
