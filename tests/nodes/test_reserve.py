"""A node's real files live on their reserve when another program takes every free byte."""

import asyncio
import errno
import os
import shutil
from collections import namedtuple
from types import SimpleNamespace

import pytest

from quorlite.nodes.database import Database
from quorlite.nodes.directory import DATABASE_FILE
from quorlite.nodes.reserve import OPENING_BYTES, RESERVE_FILE, Reserve
from quorlite.protocol.limits import MIB
from quorlite.protocol.supervisor import Supervisor
from quorlite.server.runtime.disk import FileDisk

CAPACITY = 32 * MIB
WHOLE = CAPACITY // 8
Usage = namedtuple("Usage", "total used free")


class SmallDisk:
    """Fails a write that would take the directory past its share of the disk."""

    def __init__(self, directory, monkeypatch):
        self.directory, self.share = directory, CAPACITY
        pwrite = os.pwrite

        def write(descriptor, data, offset):
            if offset + len(data) - os.fstat(descriptor).st_size > self.free:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return pwrite(descriptor, data, offset)

        monkeypatch.setattr(os, "pwrite", write)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: Usage(CAPACITY, 0, self.free))

    @property
    def free(self):
        return max(0, self.share - sum(file.stat().st_size for file in self.directory.iterdir()))

    def crowd(self):
        self.share -= self.free


@pytest.fixture
async def node(tmp_path, monkeypatch):
    small, disk, supervisor = SmallDisk(tmp_path, monkeypatch), FileDisk(tmp_path), Supervisor()
    database = Database(disk, supervisor)
    await database.synced()
    assert disk.space().reserve == WHOLE
    yield SimpleNamespace(small=small, disk=disk, database=database, supervisor=supervisor)
    supervisor.stop()


async def test_only_what_a_write_needs_is_given_up_and_it_is_taken_back(node):
    node.supervisor.on_stop(asyncio.current_task().cancel)
    for number in range(300):
        node.small.crowd()
        node.disk.space()
        node.database.remember("clock", number)
        await node.database.synced()
    space = node.disk.space()
    assert WHOLE // 2 < space.reserve < WHOLE
    assert space.log == (node.small.directory / f"{DATABASE_FILE}-wal").stat().st_size
    node.small.share = CAPACITY
    assert node.disk.space().reserve == WHOLE


async def test_a_write_that_the_reserve_cannot_hold_stops_the_node(node):
    node.small.crowd()
    node.database.remember("large", bytes(2 * WHOLE))
    stopped = node.supervisor.loop.create_future()
    node.supervisor.on_stop(lambda: stopped.set_result(None))
    node.database.after_sync(lambda: pytest.fail("The write was acknowledged."))
    await stopped
    assert node.supervisor.failure.errno == errno.ENOSPC


def test_room_is_left_for_opening_the_database(tmp_path, monkeypatch):
    small, reserve = SmallDisk(tmp_path, monkeypatch), Reserve(tmp_path)
    reserve.refill()
    small.crowd()
    reserve.leave_free()
    assert reserve.refill() == (CAPACITY, OPENING_BYTES)
    assert (tmp_path / RESERVE_FILE).stat().st_size == WHOLE - OPENING_BYTES
    (tmp_path / RESERVE_FILE).unlink()
    small.crowd()
    with pytest.raises(OSError, match="No space left"):
        reserve.leave_free()


def test_a_quota_that_is_used_up_shows_as_a_full_disk(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    monkeypatch.setattr(os, "posix_fallocate", refuse, raising=False)
    assert Reserve(tmp_path).refill()[1] == 0
