"""Lists the statements whose meaning a virtual table would change. They are run in bulk."""

from collections.abc import Sequence
from itertools import pairwise

from quorlite.query.analysis.compile import CompiledStatement, names_reached
from quorlite.query.parse.syntax import parse_query
from quorlite.query.parse.tokens import Kind, Tokens, folded, is_query, tokenize, walk
from quorlite.query.schema.model import DISABLED_COLLATION, Relation, Schema
from quorlite.query.search.columns import may_give_json
from quorlite.query.search.known_rows import NeedsBulk

_HIDDEN_NAMES = ("quorlite row", "quorlite column", "quorlite value", "quorlite search ")
# These treat text differently if SQLite has marked it as JSON.
_BUILDERS = ("array", "object", "quote", "group_array", "group_object", "insert", "replace", "set")
_JSON_BUILDERS = {"subtype", "json_array_insert", "jsonb_array_insert"}.union(
    f"{family}_{name}" for family in ("json", "jsonb") for name in _BUILDERS
)


def has_subquery(tokens: Tokens) -> bool:
    """Say whether some SQL reads a table, as `IN name` also does."""
    return any(map(is_query, walk(tokens))) or any(
        token.keyword == "IN" and following.kind is not Kind.GROUP
        for token, following in pairwise(walk(tokens))
    )


def check_searchable(
    compiled: CompiledStatement, texts: Sequence[Tokens], relations: list[Relation], schema: Schema
) -> None:
    """Raise `NeedsBulk` unless some of a statement's SQL means the same on these virtual tables."""
    names = {name for tokens in texts for name in names_reached(tokens, schema)}
    if any(relation.indexes is None and not relation.searchable for relation in relations):
        raise NeedsBulk("a table's indexes are being rebuilt after an upgrade", passing=True)
    if compiled.statement.restoring or not all(map(_is_searchable, relations)):
        raise NeedsBulk("one of its tables cannot be searched")
    if any(name.startswith(_HIDDEN_NAMES) for name in names):
        raise NeedsBulk("it uses a name that is reserved")
    if compiled.reads_schema:
        raise NeedsBulk("it reads the schema")
    views = (tokenize(schema.sql_of[folded(view.name)]) for view in compiled.views)
    if any(map(_collates_in_subquery, (*texts, *views))):
        raise NeedsBulk("a subquery gives IN its collation")
    quoted = (t.name for tokens in texts for t in walk(tokens) if t.kind is Kind.QUOTED)
    if any("(select " in name for name in quoted):
        raise NeedsBulk("it names a column by the text of its subquery")
    generated = (field for relation in relations for field in relation.fields if field.expression)
    marked = [field for field in generated if may_give_json(field.expression)]
    if marked and not names.isdisjoint(_JSON_BUILDERS):
        raise NeedsBulk("it may build JSON from a generated column")


def _is_searchable(relation: Relation) -> bool:
    disabled = (f.is_disabled or f.collation == DISABLED_COLLATION for f in relation.fields)
    return bool(relation.searchable) and not (relation.disabled_keys or any(disabled))


def _collates_in_subquery(tokens: Tokens) -> bool:
    """Say whether a subquery sets the collation of an IN, which a virtual table is not told."""
    return any(
        token.keyword == "COLLATE"
        for keyword, group in pairwise(walk(tokens))
        if keyword.keyword == "IN" and is_query(group)
        for select in parse_query(group.items).selects
        for item in (*select.items, select.clauses.get("VALUES", ()))
        for token in walk(item)
    )
