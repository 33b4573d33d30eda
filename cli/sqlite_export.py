"""The whole database as an ordinary SQLite file, made from the original definitions."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import quorlite
from quorlite.cli.failure import Failure
from quorlite.cli.paging import Pager, from_one_snapshot
from quorlite.cli.tables import counters_in, definitions_in, describe_table, insert_statement
from quorlite.query.tokens import tokenize, walk


def export_database(db: quorlite.Database, path: Path) -> dict[str, int]:
    """Give each table's number of rows."""

    def read(pager: Pager) -> dict[str, int]:
        with new_database(path) as copy:
            return _copy(pager, copy)

    return from_one_snapshot(db, read)


@contextmanager
def new_database(draft: Path) -> Iterator[sqlite3.Connection]:
    os.truncate(draft, 0)
    try:
        with closing(sqlite3.connect(draft)) as copy:
            # An unfinished file is thrown away, so it needs no journal.
            copy.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; BEGIN")
            yield copy
            copy.commit()
    except sqlite3.DatabaseError as error:
        raise Failure(f"SQLite could not write the file: {error}.") from error


def _copy(pager: Pager, copy: sqlite3.Connection) -> dict[str, int]:
    counts = {}
    definitions = definitions_in(pager.ask)
    views = [definition.sql for definition in definitions if definition.kind == "view"]
    kv_is_read = any(token.name == "kv" for sql in views for token in walk(tokenize(sql)))
    for kind, name, _, sql in definitions:
        copy.execute(sql)
        if kind == "table":
            table = describe_table(pager.ask, name)
            assert table
            columns = table.copied_columns
            insert = insert_statement(name, columns, rows=1)
            counts[name] = copy.executemany(insert, pager.table(table, columns)).rowcount
    if not counts["kv"] and not kv_is_read:
        copy.execute("DROP TABLE kv")
        del counts["kv"]
    for name, highest in counters_in(pager.ask):
        set_counter(copy, name, highest)
    return counts


def set_counter(copy: sqlite3.Connection, table: str, highest: int) -> None:
    copy.execute("DELETE FROM sqlite_sequence WHERE name = ?", [table])
    copy.execute("INSERT INTO sqlite_sequence VALUES (?, ?)", [table, highest])
