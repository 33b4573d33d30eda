"""Builds the op that runs a SQL statement, with its parameters."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from numbers import Integral
from typing import Any

from quorlite._wire.values import utf8
from quorlite.protocol.errors import BadRequest
from quorlite.protocol.sql_lexer import parameters_in, replace_parameters
from quorlite.protocol.sql_values import to_json

Params = Sequence[Any] | Mapping[str, Any]


def sql_op(sql: str, params: Params | None = None, strategy: str | None = None) -> dict[str, Any]:
    """Return the op that runs a statement, or raise `BadRequest` if it cannot be sent."""
    if not isinstance(sql, str):
        raise BadRequest(f"A statement must be a str, not {type(sql).__name__}.")
    utf8(sql)
    op: dict[str, Any] = {"op": "sql", "sql": sql}
    if isinstance(params, Mapping):
        op["params"] = {name: _parameter(name, value) for name, value in params.items()}
    elif isinstance(params, Sequence) and not isinstance(params, str | bytes | bytearray):
        op["params"] = [
            # Most values go as they are, and a call for each would slow a large INSERT down.
            value
            if (kind := type(value)) is int
            or (kind is str and value.isascii())
            or (kind is float and math.isfinite(value))
            else _parameter(place, value)
            for place, value in enumerate(params, 1)
        ]
    elif params is not None:
        raise BadRequest(f"params must be a list, a tuple or a dict, not {type(params).__name__}.")
    if strategy is not None:
        op["strategy"] = strategy
    return op


@lru_cache(maxsize=1)
def parameter_names(sql: str) -> tuple[str, ...]:
    """Return the named parameters of a statement, without their `:`, `@` or `$`."""
    return tuple(spelling[1:] for _, spelling, _ in parameters_in(sql) if spelling[0] != "?")


def with_parameters(sql: str, params: Params, spell: Callable[[Any], str]) -> str:
    """Write the parameters into the text, for people to read. One with no value stays as it is."""
    given = params if isinstance(params, Mapping) else dict(enumerate(params, 1))

    def filled(spelling: str, number: int) -> str:
        key: Any = spelling[1:] if given is params else number
        return spell(given[key]) if key in given else spelling

    return replace_parameters(sql, filled)


def _parameter(name: object, value: object) -> Any:
    match value:
        case None:
            return None
        case str():
            utf8(value)
            return value
        case float():
            return None if math.isnan(value) else to_json(value)  # SQLite binds NaN as NULL.
        case int() | Integral():
            return int(value)
        case bytes() | bytearray() | memoryview():
            return to_json(bytes(value))
    raise BadRequest(
        f"Parameter {name} is a {type(value).__name__}, which SQLite has no type for. "
        "Convert it to an int, float, str, bytes or None."
    )
