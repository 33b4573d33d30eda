"""Builds a SQLite with no rows that has a connection's databases apart, each under its alias.

It judges their definitions, and gives their lists. A combined schema's own would have flat names.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import apsw

from quorlite.nodes.sqlite import connect
from quorlite.protocol import limits
from quorlite.protocol.items import Values
from quorlite.query.parse.table_names import subject_of
from quorlite.query.parse.tokens import folded, quoted, tokenize
from quorlite.query.schema.databases import (
    APART_PREFIX,
    DESCRIBING_PRAGMAS,
    LISTING,
    Combined,
    Databases,
)
from quorlite.query.schema.model import Definition, Schema
from quorlite.query.schema.renaming import MAIN, TEMP
from quorlite.query.scratch.pragma_tables import PREFIX, columns_of_table, create_computed_table

LISTING_COLUMNS = ["type", "name", "tbl_name", "rootpage", "sql"]


def sequence_table_sql(database: str) -> str:
    """Return SQL that makes a database's sqlite_sequence, which only AUTOINCREMENT can."""
    table = f'{quoted(database)}."quorlite numbered"'
    return f"CREATE TABLE {table} (id INTEGER PRIMARY KEY AUTOINCREMENT); DROP TABLE {table}"


class Apart:
    """Holds such a SQLite. Use it on a worker's thread."""

    def __init__(self, databases: Databases) -> None:
        self.databases = databases
        self.connection = connection = connect(cached_statements=0)
        connection.limit(apsw.SQLITE_LIMIT_LENGTH, 64 * limits.MIB)
        for database, schema in databases.schemas.items():
            if database not in (MAIN, TEMP):
                connection.execute("ATTACH ':memory:' AS ?", [databases.places[database].alias])
            for definition in schema.definitions:
                if database == MAIN or definition.table != "kv":
                    connection.execute(_qualified(definition, database))
            if schema.keeps_sequence_table:
                connection.execute(sequence_table_sql(database))
        # These are the temporary triggers whose tables are gone, for now.
        self._orphans = list(databases.private.roaming)
        for definition in sorted(self._orphans, key=lambda each: each.type != "view"):
            with suppress(apsw.SQLError):
                connection.execute(_qualified(definition, TEMP))
                self._orphans.remove(definition)

    def close(self) -> None:
        self.connection.close()

    def roaming(self) -> tuple[Definition, ...]:
        """Return the temporary views and triggers as they now are."""
        query = "SELECT type, name, tbl_name, sql FROM temp.sqlite_master WHERE type IN (?, ?)"
        found = [Definition(*row) for row in self.connection.execute(query, ["view", "trigger"])]
        taken = {folded(each.name) for each in found if each.type == "trigger"}
        return (*(each for each in self._orphans if folded(each.name) not in taken), *found)

    def pragma(self, name: str, argument: str | None, database: str | None) -> list[Values]:
        """Return the rows of one of `DESCRIBING_PRAGMAS`."""
        qualifier = f"{quoted(database)}." if database else ""
        given = "" if argument is None else f"({quoted(argument)})"
        rows = self.connection.execute(f"PRAGMA {qualifier}{name}{given}").fetchall()
        lists_tables = (name, argument) == ("table_list", None)
        return [row for row in rows if not (lists_tables and row[:2] == (MAIN, "kv"))]

    def listing(self, database: str) -> list[Values]:
        return self.connection.execute(f"SELECT * FROM {quoted(database)}.{LISTING}").fetchall()


def _qualified(definition: Definition, database: str) -> str:
    subject = subject_of(tokenize(definition.sql))
    assert subject
    sql, start = definition.sql, subject.name.start
    return f"{sql[:start]}{quoted(database)}.{sql[start:]}"


class ApartTables:
    """Gives a scratch database that has a combined schema the lists of the databases in it."""

    def __init__(self, connection: apsw.Connection, schema: Callable[[], Schema]) -> None:
        self._schema = schema
        self._apart: Apart | None = None
        create_computed_table(
            connection, APART_PREFIX + LISTING, LISTING_COLUMNS, ["arg"], self._listing
        )
        for name in DESCRIBING_PRAGMAS:
            shown, hidden = columns_of_table(PREFIX + name)
            rows = partial(self._pragma, name)
            create_computed_table(connection, APART_PREFIX + name, shown, hidden, rows)

    @property
    def apart(self) -> Apart:
        schema = self._schema()
        assert isinstance(schema, Combined)
        if self._apart is None or self._apart.databases is not schema.databases_apart:
            self._apart = Apart(schema.databases_apart)
        return self._apart

    def _listing(self, database: str | None, _: object) -> Sequence[Values]:
        return self.apart.listing(database or MAIN)

    def _pragma(self, name: str, argument: str | None, database: str | None) -> list[Values]:
        return self.apart.pragma(name, argument, database)
