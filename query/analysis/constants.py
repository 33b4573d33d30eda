"""Recognises literals and parameters, and gives their values as a comparison would see them."""

from functools import cache

import apsw

from quorlite.nodes.sqlite import connect
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.parse.parameters import Parameters
from quorlite.query.parse.tokens import Kind, Tokens

SAFE_DIGITS = 18
_CONSTANTS = (Kind.NUMBER, Kind.STRING, Kind.BLOB, Kind.PARAMETER)


def is_constant(tokens: Tokens) -> bool:
    """Say whether an expression is a literal or a parameter.

    Such an expression has no affinity or collation, so a comparison uses the column's.
    """
    if len(tokens) == 2 and tokens[0].keyword in ("-", "+"):
        return tokens[1].kind is Kind.NUMBER
    return len(tokens) == 1 and (tokens[0].kind in _CONSTANTS or tokens[0].keyword == "NULL")


def value_of(constant: Tokens, parameters: Parameters, affinity: str = "BLOB") -> SqlValue:
    """Return a constant's value, converted as it would be to compare with this affinity."""
    token = constant[0]
    value: SqlValue
    if token.kind is Kind.PARAMETER:
        value = parameters.values[token.number - 1]
    elif token.kind is Kind.STRING:
        value = token.text[1:-1].replace("''", "'")
    elif token.text.isdigit() and len(token.text) <= SAFE_DIGITS:
        value = int(token.text)
    else:
        value = _ask_sqlite("SELECT " + " ".join(token.text for token in constant))
    if affinity == "TEXT" and isinstance(value, (int, float)):
        return _ask_sqlite(
            "REPLACE INTO conversions (id, text) VALUES (1, ?) RETURNING text", value
        )
    if affinity not in ("TEXT", "BLOB") and isinstance(value, str):
        return _ask_sqlite(
            "REPLACE INTO conversions (id, number) VALUES (1, ?) RETURNING number", value
        )
    return value


@cache
def _calculator() -> apsw.Connection:
    """Return a connection that converts values, so that the rules are SQLite's own."""
    connection = connect()
    connection.execute(
        "CREATE TABLE conversions (id INTEGER PRIMARY KEY, text TEXT, number NUMERIC)"
    )
    return connection


def _ask_sqlite(sql: str, *arguments: SqlValue) -> SqlValue:
    answer: SqlValue = _calculator().execute(sql, arguments).fetchall()[0][0]
    return answer
