"""Defines what makes a SQLite file a backup: tables of its own, and a checksum of all the rest.

Every later version must read what this one writes. To change any of it, raise FORMAT.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import apsw
import msgspec
from xxhash import xxh3_128

from quorlite.cli.backup.aside import Aside
from quorlite.cli.backup.databases import CarriedDatabase
from quorlite.cli.transfer.sqlite_files import asking
from quorlite.cli.transfer.tables import (
    definitions_in,
    describe_table,
    identifiers,
    primary_key_order,
)
from quorlite.protocol.answers.bulk import TableFacts
from quorlite.query.parse.tokens import folded
from quorlite.query.parse.tokens import quoted as identifier

# A backup has this application id unless its cluster has one of its own.
APPLICATION_ID = int.from_bytes(b"QrlB")
FORMAT = 3
OLDEST_FORMAT = 2
OWN_TABLE = "quorlite_backup"
OWN_COLUMNS = "format INTEGER, facts TEXT, checksum TEXT"

_ROWS_AN_UPDATE = 2000


class BackupFacts(msgspec.Struct, forbid_unknown_fields=True):
    """Holds what a backup records beside its rows: its cluster, its snapshot and its tables."""

    cluster: str
    version: int
    # The highest version that the cluster was known to have reached, and the time at which it was.
    latest_version: int
    taken_micros: int
    tables: list[TableFacts]
    # Format 2 has none of these, and its rows were written without foreign keys.
    foreign_keys: bool = False
    user_version: int = 0
    application_id: int = 0
    databases: dict[str, CarriedDatabase] = {}


class OwnTables(NamedTuple):
    """Names the tables that a backup adds to the user's."""

    facts: str
    ttl: str
    # Format 2 has none.
    aside: str | None


def _own_tables(name: str, has_aside: bool = True) -> OwnTables:
    return OwnTables(name, f"{name}_ttl", f"{name}_aside" if has_aside else None)


def _longest_like_ours(names: Iterable[str]) -> str | None:
    return max((name for name in names if re.fullmatch(f"{OWN_TABLE}_*", name)), default=None)


def own_tables_beside(users_names: Iterable[str]) -> OwnTables:
    """Name a new backup's tables, with an underscore more than any of the user's like them."""
    names = set(map(folded, users_names))
    taken = _longest_like_ours(names)
    own = _own_tables(f"{taken}_" if taken else OWN_TABLE)
    while names.intersection(own):
        own = _own_tables(f"{own.facts}_")
    return own


def own_definition(name: str) -> str:
    return f"CREATE TABLE {name} ({OWN_COLUMNS})"


def own_tables_of(file: apsw.Connection) -> OwnTables | None:
    """Find a backup's own tables, or give None if the file is not a backup."""
    tables = {folded(d.name): d.sql for d in definitions_in(asking(file)) if d.kind == "table"}
    name, application = _longest_like_ours(tables), file.pragma("application_id")
    if not name or not application:
        return None
    if application != APPLICATION_ID and (
        tables[name] != own_definition(name) or _own_tables(name).aside not in tables
    ):
        return None
    return _own_tables(name, not file.execute(f"SELECT 1 FROM {name} WHERE format < 3").fetchall())


def lifetimes_in(own: OwnTables) -> str:
    """Give a subquery of the keys that expire, each with its `ttl` and `ttl_at`."""
    if own.aside:
        return own.ttl
    # Format 2 has only each key's full ttl, which counts from the snapshot.
    taken = f"(SELECT (facts ->> 'taken_micros') / 1e6 FROM {own.facts})"
    return f"(SELECT key, ttl, {taken} AS ttl_at FROM {own.ttl})"


def rows_in_table(
    file: apsw.Connection, own: OwnTables, table: TableFacts
) -> Iterable[tuple[Any, ...]]:
    """Give the rows that are not set aside, always in the same order."""
    described = describe_table(asking(file), table.name)
    if not described and any(d.name == table.name for d in Aside(file, own.aside).definitions()):
        return ()
    if table.rowid:
        key = [(table.rowid, "")]
    else:
        key = primary_key_order(asking(file), described) if described else []
    order = ", ".join(identifier(name) + collate for name, collate in key)
    source = f"{identifier(table.name)} ORDER BY {order or 1}"
    return file.execute(f"SELECT {identifiers(table.columns)} FROM {source}")


def checksum_of(
    file: apsw.Connection, own: OwnTables, facts_text: str, show: Callable[[int], None]
) -> tuple[str, int]:
    """Hash the facts, the schema and every row. Also give the number of rows."""
    digest, encode, count = xxh3_128(), msgspec.msgpack.Encoder().encode, 0
    definitions = [d.sql for d in definitions_in(asking(file)) if d.name != own.facts]
    digest.update(encode([facts_text, sorted(definitions)]))
    for table in msgspec.json.decode(facts_text, type=BackupFacts).tables:
        digest.update(encode(table.name))
        for row in rows_in_table(file, own, table):
            digest.update(encode(row))
            count += 1
            if count % _ROWS_AN_UPDATE == 0:
                show(count)
    for row in file.execute(f"SELECT * FROM {own.ttl} ORDER BY key"):
        digest.update(encode(row))
    for entry in Aside(file, own.aside).entries():
        digest.update(encode(entry))
        count += entry.type == "row"
    return digest.hexdigest(), count
