"""Recognises literals and parameters, and gives their values as a comparison would see them."""

from quorlite.nodes.computations import compute, evaluate
from quorlite.protocol.items import Computation
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.parse.parameters import Parameters
from quorlite.query.parse.tokens import Kind, Tokens

SAFE_DIGITS = 18
_CONSTANTS = (Kind.NUMBER, Kind.STRING, Kind.BLOB, Kind.PARAMETER)
_TO_TEXT, _TO_NUMBER = (
    Computation((0,), "t", f"CREATE TABLE t (value {affinity})", "value")
    for affinity in ("TEXT", "NUMERIC")
)


def is_constant(tokens: Tokens) -> bool:
    """Say whether an expression is a literal or a parameter.

    Such an expression has no affinity or collation, so a comparison uses the column's.
    """
    if len(tokens) == 2 and tokens[0].keyword in ("-", "+"):
        return tokens[1].kind is Kind.NUMBER
    return len(tokens) == 1 and (tokens[0].kind in _CONSTANTS or tokens[0].keyword == "NULL")


def value_of(constant: Tokens, parameters: Parameters, affinity: str = "BLOB") -> SqlValue:
    """Return a constant's value, converted as it would be to compare with this affinity."""
    if constant[0].kind is Kind.PARAMETER:
        return compared_as(parameters.values[constant[0].number - 1], affinity)
    return compared_as(literal_value(constant), affinity)


def literal_value(literal: Tokens) -> SqlValue:
    token = literal[0]
    if token.kind is Kind.STRING:
        return token.text[1:-1].replace("''", "'")
    if token.text.isdigit() and len(token.text) <= SAFE_DIGITS:
        return int(token.text)
    return evaluate(" ".join(token.text for token in literal))


def compared_as(value: SqlValue, affinity: str) -> SqlValue:
    """Return a value as SQLite converts it to compare it with a column of this affinity."""
    if affinity == "TEXT" and isinstance(value, (int, float)):
        conversion = _TO_TEXT
    elif affinity not in ("TEXT", "BLOB") and isinstance(value, str):
        conversion = _TO_NUMBER
    else:
        return value
    return compute(conversion, (value,))
