"""From the bytes of a request to its models. Values stay the JSON text that was sent."""

import asyncio
from typing import Any, TypeVar
from urllib.parse import parse_qsl, unquote_to_bytes

import msgspec
from msgspec import Raw
from pydantic import TypeAdapter, ValidationError

from quorlite.protocol import limits
from quorlite.protocol.errors import BadRequest, TooLarge
from quorlite.protocol.json_depth import check_depth, too_deep
from quorlite.protocol.limits import Limits
from quorlite.protocol.operations import RAW_FIELDS, Model, Operation
from quorlite.server.validation import describe

Parsed = TypeVar("Parsed", bound=Model)

_NULL = Raw(b"null")
# A transaction may name a key many times, as in a check and a put, but not without end.
OPS_PER_ROW = 4

_operation: TypeAdapter[Operation] = TypeAdapter(Operation)
_fields = msgspec.json.Decoder(dict[str, Raw])
_list = msgspec.json.Decoder(list[Raw])
_scalar = msgspec.json.Decoder(str | int | float | bool | None)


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
        raw = _fields.decode(_compact(body.strip() or b"{}", allowed))
        fields: dict[str, Any] = {}
        ops: list[Operation] = []
        for place, value in raw.items():
            if place == "params":
                fields[place] = None if value == _NULL else value
            else:
                fields[place] = [] if place == "ops" else _scalar.decode(value)
        place = ""
        parsed = model.model_validate(fields)
        place = "ops"
        texts = _list.decode(raw.get("ops", b"[]"))
        if len(texts) > OPS_PER_ROW * allowed.transaction_rows:
            raise TooLarge(
                f"A request may have {OPS_PER_ROW} operations for each of the "
                f"{allowed.transaction_rows:,} rows of a transaction (transaction_rows); split it."
            )
        for number, text in enumerate(texts):
            place = f"ops.{number}"
            ops.append(_parse_operation(text, allowed))
            if len(ops) % limits.SLICE_ROWS == 0:
                await asyncio.sleep(0)
    except msgspec.ValidationError as failure:
        where = f" at `{place[:60]}`" if place else ""
        raise BadRequest(f"The body is wrong{where}: {failure}.") from None
    except ValidationError as failure:
        raise BadRequest(f"The body is wrong: {describe(failure, place)}.") from None
    return parsed.model_copy(update={"ops": ops}) if ops else parsed


def _parse_operation(text: Raw, allowed: Limits) -> Operation:
    fields: dict[str, Any] = {}
    raw = _fields.decode(text)
    for name, value in raw.items():
        if name not in RAW_FIELDS:
            fields[name] = _scalar.decode(value)
        elif name == "value" or value != _NULL:
            fields[name] = _shallow(value, allowed)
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
