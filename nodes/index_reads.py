"""Reads ranges of a table's indexes from this replica's store, in order and as of a version.

This runs on the event loop, so it only ever searches an index. What would take a scan is refused,
and the coordinator then reads the table in bulk.
"""

import heapq
import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter

from quorlite.nodes.orderings import (
    after,
    encode_term,
    entry_of,
    prefixes_of,
    stored_column,
    stored_index,
    stored_terms,
)
from quorlite.nodes.store import Store
from quorlite.protocol.catalog import Column
from quorlite.protocol.intervals import END
from quorlite.protocol.items import Change, Item, Ordering, Span, Term, Values
from quorlite.protocol.messages import RangeRead, Reason, Refusal

UNINDEXED = Refusal(Reason.UNINDEXED)
_LATEST = 2**62
# An old snapshot must sort every row of the table that has been replaced since.
MOST_REPLACED = 5000
MOST_LISTED = 30_000
# A search passes over this many entries of the log, or deleted keys, in about 20 ms. It looks up a
# tenth as many of its own table's writes in that time.
MOST_PASSED = 200_000
# Deleted keys lie among the others, and are counted by one in this many.
_SAMPLED = 1024

Entry = tuple[bytes, Change]


class Unindexed(Exception):
    """Means that this replica cannot read a range quickly."""


class IndexSearch:
    """Reads ranges of one table. Use it within one turn of the event loop."""

    def __init__(self, store: Store, table: int, at: int | None) -> None:
        store.flush()
        if table not in store.tables:
            raise Unindexed
        # A lost row could lie anywhere in an index.
        store.check_whole(table, None, at)
        self._table = store.tables[table]
        self._index_names = store.index_names[table]
        self._at = _LATEST if at is None else at
        logged, own = (0, 0) if at is None else store.log.count_since(at, table, MOST_PASSED + 1)
        if logged > MOST_PASSED or own > MOST_PASSED // 10:
            raise Unindexed
        self._replaced = self._table.replaced_since(self._at, MOST_REPLACED + 1) if own else []
        self._passed = 0
        self._replaced_in_order: dict[Ordering | None, list[Entry]] = {}
        if len(self._replaced) > MOST_REPLACED:
            raise Unindexed

    def entries(self, span: Span, reverse: bool) -> Iterator[Entry]:
        """Yield a span's live rows in order, each with its entry."""
        current = self._current(span, reverse)
        if not self._replaced:
            return current
        past = self._past(span)
        return heapq.merge(
            current, past[::-1] if reverse else past, key=itemgetter(0), reverse=reverse
        )

    def _current(self, span: Span, reverse: bool) -> Iterator[Entry]:
        ordering, index = span.ordering, None
        if ordering and (index := self._index_names.get(stored_index(ordering))) is None:
            raise Unindexed
        if ordering is None or ordering.computations:
            entry = stored_index(ordering) if ordering else "key"
            order = f"ORDER BY {entry}{' DESC' * reverse}"
            live = "live = 1" if ordering else f"(live OR rowid % {_SAMPLED} = 0)"
            search = f"AND {live} AND {entry} >= ? AND {entry} < ? {order}"
            yield from self._found(span, index, [(search, (span.low, span.end))])
            return
        columns = self._table.definition.columns
        for part in _around_tombstones(ordering, span)[:: -1 if reverse else 1]:
            yield from self._found(part, index, _searches(ordering, columns, part, reverse))

    def _found(
        self, span: Span, index: str | None, searches: Iterable[tuple[str, Values]]
    ) -> Iterator[Entry]:
        """Yield the live rows that these searches find, until one finds a row beyond the span."""
        for condition, bindings in searches:
            for change, live in self._table.select(index, condition, bindings, self._at):
                if not (live or span.ordering):
                    self._passed += _SAMPLED
                    if self._passed > MOST_PASSED:
                        raise Unindexed
                    continue
                entry = entry_of(span.ordering, change.row.values or ())
                if entry is None or not span.contains(entry):
                    return
                if live:
                    yield entry, change

    def _past(self, span: Span) -> list[Entry]:
        ordering = span.ordering
        if (past := self._replaced_in_order.get(ordering)) is None:
            entries = ((entry_of(ordering, c.row.values or ()), c) for c in self._replaced)
            past = sorted(((e, c) for e, c in entries if e is not None), key=itemgetter(0))
            self._replaced_in_order[ordering] = past
        low, high = (bisect_left(past, end, key=itemgetter(0)) for end in (span.low, span.end))
        return past[low:high]


def up_to(wanted: RangeRead, last: bytes) -> Span:
    """Return the part of a range that a page has covered, which ends with the entry `last`."""
    span = wanted.span
    return (
        span.within(last, None) if wanted.reverse else span.within(b"", after(span.ordering, last))
    )


def items_in(store: Store, spans: Sequence[Span]) -> list[list[Item]]:
    """List the live items in each of some spans of one table."""
    listed: list[list[Item]] = []
    count = 0
    search = IndexSearch(store, spans[0].table, None) if spans else None
    for span in spans:
        assert search
        listed.append([])
        for _, change in search.entries(span, reverse=False):
            listed[-1].append(change.item)
            if (count := count + 1) > MOST_LISTED:
                raise Unindexed
    return listed


def _around_tombstones(ordering: Ordering, span: Span) -> list[Span]:
    """Cut out of a span the place of the tombstones, so that deleted rows slow no search.

    They are NULL in every term, and a live row has an identity.
    """
    place = b"".join(encode_term(term, None) for term in ordering.terms)
    if not span.contains(place):
        return [span]
    return [
        part for part in (span.within(b"", place), span.within(place + END, None)) if not part.empty
    ]


def _searches(
    ordering: Ordering, columns: Sequence[Column], span: Span, reverse: bool
) -> Iterator[tuple[str, Values]]:
    """Yield searches that together go through an index from one end of a span.

    From (a, b) those are the rows with both values, then those with a and a later b, and then those
    with a later a. Each is one seek, whatever the terms' directions.
    """
    terms, start = ordering.terms, span.end if reverse else span.low
    prefixes = prefixes_of(ordering, start)
    values = tuple(value for value, _ in prefixes)

    def search(equal: int, further: str = "", *bindings: object) -> tuple[str, Values]:
        tests = "".join(f"AND {stored_column(term)} IS ? " for term in terms[:equal])
        order = f"ORDER BY {stored_terms(terms[equal:], reverse)}" if terms[equal:] else ""
        return f"{tests}{further} {order}", (*values[:equal], *bindings)

    is_after = len(start) > len(prefixes[-1][1] if prefixes else b"")
    if is_after == reverse:
        yield search(len(values))
    for place in reversed(range(len(values))):
        prefix = prefixes[place][1]
        if prefix <= span.low if reverse else prefix + END >= span.end:
            return
        affinity = columns[terms[place].slot or 0].affinity
        for further, bound in _beyond(terms[place], affinity, values[place], reverse):
            yield search(place, f"AND {stored_column(terms[place])} {further} ?", bound)


def _beyond(term: Term, affinity: str, value: object, reverse: bool) -> list[tuple[str, object]]:
    """Return comparisons for the values that come after this one. NULL is the lowest of all."""
    if term.descending != reverse:
        return [] if value is None else [("<", value), ("IS", None)]
    lowest = "" if affinity == "TEXT" else -math.inf
    return [(">=", lowest) if value is None else (">", value)]
