"""Supplies one statement with automatic ids, for every table that it inserts into.

How many it needs is often known only from a run. That run gets placeholders, and is made again. So
is one whose ids are not those that SQLite would choose, as after a row that was ignored.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Protocol

from quorlite.coordinator.transaction import too_many_rows
from quorlite.protocol.items import Item, Values
from quorlite.protocol.key_encoding import decode_integer
from quorlite.query.execute.session import StatementSession
from quorlite.query.schema.model import Relation
from quorlite.query.search.known_rows import RowChange
from quorlite.query.write.sequences import Sequences, last_followed

FIRST_PLACEHOLDER = 3 * 2**61
# In a run with placeholders, an id above this may have been worked out from one.
NEAR_PLACEHOLDERS = 2**62
# Rows that are ignored draw ids too.
DRAWS_PER_ROW = 4
# A statement is run again at most this often merely to close gaps or to put its ids in order.
MOST_RENUMBERINGS = 3


class Written(Protocol):
    """Describes what a run did to one table."""

    relation: Relation
    changes: list[RowChange]
    ids_tried: list[int]
    new_ids: list[int]
    removed: list[Values]
    possible_conflicts: dict[Item, None]


class IdDraws:
    """Hands the granted ids to one run, and placeholders once those are used up."""

    def __init__(self, granted: Mapping[int, Sequence[int]], most_rows: int) -> None:
        self.drawn: defaultdict[int, dict[int, None]] = defaultdict(dict)
        self._granted = granted
        self._most_rows = most_rows
        self._by_row: dict[int, int] = {}

    @property
    def ran_short(self) -> bool:
        drawn = self.drawn.items()
        return bool(drawn) and any(len(ids) > len(self._granted.get(t, ())) for t, ids in drawn)

    def start_over(self) -> None:
        self.drawn.clear()
        self._by_row.clear()

    def draw(self, table: int, row: int | None) -> int | None:
        """Return the next id, or the same one again for a `row` of the statement's own VALUES."""
        if row in self._by_row:
            return self._by_row[row]
        drawn, granted = self.drawn[table], self._granted.get(table, ())
        if (count := len(drawn)) == DRAWS_PER_ROW * self._most_rows:
            raise too_many_rows(self._most_rows)
        number = granted[count] if count < len(granted) else FIRST_PLACEHOLDER + count
        drawn[number] = None
        if row is not None:
            self._by_row[row] = number
        return number

    def as_given(self, table: int, number: int) -> int:
        return -1 if number in self.drawn.get(table, ()) else number


