"""Lets SQL run that has more parameters than SQLite has variables.

Those past its limit become calls of a function that gives their values. Like a variable, such a
call is constant, and has neither affinity nor collation.
"""

import re
from collections.abc import Mapping, Sequence

import apsw

from quorlite.nodes.sqlite import define
from quorlite.protocol.sql_lexer import parameters_in
from quorlite.protocol.sql_values import SqlValue

MOST_VARIABLES = 32_766
PARAMETER = "quorlite_parameter"
_CALL = re.compile(rf"{PARAMETER}\((\d+)\)")

Bindings = Sequence[SqlValue] | Mapping[str, SqlValue]


class OverflowBindings:
    """Holds the text and the bindings that SQLite is given in place of a statement's own."""

    def __init__(self, sql: str, bindings: Bindings) -> None:
        # This has the spelling and the value of each parameter that has become a call, by number.
        self._calls: dict[int, tuple[str, SqlValue]] = {}
        variables: dict[int, SqlValue] = {}
        parts: list[str] = []
        copied = 0
        for start, spelling, number in parameters_in(sql):
            value = (
                bindings[spelling[1:]] if isinstance(bindings, Mapping) else bindings[number - 1]
            )
            if number <= MOST_VARIABLES:
                variables[number] = value
                continue
            self._calls[number] = (spelling, value)
            # A parameter needs no space after a keyword, and a call does.
            gap = " " * sql[start - 1].isalnum()
            parts += (sql[copied:start], f"{gap}{PARAMETER}({number})")
            copied = start + len(spelling)
        self.sql = "".join([*parts, sql[copied:]])
        self.bindings = [variables.get(number + 1) for number in range(max(variables, default=0))]

    def define_in(self, connection: apsw.Connection) -> None:
        """Give the connection the function that the text calls."""
        define(connection, PARAMETER, self._value, 1, deterministic=True)

    def as_written(self, column: str) -> str:
        """Give the name that a result column has in the statement's own text."""
        return _CALL.sub(lambda call: self._calls.get(int(call[1]), [call[0]])[0], column)

    def _value(self, number: SqlValue) -> SqlValue:
        # A user's SQL can call it too, with anything.
        return self._calls[number][1] if isinstance(number, int) and number in self._calls else None
