"""Converts SQLite's values to and from JSON, which has neither blobs nor infinities."""

import base64
import math
from typing import Any

SqlValue = int | float | str | bytes | None

_INFINITIES = {"Infinity": math.inf, "-Infinity": -math.inf}


def to_json(value: SqlValue) -> Any:
    if isinstance(value, bytes):
        return {"$base64": base64.b64encode(value).decode()}
    if isinstance(value, float) and math.isinf(value):
        return {"$real": "Infinity" if value > 0 else "-Infinity"}
    return value


def from_json(value: Any) -> SqlValue:
    """Convert a JSON value to SQLite's, or raise `ValueError` with the end of a sentence."""
    if isinstance(value, int):
        if not -(2**63) <= value < 2**63:
            raise ValueError("does not fit SQLite's 64-bit integers")
        return int(value)
    if value is None or isinstance(value, str | float):
        return value
    match value:
        case {"$base64": str(text), **others} if not others:
            try:
                return base64.b64decode(text, validate=True)
            except ValueError:
                raise ValueError("is not valid base64") from None
        case {"$real": str(name), **others} if not others and name in _INFINITIES:
            return _INFINITIES[name]
    raise ValueError('is a list or an object; send JSON as text, and a blob as {"$base64": ...}')
