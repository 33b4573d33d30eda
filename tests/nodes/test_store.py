import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from stores import new_store

from quorlite.nodes.store import COPY_START
from quorlite.nodes.write_log import end_of
from quorlite.protocol.blocks import block_of
from quorlite.protocol.catalog import KV, MARKERS, Column, Table
from quorlite.protocol.items import ABSENT, Change, Item, Row, Span, Write
from support import seeded

TYPED = Table(7, (Column("INTEGER"), Column("REAL"), Column("BLOB")))


def change(key, version):
    return Change(
        Item(KV.id, key, 0),
        Row(version, None if version % 3 == 0 else ("k", str(version), None, None)),
    )


changes = st.builds(change, st.sampled_from([b"a", b"b"]), st.integers(1, 9))


@seeded
@given(st.lists(st.lists(changes, max_size=4), max_size=5), st.integers(0, 9))
def test_every_snapshot_is_right_whatever_order_writes_come_in(batches, horizon):
    store = new_store()
    for batch in batches:
        store.write(batch)
        store.flush()
    written = {change for batch in batches for change in batch}
    assert len(store.log_page([0], end_of(0), 9)) == len(written)
    for entry in store.log_page([0], end_of(0), horizon):
        store.drop_history(entry)
    for at in range(horizon, 10):
        scanned = {c.item: c.row for c in store.scan(Span(KV.id), False, at)}
        for item in {change.item for change in written}:
            rows = [c.row for c in written if c.item == item and c.row.version <= at]
            expected = max(rows, key=lambda row: row.version, default=ABSENT)
            assert store.read(item, at) == scanned[item] == expected


PADDED = Table(8, (Column("INTEGER"), Column("BLOB"), Column("TEXT", default="new")))
values = st.none() | st.integers(-(2**63), 2**63 - 1) | st.floats() | st.text() | st.binary()
padded_items = st.builds(Item, st.just(PADDED.id), st.binary(max_size=1), st.integers(0, 1))
padded_rows = st.builds(Row, st.integers(1, 9), st.none() | st.tuples(values, values))


@seeded
@given(
    st.lists(st.builds(Change, padded_items, padded_rows), max_size=4),
    st.lists(padded_items, min_size=1, max_size=5, unique_by=lambda item: item.key),
    st.tuples(values, values),
    st.integers(0, 9),
    st.booleans(),
)
def test_a_block_leaves_what_its_rows_would_one_by_one(earlier, items, row, complete, is_flushed):
    block = block_of([Write(item, row) for item in items], PADDED.id, len(row))
    whole, singly = stores = new_store(), new_store()
    for store in stores:
        store.write(earlier, [PADDED])
        if is_flushed:
            store.mark_complete([0], complete)
    written = {change.item.key for change in earlier}
    assert not (whole.has_none_of(block) and written & {item.key for item in items})
    whole.write_block(block, 5, [PADDED])
    singly.write([Change(item, Row(5, row)) for item in items], [PADDED])
    found = [
        repr((list(s.versions(COPY_START)), s.log_page(None, end_of(0), 9), s.writes))
        for s in stores
    ]
    assert found[0] == found[1]
    assert whole.shards_written == singly.shards_written


@pytest.mark.parametrize(("count", "width"), [(1, 1), (166, 1), (333, 1), (125, 6), (3, 1990)])
def test_a_block_of_any_shape_is_stored_with_each_value_in_its_place(count, width):
    table, store = Table(8, (Column("BLOB"),) * width), new_store()
    rows = {
        Item(8, number.to_bytes(2), number % 7): tuple(range(number, number + width))
        for number in range(count)
    }
    store.write_block(block_of([Write(*row) for row in rows.items()], 8, width), 3, [table])
    assert {c.item: c.row.values for c in store.scan(Span(8), False, 3)} == rows


def test_the_log_gives_only_the_shards_that_are_asked_for():
    store = new_store()
    store.write([Change(Item(KV.id, b"k", shard), Row(1, None)) for shard in range(5)])
    for shards in ([], [2], [3, 1, 2], [1, 3], [1, 1, 3]):
        assert {entry[3] for entry in store.log_page(shards, end_of(0), 9)} == set(shards)


def test_a_late_write_does_not_revive_a_collected_tombstone():
    store = new_store()
    store.write([change(b"a", 3)])
    store.mark_complete([0], 3)
    store.retire((3, KV.id, b"a", 0), even_live=False)
    store.write([change(b"a", 2)])
    assert store.read(Item(KV.id, b"a", 0)) == ABSENT


def test_logs_have_the_same_digest_only_if_they_have_the_same_entries():
    def digest(*keys, shard=0):
        store = new_store()
        store.write([Change(Item(KV.id, key, shard), Row(1, None)) for key in keys])
        store.flush()
        return store.log.digest([0, 1], None, end_of(0), 9)

    assert digest(b"a\0b", b"c") == digest(b"c", b"a\0b")
    unlike = [(b"a\0b", b"c"), (b"a\0c", b"c"), (b"a\0", b"bc"), (b"a\0b",), (b"\xff",), (b"\xfe",)]
    assert len({digest(b"\xff", shard=1), *(digest(*keys) for keys in unlike)}) == len(unlike) + 1


def test_a_digest_tells_which_commit_wrote_each_key():
    def digest(*versions):
        store, keys = new_store(), (b"a\0", b"b", b"c")
        store.write(map(change, keys, versions))
        store.flush()
        return store.log.digest([0], None, end_of(0), 9)

    unlike = [(1, 1, 2), (1, 2, 2), (1, 1, 3), (2, 1, 1), (1, 1, 1), ()]
    assert len({digest(*versions) for versions in unlike}) == len(unlike)


def test_rows_keep_their_types():
    store, item = new_store(), Item(TYPED.id, b"\0", 0)
    store.write([Change(item, Row(5, (-(2**63), 4.0, b"\0\xff")))], [TYPED])
    assert repr(store.read(item).values) == repr((-(2**63), 4.0, b"\0\xff"))


def test_staged_rows_stay_while_a_shard_may_yet_hear_that_they_were_adopted():
    """Shard 0 has passed over the adoption at 5, below its horizon. Shard 1 is far behind."""
    store, item = new_store(), Item(TYPED.id, b"k", 1)
    staged, adopted = (
        msgspec.structs.replace(TYPED, revision=revision, staged=not revision)
        for revision in (0, 1)
    )

    def mark(shard, version, table):
        values = table and (table.revision, msgspec.msgpack.encode(table))
        store.write([Change(Item(MARKERS.id, TYPED.id.to_bytes(8), shard), Row(version, values))])

    store.write([Change(item, Row(3, (1, 1.0, b"")))], [staged])
    mark(0, 7, None)
    store.raise_horizon([0], 8)
    store.mark_complete([0], 9)
    store.drop_abandoned()
    for version, table in ((2, staged), (5, adopted), (7, None)):
        mark(1, version, table)
    store.mark_complete([1], 9)
    assert not store.drop_abandoned()
    assert store.read(item, 6).values == (1, 1.0, b"")
