"""Builds one index of a large table, while the table is being written.

The entries are sorted on a worker's thread, and then appended to a stand-in's index, so that each
page is written once. They are those of the rows as the build began: before a row first changes, a
trigger notes its entry in `building_changes`. Afterwards each noted entry is exchanged for the
row's present one, and when none is left the index is the table's.

The sorted entries are the same whenever they are made, so a restart goes on from their count.
"""

import re
from contextlib import closing

import apsw

from quorlite.nodes.database import Database
from quorlite.nodes.sqlite import define
from quorlite.nodes.stand_ins import StandIns, columns_for, first_entries, sort_orders
from quorlite.protocol import limits
from quorlite.protocol.items import Record

# A step appends this many entries. The sort says how far it is once in as many rows.
LOADED_ROWS = 2 * limits.SLICE_ROWS
_STAND_IN, _CHANGES, _FACT = "building", "building_changes", "index build"
_DIRECTION = re.compile(r"('[^']*')| DESC\b")
_EVENTS = {"INSERT": "AFTER", "UPDATE": "BEFORE", "DELETE": "BEFORE"}


class Wanted(Record, frozen=True):
    """Describes an index that a table should have."""

    table: int
    # The end of its name, which tells it from every other.
    suffix: str
    terms: str
    # This is SQL that says which rows it has, or "" for all.
    condition: str

    def sql(self, index: str) -> str:
        where = f" WHERE {self.condition}" * bool(self.condition)
        return f"CREATE INDEX {index} ON rows_{self.table} ({self.terms}){where}"

    def new_name(self, connection: apsw.Connection) -> str:
        return f"rows_{self.table}_{connection.pragma('schema_version')}_{self.suffix}"


class _Stored(Record, frozen=True):
    wanted: Wanted
    loaded: int = 0
    is_loaded: bool = False


