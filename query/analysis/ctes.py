"""Describes the common tables of a statement's WITH, and tells which can be run ahead of it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from quorlite.nodes.functions.table import RANDOM_NAMES
from quorlite.query.analysis.expressions import TIME_FUNCTIONS, NotPortable, Rewriter, aggregates
from quorlite.query.analysis.scope import Scope
from quorlite.query.parse import syntax
from quorlite.query.parse.tokens import Kind, Token, Tokens, is_query, word_set

_VOLATILE = RANDOM_NAMES | word_set("changes last_insert_rowid total_changes")
_CLOCKS = word_set("current_date current_time current_timestamp")
_PURE_TABLES = ("json_each", "json_tree")
# After these, all of a subquery's rows count. Elsewhere its first row does.
_BEFORE_ROWS = ("IN", "EXISTS", "FROM", "JOIN")


@dataclass(frozen=True)
class CommonTable:
    """Describes one table of a WITH clause, and what its body reads."""

    # The definition runs from its name to the end of its body.
    definition: Tokens
    # `arms` are the SELECTs of its compound, and `scopes` are all the SELECTs anywhere in it.
    arms: list[Scope]
    scopes: list[Scope]
    references: range
    # It also reads these common tables, views and functions.
    others: list[str]

    @property
    def name(self) -> str:
        return self.definition[0].name

    @property
    def body(self) -> Tokens:
        return self.definition[-1].items


def needed_by(table: CommonTable, earlier: Mapping[str, CommonTable]) -> list[CommonTable] | None:
    """Return the earlier common tables that one reads, or None if it reads something unknown."""
    names = set(table.others) - {table.name}
    needed = []
    for name, other in reversed([*earlier.items()]):
        if name in names:
            needed.append(other)
            names = (names | set(other.others)) - {name}
    return needed[::-1] if names <= set(_PURE_TABLES) else None


def is_repeatable(
    tokens: Tokens, scopes: Iterable[Scope], subqueries: Mapping[Token, Scope]
) -> bool:
    """Say whether a query gives the same rows each time, in whatever order SQLite reads."""
    return all(map(_ignores_order, scopes)) and _has_fixed_values(tokens, subqueries)


def _ignores_order(scope: Scope) -> bool:
    select = scope.select
    if select.clauses.keys() & {"LIMIT", "GROUP", "HAVING", "WINDOW"}:
        return False
    return _is_summary(scope) or not any(map(aggregates, select.items))


def _is_summary(scope: Scope) -> bool:
    """Say whether every result of a SELECT is a min, a max or a count."""
    items = [syntax.aliased(item)[0] for item in scope.select.items]
    return bool(items) and all(
        len(item) == 2 and item[0].name in ("min", "max", "count") and aggregates(item)
        for item in items
    )


def _has_one_row(scope: Scope) -> bool:
    """Say whether a SELECT is sure to give at most one row."""
    reference = scope.references[0] if len(scope.references) == 1 else None
    if reference is None:
        return not scope.references and "VALUES" not in scope.select.clauses
    relation = reference.relation
    return _is_summary(scope) or any(
        key
        and all(
            len(reference.allowed_values.get(part.slot, ())) == 1
            and relation.by_slot[part.slot].collation == part.collation
            for part in key
        )
        for key in (relation.key, *(unique.parts for unique in relation.uniques))
    )


def _has_fixed_values(tokens: Tokens, subqueries: Mapping[Token, Scope]) -> bool:
    """Say whether nothing here depends on the clock, on chance or on which row comes first."""
    for place, token in enumerate(tokens):
        before = tokens[place - 1] if place else None
        if token.is_name and token.name in _CLOCKS:
            return False
        if token.kind is not Kind.GROUP:
            continue
        if before and before.is_name and not _is_fixed_call(before, token):
            return False
        scalar = is_query(token) and not (before and before.keyword in _BEFORE_ROWS)
        if scalar and not (token in subqueries and _has_one_row(subqueries[token])):
            return False
        if not _has_fixed_values(token.items, subqueries):
            return False
    return True


def _is_fixed_call(function: Token, arguments: Token) -> bool:
    if function.name not in TIME_FUNCTIONS:
        return function.name not in _VOLATILE
    # A column may hold the word 'now'.
    try:
        Rewriter(_no_columns).rewrite([function, arguments])
    except NotPortable:
        return False
    return True


def _no_columns(qualifier: str | None, name: str) -> str:
    raise NotPortable
