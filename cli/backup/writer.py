"""Writes one snapshot, from a live cluster or from stopped nodes, into a backup file."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import apsw
import msgspec
from rich.progress import Progress

from quorlite.cli.backup import aside as backup_aside
from quorlite.cli.backup import format
from quorlite.cli.backup.databases import CarriedDatabase, with_carriers
from quorlite.cli.backup.format import BackupFacts, OwnTables
from quorlite.cli.common.failure import Failure
from quorlite.cli.common.progress import import_bar
from quorlite.cli.common.terminal import quoted
from quorlite.cli.transfer import lifetimes
from quorlite.cli.transfer.snapshot_copy import Pages as Pages
from quorlite.cli.transfer.snapshot_copy import SnapshotCopy
from quorlite.cli.transfer.sqlite_files import new_database
from quorlite.cli.transfer.tables import definition_of
from quorlite.protocol.answers.bulk import Manifest, TableFacts
from quorlite.protocol.backup_api import UNFINISHED_TABLE
from quorlite.query.parse.tokens import folded


@dataclass(frozen=True)
class BackupSource:
    """Holds a snapshot's schema, and the function that reads each table's rows."""

    manifest: Manifest
    # It is given a table and the name of its database.
    pages_of: Callable[[TableFacts, str], Pages]
    latest_version: int
    taken_micros: int


def write_backup(source: BackupSource, draft: Path, progress: Progress) -> tuple[int, list[str]]:
    """Write the file. Give its number of rows, and a sentence on whatever was set aside."""
    manifest = source.manifest
    if any(folded(table.name) == UNFINISHED_TABLE for table in manifest.tables):
        raise Failure(
            "The cluster holds part of a backup, and its restore is unfinished. Finish it, or "
            f"drop the table {UNFINISHED_TABLE} to keep what is there."
        )
    names = [definition_of(sql).name for sql in manifest.definitions]
    own = format.own_tables_beside(names)
    manifest, databases = with_carriers(manifest, names)
    carried = {
        carrier: (table, name)
        for name, each in databases.items()
        for carrier, table in zip(each.carriers, each.manifest.tables, strict=True)
    }
    with new_database(draft) as file:

        def pages_of(table: TableFacts) -> Pages:
            pages = source.pages_of(*carried.get(table.name, (table, "")))
            return (
                lifetimes.without_lifetimes(file, own.ttl, pages) if table.name == "kv" else pages
            )

        file.execute(lifetimes.table_definition(own.ttl))
        file.execute(f"CREATE TABLE {own.aside} ({backup_aside.COLUMNS})")
        aside = backup_aside.Aside(file, own.aside)
        copy = SnapshotCopy(file, aside)
        copy.run(manifest, pages_of, import_bar(progress, None, "Copying"))
        rows = sum(copy.counts.values())
        _seal(
            file,
            replace(source, manifest=manifest),
            databases,
            own,
            import_bar(progress, rows, "Checking"),
        )
        notices = [f"Kept in {own.aside}, for the restore: {what}." for what in aside.summary()]
    return rows, notices + [
        f"The materialized view {quoted(table.name)} cannot be worked out "
        f"({table.disabled.removesuffix('.')}), and will be restored as an ordinary view."
        for table in manifest.tables
        if table.disabled
    ]


def _seal(
    file: apsw.Connection,
    source: BackupSource,
    databases: dict[str, CarriedDatabase],
    own: OwnTables,
    show: Callable[[int], None],
) -> None:
    manifest = source.manifest
    described = BackupFacts(
        cluster=manifest.cluster,
        version=manifest.version,
        latest_version=source.latest_version,
        taken_micros=source.taken_micros,
        tables=manifest.tables,
        foreign_keys=manifest.foreign_keys,
        user_version=manifest.user_version,
        application_id=manifest.application_id,
        databases=databases,
    )
    facts = msgspec.json.encode(described).decode()
    checksum, _ = format.checksum_of(file, own, facts, show)
    file.execute(format.own_definition(own.facts))
    file.execute(f"INSERT INTO {own.facts} VALUES (?, ?, ?)", [format.FORMAT, facts, checksum])
    file.pragma("application_id", manifest.application_id or format.APPLICATION_ID)
