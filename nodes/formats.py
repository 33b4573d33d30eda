"""Defines the tables that a node's database starts with, and tells which format a file has.

A change to anything that is stored needs a new format, and a new fixture (docs/upgrades.md).
"""

import apsw

from quorlite.nodes.checksums import CHECKSUM_BYTES, PAGE_BYTES
from quorlite.protocol.errors import StartupError

APPLICATION_ID = int.from_bytes(b"Qrlt")
OLDEST, FIRST_WITH_CHECKSUMS, CURRENT = 2, 3, 3
# The format of a file whose header cannot be trusted, or that has nothing in it yet.
UNKNOWN = 0
# A damaged header that gives a higher number than this is not that of a later version.
_LATEST_CONCEIVABLE = 100

SCHEMA = """
CREATE TABLE facts (name TEXT PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID;
CREATE TABLE log (
    version INTEGER, tbl INTEGER, key BLOB, shard INTEGER,
    PRIMARY KEY (version, tbl, key, shard)
) WITHOUT ROWID;
CREATE TABLE tables (id INTEGER PRIMARY KEY, definition BLOB NOT NULL);
CREATE TABLE prepared (id INTEGER PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE decisions (
    coordinator TEXT, boot INTEGER, number INTEGER,
    promised INTEGER NOT NULL, accepted INTEGER NOT NULL, decision BLOB,
    PRIMARY KEY (coordinator, boot, number)
) WITHOUT ROWID;
CREATE TABLE timers (
    id INTEGER PRIMARY KEY AUTOINCREMENT, key BLOB, shard INTEGER, version INTEGER, due REAL,
    UNIQUE (key, shard)
);
CREATE INDEX timers_by_due ON timers (due);
CREATE TABLE losses (
    kind TEXT, tbl INTEGER, key BLOB, shard INTEGER, version INTEGER NOT NULL,
    PRIMARY KEY (kind, tbl, key, shard)
) WITHOUT ROWID;
CREATE TABLE spare_facts (name TEXT PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID;
CREATE TABLE spare_schema (type, name, tbl_name, rootpage, sql);
"""

# From SQLite's description of its file format.
_MAGIC = b"SQLite format 3\0"
_RESERVED_BYTES, _USER_VERSION, _APPLICATION_ID = 20, slice(60, 64), slice(68, 72)
_INCREMENTAL_VACUUM = slice(64, 68)


def create(connection: apsw.Connection) -> None:
    """Make an empty database one of the current format."""
    connection.pragma("page_size", PAGE_BYTES)
    connection.reserve_bytes("main", CHECKSUM_BYTES)
    # Each page then records what points to it, so that it can be moved and the file can shrink.
    connection.pragma("auto_vacuum", "INCREMENTAL")
    connection.execute(
        f"BEGIN; {SCHEMA} PRAGMA application_id = {APPLICATION_ID};"
        f"PRAGMA user_version = {CURRENT}; COMMIT;"
    )


def predates_checksums(header: bytes) -> bool:
    """Tell a file without checksums from a damaged one. It takes two signs, not one byte."""
    if not header.startswith(_MAGIC) or len(header) < _APPLICATION_ID.stop:
        return False
    ours = int.from_bytes(header[_APPLICATION_ID]) == APPLICATION_ID
    early = int.from_bytes(header[_USER_VERSION]) < FIRST_WITH_CHECKSUMS
    return not header[_RESERVED_BYTES] and (early or not ours)


def can_shrink(header: bytes) -> bool:
    return any(header[_INCREMENTAL_VACUUM])


def format_of(header: bytes, whole: bool) -> int:
    """Give the format that a file's first page states, or refuse one that cannot be used.

    A page that is not `whole` fails our checksum, as that of a later format may.
    """
    application, stored = (int.from_bytes(header[at]) for at in (_APPLICATION_ID, _USER_VERSION))
    if application == APPLICATION_ID and CURRENT < stored <= _LATEST_CONCEIVABLE:
        raise StartupError(
            f"The data directory has storage format {stored}, and this version of "
            f"Quorlite reads format {CURRENT}; upgrade Quorlite."
        )
    if not whole or (application == 0 and _is_empty(header)):
        return UNKNOWN
    if application != APPLICATION_ID or not OLDEST <= stored <= CURRENT:
        raise StartupError("The data directory holds a database that is not Quorlite's.")
    return stored


def _is_empty(first_page: bytes) -> bool:
    """Say whether the schema has no entries, as when a node was killed at its first start."""
    return first_page[100:105] == b"\x0d\0\0\0\0"
