"""A checkpoint's syncs are a thread's work, and no crash or failure among them loses a commit."""

import asyncio
import errno
import os
import shutil
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path
from random import Random

import pytest

from quorlite.nodes import write_queue
from quorlite.nodes.database import Database
from quorlite.nodes.directory import DATABASE_FILE
from quorlite.protocol.supervisor import Supervisor
from quorlite.server.runtime import disk as file_disk
from quorlite.server.runtime.disk import FileDisk

FILES = (DATABASE_FILE, f"{DATABASE_FILE}-wal")
FACTS = "SELECT name, value FROM facts WHERE name GLOB 'fact*' ORDER BY name"
ONLOOKER = """
import apsw, sys
connection = apsw.Connection(sys.argv[1], apsw.SQLITE_OPEN_READONLY)
print(connection.pragma("schema_version"), flush=True)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def frequent_checkpoints(monkeypatch):
    monkeypatch.setattr(file_disk, "CHECKPOINT_PAGES", 12)
    monkeypatch.setattr(write_queue, "BATCHES", 1000)


def start(directory):
    disk, supervisor = FileDisk(directory), Supervisor()
    return disk, supervisor, Database(disk, supervisor)


def change(database, number):
    database.remember(f"fact {number % 7}", f"{number:04}" * 700)
    database.remember("number", number)


def name_of(descriptor, directory):
    inode = os.fstat(descriptor).st_ino
    return next((name for name in FILES if (directory / name).stat().st_ino == inode), None)


def number_kept(directory):
    """Open a directory, check that it is one whole commit, and say which."""
    _, supervisor, database = start(directory)
    try:
        assert database.execute("PRAGMA integrity_check").get == "ok"
        number = database.recall("number", int) or 0
        for earlier in range(max(1, number - 6), number + 1):
            assert database.recall(f"fact {earlier % 7}", str) == f"{earlier:04}" * 700
        return number
    finally:
        supervisor.stop()


async def test_the_loop_goes_on_reading_and_writing_while_a_checkpoint_waits(tmp_path, monkeypatch):
    disk, supervisor, database = start(tmp_path)
    fsync, waiting, may_end = write_queue._fsync, threading.Event(), threading.Event()

    def stalled(descriptor):
        if name_of(descriptor, tmp_path) == DATABASE_FILE:
            assert threading.current_thread() is not threading.main_thread()
            waiting.set()
            may_end.wait()
        fsync(descriptor)

    monkeypatch.setattr(write_queue, "_fsync", stalled)
    for number in range(1, 10):
        change(database, number)
        database.commit()
    synced = asyncio.ensure_future(database.synced())
    assert await asyncio.to_thread(waiting.wait, 30)
    log = (tmp_path / FILES[1]).read_bytes()
    for number in range(10, 40):
        change(database, number)
        database.commit()
        with closing(disk.open_reader()) as reader:
            assert reader.execute(FACTS).fetchall() == database.execute(FACTS).fetchall()
    assert disk.scrub(0, 1000) is None
    assert not synced.done() and (tmp_path / FILES[1]).read_bytes() == log
    may_end.set()
    await synced
    monkeypatch.setattr(write_queue, "_fsync", fsync)
    supervisor.stop()
    disk._lock.close()
    assert number_kept(tmp_path) == 39


async def test_a_power_loss_before_any_sync_keeps_what_was_answered(tmp_path, monkeypatch):
    live, random = tmp_path / "live", Random(0)
    _, supervisor, database = start(live)
    durable = {name: (live / name).read_bytes() for name in FILES}
    losses, answered = [], 0

    def with_some_blocks_lost(name):
        kept, now = bytearray(durable[name]), (live / name).read_bytes()
        kept += bytes(max(0, len(now) - len(kept)))
        for at in range(0, len(now), 4096):
            if random.random() < 0.5:
                kept[at : at + len(now[at : at + 4096])] = now[at : at + 4096]
        return kept

    def fsync(descriptor):
        losses.append((answered, {name: with_some_blocks_lost(name) for name in FILES}))
        name = name_of(descriptor, live)
        durable[name] = (live / name).read_bytes()

    with monkeypatch.context() as patch:
        patch.setattr(write_queue, "_fsync", fsync)
        for number in range(1, 17):
            change(database, number)
            database.commit()
            if random.random() < 0.5:
                await database.synced()
                answered = number
        supervisor.stop()
    for place, (answered, files) in enumerate(losses):
        (directory := tmp_path / str(place)).mkdir()
        for name, content in files.items():
            Path(directory, name).write_bytes(content)
        assert number_kept(directory) >= answered
    assert len(losses) > 16


async def test_a_commit_reaches_the_log_in_one_write(tmp_path, monkeypatch):
    _, supervisor, database = start(tmp_path)
    await database.synced()
    pwrite, written = os.pwrite, []

    def noting(descriptor, data, offset):
        written.append(name_of(descriptor, tmp_path))
        return pwrite(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", noting)
    change(database, 1)
    await database.synced()
    assert written.count(FILES[1]) == 1
    supervisor.stop()


@pytest.mark.parametrize(("limit", "value"), [("BATCHES", 3), ("BATCH_BYTES", 10_000)])
async def test_past_a_limit_the_writes_are_made_at_once(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(write_queue, limit, value)
    _, supervisor, database = start(tmp_path / "live")
    for number in range(1, 30):
        change(database, number)
        database.commit()
    killed = shutil.copytree(tmp_path / "live", tmp_path / "killed")
    supervisor.stop()
    assert number_kept(killed) > 20


@pytest.mark.parametrize("at_close", [False, True])
async def test_a_checkpoint_that_fails_leaves_the_log_alone(tmp_path, monkeypatch, at_close):
    disk, supervisor, database = start(tmp_path)
    change(database, 1)
    await database.synced()
    pwrite = os.pwrite

    def failing(descriptor, data, offset):
        if name_of(descriptor, tmp_path) == DATABASE_FILE:
            raise OSError(errno.ENOSPC, "full")
        return pwrite(descriptor, data, offset)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", failing)
        if at_close:
            supervisor.stop()
        else:
            for number in range(2, 30):
                change(database, number)
                database.commit()
            supervisor.on_stop((stopped := asyncio.Event()).set)
            database.after_sync(lambda: pytest.fail("a sync after a failed write was answered"))
            await stopped.wait()
            assert supervisor.failure.errno == errno.ENOSPC
    disk._lock.close()
    assert 1 <= number_kept(tmp_path) < 29


@pytest.mark.parametrize("log_is_new", [False, True])
async def test_a_kill_keeps_a_commit_that_outgrew_the_cache(tmp_path, monkeypatch, log_is_new):
    """SQLite rewrites such a commit's checksums, going on from one that may still be queued."""
    monkeypatch.setattr(file_disk, "PAGE_CACHE_KIB", 40)
    _, supervisor, database = start(tmp_path / "live")
    # The log's file is then long, and has been copied to the database.
    database.remember("ballast", bytes(1_000_000))
    await database.synced()
    database.connection.wal_autocheckpoint(0)
    if not log_is_new:
        change(database, 1)
        database.commit()
    for number in range(2, 30):
        change(database, number)
        database.remember("ballast", bytes([number]) * 60_000)
    database.commit()
    await database.synced()
    killed = shutil.copytree(tmp_path / "live", tmp_path / "killed")
    supervisor.stop()
    assert number_kept(killed) == 29


async def test_writes_that_were_never_made_are_forgotten_though_a_program_has_the_files(tmp_path):
    """The other program keeps SQLite's index of the log alive, which lists the queued writes."""
    disk, supervisor, database = start(tmp_path)
    database.remember("ballast", bytes(200_000))
    await database.synced()
    change(database, 1)
    await database.synced()
    command = [sys.executable, "-c", ONLOOKER, str(tmp_path / DATABASE_FILE)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as onlooker:
        assert onlooker.stdout.readline()
        change(database, 2)
        database.commit()
        supervisor.stop(OSError(errno.ENOSPC, "full"))
        disk._lock.close()
        assert number_kept(tmp_path) == 1
