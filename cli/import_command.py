"""`quorlite import`."""

import io
import time
from pathlib import Path
from typing import BinaryIO

import click

from quorlite.cli.failure import Failure
from quorlite.cli.file_layout import DEFAULT_ENCODING, FORMATS_BY_SUFFIX, FileLayout
from quorlite.cli.options import url_option
from quorlite.cli.terminal import counted, quoted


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


@click.command("import")
@click.argument("file", type=click.File("rb"))
@click.option("--prefix", required=True, metavar="PREFIX", help="What every key begins with.")
@click.option("--key", "column", required=True, metavar="COLUMN", help="The rest of a row's key.")
@click.option(
    "--format",
    "file_format",
    type=click.Choice(sorted(set(FORMATS_BY_SUFFIX.values()))),
    help="[default: from the file's name]",
)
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
@url_option
def import_file(
    file: BinaryIO,
    prefix: str,
    column: str,
    file_format: str | None,
    encoding: str,
    delimiter: str | None,
    skip_lines: int,
    url: str | None,
) -> None:
    """Load a CSV, TSV, JSON or JSON Lines file into keys.

    Each row becomes one JSON object, under PREFIX followed by its value in COLUMN. FILE may be -
    for standard input.
    """
    from quorlite.cli.key_import import import_keys

    file_format = file_format or FORMATS_BY_SUFFIX.get(Path(file.name).suffix.lower())
    if file_format is None:
        raise Failure(f"The name {file.name} does not show the format; give it with --format.")
    if delimiter and file_format.startswith("json"):
        raise click.UsageError("--delimiter is for CSV and TSV files.")
    layout = FileLayout(file_format, encoding, delimiter, skip_lines)
    started = time.monotonic()
    count = import_keys(url, file, layout, prefix, column)
    seconds = time.monotonic() - started
    click.echo(f"Imported {counted(count, 'row')} under {quoted(prefix)} in {seconds:.1f} s.")
