"""Runs a workload's SQL on one SQLite database, to find what each statement should have given.

The database has no secondary indexes, so it cannot share a mistake about one with the cluster.
"""

import json
import re
from typing import Any

import apsw

from quorlite.chaos.check.replay import Record

# These clauses say how to lock rows and where to keep them, and one SQLite knows neither.
_CLUSTER_CLAUSES = re.compile(r" FOR UPDATE( NOWAIT)?| WITH \(shard_key = '\w+'\)")


class SqlModel:
    """This model holds tables and `kv`, and takes SQL statements, puts and deletes.

    Only one result may be right for each statement. So a query that has an ORDER BY anywhere must
    order all of its own rows, and the rows of any other statement are compared in no order.
    """

    def __init__(self, set_up: list[Any]) -> None:
        self._database = apsw.Connection(":memory:")
        self._database.execute("CREATE TABLE kv (key TEXT PRIMARY KEY, value TEXT)")
        self._database.pragma("foreign_keys", True)
        self._first_difference(Record(0, ops=set_up))

    def commit(self, record: Record, version: int) -> str | None:
        try:
            with self._database:
                wrong = self._first_difference(record)
        except apsw.ConstraintError as refusal:
            return f"one SQLite refuses it: {refusal}"
        self._database.execute("DELETE FROM kv WHERE key = ?", [record.receipt])
        return wrong

    def read(self, record: Record) -> str | None:
        return self._first_difference(record)

    def _first_difference(self, record: Record) -> str | None:
        for place, op in enumerate(record.ops):
            rows, changes = self._run(op)
            if op["op"] == "sql" and place < len(record.results):
                result = record.results[place]
                if _as_text(op, result["rows"]) != _as_text(op, rows):
                    return f"{op['sql']} {op['params']} gave {result['rows']} and not {rows}"
                if result["changes"] != changes:
                    return f"{op['sql']} {op['params']} should have changed {changes} rows"
        return None

    def _run(self, op: Any) -> tuple[list[list[Any]], int]:
        """Run one operation, and return its rows and the number of rows that it changed."""
        if op["op"] == "put":
            value = json.dumps(op["value"], separators=(",", ":"))
            text, params = "REPLACE INTO kv VALUES (?, ?)", [op["key"], value]
        elif op["op"] == "delete":
            text, params = "DELETE FROM kv WHERE key = ?", [op["key"]]
        elif op["sql"].startswith(("CREATE INDEX", "DROP INDEX")):
            return [], 0
        else:
            text, params = _CLUSTER_CLAUSES.sub("", op["sql"]), op["params"]
        before = self._database.total_changes()
        rows = [list(row) for row in self._database.execute(text, params)]
        return rows, self._database.changes() * (self._database.total_changes() > before)


def _as_text(op: Any, rows: list[list[Any]]) -> list[str]:
    """Return rows as text, in which 1 and 1.0 differ, and sort them if their order is free."""
    ordered = op["sql"].startswith("SELECT") and "ORDER BY" in op["sql"]
    return list(map(repr, rows)) if ordered else sorted(map(repr, rows))
