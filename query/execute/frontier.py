"""Tracks the keys that a recursion has reached, and builds the steps that fetch their rows."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from quorlite.protocol.fragments import Form, Fragment
from quorlite.protocol.items import size_of
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.analysis.expressions import ColumnRef
from quorlite.query.analysis.scope import TableReference
from quorlite.query.execute.trials import MOST_KEY_BYTES
from quorlite.query.planner.chunks import pack
from quorlite.query.planner.inputs import PlannerInput
from quorlite.query.planner.plan import KeySource, Step, where

# A larger integer changes on its way through a real.
EXACT_INTEGERS = 2**53
_PACKED_AS_KEYS = Fragment(0, "", (), form=Form.KEYS)


class Frontier:
    """Holds the keys that have been asked for in one column, and those that are waiting."""

    def __init__(self, key_source: KeySource) -> None:
        self.key_source = key_source
        self.asked: set[SqlValue] = set()
        self.waiting: set[SqlValue] = set()
        # Once its keys cannot all be listed or trusted, any row of the table may be needed.
        self.abandoned = False
        self._bytes = 0

    def add(self, values: Iterable[SqlValue]) -> None:
        """Queue the values that are new. Too many, or one that cannot be trusted, abandon it."""
        if self.abandoned:
            return
        new = set(values) - self.asked - self.waiting - {None}
        self._bytes += size_of(tuple(new))
        self.waiting |= new
        if self._bytes > MOST_KEY_BYTES or not all(map(self._is_trusted, new)):
            self.abandon()

    def abandon(self) -> None:
        self.abandoned, self.waiting = True, set()

    def next_keys(self, needed: set[SqlValue] | None) -> set[SqlValue]:
        """Return the waiting keys, or only the needed ones among them if those are known."""
        return set(self.waiting) if needed is None else needed & self.waiting

    def mark_asked(self, keys: set[SqlValue]) -> None:
        self.asked |= keys
        # This makes a new set, since one that has been large stays slow to iterate.
        self.waiting = self.waiting - keys

    def _is_trusted(self, key: SqlValue) -> bool:
        rounds = self.key_source.may_round and isinstance(key, int) and abs(key) > EXACT_INTEGERS
        return isinstance(key, self.key_source.kinds) and not rounds


def semijoin_step(
    planner_input: PlannerInput,
    key_source: KeySource,
    keys: Collection[SqlValue],
    number: int,
    others: bool = False,
) -> Step:
    """Build step `number`, which fetches the rows that have these keys, or else all `others`."""
    reference = planner_input.shape.references[key_source.target.reference]
    slots = planner_input.slots[reference.number]
    test = f"{key_source.target} COLLATE {key_source.collation} IN s{number}"
    tests = [f"({test}) IS NOT 1" if others else test] if keys else []
    results = ", ".join(str(ColumnRef(reference.number, slot)) for slot in slots)
    condition = where(planner_input.filters(reference) + tests)
    sql = f"SELECT {results} FROM u{reference.number}{condition}"
    reads = planner_input.sites.reads(reference, {*slots, *planner_input.filter_slots(reference)})
    if not others and (routed := _routed(planner_input, reference, key_source, keys)):
        sent = {site: _packed(routed[site]) for site in reads if site in routed}
    else:
        sent = dict.fromkeys(reads, _packed(keys))
    return Step("", sql, {site: reads[site] for site in sent}, keys=sent)


def _routed(
    planner_input: PlannerInput,
    reference: TableReference,
    key_source: KeySource,
    keys: Collection[SqlValue],
) -> dict[str, list[SqlValue]] | None:
    """Divide the keys among the nodes that have their rows, if the column is the shard key."""
    relation, first = reference.relation, reference.relation.key[0]
    if relation.shard_parts > 1 or (first.slot, first.collation) != (
        key_source.target.slot,
        key_source.collation,
    ):
        return None
    # The comparison may turn text into a number, which belongs in another shard.
    if relation.by_slot[first.slot].affinity not in ("TEXT", "BLOB") and str in map(type, keys):
        return None
    site_of = {
        s: site for site, shards in planner_input.sites.of(reference).items() for s in shards
    }
    routed = defaultdict(list)
    for key in keys:
        if site := site_of.get(relation.encode_key([key])[1]):
            routed[site].append(key)
    return routed


def _packed(keys: Collection[SqlValue]) -> tuple[bytes, ...]:
    rows = sorted(((key,) for key in keys), key=lambda row: (type(row[0]).__name__, row))
    return tuple(chunk for _, _, chunk in pack(_PACKED_AS_KEYS, iter(rows)))
