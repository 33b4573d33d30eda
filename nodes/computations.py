"""Has SQLite compute an index's expressions or a generated column, for one row at a time."""

import threading

import apsw

from quorlite.nodes.sqlite import connect
from quorlite.protocol.errors import SqlError
from quorlite.protocol.items import Computation, Values
from quorlite.protocol.sql_values import SqlValue

# A row's own values can cause these, and cause them again each time.
FAILURES = (apsw.SQLError, apsw.ConstraintError, apsw.TooBigError, SqlError, UnicodeError)
KEPT_CONNECTIONS = 64


class _Calculator:
    """Holds a table of one row, which converts and compares values as the user's table does."""

    def __init__(self, computation: Computation) -> None:
        self._execute = connect().execute
        self._execute(computation.definition)
        # Text is fetched as bytes, since an expression can make text that is not UTF-8.
        self._query = (
            "SELECT typeof(v) = 'text', iif(typeof(v) = 'text', CAST(v AS BLOB), v) FROM "
            f"(SELECT {computation.expression} AS v FROM {computation.table} NOT INDEXED LIMIT 1)"
        )
        places = ", ".join("?" * len(computation.slots))
        self._store = f"DELETE FROM {computation.table}; INSERT INTO {computation.table} "
        self._store += f"VALUES ({places})" if places else "DEFAULT VALUES"

    def compute(self, arguments: Values) -> SqlValue:
        self._execute(self._store, arguments)
        [(is_text, value)] = self._execute(self._query)
        computed: SqlValue = value.decode(errors="surrogateescape") if is_text else value
        return computed


class _Calculators(threading.local):
    def __init__(self) -> None:
        self.kept: dict[Computation, _Calculator] = {}
        self.empty = connect()


_calculators = _Calculators()


def evaluate(expression: str) -> SqlValue:
    """Return the value of an expression that names no column."""
    value: SqlValue = _calculators.empty.execute(f"SELECT {expression}").fetchall()[0][0]
    return value


def compute(computation: Computation, row: Values) -> SqlValue:
    """Return the value that a row gives."""
    kept = _calculators.kept
    if (calculator := kept.get(computation)) is None:
        if len(kept) >= KEPT_CONNECTIONS:
            del kept[next(iter(kept))]
        calculator = kept[computation] = _Calculator(computation)
    return calculator.compute(tuple(row[slot] for slot in computation.slots))
