"""Turns `x IN (SELECT column FROM table)` into lookups.

On a real table SQLite probes the column's index for each `x`. On a virtual one it would first read
the whole column.
"""

from collections.abc import Collection, Iterator

from quorlite.query.analysis.expressions import is_name
from quorlite.query.parse.definition_text import Edit, edited
from quorlite.query.parse.syntax import COMPOUNDS, parse_query
from quorlite.query.parse.tokens import (
    Token,
    Tokens,
    find,
    is_query,
    source_text,
    tokenize,
    walk,
)

# An operand that follows one of these is the whole left side of its IN.
_BEFORE = ("SELECT", "WHERE", "ON", "AND", "OR", "NOT", "WHEN", "THEN", "ELSE", ",")
_VALUE = '"quorlite value"'


def with_lookups(text: str, qualifiers: Collection[str] = ()) -> str:
    """Rewrite each such test, or only those of a column that has one of these qualifiers."""
    tokens = tokenize(text)
    levels = [tokens, *(token.items for token in walk(tokens) if token.items)]
    return edited(text, [edit for level in levels for edit in _edits(text, level, qualifiers)])


def _edits(text: str, tokens: Tokens, qualifiers: Collection[str]) -> Iterator[Edit]:
    # The AND of a BETWEEN, and the NOT of an IS NOT, bind tighter than they seem to.
    if find(tokens, "BETWEEN") < len(tokens):
        return
    for place, token in enumerate(tokens[:-1]):
        listed = _column_and_table(text, tokens[place + 1]) if token.keyword == "IN" else None
        negated = tokens[place - 1].keyword == "NOT"
        end = place - negated
        start = end - (3 if end > 2 and tokens[end - 2].keyword == "." else 1)
        before = [each.keyword for each in tokens[max(start - 2, 0) : start]]
        is_whole = not before or (before[-1] in _BEFORE and before != ["IS", "NOT"])
        is_meant = not qualifiers or (end - start == 3 and tokens[start].name in qualifiers)
        if listed and start >= 0 and is_whole and is_meant and is_name(tokens[start:end]):
            value, rows = source_text(text, tokens[start:end]), f"EXISTS (SELECT 1 FROM ({listed})"
            test = (
                f"(CASE WHEN {rows} WHERE {value} = {_VALUE}) THEN {int(not negated)} "
                f"WHEN {rows} WHERE {_VALUE} ISNULL) OR {value} ISNULL AND {rows}) THEN NULL "
                f"ELSE {int(negated)} END)"
            )
            yield Edit(tokens[start].start, tokens[place + 1].end, f" {test} ")


def _column_and_table(text: str, group: Token) -> str | None:
    """Return a subquery with its column renamed, if it is nothing but one column of one table."""
    tokens = group.items
    if not is_query(group) or tokens[0].word != "SELECT" or find(tokens, *COMPOUNDS) < len(tokens):
        return None
    [select] = parse_query(tokens).selects
    if select.clauses or len(select.items) != 1 or not is_name(select.items[0]):
        return None
    if len(select.sources) != 1 or select.sources[0].group:
        return None
    rest = source_text(text, tokens[find(tokens, "FROM") :])
    return f"SELECT {source_text(text, select.items[0])} AS {_VALUE} {rest}"
