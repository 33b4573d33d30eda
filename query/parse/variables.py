"""Lets SQL with any number of parameters compile in linear time, even past SQLite's limit on them.

SQLite searches a list for each named or numbered variable, and another for each variable that is
an operand, as in `? + 1`. So all but the first few parameters become calls of a function that gives
their values. Like a variable, such a call is constant, and has neither affinity nor collation.
"""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

import apsw

from quorlite.nodes.sqlite import define
from quorlite.protocol.sql_lexer import parameters_in
from quorlite.protocol.sql_values import SqlValue

MOST_VARIABLES = 32_766
# Searching lists of this length costs less than the calls would.
FEW_VARIABLES = 500
PARAMETER = "quorlite_parameter"
_STAND_IN = re.compile(rf"{PARAMETER}\(\d+\)|\?000\d+")
_LISTED_VARIABLE = re.compile(r"[(,]\s*+\?(?=\s*+[,)])")
_END_OF_ITEM = re.compile(r"\s*+[,)]")

Bindings = Sequence[SqlValue] | Mapping[str, SqlValue]


def suits_sqlite(sql: str, bindings: Bindings) -> bool:
    """Say whether SQLite binds these parameters in linear time, as they are written.

    It does so for a plain `?` that is a whole item of a list, as most of a bulk INSERT's are.
    """
    return len(bindings) <= FEW_VARIABLES or (
        len(bindings) <= MOST_VARIABLES and len(bindings) - _listed_in(sql) <= FEW_VARIABLES
    )


@lru_cache(maxsize=2)
def _listed_in(sql: str) -> int:
    return len(_LISTED_VARIABLE.findall(sql))


class OverflowBindings:
    """Holds the text and the bindings that SQLite is given in place of a statement's own."""

    def __init__(self, sql: str, bindings: Bindings) -> None:
        self._called: dict[SqlValue, SqlValue] = {}
        # This has the parameter's own spelling for each stand-in.
        self._spellings: dict[str, str] = {}
        # These are the pieces of the text, each as it was written and as SQLite is given it.
        self._pieces: list[tuple[str, str]] = []
        stand_ins: dict[int, str] = {}
        variables: dict[int, SqlValue] = {}
        copied, spare = 0, FEW_VARIABLES
        for start, spelling, number in parameters_in(sql):
            value = (
                bindings[spelling[1:]] if isinstance(bindings, Mapping) else bindings[number - 1]
            )
            end = start + len(spelling)
            if number <= FEW_VARIABLES:
                variables[number] = value
                continue
            if number not in stand_ins:
                # A few outside lists stay variables, since a window's frame takes no call.
                if spare < 2 * FEW_VARIABLES and not _END_OF_ITEM.match(sql, end):
                    spare += 1
                    stand_ins[number], variables[spare] = f"?000{spare}", value
                else:
                    stand_ins[number], self._called[number] = f"{PARAMETER}({number})", value
                self._spellings[stand_ins[number]] = spelling
            # A parameter needs no space after a keyword, and a call does.
            before, gap = sql[copied:start], " " * sql[start - 1].isalnum()
            self._pieces += ((before, before + gap), (spelling, stand_ins[number]))
            copied = end
        self._pieces.append((sql[copied:], sql[copied:]))
        self.sql = "".join(given for _, given in self._pieces)
        self.bindings = [variables.get(number + 1) for number in range(max(variables, default=0))]

    def define_in(self, connection: apsw.Connection) -> None:
        """Give the connection the function that the text calls."""
        # A user's SQL can call it too, with anything, and then gets NULL.
        define(connection, PARAMETER, self._called.get, 1, deterministic=True)

    def as_written(self, text: str) -> str:
        """Give a column's name or an error's message in the words of the statement's own text."""
        return _STAND_IN.sub(lambda found: self._spellings.get(found[0], found[0]), text)

    def correct(self, failure: apsw.Error) -> None:
        """Make an error speak of the statement's own text, and point to its place there."""
        failure.args = (self.as_written(str(failure)),)
        left, offset = getattr(failure, "error_offset", -1), 0
        for written, given in self._pieces if left >= 0 else ():
            if left < (size := len(given.encode())):
                vars(failure)["error_offset"] = offset + left * given.startswith(written)
                return
            left, offset = left - size, offset + len(written.encode())
        vars(failure)["error_offset"] = -1
