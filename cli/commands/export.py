"""Defines `quorlite export`, which writes a text file or a SQLite database."""

import os
import time
from pathlib import Path

import click

from quorlite.cli.commands.options import database_option, format_option, url_option
from quorlite.cli.common.failure import Failure
from quorlite.cli.common.terminal import counted, printable
from quorlite.cli.common.whole_file import STANDARD_OUTPUT, whole_file
from quorlite.cli.formats.file_layout import SQLITE_SUFFIXES, format_of


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, readable=False, allow_dash=True))
@click.option("--table", metavar="TABLE", help="A table or a view.")
@click.option("--query", metavar="SQL", help="The result of a SELECT.")
@click.option("--prefix", metavar="PREFIX", help="The keys that begin with this, and their values.")
@format_option
@database_option
@url_option
def export(
    file: str,
    table: str | None,
    query: str | None,
    prefix: str | None,
    file_format: str | None,
    database: str | None,
    url: str | None,
) -> None:
    """Write a table, a query or keys to a file, or the whole database to FILE.db.

    It reads one snapshot. FILE may be - for standard output.
    """
    started = time.monotonic()
    sources = sum(source is not None for source in (table, query, prefix))
    if Path(file).suffix.lower() in SQLITE_SUFFIXES:
        if sources or file_format:
            raise click.UsageError(
                "A SQLite file gets the whole database, and takes only --database and --url."
            )
        exported = _whole_database(url, database, file)
    elif sources == 1:
        exported = _rows(url, database, file, file_format, table, query, prefix)
    else:
        raise click.UsageError(
            "Give one of --table, --query and --prefix, or a FILE.db for the whole database."
        )
    if file != STANDARD_OUTPUT:
        seconds = time.monotonic() - started
        click.echo(printable(f"Exported {exported} to {file} in {seconds:.1f} s."))


def _whole_database(url: str | None, database: str | None, file: str) -> str:
    from quorlite.cli.exporter.sqlite_export import export_database

    # An existing file may be the only copy of its triggers, or be open in a program. A journal
    # left beside it would be played into the new file.
    for taken in filter(os.path.exists, (file, f"{file}-wal", f"{file}-journal")):
        raise Failure(f"{taken} exists; remove it, or choose another name.")
    with whole_file(file, private=True) as draft:
        counts = export_database(url, database or "", draft)
    return f"{counted(sum(counts.values()), 'row')} of {counted(len(counts), 'table')}"


def _rows(
    url: str | None,
    database: str | None,
    file: str,
    file_format: str | None,
    table: str | None,
    query: str | None,
    prefix: str | None,
) -> str:
    from quorlite.cli.exporter.text_export import TextExport
    from quorlite.cli.transfer.backup_calls import connect_to

    file_format = file_format or format_of(file)
    if file_format is None:
        raise Failure(f"The name {file} does not show the format; give it with --format.")
    with connect_to(url, database) as db, whole_file(file) as draft:
        text = TextExport(db, draft, file_format)
        if table is not None:
            written = text.table(table)
        else:
            written = text.keys(prefix or "") if query is None else text.query(query)
    if text.ttls_dropped:
        keys = counted(text.ttls_dropped, "key")
        click.echo(
            f"{file_format.upper()} cannot hold a ttl, so {keys} would never expire if "
            "imported. JSON, JSON Lines and a FILE.db keep ttls.",
            err=True,
        )
    if text.query_lacks_ttls:
        click.echo(
            "The query reads kv, where some keys expire, and its result has no ttl. Such keys "
            "would never expire if imported. --prefix or --table kv keeps ttls in JSON.",
            err=True,
        )
    if written.empty_rows:
        click.echo(
            f"Import will skip {counted(written.empty_rows, 'row')} of nothing but NULL as empty. "
            "JSON keeps such rows.",
            err=True,
        )
    return counted(written.rows, "row")
