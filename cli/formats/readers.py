"""Decodes a file and reads its rows a run at a time, in any of the text formats."""

import io
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO

from quorlite.cli.formats.csv_reader import read_csv
from quorlite.cli.formats.file_layout import FileLayout
from quorlite.cli.formats.json_reader import WINDOW_CHARACTERS, read_json
from quorlite.cli.formats.rows import BadFile, FileTraits, OnHeader, RowRun, in_runs


def read_runs(
    file: BinaryIO,
    layout: FileLayout,
    traits: FileTraits | None = None,
    on_header: OnHeader | None = None,
) -> Iterator[RowRun]:
    """Yield a file's rows, and raise BadFile at the first doubtful one. `file` stays open."""
    first_line = layout.skip_lines + 1
    if layout.is_json:
        # A whole array may be on one line.
        rows = read_json(_read_lines(file, layout, WINDOW_CHARACTERS), first_line)
        return in_runs(
            (row.line, [*row.fields.values()], len(row.json), [*row.fields], row.source)
            for row in rows
        )
    lines = _read_lines(file, layout)
    return in_runs(read_csv(lines, first_line, layout, traits or FileTraits(), on_header))


def _read_lines(file: BinaryIO, layout: FileLayout, longest_chunk: int = -1) -> Iterator[str]:
    text = io.TextIOWrapper(file, layout.encoding, newline="")
    line = 1
    try:
        # An encoding that the user named, such as utf-8, may leave the byte-order mark in.
        chunk = text.readline(longest_chunk).removeprefix("\ufeff")
        while chunk and (line <= layout.skip_lines or longest_chunk > 0):
            if line > layout.skip_lines:
                yield chunk
            line += chunk.endswith(("\n", "\r"))
            chunk = text.readline(longest_chunk)
        # Each chunk is now a whole line.
        for whole in chain([chunk], text) if chunk else ():
            yield whole
            line += 1
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object.count(b"\n", 0, error.start)
        raise BadFile(
            line,
            f"the text is not {layout.encoding.removesuffix('-sig').upper()}; name its encoding "
            "with --encoding (Excel's are often cp1252 or utf-16).",
        ) from None
    finally:
        if not file.closed:
            text.detach()
