"""Indexes are built, and tables dropped, in slices that are small whatever the table's size."""

import re
import shutil
from contextlib import closing
from itertools import pairwise
from random import Random

import pytest
from msgspec.structs import replace
from stored_replica import stored_replica

from quorlite.nodes import background, index_build, layout, stand_ins, upkeep
from quorlite.nodes.checksums import PAGE_BYTES
from quorlite.nodes.directory import DataDirectory
from quorlite.nodes.orderings import stored_index
from quorlite.nodes.shedding import drop_rows
from quorlite.protocol import limits
from quorlite.protocol.catalog import MARKERS, Column, Table
from quorlite.protocol.items import Computation, Item, Ordering, Term
from quorlite.server.runtime import disk as file_disk

TABLE = Table(9, (Column("INTEGER"), Column("TEXT", "NOCASE"), Column("REAL"), Column("BLOB")))
IS_ODD = Computation((0,), "t", "CREATE TABLE t (a); CREATE INDEX i ON t (1) WHERE a % 2", "a % 2")
INDEXES = (
    "c1 DESC, c2, c0",
    "c3 COLLATE RTRIM, c1 COLLATE BINARY DESC",
    stored_index(Ordering((Term(2, "BINARY", True),), IS_ODD)),
    # Storage format 2 has such terms.
    "replace(c1, ' DESC', 'a') COLLATE NOCASE DESC, c0 COLLATE BINARY",
)
LEFT_OVER = "SELECT name FROM sqlite_master WHERE name GLOB 'building*' OR name GLOB 'discarded*'"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("quorlite.nodes.write_queue._fsync", lambda descriptor: None)
    monkeypatch.setattr(limits, "REPAIR_SECONDS", 0.01)
    monkeypatch.setattr(background, "REST_SECONDS", 0)


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(layout, "INDEX_AT_ONCE_ROWS", 10)
    monkeypatch.setattr(stand_ins, "AT_ONCE_PAGES", 1)
    monkeypatch.setattr(index_build, "LOADED_ROWS", 60)
    monkeypatch.setattr(limits, "SLICE_ROWS", 30)
    monkeypatch.setattr(limits, "SLICE_BYTES", 20_000)
    monkeypatch.setattr(background, "STEPS_A_SLICE", 1)
    monkeypatch.setattr(upkeep, "RETURNED_PAGES", 20)


def odd_row(random):
    if random.random() < 0.1:
        return None
    text = random.choice((None, "a", "A", "b DESC", "é\0x", "z" * 5000, str(random.random())))
    mixed = random.choice((None, 1, 1.0, -2.5, "x", "x ", b"", b"\0", 2**63 - 1))
    return (random.randrange(50), text, random.choice((None, 4.0, 0.5, 1e300, "no")), mixed)


def fill(replica, rows, padding):
    random = Random(0)
    replica.define(TABLE)
    for start in range(0, rows, 500):
        keys = range(start, min(start + 500, rows))
        replica.write(9, {k: (k, str(random.random()), None, bytes(padding)) for k in keys})


def with_indexes(*indexes, revision=1):
    return replace(TABLE, indexes=indexes, revision=revision)


def churn(replica, random):
    """Change, add and collect rows. Collecting the last frees a rowid for another row."""
    replica.write(9, {random.randrange(330): odd_row(random) for _ in range(8)})
    last = replica.database.execute("SELECT key FROM rows_9 ORDER BY rowid DESC LIMIT 1").get
    version = replica.write(9, {int.from_bytes(last): None})
    replica.store.retire((version, 9, last, 0), even_live=False)


def drop(replica):
    version = replica.mark(9, None)
    replica.store.raise_horizon([0], version)
    replica.store.drop_history((version, MARKERS.id, (9).to_bytes(8), 0))


def check_whole(replica, indexes):
    assert replica.connection.pragma("integrity_check") == "ok"
    assert replica.store.index_names.get(9, {}).keys() == {*indexes}
    assert replica.database.execute(LEFT_OVER).fetchall() == []


