"""Reads one group of a materialized view from its stored row, and applies changes to it.

The row has one slot that SQL does not see, with the totals and tallies behind the visible values.
A tally that outgrows it is spilled: it gets a row for each value, in a hidden table and in the
group's shard. Whoever writes those writes the group's row too, so that row's lock covers them.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import add

import msgspec

from quorlite.protocol.errors import SqlError
from quorlite.protocol.items import Item, Record, Span, Values
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.matview.changes import GroupChange, Tally, places_of, spelling_in, value_in
from quorlite.query.matview.exact_sums import ExactSum, Packed, packed, unpacked
from quorlite.query.schema.model import Relation

# Up to this many bytes of keys, rewriting a tally with its group is cheaper than a row for each.
INLINE_BYTES = 2048
LEAST, GREATEST = 0, 1
OVERFLOW = "integer overflow"

Writes = dict[Item, Values | None]


class Spilled(msgspec.Struct, array_like=True):
    """Stands in a group's row for a tally that has moved to the hidden table."""

    size: int
    # These are the least key and the greatest, where the view shows them.
    ends: list[bytes | None]


class _State(Record, frozen=True):
    totals: list[Packed]
    tallies: list[Tally | Spilled]


_decode = msgspec.msgpack.Decoder(_State).decode
_encode = msgspec.msgpack.Encoder().encode


@dataclass(frozen=True)
class MissingExtreme:
    """Says where to find a spilled tally's new least or greatest key, once the old one has gone.

    The new one is the first key in `span`, counting from that end.
    """

    tally: Spilled
    end: int
    span: Span
    shard: int
    prefix: bytes
    # The change has made these writes to the tally's rows.
    writes: Writes

    def found(self, item: Item) -> None:
        self.tally.ends[self.end] = item.key.removeprefix(self.prefix)


class GroupLayout:
    """Describes the totals and tallies that every group of one view has."""

    def __init__(self, view: Relation) -> None:
        assert view.derivation and view.tallies
        self.view, self.derivation, self.tallies_table = view, view.derivation, view.tallies.id
        self.places, self.totals, tallies = places_of(view.derivation)
        # The view shows these ends of each tally. The least spelling stands for the group.
        self.ends: list[list[int]] = [[LEAST], *([] for _ in range(1, tallies))]
        for output in view.derivation.outputs:
            if output.function in ("min", "max"):
                self.ends[self.places[output.of]].append(int(output.function == "max"))

    def damaged(self) -> SqlError:
        """Return the error for a view that does not match its table.

        A transaction that has lost a lock can see such a mismatch too. It is then told of the lost
        lock instead.
        """
        return SqlError(
            f"the materialized view {self.view.name} does not match its table; run "
            f"REINDEX {self.view.name}"
        )


