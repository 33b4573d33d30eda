"""Turns the values that a cursor is given into the ranges of an index that it must read.

A range may hold more rows than match, since SQLite tests each condition again, but never fewer.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import msgpack

from quorlite.nodes.orderings import after, encode_term
from quorlite.protocol.intervals import END, Intervals
from quorlite.protocol.items import Item
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.analysis.constants import compared_as
from quorlite.query.schema.model import Index, Relation
from quorlite.query.search.access import Access
from quorlite.query.search.columns import Columns

# A prefix ends at a wildcard, a NUL, or a character that SQLite reads as another.
_PREFIXES = {
    "LIKE": re.compile(r"[^%_\0\ufffd-\U0010ffff\ud7ff]{0,64}"),
    "GLOB": re.compile(r"[^*?\[\0\ufffd-\U0010ffff\ud7ff]{0,200}"),
}
_UPPER = {code: code - 32 for code in range(ord("a"), ord("z") + 1)}
_LOWER = {upper: lower for lower, upper in _UPPER.items()}

Range = tuple[bytes, bytes]


def item_named(relation: Relation, arguments: Sequence[SqlValue]) -> Item | None:
    """Return the item that has these values as its key, or None if no row can equal them."""
    affinities = (relation.by_slot[part.slot].affinity for part in relation.key)
    key = list(map(compared_as, arguments, affinities))
    return None if None in key else Item(relation.table.id, *relation.encode_key(key))


class IndexBounds:
    """Works out the ranges and shards that one cursor reads."""

    def __init__(
        self, columns: Columns, index: Index, access: Access, arguments: Sequence[SqlValue]
    ) -> None:
        self._relation, self._index, self._access = columns.relation, index, access
        self._affinities = [columns.affinity_of(s) for s in columns.sources[index.name]]
        equal = len(access.equal)
        self._equal = list(map(compared_as, arguments[:equal], self._affinities))
        self._bounds = list(zip(access.bounds, arguments[equal:], strict=False))
        self._row_bounds: Sequence[Any] = arguments[equal + len(access.bounds) :]

    def shards(self) -> tuple[int, ...]:
        """Return the one shard that can have the rows, if the shard key is given, or else all."""
        relation = self._relation
        given = {
            (term.slot, term.collation or "BINARY"): value
            for term, value in zip(self._index.terms, self._equal, strict=False)
        }
        parts = [(part.slot, part.collation) for part in relation.key[: relation.shard_parts]]
        if not all(part in given for part in parts):
            return relation.shards
        return (relation.encode_key([given[part] for part in parts])[1],)

    def ranges(self) -> list[Range]:
        """Return the ranges in the order of the index."""
        if ("=", None) in zip(self._access.equal, self._equal, strict=True):
            return []
        prefix = b"".join(map(self._encode, range(len(self._equal)), self._equal))
        low, high = prefix, self._after(prefix) if self._equal else END
        patterned = None
        for operator, value in [*self._bounds, *[("NOTNULL", None)] * self._access.not_null]:
            if value is None and operator != "NOTNULL":
                return []
            if operator in _PREFIXES:
                patterned = self._matching(prefix, operator, value) or patterned
            else:
                start, end = self._bounded(prefix, operator, value)
                low, high = max(low, start), min(high, end)
        for packed in self._row_bounds:
            start, end = self._beside_row(prefix, *msgpack.decode(packed))
            low, high = max(low, start), min(high, end)
        clipped = ((max(low, start), min(high, end)) for start, end in patterned or [(low, high)])
        return [(start, end) for start, end in clipped if start < end]

    def _bounded(self, prefix: bytes, operator: str, value: SqlValue) -> Range:
        if operator == "NOTNULL":
            return self._between(prefix, (None, False), None)
        value = compared_as(value, self._affinities[len(self._equal)])
        if operator[0] == ">":
            return self._between(prefix, (value, operator == ">="), None)
        return self._between(prefix, (None, False), (value, operator == "<="))

    def _beside_row(self, prefix: bytes, operator: str, *slots_and_values: Any) -> Range:
        """Return the range of a row comparison, as far as its columns follow the index."""
        width, position = len(slots_and_values) // 2, prefix
        terms = self._index.terms[len(self._equal) :]
        followed = 0
        for term, slot, value in zip(
            terms, slots_and_values[:width], slots_and_values[width:], strict=False
        ):
            field = self._relation.by_slot[slot]
            alike = term.slot == slot and term.collation in ("", field.collation)
            if (
                value is None
                or not (alike and self._index.ordering)
                or term.descending != terms[0].descending
            ):
                break
            position += encode_term(term, compared_as(value, field.affinity))
            followed += 1
        if not followed:
            return b"", END
        strict = followed == width and "=" not in operator
        if (operator[0] == ">") != terms[0].descending:
            return position + END * strict, END
        return b"", position + END * (not strict)

    def _matching(self, prefix: bytes, operator: str, pattern: SqlValue) -> list[Range]:
        """Return ranges that hold every match of a pattern, or none if it has no prefix."""
        start = _PREFIXES[operator].match(pattern) if isinstance(pattern, str) else None
        if not (start and start[0]):
            return []
        text, spellings = start[0], [(start[0], start[0])]
        if self._index.terms[len(self._equal)].collation == "NOCASE":
            spellings = [(text.translate(_LOWER),) * 2]
        elif operator == "LIKE":
            spellings += _other_cases(text)
        ranges = Intervals()
        for first, last in spellings:
            beyond = last[:-1] + chr(ord(last[-1]) + 1)
            ranges.add(*self._between(prefix, (first, True), (beyond, False)))
        return ranges.ranges()

    def _between(
        self, prefix: bytes, lower: tuple[SqlValue, bool], upper: tuple[SqlValue, bool] | None
    ) -> Range:
        """Return the range between two values, each of which comes with whether it is included."""
        place = len(self._equal)
        first, last = (upper, lower) if self._index.terms[place].descending else (lower, upper)
        low, high = prefix, prefix + END
        if first and (first[0] is not None or self._index.ordering):
            low = prefix + self._encode(place, first[0])
            low = low if first[1] else self._after(low)
        if last:
            high = prefix + self._encode(place, last[0])
            high = self._after(high) if last[1] else high
        return low, high

    def _encode(self, place: int, value: SqlValue) -> bytes:
        if self._index.ordering:
            return encode_term(self._index.terms[place], value)
        # A key of `kv` is text, which is below every blob.
        return END if isinstance(value, bytes) else str(value or "").encode()

    def _after(self, position: bytes) -> bytes:
        return after(self._index.ordering, position)


def _other_cases(text: str) -> Iterator[tuple[str, str]]:
    """Yield the lowest and highest spellings of a text that first differ from it at each letter."""
    for place, character in enumerate(text):
        if character.isascii() and character.isalpha():
            start, rest = text[:place] + character.swapcase(), text[place + 1 :]
            yield start + rest.translate(_UPPER), start + rest.translate(_LOWER)
