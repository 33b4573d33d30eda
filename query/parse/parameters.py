"""Checks a request's `params` against its statement, and puts them in order."""

from collections.abc import Callable
from typing import Annotated, Any

import msgspec

from quorlite.protocol.errors import BadRequest
from quorlite.protocol.sql_values import SqlValue, from_json
from quorlite.query.parse.statement import Statement

# With a hook, a number too large for a float is infinity, as it is to SQLite.
_decode = msgspec.json.Decoder(float_hook=float).decode
# Most values need no conversion, and this checks them as it reads them.
_Integer = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_Plain = _Integer | float | str | None
_decode_plain: Callable[[msgspec.Raw], Any] = msgspec.json.Decoder(
    list[_Plain] | dict[str, _Plain]
).decode


class Parameters(msgspec.Struct, frozen=True):
    """Holds the values of a statement's parameters for one run."""

    # The values are in the order of the parameters' numbers.
    values: list[SqlValue]
    # This caches each table reference's access path, since both locking and running ask for it.
    lookups: dict[object, Any] = {}

    def named_by_place(self, places: set[int]) -> dict[str, SqlValue]:
        """Return these parameters under the names that rewritten SQL gives them, such as `p1`."""
        return {f"p{place}": self.values[place - 1] for place in sorted(places)}


def bind(statement: Statement, params: msgspec.Raw | None) -> Parameters:
    """Decode `params`, a JSON list or object, and refuse it unless it fits the statement."""
    try:
        given, is_plain = [] if params is None else _decode_plain(params), True
    except msgspec.DecodeError:
        assert params is not None
        given, is_plain = _decoded(params), False
    names = statement.parameters
    if isinstance(given, dict):
        given = _by_place(names, given)
    if not isinstance(given, list):
        raise BadRequest("`params` must be a list or an object.")
    if len(given) != len(names):
        raise BadRequest(
            f"The statement has {len(names):,} parameters, and was given {len(given):,}."
        )
    if is_plain:
        return Parameters(given)
    values: list[SqlValue] = []
    try:
        for value in given:
            values.append(from_json(value))
    except ValueError as failure:
        raise BadRequest(f"Parameter {names[len(values)] or len(values) + 1} {failure}.") from None
    return Parameters(values)


def _decoded(params: msgspec.Raw) -> Any:
    try:
        return _decode(params)
    except msgspec.DecodeError as failure:
        raise BadRequest(f"`params` is wrong: {failure}.") from None


def _by_place(names: list[str | None], given: dict[str, Any]) -> list[Any]:
    values = []
    for name in names:
        if name is None:
            raise BadRequest("The statement has `?` parameters, so `params` must be a list.")
        if name[1:] not in given and name not in given:
            raise BadRequest(f"`params` has no value for {name[:60]}.")
        values.append(given[name if name in given else name[1:]])
    return values
