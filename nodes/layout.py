"""Makes, changes and drops the SQLite tables and indexes behind a table.

Columns are named by position, so a user's names cannot collide with ours. No index on them is
unique, because writes reach a replica out of order.

Indexing or dropping a large table in one statement would stall the event loop. So those are only
noted here, and `nodes/upkeep.py` does them in slices.

An index on an expression holds what one build of SQLite computed. Its name says which, so after a
change of build it is dropped before any write, and made again as a new one is.
"""

import asyncio
import math
import re
from contextlib import closing
from typing import Any

import apsw
import msgspec
from xxhash import xxh3_64_hexdigest

from quorlite.nodes import history, sqlite
from quorlite.nodes.database import Database
from quorlite.nodes.index_build import IndexBuild, Wanted
from quorlite.nodes.orderings import connect_replica
from quorlite.nodes.stand_ins import StandIns, sort_orders
from quorlite.protocol import limits
from quorlite.protocol.catalog import BUILT_IN_TABLES, Column, Table

INDEX_AT_ONCE_ROWS = 10 * limits.SLICE_ROWS
POSTPONE_ROWS = 100 * limits.SLICE_ROWS
# A build has about a second to go when this many rows are left.
NEARLY_INDEXED_ROWS = 200_000
# Replicas never compare by a collation that this SQLite lacks, so they may store it as any.
_UNKNOWN_COLLATION = re.compile(r"COLLATE (?!(BINARY|NOCASE|RTRIM)\b)[^,]*")


def _literal(value: Any) -> str:
    if isinstance(value, bytes):
        return f"x'{value.hex()}'"
    if isinstance(value, str):
        # Text may hold a NUL, which SQL cannot.
        return f"(CAST(x'{value.encode().hex()}' AS TEXT))"
    if isinstance(value, float) and math.isinf(value):
        return "9e999" if value > 0 else "-9e999"
    return "NULL" if value is None else repr(value)


def _known(terms: str) -> str:
    return _UNKNOWN_COLLATION.sub("COLLATE BINARY", terms)


def _column(slot: int, column: Column) -> str:
    collation = column.collation if column.collation in ("NOCASE", "RTRIM") else "BINARY"
    return f"c{slot} {column.affinity} COLLATE {collation} DEFAULT {_literal(column.default)}"


def _wanted(table: Table) -> dict[str, Wanted]:
    """Describe each of a table's indexes, by its terms."""
    wanted = {}
    for terms in table.indexes:
        is_computed = "(" in terms
        computed_by = f"{sqlite.BUILD} {table.reindexed}" * is_computed
        suffix = xxh3_64_hexdigest((terms + computed_by).encode())
        # Nothing is computed for a tombstone. A fragment's plain `live` does not match this.
        wanted[terms] = Wanted(table.id, suffix, _known(terms), "live = 1" * is_computed)
    return wanted


def create_tables(connection: apsw.Connection, table: Table) -> None:
    """Make the SQLite tables for a table's rows and for its history."""
    values = ", ".join(_column(slot, column) for slot, column in enumerate(table.columns))
    head = ("key BLOB", "shard INTEGER", "version INTEGER", "live INTEGER")
    row = ", ".join([*(f"{column} NOT NULL" for column in head), values])
    connection.execute(f"CREATE TABLE rows_{table.id} ({row}, UNIQUE (key, shard))")
    # With NOT NULL, each REPLACE into the history would need a statement journal.
    connection.execute(
        f"CREATE TABLE history_{table.id} (until INTEGER, {', '.join(head)}, {values})"
    )


def create_indexes(connection: apsw.Connection, table: Table) -> None:
    for wanted in _wanted(table).values():
        connection.execute(wanted.sql(wanted.new_name(connection)))


def _sort_orders(table: Table, wanted: Wanted) -> list[str]:
    """Have SQLite say how an index sorts, by making it on an empty table."""
    with closing(connect_replica()) as empty:
        create_tables(empty, table)
        empty.execute(wanted.sql("wanted"))
        return sort_orders(empty, "wanted")


