"""Computes the first rows of a materialized view from those that its base table has."""

from collections.abc import Iterator
from itertools import count, islice

from quorlite.protocol import limits
from quorlite.protocol.items import Item, Write
from quorlite.query.matview.changes import ONLY_ROWID, ChangeCalculator, Changes, GroupChange
from quorlite.query.matview.groups import GroupLayout, ViewGroup, Writes
from quorlite.query.parse.tokens import quoted
from quorlite.query.schema.model import Relation
from quorlite.query.scratch.database import ScratchDatabase

ROWS_AT_ONCE = 4 * limits.SLICE_ROWS


def backfill_writes(
    scratch: ScratchDatabase, view: Relation, base: Relation, longest_key: int
) -> Iterator[Write]:
    """Yield the writes that fill a new view.

    This runs on a worker thread, in a scratch database that has every row of the base table.
    """
    layout = GroupLayout(view)
    if not layout.derivation.terms:
        only = Item(view.table.id, *view.encode_key([ONLY_ROWID]))
        changes = dict(_groups(scratch, layout, base, longest_key))
        yield from _writes(layout, only, changes.get(only), ONLY_ROWID)
        return
    # These rowids are negative, since later groups get positive ones from the sequence.
    rowids = count(-1, -1)
    for item, change in _groups(scratch, layout, base, longest_key):
        yield from _writes(layout, item, change, next(rowids))


def empty_view_writes(view: Relation) -> Iterator[Write]:
    """Yield the one row that a view without GROUP BY has even when its base table is empty."""
    layout = GroupLayout(view)
    if not layout.derivation.terms:
        only = Item(view.table.id, *view.encode_key([ONLY_ROWID]))
        yield from _writes(layout, only, None, ONLY_ROWID)


def _groups(
    scratch: ScratchDatabase, layout: GroupLayout, base: Relation, longest_key: int
) -> Iterator[tuple[Item, GroupChange]]:
    """Yield each group's totals, reading rows in group order so that few are in memory at once."""
    query = layout.derivation.measuring_sql(quoted(base.name))
    if terms := layout.derivation.terms:
        order = (f"{place} COLLATE {term.collation}" for place, term in enumerate(terms, 1))
        query += f" ORDER BY {', '.join(order)}"
    calculator, width = ChangeCalculator(scratch, layout.view, longest_key), len(layout.view.fields)
    with scratch.guarded(width):
        cursor = scratch.execute(query)
    changes: Changes = {}
    while True:
        with scratch.guarded(width):
            rows = list(islice(cursor, ROWS_AT_ONCE))
        if not rows:
            break
        calculator.count_into(changes, rows, 1)
        # The last group may go on in the next rows.
        last = changes.popitem()
        yield from changes.items()
        changes = dict([last])
    yield from changes.items()


def _writes(
    layout: GroupLayout, item: Item, change: GroupChange | None, rowid: int
) -> Iterator[Write]:
    group = ViewGroup(layout, item, None)
    writes: Writes = {}
    if change:
        group.apply(change, writes.get, writes)
    group.rowid = rowid
    writes[item] = group.row()
    return (Write(*write) for write in writes.items())
