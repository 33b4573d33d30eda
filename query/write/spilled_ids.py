"""Supplies a spilled write with automatic ids.

It has whole tables, and keeps other writers out of them. So SQLite can choose the ids itself,
unless it would reuse those of deleted rows, or nothing would show a rival that its id is taken.
Such a table gets placeholders in a first run, and reserved ids in the next.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from quorlite.protocol.errors import TooLarge
from quorlite.query.execute.session import StatementSession
from quorlite.query.parse.tokens import quoted
from quorlite.query.schema.model import SEQUENCE_TABLE, Relation
from quorlite.query.scratch.database import ScratchDatabase
from quorlite.query.write.new_ids import FIRST_PLACEHOLDER, NEAR_PLACEHOLDERS, IdDraws
from quorlite.query.write.sequences import Sequences, last_followed


@dataclass(slots=True)
class _TableIds:
    relation: Relation
    # This is the highest id that the table has had before the statement.
    floor: int
    # It is None if SQLite chooses.
    reserved: range | None
    # The latest run has drawn this many, and its highest id that was not drawn is this.
    draws: int = 0
    highest_given: int = 0

    def is_drawn(self, number: int) -> bool:
        reserved = self.reserved or range(0)
        is_placeholder = self.draws > len(reserved) and number > NEAR_PLACEHOLDERS
        return is_placeholder or 0 <= number - reserved.start < min(self.draws, len(reserved))


class SpilledIds(IdDraws):
    """Hands out ids for each run of one statement, and keeps no list of them."""

    def __init__(self, session: StatementSession, sequences: Sequences) -> None:
        super().__init__({}, session.cluster.limits.spill_rows)
        self._session = session
        self._sequences = sequences
        self._tables: dict[int, _TableIds] = {}
        self._by_name: dict[str, _TableIds] = {}

    async def open(self, scratch: ScratchDatabase, written: Sequence[Relation]) -> None:
        """Find where the ids of some tables have got to. They must be locked and loaded."""
        relations = [relation for relation in written if relation.rowid_slot is not None]
        used = await self._sequences.highest(self._session, relations) if relations else []
        for relation, counted in zip(relations, used, strict=True):
            stored = await scratch.run(_start_above, scratch, relation, counted)
            is_native = relation.rowid_index and (relation.autoincrement or counted <= stored)
            ids = _TableIds(relation, max(counted, stored), None if is_native else range(0))
            self._tables[relation.table.id] = self._by_name[relation.name] = ids

    @property
    def may_run_again(self) -> bool:
        return any(ids.reserved is not None for ids in self._tables.values())

    def start_over(self) -> None:
        super().start_over()
        for ids in self._tables.values():
            ids.draws = ids.highest_given = 0

    def draw(self, table: int, row: int | None) -> int | None:
        ids = self._tables[table]
        if ids.reserved is None:
            return None
        if row in self._by_row:
            return self._by_row[row]
        count, ids.draws = ids.draws, ids.draws + 1
        if count == self._most_rows:
            raise TooLarge(
                f"A statement may insert {count:,} rows (spill_rows). Nothing was written.",
                "spill_rows",
            )
        number = ids.reserved[count] if count < len(ids.reserved) else FIRST_PLACEHOLDER + count
        if row is not None:
            self._by_row[row] = number
        return number

    def as_given(self, table: int, number: int) -> int:
        return -1 if self._tables[table].is_drawn(number) else number

    def note_given(self, table: str, number: int) -> None:
        """Note the id of a row that the run has inserted, or has given another id."""
        ids = self._by_name.get(table)
        if not ids or number <= ids.highest_given or (ids.draws and ids.is_drawn(number)):
            return
        if number <= last_followed(ids.relation.autoincrement):
            ids.highest_given = number

    async def top_up(self, has_failed: bool) -> bool:
        """Reserve ids for another run, if the last one had placeholders, and say if so."""
        short = [t for t in self._tables.values() if t.draws > len(t.reserved or ())]
        for ids in short:
            # A placeholder may have been what stopped the run, before it showed how many it needs.
            count = self._most_rows if has_failed else ids.draws
            floor = max(ids.floor, ids.highest_given)
            taken = await self._sequences.take(self._session, ids.relation, count, floor, 0)
            ids.reserved = taken[:count]
        return bool(short)

    async def note_written(self, scratch: ScratchDatabase) -> None:
        """Have the commit raise each table's counter past the ids of the last run."""
        for ids in self._tables.values():
            relation, drawn = ids.relation, (ids.reserved or range(0))[: ids.draws]
            highest = max(ids.highest_given, drawn[-1] if drawn else 0)
            if relation.autoincrement:
                # SQLite uses up the id of a row that it ignores.
                query = f"SELECT max(seq) FROM {SEQUENCE_TABLE} WHERE name = ?"
                cursor = await scratch.run(scratch.execute, query, [relation.name])
                highest = max(highest, cursor.get or 0)
            self._session.transaction.ids.note_written(relation.counter, highest)


def _start_above(scratch: ScratchDatabase, relation: Relation, counted: int) -> int:
    """Give SQLite a table's counter, if it keeps one, and return the highest id that is stored."""
    column = quoted(relation.by_slot[relation.rowid_slot or 0].name)
    query = f"SELECT max({column}) FROM main.{quoted(relation.name)} WHERE {column} <= ?"
    stored = max(scratch.execute(query, [last_followed(relation.autoincrement)]).get or 0, 0)
    if relation.autoincrement:
        # Loading has raised it to the highest row, and it may have been set lower than that.
        scratch.execute(f"DELETE FROM {SEQUENCE_TABLE} WHERE name = ?", [relation.name])
        insert = f"INSERT INTO {SEQUENCE_TABLE} SELECT ?1, ?2 WHERE ?2"
        scratch.execute(insert, [relation.name, counted])
    return stored