class TableLayout:
    """Keeps the SQLite tables and indexes in line with each table's definition."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._execute = database.execute
        self._connection = database.connection
        self.stand_ins = StandIns(database)
        self._build = IndexBuild.resume(database, self.stand_ins)
        # The tables that lack an index, and those indexes.
        self._unindexed: dict[int, tuple[Table, list[Wanted]]] = {}
        self._is_lacking = asyncio.Event()
        # The tables that are to do without their indexes for now.
        self._postponed: set[int] = set()
        # The name of each index that is ready, by its table and its terms.
        self.index_names: dict[int, dict[str, str]] = {}

    def open(self) -> list[Table]:
        """Return every table, after making the built-in ones and noting unfinished indexes."""
        stored = [
            msgspec.msgpack.decode(definition, type=Table)
            for (definition,) in self._execute("SELECT definition FROM tables").fetchall()
        ]
        for table in stored:
            self._index(table)
        for table in BUILT_IN_TABLES.values():
            if all(other.id != table.id for other in stored):
                self.install(table, None)
                stored.append(table)
        return stored

    def install(self, table: Table, before: Table | None) -> None:
        self._execute(
            "REPLACE INTO tables VALUES (?, ?)", (table.id, msgspec.msgpack.encode(table))
        )
        if before is None:
            create_tables(self._connection, table)
            history.create_indexes(self._connection, table.id)
        elif (table.columns, _wanted(table)) == (before.columns, _wanted(before)):
            return
        else:
            for slot in range(len(before.columns), len(table.columns)):
                for name in (f"rows_{table.id}", f"history_{table.id}"):
                    self._execute(f"ALTER TABLE {name} ADD {_column(slot, table.columns[slot])}")
        self._index(table)

    def drop(self, table: int) -> None:
        self._execute("DELETE FROM tables WHERE id = ?", (table,))
        self._abandon_build(table, [])
        self._unindexed.pop(table, None)
        self._postponed.discard(table)
        del self.index_names[table]
        self.stand_ins.discard_table(f"rows_{table}")
        self.stand_ins.discard_table(f"history_{table}")

    def postpone_indexes(self, table: Table, copied: int) -> None:
        """Do without a table's indexes, once a copy has brought most of its many rows.

        Keeping an index row by row writes a page for each. One sort at the end costs far less.
        """
        is_due = copied > POSTPONE_ROWS and table.indexes and table.id not in self._postponed
        if is_due and 2 * copied > self._rows_in(table.id):
            self._postponed.add(table.id)
            self._index(table)

    def resume_indexes(self, table: Table) -> None:
        if table.id in self._postponed:
            self._postponed.remove(table.id)
            self._index(table)

    async def until_unindexed(self) -> None:
        while not self._unindexed:
            self._is_lacking.clear()
            await self._is_lacking.wait()

    def next_build(self) -> IndexBuild | None:
        """Return the build that is under way, or begin one for the smallest table that needs it."""
        if self._unindexed and not self._build:
            table, (wanted, *_) = self._unindexed[min(self._unindexed, key=self._rows_in)]
            orders = _sort_orders(table, wanted)
            self._build = IndexBuild.begin(self._database, self.stand_ins, wanted, orders)
        return self._build

    def finish_build(self) -> None:
        build, self._build = self._build, None
        assert build
        build.finish()
        self._index(self._unindexed[build.wanted.table][0])

    def builds(self) -> list[tuple[int, int, int | None]]:
        """Give the table, the rows done and the rows in all, for each index that is not ready."""
        build = self._build
        return [
            (table, build.rows_done, build.total)
            if build and build.wanted == wanted
            else (table, 0, self._rows_in(table))
            for table, (_, lacking) in self._unindexed.items()
            for wanted in lacking
        ]

    @property
    def sort_failure(self) -> str | None:
        return self._build.sort_failure if self._build else None

    def is_nearly_indexed(self, table: int) -> bool:
        """Say whether a table lacks an index, and has a second or so to wait for it."""
        awaited = (table, self._build and self._build.wanted.table)
        left = sum((total or 0) - done for each, done, total in self.builds() if each in awaited)
        return table in self._unindexed and left <= NEARLY_INDEXED_ROWS

    def _rows_in(self, table: int) -> int:
        """Estimate the number of a table's rows, without counting them."""
        low, high = (f"(SELECT {end}(rowid) FROM rows_{table})" for end in ("min", "max"))
        return int(self._execute(f"SELECT {high} - {low} + 1").get or 0)

    def _indexes_on(self, table: int) -> dict[str, str]:
        """Give the name of each index that a table has, by its end."""
        made = self._execute(
            f"SELECT name FROM pragma_index_list('rows_{table}') WHERE origin = 'c'"
        )
        return {index.rpartition("_")[2]: index for (index,) in made}

    def _abandon_build(self, table: int, wanted: list[Wanted]) -> None:
        if (build := self._build) and build.wanted.table == table and build.wanted not in wanted:
            self._build = None
            build.abandon()

    def _index(self, table: Table) -> None:
        """Drop the indexes that a table should not have, and make or note those that it lacks."""
        wanted = {} if table.id in self._postponed else _wanted(table)
        names = self._indexes_on(table.id)
        self._abandon_build(table.id, [*wanted.values()])
        for suffix in sorted(names.keys() - {each.suffix for each in wanted.values()}):
            self.stand_ins.discard_index(names[suffix])
        lacking = [each for each in wanted.values() if each.suffix not in names]
        if lacking and self._can_index_at_once(table.id, len(lacking)):
            self._abandon_build(table.id, [])
            while lacking:
                each = lacking.pop(0)
                names[each.suffix] = each.new_name(self._connection)
                self._execute(each.sql(names[each.suffix]))
        self._unindexed.pop(table.id, None)
        if lacking:
            self._unindexed[table.id] = (table, lacking)
            self._is_lacking.set()
        self.index_names[table.id] = {
            terms: names[each.suffix] for terms, each in wanted.items() if each.suffix in names
        }

    def _can_index_at_once(self, table: int, indexes: int) -> bool:
        rows = f"rows_{table}"
        beyond = f"SELECT 1 FROM {rows} LIMIT 1 OFFSET {INDEX_AT_ONCE_ROWS // indexes}"
        return not self._execute(beyond).get and self.stand_ins.is_small(rows)
