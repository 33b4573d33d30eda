"""Supplies one statement with automatic ids, for every table that it inserts into.

How many it needs is often known only from a run. That run gets placeholders, and is made again.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from quorlite.coordinator.transaction import too_many_rows
from quorlite.protocol.items import Values
from quorlite.query.execute.session import StatementSession
from quorlite.query.schema.model import Relation
from quorlite.query.write.sequences import Sequences

_FIRST_PLACEHOLDER = 3 * 2**61
# Rows that are ignored draw ids too.
DRAWS_PER_ROW = 4


class IdDraws:
    """Hands the granted ids to one run, and placeholders once those are used up."""

    def __init__(self, granted: Mapping[int, Sequence[int]], most_rows: int) -> None:
        self.drawn: defaultdict[int, dict[int, None]] = defaultdict(dict)
        self._granted = granted
        self._most_rows = most_rows
        self._by_row: dict[int, int] = {}

    @property
    def ran_short(self) -> bool:
        return any(len(ids) > len(self._granted.get(t, ())) for t, ids in self.drawn.items())

    def start_over(self) -> None:
        self.drawn.clear()
        self._by_row.clear()

    def draw(self, table: int, row: int | None) -> int:
        """Return the next id, or the same one again for a `row` of the statement's own VALUES."""
        if row in self._by_row:
            return self._by_row[row]
        drawn, granted = self.drawn[table], self._granted.get(table, ())
        if (count := len(drawn)) == DRAWS_PER_ROW * self._most_rows:
            raise too_many_rows(self._most_rows)
        number = granted[count] if count < len(granted) else _FIRST_PLACEHOLDER + count
        drawn[number] = None
        if row is not None:
            self._by_row[row] = number
        return number

    def as_given(self, table: int, number: int) -> int:
        return -1 if number in self.drawn.get(table, ()) else number


class NewIds:
    """Takes ids from the cluster for one statement, and gives back those that it leaves unused."""

    def __init__(self, session: StatementSession, sequences: Sequences) -> None:
        self._session = session
        self._sequences = sequences
        self._granted: dict[int, list[int]] = {}
        self._unused: dict[int, range] = {}
        self._clashed: set[int] = set()
        self.draws = IdDraws(self._granted, session.cluster.limits.transaction_rows)

    async def take(self, relation: Relation, count: int) -> None:
        if not self._sequences.has(relation, count):
            # A block for a table that has been dropped would stay for good.
            await self._session.verify()
        ids = self._unused[relation.table.id] = await self._sequences.take(relation, count)
        self._granted.setdefault(relation.table.id, []).extend(ids)

    async def top_up(self, tried: Mapping[int, Sequence[int]]) -> bool:
        """Take what the last run lacked, given the rowids that it tried, and say if any."""
        lacked = False
        for table, drawn in self.draws.drawn.items():
            relation, uses = self._session.schema.by_id[table], Counter(tried.get(table, ()))
            by_hand = [n for n, count in uses.items() if count > 1 or n not in drawn]
            # If that happens again, a trigger is repeating the id on purpose.
            if table not in self._clashed and any(number in drawn for number in by_hand):
                self._granted[table] = []
                self._clashed.add(table)
            if (short := len(drawn) - len(self._granted.get(table, ()))) > 0:
                real = (number for number in by_hand if number not in drawn)
                self._sequences.skip_past(relation, max(real, default=0))
                await self.take(relation, short)
                lacked = True
        return lacked

    def drop_if_taken(self, relation: Relation, stored: Iterable[Values]) -> bool:
        """Give up a table's ids if one of these stored rows has one, and say if so."""
        drawn = self.draws.drawn.get(relation.table.id)
        if not drawn or all(row[relation.rowid_slot or 0] not in drawn for row in stored):
            return False
        self._sequences.abandon(relation)
        self._granted[relation.table.id] = []
        return True

    async def note_written(self, relation: Relation, highest: int, deletes: bool) -> None:
        """Record the highest rowid that the statement has written to a table."""
        if relation.autoincrement and deletes:
            await self._sequences.remember_highest(relation)
        if unused := self._unused.pop(relation.table.id, None):
            self._sequences.give_back(relation, range(max(unused.start, highest + 1), unused.stop))
        self._sequences.skip_past(relation, highest)

    def give_back(self) -> None:
        for table, unused in self._unused.items():
            self._sequences.give_back(self._session.schema.by_id[table], unused)
