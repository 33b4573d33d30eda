"""Keeps `kv` and its indexes out of SQLite's lists, as SQLite keeps json_each out of them.

A tool takes whatever is listed for the application's own, and would alter it or drop it. The table
`quorlite_schema` is `sqlite_master` with them put back. A scratch database's own are in no list.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import apsw

from quorlite.protocol.items import Values
from quorlite.query.parse.tokens import quoted
from quorlite.query.schema.databases import Combined
from quorlite.query.schema.model import Schema
from quorlite.query.schema.renaming import MAIN
from quorlite.query.scratch.apart import LISTING_COLUMNS
from quorlite.query.scratch.pragma_tables import PREFIX, create_computed_table

WHOLE_SCHEMA = "quorlite_schema"
TABLE_LIST = "table_list"
_OWN_PREFIX = "quorlite "
_TABLE_LIST_COLUMNS = ["schema", "name", "type", "ncol", "wr", "strict"]


class Listings:
    """Makes the lists of one scratch database what users should see."""

    def __init__(self, connection: apsw.Connection, schema: Callable[[], Schema]) -> None:
        self._schema = schema
        self._connection = connection
        self._unlisted: list[Values] = []

    def create_whole_schema(self) -> None:
        create_computed_table(self._connection, WHOLE_SCHEMA, LISTING_COLUMNS, [], self._whole)

    def replace_table_list(self) -> None:
        name = PREFIX + TABLE_LIST
        create_computed_table(self._connection, name, _TABLE_LIST_COLUMNS, ["arg"], self._tables)

    def unlist(self) -> None:
        """Take the rows out of `sqlite_master`, until the open transaction is rolled back.

        SQLite goes on using the schema that it has parsed, so `kv` itself still works.
        """
        connection = self._connection
        rows = connection.execute(
            "SELECT rowid, * FROM main.sqlite_master "
            "WHERE tbl_name = 'kv' OR name GLOB ?1 OR tbl_name GLOB ?1",
            [f"{_OWN_PREFIX}*"],
        ).fetchall()
        self._unlisted = [row[1:] for row in rows if row[3] == "kv"]
        rowids = [
            row[:1]
            for row in rows
            if row[3] == "kv" or self._is_own(str(row[2])) or self._is_own(str(row[3]))
        ]
        connection.config(apsw.SQLITE_DBCONFIG_WRITABLE_SCHEMA, 1)
        try:
            connection.executemany("DELETE FROM main.sqlite_master WHERE rowid = ?", rowids)
        finally:
            connection.config(apsw.SQLITE_DBCONFIG_WRITABLE_SCHEMA, 0)

    @contextmanager
    def unlisted(self, needed: bool) -> Iterator[None]:
        """Take them out while a query runs, if it may read them."""
        if needed:
            self._connection.execute("BEGIN")
            self.unlist()
        try:
            yield
        finally:
            if needed and self._connection.in_transaction:
                self._connection.execute("ROLLBACK")

    def listed_tables(self, rows: Iterable[Values]) -> list[Values]:
        """Return those rows of PRAGMA table_list that users see when they name no table."""
        return [row for row in rows if row[:2] != ("main", "kv") and not self._is_own(str(row[1]))]

    def _is_own(self, name: str) -> bool:
        """Say whether a name is of the scratch database's making, as a flat name is too."""
        schema = self._schema()
        main = schema.databases_apart.schemas[MAIN] if isinstance(schema, Combined) else schema
        return name.startswith(_OWN_PREFIX) and all(name != each.name for each in main.definitions)

    def _whole(self, *_: object) -> list[Values]:
        listed = self._connection.execute("SELECT * FROM main.sqlite_master").fetchall()
        is_whole = any(name == "kv" and kind == "table" for kind, name, *_ in listed)
        return listed if is_whole else [*self._unlisted, *listed]

    def _tables(self, name: str | None, _: object) -> list[Values]:
        if name is not None:
            return self._connection.execute(f"PRAGMA {TABLE_LIST}({quoted(name)})").fetchall()
        return self.listed_tables(self._connection.execute(f"PRAGMA {TABLE_LIST}"))
