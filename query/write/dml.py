"""Runs INSERT, UPDATE and DELETE in SQLite, and turns the changed rows into writes.

The scratch database has only the rows fetched for it. So after a run, the keys and unique values
of the new rows are locked and read. If that turns up a row, the statement is run again with it.
The last run is then the one that SQLite would have made with the whole table.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial

import msgspec

from quorlite.coordinator.transaction import Transaction
from quorlite.protocol import limits
from quorlite.protocol.catalog import KV
from quorlite.protocol.errors import ConstraintViolation, SqlError, TooLarge
from quorlite.protocol.items import Item, Values, size_of
from quorlite.protocol.json_depth import check_depth, too_deep
from quorlite.protocol.limits import Limits
from quorlite.query.analysis.compile import CompiledStatement
from quorlite.query.analysis.inline import INLINE_BYTES
from quorlite.query.execute.fetch import rows_by_key
from quorlite.query.execute.session import StatementSession
from quorlite.query.execute.unique_entries import entry_writes
from quorlite.query.matview.groups import OVERFLOW
from quorlite.query.parse.parameters import Parameters
from quorlite.query.schema.model import Relation
from quorlite.query.schema.row_keys import RowKeys
from quorlite.query.scratch.database import ScratchDatabase
from quorlite.query.write.change_capture import CapturedWrite, ChangeCapture
from quorlite.query.write.sequences import Sequences
from quorlite.query.write.view_maintenance import defer_view_changes, write_view_changes

# Ids from here on are placeholders, for a run that only counts how many real ones it needs.
_FIRST_PLACEHOLDER_ID = 3 * 2**61

Settle = Callable[[Callable[[], CapturedWrite]], Awaitable[CapturedWrite]]


async def run_write(
    session: StatementSession,
    sequences: Sequences,
    scratch: ScratchDatabase,
    compiled: CompiledStatement,
    parameters: Parameters,
    loaded: set[Item],
    room: int,
    settle: Settle,
) -> CapturedWrite:
    """Run a write until it has seen every row that it conflicts with, and return its changes.

    `loaded` names the rows that the scratch database already has. `settle` makes one run that
    has all the other rows that it reads.
    """
    relation, txn, allowed = compiled.target, session.transaction, session.cluster.limits
    assert relation
    restoring = compiled.statement.restoring
    for unique in relation.uniques:
        txn.uncounted.add(unique.table.id)
    for written in (relation, *session.schema.working_views(relation)):
        _note_indexes(txn, written)
    ids = range(_FIRST_PLACEHOLDER_ID, _FIRST_PLACEHOLDER_ID)
    if compiled.insertion and compiled.insertion.ids:
        if not sequences.has(relation, compiled.insertion.ids):
            # A block for a table that has been dropped would stay for good.
            await session.verify()
        ids = await sequences.take(relation, compiled.insertion.ids)

    def run_once() -> CapturedWrite:
        scratch.equipment = scratch.equipment or ChangeCapture(scratch)
        run: CapturedWrite = scratch.equipment.run(compiled, parameters, ids.start, allowed, room)
        if not run.failure:
            _check_rows(relation, run.writes, allowed)
            if not restoring:
                _check_disabled_keys(relation, run)
        return run

    unused = ids
    try:
        while True:
            run = await settle(run_once)
            taken = range(ids.start, ids.start + run.ids_taken)
            given = [n for n, uses in Counter(run.ids_tried).items() if uses > 1 or n not in taken]
            if len(taken) > len(ids) or any(number in taken for number in given):
                sequences.skip_past(relation, max(given, default=0))
                unused = ids = await sequences.take(relation, len(taken))
                continue
            if txn.convoy and compiled.statement.verb == "INSERT":
                # Assuming that the keys are free saves a round. If not, the members run alone.
                for item in run.possible_conflicts:
                    if not (txn.has_read(item) or txn.wrote(item)):
                        txn.suppose_absent(item)
            rows, any_new = await _fetch_conflicts(session, scratch, relation, run, loaded)
            if taken and any(row[relation.rowid_slot or 0] in taken for row in rows):
                sequences.abandon(relation)
                unused = ids = await sequences.take(relation, len(taken))
            elif not any_new:
                break
        if run.failure:
            raise run.failure
        confirm = None if restoring else partial(_true_holders, session, scratch, relation)
        run.writes |= await entry_writes(session, relation, run.entries, confirm)
        if relation.table.id in session.schema.views_by_base and not compiled.statement.explain:
            if restoring and not run.removed:
                failed, overflows = await write_view_changes(
                    session, sequences, scratch, relation, run.added
                )
                run.failed_views = failed | {view: OVERFLOW for view, n in overflows.items() if n}
            else:
                await defer_view_changes(session, sequences, scratch, relation, run)
        unused = range(max(ids.start, run.highest_id + 1), ids.stop)
        return run
    finally:
        sequences.give_back(relation, unused)


async def _fetch_conflicts(
    session: StatementSession,
    scratch: ScratchDatabase,
    relation: Relation,
    run: CapturedWrite,
    loaded: set[Item],
) -> tuple[list[Values], bool]:
    """Fetch the rows that the new ones conflict with, and say whether the run lacked any."""
    items = list(run.possible_conflicts)
    txn, rows_added = session.transaction, (item for item in items if run.writes.get(item))
    if not txn.convoy:
        session.arrivals = {
            item: txn.arrival_of(item, run.writes[item] or ()) for item in rows_added
        }
    # One holder shows that a value is taken, and lets SQLite keep the constraint and ON CONFLICT.
    found = await rows_by_key(session, relation, items, True, most_holders=1) if items else {}
    await session.verify()
    if not found:
        return [], False
    rows = {item: row for item, row in found.items() if row}
    new = [row for item, row in rows.items() if item not in loaded]
    loaded.update(rows)
    if sum(map(size_of, new)) >= INLINE_BYTES:
        scratch.leave_loop()
    if new:
        scratch.defer(scratch.load_whole, relation, new)
    return list(rows.values()), bool(new)


async def _true_holders(
    session: StatementSession,
    scratch: ScratchDatabase,
    relation: Relation,
    entry: Item,
    named: list[Item],
) -> list[Item]:
    """Return the named rows that do have the entry's value, so a wrong entry refuses nothing."""
    rows = await session.read(relation, named, exclusive=True)

    def holders() -> list[Item]:
        with closing(RowKeys(relation, relation.uniques)) as keys:
            found = zip(named, rows, strict=True)
            return [
                item for item, row in found if row and entry in keys.items(relation.padded(row))
            ]

    return await scratch.run(holders)