async def test_every_kind_of_index_is_built_beside_writes_and_then_dropped(tmp_path, small):
    random = Random(0)
    async with stored_replica(tmp_path) as replica:
        replica.define(TABLE)
        replica.write(9, {key: odd_row(random) for key in range(300)})
        with closing(replica.disk.open_reader()) as reader:
            reader.execute("SELECT count(*) FROM rows_9").fetchall()
            shown = []
            replica.after_slice = lambda: (
                shown.extend(replica.store.index_builds()[:1]),
                replica.store.index_builds() and churn(replica, random),
            )
            replica.start_jobs()
            replica.define(with_indexes(*INDEXES))
            await replica.until_indexed()
            await replica.until(lambda: not replica.store.layout.stand_ins.discarded)
            check_whole(replica, INDEXES)
            assert len({done for _, done, total in shown if 0 < done < total}) > 4
            replica.database.commit()
            name = replica.store.index_names[9][INDEXES[0]]
            searched = f"SELECT count(c1) FROM rows_9 INDEXED BY {name}"
            assert reader.execute(searched).get == replica.database.execute(searched).get
            assert reader.pragma("integrity_check") == "ok"
        replica.define(with_indexes(revision=2))
        assert len(replica.store.layout.stand_ins.discarded) >= 3
        await replica.until_reclaimed()
        check_whole(replica, ())


@pytest.mark.long
async def test_a_kill_after_any_slice_is_harmless(tmp_path, small):
    random, kills, wanted = Random(1), [], INDEXES[::2]

    def keep_files():
        if replica.store.index_builds():
            churn(replica, random)
        if replica.database.execute(LEFT_OVER).fetchall() or replica.most_written > 15:
            ignored = shutil.ignore_patterns("*reserve*")
            kills.append(
                shutil.copytree(tmp_path / "live", tmp_path / str(len(kills)), False, ignored)
            )
        replica.most_written = 0

    async with stored_replica(tmp_path / "live") as replica:
        replica.define(TABLE)
        replica.write(9, {key: odd_row(random) for key in range(200)})
        replica.after_slice = keep_files
        replica.start_jobs()
        replica.define(with_indexes(*wanted))
        await replica.until_indexed()
        drop(replica)
        await replica.until_reclaimed()
    assert len(kills) > 30
    for number, directory in enumerate(kills):
        if number % 5 == 4:
            # As when damage is found in the middle of the work.
            DataDirectory(directory).rewrite(True, lambda: True)
        async with stored_replica(directory) as replica:
            for (finding,) in replica.database.execute("PRAGMA integrity_check").fetchall():
                assert re.fullmatch(
                    r"ok|wrong # of entries in index (building|discarded).*", finding
                )
            assert not replica.store.losses.counts()
            replica.start_jobs()
            await replica.until_indexed()
            await replica.until(lambda: not replica.store.layout.stand_ins.discarded)
            check_whole(replica, wanted if 9 in replica.store.tables else ())
            assert replica.disk.scrub(0, 10**6) is None


@pytest.mark.parametrize("change", ["index", "column", "table"])
async def test_a_change_of_definition_in_the_middle_of_a_build(tmp_path, small, change):
    def change_once():
        if replica.store.index_builds()[0][1] > 150:
            replica.after_slice = lambda: None
            drop(replica) if change == "table" else replica.define(later)

    later = with_indexes(INDEXES[change == "index"], revision=2)
    later = replace(later, columns=(*TABLE.columns, Column("TEXT", default="new")))
    async with stored_replica(tmp_path) as replica:
        fill(replica, 400, 0)
        replica.define(with_indexes(INDEXES[0]))
        replica.after_slice = change_once
        replica.start_jobs()
        await replica.until_indexed()
        await replica.until(lambda: not replica.store.layout.stand_ins.discarded)
        check_whole(replica, () if change == "table" else later.indexes)


