"""Repeats a query's conditions inside the views and subqueries that it reads.

SQLite does that itself, but too late for `expressions` to match them with an unusual index. The
conditions also stay where they were, so a copy may leave out only rows that they would.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise

from quorlite.protocol.sql_lexer import replace_parameters
from quorlite.query.analysis.analyzer import is_plain, shape_of
from quorlite.query.analysis.expressions import NotPortable, Rewriter, has_collate, is_name
from quorlite.query.analysis.scope import Scope
from quorlite.query.parse import syntax
from quorlite.query.parse.definition_text import Edit, edited
from quorlite.query.parse.statement import parse
from quorlite.query.parse.tokens import (
    Kind,
    Tokens,
    find,
    quoted,
    source_text,
    tokenize,
    walk,
    words,
)
from quorlite.query.schema.model import Relation, Schema


def with_conditions_pushed_down(
    text: str, schema: Schema, view_query: Callable[[str], str | None]
) -> str:
    """Rewrite a statement. `view_query` gives a view's query, unless it names its columns apart."""
    statement = parse(text)
    common_tables, _ = syntax.take_with(statement.tokens)
    scopes = shape_of(statement, schema, replaces=False).scopes
    # A name could mean another table under a nested WITH.
    if sum(token.word == "WITH" for token in walk(statement.tokens)) > bool(common_tables):
        return text

    def query_of(source: syntax.FromItem) -> str | None:
        if source.group:
            return None if source.name else source_text(text, source.group.items)
        if definition := common_tables.get(source.name):
            plain = words(definition[1:-1]) in (("AS",), ("AS", "NOT", "MATERIALIZED"))
            return source_text(text, definition[-1].items) if plain else None
        return view_query(source.name) if source.name in schema.views else None

    edits: list[Edit] = []
    for scope in scopes:
        for edit in _edits(scope, schema, query_of):
            if all(edit.end <= other.start or other.end <= edit.start for other in edits):
                edits.append(edit)
    return edited(text, edits)


def _edits(
    scope: Scope, schema: Schema, query_of: Callable[[syntax.FromItem], str | None]
) -> Iterator[Edit]:
    sources = scope.select.sources
    if scope.keeps_both_sides or scope.merges_columns:
        return
    terms = syntax.conjuncts(scope.select.clauses.get("WHERE", ()))
    for source, reference in zip(sources, scope.references, strict=True):
        query = None if reference or "LEFT" in source.join else query_of(source)
        if query and (narrowed := _narrowed(query, source, len(sources) == 1, terms, schema)):
            tokens = [source.group] if source.group else source.named_by
            alias = f"AS {quoted(source.alias)}" * bool(source.name and not source.is_aliased)
            yield Edit(tokens[0].start, tokens[-1].end, f" ({narrowed}) {alias} ")


def _narrowed(
    query: str, source: syntax.FromItem, alone: bool, terms: list[Tokens], schema: Schema
) -> str | None:
    """Return a query with those of the terms added that test one of its columns, if any do."""
    tokens = tokenize(query)
    if tokens[0].keyword != "SELECT" or find(tokens, *syntax.COMPOUNDS) < len(tokens):
        return None
    [select] = syntax.parse_query(tokens).selects
    inner = select.sources[0] if len(select.sources) == 1 else None
    relation = schema.relations.get(inner.name) if inner and not inner.group else None
    simple = not select.distinct and select.clauses.keys() <= {"WHERE"} and is_plain(select)
    if not (inner and relation and simple and _has_unusual_index(relation)):
        return None
    columns = _columns(query, select, inner.alias, relation)
    copies = (_copy(term, columns, source.alias, alone) for term in terms)
    if not (added := " AND ".join(f"({copy})" for copy in copies if copy)):
        return None
    where = select.clauses.get("WHERE")
    if where is None:
        return f"{source_text(query, tokens)} WHERE {added}"
    return f"{query[: where[0].start]} ({source_text(query, where)}) AND {added}"


def _has_unusual_index(relation: Relation) -> bool:
    return any(index.ordering and index.ordering.computations for index in relation.searchable)


def _columns(
    query: str, select: syntax.Select, alias: str, relation: Relation
) -> dict[str, str | None]:
    """Map a SELECT's column names to their SQL, or to None where that cannot be repeated."""

    def own(qualifier: str | None, name: str) -> str:
        if qualifier not in (None, alias) or name not in relation.by_name:
            raise NotPortable
        return f"{quoted(alias)}.{quoted(name)}"

    columns: dict[str, str | None] = {}
    for item in select.items:
        if item[-1].word == "*":
            columns = {name: own(None, name) for name in relation.declared_names} | columns
            continue
        expression, name = syntax.aliased(item)
        try:
            sql = None if has_collate(expression) else Rewriter(own).rewrite(expression).sql
        except NotPortable:
            sql = None
        if name is not None or is_name(expression):
            # The first of two columns with one name keeps it.
            grouped = sql if sql is None or is_name(expression) else f"({sql})"
            columns.setdefault(expression[-1].name if name is None else name, grouped)
    return columns


def _copy(term: Tokens, columns: dict[str, str | None], alias: str, alone: bool) -> str | None:
    """Return a term in the words of the inner SELECT, if it tests one column and nothing else."""
    tested: set[str] = set()

    def inner(qualifier: str | None, name: str) -> str:
        sql = columns.get(name) if qualifier == alias or (qualifier is None and alone) else None
        if sql is None:
            raise NotPortable
        tested.add(sql)
        return sql

    try:
        copy = Rewriter(inner).rewrite(term).sql
    except NotPortable:
        return None
    # A function can tell JSON from text, and a subquery's column may have lost that difference.
    computed = any(sql.startswith("(") for sql in tested)
    calls = any(a.is_name and b.kind is Kind.GROUP for a, b in pairwise(walk(term)))
    if len(tested) != 1 or (computed and calls):
        return None
    return replace_parameters(copy, lambda spelling, _: "?" + spelling.removeprefix(":p"))
