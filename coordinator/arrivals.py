"""Works out which of a transaction's writes may enter an index range that another has locked."""

from collections.abc import Collection, Mapping

from msgspec import msgpack

from quorlite.protocol.items import ABSENT, Arrival, Item, Row, Values


class Arrivals:
    """Records the arrivals that a transaction has locked, and the writes that may need one."""

    def __init__(self, indexed: dict[int, Collection[int]], reads: Mapping[Item, Row]) -> None:
        # The slots that the indexes of each written table read.
        self.indexed = indexed
        # The arrival that each item was last locked with.
        self.locked: dict[Item, Arrival] = {}
        self.unchecked: dict[Item, None] = {}
        self._reads = reads

    def note_write(self, item: Item) -> None:
        if self.indexed.get(item.table):
            self.unchecked[item] = None

    def before(self, item: Item) -> Values | None:
        """Return the indexed values of the row that the transaction read, if it read one."""
        read, slots = self._reads.get(item, ABSENT).values, self.indexed.get(item.table)
        return _only(slots, read) if read and slots else None

    def needed_by(self, item: Item, values: Values) -> Arrival | None:
        """Return the arrival of a written row, or None if no indexed value changes."""
        if not (slots := self.indexed.get(item.table)):
            return None
        before, after = self.before(item), _only(slots, values)
        return None if before and _identical(before, after) else Arrival(item.table, before, after)

    def has_locked(self, item: Item, wanted: Arrival) -> bool:
        held = self.locked.get(item)
        if held is None or not _identical(held.after, wanted.after):
            return False
        # One that does not know the earlier row conflicts with every range that holds the new one.
        return held.before is None or _identical(held.before, wanted.before or ())


def _only(slots: Collection[int], row: Values) -> Values:
    """Return a row with NULL in every slot but these, and nothing after the last of them."""
    kept = enumerate(row[: max(slots) + 1])
    return tuple([value if slot in slots else None for slot, value in kept])


def _identical(one: Values, other: Values) -> bool:
    # An expression can tell 1 from 1.0.
    return msgpack.encode(one) == msgpack.encode(other)
