"""Reads the headers that change what a request does: its conditions and its idempotency key."""

import re
from collections.abc import Container
from typing import NamedTuple

from aiohttp import hdrs, web

from quorlite.coordinator.preconditions import EveryVersion, Precondition
from quorlite.coordinator.write_set import PENDING
from quorlite.protocol.errors import BadRequest

MAX_IDEMPOTENCY_KEY = 255

_TAG = re.compile(r'(W/)?"([^\x00-\x20"\x7f]*+)"')
_TAGS = re.compile(rf"[ \t,]*+(?:{_TAG.pattern}[ \t]*+(?:,[ \t,]*+|\Z))*")
_VERSION = re.compile(r"[1-9][0-9]{0,18}")
# A string of RFC 8941, which is how the header's own specification writes a key.
_QUOTED = re.compile(r'"((?:[^"\\]|\\["\\])*)"')


class Conditions(NamedTuple):
    """Holds the text of a request's conditional headers."""

    match: str | None
    none_match: str | None
    # A key has no date to compare, and If-Match takes precedence over one anyway.
    dated: bool

    def on(self, key: str) -> Precondition:
        return Precondition(
            key,
            _versions("If-Match", self.match, weak_too=False),
            _versions("If-None-Match", self.none_match, weak_too=True),
        )


def conditions_of(request: web.BaseRequest) -> Conditions | None:
    headers = request.headers
    if hdrs.CONTENT_RANGE in headers:
        raise BadRequest("A value is written whole, with no Content-Range. Nothing was written.")
    dated = hdrs.IF_UNMODIFIED_SINCE in headers
    if not (dated or hdrs.IF_MATCH in headers or hdrs.IF_NONE_MATCH in headers):
        return None
    match, none_match = (
        ", ".join(headers.getall(name)) if name in headers else None
        for name in (hdrs.IF_MATCH, hdrs.IF_NONE_MATCH)
    )
    return Conditions(match, none_match, dated and match is None)


def idempotency_key_in(text: str) -> str:
    """Give the key that a header names, which is the same with quotes and without."""
    if text.startswith('"') and (quoted := _QUOTED.fullmatch(text)):
        text = re.sub(r"\\(.)", r"\1", quoted[1])
    if not (0 < len(text) <= MAX_IDEMPOTENCY_KEY and text.isascii()):
        raise BadRequest(f"An Idempotency-Key is 1 to {MAX_IDEMPOTENCY_KEY} ASCII characters.")
    return text


def _versions(header: str, text: str | None, weak_too: bool) -> Container[int] | None:
    """Give the versions that a list of entity tags names. Any other tag matches no key."""
    if text is None:
        return None
    if text.strip() == "*":
        return EveryVersion()
    if not _TAGS.fullmatch(text):
        raise BadRequest(f'{header} takes * or a list of versions in quotes, as in "17", "18".')
    tags = [tag for weak, tag in _TAG.findall(text) if weak_too or not weak]
    # In a convoy, a key that an earlier member has written shows as PENDING.
    return {int(tag) for tag in tags if _VERSION.fullmatch(tag)} - {PENDING}
