"""Tells from a write's text that it changes a row for each one that it finds."""

from quorlite.protocol.catalog import KV
from quorlite.query.analysis.analyzer import is_plain
from quorlite.query.analysis.compile import CompiledStatement, inserts_a_query
from quorlite.query.analysis.scope import TableReference
from quorlite.query.parse.syntax import conjuncts


def written_for_each_row(compiled: CompiledStatement) -> TableReference | None:
    """Return a reference such that the write changes a row for each that passes its filters."""
    scopes, target = compiled.shape.scopes, compiled.target
    if target is None or target.table.id == KV.id:
        return None
    for scope in scopes:
        select, reference = scope.select, next(iter(scope.references), None)
        if not reference or len(scope.references) > 1 or "LIMIT" in select.clauses:
            continue
        if compiled.insertion:
            is_written = len(scopes) == 1 and is_plain(select) and not select.distinct
        else:
            is_written = reference.target
        if is_written and len([*conjuncts(select.clauses.get("WHERE", ()))]) <= len(
            reference.filters
        ):
            return reference
    return None


def is_wholesale(compiled: CompiledStatement) -> bool:
    """Say whether a write inserts the rows of a query, or goes through a whole table."""
    references = compiled.shape.references
    return inserts_a_query(compiled.statement) or not all(each.filters for each in references)
