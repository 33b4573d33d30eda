"""One snapshot, from a live cluster or from stopped nodes, into a backup file."""

import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from rich.progress import Progress

from quorlite.cli import backup_format
from quorlite.cli.backup_format import UNFINISHED_TABLE, BackupFacts
from quorlite.cli.failure import Failure
from quorlite.cli.progress import import_bar
from quorlite.cli.sqlite_export import new_database, set_counter
from quorlite.cli.tables import insert_statement
from quorlite.cli.terminal import quoted
from quorlite.protocol.backup_api import Manifest, TableFacts
from quorlite.protocol.catalog import TTL_SLOT
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.sequences import HIGHEST_FOLLOWED
from quorlite.query.tokens import folded
from quorlite.query.tokens import quoted as identifier

Pages = Iterator[Sequence[Sequence[SqlValue]]]


@dataclass(frozen=True)
class Source:
    manifest: Manifest
    pages_of: Callable[[TableFacts], Pages]
    latest_version: int
    taken_micros: int
    # Whether all of its rows are as of one version, so that none can break a constraint.
    consistent: bool = True


@dataclass
class Written:
    rows: int = 0
    # How many of each table's rows broke a constraint.
    left_out: Counter[str] = field(default_factory=Counter)


def write_backup(source: Source, draft: Path, progress: Progress) -> Written:
    manifest, written = source.manifest, Written()
    if any(folded(table.name) == UNFINISHED_TABLE for table in manifest.tables):
        raise Failure(
            "The cluster holds part of a backup, and its restore is unfinished. Finish it, or "
            f"drop the table {UNFINISHED_TABLE} to keep what is there."
        )
    # An index is built faster from all of its rows at once.
    plain_indexes = [sql for sql in manifest.definitions if sql.startswith("CREATE INDEX")]
    show = import_bar(progress, None, "Copying")
    with new_database(draft) as copy:
        copy.execute("PRAGMA ignore_check_constraints = ON")
        _create(copy, (sql for sql in manifest.definitions if not sql.startswith("CREATE INDEX")))
        own_table = _name_for_own_table(manifest)
        ttl_table = own_table + backup_format.TTL_SUFFIX
        copy.execute(f"CREATE TABLE {ttl_table} (key TEXT PRIMARY KEY, ttl REAL) WITHOUT ROWID")
        for table in manifest.tables:
            pages = source.pages_of(table)
            if table.name == "kv":
                pages = _without_ttls(copy, ttl_table, pages)
            _copy_table(copy, source, table, pages, written, show)
        _create(copy, plain_indexes)
        _seal(copy, source, own_table, import_bar(progress, written.rows, "Checking"))
    return written


def _name_for_own_table(manifest: Manifest) -> str:
    with closing(sqlite3.connect(":memory:")) as empty:
        _create(empty, manifest.definitions)
        return backup_format.name_for_own_table(empty)


def _without_ttls(copy: sqlite3.Connection, ttl_table: str, pages: Pages) -> Pages:
    for page in pages:
        ttls = [(row[0], row[TTL_SLOT]) for row in page if len(row) > TTL_SLOT]
        copy.executemany(f"INSERT INTO {ttl_table} VALUES (?, ?)", ttls)
        yield [row[:TTL_SLOT] for row in page] if ttls else page


def _create(copy: sqlite3.Connection, definitions: Iterable[str]) -> None:
    for sql in definitions:
        copy.execute(sql)


def _copy_table(
    copy: sqlite3.Connection,
    source: Source,
    table: TableFacts,
    pages: Pages,
    written: Written,
    show: Callable[[int], None],
) -> None:
    # Not the table's own ON CONFLICT clause, under which a row could replace another unnoticed.
    insert = insert_statement(table.name, table.columns, 1).replace("INSERT", "INSERT OR IGNORE", 1)
    for page in pages:
        taken = copy.executemany(insert, page).rowcount if page else 0
        if taken < len(page):
            if source.consistent:
                raise Failure(f"Rows of {quoted(table.name)} break one of its constraints.")
            written.left_out[table.name] += len(page) - taken
        written.rows += taken
        show(written.rows)
    if table.rowid:
        rowid = identifier(table.rowid)
        (highest,) = copy.execute(
            f"SELECT max({rowid}) FROM {identifier(table.name)} WHERE {rowid} <= ?",
            [HIGHEST_FOLLOWED],
        ).fetchone()
        table.highest_id = max(table.highest_id, highest or 0)
    if table.autoincrement and table.highest_id:
        set_counter(copy, table.name, table.highest_id)


def _seal(
    copy: sqlite3.Connection, source: Source, own_table: str, show: Callable[[int], None]
) -> None:
    manifest = source.manifest
    facts = BackupFacts(
        cluster=manifest.cluster,
        version=manifest.version,
        latest_version=source.latest_version,
        taken_micros=source.taken_micros,
        tables=manifest.tables,
    ).model_dump_json()
    copy.execute(f"CREATE TABLE {own_table} ({backup_format.OWN_COLUMNS})")
    copy.execute(f"INSERT INTO {own_table} VALUES (?, ?, NULL)", [backup_format.FORMAT, facts])
    copy.execute(f"PRAGMA application_id = {backup_format.APPLICATION_ID}")
    checksum, _ = backup_format.checksum_of(copy, facts, show)
    copy.execute(f"UPDATE {own_table} SET checksum = ?", [checksum])