async def test_a_sort_that_fails_is_tried_again(tmp_path, small, monkeypatch, caplog):
    sort = index_build.IndexBuild.sort

    def failing(build, reader):
        monkeypatch.setattr(index_build.IndexBuild, "sort", sort)
        reader.pragma("max_page_count", 2, schema="temp")
        sort(build, reader)

    monkeypatch.setattr(index_build.IndexBuild, "sort", failing)
    monkeypatch.setattr(upkeep, "SORT_AGAIN_SECONDS", 0)
    async with stored_replica(tmp_path) as replica:
        fill(replica, 400, 0)
        replica.define(with_indexes(INDEXES[0]))
        replica.start_jobs()
        await replica.until_indexed()
        check_whole(replica, INDEXES[:1])
    assert "an index cannot be sorted in TMPDIR yet: database or disk is full" in caplog.text


@pytest.mark.long
async def test_a_build_writes_the_index_about_once_and_takes_no_other_space(tmp_path):
    async with stored_replica(tmp_path) as replica:
        fill(replica, 60_000, 200)
        await replica.checkpoint()
        before = replica.file_pages()
        replica.start_jobs()
        replica.define(with_indexes("c1, c0"))
        await replica.until_indexed()
        await replica.checkpoint()
        name = replica.store.index_names[9]["c1, c0"]
        pages = replica.database.execute("SELECT count(*) FROM dbstat WHERE name = ?", (name,)).get
        assert 400 < pages < before / 5
        assert replica.file_pages() - before < 1.1 * pages
        assert replica.written < 4 * pages
        assert replica.most_written < 300


@pytest.mark.long
@pytest.mark.parametrize(("rows", "padding"), [(30_000, 500), (60, 1_000_000)])
async def test_a_dropped_table_goes_in_slices_and_the_file_shrinks(tmp_path, rows, padding):
    async with stored_replica(tmp_path) as replica:
        replica.define(with_indexes("c1", revision=0))
        random = Random(0)
        for keys in zip(*[iter(range(rows))] * (rows // 60), strict=True):
            replica.write(9, {k: (k, str(random.random()), None, bytes(padding)) for k in keys})
        # These lie at the end of the file, and have to be moved.
        replica.define(replace(TABLE, id=10))
        kept = {key: (key, "kept", 1.5, random.randbytes(9000)) for key in range(100)}
        replica.write(10, kept)
        replica.database.execute("DELETE FROM log")
        await replica.checkpoint()
        before, used = replica.file_pages(), replica.used_pages()
        drop(replica)
        assert abs(replica.used_pages() - used) < 10
        replica.start_jobs()
        await replica.until_reclaimed()
        assert replica.file_pages() < 350 < before / 10
        assert replica.most_written < 2 * upkeep.RETURNED_PAGES
        assert replica.most_visited < 100_000
        assert replica.most_log_bytes < 1.5 * file_disk.CHECKPOINT_PAGES * PAGE_BYTES
        check_whole(replica, ())
        assert {k: replica.store.read(Item(10, k.to_bytes(8), 0)).values for k in kept} == kept
        assert replica.disk.scrub(0, 10**6) is None


@pytest.mark.long
async def test_a_shard_that_has_left_goes_in_slices_and_the_file_shrinks(tmp_path, monkeypatch):
    monkeypatch.setattr(background, "STEPS_A_SLICE", 1)
    async with stored_replica(tmp_path) as replica:
        replica.define(TABLE)
        for key in range(40):
            replica.write(9, {key: (key, "", None, bytes(1_000_000))})
        await replica.checkpoint()
        used = [replica.used_pages()]
        replica.after_slice = lambda: used.append(replica.used_pages())
        replica.start_jobs()
        await drop_rows(replica.database, replica.store, {0: False})
        await replica.until_reclaimed()
        assert max(earlier - later for earlier, later in pairwise(used)) < used[0] / 4
        assert replica.file_pages() < 100
        assert replica.database.execute("SELECT count(*) FROM log").get == 0
