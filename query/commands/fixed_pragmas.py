"""Answers the PRAGMAs that a connection cannot change, with what is true of the cluster.

Setting one that only tunes a file succeeds, and changes nothing. Setting one that changes what SQL
means is refused, unless it asks for what holds already.
"""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import Any

import apsw

from quorlite.protocol.errors import Unsupported
from quorlite.protocol.items import Values
from quorlite.query.parse.tokens import word_set
from quorlite.query.schema.errors import translated

# It gives the value that a PRAGMA has for this node's own database file.
OwnFile = Callable[[str], Any]

_OF_THE_FILE = word_set("""
    auto_vacuum cache_size cache_spill cell_size_check checkpoint_fullfsync freelist_count fullfsync
    hard_heap_limit journal_size_limit max_page_count mmap_size page_count page_size secure_delete
    soft_heap_limit temp_store threads wal_autocheckpoint
""")
_MEANINGS = {
    "case_sensitive_like": 0,
    "count_changes": 0,
    "full_column_names": 0,
    "ignore_check_constraints": 0,
    "reverse_unordered_selects": 0,
    "short_column_names": 1,
    "writable_schema": 0,
}
_VALUES = _MEANINGS | {
    "analysis_limit": 0,
    "automatic_index": 1,
    "empty_result_callbacks": 0,
    "encoding": "UTF-8",
    "journal_mode": "wal",
    "locking_mode": "normal",
    "read_uncommitted": 0,
    # This is FULL: a commit is on disk before it is answered.
    "synchronous": 2,
    "trusted_schema": 1,
}
# These are parts of the nodes' SQLite that users' SQL cannot reach.
_UNREACHABLE = tuple(
    f"ENABLE_{part}" for part in ("CARRAY", "DBSTAT", "FTS", "GEOPOLY", "RTREE", "SESSION")
)
_ROWS: dict[str, Sequence[Values]] = {
    "compile_options": [(o,) for o in apsw.compile_options if not o.startswith(_UNREACHABLE)],
    "module_list": [("json_each",), ("json_tree",), ("jsonb_each",), ("jsonb_tree",)],
    # No connection is ever kept waiting, and none has pages of its own in a log.
    "wal_checkpoint": [(0, 0, 0)],
}
_OF_THE_PROCESS = ("hard_heap_limit", "soft_heap_limit")
# SQLite lacks these PRAGMAs. Each takes its value, and has its columns, as one that it has.
_MODELLED_ON = {"statement_timeout": "busy_timeout"}


def fixed_rows(name: str, own_file: OwnFile) -> Sequence[Values]:
    """Return a PRAGMA's rows. One that is unknown or only acts, such as `optimize`, has none."""
    if name in _OF_THE_FILE:
        return [(own_file(name) or 0,)]
    return [(_VALUES[name],)] if name in _VALUES else _ROWS.get(name, [])


def check_can_set(name: str, value: str) -> None:
    """Refuse a value that would have to take effect for the connection's SQL to mean the same."""
    changes_meaning = name in _MEANINGS and as_sqlite_reads("query_only", value) != _MEANINGS[name]
    if changes_meaning or name in ("schema_version", "temp_store_directory"):
        raise Unsupported(f"PRAGMA {name} cannot be changed.")


def as_sqlite_reads(name: str, value: str) -> int:
    """Return the number that SQLite takes a value for, in a PRAGMA that acts on one connection."""
    name = _MODELLED_ON.get(name, name)
    with closing(apsw.Connection(":memory:", statementcachesize=0)) as connection:
        connection.pragma(name, value)
        return int(connection.pragma(name))


def columns_of(name: str, value: str | None) -> list[str]:
    """Return the columns of a PRAGMA's result in SQLite, which may depend on its having a value."""
    if name in _OF_THE_PROCESS:
        return [name]
    name = _MODELLED_ON.get(name, name)
    columns: list[str] = []

    def never_run(cursor: apsw.Cursor, *_: object) -> bool:
        columns.extend(column for column, _ in cursor.get_description())
        return False

    with closing(apsw.Connection(":memory:", statementcachesize=0)) as connection:
        if (name,) not in connection.execute("PRAGMA pragma_list").fetchall():
            return []
        connection.exec_trace = never_run
        given = "" if value is None else f"({apsw.format_sql_value(value)})"
        try:
            with suppress(apsw.ExecTraceAbort):
                connection.execute(f"PRAGMA {name}{given}")
        except apsw.SQLError as failure:
            raise translated(failure) from None
    return columns
