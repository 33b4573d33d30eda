"""Lets a dump's rows load in any order, and then says what its foreign keys find.

The sqlite3 program's dump turns foreign keys off itself. Python's relies on their being off, and
lists its tables by name. It is told from a script that someone wrote by its exact spelling.
"""

from collections.abc import Callable, Sequence
from typing import Any

from quorlite._blocking.session import SqlSession
from quorlite._wire.statements import sql_op
from quorlite.cli.common.terminal import tell
from quorlite.cli.importer.foreign_key_notices import foreign_key_notices
from quorlite.cli.transfer.tables import SchemaObject
from quorlite.query.parse.tokens import folded
from quorlite.query.parse.tokens import quoted as identifier

OPENING = "BEGIN TRANSACTION;"


class DumpForeignKeys:
    """Follows a dump from its opening for as long as its statements are a dump's."""

    def __init__(self, session: SqlSession, flush: Callable[[], None]) -> None:
        self._session = session
        self._flush = flush
        self.in_dump = False
        self._tables: dict[str, str] = {}
        self._row_openings: set[str] = set()
        self._has_keys = self._suspended = self._unchecked = False

    def note_table(self, table: SchemaObject) -> None:
        if self.in_dump:
            self._tables[table.name] = table.sql
            self._row_openings.add(f"INSERT INTO {identifier(table.name)} ")
            self._has_keys |= "references" in folded(table.sql)

    def before_row(self, opening: str, is_computed: Callable[[], bool]) -> None:
        """Suspend enforcement for a row of the dump's own, unless the connection has chosen."""
        if not self._has_keys:
            return
        connection = self._session.connection
        if opening not in self._row_openings or is_computed():
            self.resume()
        elif "foreign_keys" not in connection.settings:
            self._flush()
            connection.settings = {**connection.settings, "foreign_keys": False}
            self._suspended = True
        self._unchecked |= connection.settings.get("foreign_keys") is False

    def resume(self) -> None:
        """Send the rows so far, and leave later statements to the cluster's setting again."""
        if self._suspended:
            self._flush()
            self._restore()

    def report(self) -> None:
        """Name the orphans and the cascades, if rows were loaded without a check."""
        if self._unchecked:
            self._flush()
            enforced = self._session.database.status()["foreign_keys"]
            tell(foreign_key_notices(self._ask, self._tables, enforced))

    def close(self) -> None:
        self._restore()
        self._tables, self._row_openings = {}, set()
        self.in_dump = self._has_keys = self._unchecked = False

    def _restore(self) -> None:
        if self._suspended:
            connection, self._suspended = self._session.connection, False
            settings = connection.settings.items()
            connection.settings = {k: v for k, v in settings if k != "foreign_keys"}

    def _ask(self, sql: str, params: Sequence[Any]) -> list[list[Any]]:
        return self._session.run([sql_op(sql, params)])[0].rows
