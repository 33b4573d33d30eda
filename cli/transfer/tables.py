"""Asks a cluster or a SQLite file, in the same way, what import and export must know of a table."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from quorlite.query.parse.tokens import find, folded, tokenize, unquoted, walk
from quorlite.query.parse.tokens import quoted as identifier
from quorlite.query.schema.introspection import affinity_of
from quorlite.query.schema.model import ROWID_NAMES

Ask = Callable[[str, Sequence[Any]], Sequence[Sequence[Any]]]
"""Runs a query with its parameters, and gives all of its rows."""


class SchemaObject(NamedTuple):
    """Holds one row of sqlite_master."""

    kind: str
    name: str
    table: str
    sql: str

    @property
    def is_trigger(self) -> bool:
        """Say whether it is a trigger, whose name a table, an index or a view may have too."""
        return self.kind == "trigger"


@dataclass(frozen=True)
class ColumnInfo:
    """Describes one column of a table."""

    name: str
    affinity: str
    not_null: bool = False
    has_default: bool = False
    generated: bool = False


@dataclass(frozen=True)
class TableInfo:
    """Describes a table or a view: its columns, its primary key and its rowid."""

    name: str
    columns: list[ColumnInfo]
    primary_key: list[str]
    rowid: str | None = None
    """A name for the rowid that no column hides, if there is a rowid."""
    is_view: bool = False


def definitions_in(ask: Ask, listing: str = "sqlite_master") -> list[SchemaObject]:
    """List the definitions, tables first, without those that SQLite makes for itself."""
    query = (
        f"SELECT type, name, tbl_name, sql FROM {listing} "
        r"WHERE name NOT LIKE 'sqlite\_%' ESCAPE '\' ORDER BY type <> 'table', rowid"
    )
    return [SchemaObject(*row) for row in ask(query, [])]


def definition_of(sql: str) -> SchemaObject:
    """Read the kind and the names from a definition as sqlite_master spells it."""
    kind, name, *rest = (token for token in tokenize(sql)[1:] if token.word != "UNIQUE")
    table = name
    if kind.word in ("INDEX", "TRIGGER"):
        on = rest[find(rest, "ON") + 1 :]
        table = on[2] if on[1].word == "." else on[0]
    return SchemaObject(kind.word.lower(), unquoted(name), unquoted(table), sql)


def describe_table(ask: Ask, name: str) -> TableInfo | None:
    listed = ask(
        "SELECT name, type, wr, strict FROM pragma_table_list(?) WHERE schema = 'main'", [name]
    )
    if not listed:
        return None
    [(name, kind, without_rowid, strict)] = listed
    rows = ask(
        'SELECT name, pk, type, "notnull", dflt_value, hidden FROM pragma_table_xinfo(?)', [name]
    )
    columns = [
        ColumnInfo(
            column, affinity_of(declared, strict), not_null, default is not None, bool(hidden)
        )
        for column, _, declared, not_null, default, hidden in rows
    ]
    primary_key = [row[0] for row in sorted(rows, key=lambda row: row[1]) if row[1]]
    rowid = None if without_rowid else free_rowid_name(column.name for column in columns)
    return TableInfo(name, columns, primary_key, rowid, kind == "view")


def has_conflict_clause(ask: Ask, table: str) -> bool:
    query = "SELECT sql FROM sqlite_master WHERE type = 'table' AND name = ?"
    tokens = (token.word for [sql] in ask(query, [table]) for token in walk(tokenize(sql)))
    return ("ON", "CONFLICT") in pairwise(tokens)


def free_rowid_name(columns: Iterable[str]) -> str | None:
    taken = set(map(folded, columns))
    return next((alias for alias in ROWID_NAMES if alias not in taken), None)


def primary_key_order(ask: Ask, table: TableInfo) -> list[tuple[str, str]]:
    """List the columns of the primary key's index, if any, each with its COLLATE clause."""
    key = ask(
        "SELECT part.name, part.coll FROM pragma_index_list(?) AS list, "
        "pragma_index_xinfo(list.name) AS part WHERE origin = 'pk' AND key ORDER BY seqno",
        [table.name],
    )
    return [(name, f" COLLATE {identifier(collation)}") for name, collation in key]


def identifiers(names: Iterable[str]) -> str:
    return ", ".join(map(identifier, names))


def insert_statement(table: str, columns: Sequence[str], rows: int, overrule: bool = True) -> str:
    """Make an INSERT that can overrule the table's ON CONFLICT, which may drop a row unnoticed.

    That also overrules the OR IGNORE or OR REPLACE of any statement in the table's triggers.
    """
    row = f"({','.join('?' * len(columns))})"
    values = ",".join([row] * rows)
    verb = "INSERT OR ABORT" if overrule else "INSERT"
    return f"{verb} INTO {identifier(table)} ({identifiers(columns)}) VALUES {values}"
