"""Maintains unique constraints' entries: hidden rows from a value to the rows that hold it.

A value has several holders only if a rebuild or a restore found it so. No write adds another.
Each such value also has a note in one place, so that `status` need not search the tables.
"""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import closing

import msgspec

from quorlite.protocol.catalog import COUNCIL_SHARD, SCHEMA
from quorlite.protocol.items import Item, Record, Span, Values
from quorlite.protocol.slices import in_slices
from quorlite.query.execute.session import StatementSession
from quorlite.query.schema.errors import unique_failure
from quorlite.query.schema.model import Relation
from quorlite.query.schema.row_keys import RowKeys

# An entry with several holders has this in place of the shard, and a list in place of the key.
_SEVERAL = -1
_NOTES = b"collision"
ALL_NOTES = Span(SCHEMA.id, _NOTES, _NOTES + b"\xff")
NOTED_HOLDERS = 5

# This maps each entry to the rows that have come to hold it (1) or no longer do (-1).
EntryChanges = dict[Item, dict[Item, int]]
# Given an entry and some rows that it names, it gives those that really have its value.
Confirm = Callable[[Item, list[Item]], Awaitable[list[Item]]]


class Collision(Record, frozen=True):
    """Records how many rows share a unique value, and the keys of the first few."""

    holders: int
    first_keys: list[bytes]


def notes_of(unique_table: int) -> Span:
    """Return the span that holds the collision notes of one unique constraint."""
    return Span(
        SCHEMA.id, _NOTES + unique_table.to_bytes(8), _NOTES + (unique_table + 1).to_bytes(8)
    )


def unique_table_of(note: Item) -> int:
    return int.from_bytes(note.key.removeprefix(_NOTES)[:8])


def count_holder(changes: EntryChanges, items: Sequence[Item], change: int) -> None:
    """Note that a row has come or gone. `items` are its own, and then its entries."""
    for entry in items[1:]:
        counts = changes.setdefault(entry, {})
        counts[items[0]] = counts.get(items[0], 0) + change


def entry_changes(
    relation: Relation, removed: Iterable[Values], added: Iterable[Values]
) -> EntryChanges:
    """Work out what some rows' going and coming does to the entries, on a worker's thread."""
    changes: EntryChanges = {}
    with closing(RowKeys(relation, relation.uniques)) as keys:
        for change, rows in ((-1, removed), (1, added)) if relation.uniques else ():
            for row in rows:
                count_holder(changes, keys.items(row), change)
    return changes


def holders_in(relation: Relation, entry: Values | None) -> list[Item]:
    """Return the rows that a stored entry names."""
    if entry is None:
        return []
    named = msgspec.msgpack.decode(entry[0]) if entry[1] == _SEVERAL else [entry]
    return [Item(relation.table.id, key, shard) for key, shard in named]


def entry_values(holders: Sequence[Item]) -> Values | None:
    """Return the stored form of an entry that names these rows, or None if there are none."""
    named = [(holder.key, holder.shard) for holder in holders]
    if len(named) > 1:
        return msgspec.msgpack.encode(named), _SEVERAL
    return named[0] if named else None


async def entry_writes(
    session: StatementSession, relation: Relation, changes: EntryChanges, confirm: Confirm | None
) -> dict[Item, Values | None]:
    """Lock and read the entries that change, and give their writes.

    Without `confirm` a value may gain any number of holders, as in a rebuild or a restore.
    """
    entries = [entry for entry, counts in changes.items() if any(counts.values())]
    if not entries:
        return {}
    found = dict(zip(entries, await session.read(relation, entries, True), strict=True))
    return await merged_entries(relation, changes, found, confirm)


async def merged_entries(
    relation: Relation,
    changes: EntryChanges,
    found: Mapping[Item, Values | None],
    confirm: Confirm | None,
) -> dict[Item, Values | None]:
    """Give the writes that make these changes to the entries that were `found`."""
    writes: dict[Item, Values | None] = {}
    async for some in in_slices(found.items()):
        for entry, stored in some:
            before, counts = holders_in(relation, stored), changes[entry]
            holders = [holder for holder in before if counts.get(holder, 0) >= 0]
            if added := list(Counter(counts).elements()):
                if holders and confirm:
                    holders = await confirm(entry, holders)
                holders += added
                if len(holders) > (1 if confirm else len(set(holders))):
                    unique = next(u for u in relation.uniques if u.table.id == entry.table)
                    raise unique_failure(relation, unique)
            writes[entry] = entry_values(holders)
            if max(len(before), len(holders)) > 1:
                note = Item(SCHEMA.id, notes_of(entry.table).low + entry.key, COUNCIL_SHARD)
                writes[note] = _note_values(holders)
    return writes


def _note_values(holders: list[Item]) -> Values | None:
    if len(holders) < 2:
        return None
    keys = [holder.key for holder in holders[:NOTED_HOLDERS]]
    return 0, msgspec.msgpack.encode(Collision(len(holders), keys))
