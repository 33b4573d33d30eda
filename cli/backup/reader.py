"""Opens a backup file read-only, and refuses it with the reason unless it is whole."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import apsw
import msgspec

from quorlite.cli.backup import format
from quorlite.cli.backup.aside import Aside
from quorlite.cli.backup.format import FORMAT, OLDEST_FORMAT, BackupFacts
from quorlite.cli.common.failure import Failure
from quorlite.cli.transfer.sqlite_files import READ_ERRORS, asking, reason_for, snapshot_of
from quorlite.cli.transfer.tables import SchemaObject, definition_of, definitions_in, describe_table
from quorlite.protocol.answers.bulk import TableFacts
from quorlite.query.parse.tokens import folded
from quorlite.query.schema.view_tables import view_sql_in

SQLITE_HEADER = b"SQLite format 3\0"
SMALLEST_PAGE_BYTES = 512


class BadBackup(Failure):
    """Says that a file is no backup, or is damaged."""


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
    try:
        # One snapshot, since what is checked must be what is then read.
        with snapshot_of(path) as connection:
            yield BackupFile(path, connection)
    except msgspec.DecodeError as error:
        raise _damaged(path, "its facts cannot be read") from error
    except READ_ERRORS as error:
        raise _damaged(path, reason_for(error)) from error


def _damaged(path: Path, reason: str) -> BadBackup:
    return BadBackup(f"{path} is damaged or cut short ({reason}); use another copy of it.")


class Contents(NamedTuple):
    """Lists what one database of a backup has."""

    database: str
    definitions: list[SchemaObject]
    # Each table comes with the one of the file that has its rows.
    tables: list[tuple[TableFacts, TableFacts]]


def _in_order(definitions: Iterable[SchemaObject]) -> list[SchemaObject]:
    return sorted(
        definitions, key=lambda d: (d.is_trigger, d.kind != "table", view_sql_in(d.sql) is not None)
    )


class BackupFile:
    """Gives the definitions, rows and keys of a backup, always in the same order."""

    def __init__(self, path: Path, connection: apsw.Connection) -> None:
        self._path = path
        self._connection = connection
        self._ask = asking(connection)
        own = format.own_tables_of(connection)
        if own is None:
            raise BadBackup(
                f"{path} was not written by `quorlite backup`. To load any other SQLite file, "
                "use `quorlite import`."
            )
        self._own = own
        self._aside = Aside(connection, own.aside)
        # The format first, since a later one may have other columns.
        match self._ask(f"SELECT format FROM {own.facts}", []):
            case [[int(number)]] if not OLDEST_FORMAT <= number <= FORMAT:
                remedy = "upgrade Quorlite" if number > FORMAT else "load it with `quorlite import`"
                raise BadBackup(
                    f"{path} has backup format {number}, and this version of Quorlite reads "
                    f"formats {OLDEST_FORMAT} to {FORMAT}; {remedy}."
                )
            case [[int()]]:
                pass
            case _:
                raise _damaged(path, "it does not say which format it has")
        [(self._facts_text, self.checksum)] = self._ask(
            f"SELECT facts, checksum FROM {own.facts}", []
        )
        if not isinstance(self._facts_text, str):
            raise _damaged(path, "its facts cannot be read")
        self.facts = msgspec.json.decode(self._facts_text, type=BackupFacts)

    def verify(self, show: Callable[[int], None]) -> int:
        """Check the whole file against its checksum, and give its number of rows."""
        checksum, rows = format.checksum_of(self._connection, self._own, self._facts_text, show)
        if checksum != self.checksum:
            raise BadBackup(
                f"{self._path} has been damaged or edited, since it does not match its checksum. "
                "Use another copy, or load it as it is with `quorlite import`."
            )
        return rows

    def definitions(self) -> list[SchemaObject]:
        """Give the user's definitions, in an order in which they can be made."""
        carriers = (name for each in self.facts.databases.values() for name in each.carriers)
        built_in = {"kv", *self._own, *carriers}
        made = [d for d in definitions_in(self._ask) if d.is_trigger or d.name not in built_in]
        return _in_order(made + self._aside.definitions())

    def contents(self) -> Iterator[Contents]:
        """Give what each database has, beginning with the cluster's own."""
        stored = {table.name: table for table in self.facts.tables}
        others = []
        for name, each in self.facts.databases.items():
            tables = zip(each.manifest.tables, map(stored.pop, each.carriers), strict=True)
            definitions = _in_order(map(definition_of, each.manifest.definitions))
            others.append(Contents(name, definitions, list(tables)))
        yield Contents("", self.definitions(), [(table, table) for table in stored.values()])
        yield from others

    def plain_indexes(self, table: TableFacts, least_rows: int) -> list[str]:
        """Name the indexes of a table of so many rows that no row can break or make fail."""
        computes = (
            "SELECT 1 FROM pragma_table_xinfo(?1) WHERE hidden UNION ALL "
            "SELECT 1 FROM pragma_index_list(?1) i, pragma_index_xinfo(i.name) "
            "WHERE partial OR cid = -2"
        )
        plain = self._ask('SELECT name FROM pragma_index_list(?) WHERE NOT "unique"', [table.name])
        aside = {folded(definition.table) for definition in self._aside.definitions()}
        if not plain or folded(table.name) in aside or self._ask(computes, [table.name]):
            return []
        is_large = any(True for _ in islice(self.rows(table), least_rows - 1, least_rows))
        return [str(name) for [name] in plain] if is_large else []

    def count_expiring(self) -> int:
        return int(self._connection.execute(f"SELECT count(*) FROM {self._own.ttl}").get)

    def expiring(self) -> Iterable[tuple[Any, ...]]:
        """Give the key, value and lifetime of each key that expires, always in the same order."""
        joined = f"{format.lifetimes_in(self._own)} JOIN kv USING (key)"
        return self._connection.execute(
            f"SELECT key, value, ttl, ttl_at FROM {joined} ORDER BY key"
        )

    def primary_key(self, table: TableFacts) -> list[str]:
        """Name a table's primary key columns, or none if its definition was set aside."""
        described = describe_table(self._ask, table.name)
        return described.primary_key if described else []

    def rows(self, table: TableFacts) -> Iterable[tuple[Any, ...]]:
        """Give a table's rows, less the keys that expire, always in the same order."""
        if table.name == "kv":
            lasting = f"key NOT IN (SELECT key FROM {self._own.ttl})"
            return self._connection.execute(
                f"SELECT key, value FROM kv WHERE {lasting} ORDER BY key"
            )
        in_table = format.rows_in_table(self._connection, self._own, table)
        return chain(in_table, self._aside.rows(table))
