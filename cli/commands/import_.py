"""Defines `quorlite import`, which loads a text file or a SQLite database."""

import io
import os
import time
from pathlib import Path
from typing import Any, BinaryIO

import click

from quorlite.cli.commands.options import (
    database_option,
    format_option,
    ttl_from_now_option,
    url_option,
)
from quorlite.cli.common.failure import Failure
from quorlite.cli.common.terminal import counted, printable, quoted
from quorlite.cli.formats.file_layout import (
    DEFAULT_ENCODING,
    SQLITE_SUFFIXES,
    FileLayout,
    format_of,
)
from quorlite.cli.formats.numerals import MARKS

_SQLITE_HEADER = b"SQLite format 3\0"


def _check_encoding(_context: click.Context, _option: click.Parameter, encoding: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except (LookupError, UnicodeError):
        raise click.BadParameter(f"{quoted(encoding)} is not a text encoding.") from None
    return encoding


def _check_delimiter(
    _context: click.Context, _option: click.Parameter, delimiter: str | None
) -> str | None:
    if delimiter in ("tab", r"\t"):
        return "\t"
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise click.BadParameter("it must be one character other than a quote, or the word tab.")
    return delimiter


def _check_types(
    _context: click.Context, _option: click.Parameter, given: tuple[str, ...]
) -> dict[str, str]:
    types = {}
    for column, equals, name in (text.rpartition("=") for text in given):
        if not equals or name.upper() not in ("TEXT", "INTEGER", "REAL"):
            raise click.BadParameter("write it as COLUMN=text, COLUMN=integer or COLUMN=real.")
        types[column] = name.upper()
    return types


def _check_decimals(
    _context: click.Context, _option: click.Parameter, given: tuple[str, ...]
) -> dict[str | None, str]:
    """Return the decimal marks by column. The one for the whole file is under None."""
    marks: dict[str | None, str] = {}
    for column, equals, mark in (text.rpartition("=") for text in given):
        if mark not in MARKS:
            raise click.BadParameter("write it as point, comma, COLUMN=point or COLUMN=comma.")
        marks[column if equals else None] = mark
    return marks


@click.command("import")
@click.argument("file", type=click.File("rb"))
@click.option("--table", metavar="TABLE", help="Into this table, which is created if absent.")
@click.option("--prefix", metavar="PREFIX", help="Into keys that begin with this.")
@click.option(
    "--key", metavar="COLUMN", help="A new table's primary key, or the rest of a row's key."
)
@format_option
@click.option(
    "--encoding",
    default=DEFAULT_ENCODING,
    callback=_check_encoding,
    metavar="NAME",
    help="Such as cp1252 or utf-16.  [default: UTF-8]",
)
@click.option(
    "--delimiter",
    callback=_check_delimiter,
    metavar="CHARACTER",
    help="Between a CSV file's fields.  [default: from its header]",
)
@click.option(
    "--skip-lines",
    type=click.IntRange(min=0),
    default=0,
    metavar="N",
    help="Ignore this many lines at the top, such as a title.",
)
@click.option(
    "--quoting",
    type=click.Choice(["csv", "none"]),
    help="Whether quotes enclose fields, or are mere text.  [default: from the file]",
)
@click.option(
    "--keep-apostrophes",
    is_flag=True,
    help='Keep the apostrophe in "\'=1+1", which export puts there.',
)
@click.option(
    "--decimal",
    "decimals",
    multiple=True,
    callback=_check_decimals,
    metavar="[COLUMN=]point|comma",
    help="The decimal mark of one column, or of all. Repeatable.  [default: from the file]",
)
@click.option(
    "--type",
    "types",
    multiple=True,
    callback=_check_types,
    metavar="COLUMN=TYPE",
    help="Make a new column text, integer or real. Repeatable.",
)
@click.option(
    "--skip-unsupported",
    is_flag=True,
    help="Import a SQLite database without what a cluster lacks, such as full-text search.",
)
@ttl_from_now_option
@database_option
@url_option
def import_file(
    file: BinaryIO,
    table: str | None,
    prefix: str | None,
    key: str | None,
    file_format: str | None,
    skip_unsupported: bool,
    ttl_from_now: bool,
    database: str | None,
    url: str | None,
    decimals: dict[str | None, str],
    **layout_options: Any,
) -> None:
    """Load a CSV, TSV, JSON or JSON Lines file into a table or keys, or a SQLite database whole.

    With --prefix, each row becomes one JSON object, under PREFIX followed by its value in the
    --key column. FILE may be - for standard input.
    """
    started = time.monotonic()
    layout_options |= {"decimal": decimals.pop(None, None), "column_decimals": decimals}
    if _is_sqlite(file):
        options = table, prefix, key, file_format
        if FileLayout("", **layout_options) != FileLayout("") or any(
            o is not None for o in options
        ):
            raise click.UsageError(
                "A SQLite database is imported whole, with only --skip-unsupported, "
                "--ttl-from-now, --database and --url."
            )
        imported = _whole_database(url, database, Path(file.name), skip_unsupported, ttl_from_now)
    elif (table is None) == (prefix is None):
        raise click.UsageError("Give either --table or --prefix, unless FILE is a SQLite file.")
    elif skip_unsupported:
        raise click.UsageError("--skip-unsupported is for a SQLite database.")
    else:
        layout = _layout_of(file, file_format, layout_options)
        if table is not None:
            imported = _into_table(url, database, file, layout, table, key, ttl_from_now)
        elif layout.decimal or layout.column_decimals or layout.types:
            raise click.UsageError("--decimal and --type are for --table. Keys keep their fields.")
        elif database:
            raise click.UsageError("Keys belong to no --database; leave that out.")
        else:
            imported = _into_keys(url, file, layout, prefix or "", key, ttl_from_now)
    click.echo(f"Imported {imported} in {time.monotonic() - started:.1f} s.")


def _is_sqlite(file: BinaryIO) -> bool:
    """Whether the file is a SQLite database. Standard input never is, as SQLite needs a path."""
    path = Path(file.name)
    return path.is_file() and (
        os.pread(file.fileno(), len(_SQLITE_HEADER), 0) == _SQLITE_HEADER
        or (path.suffix.lower() in SQLITE_SUFFIXES and path.stat().st_size == 0)
    )


def _layout_of(file: BinaryIO, file_format: str | None, options: dict[str, Any]) -> FileLayout:
    file_format = file_format or format_of(file.name)
    if file_format is None:
        raise Failure(f"The name {file.name} does not show the format; give it with --format.")
    layout = FileLayout(file_format, **options)
    if layout.is_json and (layout.delimiter or layout.quoting or layout.keep_apostrophes):
        raise click.UsageError(
            "--delimiter, --quoting and --keep-apostrophes are for CSV and TSV files."
        )
    return layout


def _whole_database(
    url: str | None, database: str | None, path: Path, skip_unsupported: bool, ttl_from_now: bool
) -> str:
    from quorlite.cli.importer.sqlite_import import SqliteImport
    from quorlite.cli.transfer.backup_calls import connect_to
    from quorlite.cli.transfer.lifetimes import Countdown

    countdown = Countdown(ttl_from_now)
    with connect_to(url, database) as db:
        counts = SqliteImport(db, path, skip_unsupported, countdown).run(on_interrupt=db.close)
    countdown.report()
    rows = sum(counts.values()) - countdown.left_out
    return f"{counted(rows, 'row')} into {counted(len(counts), 'table')}"


def _into_table(
    url: str | None,
    database: str | None,
    file: BinaryIO,
    layout: FileLayout,
    table: str,
    key: str | None,
    ttl_from_now: bool,
) -> str:
    from quorlite.cli.importer.table_import import TableImport
    from quorlite.cli.transfer.backup_calls import connect_to
    from quorlite.cli.transfer.lifetimes import Countdown

    countdown = Countdown(ttl_from_now)
    with connect_to(url, database) as db:
        table_import = TableImport(db, file, layout, table, key, countdown)
        count = table_import.run(on_interrupt=db.close) - countdown.left_out
    countdown.report()
    if table_import.definition:
        click.echo(printable(table_import.definition))
    return f"{counted(count, 'row')} into {quoted(table)}"


def _into_keys(
    url: str | None,
    file: BinaryIO,
    layout: FileLayout,
    prefix: str,
    key: str | None,
    ttl_from_now: bool,
) -> str:
    from quorlite.cli.importer.key_import import import_keys
    from quorlite.cli.transfer.lifetimes import Countdown

    if key is None:
        raise click.UsageError("--prefix needs --key, the column that completes each key.")
    countdown = Countdown(ttl_from_now)
    count = import_keys(url, file, layout, prefix, key, countdown) - countdown.left_out
    countdown.report()
    return f"{counted(count, 'row')} under {quoted(prefix)}"
