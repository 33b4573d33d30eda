"""Rewrites an expression so that it can run on the nodes that have the rows.

Column names become `c{reference}_{slot}` and parameters `:p{place}`. Every other token is kept as
it was written, so SQLite reads the same expression. One that has a subquery, a name that cannot be
resolved, or a function whose value may differ between calls raises `NotPortable`.
"""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache

import apsw

from quorlite.nodes.sqlite import connect
from quorlite.query.parse.tokens import Kind, Token, Tokens, find, is_query, split, walk, word_set
from quorlite.query.schema.stored_expressions import reads_zone_rules
from quorlite.query.scratch.database import LOCAL_WORDS

TIME_FUNCTIONS = ("date", "time", "datetime", "julianday", "unixepoch", "strftime", "timediff")
_OPERATORS = word_set("""
    AND OR NOT NULL IS IN BETWEEN CASE WHEN THEN ELSE END ESCAPE ISNULL NOTNULL LIKE GLOB
    REGEXP DISTINCT FROM
""")
TRUTH_VALUES = ("true", "false")


class NotPortable(Exception):
    """Means that an expression must be left for the coordinator to run."""


@dataclass(frozen=True, order=True)
class ColumnRef:
    """Names a column by the number of its table reference and its slot. `str` gives its SQL."""

    reference: int
    slot: int

    def __str__(self) -> str:
        return f"c{self.reference}_{self.slot}"


@dataclass
class Rewritten:
    """Holds an expression's SQL for the nodes, and the columns that it reads."""

    sql: str = ""
    columns: list[ColumnRef] = field(default_factory=list)

    @property
    def references(self) -> set[int]:
        return {column.reference for column in self.columns}


# A resolver maps a qualifier and a name to a column, or to SQL if the name is not a column's.
Resolver = Callable[[str | None, str], ColumnRef | str]
# A call hook takes a function's name and arguments. It gives SQL for the call, or None to decline.
CallHook = Callable[[str, Tokens], str | None]
# A query hook takes a subquery and the keyword before it, and gives SQL to stand for the subquery.
QueryHook = Callable[[Token, str], str]


@cache
def _functions() -> tuple[frozenset[str], frozenset[str]]:
    """Return the names of this SQLite's pure scalar functions, and those of its aggregates."""
    with closing(connect()) as connection:
        listed = list(connection.execute("SELECT name, type, flags FROM pragma_function_list"))
    pure = {
        name for name, kind, flags in listed if kind == "s" and flags & apsw.SQLITE_DETERMINISTIC
    }
    return frozenset(pure), frozenset(name for name, kind, _ in listed if kind != "s")


def is_aggregate(name: str, arguments: Tokens) -> bool:
    return name in _functions()[1] and not (name in ("min", "max") and len(split(arguments)) > 1)


def aggregates(tokens: Tokens) -> bool:
    """Say whether an aggregate or a window function is called here, in a subquery or not."""
    return any(
        (place and tokens[place - 1].is_name and is_aggregate(tokens[place - 1].name, token.items))
        or aggregates(token.items)
        for place, token in enumerate(tokens)
        if token.kind is Kind.GROUP
    )


def name_at(tokens: Tokens, place: int) -> tuple[str | None, str, int]:
    """Return the qualifier and the name that start at a place, and the place after them."""
    names = [tokens[place].name]
    while place + 2 < len(tokens) and tokens[place + 1].keyword == ".":
        place += 2
        names.append(tokens[place].name)
    return names[-2] if len(names) > 1 else None, names[-1], place + 1


def is_name(tokens: Tokens) -> bool:
    """Say whether an expression is only a name, with or without a qualifier."""
    return bool(tokens) and tokens[0].is_name and name_at(tokens, 0)[2] == len(tokens)


def has_collate(tokens: Tokens) -> bool:
    return any(token.keyword == "COLLATE" for token in walk(tokens))


class Rewriter:
    """Rewrites expressions a token at a time, with hooks for names, calls and subqueries."""

    def __init__(
        self, resolve: Resolver, on_call: CallHook | None = None, on_query: QueryHook | None = None
    ) -> None:
        self._on_query = on_query
        self._resolve = resolve
        self._on_call = on_call
        self._columns: list[ColumnRef] = []

    def rewrite(self, tokens: Tokens) -> Rewritten:
        self._columns = []
        return Rewritten(self._text(tokens), self._columns)

    def _text(self, tokens: Tokens) -> str:
        parts: list[str] = []
        place = 0
        while place < len(tokens):
            token = tokens[place]
            following = tokens[place + 1] if place + 1 < len(tokens) else None
            place += 1
            if token.keyword == "COLLATE" and following:
                parts += ("COLLATE", following.text)
                place += 1
            elif token.keyword == "IN" and not (following and following.kind is Kind.GROUP):
                raise NotPortable
            elif self._on_query and is_query(token):
                parts.append(self._on_query(token, tokens[place - 2].keyword if place > 1 else ""))
            elif self._on_query and token.keyword == "EXISTS":
                parts.append("EXISTS")
            elif token.is_name and following and following.kind is Kind.GROUP:
                parts.append(self._call(token, following.items))
                place += 1
            elif token.is_name or (following and following.keyword == "."):
                qualifier, name, place = name_at(tokens, place - 1)
                parts.append(self._name(token, qualifier, name))
            else:
                parts.append(self._plain(token))
        return " ".join(parts)

    def _plain(self, token: Token) -> str:
        if token.kind is Kind.PARAMETER:
            return f":p{token.number}"
        if is_query(token) or (token.kind is Kind.WORD and token.keyword not in _OPERATORS):
            raise NotPortable
        return f"({self._text(token.items)})" if token.kind is Kind.GROUP else token.text

    def _name(self, token: Token, qualifier: str | None, name: str) -> str:
        if token.word.startswith("CURRENT_") and name[8:] in ("date", "time", "timestamp"):
            raise NotPortable
        meaning = self._resolve(qualifier, name)
        if meaning in TRUTH_VALUES and token.kind is not Kind.WORD:
            raise NotPortable
        if isinstance(meaning, ColumnRef):
            self._columns.append(meaning)
        return str(meaning)

    def _call(self, function: Token, arguments: Tokens) -> str:
        name = function.name
        if function.word == "CAST":
            end = find(arguments, "AS")
            type_name = arguments[end + 1 :]
            if any(token.kind is Kind.GROUP for token in type_name[:-1]):
                raise NotPortable
            # A size in parentheses has no bearing on a cast.
            spelled = " ".join(token.text for token in type_name if token.kind is not Kind.GROUP)
            return f"CAST({self._text(arguments[:end])} AS {spelled})"
        if self._on_call and (replacement := self._on_call(name, arguments)) is not None:
            return replacement
        if is_aggregate(name, arguments) or name not in _functions()[0]:
            raise NotPortable
        if name in TIME_FUNCTIONS and not _is_fixed_time(name, arguments):
            raise NotPortable
        if reads_zone_rules(name, arguments):
            raise NotPortable
        return f"{name}({self._text(arguments)})"


def _is_fixed_time(function: str, arguments: Tokens) -> bool:
    """Say whether a time function's arguments are free of parameters and words such as 'now'."""
    given = split(arguments)[function == "strftime" :]
    tokens = [token for argument in given for token in walk(argument)]
    return bool(tokens) and not any(
        token.kind is Kind.PARAMETER or token.name in LOCAL_WORDS for token in tokens
    )
