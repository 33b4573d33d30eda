"""Tells from a simple write's text which parents it will refer to, so they can be locked early."""

from collections.abc import Iterator
from typing import NamedTuple

from quorlite.protocol.items import Item
from quorlite.query.analysis.constants import is_constant, value_of
from quorlite.query.analysis.links import Link, links_in
from quorlite.query.parse import syntax
from quorlite.query.parse.parameters import Parameters
from quorlite.query.parse.statement import Statement
from quorlite.query.parse.tokens import Tokens, folded, split
from quorlite.query.schema.model import GENERATED, Relation, Schema


class Reference(NamedTuple):
    """Holds the constants that one row is given for the columns of a foreign key."""

    link: Link
    constants: list[Tokens]

    def item(self, parameters: Parameters) -> Item | None:
        pairs = zip(self.constants, self.link.in_child.fields, strict=True)
        return self.link.item_of(tuple(value_of(c, parameters, f.affinity) for c, f in pairs))


def references_of(statement: Statement, target: Relation, schema: Schema) -> list[Reference] | None:
    """Return the references that a write spells out, or None if it may compute some."""
    references = []
    for row in _rows_given(statement, target):
        for link in links_in(schema).of(target):
            given = [row[column] for column in link.key.columns if column in row] if row else []
            is_partial = 0 < len(given) < len(link.key.columns)
            if row is None or is_partial or not all(map(is_constant, given)):
                return None
            references += [Reference(link, given)] * bool(given)
    return references


def _rows_given(statement: Statement, target: Relation) -> Iterator[dict[str, Tokens] | None]:
    """Yield the expression of each column, for each row or SET clause. None is for a query."""
    if statement.verb == "UPDATE":
        assignments = split(syntax.parse_change(statement.tokens).clauses["SET"])
        is_plain = all(each[0].is_name for each in assignments)
        yield {each[0].name: each[2:] for each in assignments} if is_plain else None
        return
    insert = syntax.parse_insert(statement.tokens, 0)
    if not insert.source or any(t.word not in ("", ",", "VALUES") for t in insert.source):
        yield None
        return
    declared = (folded(f.name) for f in target.declared_names.values() if f.slot != GENERATED)
    names = (
        [name[0].name for name in split(insert.columns.items)] if insert.columns else [*declared]
    )
    for row in insert.source[1::2]:
        yield dict(zip(names, split(row.items), strict=True))
