"""Exports a table, a query or a key prefix to a text file."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import quorlite
from quorlite.cli.common.exact_json import on_one_line
from quorlite.cli.common.failure import Failure
from quorlite.cli.common.terminal import quoted
from quorlite.cli.formats.text_writers import Rows, Written, write_rows
from quorlite.cli.transfer.lifetimes import Lifetime
from quorlite.cli.transfer.tables import (
    Ask,
    TableInfo,
    definitions_in,
    describe_table,
    primary_key_order,
)
from quorlite.protocol.statement_kinds import may_write
from quorlite.query.parse.tokens import folded, tokenize, walk
from quorlite.query.parse.tokens import quoted as identifier


class TextExport:
    """Writes one text file from one snapshot, and records any ttls that the file lacks."""

    def __init__(self, db: quorlite.Database, path: Path, file_format: str) -> None:
        self._db = db
        self._path = path
        self._format = file_format
        # The number of exported keys whose ttl the format cannot hold.
        self.ttls_dropped = 0
        # Whether SQL read `kv` while some key expires. SQL does not see ttls.
        self.query_lacks_ttls = False

    def table(self, name: str) -> Written:
        if folded(name) == "kv":
            return self.keys("")
        with self._db.transaction(read_only=True) as snapshot:
            table = describe_table(ask := _asking(snapshot), name)
            if table is None:
                raise Failure(f"There is no table or view {quoted(name)}.")
            sql = _in_key_order(ask, table)
            rows, reads_kv = snapshot.stream(sql), table.is_view and _reads_kv(ask, sql)
        return self._write_query(rows, reads_kv)

    def query(self, sql: str) -> Written:
        if may_write(sql):
            raise Failure("--query must be a SELECT; run other statements in the shell.")
        with self._db.transaction(read_only=True) as snapshot:
            rows, reads_kv = snapshot.stream(sql), _reads_kv(_asking(snapshot), sql)
        return self._write_query(rows, reads_kv)

    def keys(self, prefix: str) -> Written:
        is_json = self._format in ("json", "jsonl")

        def rows() -> Iterator[tuple[Any, ...]]:
            for item in self._db.scan(prefix):
                row = item.key, quorlite.RawJSON(on_one_line(item.json))
                if item.ttl is not None and is_json:
                    yield *row, *Lifetime(item.ttl, round(time.time(), 3))
                else:
                    self.ttls_dropped += item.ttl is not None
                    yield row

        # A JSON row that stops short lacks the last members.
        return self._write(["key", "value", *(Lifetime._fields if is_json else ())], rows())

    def _write_query(self, rows: quorlite.RowStream, reads_kv: bool) -> Written:
        with rows:
            written = self._write(rows.columns, rows)
        self.query_lacks_ttls = reads_kv and any(item.ttl is not None for item in self._db.scan())
        return written

    def _write(self, columns: Sequence[str], rows: Rows) -> Written:
        with self._path.open("w", encoding="utf-8", newline="") as file:
            return write_rows(file, self._format, columns, rows)


def _asking(snapshot: quorlite.Transaction) -> Ask:
    return lambda sql, params: snapshot.sql(sql, params).rows


def _in_key_order(ask: Ask, table: TableInfo) -> str:
    """Return the query for all of a table's rows in the order of its key, or for a view's."""
    query = f"SELECT * FROM {identifier(table.name)}"
    if table.is_view:
        return query
    # A primary key that has no index is the rowid's alias.
    key = primary_key_order(ask, table) or [(name, "") for name in table.primary_key]
    order = ", ".join(identifier(name) + collate for name, collate in key) or table.rowid
    return f"{query} ORDER BY {order}" if order else query


def _reads_kv(ask: Ask, sql: str) -> bool:
    """Whether a query names `kv`, itself or through views."""
    views = {folded(d.name): d.sql for d in definitions_in(ask) if d.kind == "view"}
    pending = [sql]
    while pending:
        names = {token.name for token in walk(tokenize(pending.pop()))}
        if "kv" in names:
            return True
        pending += [views.pop(name) for name in names & views.keys()]
    return False
