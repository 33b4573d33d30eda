"""A file into keys: check all of it, write it, and show how far along that is."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from typing import BinaryIO

from rich.console import Console
from rich.progress import Progress, TextColumn

from quorlite.cli.failure import EXPECTED_ERRORS, Failure, describe
from quorlite.cli.file_layout import FileLayout
from quorlite.cli.key_writer import BATCH_ROWS, KeyWriter
from quorlite.cli.readers import read_rows
from quorlite.cli.row_keys import keyed
from quorlite.cli.rows import BadFile, Row


def import_keys(
    url: str | None, file: BinaryIO, layout: FileLayout, prefix: str, column: str
) -> int:
    """Give the number of rows, or raise a Failure that says which of them were written."""

    def rows() -> Iterator[tuple[str, Row]]:
        return keyed(read_rows(file, layout), column)

    with closing(KeyWriter(url, prefix)) as writer:
        try:
            with _progress_bars() as progress:
                # A pipe can be read only once, so its faults are found along the way.
                total = _rehearse(rows(), file, progress) if file.seekable() else None
                bar = progress.add_task("Importing", total=total, rows=0)
                writer.write(rows(), lambda done: progress.update(bar, completed=done, rows=done))
        except (BadFile, *EXPECTED_ERRORS, sqlite3.OperationalError) as error:
            where = f"{file.name}, " if isinstance(error, BadFile) else ""
            # The cluster says this of one batch, and it would be read as said of the import.
            cause = describe(error).removesuffix(" Nothing was written.")
            raise Failure(f"{where}{cause} {writer.what_was_written()}", error) from error
        return writer.rows_written


def _rehearse(rows: Iterator[object], file: BinaryIO, progress: Progress) -> int:
    """Count the rows and rewind, so that a faulty file writes nothing."""
    start = file.tell()
    bar = progress.add_task("Checking", total=os.fstat(file.fileno()).st_size, rows=0)
    count = 0
    for count, _ in enumerate(rows, 1):
        if count % BATCH_ROWS == 0:
            progress.update(bar, completed=file.tell(), rows=count)
    progress.remove_task(bar)
    file.seek(start)
    return count


def _progress_bars() -> Progress:
    console = Console(stderr=True)
    return Progress(
        *Progress.get_default_columns(),
        TextColumn("{task.fields[rows]:,} rows"),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
