"""Queries read the database as of one commit, and hold back no checkpoint however long they run."""

import errno
import os
import sys
import threading
from contextlib import ExitStack, closing
from random import Random

import pytest

from quorlite.nodes import checksums, images
from quorlite.nodes.checksums import FRAME_BYTES, PAGE_BYTES
from quorlite.nodes.database import Database
from quorlite.nodes.directory import DATABASE_FILE
from quorlite.protocol.supervisor import Supervisor
from quorlite.server.runtime import disk as file_disk
from quorlite.server.runtime.disk import FileDisk

CHECKPOINT_PAGES, ROWS = 30, 60
ALL = "SELECT * FROM t ORDER BY id"


@pytest.fixture
async def opened(tmp_path, monkeypatch):
    monkeypatch.setattr(file_disk, "CHECKPOINT_PAGES", CHECKPOINT_PAGES)
    monkeypatch.setattr("quorlite.nodes.write_queue._fsync", lambda descriptor: None)
    disk, supervisor = FileDisk(tmp_path), Supervisor()
    database = Database(disk, supervisor)
    database.execute("CREATE TABLE t (id INTEGER PRIMARY KEY, amount, padding)")
    for number in range(ROWS):
        database.execute("INSERT INTO t VALUES (?, 0, zeroblob(3000))", (number,))
        database.commit()
    yield disk, database
    supervisor.stop()


def transfer(database, random):
    """Keep the sum at 0, while the file grows, shrinks and has its pages moved."""
    for amount in (1, -1):
        database.execute(
            "UPDATE t SET amount = amount + ?, padding = ? WHERE id = ?",
            (amount, random.randbytes(random.choice((10, 3000, 9000))), random.randrange(ROWS)),
        )
    database.execute("PRAGMA incremental_vacuum").fetchall()
    database.commit()


def begin(disk, cleanup):
    reader = cleanup.enter_context(closing(disk.open_reader()))
    reader.execute("BEGIN; SELECT 1 FROM t LIMIT 1").fetchall()
    return reader


async def test_overlapping_queries_and_an_endless_one_leave_the_log_small(opened, tmp_path):
    (disk, database), random = opened, Random(0)
    with ExitStack() as cleanup:
        endless, first = begin(disk, cleanup), database.execute(ALL).fetchall()
        running, most_pages, most_copied = [], 0, 0
        for number in range(400):
            transfer(database, random)
            most_pages = max(most_pages, database.connection.pragma("page_count"))
            most_copied = max(most_copied, disk._images.copies.size_bytes // PAGE_BYTES)
            if number % 9 == 0:
                running.append((begin(disk, cleanup), database.execute(ALL).fetchall()))
            if len(running) > 3:
                reader, expected = running.pop(0)
                assert reader.execute(ALL).fetchall() == expected
                reader.execute("COMMIT")
        await database.synced()
        assert (
            tmp_path / f"{DATABASE_FILE}-wal"
        ).stat().st_size < 2 * CHECKPOINT_PAGES * FRAME_BYTES
        assert len(disk._vfs.logged) < 2 * CHECKPOINT_PAGES
        assert ROWS < most_copied < 3 * most_pages
        assert endless.execute(ALL).fetchall() == first
        assert endless.pragma("integrity_check") == "ok"
        endless.execute("COMMIT")
        assert endless.execute(ALL).fetchall() == database.execute(ALL).fetchall()
    assert disk._images.copies.size_bytes == 0


async def test_a_query_sees_nothing_of_a_transaction_that_has_outgrown_the_cache(opened):
    disk, database = opened
    before, logged = database.execute(ALL).fetchall(), disk._vfs.last_committed
    database.execute("PRAGMA cache_size = 5; UPDATE t SET amount = 1; UPDATE t SET amount = 2")
    assert max(disk._vfs.logged) > logged
    with closing(disk.open_reader()) as reader:
        assert reader.execute(ALL).fetchall() == before
        database.execute("ALTER TABLE t ADD later")
        database.commit()
        assert reader.execute(ALL).fetchall() == database.execute(ALL).fetchall() != before


async def test_a_query_may_begin_between_any_two_writes_of_a_commit(opened, monkeypatch):
    """That holds only while SQLite writes a frame's header after its page, as not all builds do."""
    (disk, database), random, answers = opened, Random(0), []
    write = checksums._LogFile.xWrite

    def write_and_read(file, data, offset):
        write(file, data, offset)
        answers.append(reader.execute("SELECT sum(amount), count(*) FROM t").get)

    with closing(disk.open_reader()) as reader, monkeypatch.context() as patch:
        patch.setattr(checksums._LogFile, "xWrite", write_and_read)
        for cached in (2, 100) * 5:
            database.execute(f"PRAGMA cache_size = {cached}")
            transfer(database, random)
    assert len(answers) > 100
    assert set(answers) == {(0, ROWS)}


async def test_without_room_for_copies_the_query_fails_and_the_writer_goes_on(opened, monkeypatch):
    def full(taken):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (disk, database), random = opened, Random(0)
    monkeypatch.setattr(images, "check_free_disk", full)
    with ExitStack() as cleanup:
        reader = begin(disk, cleanup)
        for _ in range(50):
            transfer(database, random)
        await database.synced()
        with pytest.raises(OSError, match="could not keep its pages: No space"):
            reader.execute(ALL).fetchall()
        assert begin(disk, cleanup).execute(ALL).fetchall() == database.execute(ALL).fetchall()


@pytest.mark.long
@pytest.mark.parametrize("cached_pages", [8, 1000])
async def test_threads_read_whole_commits_beside_checkpoints(opened, monkeypatch, cached_pages):
    (disk, database), random = opened, Random(0)
    monkeypatch.setattr(images, "CACHED_PAGES", cached_pages)
    ended, answers = threading.Event(), []

    def read(reader):
        with closing(reader):
            while not ended.is_set():
                try:
                    answers.append(reader.execute("SELECT sum(amount), count(*) FROM t").get)
                    answers.append((reader.pragma("quick_check") != "ok", ROWS))
                except Exception as failure:
                    answers.append(repr(failure))

    threads = [threading.Thread(target=read, args=(disk.open_reader(),)) for _ in range(3)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    for thread in threads:
        thread.start()
    try:
        while len(answers) < 600:
            for _ in range(5):
                transfer(database, random)
            await database.synced()
    finally:
        ended.set()
        sys.setswitchinterval(interval)
        for thread in threads:
            thread.join()
    assert set(answers) == {(0, ROWS)}
