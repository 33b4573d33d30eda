"""Converts Python's values to SQLite's and back, by the rules of `sqlite3`.

Adapters and converters are kept in `sqlite3`'s own registries. One that a program or a library
registers there would otherwise be passed over without a word.
"""

import math
import re
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import compress, count
from operator import itemgetter
from typing import Any

from quorlite._wire.answers import SqlResult
from quorlite._wire.requests import Op
from quorlite._wire.statements import parameter_names, sql_op
from quorlite._wire.streams import pages_of
from quorlite.dbapi._errors import ProgrammingError
from quorlite.dbapi._types import with_times_as_text
from quorlite.protocol.errors import SqlError
from quorlite.protocol.sql_values import SqlValue, from_json

Converter = Callable[[bytes], Any]
Column = tuple[str, type | None, None, None, None, None, None]

_MOST_PARAMETERS = 250_000
_INTEGERS = range(-(2**63), 2**63)
_TYPE_IN_NAME = re.compile(r"\[([^\[\]]*)\]")
_FIRST_WORD = re.compile(r"[^ (]*")


def bound(sql: str, params: Any) -> Op:
    """Return the op that runs a statement with these parameters, adapted."""
    if params is None:
        return sql_op(sql)
    if isinstance(params, Mapping):
        # Only those that the statement names are sent, since the others may be of any type.
        return sql_op(sql, {name: _adapted(_named(params, name)) for name in parameter_names(sql)})
    if not (hasattr(params, "__getitem__") and hasattr(params, "__len__")):
        raise ProgrammingError("parameters are of unsupported type")
    # Libraries split a batch when they get SQLite's error, and the nodes might give another first.
    if len(params) > _MOST_PARAMETERS:
        raise SqlError("too many SQL variables")
    return sql_op(sql, [_adapted(params[place]) for place in range(len(params))])


def _named(params: Mapping[str, Any], name: str) -> Any:
    try:
        return params[name]
    except LookupError:
        raise ProgrammingError(
            f"You did not supply a value for binding parameter :{name}."
        ) from None


def _adapted(value: Any) -> Any:
    value = sqlite3.adapt(value, sqlite3.PrepareProtocol, value)
    if isinstance(value, str):
        value.encode()  # A lone surrogate raises UnicodeEncodeError.
        return value
    if isinstance(value, int):
        if int(value) not in _INTEGERS:
            raise OverflowError("Python int too large to convert to SQLite INTEGER")
        return value
    # NumPy's numbers are buffers too, of no dimension, and are not meant as blobs.
    if not isinstance(value, float | None) and getattr(value, "ndim", None) != 0:
        with suppress(TypeError):
            return memoryview(value)
    return with_times_as_text(value)


def as_sql_value(result: Any) -> SqlValue:
    """Check what a program's function has returned. As in `sqlite3`, no adapter applies."""
    if isinstance(result, int) and int(result) not in _INTEGERS:
        raise OverflowError("Python int too large to convert to SQLite INTEGER")
    return result if isinstance(result, int | float | str | None) else bytes(memoryview(result))


def converters_for(result: SqlResult, detect_types: int) -> list[Converter | None]:
    """Choose each column's converter, by the type in its name or else by its declared one."""
    converters: list[Converter | None] = [None] * len(result.columns)
    if detect_types & sqlite3.PARSE_DECLTYPES:
        converters = [
            _registered(_FIRST_WORD.findall(name or "")) for name in result.declared_types
        ]
    if detect_types & sqlite3.PARSE_COLNAMES:
        converters = [
            _registered(_TYPE_IN_NAME.findall(name)) or declared
            for name, declared in zip(result.columns, converters, strict=True)
        ]
    return converters


def _registered(type_names: list[str]) -> Converter | None:
    return sqlite3.converters.get(type_names[0].upper()) if type_names else None


def described(result: SqlResult, typed: Sequence[bool], detect_types: int) -> tuple[Column, ...]:
    """Return a cursor's `description` of a result, with type codes for the `typed` columns."""

    def shown(name: str) -> str:
        if detect_types & sqlite3.PARSE_COLNAMES and "[" in name:
            return name.partition("[")[0].removesuffix(" ")
        return name

    types: list[set[type]] = [set() for _ in typed]
    for page in pages_of(result) if any(typed) else ():
        for place in compress(count(), typed):
            types[place].update(map(type, map(itemgetter(place), page)))

    def type_code(found: set[type]) -> type | None:
        # polars casts a column to its code, which would cut 2.5 short if it came after a 1.
        found.discard(type(None))
        return found.pop() if len(found) == 1 else None

    return tuple(
        (shown(name), type_code(found), None, None, None, None, None)
        for name, found in zip(result.columns, types, strict=True)
    )


def converted(value: Any, converter: Converter | None, text_factory: Converter) -> Any:
    """Return a value of a result as the program has asked to have it."""
    if converter:
        # An empty text or blob is None to `sqlite3` too, so converters do not expect one.
        encoded = value if value is None or isinstance(value, bytes) else _as_text(value).encode()
        return converter(encoded) if encoded else None
    if isinstance(value, str) and text_factory is not str:
        return text_factory(value.encode())
    return value


def literal(parameter: Any) -> str:
    """Write a parameter of an op as SQL."""
    value = from_json(parameter)
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    if isinstance(value, bytes):
        return f"x'{value.hex()}'"
    return "NULL" if value is None else _as_text(value)


def _as_text(value: int | float | str) -> str:
    """Spell a number as SQLite does."""
    if not isinstance(value, float):
        return str(value)
    if math.isinf(value):
        return "Inf" if value > 0 else "-Inf"
    return repr(value) if "." in repr(value) else repr(value).replace("e", ".0e")
