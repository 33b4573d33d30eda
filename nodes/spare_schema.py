"""Keeps a copy of SQLite's own schema, without which one damaged page would hide every table.

The copy is a table whose first page has the same number in every database, so it can be found
when the list of tables cannot be read. SQLite moves a first page only into the place of an earlier
table that is dropped, and none of those ever is.
"""

from collections.abc import Iterable
from contextlib import closing
from typing import Any

import apsw

from quorlite.nodes import formats
from quorlite.nodes.checksums import CHECKSUM_BYTES, PAGE_BYTES
from quorlite.nodes.readable_rows import UNREADABLE
from quorlite.nodes.sqlite import connect
from quorlite.nodes.stopped_file import SIZE_IN_PAGES, StoppedFile

# From SQLite's description of its file format.
_TABLE_LEAF = slice(100, 108)


def store(connection: apsw.Connection) -> None:
    """Bring the copy up to date, in the transaction that has changed the schema."""
    listed = "SELECT * FROM sqlite_master WHERE type IN ('table', 'index')"
    if (
        connection.execute(listed).fetchall()
        != connection.execute("SELECT * FROM spare_schema").fetchall()
    ):
        connection.execute(f"DELETE FROM spare_schema; INSERT INTO spare_schema {listed}")


def stand_in_if_needed(file: StoppedFile) -> None:
    """Show SQLite the copy in place of a schema that is damaged, if the copy can be read."""
    if _entries(file, "sqlite_master") is not None:
        return
    with closing(connect()) as new:
        formats.create(new)
        first_page = bytearray(new.serialize("main")[:PAGE_BYTES])
        own = new.execute("SELECT * FROM sqlite_master WHERE name = 'spare_schema'").fetchall()
    first_page[SIZE_IN_PAGES] = (file.size_bytes // PAGE_BYTES).to_bytes(4)
    # It is a leaf with no cells.
    first_page[_TABLE_LEAF] = b"\x0d\0\0\0\0" + (PAGE_BYTES - CHECKSUM_BYTES).to_bytes(2) + b"\0"
    if _replace_schema(file, first_page, own):
        entries = _entries(file, "spare_schema")
        if entries and _replace_schema(file, first_page, entries):
            file.format = formats.CURRENT
            return
    file.patches.clear()


def _entries(file: StoppedFile, table: str) -> list[Any] | None:
    try:
        file.page(1)
        with file.connection() as connection:
            return connection.execute(f"SELECT * FROM {table}").fetchall()
    except UNREADABLE:
        return None


def _replace_schema(file: StoppedFile, first_page: bytearray, entries: Iterable[Any]) -> bool:
    """Have SQLite write a schema. With no free pages known, it takes new ones past the end."""
    file.patches.clear()
    file.patches[1] = bytes(first_page)
    try:
        with file.connection(patching=True) as connection:
            connection.execute("PRAGMA journal_mode = OFF; BEGIN").fetchall()
            connection.executemany("INSERT INTO sqlite_master VALUES (?, ?, ?, ?, ?)", entries)
            connection.execute("COMMIT")
    except UNREADABLE:
        return False
    return True
