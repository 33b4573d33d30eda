"""Tests written rows against what SQLite knows nothing of: limits, JSON values, disabled keys."""

from collections import Counter

import msgspec

from quorlite.protocol.catalog import KV
from quorlite.protocol.errors import ConstraintViolation, SqlError, TooLarge
from quorlite.protocol.items import Item, Values, keys_of, size_of, total_size_of
from quorlite.protocol.json_depth import check_depth, too_deep
from quorlite.protocol.limits import Limits
from quorlite.query.schema.model import Relation
from quorlite.query.write.change_capture import TableWrite


def check_rows(table: TableWrite, allowed: Limits, restoring: bool) -> None:
    check_sizes(table.relation, table.writes, allowed)
    if table.relation.disabled_keys and not restoring:
        _check_disabled_keys(table.relation, table)


def _check_disabled_keys(relation: Relation, table: TableWrite) -> None:
    """Refuse a new value under a unique constraint whose collation this SQLite lacks.

    Without the collation, nothing can tell which rows the value would conflict with.
    """
    for parts in relation.disabled_keys:
        added, removed = (
            Counter(tuple(row[part.slot] for part in parts) for row in rows)
            for rows in (table.added, table.removed)
        )
        if any(None not in values for values in added - removed):
            raise SqlError(
                f"A unique constraint of {relation.name} is disabled, since it needs a collation "
                "that this SQLite lacks. Copy the rows to a new table."
            )


def check_sizes(relation: Relation, writes: dict[Item, Values | None], allowed: Limits) -> None:
    """Refuse a row that is past a limit, or that `kv` cannot hold."""
    if (
        relation.table.id != KV.id
        and max(map(len, keys_of(writes)), default=0) <= allowed.key_bytes
        and total_size_of(writes.values()) <= allowed.value_bytes
    ):
        return
    for item, row in writes.items():
        if row is None or item.table != relation.table.id:
            continue
        if len(item.key) > allowed.key_bytes:
            raise TooLarge(
                f"A primary key may have {allowed.key_bytes:,} bytes (key_bytes), and one of "
                f"{relation.name} has {len(item.key):,}.",
                "key_bytes",
            )
        size = size_of(row[1:] if item.table == KV.id else row)
        if size > allowed.value_bytes:
            raise TooLarge(
                f"A row may have {allowed.value_bytes:,} bytes (value_bytes), and one of "
                f"{relation.name} has {size:,}.",
                "value_bytes",
            )
        if item.table == KV.id:
            _check_kv_row(row[0], row[1], allowed)


def _check_kv_row(key: object, value: object, allowed: Limits) -> None:
    if not (isinstance(key, str) and key):
        raise ConstraintViolation("kv.key must be text, and not empty.")
    try:
        if not isinstance(value, str):
            raise msgspec.DecodeError("it is not text")
        msgspec.json.decode(value, type=msgspec.Raw)
    except msgspec.DecodeError as failure:
        raise ConstraintViolation(
            "kv.value must be JSON text, such as json_quote() makes, and that of "
            f"{key[:100]!r} is not: {failure}."
        ) from None
    except RecursionError:
        raise too_deep(allowed) from None
    check_depth(value.encode(), allowed)
