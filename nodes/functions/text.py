"""Implements the functions of text: padding, repeating, reversing, hashes and soundex."""

import hashlib
from itertools import groupby

from quorlite.nodes.functions.arguments import as_integer, as_text
from quorlite.protocol.sql_values import SqlValue

# This is fixed, and no setting, since every replica must refuse the same values of an index.
MOST_CHARACTERS = 10_000_000

_SOUNDS = {
    letter: str(digit)
    for digit, letters in enumerate((b"BFPV", b"CGJKQSXZ", b"DT", b"L", b"MN", b"R"), 1)
    for letter in letters + letters.lower()
}


def lpad(value: SqlValue, length: SqlValue, fill: SqlValue) -> str:
    text = as_text(value)[: as_integer(length)]
    return _padding(text, length, fill) + text


def rpad(value: SqlValue, length: SqlValue, fill: SqlValue) -> str:
    text = as_text(value)[: as_integer(length)]
    return text + _padding(text, length, fill)


def _padding(text: str, length: SqlValue, fill: SqlValue) -> str:
    missing, pattern = as_integer(length) - len(text), as_text(fill)
    if missing <= 0 or not pattern:
        return ""
    _check_length(len(text) + missing)
    return (pattern * (missing // len(pattern) + 1))[:missing]


def repeat(value: SqlValue, count: SqlValue) -> str:
    text, times = as_text(value), as_integer(count)
    _check_length(len(text) * times)
    return text * times


def _check_length(characters: int) -> None:
    if characters > MOST_CHARACTERS:
        raise ValueError(f"the result would have over {MOST_CHARACTERS:,} characters")


def reverse(value: SqlValue) -> str | bytes:
    return value[::-1] if isinstance(value, bytes) else as_text(value)[::-1]


def digest(algorithm: str, value: SqlValue) -> str:
    """Give in hexadecimal the hash of a blob, or of text as UTF-8."""
    content = value if isinstance(value, bytes) else as_text(value).encode()
    return hashlib.new(algorithm, content, usedforsecurity=False).hexdigest()


def soundex(value: SqlValue) -> str:
    """Give what the `soundex` of other SQLite builds gives, which reads bytes as 7-bit ASCII."""
    if isinstance(value, float):
        # Only the letters of a real's text matter: those of Inf, or the e of an exponent.
        value = f"{value:.15g}"
    text = (value if isinstance(value, bytes) else str(value or "").encode()).partition(b"\0")[0]
    start = next((at for at in range(len(text)) if text[at : at + 1].isalpha()), None)
    if start is None:
        return "?000"
    sounds = [sound for sound, _ in groupby(_SOUNDS.get(byte & 0x7F, "") for byte in text[start:])]
    return (chr(text[start]).upper() + "".join(sounds[1:]) + "000")[:4]
