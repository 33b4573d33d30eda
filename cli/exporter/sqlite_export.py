"""Exports the whole database as an ordinary SQLite file, made from the original definitions.

It reads stored rows as a backup does, with their rowids and without running any expression.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import apsw

from quorlite.cli.common.failure import Failure
from quorlite.cli.common.terminal import quoted, tell
from quorlite.cli.transfer import lifetimes
from quorlite.cli.transfer.backup_calls import connect_to, held_snapshot
from quorlite.cli.transfer.placement_text import exported_definitions
from quorlite.cli.transfer.snapshot_copy import Pages, SnapshotCopy
from quorlite.cli.transfer.sqlite_files import new_database
from quorlite.cli.transfer.tables import SchemaObject, definition_of
from quorlite.protocol.answers.bulk import Manifest, TableFacts
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.parse.tokens import quoted as identifier
from quorlite.query.parse.tokens import tokenize, walk
from quorlite.query.schema.model import KV_DEFINITION
from quorlite.query.schema.view_tables import view_sql_in


def export_database(url: str | None, database: str, draft: Path) -> dict[str, int]:
    """Write a database to `draft`, and return each table's number of rows."""
    with held_snapshot(url) as (calls, manifest), new_database(draft) as file:
        if database and database not in manifest.databases:
            raise Failure(f"The cluster has no database {quoted(database)}.")
        manifest = manifest.databases[database] if database else manifest
        _check_materialized_views(url, database, manifest)
        tell(
            [
                f"The database {quoted(name)} is not in this file; export it with --database."
                for name in manifest.databases
            ]
        )
        ttls = lifetimes.exported_table_beside(
            definition_of(sql).name for sql in manifest.definitions
        )
        file.execute(f"CREATE TEMP TABLE {ttls} (key, ttl, ttl_at)")

        def pages_of(table: TableFacts) -> Pages:
            pages = calls.pages(manifest.version, table.name, database)
            return lifetimes.without_lifetimes(file, ttls, pages) if table.name == "kv" else pages

        manifest.definitions = exported_definitions(manifest)
        copy = SnapshotCopy(file, _FailOnRejection())
        copy.run(manifest, pages_of, lambda _: None)
        _store_lifetimes(file, ttls)
        if copy.counts.get("kv") == 0 and not _kv_is_needed(manifest.definitions):
            file.execute("DROP TABLE kv")
            del copy.counts["kv"]
        return copy.counts


def _store_lifetimes(file: apsw.Connection, name: str) -> None:
    """Create the table of ttls last, so that a dump has the keys before their ttls."""
    # Even an empty one is needed beside a user's table of that kind, which would be taken for it.
    if name != lifetimes.EXPORTED_TABLE or file.execute(f"SELECT 1 FROM temp.{name} LIMIT 1").get:
        file.execute(lifetimes.table_definition(name))
        file.execute(f"INSERT INTO main.{name} SELECT * FROM temp.{name}")


def _check_materialized_views(url: str | None, database: str, manifest: Manifest) -> None:
    """Fail unless every materialized view is complete, as one being rebuilt is not."""
    for table in manifest.tables:
        if table.disabled:
            what = f"The materialized view {quoted(table.name)} cannot be worked out"
            _refuse(what, table.disabled, "Drop it")
    with connect_to(url, database) as db:
        for sql in filter(view_sql_in, manifest.definitions):
            view = identifier(definition_of(sql).name)
            db.sql(f"SELECT 1 FROM {view} LIMIT 1", as_of=manifest.version)


def _kv_is_needed(definitions: list[str]) -> bool:
    """Say whether any other definition may name kv, as an index, a view or a trigger can."""
    others = (sql for sql in definitions if sql != KV_DEFINITION)
    return any(token.name == "kv" for sql in others for token in walk(tokenize(sql)))


class _FailOnRejection:
    """Ends the export when SQLite rejects a row or a definition, as the file would lack it."""

    def definition(self, definition: SchemaObject, reason: str) -> None:
        of_table = f" of {quoted(definition.table)}" if definition.kind == "index" else ""
        what = f"SQLite cannot make the {definition.kind} {quoted(definition.name)}{of_table}"
        _refuse(what, reason, "Drop it or mend its rows")

    def row(self, table: TableFacts, row: Sequence[SqlValue], reason: str) -> None:
        what = f"The table {quoted(table.name)} has a row that SQLite will not take"
        _refuse(what, reason, "Mend or delete such rows")


def _refuse(what: str, reason: str, remedy: str) -> NoReturn:
    raise Failure(
        f"{what} ({reason.removesuffix('.')}). {remedy}, or use `quorlite backup`, whose SQLite "
        "file holds everything. No file was written."
    )
