"""The chains of replaced versions, beside a plain list of every write."""

from itertools import islice, pairwise
from random import Random

import pytest
from stores import new_store

from quorlite.chaos.inspection import broken_chains
from quorlite.nodes import history
from quorlite.nodes.checksums import PAGE_BYTES
from quorlite.nodes.store import COPY_START
from quorlite.nodes.tables import BEFORE_ALL
from quorlite.nodes.write_log import end_of
from quorlite.protocol.catalog import KV
from quorlite.protocol.fragments import TableRead
from quorlite.protocol.items import ABSENT, Change, Item, Row, Span
from quorlite.query.execute.workspace import _view

ITEMS = [Item(KV.id, key, shard) for key in (b"", b"a") for shard in (0, 1)]
LATEST = 150


def change(item, version):
    values = ("k", repr((item.key, item.shard, version)), None, None)
    return Change(item, Row(version, None if version % 7 == 0 else values))


def connection_of(store):
    return store.log._database.connection


def filled(seed):
    """Give a store whose writes came in batches, some of them late or twice, and those writes."""
    random, store = Random(seed), new_store()
    written = {change(random.choice(ITEMS), random.randint(1, LATEST)) for _ in range(200)}
    coming = sorted(written, key=repr)
    coming += random.sample(coming, 40)
    lateness = random.choice([0, 10, 1000])
    coming.sort(key=lambda each: each.row.version + random.random() * lateness)
    while coming:
        size = random.randint(1, 30)
        store.write(coming[:size])
        store.flush()
        del coming[:size]
    return store, written


def check(store, written, since=0):
    assert broken_chains("it", connection_of(store)) == []
    stored = [each for _, each in store.versions(COPY_START)]
    assert stored == sorted(written, key=lambda each: (each.item, -each.row.version))
    for at in range(since, LATEST + 1, 3):
        then = {each.item: each for each in stored[::-1] if each.row.version <= at}
        for item in ITEMS:
            assert store.read(item, at) == (then[item].row if item in then else ABSENT)
        scanned = [each for each in store.scan(Span(KV.id), False, at) if each.row.version]
        assert scanned == list(then.values())[::-1]
        replaced = {c for c in then.values() if c.row.values and c.row != store.read(c.item)}
        assert set(store.tables[KV.id].replaced_since(at, 9)) == replaced


@pytest.mark.parametrize("seed", range(8))
def test_snapshots_stay_right_as_versions_are_written_dropped_and_collected(seed):
    store, written = filled(seed)
    check(store, written)
    random = Random(seed)
    for item in ITEMS:
        above = random.choice([BEFORE_ALL, random.randrange(LATEST)])
        through = random.choice([LATEST, random.randint(max(above, 0), LATEST)])
        store.tables[KV.id].drop_versions(item, above, through)
        gone = {c for c in written if c.item == item and above < c.row.version <= through}
        store.log.remove_all((c.row.version, KV.id, item.key, item.shard) for c in gone)
        written -= gone
    check(store, written)
    horizon = random.randrange(LATEST)
    entries = store.log_page(None, end_of(0), horizon)
    for entry in sorted(store.tables[KV.id].history.replacing(entries) if entries else ()):
        store.drop_history(entry)
    in_order = sorted(written, key=lambda each: each.row.version)
    oldest = {each.item: each.row.version for each in in_order if each.row.version <= horizon}
    check(store, {c for c in written if c.row.version >= oldest.get(c.item, 0)}, since=horizon)


def test_a_copy_that_is_made_beside_writes_lacks_no_earlier_version():
    (source, written), copy, place = filled(0), new_store(), COPY_START
    while page := list(islice(source.versions(place), 7)):
        place, last = page[-1]
        copy.write([each for _, each in page if each.row.version <= LATEST])
        copy.flush()
        # One write is late, and lands just behind the copy. The other replaces the current row.
        newest = source.read(last.item).version
        source.write([change(last.item, last.row.version + 1), change(last.item, newest + LATEST)])
    assert {each for _, each in copy.versions(COPY_START)} >= written
    assert broken_chains("the copy", connection_of(copy)) == []