class ViewGroup:
    """Holds one group's totals and tallies while changes are applied to them."""

    def __init__(self, layout: GroupLayout, item: Item, stored: Values | None) -> None:
        self._layout = layout
        self.item = item
        # The caller gives a rowid to a group that is new.
        self.rowid: int | None = stored[-2] if stored else None
        self._tallies: list[Tally | Spilled]
        if stored:
            state = _decode(stored[-1])
            self._totals, self._tallies = list(map(unpacked, state.totals)), state.tallies
        else:
            self._totals, self._tallies = [0] * layout.totals, [{} for _ in layout.ends]

    @property
    def is_gone(self) -> bool:
        return not self._totals[0] and bool(self._layout.derivation.terms)

    @property
    def overflows(self) -> bool:
        """Whether a sum of integers that it shows is too large for one."""
        try:
            for output in self._layout.derivation.outputs:
                if output.function == "sum":
                    self._aggregate("sum", self._layout.places[output.of])
        except OverflowError:
            return True
        return False

    def spilled_items(self, change: GroupChange) -> Iterator[Item]:
        """Yield the hidden rows that `apply` must be able to read."""
        for number, tally in enumerate(self._tallies):
            if isinstance(tally, Spilled):
                yield from self._items(number, change.tallies[number])

    def apply(
        self, change: GroupChange, read: Callable[[Item], Values | None], writes: Writes
    ) -> list[MissingExtreme]:
        """Apply a change, and add the writes of any spilled tallies to `writes`.

        The caller must find the extremes that this returns before it calls `row`.
        """
        self._totals = list(map(add, self._totals, change.totals))
        missing: list[MissingExtreme] = []
        for number, (tally, more) in enumerate(zip(self._tallies, change.tallies, strict=True)):
            if isinstance(tally, Spilled):
                missing += self._apply_spilled(number, tally, more, read, writes)
                continue
            for key, count in more.items():
                count += tally.pop(key, 0)
                if count < 0:
                    raise self._layout.damaged()
                if count:
                    tally[key] = count
            if len(tally) > 1 and sum(map(len, tally)) > INLINE_BYTES:
                counts = ((count,) for count in tally.values())
                writes.update(zip(self._items(number, tally), counts, strict=True))
                ends = [_end(tally, end) for end in (LEAST, GREATEST)]
                shown = self._layout.ends[number]
                self._tallies[number] = Spilled(
                    len(tally), [key if end in shown else None for end, key in enumerate(ends)]
                )
        return missing

    def row(self, may_overflow: bool = False) -> Values | None:
        """Return the row to store, or None if the group has no rows left."""
        if self.is_gone:
            return None
        layout, totals, tallies = self._layout, self._totals, self._tallies
        spelling = _end(tallies[0], LEAST)
        terms = spelling_in(spelling) if spelling else []
        shown: list[SqlValue] = []
        for output in layout.derivation.outputs:
            function = output.function
            if function == "group":
                shown.append(terms[output.of])
            elif function == "rows":
                shown.append(totals[0])
            else:
                try:
                    shown.append(self._aggregate(function, layout.places[output.of]))
                except OverflowError:
                    if not may_overflow:
                        name = layout.view.name
                        raise SqlError(f"{OVERFLOW} (in materialized view {name})") from None
                    shown.append(None)
        return (*shown, self.rowid, _encode(_State(list(map(packed, totals)), tallies)))

    def _aggregate(self, function: str, place: int) -> SqlValue:
        if function == "count":
            return self._totals[place]
        if function in ("sum", "avg"):
            added = ExactSum(*self._totals[place : place + len(ExactSum._fields)])
            return added.total() if function == "sum" else added.average()
        tally = self._tallies[place]
        if function == "distinct":
            return tally.size if isinstance(tally, Spilled) else len(tally)
        key = _end(tally, GREATEST if function == "max" else LEAST)
        return None if key is None else value_in(key)

    def _apply_spilled(
        self,
        number: int,
        tally: Spilled,
        more: Tally,
        read: Callable[[Item], Values | None],
        writes: Writes,
    ) -> list[MissingExtreme]:
        present, gone = [], set()
        written: Writes = {}
        for item, (key, count) in zip(self._items(number, more), more.items(), strict=True):
            (before,) = read(item) or (0,)
            if (count := before + count) < 0:
                raise self._layout.damaged()
            written[item] = (count,) if count else None
            tally.size += bool(count) - bool(before)
            if count:
                present.append(key)
            else:
                gone.add(key)
        writes.update(written)
        if not tally.size:
            self._tallies[number] = {}
            return []
        missing, prefix = [], self._prefix(number)
        for end in self._layout.ends[number]:
            before = tally.ends[end]
            assert before
            tally.ends[end] = (max if end else min)([before, *present])
            if tally.ends[end] in gone:
                # The span starts at the old end, so that earlier tombstones are not read again.
                bounds = (prefix, prefix + before) if end else (prefix + before, prefix + b"\xff")
                span = Span(self._layout.tallies_table, *bounds)
                missing.append(MissingExtreme(tally, end, span, self.item.shard, prefix, written))
        return missing

    def _prefix(self, number: int) -> bytes:
        return self.item.key + number.to_bytes(2)

    def _items(self, number: int, tally: Tally) -> list[Item]:
        table, prefix, shard = self._layout.tallies_table, self._prefix(number), self.item.shard
        return [Item(table, prefix + key, shard) for key in tally]


def _end(tally: Tally | Spilled, end: int) -> bytes | None:
    if isinstance(tally, Spilled):
        return tally.ends[end]
    return (max if end else min)(tally, default=None)
