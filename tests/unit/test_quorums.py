from collections import Counter
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quorlite.protocol.catalog import KV, Plan
from quorlite.replication.placement import Placement, covers, found, has_majority, held_by_majority
from support import seeded

NODES = tuple("abcdefg")
groups = st.sets(st.sampled_from(NODES), min_size=1).map(lambda nodes: tuple(sorted(nodes)))
subsets = st.sets(st.sampled_from(NODES))


def catalog(nodes, replicas):
    return found(Plan(NODES[:nodes], replicas, 64), {node: node for node in NODES})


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
    assert all(len(set(group)) == replicas for group in placement.group_of.values())
    load = Counter(node for group in placement.group_of.values() for node in group)
    assert len(load) == nodes
    assert max(load.values()) - min(load.values()) <= replicas


def test_the_shard_of_a_key_never_changes():
    # Stored data depends on these.
    shards = [catalog(3, 3).item(KV, key).shard for key in (b"a", b"account/1", "é".encode())]
    assert shards == [31, 11, 51]
