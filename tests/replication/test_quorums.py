from collections import Counter
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quorlite.protocol.catalog import KV, Address, FoundingConfig, Member
from quorlite.replication.membership import changes
from quorlite.replication.placement import Joint, Placement, covers, has_majority, held_by_majority
from support import seeded

NODES = tuple("abcdefg")
groups = st.sets(st.sampled_from(NODES), min_size=1).map(lambda nodes: tuple(sorted(nodes)))
subsets = st.sets(st.sampled_from(NODES))


def member(node):
    return Member(node, Address("", ""))


def catalog(nodes, replicas):
    return changes.founded(
        FoundingConfig(NODES[:nodes], replicas, 64), {n: member(n) for n in NODES}
    )


def moved(before):
    """The catalog after its move, and how many replicas that copied."""
    after = changes.finished(changes.planned(before))
    assert changes.planned(after) is None
    assert all(len({*shard} & {*after.members}) == after.replicas for shard in after.shards)
    load = Counter(node for shard in after.shards for node in shard)
    assert max(load.values()) - min(load[node] for node in after.members) <= 1
    return after, sum(
        len({*new} - {*old}) for old, new in zip(before.shards, after.shards, strict=True)
    )


@seeded
@given(groups, subsets)
def test_a_majority_is_a_set_that_outnumbers_the_rest(group, nodes):
    assert has_majority(group, nodes) == (len(set(group) & nodes) > len(set(group) - nodes))


@seeded
@given(st.lists(groups, min_size=1), subsets, subsets)
def test_two_quorums_meet_in_every_group(all_groups, one, other):
    if covers(all_groups, one) and covers(all_groups, other):
        assert all(one & other & set(group) for group in all_groups)
    assert not (covers(all_groups, one) and covers(all_groups, set(NODES) - one))


@seeded
@given(groups, st.dictionaries(st.sampled_from(NODES), st.integers(0, 5)))
def test_the_mark_held_by_a_majority(group, marks):
    majorities = combinations(group, len(group) // 2 + 1)
    best = max(min(marks.get(node, 0) for node in nodes) for nodes in majorities)
    assert held_by_majority(group, marks) == best


@pytest.mark.parametrize(
    ("nodes", "replicas", "council"), [(1, 1, 1), (2, 1, 1), (3, 1, 3), (5, 3, 3), (7, 5, 5)]
)
def test_shards_are_spread_evenly_over_distinct_nodes(nodes, replicas, council):
    placement = Placement(catalog(nodes, replicas))
    assert placement.council == NODES[:council]
    assert all(len(set(group)) == replicas for group in placement.groups)
    load = Counter(node for shard in range(64) for node in placement.group_of[shard])
    assert len(load) == nodes
    assert max(load.values()) - min(load.values()) <= replicas


def test_the_shard_of_a_key_never_changes():
    # Stored data depends on these.
    shards = [catalog(3, 3).item(KV, key).shard for key in (b"a", b"account/1", "é".encode())]
    assert shards == [31, 11, 51]


@seeded
@given(groups, groups, subsets)
def test_a_moving_group_needs_a_majority_of_both_sets(old, new, nodes):
    joint = Joint(old, new)
    assert has_majority(joint, nodes) == (has_majority(old, nodes) and has_majority(new, nodes))
    assert len({joint, tuple(joint)}) == 2


@pytest.mark.parametrize(("nodes", "replicas"), [(1, 1), (3, 1), (3, 3), (4, 3), (6, 3), (5, 5)])
def test_joining_and_leaving_copy_little_more_than_they_must(nodes, replicas):
    before = catalog(nodes, replicas)
    assert changes.planned(before) is None
    grown, copied = moved(changes.admitted(before, "z", member("z")))
    assert copied <= 64 * replicas / (nodes + 1) + 1
    _, copied = moved(changes.dismissed(grown, "a"))
    assert copied <= 1.1 * sum("a" in shard for shard in grown.shards)


def test_a_pinned_shard_gets_a_stand_in_until_a_newcomer_takes_the_place():
    before = catalog(5, 3)
    shard = Placement(before).pin("abc")
    shrunk, _ = moved(changes.dismissed(before, "b"))
    assert Placement(shrunk).group_of[shard] in (tuple("acd"), tuple("ace"))
    grown, _ = moved(changes.admitted(shrunk, "z", member("z")))
    assert Placement(grown).group_of[shard] == tuple("acz")
