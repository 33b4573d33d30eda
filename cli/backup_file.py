"""A backup file, opened read-only, and refused with the reason unless it is whole."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from quorlite.cli import backup_format
from quorlite.cli.backup_format import FORMAT, BackupFacts
from quorlite.cli.failure import Failure
from quorlite.cli.tables import Definition, Table, definitions_in, describe_table
from quorlite.protocol.backup_api import TableFacts
from quorlite.query.tokens import quoted as identifier

SQLITE_HEADER = b"SQLite format 3\0"
SMALLEST_PAGE_BYTES = 512


class BadBackup(Failure):
    pass


@contextmanager
def open_backup(path: Path) -> Iterator["BackupFile"]:
    with path.open("rb") as file:
        if file.read(len(SQLITE_HEADER)) != SQLITE_HEADER:
            raise BadBackup(
                f"{path} is not a SQLite file, so it is not a backup. Give the file that "
                "`quorlite backup` wrote, unpacked if it has been compressed."
            )
    # SQLite would read the missing end of a page as zeros.
    if path.stat().st_size % SMALLEST_PAGE_BYTES:
        raise _damaged(path, "it does not end with a whole page")
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as connection:
        try:
            yield BackupFile(path, connection)
        except (sqlite3.DatabaseError, ValidationError, UnicodeDecodeError) as error:
            reason = "its facts cannot be read" if isinstance(error, ValueError) else str(error)
            raise _damaged(path, reason) from error


def _damaged(path: Path, reason: str) -> BadBackup:
    return BadBackup(f"{path} is damaged or cut short ({reason}); use another copy of it.")


class BackupFile:
    def __init__(self, path: Path, connection: sqlite3.Connection) -> None:
        self._path = path
        self._connection = connection
        self._ask = backup_format.asking(connection)
        # What is checked must be what is then read.
        connection.execute("BEGIN")
        own_table = backup_format.own_table_of(connection)
        if own_table is None:
            raise BadBackup(
                f"{path} was not written by `quorlite backup`. To load any other SQLite file, "
                "use `quorlite import`."
            )
        self._own_table = own_table
        # The format first, since a later one may have other columns.
        formats = [number for (number,) in self._ask(f"SELECT format FROM {own_table}", [])]
        if len(formats) == 1 and isinstance(formats[0], int) and formats[0] > FORMAT:
            raise BadBackup(
                f"{path} has backup format {formats[0]}, and this version of Quorlite reads "
                f"format {FORMAT}; upgrade Quorlite."
            )
        if len(formats) != 1 or formats[0] not in range(1, FORMAT + 1):
            raise _damaged(path, "it does not say which format it has")
        self._ttl_table = backup_format.ttl_table_of(connection)
        [(self._facts_text, self.checksum)] = self._ask(
            f"SELECT facts, checksum FROM {own_table}", []
        )
        self.facts = BackupFacts.model_validate_json(self._facts_text)

    def verify(self, show: Callable[[int], None]) -> int:
        """Read all of it, and give its number of rows."""
        checksum, rows = backup_format.checksum_of(self._connection, self._facts_text, show)
        if checksum != self.checksum:
            raise BadBackup(
                f"{self._path} has been damaged or edited, since it does not match its checksum. "
                "Use another copy, or load it as it is with `quorlite import`."
            )
        return rows

    def definitions(self) -> list[Definition]:
        """The user's own."""
        ours = ("kv", self._own_table, self._ttl_table)
        return [d for d in definitions_in(self._ask) if d.name not in ours]

    def count_expiring(self) -> int:
        return self.count(self._ttl_table) if self._ttl_table else 0

    def expiring(self) -> Iterable[tuple[str, str, float]]:
        """The key, value and ttl of those that have one, always in the same order."""
        query = f"SELECT key, value, ttl FROM {self._ttl_table} JOIN kv USING (key) ORDER BY key"
        return self._connection.execute(query) if self._ttl_table else ()

    def describe(self, table: TableFacts) -> Table:
        described = describe_table(self._ask, table.name)
        assert described
        return described

    def count(self, table: str) -> int:
        [[rows]] = self._ask(f"SELECT count(*) FROM {identifier(table)}", [])
        return int(rows)

    def rows(self, table: TableFacts) -> Iterable[tuple[Any, ...]]:
        return backup_format.rows_of(self._connection, table)
