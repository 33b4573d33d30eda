"""Parses the bytes of a request into its models. Values stay the JSON text that was sent."""

import asyncio
import re
from typing import Any, Literal, TypeVar, get_args
from urllib.parse import parse_qsl, unquote_to_bytes

import msgspec
from msgspec import Raw
from pydantic import TypeAdapter, ValidationError

from quorlite.protocol import api, limits
from quorlite.protocol.errors import BadRequest, TooLarge
from quorlite.protocol.json_depth import check_depth, too_deep
from quorlite.protocol.limits import Limits
from quorlite.protocol.operations import RAW_FIELDS, KeyOperation, Model, Operation, Sql
from quorlite.server.config.validation import describe

Parsed = TypeVar("Parsed", bound=Model)

_NULL = Raw(b"null")
# A transaction may name a key many times, as in a check and a put, but not without end.
OPS_PER_ROW = 4
# Decoding can take a hundred times the text in memory, so more than this is checked beforehand.
SMALL_BYTES = 4 * limits.KIB
QUERY_OPTIONS = 20

_operation: TypeAdapter[Operation] = TypeAdapter(Operation)
_fields = msgspec.json.Decoder(dict[str, Raw])
_list = msgspec.json.Decoder(list[Raw])
_scalar = msgspec.json.Decoder(str | int | float | bool | None)
_Setting = str | int | float | bool | list[str] | dict[str, str] | None
_flat_object = msgspec.json.Decoder(dict[str, _Setting] | None)

_OPERATIONS = get_args(KeyOperation | Sql)
_FIELD_NAMES = sorted(
    {name for model in (*_OPERATIONS, api.Begin, api.Commit) for name in model.model_fields}
)
_KnownFields = msgspec.defstruct(
    "KnownFields", [(name, Raw, None) for name in _FIELD_NAMES], forbid_unknown_fields=True
)
_OP_NAME: Any = Literal[tuple(model.model_fields["op"].annotation for model in _OPERATIONS)]
_OpName = msgspec.defstruct("OpName", [("op", _OP_NAME)], gc=False)
_known_fields = msgspec.json.Decoder(_KnownFields)
_op_names = msgspec.json.Decoder(list[_OpName])  # type: ignore[valid-type]
# Outside strings, every value in a list or an object follows a comma or an opening bracket.
_TOO_MANY_VALUES = re.compile(
    rb'(?:(?:[^",[{]++|"(?:[^"\\]++|\\.)*+")*+[,[{]){%d}+' % (limits.SQL_TOKENS + 1)
)


def percent_decoded(text: str) -> str:
    if text.isascii() and "%" not in text:
        return text
    try:
        return unquote_to_bytes(text.encode(errors="surrogateescape")).decode()
    except UnicodeDecodeError:
        raise BadRequest("The URL is not UTF-8 once it is percent-decoded.") from None


def parse_query(text: str, model: type[Parsed]) -> Parsed:
    # Latin-1 carries the bytes through unchanged, for UTF-8 to be decoded strictly.
    raw = text.encode(errors="surrogateescape").decode("latin-1")
    if raw.count("&") >= QUERY_OPTIONS:
        raise BadRequest("The query has more options than any route takes.")
    fields: dict[str, str] = {}
    try:
        for pair in parse_qsl(raw, keep_blank_values=True, encoding="latin-1"):
            name, value = (part.encode("latin-1").decode() for part in pair)
            if name in fields:
                raise BadRequest(f"The option `{name[:60]}` is given twice.")
            fields[name] = value
        return model.model_validate(fields)
    except UnicodeDecodeError:
        raise BadRequest("The query is not UTF-8 once it is percent-decoded.") from None
    except ValidationError as failure:
        raise BadRequest(f"The query is wrong: {describe(failure)}.") from None


def parse_value(body: bytes, allowed: Limits) -> Raw:
    return _shallow(Raw(_compact(body, allowed)), allowed)


async def parse_body(body: bytes, model: type[Parsed], allowed: Limits) -> Parsed:
    place = ""
    try:
        raw = _fields_of(_compact(body.strip() or b"{}", allowed))
        fields: dict[str, Any] = {}
        ops: list[Operation] = []
        for place, value in raw.items():
            if place == "params":
                fields[place] = None if value == _NULL else _parameters(value)
            else:
                fields[place] = [] if place == "ops" else _plain(place, value)
        place = ""
        parsed = model.model_validate(fields)
        place = "ops"
        sliced_bytes = 0
        for number, text in enumerate(_operation_texts(raw.get("ops", Raw(b"[]")), allowed)):
            place = f"ops.{number}"
            ops.append(_parse_operation(text, allowed))
            sliced_bytes += len(text)
            if len(ops) % limits.SLICE_ROWS == 0 or sliced_bytes > limits.SLICE_BYTES:
                sliced_bytes = 0
                await asyncio.sleep(0)
    except msgspec.ValidationError as failure:
        where = f" at `{place[:60]}`" if place else ""
        raise BadRequest(f"The body is wrong{where}: {str(failure)[:300]}.") from None
    except ValidationError as failure:
        raise BadRequest(f"The body is wrong: {describe(failure, place)}.") from None
    if ops:
        # The list is the model's own, and a copy of the model would cost more than parsing did.
        vars(parsed)["ops"].extend(ops)
    return parsed


def _plain(name: str, text: Raw) -> object:
    """Decode a field that is not kept as text. Only these two may be more than a scalar."""
    if name not in ("settings", "counters"):
        return _scalar.decode(text)
    if len(text) > SMALL_BYTES:
        raise BadRequest(f"The body is wrong: `{name}` is longer than all its fields could be.")
    return _flat_object.decode(text)


def _fields_of(text: bytes | Raw) -> dict[str, Raw]:
    if len(text) > SMALL_BYTES:
        _known_fields.decode(text)
    return _fields.decode(text)


def _operation_texts(text: Raw, allowed: Limits) -> list[Raw]:
    most = OPS_PER_ROW * allowed.transaction_rows
    if bytes(text).count(b",") >= most and len(_op_names.decode(text)) > most:
        raise TooLarge(
            f"A request may have {OPS_PER_ROW} operations for each of the "
            f"{allowed.transaction_rows:,} rows of a transaction (transaction_rows); split it.",
            "transaction_rows",
        )
    return _list.decode(text)


def _parameters(text: Raw) -> Raw:
    if len(text) > limits.SQL_TOKENS and _TOO_MANY_VALUES.match(bytes(text)):
        raise TooLarge(f"`params` may have {limits.SQL_TOKENS:,} values; split the statement.")
    return text


def _parse_operation(text: Raw, allowed: Limits) -> Operation:
    fields: dict[str, Any] = {}
    raw = _fields_of(text)
    for name, value in raw.items():
        if name not in RAW_FIELDS:
            fields[name] = _plain(name, value)
        elif name == "value" or value != _NULL:
            fields[name] = _shallow(_parameters(value) if name == "params" else value, allowed)
    return _operation.validate_python(fields)


def _compact(body: bytes, allowed: Limits) -> bytes:
    """Check that the body is JSON, and drop its white space."""
    try:
        return msgspec.json.format(body.decode("utf-8-sig").encode(), indent=-1)
    except UnicodeDecodeError:
        raise BadRequest("The body is not UTF-8.") from None
    except RecursionError:
        raise too_deep(allowed) from None
    except msgspec.DecodeError as failure:
        raise BadRequest(
            f'The body must be JSON, so text needs its quotes, as in "hello". {failure}.'
        ) from None


def _shallow(value: Raw, allowed: Limits) -> Raw:
    check_depth(value, allowed)
    return value