async def buffer_writes(
    session: StatementSession, relation: Relation, writes: dict[Item, Values | None]
) -> None:
    """Add rows and unique entries to the transaction's writes. They must be locked already."""
    txn = session.transaction
    if session.tracker and relation.table.id not in session.context.created:
        await session.tracker.note_writes(session.cluster, txn, relation, writes)
    if relation.table.id != KV.id:
        _note_indexes(txn, relation)
        txn.tables[relation.table.id] = relation.table
        for unique in relation.uniques:
            txn.tables[unique.table.id] = unique.table
    for count, (item, values) in enumerate(writes.items(), 1):
        txn.write(item, values)
        if count % (10 * limits.SLICE_ROWS) == 0:
            await asyncio.sleep(0)


def _note_indexes(txn: Transaction, relation: Relation) -> None:
    if relation.table.id != KV.id:
        txn.arrivals.indexed[relation.table.id] = relation.indexed_slots


def _check_disabled_keys(relation: Relation, run: CapturedWrite) -> None:
    """Refuse a new value under a unique constraint whose collation this SQLite lacks.

    Without the collation, nothing can tell which rows the value would conflict with.
    """
    for parts in relation.disabled_keys:
        added, removed = (
            Counter(tuple(row[part.slot] for part in parts) for row in rows)
            for rows in (run.added, run.removed)
        )
        if any(None not in values for values in added - removed):
            raise SqlError(
                f"A unique constraint of {relation.name} is disabled, since it needs a collation "
                "that this SQLite lacks. Copy the rows to a new table."
            )


def _check_rows(relation: Relation, writes: dict[Item, Values | None], allowed: Limits) -> None:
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