def test_a_history_with_holes_and_strays_is_chained_afresh():
    store, written = filled(1)
    connection = connection_of(store)
    current = {store.read(item).version for item in ITEMS}
    connection.execute(
        "DROP INDEX links_1; DROP INDEX landmarks_1;"
        "UPDATE history_1 SET until = version; DELETE FROM history_1 WHERE version % 5 = 0;"
        "INSERT INTO history_1 SELECT * FROM history_1 WHERE version % 4 = 0;"
        "INSERT INTO history_1 SELECT version, * FROM rows_1;"
        "INSERT INTO history_1 (until, key, shard, version, live) VALUES (3, x'ff', 0, 3, 0)"
    )
    assert broken_chains("it", connection)
    history.link(connection, KV.id)
    kept = {c for c in written if c.row.version % 5 or c.row == store.read(c.item)}
    assert current <= {each.row.version for each in kept}
    check(store, kept)


@pytest.mark.parametrize("pace", [1, 2, 16, 1000])
def test_an_old_version_of_a_busy_key_is_found_in_few_steps(pace):
    store, versions = new_store(), range(1, 4000 * pace, pace)
    store.write([change(ITEMS[0], version) for version in versions])
    steps = []
    connection_of(store).set_progress_handler(lambda: bool(steps.append(1)), 100)
    for version in versions[::40]:
        assert store.read(ITEMS[0], version).version == version
    # Following the whole chain would take over 50,000 of these.
    assert len(steps) < 1500


def test_an_overwrite_writes_no_more_pages_when_the_history_is_long():
    store, random = new_store(), Random(0)
    items = [Item(KV.id, number.to_bytes(8), 0) for number in range(1000)]

    def pages_after(version, count):
        store.write([change(item, version) for item in random.sample(items, count)])
        store.publish()
        file = connection_of(store).serialize("main")
        return {file[start : start + PAGE_BYTES] for start in range(0, len(file), PAGE_BYTES)}

    def pages_written(versions):
        files = [pages_after(version, 100) for version in versions]
        return sum(len(after - before) for before, after in pairwise(files))

    pages_after(1, 1000)
    at_first = pages_written(range(2, 12))
    for version in range(12, 42):
        pages_after(version, 1000)
    assert 0 < pages_written(range(42, 52)) < 1.4 * at_first


def test_a_chain_that_damage_has_bent_into_a_circle_is_not_followed_for_ever():
    store = new_store()
    store.write([change(ITEMS[0], version) for version in (1, 2, 3)])
    store.flush()
    connection_of(store).execute("UPDATE history_1 SET version = 3 WHERE version = 1")
    assert store.read(ITEMS[0], 1) == ABSENT
    assert [each.row.version for _, each in islice(store.versions(COPY_START), 9)] == [3, 2]


def test_a_join_at_an_old_snapshot_goes_through_the_later_writes_once():
    store, count = new_store(), 500
    items = [Item(KV.id, number.to_bytes(8), 0) for number in range(count)]
    store.write([Change(item, Row(1, (str(item.key), "old"))) for item in items])
    store.write([change(ITEMS[0], version) for version in range(1, count)])
    store.write([change(item, 2) for item in items[::2]])
    store.flush()
    views = ", ".join(_view(TableRead(side, KV.id, (0,), (0,)), True) for side in (0, 1))
    query, steps = f"WITH {views} SELECT c0_0 FROM u0 CROSS JOIN u1 WHERE c0_0 = c1_0", []
    connection = connection_of(store)
    connection.set_progress_handler(lambda: bool(steps.append(1)), count)
    assert len(connection.execute(query, {"at": 1}).fetchall()) == count + 1
    assert len(steps) < count