class IndexBuild:
    """Holds the steps of the one build that a database can have under way."""

    def __init__(self, database: Database, stand_ins: StandIns, stored: _Stored) -> None:
        self.wanted, self.loaded, self.is_loaded = stored.wanted, stored.loaded, stored.is_loaded
        self.has_ended = False
        self.sort_failure: str | None = None
        self._database = database
        self._execute = database.execute
        self._stand_ins = stand_ins
        self._rows = f"rows_{self.wanted.table}"
        self._orders = sort_orders(database.connection, f"{_STAND_IN}_index")
        self._columns = columns_for(self._orders)
        self._values = _DIRECTION.sub(r"\1", self.wanted.terms)
        self._condition = self.wanted.condition or "1"
        # Until the entries are counted, the highest rowid stands for their number.
        self.total: int = self._execute(f"SELECT max(rowid) FROM {self._rows}").get or 0
        self._scanned = self.total * self.is_loaded

    @classmethod
    def begin(
        cls, database: Database, stand_ins: StandIns, wanted: Wanted, orders: list[str]
    ) -> "IndexBuild":
        stand_ins.create(_STAND_IN, orders)
        build = cls(database, stand_ins, _Stored(wanted))
        build._watch_table()
        build._store()
        return build

    @classmethod
    def resume(cls, database: Database, stand_ins: StandIns) -> "IndexBuild | None":
        """Return the build of an earlier run. A rewritten database has its fact and no more."""
        stored = database.recall(_FACT, _Stored)
        if stored and database.connection.table_exists("main", _STAND_IN):
            return cls(database, stand_ins, stored)
        return None

    @property
    def rows_done(self) -> int:
        """Return the progress in rows. A row counts a quarter once it is read, for the sort."""
        return min(self.total, (max(self._scanned, self.loaded) + 3 * self.loaded) // 4)

    def sort(self, reader: apsw.Connection) -> None:
        """Put the entries in order, in a temporary table of a reader. This is for a worker."""

        def note_scanned(rowid: int) -> bool:
            self._scanned = rowid
            return True

        define(reader, "note_scanned", note_scanned, 1)
        reader.execute(
            f"CREATE TEMP TABLE sorted (id, {self._columns}); "
            f"WITH entries (id, {self._columns}) AS (SELECT id, {self._columns} FROM {_CHANGES} "
            f"WHERE is_listed UNION ALL SELECT rowid, {self._values} FROM {self._rows} NOT INDEXED "
            f"WHERE (rowid % {LOADED_ROWS} OR note_scanned(rowid)) AND {self._condition} "
            f"AND rowid NOT IN (SELECT id FROM {_CHANGES})) "
            f"INSERT INTO sorted SELECT * FROM entries ORDER BY {', '.join(self._orders)}, id"
        )
        self._scanned = self.total = reader.changes()

    def load_some(self, reader: apsw.Connection) -> None:
        """Append the next of the entries that `sort` has made."""
        following = reader.execute("SELECT * FROM temp.sorted WHERE rowid > ?", (self.loaded,))
        with closing(following):
            entries = first_entries(following, LOADED_ROWS)
        self._stand_ins.add(_STAND_IN, entries)
        self.loaded += len(entries)
        self.is_loaded = not entries
        self._store()

    def catch_up(self, most: int) -> bool:
        """Exchange the entries of some rows that have changed, and say whether any are left."""
        with closing(self._execute(f"SELECT * FROM {_CHANGES} ORDER BY id")) as noted:
            changes = first_entries(noted, most)
        if not changes:
            return False
        query = (
            f"SELECT rowid, {self._values} FROM {self._rows} NOT INDEXED WHERE {self._condition} "
            f"AND rowid IN (SELECT id FROM {_CHANGES} WHERE id <= ?) ORDER BY rowid"
        )
        with closing(self._execute(query, (last := changes[-1][0],))) as found:
            present = first_entries(found, most)
            if present and found.fetchone():
                last = present[-1][0]
        past = [(rowid, *terms) for rowid, listed, *terms in changes if listed and rowid <= last]
        self._stand_ins.remove(_STAND_IN, past)
        self._stand_ins.add(_STAND_IN, present)
        self._execute(f"DELETE FROM {_CHANGES} WHERE id <= ?", (last,))
        return bool(self._execute(f"SELECT 1 FROM {_CHANGES} LIMIT 1").get)

    def finish(self) -> None:
        """Give the table its index, in the same step in which `catch_up` has left nothing."""
        self._end()
        index = self.wanted.new_name(self._database.connection)
        self._stand_ins.hand_over(_STAND_IN, index, self._rows, self.wanted.sql(index))

    def abandon(self) -> None:
        self._end()
        self._stand_ins.discard_table(_STAND_IN)

    def _watch_table(self) -> None:
        self._execute(
            f"CREATE TABLE {_CHANGES} (id INTEGER PRIMARY KEY, is_listed, {self._columns})"
        )
        for event, moment in _EVENTS.items():
            row, listed = ("NEW", "0") if event == "INSERT" else ("OLD", self._condition)
            is_unnoted = f"NOT EXISTS (SELECT 1 FROM {_CHANGES} WHERE id = {row}.rowid)"
            # Nothing is computed for a row that the index leaves out.
            self._execute(
                f"CREATE TRIGGER {_STAND_IN}_{event} {moment} {event} ON {self._rows} "
                f"WHEN {is_unnoted} BEGIN "
                f"INSERT INTO {_CHANGES} SELECT rowid, 1, {self._values} FROM {self._rows} "
                f"WHERE rowid = {row}.rowid AND {listed}; "
                f"INSERT INTO {_CHANGES} (id, is_listed) SELECT {row}.rowid, 0 "
                f"WHERE {is_unnoted}; END"
            )

    def _store(self) -> None:
        self._database.remember(_FACT, _Stored(self.wanted, self.loaded, self.is_loaded))

    def _end(self) -> None:
        self.has_ended = True
        self._database.forget(_FACT)
        for event in _EVENTS:
            self._execute(f"DROP TRIGGER {_STAND_IN}_{event}")
        self._stand_ins.discard_table(_CHANGES)