class NewIds:
    """Takes ids from the cluster for one statement, and decides which row gets which."""

    def __init__(self, session: StatementSession, sequences: Sequences) -> None:
        self._session = session
        self._sequences = sequences
        # By table, these are the ids to choose from, and the one chosen for each draw.
        self._reserved: dict[int, range] = {}
        self._granted: dict[int, list[int]] = {}
        # A stored row has proved to have this id, which had been granted.
        self._taken: dict[int, int] = {}
        self._clashed: set[int] = set()
        self._renumberings = 0
        self.draws = IdDraws(self._granted, session.cluster.limits.transaction_rows)

    async def take(self, relation: Relation, number: int) -> None:
        """Take the ids that the statement is sure to need, before its first run."""
        self._granted[relation.table.id] = list((await self._reserve(relation, number, 0))[:number])

    async def top_up(self, tables: Mapping[int, Written], has_failed: bool) -> bool:
        """Choose the ids for another run, if the last one's will not do, and say if so."""
        may_renumber = not has_failed and self._renumberings < MOST_RENUMBERINGS
        ran_short, changed = self.draws.ran_short, False
        for table, drawn in self.draws.drawn.items():
            relation, written = self._session.schema.by_id[table], tables.get(table)
            tried, order = (written.ids_tried, written.new_ids) if written else ([], [])
            # REPLACE or an upsert hides that an id was taken, by changing the row that had it.
            if written and written.removed:
                self._drop_if_among(relation, _stored_ids(written))
            lacks = len(drawn) > len(self._granted.get(table, ()))
            if not lacks and tried == order == list(drawn):
                continue
            clashes = self._clashes(table, tried)
            if lacks or clashes or may_renumber:
                by_hand = clashes.union(n for n in (*tried, *order) if n not in drawn)
                last = NEAR_PLACEHOLDERS if ran_short else last_followed(relation.autoincrement)
                past = max((n for n in by_hand if n <= last), default=0)
                ids = await self._reserve(relation, len(drawn), past)
                # With AUTOINCREMENT, SQLite uses up the id of a row that it ignores.
                met = tried if relation.autoincrement else order
                followed = (n for n in met if n in drawn or n <= past)
                self._granted[table] = _numbered(drawn, followed, by_hand, ids)
                changed |= lacks or self._granted[table] != list(drawn)
        self._renumberings += changed and not ran_short
        for written in () if changed else tables.values():
            self._note_tried(written)
        return changed

    async def drop_if_taken(self, written: Written, stored: Iterable[Values]) -> bool:
        """Give up a table's ids if another row has had one since it was granted, and say if so.

        The run's possible conflicts must have been read, and have led to the `stored` rows.
        """
        relation, txn = written.relation, self._session.transaction
        drawn, index = self.draws.drawn.get(relation.table.id), relation.rowid_index
        if not (drawn and index):
            return False
        if self._drop_if_among(relation, (row[relation.rowid_slot or 0] for row in stored)):
            return True
        # A row may have been given the id by hand, and deleted, which leaves only a tombstone.
        since = txn.ids.reserved_after(relation.counter)
        for item in written.possible_conflicts if relation.autoincrement else ():
            if item.table == index.id and decode_integer(item.key) in drawn:
                if txn.seen(item).values is None and txn.seen(item).version > since:
                    await txn.ids.renew(relation.counter)
                    self._drop(relation)
                    return True
                txn.unused_since[item] = since
        return False

    def note_written(self, written: Written, has_failed: bool) -> None:
        """Have the commit raise a table's counter past the ids that the statement gave its rows."""
        relation = written.relation
        if (slot := relation.rowid_slot) is None:
            return
        ids = written.new_ids + written.ids_tried * (relation.autoincrement and not has_failed)
        if relation.numbering is None:
            # Its counter has not seen the rows from storage format 2, so it must see them go.
            ids += [
                old[slot] for old, new, _ in written.changes if old and not _keeps(old, new, slot)
            ]
        if not ids:
            return
        drawn, last = (
            self.draws.drawn.get(relation.table.id, ()),
            last_followed(relation.autoincrement),
        )
        highest = max((n for n in ids if n <= last or n in drawn), default=0)
        self._session.transaction.ids.note_written(relation.counter, highest)

    def _note_tried(self, written: Written) -> None:
        """Keep other inserts from being granted the ids that a run is about to lock."""
        relation = written.relation
        if relation.rowid_index and (ids := written.ids_tried + written.new_ids):
            self._session.transaction.ids.note_tried(relation.counter, max(ids))

    async def _reserve(self, relation: Relation, number: int, past: int) -> range:
        table = relation.table.id
        ids = self._reserved.get(table, range(0))
        if ids.stop - max(ids.start, past + 1) < number:
            floor = self._taken.get(table, 0)
            ids = await self._sequences.take(self._session, relation, number, floor, past)
            self._reserved[table] = ids
        return ids

    def _clashes(self, table: int, tried: Sequence[int]) -> set[int]:
        """Return the drawn ids that the statement also gave by hand.

        If that happens again, a trigger is repeating the id on purpose.
        """
        drawn = self.draws.drawn[table]
        repeated = {n for n, uses in Counter(tried).items() if uses > 1 and n in drawn}
        if not repeated or table in self._clashed:
            return set()
        self._clashed.add(table)
        return repeated

    def _drop_if_among(self, relation: Relation, stored: Iterable[int]) -> bool:
        """Give up a table's ids if one of them is among those of stored rows, and say if so."""
        drawn = self.draws.drawn[relation.table.id]
        if taken := [number for number in stored if number in drawn]:
            self._taken[relation.table.id] = max(taken)
            self._sequences.doubt_floor(relation)
            self._drop(relation)
        return bool(taken)

    def _drop(self, relation: Relation) -> None:
        self._granted[relation.table.id], self._reserved[relation.table.id] = [], range(0)


def _keeps(old: Values | None, new: Values | None, slot: int) -> bool:
    return bool(old and new and old[slot] == new[slot])


def _stored_ids(written: Written) -> Iterator[int]:
    """Yield the ids of the rows that a run changed, and that were there before it."""
    slot, given = written.relation.rowid_slot or 0, set()
    for old, new, _ in written.changes:
        if old and old[slot] not in given:
            yield old[slot]
        if new:
            given.add(new[slot])


def _numbered(
    drawn: Mapping[int, None], met: Iterable[int], by_hand: Container[int], ids: range
) -> list[int]:
    """Return an id for each draw, as SQLite would choose it: one above the highest met so far.

    Draws that were not met, such as those of ignored rows, get the ids that are left.
    """
    chosen: dict[int, int] = {}
    highest = ids.start - 1

    def choose(draw: int) -> None:
        nonlocal highest
        if draw not in chosen:
            chosen[draw] = highest = next(n for n in count(highest + 1) if n not in by_hand)

    for number in met:
        if number not in by_hand:
            choose(number)
        elif number in ids:
            highest = max(highest, number)
    for draw in drawn:
        choose(draw)
    return [chosen[draw] for draw in drawn]
