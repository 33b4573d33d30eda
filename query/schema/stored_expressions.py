"""Refuses an index or a generated column whose value could differ from one replica to another."""

from collections.abc import Iterator
from itertools import pairwise

from quorlite.nodes.functions.regexp import is_linear
from quorlite.nodes.functions.table import ZONED_NAMES
from quorlite.nodes.functions.zones import needs_rules
from quorlite.protocol.errors import Unsupported
from quorlite.query.parse.tokens import Kind, Token, Tokens, find, split, walk, words

# Any other symbol after a pattern would bind more tightly than REGEXP, and so be part of it.
_AFTER_A_PATTERN = (",", "=", "==", "!=", "<>")


def check_stored_expressions(definition: Tokens) -> None:
    """Refuse a REGEXP that is matched under a timeout, and a call that reads time zones' rules."""
    for expression in _computed_by_replicas(definition):
        for name, group in pairwise(walk(expression)):
            is_call = name.is_name and group.kind is Kind.GROUP
            if is_call and reads_zone_rules(name.name, group.items):
                raise Unsupported(
                    f"In an index or a generated column, the time zones of {name.name}() must be "
                    "constants that are NULL, the same, 'UTC' or offsets such as 'UTC+02:00'. The "
                    "rules of any other can differ between nodes, and change."
                )
        for pattern in _patterns(expression):
            if pattern is None or not is_linear(pattern):
                raise Unsupported(
                    "In an index or a generated column, a REGEXP pattern must be a string that "
                    "needs no backtracking: no lookaround, backreference, atomic group, very long "
                    "repeat, `$` before its end, or \\b without (?a)."
                )


def reads_zone_rules(function: str, arguments: Tokens) -> bool:
    """Say whether a call may read the host's rules for time zones, which differ between nodes."""
    if function not in ZONED_NAMES:
        return False
    zones: list[str | None] = []
    for zone in split(arguments)[-2:]:
        if len(zone) != 1 or not (zone[0].kind is Kind.STRING or zone[0].keyword == "NULL"):
            return True
        zones.append(_string_at(zone))
    return len(zones) != 2 or needs_rules(*zones)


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
