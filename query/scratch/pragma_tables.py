"""Replaces SQLite's tables such as pragma_user_version, which would describe a scratch database.

The replacements have the same columns, and give the rows that the statement's PRAGMA would.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from functools import cache, partial
from typing import Any

import apsw

from quorlite.protocol.errors import Unsupported
from quorlite.protocol.items import Values
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.parse.tokens import quoted
from quorlite.query.scratch.authorizer import READING_PRAGMAS

PREFIX = "pragma_"
# Given a PRAGMA's argument, or None, it returns the rows.
PragmaAnswer = Callable[[str | None], Sequence[Values]]
# Given the hidden columns `arg` and `schema` of a table, or None for either, it returns the rows.
TableRows = Callable[[str | None, str | None], Sequence[Values]]
Answers = Callable[[], Mapping[str, PragmaAnswer]]


@cache
def pragma_tables() -> dict[str, tuple[list[str], list[str]]]:
    """Return the columns, and the hidden columns, of each PRAGMA whose table is replaced."""
    with closing(apsw.Connection(":memory:")) as connection:
        names = [str(name) for [name] in connection.execute("PRAGMA pragma_list")]
    tables = {n: columns_of_table(PREFIX + n) for n in names if n not in READING_PRAGMAS}
    return {name: columns for name, columns in tables.items() if any(columns)}


@cache
def columns_of_table(name: str) -> tuple[list[str], list[str]]:
    """Return the columns, and the hidden columns, of a table that SQLite offers by itself."""
    columns: list[Values] = []
    with closing(apsw.Connection(":memory:")) as connection, suppress(apsw.SQLError):
        columns = connection.execute(f"PRAGMA table_xinfo({name})").fetchall()
    shown, hidden = ([str(c[1]) for c in columns if c[6] == kind] for kind in (0, 1))
    return shown, hidden


def replace_pragma_tables(connection: apsw.Connection, answers: Answers) -> None:
    def rows(name: str, argument: str | None, _: str | None) -> Sequence[Values]:
        if (answer := answers().get(name)) is None:
            raise Unsupported(f"Reading {PREFIX}{name} is not supported here.")
        return answer(argument)

    for name, (shown, hidden) in pragma_tables().items():
        create_computed_table(connection, PREFIX + name, shown, hidden, partial(rows, name))


def create_computed_table(
    connection: apsw.Connection, name: str, shown: list[str], hidden: list[str], rows: TableRows
) -> None:
    """Define a read-only table that needs no CREATE."""
    table: Any = _Table(shown, hidden, rows)
    connection.create_module(
        name, table, use_bestindex_object=True, eponymous_only=True, read_only=True
    )


class _Table:
    """Is the module of one such table, and the table too."""

    def __init__(self, shown: list[str], hidden: list[str], answer: TableRows) -> None:
        self.shown, self.hidden = shown, hidden
        self._answer = answer

    def rows(self, *given: SqlValue) -> Sequence[Values]:
        return self._answer(*(None if value is None else str(value) for value in given))

    def Connect(self, *_: object) -> tuple[str, "_Table"]:
        columns = [*map(quoted, self.shown), *(f"{name} HIDDEN" for name in self.hidden)]
        return f"CREATE TABLE pragma ({', '.join(columns)})", self

    def BestIndexObject(self, index: apsw.IndexInfo) -> bool:
        """Take the values of the hidden columns as arguments, and note their order."""
        given: list[str] = []
        for place in range(index.nConstraint):
            hidden = index.get_aConstraint_iColumn(place) - len(self.shown)
            if hidden >= 0 and index.get_aConstraint_op(place) == apsw.SQLITE_INDEX_CONSTRAINT_EQ:
                if not index.get_aConstraint_usable(place):
                    return False
                given.append(self.hidden[hidden])
                index.set_aConstraintUsage_argvIndex(place, len(given))
                index.set_aConstraintUsage_omit(place, True)
        index.idxStr = " ".join(given)
        return True

    def Open(self) -> "_Cursor":
        return _Cursor(self)

    def Disconnect(self) -> None:
        pass


class _Cursor:
    def __init__(self, table: _Table) -> None:
        self._table = table
        self._rows: Sequence[Values] = ()
        self._hidden: Values = ()
        self._place = 0

    def Filter(self, _: int, names: str | None, values: Values) -> None:
        given = dict(zip((names or "").split(), values, strict=True))
        self._hidden = tuple(map(given.get, self._table.hidden))
        self._rows, self._place = self._table.rows(given.get("arg"), given.get("schema")), 0

    def Eof(self) -> bool:
        return self._place == len(self._rows)

    def Next(self) -> None:
        self._place += 1

    def Rowid(self) -> int:
        return self._place + 1

    def Column(self, number: int) -> Any:
        return (*self._rows[self._place], *self._hidden)[number]

    def Close(self) -> None:
        pass
