"""Keeps one owner's spans and arrivals on one table sorted, so that conflicts are found quickly."""

from bisect import bisect_left
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

from msgspec import msgpack

from quorlite.nodes.orderings import entry_of
from quorlite.protocol.intervals import Intervals
from quorlite.protocol.items import Arrival, Item, Ordering, Span

# Working out more entries than this would stall the node. Their owner then blocks every span.
MOST_ARRIVALS = 5000


def _entries(arrival: Arrival, ordering: Ordering) -> tuple[bytes | None, bytes | None]:
    before = arrival.before and entry_of(ordering, arrival.before)
    return entry_of(ordering, arrival.after), before or None


def enters(arrival: Arrival, span: Span) -> bool:
    if span.ordering is None:
        return False
    now, before = _entries(arrival, span.ordering)
    return now is not None and span.contains(now) and not (before and span.contains(before))


class HeldSpans:
    """Holds an owner's spans, each with whether it is exclusive."""

    def __init__(self) -> None:
        self.modes: dict[Span, bool] = {}
        # All that is held of each index, and then what is held exclusively. None means outdated.
        self._merged: dict[Ordering | None, tuple[Intervals, Intervals]] | None = {}

    def add(self, span: Span, exclusive: bool) -> bool | None:
        """Record a span, and return the mode in which it was held before, if any."""
        before = self.modes.get(span)
        self.modes[span] = exclusive or bool(before)
        if self._merged is not None:
            self._merge(self._merged, span, exclusive)
        return before

    def undo(self, span: Span, upgraded: bool) -> None:
        self._merged = None
        if upgraded:
            self.modes[span] = False
        else:
            del self.modes[span]

    def conflict_with(self, target: Item | Span | Arrival, exclusive: bool) -> bool:
        merged = self._up_to_date()
        if isinstance(target, Arrival):
            return any(self._is_entered(target, ordering) for ordering in merged if ordering)
        whole = self.modes.get(Span(target.table))
        if whole is not None and (whole or exclusive):
            return True
        if isinstance(target, Item):
            target = Span(target.table, target.key, target.key + b"\0")
        orderings = list(merged) if target.is_whole_table else [target.ordering]
        return any(
            merged[ordering][not exclusive].overlaps(target.low, target.end)
            for ordering in orderings
            if ordering in merged
        )

    def _is_entered(self, arrival: Arrival, ordering: Ordering) -> bool:
        now, before = _entries(arrival, ordering)
        if now is None or now == before or self._up_to_date()[ordering][0].reach_up(now) == now:
            return False
        return before is None or any(
            span.ordering == ordering and span.contains(now) and not span.contains(before)
            for span in self.modes
        )

    def _up_to_date(self) -> dict[Ordering | None, tuple[Intervals, Intervals]]:
        if self._merged is None:
            self._merged = {}
            for span, exclusive in self.modes.items():
                self._merge(self._merged, span, exclusive)
        return self._merged

    @staticmethod
    def _merge(
        merged: dict[Ordering | None, tuple[Intervals, Intervals]], span: Span, exclusive: bool
    ) -> None:
        if span.ordering not in merged:
            merged[span.ordering] = (Intervals(), Intervals())
        for intervals in merged[span.ordering][: 1 + exclusive]:
            intervals.add(span.low, span.end)


class SpanFilter:
    """Covers the spans of all owners on a table's indexes, and perhaps some that are released.

    Most arrivals enter none of them, and this tells so without a look at each owner.
    """

    def __init__(self, held: Mapping[Any, HeldSpans]) -> None:
        self._held = held
        self._covered: dict[Ordering, Intervals] = {}
        self._live = self._released = 0

    def add(self, span: Span) -> None:
        self._live += 1
        if span.ordering:
            self._covered.setdefault(span.ordering, Intervals()).add(span.low, span.end)

    def note_released(self) -> None:
        self._live -= 1
        self._released += 1
        if self._released > self._live:
            self._covered, self._live, self._released = {}, 0, 0
            for span in (span for held in self._held.values() for span in held.modes):
                self.add(span)

    def may_be_entered(self, arrival: Arrival) -> bool:
        for ordering, covered in self._covered.items():
            now, before = _entries(arrival, ordering)
            if now is not None and now != before and covered.reach_up(now) > now:
                return True
        return False


class HeldArrivals:
    """Holds an owner's arrivals. Their entries are worked out only when a span is asked about."""

    def __init__(self) -> None:
        # An expression can tell 1 from 1.0, so they are told apart by their encoding.
        self._arrivals: dict[bytes | int, Arrival] = {}
        # For each index: how many arrivals it has taken in, and their new and old entries in order.
        self._sorted: dict[Ordering, tuple[int, list[tuple[bytes, bytes | None]]]] = {}

    def __contains__(self, arrival: Arrival) -> bool:
        return msgpack.encode(arrival) in self._arrivals

    def add(self, arrival: Arrival) -> bool | None:
        """Record an arrival. Return True if it was held before, and otherwise None."""
        before = (encoded := msgpack.encode(arrival)) in self._arrivals or None
        self._arrivals[encoded] = arrival
        return before

    def add_prepared(self, arrival: Arrival) -> None:
        """Record an arrival that is never looked up or removed, without copying its row."""
        self._arrivals[len(self._arrivals)] = arrival

    def remove(self, arrival: Arrival) -> None:
        del self._arrivals[msgpack.encode(arrival)]
        self._sorted = {}

    def enter(self, span: Span) -> bool:
        assert span.ordering
        if len(self._arrivals) > MOST_ARRIVALS:
            return True
        taken, entries = self._sorted.get(span.ordering, (0, []))
        if taken < len(self._arrivals):
            added = (
                _entries(each, span.ordering) for each in list(self._arrivals.values())[taken:]
            )
            entries += [(now, before) for now, before in added if now is not None]
            entries.sort(key=itemgetter(0))
            self._sorted[span.ordering] = (len(self._arrivals), entries)
        low, high = (bisect_left(entries, end, key=itemgetter(0)) for end in (span.low, span.end))
        return any(not (before and span.contains(before)) for _, before in entries[low:high])
