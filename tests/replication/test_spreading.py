"""Shards, the council and placed tables spread over zones, whatever the changes of members."""

from collections import Counter
from itertools import combinations, combinations_with_replacement

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quorlite.protocol.catalog import COUNCIL_SHARD, Address, FoundingConfig, Member
from quorlite.query.schema.table_options import TableOptions, placing_of
from quorlite.replication.membership import changes
from quorlite.replication.placement import Placement
from support import seeded


def member(name, zone="-"):
    return Member(name, Address("", ""), zone=zone.strip("-"))


def founded(zones, replicas=3, shards=64):
    """A catalog with a node for each letter, which is its zone. A dash is a node without one."""
    members = {f"n{number}": member(f"n{number}", zone) for number, zone in enumerate(zones, 1)}
    named = {name: each.zone for name, each in members.items() if each.zone}
    return changes.founded(FoundingConfig(tuple(members), replicas, shards, named), members)


def moved(catalog):
    after = changes.finished(plan) if (plan := changes.planned(catalog)) else catalog
    assert changes.planned(after) is None
    return after


def copies(before, after):
    return sum(len({*new} - {*old}) for old, new in zip(before.shards, after.shards, strict=True))


def crowding(catalog, nodes):
    counts = Counter(catalog.members[node].zone or node for node in nodes)
    return sum(count**2 for count in counts.values())


def best_groups(catalog, size, among=None):
    groups = list(combinations(among or catalog.members, size))
    least = min(crowding(catalog, group) for group in groups)
    return [frozenset(group) for group in groups if crowding(catalog, group) == least]


def assert_spread(catalog, shards, size, among=None):
    best, group_of = best_groups(catalog, size, among), Placement(catalog).group_of
    assert {frozenset(group_of[shard]) for shard in shards} <= {*best}


def loads(catalog):
    counts = Counter(node for shard in catalog.shards for node in shard)
    return [counts[node] for node in catalog.members]


def table(catalog, **options):
    return placing_of(TableOptions(**options), Placement(catalog)).shards


zone = st.sampled_from("aabbcd-")
change = st.tuples(
    st.sampled_from(("join", "remove", "replace", "rezone", "replicas")), st.integers(0, 9), zone
)


def changed(catalog, kind, number, zone):
    names = list(catalog.members)
    name = names[number % len(names)]
    if kind == "join":
        return changes.admitted(catalog, new := f"j{catalog.epoch}", member(new, zone))
    if kind == "remove" and len(names) > 5:
        return changes.dismissed(catalog, name)
    if kind == "replace":
        return changes.admitted(catalog, name, member(f"d{catalog.epoch}", zone))
    if kind == "replicas":
        return changes.with_replicas(catalog, (1, 3, 5)[number % 3])
    return changes.rezoned(catalog, name, zone.strip("-"))


@pytest.mark.long
@seeded
@given(
    st.lists(zone, min_size=5, max_size=7), st.sampled_from((3, 5)), st.lists(change, max_size=4)
)
def test_every_group_is_as_spread_as_any_could_be_after_each_change(zones, replicas, steps):
    catalog = founded(zones, replicas, shards=16)
    tables = {count: table(catalog, replicas=count) for count in (2, 8 - replicas)}
    for step in [None, *steps]:
        catalog = moved(changed(catalog, *step)) if step else catalog
        assert_spread(catalog, range(16), catalog.replicas)
        assert_spread(catalog, [COUNCIL_SHARD], max(3, catalog.replicas))
        for count, shards in tables.items():
            assert_spread(catalog, shards, count)


@settings(seeded, max_examples=20)
@given(st.lists(zone, min_size=4, max_size=5), zone)
def test_no_spread_placement_is_more_even(zones, joining):
    catalog = moved(changes.admitted(founded(zones, shards=4), "z", member("z", joining)))
    unevenness = (
        sum(count**2 for count in Counter(node for group in groups for node in group).values())
        for groups in combinations_with_replacement(best_groups(catalog, 3), 4)
    )
    assert sum(load**2 for load in loads(catalog)) == min(unevenness)


@pytest.mark.parametrize(
    ("zones", "replicas", "fewest", "most"),
    [
        ("aabbcc", 3, 32, 32),
        ("aaabbb", 3, 32, 32),
        ("aabbccdd", 3, 24, 24),
        ("abcccc", 3, 16, 64),
        ("aaabbbccc", 5, 35, 36),
        ("aabb--", 3, 32, 32),
    ],
)
def test_a_new_cluster_is_as_even_as_its_zones_allow(zones, replicas, fewest, most):
    catalog = founded(zones, replicas)
    assert changes.planned(catalog) is None
    assert (min(loads(catalog)), max(loads(catalog))) == (fewest, most)


@pytest.mark.parametrize("zones", ["aabbcc", "aaabbb", "aabbccdd", "abcccc", "aaabbbccc", "aab-"])
@pytest.mark.parametrize("zone", "ac")
def test_joining_and_leaving_copy_little_more_than_they_must(zones, zone):
    before = moved(changes.admitted(founded(zones), "y", member("y", "b")))
    grown = moved(changes.admitted(before, "z", member("z", zone)))
    assert copies(before, grown) <= 1.1 * loads(grown)[-1]
    shrunk = moved(changes.dismissed(grown, "n1"))
    assert copies(grown, shrunk) <= 1.25 * loads(grown)[0]


def test_a_cluster_that_is_given_zones_copies_only_the_replicas_that_were_crowded():
    catalog = before = founded("------")
    for name, zone in zip(before.members, "aabbcc", strict=True):
        catalog = changes.rezoned(catalog, name, zone)
    after = moved(catalog)
    assert loads(after) == [32] * 6
    assert copies(before, after) == 64
    assert after.map.council == ("n1", "n3", "n5")


def test_a_table_that_names_its_nodes_is_spread_among_them_and_stays_there():
    catalog, named = founded("aabbcc"), ("n1", "n2", "n3", "n4")
    shards = table(catalog, replicas=2, nodes=named)
    assert_spread(catalog, shards, 2, among=named)
    groups = Placement(catalog).groups_of(shards)
    assert Placement(moved(changes.rezoned(catalog, "n3", "a"))).groups_of(shards) == groups


def test_a_stand_in_for_a_named_node_comes_from_a_zone_that_the_shard_lacks():
    catalog = founded("abcabcabc")
    shards = table(catalog, nodes=("n1", "n2", "n3"))
    for name in ("n1", "n2", "n3"):
        assert_spread(catalog := moved(changes.dismissed(catalog, name)), shards, 3)
