"""Maps the key-value store onto the table `kv`: its keys, ranges, deadlines and numbers."""

import asyncio
import math
from collections.abc import Sequence
from decimal import Context, Decimal, DecimalException, Inexact, InvalidOperation, Overflow
from typing import Any

from msgspec import Raw

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.write_set import PENDING
from quorlite.protocol.catalog import KEY_LEASES, KV
from quorlite.protocol.deadlines import (
    SHORTEST_TTL_SECONDS,
    TTL_SLOT,
    deadline_of,
    expires,
    lease_of,
    lease_timer_key,
    ttl_at,
)
from quorlite.protocol.errors import BadRequest, CheckFailed, TooLarge
from quorlite.protocol.items import Item, Row, Span, Values
from quorlite.protocol.operations import Add, Range
from quorlite.protocol.slices import in_slices

# Stands in encoded results for the version of the commit to come. JSON never holds this byte.
PENDING_MARK = b"\0"
# What the field names and the version add to an encoded entry.
ENTRY_BYTES = 48
EXACT_DIGITS = 1000
_EXACT = Context(prec=EXACT_DIGITS, traps=[Inexact, InvalidOperation, Overflow])


def item_of(cluster: Cluster, key: str) -> Item:
    return cluster.placement.catalog.item(KV, encoded(cluster, key))


def prefixed(prefix: bytes) -> Span:
    # UTF-8 never contains 0xFF, so this is above every key with the prefix and below the rest.
    return Span(KV.id, prefix, prefix + b"\xff" if prefix else None)


def span_of(cluster: Cluster, keys: Range) -> Span:
    span = prefixed(encoded(cluster, keys.prefix or ""))
    end = encoded(cluster, keys.end) if keys.end else None
    return span.within(encoded(cluster, keys.start or ""), end)


def encoded(cluster: Cluster, key: str) -> bytes:
    """Return a key as UTF-8, or raise `TooLarge` if it is over the limit."""
    text = key.encode()
    if len(text) > cluster.limits.key_bytes:
        raise TooLarge(
            f"A key may have {cluster.limits.key_bytes:,} bytes (key_bytes), "
            f"and {key[:40]!r}... has {len(text):,}.",
            "key_bytes",
        )
    return text


class Entries:
    """Builds the key entries of an answer, and looks up all their ttls together."""

    def __init__(self, cluster: Cluster, stale: bool = False) -> None:
        self._cluster = cluster
        self._stale = stale
        self._expiring: list[tuple[Item, Row]] = []
        self._waiting: list[dict[str, Any]] = []

    def entry(self, item: Item, row: Row) -> dict[str, Any]:
        if row.values is None:
            return {"key": item.key.decode(), "value": None, "version": 0}
        version = Raw(PENDING_MARK) if row.version == PENDING else row.version
        entry = {"key": item.key.decode(), "value": Raw(row.values[1]), "version": version}
        if expires(row):
            if lease := lease_of(row):
                entry["lease"] = lease.decode()
            self._expiring.append((item, row))
            self._waiting.append(entry)
        return entry

    async def add_ttls(self) -> None:
        """Add the time left to each entry that expires. This must come before they are encoded."""
        if self._waiting:
            left = await seconds_left(self._cluster, self._expiring, False, self._stale)
            for entry, seconds in zip(self._waiting, left, strict=True):
                entry["ttl"] = max(math.floor(seconds * 1000) / 1000, SHORTEST_TTL_SECONDS)


async def seconds_left(
    cluster: Cluster, rows: Sequence[tuple[Item, Row]], thorough: bool = True, stale: bool = False
) -> list[float]:
    """Give the time left of rows that expire, the transaction's own writes included."""
    leases = await _lease_timers(cluster, [row for _, row in rows], stale)
    timed = [leases[name] if (name := lease_of(row)) else (item, row) for item, row in rows]
    deadlines = {item: deadline for item, row in timed if (deadline := deadline_of(row))}
    started = {item: own for item, own in deadlines.items() if own.started != PENDING}
    found = await cluster.time_left.of(list(started.items()), thorough)
    left, now = dict(zip(started, found, strict=True)), cluster.supervisor.loop.time()

    def without_timer(row: Row) -> float:
        """Give the time left of a write that has not committed, or of a lease that has ended."""
        return ttl_at(row.values[TTL_SLOT], now) if row.values and row.version == PENDING else 0

    return [
        left[item] if item in left else without_timer(row)
        for (item, _), (_, row) in zip(timed, rows, strict=True)
    ]


async def _lease_timers(
    cluster: Cluster, rows: Sequence[Row], stale: bool
) -> dict[bytes, tuple[Item, Row]]:
    """Read the latest timer row of each lease that these rows are on."""
    names = dict.fromkeys(filter(None, map(lease_of, rows)))
    items = [cluster.placement.catalog.item(KEY_LEASES, lease_timer_key(name)) for name in names]
    read = cluster.reads.stale if stale else cluster.reads.item
    found: list[Row] = []
    async for some in in_slices(items):
        found += await asyncio.gather(*map(read, some))
    return dict(zip(names, zip(items, found, strict=True), strict=True))


def kept_deadline(row: Row) -> Values:
    """Give what follows the key and the value in a write that keeps its deadline or lease."""
    if row.values and (row.version == PENDING or lease_of(row)):
        return row.values[TTL_SLOT:]
    return tuple(deadline_of(row) or ())


def new_deadline(ttl: float | None) -> Values:
    return () if ttl is None else (ttl,)


def number_in(text: str | Raw, what: str) -> Decimal:
    text = text if isinstance(text, str) else bytes(text).decode()
    if text[0] not in "-0123456789":
        raise BadRequest(f"`add` needs numbers, and {what} is {text[:40]}.")
    try:
        return _EXACT.create_decimal(text)
    except DecimalException:
        raise BadRequest(f"`add` is exact to {EXACT_DIGITS} digits; {what} needs more.") from None


def added(op: Add, row: Row) -> str:
    """Return the sum as JSON text. It is a whole number only if both terms were written as such."""
    before = "0" if row.values is None else row.values[1].strip()
    try:
        total = _EXACT.add(number_in(before, f"the value of {op.key!r}"), number_in(op.by, "`by`"))
    except DecimalException:
        raise BadRequest(
            f"`add` is exact to {EXACT_DIGITS} digits; the sum for {op.key!r} needs more."
        ) from None
    if op.min is not None and total < (low := number_in(op.min, "`min`")):
        raise CheckFailed(f"{op.key!r} would be {total}, below its min of {low}.")
    if op.max is not None and total > (high := number_in(op.max, "`max`")):
        raise CheckFailed(f"{op.key!r} would be {total}, above its max of {high}.")
    text = str(total)
    whole_terms = before.lstrip("-").isdigit() and bytes(op.by).lstrip(b"-").isdigit()
    return text + ".0" if text.lstrip("-").isdigit() and not whole_terms else text
