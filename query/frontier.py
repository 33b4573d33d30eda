"""The keys by which one column of a followed table has been asked for, and those that wait."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from quorlite.protocol.fragments import Form, Fragment
from quorlite.protocol.items import size_of
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.expressions import ColumnRef
from quorlite.query.packing import pack
from quorlite.query.plan import Feed, Step, where
from quorlite.query.problem import Problem
from quorlite.query.scope import Use
from quorlite.query.trials import MOST_KEY_BYTES

# A larger integer changes on its way through a real.
EXACT_INTEGERS = 2**53
_PACKED_AS_KEYS = Fragment(0, "", (), form=Form.KEYS)


class Frontier:
    def __init__(self, feed: Feed) -> None:
        self.feed = feed
        self.asked: set[SqlValue] = set()
        self.waiting: set[SqlValue] = set()
        # Set once its keys cannot all be listed, or trusted. Any row may then be needed.
        self.lost = False
        self._bytes = 0

    def offer(self, values: Iterable[SqlValue]) -> None:
        if self.lost:
            return
        new = set(values) - self.asked - self.waiting - {None}
        self._bytes += size_of(tuple(new))
        self.waiting |= new
        if self._bytes > MOST_KEY_BYTES or not all(map(self._is_trusted, new)):
            self.lose()

    def lose(self) -> None:
        self.lost, self.waiting = True, set()

    def next_keys(self, needed: set[SqlValue] | None) -> set[SqlValue]:
        """All that wait, unless it is known which are needed."""
        return set(self.waiting) if needed is None else needed & self.waiting

    def mark_asked(self, keys: set[SqlValue]) -> None:
        self.asked |= keys
        # A new set, since one that has been large is slow to go through ever after.
        self.waiting = self.waiting - keys

    def _is_trusted(self, key: SqlValue) -> bool:
        rounds = self.feed.may_round and isinstance(key, int) and abs(key) > EXACT_INTEGERS
        return isinstance(key, self.feed.kinds) and not rounds


def asking_step(
    problem: Problem, feed: Feed, keys: Collection[SqlValue], number: int, others: bool = False
) -> Step:
    """The step, so numbered, for the rows that have these keys; or for all the `others`."""
    use = problem.shape.uses[feed.target.use]
    slots = problem.slots[use.number]
    test = f"{feed.target} COLLATE {feed.collation} IN s{number}"
    tests = [f"({test}) IS NOT 1" if others else test] if keys else []
    results = ", ".join(str(ColumnRef(use.number, slot)) for slot in slots)
    sql = f"SELECT {results} FROM u{use.number}{where(problem.filters(use) + tests)}"
    reads = problem.sites.reads(use, {*slots, *problem.filter_slots(use)})
    if not others and (routed := _routed(problem, use, feed, keys)):
        sent = {site: _packed(routed[site]) for site in reads if site in routed}
    else:
        sent = dict.fromkeys(reads, _packed(keys))
    return Step("", sql, {site: reads[site] for site in sent}, keys=sent)


def _routed(
    problem: Problem, use: Use, feed: Feed, keys: Collection[SqlValue]
) -> dict[str, list[SqlValue]] | None:
    """If the column is the shard key, each key is sent only to the node that has its rows."""
    relation, first = use.relation, use.relation.key[0]
    if relation.shard_parts > 1 or (first.slot, first.collation) != (
        feed.target.slot,
        feed.collation,
    ):
        return None
    # The comparison may turn text into a number, which belongs in another shard.
    if relation.by_slot[first.slot].affinity not in ("TEXT", "BLOB") and str in map(type, keys):
        return None
    site_of = {s: site for site, shards in problem.sites.of(use).items() for s in shards}
    routed = defaultdict(list)
    for key in keys:
        if site := site_of.get(relation.encode_key([key])[1]):
            routed[site].append(key)
    return routed


def _packed(keys: Collection[SqlValue]) -> tuple[bytes, ...]:
    rows = sorted(((key,) for key in keys), key=lambda row: (type(row[0]).__name__, row))
    return tuple(chunk for _, _, chunk in pack(_PACKED_AS_KEYS, iter(rows)))
