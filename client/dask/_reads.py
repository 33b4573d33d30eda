"""Divides a table's snapshot into partitions, each of which one task reads."""

import secrets
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlencode

from quorlite._blocking.database import send_request
from quorlite._wire.exchange import Request
from quorlite._wire.requests import present
from quorlite._wire.statements import Params, sql_op
from quorlite._wire.values import decode, encode, utf8
from quorlite.dask._cluster import JobCluster
from quorlite.protocol.answers import bulk
from quorlite.protocol.answers.bulk import SelectedColumn
from quorlite.protocol.errors import BadRequest
from quorlite.protocol.sql_values import SqlValue, from_json


def quoted(name: object) -> str:
    if not isinstance(name, str):
        raise BadRequest(f"A table or a column is named by a str, and {name!r} is not one.")
    return '"' + name.replace('"', '""') + '"'


class Selection:
    """Describes some rows of a table, as of a version."""

    def __init__(
        self,
        cluster: JobCluster,
        version: int,
        table: str,
        prefix: str,
        where: str | None,
        params: Params | None,
    ) -> None:
        if not isinstance(prefix, str):
            raise BadRequest(f"prefix must be a str, not {type(prefix).__name__}.")
        if not isinstance(where, str | None):
            raise BadRequest(f'where is SQL, such as "price > ?", not a {type(where).__name__}.')
        self.cluster = cluster
        self.table = table
        self._options = {"version": version, "prefix": utf8(prefix)}
        self._source = f"FROM {quoted(table)}" + ("" if where is None else f" WHERE {where}")
        self._params = sql_op(self._source, params).get("params")

    def partition(
        self, columns: Sequence[str] | None, count: int | None
    ) -> tuple[list[SelectedColumn], list["Partition"]]:
        """Ask the cluster for the selected columns, and for partitions that cover the rows."""
        if columns is not None and (isinstance(columns, str) or len(columns) == 0):
            raise BadRequest("columns must be a list of one name or more, or None for all.")
        if count is not None and (type(count) is not int or count < 1):
            raise BadRequest(f"npartitions must be a whole number, 1 or more, not {count!r}.")
        with self.cluster.connect() as db:
            self.cluster.learn(db.status())
            answer = send_request(
                db, self.request("/v1/partitions", columns, count=count), bulk.Partitions
            )
        if columns is not None:
            # SQLite ignores the case of a name, and pandas does not.
            for column, name in zip(answer.columns, columns, strict=True):
                column.name = name
        return answer.columns, [Partition(self, placement) for placement in answer.partitions]

    def request(self, path: str, columns: Sequence[str] | None, **options: object) -> Request:
        listed = "*" if columns is None else ", ".join(map(quoted, columns))
        body = present(sql=f"SELECT {listed} {self._source}", params=self._params)
        query = urlencode(self._options | present(**options))
        return Request("POST", f"{path}?{query}", encode(body))


class Partition:
    """Reads the selected rows of some shards, from the nodes that hold them if it can."""

    def __init__(self, selection: Selection, placement: bulk.Partition) -> None:
        self.table = selection.table
        self._selection = selection
        self._placement = placement
        self._name = secrets.token_hex(16)

    def __repr__(self) -> str:
        return f"<{len(self._placement.shards)} shards of {self.table}>"

    def __dask_tokenize__(self) -> str:
        """Return a random name, or Dask would name tasks by a hash that covers the token."""
        return self._name

    def pages(self, columns: Sequence[str] | None) -> Iterator[list[list[SqlValue]]]:
        """Yield pages of rows in the order of the table's key.

        If a node fails, another serves the next page.
        """
        shards = ",".join(map(str, self._placement.shards))
        cursor: str | None = ""
        with self._selection.cluster.connect(self._placement.nodes) as db:
            while cursor is not None:
                request = self._selection.request(
                    "/v1/partitions/rows", columns, shards=shards, cursor=cursor
                )
                page = send_request(db, request, bulk.PartitionPage)
                for row in page.rows:
                    if dict in map(type, row):
                        row[:] = map(from_json, row)
                yield page.rows
                cursor = page.cursor

    def read_rows(self, columns: Sequence[str] | None) -> list[tuple[SqlValue, ...]]:
        return [tuple(row) for page in self.pages(columns) for row in page]

    def read_keys(self) -> list[tuple[SqlValue, Any]]:
        return [(key, decode(str(value))) for page in self.pages(None) for key, value in page]
