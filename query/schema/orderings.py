"""Turns a table's indexes into orderings, by which replicas sort its rows and ranges are locked."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from quorlite.nodes import sqlite
from quorlite.nodes.orderings import slots_of, stored_index, stored_terms
from quorlite.protocol.catalog import KV
from quorlite.protocol.items import Computation, Ordering, Term
from quorlite.query.parse.definition_text import names_in
from quorlite.query.parse.tokens import quoted, tokenize
from quorlite.query.schema.indexes import DeclaredIndex
from quorlite.query.schema.model import (
    DISABLED_COLLATION,
    GENERATED,
    KV_ORDER,
    ROW_ORDER,
    Field,
    Index,
    Relation,
)

# A function may take 1,000 arguments.
_MOST_COMPUTED_SLOTS = 900


def searchable_indexes(relation: Relation, declared: Sequence[DeclaredIndex]) -> tuple[Index, ...]:
    """Return the order in which SQLite keeps the table itself, and then its other indexes.

    One that needs what this SQLite lacks is left out. If that is the first, all of them are.
    """
    rowid = relation.rowid_slot
    suffix = () if rowid is None else (Term(rowid),)
    indexes = []
    if rowid is not None:
        name = quoted(relation.by_slot[rowid].name)
        indexes.append(Index(ROW_ORDER, Ordering(suffix), (name,), unique=True))
    for index in sorted(declared, key=lambda index: not index.primary):
        if index.primary and relation.table.id == KV.id:
            indexes.append(KV_ORDER)
        elif index.terms != suffix and (ordering := _ordering(relation, index, suffix)):
            indexes.append(Index(index.name, ordering, index.spelled, index.unique, index.where))
        elif index.primary and rowid is None:
            return ()
    return tuple(indexes)


def replica_indexes(indexes: Sequence[Index]) -> tuple[str, ...]:
    """Return the terms of every index that replicas build for these."""
    stored: dict[str, None] = {}
    for ordering in filter(None, (index.ordering for index in indexes)):
        stored[stored_index(ordering)] = None
        # A fragment cannot search a computed index, and gets one on its leading columns.
        if ordering.computations:
            stored[stored_terms(list(_leading_columns(ordering)))] = None
    return tuple(filter(None, stored))


def computation_of(relation: Relation, expression: str, is_condition: bool = False) -> Computation:
    """Return the computation of an expression over a table's columns. A condition gives 0 or 1."""
    fields, table = _fields_read(relation, [expression]), quoted(relation.name)
    columns = [
        f"{quoted(field.name)} {field.affinity} COLLATE {field.collation}"
        + f" AS ({field.expression})" * (field.slot == GENERATED)
        + " PRIMARY KEY" * (field.slot == relation.rowid_slot)
        for field in fields
    ]
    # In an index, SQLite refuses a value that makes a function depend on the clock.
    indexed = f"(1) WHERE {expression}" if is_condition else f"({expression})"
    definition = (
        f"CREATE TABLE {table} ({', '.join(columns)}); "
        f"CREATE INDEX {quoted(f'{relation.name} index')} ON {table} {indexed}"
    )
    slots = tuple(field.slot for field in fields if field.slot != GENERATED)
    value = f"CASE WHEN {expression} THEN 1 ELSE 0 END" if is_condition else expression
    return Computation(slots, table, definition, value)


def _leading_columns(ordering: Ordering) -> Iterator[Term]:
    for term in ordering.terms:
        if term.slot is None:
            return
        yield term


def _ordering(relation: Relation, index: DeclaredIndex, rowid: tuple[Term, ...]) -> Ordering | None:
    own = (
        replace(term, computation=computation_of(relation, sql)) if term.slot is None else term
        for term, sql in zip(index.terms, index.spelled, strict=True)
    )
    condition = computation_of(relation, index.where, is_condition=True) if index.where else None
    ordering = Ordering((*own, *index.rest_of_key, *rowid), condition)
    disabled = any(term.collation == DISABLED_COLLATION for term in ordering.terms) or any(
        sqlite.DISABLED in each.definition.lower() for each in ordering.computations
    )
    too_wide = ordering.computations and len(slots_of(ordering)) > _MOST_COMPUTED_SLOTS
    return None if disabled or too_wide else ordering


def _fields_read(relation: Relation, expressions: list[str]) -> list[Field]:
    """Return the fields that some SQL may name, and those that they are generated from."""
    read: set[Field] = set()
    while expressions:
        names = names_in(tokenize(expressions.pop())) & relation.by_name.keys()
        for field in {relation.by_name[name] for name in names} - read:
            read.add(field)
            expressions.append(field.expression)
    # A table needs a stored column.
    if all(field.slot == GENERATED for field in read):
        read.add(relation.stored_fields[0])
    return [field for field in relation.fields if field in read]
