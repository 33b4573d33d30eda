"""Compares, reports and mends the rows of a store that are damaged or lost.

These are a replica's own steps. `replication/damage/` decides when to take them.
"""

from collections.abc import Iterator
from itertools import islice

from quorlite.nodes.losses import RowLost
from quorlite.nodes.store import Store
from quorlite.nodes.tables import BEFORE_ALL
from quorlite.protocol.catalog import ANSWERS, Table
from quorlite.protocol.items import ABSENT, Change, Item, Row, Span
from quorlite.protocol.messages import Loss, LossKind, LossReport


def comparable(store: Store, after: Item, at: int) -> Iterator[tuple[Item, Row | None]]:
    """Give the later items of all tables as every replica must have them, or None if lost."""
    store.flush()
    # Idempotency keys go from each replica at its own time.
    for number in sorted(n for n in store.tables if n >= after.table and n != ANSWERS.id):
        table, marked = store.tables[number], dict[int, bool]()
        span = Span(number, after.key if number == after.table else b"")
        for change in table.scan(span, False, at):
            if (item := change.item) <= after:
                continue
            try:
                if item.shard not in marked:
                    marked[item.shard] = store.is_marked(item, at) and not store.was_staged(
                        item, at
                    )
                store.losses.check(item, change.row.version)
                yield item, table.without_defaults(change.row) if marked[item.shard] else ABSENT
            except RowLost:
                yield item, None


def loss_report(store: Store, most: int) -> LossReport:
    """Count a replica's losses, and list the first `most` of each kind.

    Lost rows that have been written again are left out, since only their past is gone.
    """
    report = LossReport({}, [])
    for kind, count in store.losses.counts().items():
        if kind is LossKind.ROW:
            lost = _still_lost(store)
            count = len(lost)
            report.first += [Loss(kind, item, 0) for item in islice(lost, most)]
        else:
            report.first += store.losses.of_kind(kind, most)
        if count:
            report.counts[kind] = count
    return report


def awaits_audit(store: Store, item: Item, at: int) -> bool:
    """Say whether a row that other replicas lack may be a write that they have lost."""
    store.flush()
    table = store.tables.get(item.table)
    version = table.read(item, at).version if table else 0
    return version > store.audited[item.shard] and store.log.has(item, version)


def distrust(store: Store, item: Item, through: int) -> None:
    """Take a row for lost, since a majority of the replicas has another."""
    if (table := store.tables.get(item.table)) is None:
        return
    # Damage can put a version in the future, where it would hide every other.
    current, _ = table.head(item)
    if current > through and not store.log.has(item, current):
        table.drop_versions(item, current - 1, current)
    table.keep_place(item)
    store.losses.note_row(item, through)


def mend(
    store: Store, item: Item, versions: list[Change], tables: list[Table], rest: int | None
) -> None:
    """Replace a lost row's versions. Those up to `rest` stay lost."""
    store.flush()
    if table := store.tables.get(item.table):
        table.drop_versions(item, BEFORE_ALL if rest is None else rest, store.losses.rows[item])
    store.write(versions, tables, even_below_complete=True)
    # A query that is under way must see them, once it is no longer refused.
    store.publish()
    # No snapshot can read what was replaced at or below the horizon.
    if rest is None or rest < store.horizon[item.shard]:
        store.losses.forget_row(item)
    else:
        store.losses.note_row(item, rest)


def give_up(store: Store, item: Item, version: int) -> None:
    """Take a lost row for deleted at a version. Snapshots that may have had it are too old."""
    store.flush()
    table = store.tables.get(item.table)
    current = table.head(item)[0] if table else 0
    is_rewritten = current > store.losses.rows[item]
    store.raise_horizon([item.shard], current if is_rewritten else version)
    mend(store, item, [], [], None)


def _still_lost(store: Store) -> list[Item]:
    store.flush()
    return [
        item
        for item, through in store.losses.rows.items()
        if item.table in store.tables and store.tables[item.table].head(item)[0] <= through
    ]
