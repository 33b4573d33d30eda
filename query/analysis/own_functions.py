"""Refuses a statement that needs a function or a collation which its connection has redefined.

The nodes cannot call the program's own lower() or regexp(), and theirs might answer differently.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from quorlite.nodes.sqlite import connect
from quorlite.protocol.errors import own_definition_failure
from quorlite.protocol.operations import Settings
from quorlite.query.parse.statement import Statement
from quorlite.query.parse.tokens import Kind, folded, walk, words
from quorlite.query.scratch.database import ScratchDatabase

_CALLING = ("Function", "PureFunc", "AggStep", "AggValue", "AggFinal")
_CONSTANTS = ("String", "String8", "Blob", "Variable", "Halt", "HaltIfNull", "Explain", "Init")
# A program names a collation as "NOCASE-8", or among a key's as "k(2,-NOCASE,B)".
_COLLATION = re.compile(r"^\w+(?=-8$)|(?<=[,.-])\w+(?=[,)])")


class Redefined(NamedTuple):
    """Holds the names that both a connection and the nodes define."""

    functions: frozenset[str] = frozenset()
    collations: frozenset[str] = frozenset()

    def refuse(self, functions: Iterable[str], collations: Iterable[str]) -> None:
        for name in sorted(self.functions.intersection(map(folded, functions))):
            raise own_definition_failure("function", name)
        for name in sorted(self.collations.intersection(map(folded, collations))):
            raise own_definition_failure("collation", name)


NOTHING = Redefined()


def redefined_by(settings: Settings) -> Redefined:
    if not (settings.own_functions or settings.own_collations):
        return NOTHING
    functions, collations = _built_in()
    return Redefined(
        functions.intersection(map(folded, settings.own_functions)),
        collations.intersection(map(folded, settings.own_collations)),
    )


@cache
def _built_in() -> Redefined:
    with closing(connect()) as connection:
        functions = connection.execute("SELECT name FROM pragma_function_list").fetchall()
    return Redefined(
        frozenset(folded(str(name)) for [name] in functions),
        frozenset(("binary", "nocase", "rtrim")),
    )


def check_program(
    scratch: ScratchDatabase, statement: Statement, sql: str, named: set[str], redefined: Redefined
) -> None:
    """Check a query or a write, which the authorizer has seen call the functions `named`.

    Only its program shows what constraints, defaults, indexes and generated columns call. Only the
    authorizer hears of a call that an index makes needless, such as that of LIKE.
    """
    if redefined != NOTHING:
        with scratch.guarded():
            listing = scratch.execute(f"EXPLAIN {sql}", [None] * len(statement.parameters))
            steps = [(step[1], str(step[5])) for step in listing]
        called = (operand.rpartition("(")[0] for opcode, operand in steps if opcode in _CALLING)
        redefined.refuse((*named, *called), _collations_in(steps))


def check_definition(statement: Statement, redefined: Redefined) -> None:
    """Check a CREATE INDEX or an ALTER TABLE, which may test or index the rows that are there."""
    tokens = statement.tokens
    if statement.verb == "ALTER" or (statement.verb == "CREATE" and "INDEX" in words(tokens[1:3])):
        # The name before an index's own parentheses is that of its table.
        own = next((t for t in tokens if t.kind is Kind.GROUP and statement.verb != "ALTER"), None)
        pairs = list(pairwise(walk(tokens)))
        called = (
            name.name for name, after in pairs if after.kind is Kind.GROUP and after is not own
        )
        operators = (t.word for t in walk(tokens) if t.word in ("LIKE", "GLOB", "REGEXP", "MATCH"))
        collations = (name.name for before, name in pairs if before.word == "COLLATE")
        redefined.refuse((*called, *operators), collations)


def _collations_in(steps: list[tuple[str, str]]) -> Iterator[str]:
    for opcode, operand in steps:
        if opcode not in _CONSTANTS:
            yield from ("binary" if name == "B" else name for name in _COLLATION.findall(operand))
