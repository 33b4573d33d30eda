"""Encodes SQL values as bytes that sort as the values do, and are equal when SQLite says so."""

import struct

from xxhash import xxh3_64_intdigest

from quorlite.protocol.sql_values import SqlValue

NULL = b"\x01"
_NUMBER, _TEXT, _BLOB = b"\x02", b"\x03", b"\x04"
_SIGN, _ALL_BITS = 1 << 63, (1 << 64) - 1
_NO_REMAINDER = 1 << 15
_LARGEST_EXACT = 2**53

_NUMBER_BYTES = 11
_INVERSE = bytes(reversed(range(256)))
_as_float = struct.Struct(">d").pack
_number = struct.Struct(">cQH").pack
_exact_number = struct.Struct(">cdH").pack


def encode(value: SqlValue, collation: str = "BINARY") -> bytes:
    """Encode a value for a key. No encoding starts another, so several can be joined."""
    if type(value) is int and 0 <= value <= _LARGEST_EXACT:
        # Most keys are such, and a change of sign is all that the rule below does to them.
        return _exact_number(_NUMBER, -float(value), _NO_REMAINDER)
    if isinstance(value, (int, float)):
        # Adding zero turns -0.0 into 0.0. The remainder is what a float loses of a large integer.
        nearest = value + 0.0
        bits = int.from_bytes(_as_float(nearest))
        remainder = 0 if nearest == value else int(value) - int(nearest)
        return _number(
            _NUMBER, bits ^ (_ALL_BITS if bits & _SIGN else _SIGN), _NO_REMAINDER + remainder
        )
    if value is None:
        return NULL
    if isinstance(value, bytes):
        return _BLOB + _terminated(value)
    text = value.encode(errors="surrogateescape")
    if collation == "NOCASE":
        # SQLite stops comparing at a NUL, and then goes by length.
        text = text.partition(b"\0")[0].lower().ljust(len(text), b"\0")
    elif collation == "RTRIM":
        text = text.rstrip(b" ")
    return _TEXT + _terminated(text)


def inverted(encoded: bytes) -> bytes:
    """Turn an encoding into one that sorts the other way, or back."""
    return encoded.translate(_INVERSE)


def decode_first(key: bytes) -> tuple[SqlValue, int]:
    """Return a value that has the encoding with which a key starts, and that encoding's length."""
    kind = key[:1]
    if kind == NULL:
        return None, 1
    if kind == _NUMBER:
        real = decode_real(key)
        whole = decode_integer(key) if real.is_integer() else None
        return whole if whole is not None and -(2**63) <= whole < 2**63 else real, _NUMBER_BYTES
    end = key.index(b"\0\0")
    content = key[1:end].replace(b"\0\xff", b"\0")
    return content.decode() if kind == _TEXT else content, end + 2


def _terminated(content: bytes) -> bytes:
    return content.replace(b"\0", b"\0\xff") + b"\0\0"


def decode_real(key: bytes) -> float:
    """Return the float that is nearest to the number at the start of a key."""
    bits = int.from_bytes(key[1:9])
    (nearest,) = struct.unpack(">d", (bits ^ (_SIGN if bits & _SIGN else _ALL_BITS)).to_bytes(8))
    return float(nearest)


def decode_integer(key: bytes) -> int:
    return int(decode_real(key)) + int.from_bytes(key[9:11]) - _NO_REMAINDER


def hash_of(value: SqlValue, collation: str) -> int:
    """Return the hash that would pick the shard of a row with this value as its shard key."""
    return xxh3_64_intdigest(encode(value, collation))
