"""Provides the scratch database in which virtual tables stand in front of the real ones.

They are in the `temp` schema, where a plain name is looked for first. Only a write's target is
named as `main`, since SQLite can test its constraints and report its changes only on a real table.
"""

import threading
from collections.abc import Iterable

from msgspec import msgpack

from quorlite.nodes.sqlite import define
from quorlite.protocol.items import Values
from quorlite.protocol.runtime import Workers
from quorlite.query.parse.tokens import folded, quoted
from quorlite.query.schema.model import Relation, Schema
from quorlite.query.schema.relaxing import Relaxed
from quorlite.query.scratch.database import Purpose, ScratchDatabase
from quorlite.query.scratch.dice import Chance
from quorlite.query.scratch.metering import MeteredVfs
from quorlite.query.scratch.stored_rows import StoredRows
from quorlite.query.search.columns import Columns
from quorlite.query.search.known_rows import Run
from quorlite.query.search.virtual_tables import SKIPPING, Module

_MODULE = "quorlite"
# This function says whether a row, given by its identity, is one of those that a write changes.
CHOSEN = "quorlite_chosen"
# This function packs its arguments into one value, for a condition to carry them to a cursor.
PACK = "quorlite_pack"
# This function takes the handle of a row that a trigger is about to change.
WANTED = "quorlite_wanted"
# The virtual tables that triggers read have this before their names.
TRIGGERS_PREFIX = "quorlite search "
# A run that has missed rows could go on for ever. It gets this many more checks of its progress.
CHECKS_AFTER_A_MISS = 10
# A write earns one more for so many changes, whose number has a limit of its own.
CHANGES_PER_CHECK = 200


class _Running(threading.local):
    chance: Chance | None = None


class _Clock(MeteredVfs):
    """Gives SQLite the time at which the running statement first asked for it."""

    running = _Running()

    def xCurrentTimeInt64(self) -> int:
        chance = self.running.chance or Chance()
        chance.now = chance.now or super().xCurrentTimeInt64()
        return chance.now


_CLOCK = _Clock("quorlite-clock", "")


class _UnshadowedRows(StoredRows):
    """Takes a virtual table out of the way while the real one behind it is redefined."""

    def relax(self, schema: Schema, relation: Relation, more: Relaxed) -> None:
        table = f"temp.{quoted(relation.name)}"
        if is_shown := self._connection.table_exists("temp", relation.name):
            self._connection.execute(f"DROP TABLE {table}")
        super().relax(schema, relation, more)
        if is_shown:
            self._connection.execute(virtual_table(relation, skipping=False))


class SearchDatabase(ScratchDatabase):
    """Runs statements on virtual tables. Call its methods through `run` or `defer`."""

    def __init__(self, purpose: Purpose, workers: Workers, longest_value: int) -> None:
        super().__init__(purpose, workers, longest_value, vfs="quorlite-clock")
        self.stored = _UnshadowedRows(self.connection, checking=True)
        self.module = Module(self._columns_named)
        self.chosen: set[Values] = set()
        # These views of the `main` schema have been redefined to read virtual tables.
        self.searching_views: set[str] = set()
        self._columns: dict[int, Columns] = {}
        self._shown: set[str] = set()
        self._late_checks = 0
        self.connection.execute(f"ATTACH ':memory:' AS {SKIPPING}")
        self.connection.create_module(_MODULE, self.module, use_bestindex_object=True)  # type: ignore[arg-type]
        define(self.connection, CHOSEN, lambda *identity: identity in self.chosen)
        define(self.connection, PACK, lambda *values: msgpack.encode(values), deterministic=True)
        define(self.connection, WANTED, lambda handle: self.module.run.wanted.add(handle), 1)

    def can_adopt(self, schema: Schema) -> bool:
        # A new definition would be taken for one on a virtual table.
        return self._definitions is None or self.schema is schema

    def columns_of(self, relation: Relation) -> Columns:
        if relation.table.id not in self._columns:
            self._columns[relation.table.id] = Columns(relation)
        return self._columns[relation.table.id]

    def show(self, definitions: Iterable[str]) -> None:
        """Create those of these virtual tables and views that the database does not have yet."""
        for sql in definitions:
            if sql not in self._shown:
                self.execute(sql)
                self._shown.add(sql)

    def begin(self, run: Run, chance: Chance) -> None:
        """Get ready for a run, on the thread that will make it."""
        self.module.run = run
        _CLOCK.running.chance = chance
        self.dice.start(chance)

    def end(self) -> None:
        self.module.run, _CLOCK.running.chance = Run({}, 0), None
        self._late_checks = 0

    def should_stop(self) -> bool:
        self._late_checks += self.module.run.misses > 0
        changes = self.module.changes.count if self.module.changes else 0
        return (
            self.stopped or self._late_checks > CHECKS_AFTER_A_MISS + changes // CHANGES_PER_CHECK
        )

    def _columns_named(self, name: str) -> Columns:
        relations = self.schema.relations
        name = folded(name)
        return self.columns_of(relations.get(name) or relations[name.removeprefix(TRIGGERS_PREFIX)])


def virtual_table_for_triggers(relation: Relation) -> str:
    return f"CREATE VIRTUAL TABLE main.{quoted(TRIGGERS_PREFIX + relation.name)} USING {_MODULE}"


def virtual_table(relation: Relation, skipping: bool) -> str:
    """Return the statement that creates a table's virtual table."""
    database = SKIPPING if skipping else "temp"
    return f"CREATE VIRTUAL TABLE {database}.{quoted(relation.name)} USING {_MODULE}"
