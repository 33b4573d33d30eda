"""Chooses how a table reference's rows are read: by key, by unique value, by range or in full."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import prod

from quorlite.protocol.items import Item, Span
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.analysis.constants import value_of
from quorlite.query.analysis.scope import TableReference
from quorlite.query.parse.parameters import Parameters
from quorlite.query.schema.model import KeyPart, Unique

MOST_KEYS = 2000
MOST_SPANS = 16


@dataclass(frozen=True)
class ByKey:
    """Lists the items to read: the rows themselves, or with `unique`, that constraint's entries."""

    items: list[Item]
    unique: Unique | None = None


@dataclass(frozen=True)
class BySpan:
    """Lists the ranges of keys to scan, which may be the whole table."""

    # Each span comes with the shards that it lies in.
    spans: list[tuple[Span, Sequence[int]]]


def lookup_of(reference: TableReference, parameters: Parameters) -> ByKey | BySpan:
    """Return the narrowest way to read a reference with these parameters, which cache it."""
    known: dict[object, ByKey | BySpan] = parameters.lookups
    if reference not in known:
        known[reference] = _lookup(reference, parameters)
    return known[reference]


def _lookup(reference: TableReference, parameters: Parameters) -> ByKey | BySpan:
    relation = reference.relation
    table = relation.table.id
    if (keys := _combinations(reference, relation.key, parameters, MOST_KEYS)) is not None:
        return ByKey(list({Item(table, *relation.encode_key(key)): None for key in keys}))
    for unique in relation.uniques if relation.is_built else ():
        if (keys := _combinations(reference, unique.parts, parameters, MOST_KEYS)) is not None:
            entries = (relation.entry(unique, key) for key in keys)
            return ByKey(list(dict.fromkeys(filter(None, entries))), unique)
    for length in range(len(relation.key) - 1, relation.shard_parts - 1, -1):
        if keys := _combinations(reference, relation.key[:length], parameters, MOST_SPANS):
            starts = dict(map(relation.encode_key, keys))
            return BySpan([(Span(table, low, low + b"\xff"), [s]) for low, s in starts.items()])
    return BySpan([(Span(table), relation.shards)])


def _combinations(
    reference: TableReference, parts: Sequence[KeyPart], parameters: Parameters, most: int
) -> list[tuple[SqlValue, ...]] | None:
    """Return every key that the conditions allow for these columns, if they list few enough."""
    listed = [
        reference.allowed_values[part.slot]
        for part in parts
        if part.slot in reference.allowed_values
    ]
    if not parts or len(listed) < len(parts) or prod(map(len, listed)) > most:
        return None
    columns = []
    for part, constants in zip(parts, listed, strict=True):
        field = reference.relation.by_slot[part.slot]
        # The comparison goes by the column's collation, which must be no looser than the key's.
        if field.collation not in ("BINARY", part.collation):
            return None
        values = [value_of(constant, parameters, field.affinity) for constant in constants]
        columns.append([value for value in values if value is not None])
    return list(product(*columns))
