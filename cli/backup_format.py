"""What makes a SQLite file a backup: tables of its own, and a checksum of all the rest.

Every later version must read what this one writes. To change any of it, raise FORMAT.
"""

import re
import sqlite3
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import msgspec
from xxhash import xxh3_128

from quorlite.cli.tables import (
    Ask,
    definitions_in,
    describe_table,
    identifiers,
    primary_key_order,
)
from quorlite.protocol.backup_api import TableFacts
from quorlite.protocol.operations import Model, Version
from quorlite.query.tokens import folded
from quorlite.query.tokens import quoted as identifier

APPLICATION_ID = int.from_bytes(b"QrlB")
FORMAT = 2
OWN_TABLE = "quorlite_backup"
OWN_COLUMNS = "format INTEGER, facts TEXT, checksum TEXT"
# From format 2 on, the table with that name and this suffix has the keys that have a ttl.
TTL_SUFFIX = "_ttl"
# A cluster has this table from the first write of a restore until the last.
UNFINISHED_TABLE = "quorlite_unfinished_restore"

_ROWS_AN_UPDATE = 2000


class BackupFacts(Model):
    cluster: str
    version: Version
    # The highest version that the cluster was known to have reached, and the time at which it was.
    latest_version: Version
    taken_micros: int
    tables: list[TableFacts]


def asking(connection: sqlite3.Connection) -> Ask:
    return lambda sql, params: connection.execute(sql, params).fetchall()


def _names_in(connection: sqlite3.Connection) -> list[str]:
    return [folded(name) for (name,) in connection.execute("SELECT name FROM sqlite_master")]


def _longest_like_ours(connection: sqlite3.Connection) -> str | None:
    return max(filter(partial(re.fullmatch, f"{OWN_TABLE}_*"), _names_in(connection)), default=None)


def name_for_own_table(connection: sqlite3.Connection) -> str:
    """It gets an underscore more than any name of the user's that is like it."""
    taken = _longest_like_ours(connection)
    name = f"{taken}_" if taken else OWN_TABLE
    while name + TTL_SUFFIX in _names_in(connection):
        name += "_"
    return name


def own_table_of(connection: sqlite3.Connection) -> str | None:
    """None unless the file is a backup."""
    (application,) = connection.execute("PRAGMA application_id").fetchone()
    return _longest_like_ours(connection) if application == APPLICATION_ID else None


def ttl_table_of(connection: sqlite3.Connection) -> str | None:
    own_table = own_table_of(connection)
    if own_table and connection.execute(f"SELECT 1 FROM {own_table} WHERE format > 1").fetchall():
        return own_table + TTL_SUFFIX
    return None


def rows_of(connection: sqlite3.Connection, table: TableFacts) -> Iterable[tuple[Any, ...]]:
    """Always in the same order."""
    if table.rowid:
        key = [(table.rowid, "")]
    else:
        described = describe_table(asking(connection), table.name)
        key = primary_key_order(asking(connection), described) if described else []
    order = ", ".join(identifier(name) + collate for name, collate in key)
    source = f"{identifier(table.name)} ORDER BY {order or 1}"
    return connection.execute(f"SELECT {identifiers(table.columns)} FROM {source}")


def checksum_of(
    connection: sqlite3.Connection, facts_text: str, show: Callable[[int], None]
) -> tuple[str, int]:
    """Of the facts, the schema and every row. Also gives the number of rows."""
    digest, encode, count = xxh3_128(), msgspec.msgpack.Encoder().encode, 0
    own_table, ttl_table = own_table_of(connection), ttl_table_of(connection)
    definitions = [d.sql for d in definitions_in(asking(connection)) if d.name != own_table]
    digest.update(encode([facts_text, sorted(definitions)]))
    for table in BackupFacts.model_validate_json(facts_text).tables:
        digest.update(encode(table.name))
        for row in rows_of(connection, table):
            digest.update(encode(row))
            count += 1
            if count % _ROWS_AN_UPDATE == 0:
                show(count)
    for row in connection.execute(f"SELECT * FROM {ttl_table} ORDER BY key") if ttl_table else ():
        digest.update(encode(row))
    return digest.hexdigest(), count
