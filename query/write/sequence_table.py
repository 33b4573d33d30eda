"""Shows the counters of AUTOINCREMENT tables as `sqlite_sequence`, and carries out writes to it.

Such a write changes the tables' numberings. That is a change of schema, so it waits for the
transactions that use those tables, and commits or rolls back with its own.
"""

from random import Random
from typing import Any

from msgspec.structs import replace

from quorlite.query.execute.session import StatementSession
from quorlite.query.schema.databases import Combined
from quorlite.query.schema.model import SEQUENCE_TABLE, Numbering, Relation
from quorlite.query.schema.reindexing import revised
from quorlite.query.schema.renaming import MAIN
from quorlite.query.scratch.database import ScratchDatabase
from quorlite.query.write.schema_writes import ID_RANGE, lock_markers, write_schema
from quorlite.query.write.sequences import Sequences


class SequenceTable:
    """Stands behind one statement's `sqlite_sequence`."""

    def __init__(
        self, session: StatementSession, sequences: Sequences, scratch: ScratchDatabase
    ) -> None:
        self._session = session
        self._sequences = sequences
        self._scratch = scratch
        # A combined schema's sqlite_sequence is that of `main`.
        schema = session.schema
        own = schema.databases_apart.schemas[MAIN] if isinstance(schema, Combined) else schema
        self._relations = [r for r in own.relations.values() if r.autoincrement]
        self._shown: dict[str, int] = {}

    async def load(self) -> None:
        """Fill the scratch database's table. A table that has never had an id has no row there."""
        scratch, relations = self._scratch, self._relations
        highest = await self._sequences.highest(self._session, relations)
        for relation, used in zip(relations, highest, strict=True):
            floor = relation.numbering.floor if relation.numbering else None
            if used or floor is not None:
                self._shown[relation.name] = used or floor or 0

        def load() -> None:
            scratch.execute(f"DELETE FROM {SEQUENCE_TABLE}")
            insert = f"INSERT INTO {SEQUENCE_TABLE} VALUES (?, ?)"
            scratch.connection.executemany(insert, self._shown.items())

        scratch.defer(load)

    async def store(self, random: Random) -> int:
        """Renumber the tables whose rows the statement has changed, and count its changes.

        The schema's row must be locked exclusively.
        """
        session, scratch = self._session, self._scratch
        query = f"SELECT name, max(CAST(ifnull(seq, 0) AS INT)) FROM {SEQUENCE_TABLE} GROUP BY name"
        rows: list[Any] = await scratch.run(lambda: scratch.execute(query).fetchall())
        wanted: dict[str, int] = dict(rows)
        changes = scratch.connection.changes()
        changed = [r for r in self._relations if wanted.get(r.name) != self._shown.get(r.name)]
        if changed:
            renumbered = (self._renumbered(r, wanted.get(r.name), random) for r in changed)
            new = revised(session.schema, renumbered)
            await lock_markers(session, new)
            await write_schema(session, new)
        session.note_write(None, changes, changes)
        return changes

    def _renumbered(self, relation: Relation, floor: int | None, random: Random) -> Relation:
        self._session.require_fresh(relation)
        counter = relation.numbering.counter if relation.numbering else None
        # A table that is raised keeps its counter, which an insert may have moved further since.
        if floor is None or floor < self._shown.get(relation.name, 0):
            counter = random.randrange(*ID_RANGE)
        table = replace(relation.table, revision=self._session.schema.revision + 1)
        return replace(relation, table=table, numbering=Numbering(counter, floor))
