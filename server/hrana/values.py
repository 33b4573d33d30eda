"""Converts values between Hrana's JSON and the engine's."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw

from quorlite.protocol.errors import BadRequest
from quorlite.protocol.sql_values import from_json, to_json
from quorlite.server.hrana.messages import (
    BlobValue,
    FloatValue,
    IntegerValue,
    NullValue,
    Stmt,
    TextValue,
    Value,
)

_INTEGER = re.compile(r"[-+]?[0-9]{1,30}")
# No value is a list, so a row ends at the first bracket that is outside a string.
_ROW = re.compile(rb'\[(?:[^"\]]++|"(?:[^"\\]++|\\.)*+")*+\]')
_NULL = NullValue()

_encode = msgspec.json.Encoder().encode
_decode_row = msgspec.json.Decoder(list[Any]).decode


def parameters_of(stmt: Stmt) -> Raw | None:
    """Return a statement's arguments as the engine's `params`, which checks them further."""
    if stmt.args and stmt.named_args:
        raise BadRequest("A statement takes either `args` or `named_args`, not both.")
    if stmt.named_args:
        return Raw(_encode({arg.name: _parameter(arg.value) for arg in stmt.named_args}))
    return Raw(_encode([_parameter(value) for value in stmt.args])) if stmt.args else None


def encoded_rows(rows: bytes | Raw) -> Iterator[Raw]:
    """Yield the engine's rows as Hrana writes them.

    They are decoded one at a time, since a result may prove too large long before its end.
    """
    for row in _ROW.finditer(bytes(rows), 1):
        yield Raw(_encode([_value(each) for each in _decode_row(row[0])]))


def _parameter(value: Value) -> Any:
    if isinstance(value, TextValue):
        return value.value
    if isinstance(value, IntegerValue):
        if not _INTEGER.fullmatch(value.value):
            raise BadRequest("The value of an `integer` must be its decimal digits, as a string.")
        return int(value.value)
    if isinstance(value, FloatValue):
        try:
            return to_json(float(bytes(value.value)))
        except ValueError:
            raise BadRequest("The value of a `float` must be a number.") from None
    if isinstance(value, BlobValue):
        return {"$base64": value.base64 + "=" * (-len(value.base64) % 4)}
    return None


def _value(value: Any) -> Value:
    if isinstance(value, str):
        return TextValue(value)
    if isinstance(value, int):
        return IntegerValue(str(value))
    if isinstance(value, float):
        return FloatValue(Raw(_encode(value)))
    if value is None:
        return _NULL
    if "$base64" in value:
        # libSQL's server writes no padding, so that is the form which every client reads.
        return BlobValue(value["$base64"].rstrip("="))
    infinity = from_json(value)
    assert isinstance(infinity, float)
    return FloatValue(Raw(b"1e999" if infinity > 0 else b"-1e999"))
