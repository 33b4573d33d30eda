"""Builds the requests of the HTTP API, refusing what a URL or a header would mangle.

A user's text goes in the query or the body. A proxy may decode a path and resolve its dots.
"""

import re
import secrets
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from quorlite._wire.exchange import Request
from quorlite._wire.values import Number, encode, utf8
from quorlite.protocol.errors import BadRequest, TooLarge
from quorlite.protocol.statement_kinds import may_write

Op = Mapping[str, Any]

HEALTH = Request("GET", "/v1/health")
STATUS = Request("GET", "/v1/status")

# No cluster can be configured to take more. A far longer URL is cut off and not answered.
KEY_BYTES_CEILING = 64 * 1024
_HEADER_TEXT = re.compile(r"[!-~]([ -~]{0,1022}[!-~])?")
_NEEDS_NO_ESCAPES = re.compile(r"[A-Za-z0-9_.~/-]*")
_READING_OPS = ("get", "scan", "check")


def get(key: str, stale: bool, as_of: int | None) -> Request:
    target = _key_target(key)
    if stale or as_of is not None:
        consistency = "stale" if stale else None
        target += "&" + _options(consistency=consistency, as_of=whole_number("as_of", as_of))
    return Request("GET", target)


def changes(subject: Mapping[str, str], after: int | None, wait: float) -> Request:
    query = _options(**subject, after=whole_number("after", after), wait=f"{wait:.3f}")
    return Request("GET", "/v1/changes?" + query, wait_seconds=wait)


def write(
    method: str,
    key: str,
    body: bytes | None,
    if_version: int | None,
    idempotency_key: str | None,
    ttl: float | None = None,
    keep_ttl: bool = False,
    lease: str | None = None,
) -> Request:
    target = _key_target(key)
    if if_version is not None or ttl is not None or keep_ttl or lease is not None:
        target += "&" + _options(
            if_version=whole_number("if_version", if_version),
            ttl=None if ttl is None else str(ttl),
            keep_ttl="true" if keep_ttl else None,
            lease=lease,
        )
    return Request(method, target, body, _given_or_new(idempotency_key))


def scan_page(bounds: Mapping[str, str], limit: int, reverse: bool, cursor: str | None) -> Request:
    order = "true" if reverse else None
    query = _options(**bounds, limit=str(limit), reverse=order, cursor=cursor)
    return Request("GET", "/v1/kv?" + query)


def locate(key: str) -> Request:
    return Request("GET", "/v1/locate?" + _options(key=key))


def atomic(ops: Iterable[Op], idempotency_key: str | None, as_of: int | None = None) -> Request:
    ops = list(ops)
    # A key is itself a write, and would cost a read its lock-free snapshot.
    if idempotency_key is not None or any(map(writes, ops)):
        idempotency_key = _given_or_new(idempotency_key)
    return _with_ops("/v1/atomic", ops, idempotency_key, as_of)


def cancel(statement_id: str) -> Request:
    return Request("POST", "/v1/sql/cancel", encode({"id": statement_id}))


def progress(statement_id: str) -> Request:
    return Request("GET", "/v1/sql/progress?" + _options(id=statement_id))


def begin(read_only: bool, retry_of: str | None, as_of: int | None, deferred: bool) -> Request:
    body = present(read_only=read_only, retry_of=retry_of, as_of=as_of, deferred=deferred or None)
    return Request("POST", "/v1/txns", encode(body))


def run_ops(transaction_id: str, ops: Sequence[Op]) -> Request:
    return _with_ops(_transaction_path(transaction_id), ops, None)


def commit(transaction_id: str, has_writes: bool, stay_open: bool = False) -> Request:
    idempotency_key = _given_or_new(None) if has_writes else None
    body = encode(present(stay_open=stay_open or None))
    return Request("POST", _transaction_path(transaction_id) + "/commit", body, idempotency_key)


def rollback(transaction_id: str) -> Request:
    return Request("POST", _transaction_path(transaction_id) + "/rollback", b"{}")


def get_ops(keys: Iterable[str]) -> list[Op]:
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
        raise BadRequest(f"get_many() takes a list of keys, not {type(keys).__name__}.")
    return [{"op": "get", "key": key} for key in keys]


