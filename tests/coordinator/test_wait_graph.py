from hypothesis import given
from hypothesis import strategies as st

from quorlite.coordinator.deadlock.wait_graph import choose_victims
from quorlite.protocol.messages import Wait
from support import seeded


def txn(number):
    return ("n1", 1, number)


def wait(number, holders, ahead=(), age=None):
    blockers = [tuple(txn(n) for n in them if n != number) for them in (holders, ahead)]
    return Wait(txn(number), number if age is None else age, 1, *blockers)


others = st.lists(st.integers(0, 7), max_size=2)
graphs = st.lists(
    st.builds(wait, st.integers(0, 6), others, others, st.integers(0, 3)), unique_by=lambda w: w.txn
)


def on_a_cycle(start, waits):
    edges = {w.txn: {*w.holders, *w.ahead} for w in waits}
    reached = set(edges[start.txn])
    for _ in waits:
        reached |= {blocker for waiter in reached for blocker in edges.get(waiter, ())}
    return start.txn in reached


@seeded
@given(graphs)
def test_no_cycle_is_left(waits):
    victims = choose_victims(waits)
    survivors = [w for w in waits if w not in victims]
    assert not any(on_a_cycle(w, survivors) for w in survivors)


@seeded
@given(graphs)
def test_each_victim_is_the_youngest_of_a_cycle_that_was_still_there(waits):
    for victim in choose_victims(waits):
        assert on_a_cycle(victim, [w for w in waits if (w.age, w.txn) <= (victim.age, victim.txn)])
        waits.remove(victim)


@seeded
@given(graphs, st.data())
def test_every_council_member_picks_the_same_victims(waits, data):
    assert choose_victims(waits) == choose_victims(data.draw(st.permutations(waits)))


def test_a_long_ring_needs_no_recursion():
    ring = [wait(number, [(number + 1) % 5000]) for number in range(5000)]
    assert choose_victims(ring) == [ring[-1]]
