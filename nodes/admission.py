"""Decides which writes a replica takes when its disk is nearly full, by what they do to its size.

A write is judged against the row that it replaces here. So nothing has to say that it is a delete,
and one that also updates a view or sets a foreign key to NULL still counts as one.

A full replica digs into its reserve only to make room, or where the others cannot do without it.
One small disk among large ones would otherwise be filled by the writes that it is able to follow.
"""

from collections.abc import Callable, Sequence

from quorlite.nodes.checksums import PAGE_BYTES
from quorlite.nodes.losses import RowLost
from quorlite.nodes.room import Room, Work
from quorlite.nodes.store import Store
from quorlite.protocol.catalog import ANSWERS, MARKERS, SCHEMA, Table
from quorlite.protocol.items import Change, Item, Values, Write, size_of, total_size_of

# About what a write takes beside its key and values, in its table, its index and the log.
ROW_BYTES = 80


def _weight(item: Item, values: Values | None) -> int:
    return 0 if values is None else ROW_BYTES + len(item.key) + size_of(values)


class Admission:
    """Asks a replica's `Room` for the space that some writes need."""

    def __init__(self, room: Room, store: Store) -> None:
        self.room = room
        # These say of a shard whether a majority is current without this replica, and whether this
        # one has stopped catching up. Whoever knows sets them.
        self.others_suffice: Callable[[int], bool] = lambda _: False
        self.is_stalled: Callable[[int], bool] = lambda _: False
        self._store = store

    def admits_writes(self, writes: list[Write]) -> bool:
        """Say whether there is room to vote for some writes."""
        return self._admits([(write.item, write.values) for write in writes], False)

    def take(self, changes: list[Change], tables: Sequence[Table] = ()) -> bool:
        """Store writes that were committed without this replica, and say if there was room."""
        if not self.room.is_tight:
            self._store.write(changes, tables)
            self.room.note_written(total_size_of(change.row.values for change in changes))
        elif self._admits([(c.item, c.row.values) for c in changes], True):
            self.write_in_pieces(changes, tables)
        else:
            return False
        return True

    def write_in_pieces(
        self, changes: list[Change], tables: Sequence[Table], spent_record: int = 0
    ) -> None:
        """Do as `Store.write` does, but in commits that the write-ahead log has room for.

        Stored together, a few tombstones could need more log than the disk has room for.
        """
        start, size, most = 0, 0, self.room.commit_bytes
        for end, change in enumerate(changes):
            if size >= most:
                self._store.write(changes[start:end], tables)
                self._store.publish()
                start, size = end, 0
            # However small a row is, it may change a page of its own in an index.
            size += PAGE_BYTES + self._replaced(change.item)
        self._store.write(changes[start:], tables, spent_record)
        if size >= most // 8:
            self._store.publish()

    def _admits(self, writes: list[tuple[Item, Values | None]], is_committed: bool) -> bool:
        if not writes:
            return True
        size = added = 0
        rewrites = drops = False
        for item, values in writes:
            # A key is stored three times, and values wait in a prepare record or in the history.
            size += ROW_BYTES + 3 * len(item.key) + 2 * size_of(values)
            if item.table == ANSWERS.id:
                continue
            replaced, is_marker = self._replaced(item), item.table == MARKERS.id
            # A large delete puts a new table in the old one's place. A marker that grows may bring
            # an index, though.
            if item.table != SCHEMA.id and (replaced or not is_marker):
                added += _weight(item, values) - replaced
            rewrites |= values is not None and item.table != SCHEMA.id
            drops |= values is None and is_marker
        shard = writes[0][0].shard
        if added < 0:
            work = Work.DROP if drops else Work.DELETE
        elif added > 0 and not is_committed:
            work = Work.GROWTH
        elif (added > 0 or self.is_stalled(shard)) and self.others_suffice(shard):
            work = Work.CATCHING_UP
        else:
            work = Work.REWRITE if rewrites else Work.RECORD
        if self.room.admits(work, size):
            self.room.note_written(size)
            return True
        return False

    def _replaced(self, item: Item) -> int:
        try:
            return _weight(item, self._store.read(item).values)
        except RowLost:
            return 0
