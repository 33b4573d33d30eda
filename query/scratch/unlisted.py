"""Keeps `kv` and its indexes out of SQLite's lists, as SQLite keeps json_each out of them.

A tool takes whatever is listed for the application's own, and would alter it or drop it. The table
`quorlite_schema` is `sqlite_master` with nothing left out.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import apsw

from quorlite.protocol.items import Values
from quorlite.query.parse.tokens import quoted
from quorlite.query.scratch.pragma_tables import PREFIX, create_computed_table

WHOLE_SCHEMA = "quorlite_schema"
TABLE_LIST = "table_list"
_SCHEMA_COLUMNS = ["type", "name", "tbl_name", "rootpage", "sql"]
_TABLE_LIST_COLUMNS = ["schema", "name", "type", "ncol", "wr", "strict"]


def listed_tables(rows: Iterable[Values]) -> list[Values]:
    """Take `kv` out of the rows of PRAGMA table_list."""
    return [row for row in rows if row[:2] != ("main", "kv")]


class Listings:
    """Makes the lists of one scratch database what users should see."""

    def __init__(self, connection: apsw.Connection) -> None:
        self._connection = connection
        self._unlisted: list[Values] = []

    def create_whole_schema(self) -> None:
        create_computed_table(self._connection, WHOLE_SCHEMA, _SCHEMA_COLUMNS, [], self._whole)

    def replace_table_list(self) -> None:
        name = PREFIX + TABLE_LIST
        create_computed_table(self._connection, name, _TABLE_LIST_COLUMNS, ["arg"], self._tables)

    def unlist(self) -> None:
        """Take the rows out of `sqlite_master`, until the open transaction is rolled back.

        SQLite goes on using the schema that it has parsed, so `kv` itself still works.
        """
        connection, rows = self._connection, "FROM main.sqlite_master WHERE tbl_name = 'kv'"
        self._unlisted = connection.execute(f"SELECT * {rows}").fetchall()
        connection.config(apsw.SQLITE_DBCONFIG_WRITABLE_SCHEMA, 1)
        try:
            connection.execute(f"DELETE {rows}")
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

    def _whole(self, _: str | None) -> list[Values]:
        listed = self._connection.execute("SELECT * FROM main.sqlite_master").fetchall()
        is_whole = any(name == "kv" and kind == "table" for kind, name, *_ in listed)
        return listed if is_whole else [*self._unlisted, *listed]

    def _tables(self, name: str | None) -> list[Values]:
        argument = "" if name is None else f"({quoted(name)})"
        return listed_tables(self._connection.execute(f"PRAGMA {TABLE_LIST}{argument}"))