def put_op(
    key: str, value: Any, ttl: float | None, keep_ttl: bool = False, lease: str | None = None
) -> Op:
    options = present(ttl=ttl, keep_ttl=keep_ttl or None, lease=lease)
    return {"op": "put", "key": key, "value": value, **options}


def put_ops(
    values: Mapping[str, Any], ttl: float | None, keep_ttl: bool, lease: str | None
) -> list[Op]:
    if not isinstance(values, Mapping):
        raise BadRequest(
            f"put_many() takes a dict of keys and values, not {type(values).__name__}."
        )
    return [put_op(key, value, ttl, keep_ttl, lease) for key, value in values.items()]


def add_op(
    key: str, by: Number, lowest: Number | None, highest: Number | None, ttl: float | None
) -> Op:
    return {"op": "add", "key": key, "by": by, **present(min=lowest, max=highest, ttl=ttl)}


def delete_range_op(prefix: str | None, start: str | None, end: str | None) -> Op:
    bounds = present(prefix=prefix, start=start, end=end)
    if not bounds:
        raise BadRequest('Give a prefix, a start or an end. The prefix "" deletes every key.')
    return {"op": "delete_range", **bounds}


def writes(op: Op) -> bool:
    """Say whether an op may write."""
    if op.get("op") == "sql":
        return may_write(op.get("sql"))
    return op.get("op") not in _READING_OPS


def writes_a_key(op: Op) -> bool:
    return op.get("op") != "sql" and writes(op)


def present(**fields: Any) -> dict[str, Any]:
    """Return the fields that are not None."""
    return {name: value for name, value in fields.items() if value is not None}


def whole_number(name: str, number: int | None) -> str | None:
    """Check that an argument is None or a whole number, and return it as text for a URL."""
    if number is None:
        return None
    if type(number) is not int or number < 0:
        raise BadRequest(f"{name} must be a whole number, 0 or more, and {number!r} is not.")
    return str(number)


def _with_ops(
    target: str, ops: Sequence[Op], idempotency_key: str | None, as_of: int | None = None
) -> Request:
    """Build a request that runs ops, and give its SQL an id by which it can be cancelled."""
    statement_id = None
    if any(op.get("op") == "sql" for op in ops):
        # A repeat must be the same request, so a write's id cannot be drawn afresh.
        statement_id = idempotency_key or secrets.token_hex(16)
    named = [{"id": statement_id, **op} if op.get("op") == "sql" else dict(op) for op in ops]
    body = encode(present(ops=named, as_of=as_of))
    return Request("POST", target, body, idempotency_key, statement_id)


def _given_or_new(idempotency_key: str | None) -> str:
    """Check the caller's idempotency key, or make a random one if there is none."""
    if idempotency_key is None:
        # With the time first, the keys of one commit share a page of the nodes' index.
        return f"{time.time_ns() // 1_000_000:x}{secrets.token_hex(12)}"
    if not isinstance(idempotency_key, str) or not _HEADER_TEXT.fullmatch(idempotency_key):
        raise BadRequest(
            "An idempotency key must be short, printable ASCII text with no space at either end."
        )
    return idempotency_key


def _key_target(key: str) -> str:
    if key == "":
        raise BadRequest("A key cannot be empty.")
    target = "/v1/kv/?key=" + _escaped(key)
    if len(target) > KEY_BYTES_CEILING and len(utf8(key)) > KEY_BYTES_CEILING:
        raise TooLarge(f"A key of {len(utf8(key)):,} bytes is past the limit key_bytes.")
    return target


def _transaction_path(transaction_id: str) -> str:
    return "/v1/txns/" + _escaped(transaction_id)


def _options(**parameters: str | None) -> str:
    return "&".join(f"{name}={_escaped(text)}" for name, text in present(**parameters).items())


def _escaped(key: object) -> str:
    if not isinstance(key, str):
        raise BadRequest(f"A key must be a str, not {type(key).__name__}.")
    return key if _NEEDS_NO_ESCAPES.fullmatch(key) else quote(utf8(key), safe="/")
