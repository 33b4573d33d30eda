"""Chooses how a table reference's rows are read: by key, by unique value, by range or in full."""

from collections.abc import Iterable, Sequence
from itertools import product
from math import prod

from msgspec import Struct

from quorlite.protocol.items import Item, Span
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.analysis.constants import value_of
from quorlite.query.analysis.scope import TableReference
from quorlite.query.parse.parameters import Parameters
from quorlite.query.parse.tokens import Tokens
from quorlite.query.schema.model import KeyPart, Unique

MOST_KEYS = 2000
MOST_SPANS = 16


class ByKey(Struct):
    """Lists the items to read: the rows themselves, or with `unique`, that constraint's entries."""

    items: list[Item]
    unique: Unique | None = None


class BySpan(Struct):
    """Lists the ranges of keys to scan, which may be the whole table."""

    # Each span comes with the shards that it lies in.
    spans: list[tuple[Span, Sequence[int]]]


# This has the constants that each of a key's columns must be one of, with the column's affinity.
_Allowed = list[tuple[list[Tokens], str]]


class AccessPath:
    """Holds the narrowest way to read a table reference, which is chosen once for all runs."""

    def __init__(self, reference: TableReference) -> None:
        self.relation = relation = reference.relation
        self.unique: Unique | None = None
        self._key = _allowed(reference, relation.key, MOST_KEYS)
        for unique in relation.uniques if relation.is_built and not self._key else ():
            if key := _allowed(reference, unique.parts, MOST_KEYS):
                self._key, self.unique = key, unique
                break
        lengths = () if self._key else range(len(relation.key) - 1, relation.shard_parts - 1, -1)
        starts = (_allowed(reference, relation.key[:length], MOST_SPANS) for length in lengths)
        self._starts = list(filter(None, starts))

    @property
    def is_by_key(self) -> bool:
        return bool(self._key)

    def lookup(self, parameters: Parameters) -> ByKey | BySpan:
        """Return what to read with these parameters, which cache it."""
        known: dict[object, ByKey | BySpan] = parameters.lookups
        if (found := known.get(self)) is None:
            found = known[self] = (self._by_key if self._key else self._by_span)(parameters)
        return found

    def _by_key(self, parameters: Parameters) -> ByKey:
        relation, unique = self.relation, self.unique
        items: dict[Item, None] = {}
        for key in _combinations(self._key, parameters):
            if not unique:
                items[Item(relation.table.id, *relation.encode_key(key))] = None
            elif entry := relation.entry(unique, key):
                items[entry] = None
        return ByKey(list(items), unique)

    def _by_span(self, parameters: Parameters) -> BySpan:
        relation, table = self.relation, self.relation.table.id
        for start in self._starts:
            if lows := dict(map(relation.encode_key, _combinations(start, parameters))):
                return BySpan([(Span(table, low, low + b"\xff"), [s]) for low, s in lows.items()])
        return BySpan([(Span(table), relation.shards)])


def _allowed(reference: TableReference, parts: Sequence[KeyPart], most: int) -> _Allowed:
    """Return what the conditions allow in these columns, or nothing unless that is few keys."""
    allowed = []
    for part in parts:
        field = reference.relation.by_slot[part.slot]
        # The comparison goes by the column's collation, which must be no looser than the key's.
        is_exact = field.collation in ("BINARY", part.collation)
        if part.slot not in reference.allowed_values or not is_exact:
            return []
        allowed.append((reference.allowed_values[part.slot], field.affinity))
    return allowed if prod(len(constants) for constants, _ in allowed) <= most else []


def _combinations(allowed: _Allowed, parameters: Parameters) -> Iterable[tuple[SqlValue, ...]]:
    columns = []
    for constants, affinity in allowed:
        values = []
        for constant in constants:
            if (value := value_of(constant, parameters, affinity)) is not None:
                values.append(value)
        columns.append(values)
    return product(*columns)
