"""Checks the limit on how deeply a stored value is nested, without parsing it."""

import re
from itertools import accumulate

from msgspec import Raw

from quorlite.protocol.errors import TooLarge
from quorlite.protocol.limits import Limits

_ESCAPE = re.compile(rb"\\.")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_STEP = [(byte in b"[{") - (byte in b"]}") for byte in range(256)]


def check_depth(value: Raw | bytes, allowed: Limits) -> None:
    # An oversized value is about to be refused, and need not be looked through first.
    if 2 * allowed.json_depth < len(value) <= allowed.value_bytes:
        text = bytes(value)
        if text.count(b"[") + text.count(b"{") > allowed.json_depth:
            structure = _ESCAPE.sub(b"", text).translate(None, _NOT_STRUCTURE)
            brackets = b"".join(structure.split(b'"')[::2])
            if max(accumulate(map(_STEP.__getitem__, brackets)), default=0) > allowed.json_depth:
                raise too_deep(allowed)


def too_deep(allowed: Limits) -> TooLarge:
    return TooLarge(f"A value may be nested {allowed.json_depth} deep (json_depth).", "json_depth")
