"""Runs `quorlite node` with a clock and an fsync that another process controls through a file.

It also notes in that file how much of SQLite's write-ahead log is synced. A kill leaves the rest in
the kernel's cache, so to imitate a power loss that part is cut off the log.
"""

import ctypes
import errno
import mmap
import os
import runpy
import sys
import time
from pathlib import Path
from typing import Any, Self

from quorlite.chaos.patching import replaced, wrapped
from quorlite.chaos.plants import planted
from quorlite.nodes import write_queue
from quorlite.nodes.checksums import FRAME_HEADER_BYTES, WAL_HEADER_BYTES
from quorlite.nodes.directory import DATABASE_FILE
from quorlite.nodes.reserve import Reserve
from quorlite.server.runtime import disk as file_disk

# From SQLite's description of its file formats.
WAL_PAGE_SIZE, WAL_SALT = slice(8, 12), slice(16, 24)
INDEX_BYTES = 136
INDEX_FRAMES, INDEX_SALT, INDEX_CHECKPOINTED = slice(16, 20), slice(32, 40), slice(128, 132)


class Controls(ctypes.Structure):
    """The controls are the memory that a faulty node shares with the process that runs chaos."""

    _fields_ = (
        ("skew_seconds", ctypes.c_double),
        ("sync_seconds", ctypes.c_double),
        ("sync_fails", ctypes.c_bool),
        ("crowded", ctypes.c_bool),
        # The log's salt in the high half and its frames in the low, so that one store sets both.
        ("synced", ctypes.c_uint64),
    )

    @classmethod
    def of(cls, directory: Path) -> Self:
        with directory.with_suffix(".controls").open("a+b") as file:
            file.truncate(ctypes.sizeof(cls))
            return cls.from_buffer(mmap.mmap(file.fileno(), 0))


def _position(index: bytes) -> int:
    frames = int.from_bytes(index[INDEX_FRAMES], sys.byteorder)
    return int.from_bytes(index[INDEX_SALT][:4]) << 32 | frames


def lose_unsynced(directory: Path) -> None:
    """Cut a killed node's write-ahead log back to its last sync, as a power loss could."""
    wal, shared = (directory / f"{DATABASE_FILE}-{end}" for end in ("wal", "shm"))
    if not (wal.exists() and shared.exists()):
        return
    index, synced = shared.read_bytes()[:INDEX_BYTES], Controls.of(directory).synced
    with wal.open("r+b") as log:
        header = log.read(WAL_HEADER_BYTES)
        if len(index) < INDEX_BYTES or header[WAL_SALT] != index[INDEX_SALT]:
            return
        # A checkpoint syncs the frames that it copies. A new salt means that the log began again.
        frames = int.from_bytes(index[INDEX_CHECKPOINTED], sys.byteorder)
        if synced >> 32 == _position(index) >> 32:
            frames = max(frames, synced & 0xFFFFFFFF)
        frame_bytes = FRAME_HEADER_BYTES + int.from_bytes(header[WAL_PAGE_SIZE])
        log.truncate(min(WAL_HEADER_BYTES + frames * frame_bytes, wal.stat().st_size))
    shared.unlink()


def main() -> None:
    plant = sys.argv.pop(1)
    directory = Path(sys.argv[sys.argv.index("--dir") + 1])
    controls, time_ns = Controls.of(directory), time.time_ns
    # These are never closed, since that would drop SQLite's locks on the same file.
    indexes: list[int] = []

    def opened(open_database: Any, disk: Any) -> Any:
        connection = open_database(disk)
        indexes.append(os.open(directory / f"{DATABASE_FILE}-shm", os.O_RDONLY))
        return connection

    def sync(original: Any, disk: Any, done: Any) -> None:
        position = _position(os.pread(indexes[-1], INDEX_BYTES, 0))

        def noted(failure: OSError | None) -> None:
            controls.synced = controls.synced if failure else position
            done(failure)

        original(disk, noted)

    def fsync(original: Any, descriptor: int) -> None:
        if controls.sync_seconds:
            time.sleep(controls.sync_seconds)
        if controls.sync_fails:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        original(descriptor)

    def refill(original: Any, reserve: Any) -> tuple[int, int]:
        capacity, free = original(reserve)
        return capacity, 0 if controls.crowded else free

    with (
        planted(plant or None),
        wrapped(file_disk.FileDisk, "open", opened),
        wrapped(file_disk.FileDisk, "sync", sync),
        wrapped(Reserve, "refill", refill),
        wrapped(write_queue, "_fsync", fsync),
        replaced(time, "time_ns", lambda: time_ns() + int(controls.skew_seconds * 1e9)),
    ):
        runpy.run_module("quorlite.cli", run_name="__main__")


if __name__ == "__main__":
    main()
