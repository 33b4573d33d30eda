"""Keeps a file of spare bytes in the data directory, for when another program fills the disk.

It is given up a piece at a time, and only for a write that has just failed. A program that takes
every free byte would otherwise take the reserve too.
"""

import errno
import os
import shutil
from contextlib import suppress
from pathlib import Path
from threading import Lock

from quorlite.protocol.limits import KIB, MIB
from quorlite.protocol.private_files import private_opener

RESERVE_FILE = "reserve"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
# This holds a write-ahead log, with the prepare records and the tombstones of a large delete.
LARGEST_BYTES = 32 * MIB
PIECE_BYTES, BLOCK_BYTES = 256 * KIB, 4 * KIB
OPENING_BYTES = 128 * KIB


def reserve_for(capacity: int) -> int:
    """Return the size of a whole reserve, on a disk of this size."""
    return min(LARGEST_BYTES, capacity // 8)


def _extend(descriptor: int, start: int, length: int) -> None:
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, start, length)
    else:
        os.pwrite(descriptor, bytes(length), start)


class Reserve:
    """Grows and shrinks the reserve file. Any thread may use it."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / RESERVE_FILE
        self._changing = Lock()

    @property
    def size(self) -> int:
        with suppress(FileNotFoundError):
            return self._path.stat().st_size
        return 0

    def give_up(self, size: int) -> bool:
        """Free a piece of up to this size, and say whether anything was left to free."""
        with self._changing:
            if held := self.size:
                os.truncate(
                    self._path, max(0, held - min(size, PIECE_BYTES)) // BLOCK_BYTES * BLOCK_BYTES
                )
            return held > 0

    def leave_free(self) -> None:
        """See that there is room for the small files that SQLite opens with, or raise `OSError`.

        One of them is mapped into memory, where a lack of space would kill the process.
        """
        if (lacking := OPENING_BYTES - shutil.disk_usage(self._path.parent).free) > self.size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if lacking > 0:
            self.give_up(lacking)

    def refill(self) -> tuple[int, int]:
        """Take back what was given up, as far as there is room. Return the disk's size and free."""
        capacity, _, free = shutil.disk_usage(self._path.parent)
        with self._changing:
            held = self.size
            if (wanted := min(reserve_for(capacity) - held, free - 2 * PIECE_BYTES)) <= 0:
                return capacity, free
            try:
                with open(self._path, "ab", buffering=0, opener=private_opener) as file:
                    _extend(file.fileno(), held, wanted)
            except OSError as failure:
                if failure.errno not in NO_ROOM:
                    raise
                # Only this shows that a quota is used up.
                return capacity, 0
        return capacity, free - wanted
