"""A file into keys: check all of it, write it, and show how far along that is."""

from collections.abc import Iterator
from typing import BinaryIO

import quorlite
from quorlite.cli.common.progress import check_rows, import_bar, progress_bars
from quorlite.cli.common.terminal import quoted
from quorlite.cli.formats.file_layout import FileLayout
from quorlite.cli.formats.key_column import keyed
from quorlite.cli.formats.readers import read_rows
from quorlite.cli.formats.rows import FileTraits
from quorlite.cli.importer.failure import IMPORT_ERRORS, import_failure
from quorlite.cli.transfer.batch_writer import BatchWriter, Outgoing

BATCH_ROWS = 500

Entry = tuple[str, str]
"""A key, and its value as JSON."""


def import_keys(
    url: str | None, file: BinaryIO, layout: FileLayout, prefix: str, column: str
) -> int:
    """Give the number of rows, or raise a Failure that says which of them were written."""
    found = FileTraits()

    def entries() -> Iterator[Outgoing[Entry]]:
        for key, row in keyed(read_rows(file, layout, found), column):
            value = row.json
            yield Outgoing(row.line, len(key) + len(value), (prefix + key, value))

    def commit(batch: list[Entry]) -> None:
        db.atomic({"op": "put", "key": key, "value": quorlite.RawJSON(text)} for key, text in batch)

    with quorlite.connect(url) as db:
        writer = BatchWriter(commit, BATCH_ROWS, db.close)
        try:
            with progress_bars() as progress:
                # A pipe can be read only once, so its faults are found along the way.
                total = check_rows(entries(), file, progress) if file.seekable() else None
                writer.write(entries(), import_bar(progress, total))
        except IMPORT_ERRORS as error:
            raise import_failure(error, file.name, writer.what_was_written(_place_of)) from error
        found.report()
        return writer.rows_written


def _place_of(entry: Outgoing[Entry]) -> str:
    return f"{quoted(entry.content[0])} on line {entry.line}"
