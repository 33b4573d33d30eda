"""Imports a text file into keys, after checking all of it."""

import math
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import quorlite
from quorlite.cli.common.progress import check_rows, import_bar, progress_bars
from quorlite.cli.common.terminal import quoted
from quorlite.cli.formats.cell_values import json_text_of
from quorlite.cli.formats.file_layout import FileLayout
from quorlite.cli.formats.key_column import keyed
from quorlite.cli.formats.readers import read_runs
from quorlite.cli.formats.rows import BadFile, FileRow, FileTraits
from quorlite.cli.importer.failure import IMPORT_ERRORS, import_failure
from quorlite.cli.transfer.batch_writer import BatchWriter, Outgoing
from quorlite.cli.transfer.lifetimes import Countdown, Lifetime

BATCH_ROWS = 500


class Entry(NamedTuple):
    """Holds a key to write, its value as JSON text, and its lifetime if it expires."""

    key: str
    value: str
    lifetime: Lifetime | None


def import_keys(
    url: str | None,
    file: BinaryIO,
    layout: FileLayout,
    prefix: str,
    column: str,
    countdown: Countdown | None = None,
) -> int:
    """Store each row under `prefix` and its value in `column`, and return the number of rows.

    A Failure says which rows were written. `countdown` counts those that had expired.
    """
    traits = FileTraits()
    countdown = countdown or Countdown()

    def entries() -> Iterator[Outgoing[Entry]]:
        for keys, run in keyed(read_runs(file, layout, traits), column):
            for key, row in zip(keys, run.rows(), strict=True):
                # Only an export writes `ttl_at`. A `ttl` alone is the row's own data, as in DNS.
                lifetime = lifetime_of(row) if layout.is_json and "ttl_at" in row.fields else None
                entry = Entry(prefix + key, row.json, lifetime)
                yield Outgoing(row.line, len(key) + len(entry.value), entry)

    def commit(batch: list[Entry]) -> None:
        puts = [
            countdown.put(key, value, lifetime)
            if lifetime
            else {"op": "put", "key": key, "value": quorlite.RawJSON(value)}
            for key, value, lifetime in batch
        ]
        if any(puts):
            db.atomic(filter(None, puts))
        countdown.left_out += puts.count(None)

    with quorlite.connect(url) as db:
        writer = BatchWriter(commit, BATCH_ROWS, db.close)
        try:
            with progress_bars() as progress:
                # A pipe can be read only once, so its faults are found along the way.
                ones = (1 for _ in entries())
                total = check_rows(ones, file, progress) if file.seekable() else None
                writer.write(entries(), import_bar(progress, total))
        except IMPORT_ERRORS as error:
            raise import_failure(error, file.name, writer.what_was_written(_place_of)) from error
        traits.report()
        return writer.rows_written


def lifetime_of(row: FileRow) -> Lifetime | None:
    """Read the ttl that `export` wrote in a JSON row. Without `ttl_at`, it counts from now."""
    if row.fields.get("ttl") is None:
        return None
    given = (json_text_of(row, name) for name in Lifetime._fields if name in row.fields)
    try:
        ttl, *at = map(float, given)
    except ValueError:
        raise BadFile(row.line, "a key's `ttl` and `ttl_at` must be numbers of seconds.") from None
    return Lifetime(ttl, at[0] if at else math.inf)


def _place_of(entry: Outgoing[Entry]) -> str:
    return f"{quoted(entry.content.key)} on line {entry.line}"
