"""Converts Python values to JSON text and back, and refuses any that would not come back equal.

Bytes are stored as an object with one member, `BYTES_TAG`, that has their base64. A dict whose only
name is that tag, with any number of dollar signs, is stored with one more, and so stays a dict.
"""

import base64
import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any

import msgspec

from quorlite.protocol.errors import BadRequest

Number = int | float | Decimal

BYTES_TAG = "$quorlite_bytes"
_LIKE_THE_TAG = re.compile(r"\$+quorlite_bytes")

_quoted = json.encoder.encode_basestring
_scalars_to_text = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":")
).encode
_SCALARS = frozenset({str, int, float, bool, type(None)})
_FEW_ITEMS = 8
_check_syntax = msgspec.json.Decoder(msgspec.Raw).decode


@dataclass(frozen=True)
class RawJSON:
    """Wraps a value that is already JSON text, so that it is sent exactly as written."""

    text: str


def encode(value: object) -> bytes:
    try:
        return utf8(_to_text(value))
    except RecursionError:
        raise BadRequest("The value is nested too deeply, or contains itself.") from None


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise BadRequest(
            f"The lone surrogate {text[error.start]!r} is not Unicode text and cannot be stored."
        ) from None


def _to_text(value: object) -> str:
    match value:
        case str():
            return _quoted(value)
        case None:
            return "null"
        case bool():
            return "true" if value else "false"
        case int():
            # str() refuses an int of more than 4,300 digits.
            return int.__repr__(value) if value.bit_length() < 64 else str(Decimal(value))
        case float() if math.isfinite(value):
            # A subclass, such as NumPy's, has a repr that is not a number.
            return float.__repr__(value)
        case Decimal() if value.is_finite():
            return str(value)
        case float() | Decimal():
            raise BadRequest(f"JSON has no number {value}. Store None or a string instead.")
        case bytes() | bytearray() | memoryview():
            return f'{{"{BYTES_TAG}":"{base64.b64encode(bytes(value)).decode()}"}}'
        case dict():
            return _object_text(value)
        case list():
            if len(value) > _FEW_ITEMS and _SCALARS.issuperset(map(type, value)):
                # A number that this refuses is written or explained below.
                with suppress(ValueError):
                    return _scalars_to_text(value)
            return "[" + ",".join(map(_to_text, value)) + "]"
        case RawJSON():
            return _checked(value.text)
    raise BadRequest(
        f"JSON cannot hold a value of type {type(value).__name__} unchanged. "
        "Convert it to a dict, list, str, bytes, number, bool or None."
    )


def _is_like_bytes(members: dict[Any, Any]) -> bool:
    name = next(iter(members)) if len(members) == 1 else None
    return isinstance(name, str) and _LIKE_THE_TAG.fullmatch(name) is not None


def _untagged(members: dict[str, Any]) -> Any:
    if not _is_like_bytes(members):
        return members
    [(name, item)] = members.items()
    if name != BYTES_TAG:
        return {name[1:]: item}
    # Another client may have put anything under the tag, and that is given as it is.
    with suppress(ValueError):
        return base64.b64decode(item, validate=True) if isinstance(item, str) else members
    return members


def _object_text(value: dict[Any, Any]) -> str:
    escape = "$" if len(value) == 1 and _is_like_bytes(value) else ""
    members = []
    for name, item in value.items():
        if not isinstance(name, str):
            raise BadRequest(f"The keys of a dict must be strings, and {name!r} is not one.")
        members.append(f"{_quoted(escape + name)}:{_to_text(item)}")
    return "{" + ",".join(members) + "}"


def _checked(text: object) -> str:
    """Return the text of a `RawJSON`, once it is known to be exactly one JSON value.

    Unchecked, text such as `1}, {"op": "delete", ...` would add ops to the request.
    """
    if not isinstance(text, str):
        raise BadRequest(f"RawJSON takes a str, not {type(text).__name__}.")
    try:
        _check_syntax(utf8(text))
    except msgspec.DecodeError as error:
        raise BadRequest(f"The text is not one JSON value: {error}.") from None
    return text


def _exact_real(text: str) -> float | Decimal | RawJSON:
    """Parse a number with a fraction or an exponent as the plainest type that loses no digit."""
    nearest = float(text)
    if repr(nearest) == text:
        return nearest
    try:
        exact = Decimal(text)
    except InvalidOperation:  # The exponent has more than 18 digits.
        return RawJSON(text)
    return nearest if Decimal(repr(nearest)) == exact else exact


def _exact_integer(text: str) -> int | Decimal:
    try:
        return int(text)
    except ValueError:  # Past the interpreter's limit on digits.
        return Decimal(text)


_decoder = json.JSONDecoder(parse_float=_exact_real, parse_int=_exact_integer)
_tag_decoder = json.JSONDecoder(
    parse_float=_exact_real, parse_int=_exact_integer, object_hook=_untagged
)


def decode(text: str) -> Any:
    """Parse text that is known to be one JSON value, keeping its numbers exact."""
    if text.startswith('"') and "\\" not in text:
        return text[1:-1]
    return (_tag_decoder if BYTES_TAG in text else _decoder).decode(text)
