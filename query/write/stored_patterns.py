"""Refuses a definition that would have replicas match a REGEXP pattern under a timeout."""

from collections.abc import Iterator
from itertools import pairwise

from quorlite.nodes.regexp import is_linear
from quorlite.protocol.errors import Unsupported
from quorlite.query.parse.statement import Statement
from quorlite.query.parse.tokens import Kind, Token, Tokens, find, walk, words

# Any other symbol after a pattern would bind more tightly than REGEXP, and so be part of it.
_AFTER_A_PATTERN = (",", "=", "==", "!=", "<>")


def check_stored_patterns(statement: Statement) -> None:
    """Require a linear, constant pattern of each REGEXP in an index or a generated column."""
    for expression in _computed_by_replicas(statement.tokens):
        for pattern in _patterns(expression):
            if pattern is None or not is_linear(pattern):
                raise Unsupported(
                    "In an index or a generated column, a REGEXP pattern must be a string that "
                    "needs no backtracking: no lookaround, backreference, atomic group, very long "
                    "repeat, `$` before its end, or \\b without (?a)."
                )


def _computed_by_replicas(tokens: Tokens) -> list[Tokens]:
    opening = words(tokens[:3])
    if opening[0] == "CREATE" and "INDEX" in opening:
        # The table's name comes directly after ON, and might be `regexp`.
        start = next((n for n, token in enumerate(tokens) if token.kind is Kind.GROUP), 0)
        return [tokens[start:]]
    copies = opening[0] == "CREATE" and find(tokens, "AS") < len(tokens)
    if "TABLE" not in opening or copies:
        return []
    return [after.items for word, after in pairwise(walk(tokens)) if word.keyword == "AS"]


def _patterns(tokens: Tokens) -> Iterator[str | None]:
    """Yield the pattern of each REGEXP and regexp(), or None for one that is not a string."""
    for place, token in enumerate(tokens):
        rest = tokens[place + 1 : place + 3]
        if token.keyword == "REGEXP":
            yield _string_at(rest)
        elif token.is_name and token.name == "regexp" and rest and rest[0].kind is Kind.GROUP:
            yield _string_at(rest[0].items[:2])
        yield from _patterns(token.items)


def _string_at(tokens: Tokens) -> str | None:
    if not tokens or tokens[0].kind is not Kind.STRING or any(map(_binds_tightly, tokens[1:])):
        return None
    return tokens[0].text[1:-1].replace("''", "'")


def _binds_tightly(token: Token) -> bool:
    return token.kind is Kind.SYMBOL and token.word not in _AFTER_A_PATTERN
