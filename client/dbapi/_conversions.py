"""Runs an UPDATE that sets columns to the results of the program's own functions.

Programs convert a column in this way, as sqlite-utils' `convert` does. The arguments are read under
locks, the functions are called once for each row, and the results are written, all or none.
"""

import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from quorlite._blocking.batch import BATCH_CHARACTERS
from quorlite._wire.answers import SqlResult
from quorlite.dbapi._errors import OperationalError
from quorlite.dbapi._own_functions import OwnFunctions, Scalar, folded
from quorlite.dbapi._values import as_sql_value
from quorlite.protocol.sql_lexer import TOKEN
from quorlite.protocol.statement_kinds import verb_of

Query = Callable[..., SqlResult]

_VALUES_PER_UPDATE = 10_000
_ROWID_NAMES = ("rowid", "_rowid_", "oid")
_OTHER_CLAUSES = {"FROM", "RETURNING", "ORDER", "LIMIT"}


class _Token(NamedTuple):
    """Is one token. Its `depth` counts the parentheses around it, and not itself if it is one."""

    text: str
    start: int
    depth: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def name(self) -> str:
        text = self.text
        if text[0] in "\"`'":
            return text[1:-1].replace(text[0] * 2, text[0])
        return text[1:-1] if text[0] == "[" else text


class _Assignment(NamedTuple):
    """Sets a column to a function of these expressions, or with no function to the only one."""

    column: str
    function: Scalar | None
    expressions: list[str]


class Conversion(NamedTuple):
    """Holds the parts of an `UPDATE table SET column = function(...), ... WHERE ...`."""

    table: _Token
    assignments: list[_Assignment]
    where: str

    def run(self, query: Query, params: Any) -> int | None:
        """Make the change and count its rows, or return None if the target is no stored table."""
        if not (key := _key_of(query, self.table.name)):
            return None
        table, assignments = self.table.text, self.assignments
        # The query below would accept an aggregate, which an UPDATE must not have.
        plain = (f"{each.column} = {' IS '.join(['0', *each.expressions])}" for each in assignments)
        query(f"EXPLAIN UPDATE {table} SET {', '.join(plain)} {self.where}", params)
        read = ", ".join([*key, *(text for each in assignments for text in each.expressions)])
        # The parameters stand in the same order as in the UPDATE.
        rows = query(f"SELECT {read} FROM {table} {self.where} FOR UPDATE", params).rows
        names = [f'"new values".column{n + 1}' for n in range(len(key) + len(assignments))]
        same = " AND ".join(
            f"{table}.{part} = {new}" for part, new in zip(key, names, strict=False)
        )
        pairs = zip(assignments, names[len(key) :], strict=True)
        sets = ", ".join(f"{each.column} = {new}" for each, new in pairs)
        marks, changes = f"({', '.join('?' * len(names))})", 0
        for values in _in_lots(self._converted(row, len(key)) for row in rows):
            new = f'(VALUES {", ".join([marks] * (len(values) // len(names)))}) AS "new values"'
            changes += query(f"UPDATE {table} SET {sets} FROM {new} WHERE {same}", values).changes
        return changes

    def _converted(self, row: list[Any], place: int) -> list[Any]:
        values = row[:place]
        for _, function, expressions in self.assignments:
            arguments, place = row[place : place + len(expressions)], place + len(expressions)
            try:
                values.append(as_sql_value(function(*arguments)) if function else arguments[0])
            except Exception as error:
                failure = OperationalError("user-defined function raised exception")
                failure.sqlite_errorname = "SQLITE_ERROR"
                failure.sqlite_errorcode = sqlite3.SQLITE_ERROR
                raise failure from error
        return values


def conversion_in(sql: str, own: OwnFunctions) -> Conversion | None:
    """Take a statement apart if it has that form, and calls one of the program's functions so."""
    if not own or verb_of(sql) != "UPDATE":
        return None
    tokens = [token for token in _tokens(sql) if token.text != ";"]
    words = [token.text.upper() if token.depth == 0 else "" for token in tokens]
    if words[:3:2] != ["UPDATE", "SET"] or not _OTHER_CLAUSES.isdisjoint(words):
        return None
    end = words.index("WHERE") if "WHERE" in words else len(words)
    # A subquery could see the rows that SQLite has already changed.
    if any(token.text.upper() == "SELECT" for token in tokens[3:end]):
        return None
    assignments = []
    for part in _between_commas(tokens[3:end], 0):
        if len(part) < 3 or part[1].text != "=":
            return None
        outer = [token.text for token in part[3:] if token.depth == 0]
        arguments = _between_commas(part[4:-1], 1)
        function = own.scalar(part[2].name, len(arguments)) if outer == ["(", ")"] else None
        texts = [_text(sql, each) for each in (arguments if function else [part[2:]])]
        assignments.append(_Assignment(part[0].text, function, [f"({text})" for text in texts]))
    if not any(each.function for each in assignments):
        return None
    return Conversion(tokens[1], assignments, _text(sql, tokens[end:]))


def _tokens(sql: str) -> Iterator[_Token]:
    depth = 0
    for match in TOKEN.finditer(sql):
        if (kind := match.lastgroup) and kind != "open_comment":
            depth -= match[kind] == ")"
            yield _Token(match[kind], match.start(kind), depth)
            depth += match[kind] == "("


def _between_commas(tokens: Sequence[_Token], depth: int) -> list[list[_Token]]:
    runs = groupby(tokens, lambda token: (token.text, token.depth) == (",", depth))
    return [list(run) for is_comma, run in runs if not is_comma]


def _text(sql: str, tokens: Sequence[_Token]) -> str:
    return sql[tokens[0].start : tokens[-1].end] if tokens else ""


def _key_of(query: Query, table: str) -> list[str]:
    """Return SQL for the columns that tell a table's rows apart. A view has none."""
    columns = query(
        "SELECT c.name, c.pk, t.wr FROM pragma_table_list(?1) AS t, pragma_table_xinfo(?1) AS c "
        "WHERE t.type = 'table'",
        [table],
    ).rows
    key = ['"' + name.replace('"', '""') + '"' for name, pk, no_rowid in columns if pk and no_rowid]
    taken = {folded(name) for name, _, _ in columns}
    return key or [name for name in _ROWID_NAMES if columns and name not in taken][:1]


def _in_lots(rows: Iterable[list[Any]]) -> Iterator[list[Any]]:
    """Yield the values of as many rows at a time as one request should carry."""
    values: list[Any] = []
    size = 0
    for row in rows:
        values += row
        size += sum(len(value) for value in row if isinstance(value, str | bytes))
        if len(values) >= _VALUES_PER_UPDATE or size >= BATCH_CHARACTERS:
            yield values
            values, size = [], 0
    if values:
        yield values
