"""The lock table against a naive account of who holds and who awaits which keys."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from quorlite.nodes.locks import LockTable
from quorlite.protocol.blocks import block_of
from quorlite.protocol.items import Arrival, Item, Ordering, Span, Term, Write
from quorlite.protocol.key_encoding import encode
from support import seeded

KEYS = [b"a", b"b", b"c"]
owners = st.integers(0, 4)
tables = st.sampled_from([1, 1, 1, 2])
spans = st.sampled_from([(b"", None), (b"a", b"b"), (b"a", b"c"), (b"b", None)])
keys = st.sampled_from(KEYS)
orderings = st.sampled_from([Ordering((Term(0),)), Ordering((Term(1),))])
items = st.builds(Item, tables, keys, st.just(0))
rows = st.tuples(keys, keys)


def index_span(table, bounds, ordering):
    low, high = (end and encode(end) for end in bounds)
    return Span(table, low, high, ordering)


targets = st.one_of(
    items,
    st.builds(lambda table, bounds: Span(table, *bounds), tables, spans),
    st.builds(index_span, tables, spans, orderings),
)
locks = st.tuples(targets, st.booleans()) | st.tuples(
    st.builds(Arrival, tables, st.none() | rows, rows), st.just(True)
)


def cells(target):
    """Name the keys and index entries that a lock covers. A whole table has all of both."""
    if isinstance(target, Item):
        return {(target.table, None, target.key)}
    if target == Span(target.table):
        return {(target.table, slot, key) for slot in (None, 0, 1) for key in KEYS}
    slot = target.ordering and target.ordering.terms[0].slot
    inside = [key for key in KEYS if target.contains(key if slot is None else encode(key))]
    return {(target.table, slot, key) for key in inside}


def enters(arrival, target):
    if not (isinstance(target, Span) and target.ordering):
        return False
    slot = target.ordering.terms[0].slot
    before, after = (
        row and (arrival.table, slot, row[slot]) in cells(target)
        for row in (arrival.before, arrival.after)
    )
    return after and not before


def conflict(one, other):
    for first, second in ((one[0], other[0]), (other[0], one[0])):
        if isinstance(first, Arrival):
            return enters(first, second)
    return (one[1] or other[1]) and cells(one[0]) & cells(other[0])


class Locks(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.table = LockTable()
        self.held = {owner: [] for owner in range(5)}
        self.marks = {owner: [] for owner in range(5)}
        self.waiting, self.prepared = {}, {}

    def is_busy(self, owner):
        return owner in self.waiting or owner in self.prepared

    def holders_against(self, owner, lock):
        others = ((other, locks) for other, locks in self.held.items() if other != owner)
        return {other for other, locks in others if any(conflict(lock, held) for held in locks)}

    def must_wait(self, owner, lock):
        if lock in self.held[owner] or (lock[0], True) in self.held[owner]:
            return False
        for other, (wanted, _) in self.waiting.items():
            if other == owner:
                break
            if conflict(lock, wanted) and owner not in self.holders_against(other, wanted):
                return True
        return bool(self.holders_against(owner, lock))

    def granted(self, owner):
        lock, _ = self.waiting[owner]
        assert not self.must_wait(owner, lock)
        del self.waiting[owner]
        self.held[owner].append(lock)

    @rule(owner=owners, lock=locks, wait=st.booleans())
    def request(self, owner, lock, wait):
        if self.is_busy(owner):
            return
        target, exclusive = lock
        self.marks[owner].append((self.table.mark(owner), len(self.held[owner])))
        expected = not self.must_wait(owner, lock)
        assert self.table.take(owner, target, exclusive) == expected
        if expected:
            self.held[owner].append(lock)
        elif wait:
            waiter = self.table.enqueue(owner, target, exclusive, lambda: self.granted(owner))
            self.waiting[owner] = (lock, waiter)

    @rule(owner=owners, wanted=st.lists(items, max_size=4), exclusive=st.booleans())
    def request_many(self, owner, wanted, exclusive):
        if self.is_busy(owner):
            return
        self.marks[owner].append((self.table.mark(owner), len(self.held[owner])))
        expected = not any(self.must_wait(owner, (item, exclusive)) for item in wanted)
        assert self.table.all_available(owner, wanted, exclusive) == expected
        if expected:
            self.table.grant_all(owner, wanted, exclusive)
            self.held[owner] += [(item, exclusive) for item in wanted]

    @rule(owner=owners, table=tables, chosen=st.lists(keys, min_size=1, unique=True))
    def prepare_a_block(self, owner, table, chosen):
        if owner in self.waiting:
            return
        wanted, row = [Item(table, key, 0) for key in chosen], (b"a", b"b")
        block = block_of([Write(item, row) for item in wanted], table, 2)
        arrival = (Arrival(table, None, row), True)
        is_free = not any(self.must_wait(owner, (item, True)) for item in wanted)
        is_admitted = not self.holders_against(owner, arrival)
        assert (is_free and is_admitted) or not self.table.is_clear_for(owner, block)
        assert self.table.all_available(owner, block.items(), True) == is_free
        assert self.table.admits(owner, block.writes()) == is_admitted
        if is_free and is_admitted:
            self.table.grant_block(owner, block)
            self.held[owner] += [arrival, *((item, True) for item in wanted)]
            # A prepared commit hands nothing back, and asks for nothing that it would wait for.
            self.marks[owner], self.prepared[owner] = [], True

    @rule(owner=owners, wanted=st.lists(items, max_size=3, unique=True))
    def prepare_a_batch(self, owner, wanted):
        if not self.is_busy(owner) and self.table.take_untouched(owner, wanted):
            assert not any(self.must_wait(owner, (item, True)) for item in wanted)
            self.held[owner] += [(item, True) for item in wanted]

    @rule(owner=owners)
    def give_up(self, owner):
        if owner in self.waiting:
            self.table.cancel(self.waiting.pop(owner)[1])

    @rule(owner=owners)
    def hand_back_the_last(self, owner):
        self.give_up(owner)
        if self.marks[owner]:
            mark, kept = self.marks[owner].pop()
            del self.held[owner][kept:]
            self.table.release(owner, mark)

    @rule(owner=owners)
    def finish(self, owner):
        self.give_up(owner)
        self.held[owner], self.marks[owner] = [], []
        self.prepared.pop(owner, None)
        self.table.release(owner)

    @invariant()
    def no_two_hold_conflicting_locks(self):
        for owner, locks in self.held.items():
            assert not any(self.holders_against(owner, lock) for lock in locks)

    @invariant()
    def every_waiter_has_a_reason_and_can_name_it(self):
        for owner, (lock, waiter) in self.waiting.items():
            assert self.must_wait(owner, lock)
            holders = set(self.table.holders_against(*lock)) - {owner}
            assert holders == self.holders_against(owner, lock)
            assert holders or self.table.ahead_of(waiter)

    def teardown(self):
        for owner in self.held:
            self.finish(owner)
        assert not self.table


Locks.TestCase.settings = settings(seeded, max_examples=100, stateful_step_count=40)
TestLocks = Locks.TestCase


def test_readers_do_not_starve_a_writer_but_an_upgrade_goes_first():
    table, key, granted = LockTable(), Item(1, b"k", 0), []
    assert table.take("reader", key, False)
    table.enqueue("writer", key, True, lambda: granted.append("writer"))
    assert not table.take("late reader", key, False)
    assert not table.take("late scanner", Span(1), False)
    assert table.take("reader", key, True)
    table.release("reader")
    assert granted == ["writer"]


def test_a_key_is_tested_once_however_many_blocks_are_held(monkeypatch):
    table, tested = LockTable(), []
    for number in range(0, 1000, 2):
        table.grant_block("writer", block_of([Write(Item(1, number.to_bytes(2), 0), (1,))], 1, 1))
    covers = Span.covers
    monkeypatch.setattr(Span, "covers", lambda *given: tested.append(given) or covers(*given))
    assert table.available("reader", Item(1, (501).to_bytes(2), 0), False)
    assert not table.available("reader", Item(1, (500).to_bytes(2), 0), False)
    assert len(tested) == 2
