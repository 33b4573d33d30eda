"""Keeps the functions and collations that a program has defined on its connection.

SQL runs on the nodes, which cannot call them. Most statements never need them, so defining one
succeeds, and only a statement that does need it fails. The nodes are told the names, since one of
their own functions must never stand in for the program's.
"""

import re
from collections.abc import Callable
from typing import Any

from quorlite.protocol.errors import SqlError, own_definition_failure

Scalar = Callable[..., Any]

ANY_NUMBER = -1
_MISSING = re.compile(r"(?:no such|unknown) (function|collation)(?: sequence)?: (.+?)(?:\(\))?$")


def folded(name: str) -> str:
    """Return a name with its ASCII letters in lower case, which is how SQLite compares names."""
    return name.encode().lower().decode()


class OwnFunctions:
    """Holds one connection's definitions."""

    def __init__(self) -> None:
        # The key is a name and a number of arguments. An aggregate has None, as it is never called.
        self._functions: dict[tuple[str, int], Scalar | None] = {}
        self._collations: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._functions or self._collations)

    def names(self, kind: str) -> set[str]:
        """Return the names of all that is a "function", or a "collation"."""
        return {name for name, _ in self._functions} if kind == "function" else self._collations

    def define(self, name: str, arguments: int, function: Scalar | None) -> None:
        self._functions[folded(name), arguments] = function

    def remove(self, name: str, arguments: int) -> None:
        self._functions.pop((folded(name), arguments), None)

    def set_collation(self, name: str, is_defined: bool) -> None:
        (self._collations.add if is_defined else self._collations.discard)(folded(name))

    def scalar(self, name: str, arguments: int) -> Scalar | None:
        """Return the scalar function that such a call would reach, if the program has one."""
        functions, name = self._functions, folded(name)
        return functions.get((name, arguments), functions.get((name, ANY_NUMBER)))

    def explain(self, error: SqlError) -> None:
        """Raise the true cause if the nodes miss something that the program has defined."""
        found = _MISSING.search(error.problem) if self else None
        if found and folded(found[2]) in self.names(found[1]):
            raise own_definition_failure(found[1], found[2]) from error
