"""Reads a table or a query of any size from one snapshot, a page at a time.

It pages with SQL, and not with the routes for backups or partitions. Those give stored rows in the
order of their shard keys, without generated columns.

A result that is too large ends its transaction, and the snapshot with it. So the first attempt
guesses how many rows fit in a page. If it guesses wrong, everything starts again, and each row's
size is asked for before the row.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import quorlite
from quorlite.cli.common.failure import Failure
from quorlite.cli.common.terminal import quoted
from quorlite.cli.transfer.tables import TableInfo, identifiers, primary_key_order
from quorlite.nodes.functions.table import RANDOM_NAMES
from quorlite.protocol.items import size_of
from quorlite.protocol.limits import KIB, MIB
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.export.row_size import VALUE_BYTES, size_sql
from quorlite.query.parse.tokens import Kind, find, source_text, tokenize, walk
from quorlite.query.parse.tokens import quoted as identifier

# The smaller sizes are for a cluster whose result_bytes has been lowered.
PAGE_BYTES = (8 * MIB, 1 * MIB, 64 * KIB, 1 * KIB)
FIRST_PAGE_ROWS = 64
MOST_PAGE_ROWS = 50_000
_GROWTH = 16
_UNSTABLE = (
    "The result needs several pages, and would differ between them, as with random() or 'now'; "
    "store it with CREATE TABLE ... AS, and export that table."
)

Rows = Iterator[Sequence[SqlValue]]
Result = TypeVar("Result")


def from_one_snapshot(db: quorlite.Database, read: Callable[["Pager"], Result]) -> Result:
    """Call `read` with a pager over a snapshot, and again with smaller pages if one is too large.

    So `read` must discard whatever an earlier call produced.
    """

    def attempt(page_bytes: int, measured: bool) -> Result:
        with db.transaction(read_only=True) as snapshot:
            return read(Pager(snapshot, page_bytes, measured))

    *attempts, last = (PAGE_BYTES[0], False), *((size, True) for size in PAGE_BYTES)
    for page_bytes, measured in attempts:
        try:
            return attempt(page_bytes, measured)
        except quorlite.TooLarge as error:
            if error.limit != "result_bytes":
                raise
    return attempt(*last)


class Pager:
    """Reads from one snapshot in pages. If `measured`, it asks for the rows' sizes first."""

    def __init__(self, snapshot: quorlite.Transaction, page_bytes: int, measured: bool) -> None:
        self._snapshot = snapshot
        self._page_bytes = page_bytes
        self._measured = measured

    def ask(self, sql: str, params: Sequence[Any] = ()) -> list[list[Any]]:
        return self._snapshot.sql(sql, params).rows

    def table(self, table: TableInfo, columns: Sequence[str]) -> Rows:
        """Yield a table's rows in key order. Each page starts after the last key that was read."""
        key = self._unique_order(table)
        names = [name for name, _ in key]
        order = ", ".join(identifier(name) + collate for name, collate in key)
        after = f"WHERE ({identifiers(names)}) > ({', '.join('?' + c for _, c in key)})"
        selected = [*columns, *(name for name in names if name not in columns)]
        last_key: list[SqlValue] = []

        def page(results: str, limit: int) -> list[list[Any]]:
            source = f"{identifier(table.name)} {after if last_key else ''}"
            query = f"SELECT {results} FROM {source} ORDER BY {order} LIMIT ?"
            return self.ask(query, [*last_key, limit])

        wanted, total = FIRST_PAGE_ROWS, 0
        while True:
            limits = self._split(page(_size(selected), wanted)) if self._measured else [wanted]
            count = size = 0
            for limit in limits:
                for row in page(identifiers(selected), limit):
                    count += 1
                    size += size_of(tuple(row)) + len(row)
                    yield row[: len(columns)]
                if count:
                    last_key = [row[selected.index(name)] for name in names]
            total += count
            if count < wanted:
                self._check_total(table, total)
                return
            fitting = max(1, self._page_bytes * count // size)
            wanted = min(fitting, _GROWTH * wanted, MOST_PAGE_ROWS)

    def query(self, sql: str) -> tuple[list[str], Rows]:
        """Return a query's column names and its rows, which are paged only if `measured`."""
        if not self._measured:
            result = self._snapshot.sql(sql)
            return result.columns, iter(result.rows)
        tokens = [token for token in tokenize(sql) if token.text != ";"]
        pairs = pairwise(walk(tokens))
        if any(name.name in RANDOM_NAMES and after.kind is Kind.GROUP for name, after in pairs):
            raise Failure(_UNSTABLE)
        sql = source_text(sql, tokens)
        columns = self._snapshot.sql(f"SELECT * FROM ({sql}) LIMIT 0").columns
        return columns, self._query_rows(_in_total_order(sql, len(columns)), columns)

    def _query_rows(self, sql: str, columns: list[str]) -> Rows:
        """Run the query for each page. Pages overlap by a row, which reveals any shift."""
        offset = 0
        last: list[list[Any]] = []

        def page(results: str, limit: int, back: int = 0) -> list[list[Any]]:
            # The inner LIMIT keeps SQLite from dropping the query's ORDER BY as needless.
            rows = f"SELECT * FROM ({sql}) LIMIT ? OFFSET ?"
            return self.ask(f"SELECT {results} FROM ({rows})", [limit + back, offset - back])

        wanted = self._page_bytes // VALUE_BYTES
        while True:
            sizes = page(_size(columns), wanted)
            for limit in self._split(sizes):
                rows = page("*", limit, len(last))
                if rows[: len(last)] != last or len(rows) != len(last) + limit:
                    raise Failure(_UNSTABLE)
                yield from rows[len(last) :]
                offset += limit
                # A page has no room for two large rows.
                last = rows[-1:] if size_of(rows[-1]) <= self._page_bytes else []
            if len(sizes) < wanted:
                return

    def _check_total(self, table: TableInfo, total: int) -> None:
        """Fail if a page ended between two rows that share a key, and so skipped the second."""
        [[stored]] = self.ask(f"SELECT count(*) FROM {identifier(table.name)}")
        if total != stored:
            raise Failure(
                f"The table {quoted(table.name)} has rows that share a primary key, which "
                "`quorlite status` names. Delete those, or export it with --query."
            )

    def _unique_order(self, table: TableInfo) -> list[tuple[str, str]]:
        """Return columns that order the rows with no ties, each with its COLLATE clause."""
        if table.primary_key:
            key = primary_key_order(self.ask, table)
            if not key:  # It is the rowid's alias.
                return [(table.primary_key[0], "")]
            if not self._has_null_key(table):
                return key
        assert table.rowid
        return [(table.rowid, "")]

    def _has_null_key(self, table: TableInfo) -> bool:
        """Whether some row has NULL in its primary key, which SQLite lets many rows share."""
        conditions = " OR ".join(
            f"{identifier(column.name)} IS NULL"
            for column in table.columns
            if column.name in table.primary_key and not column.not_null
        )
        query = f"SELECT count(*) FROM {identifier(table.name)} WHERE {conditions}"
        return bool(conditions and self.ask(query)[0][0])

    def _split(self, sizes: list[list[int]]) -> list[int]:
        """Divide rows of these sizes into pages, and return the number in each."""
        counts: list[int] = []
        room = 0
        for (size,) in sizes:
            if size > room:
                counts.append(0)
                room = self._page_bytes
            counts[-1] += 1
            room -= size
        return counts


def _size(columns: Sequence[str]) -> str:
    return size_sql([identifier(name) for name in columns])


def _in_total_order(sql: str, width: int) -> str:
    """Add every column to a query's ORDER BY, so that ties come in one order for every page."""
    tokens = tokenize(sql)
    limit = find(tokens, "LIMIT")
    end = tokens[limit].start if limit < len(tokens) else len(sql)
    every_column = ", ".join(f"{number} COLLATE BINARY" for number in range(1, width + 1))
    joint = "," if find(tokens, "ORDER") < len(tokens) else "ORDER BY"
    return f"{sql[:end]} {joint} {every_column} {sql[end:]}"
