"""Keeps chunks of rows for reading back: in memory while they are few, and then on disk."""

import errno
import os
import shutil
import tempfile
import weakref
from array import array
from collections.abc import Iterator
from typing import IO

# The client imports this module, and would be slow to start if that loaded `limits`.
SPARE_DISK_BYTES = 1024**3


def check_free_disk(taken: int) -> None:
    """Raise `OSError` unless temporary files of this size leave as much again free, up to a bound.

    The temporary directory often shares its disk with a database, which must not find it full.
    """
    directory = tempfile.gettempdir()
    if shutil.disk_usage(directory).free < min(taken, SPARE_DISK_BYTES):
        raise OSError(errno.ENOSPC, f"the disk of {directory} (TMPDIR) is nearly full")


class Spool:
    """Holds a list of chunks. Its file has no name, and goes when it is closed or forgotten."""

    def __init__(self, memory_bytes: int) -> None:
        self.size = 0
        self._memory_bytes = memory_bytes
        self._held: list[bytes] = []
        self._starts = array("Q")
        self._file: IO[bytes] | None = None
        self._closed = False

    @property
    def is_on_disk(self) -> bool:
        return self._file is not None

    def append(self, chunk: bytes) -> None:
        """Add a chunk, or raise `OSError` if the disk has no room for it."""
        self._check_open()
        self._starts.append(self.size)
        self._held.append(chunk)
        self.size += len(chunk)
        if self._file or self.size > self._memory_bytes:
            self.spill()

    def spill(self) -> None:
        """Move what is in memory to the disk, where all later chunks then go."""
        check_free_disk(self.size)
        if self._file is None:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        for chunk in self._held:
            rest = memoryview(chunk)
            while rest:
                rest = rest[self._file.write(rest) :]
        self._held = []

    def close(self) -> None:
        self._closed, self._held = True, []
        if self._file:
            self._file.close()

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, number: int) -> bytes:
        self._check_open()
        if self._file is None:
            return self._held[number]
        start = self._starts[number]
        end = self._starts[number + 1] if number + 1 < len(self) else self.size
        # This moves no position in the file, which other threads and forked children would share.
        return os.pread(self._file.fileno(), end - start, start)

    def __iter__(self) -> Iterator[bytes]:
        return map(self.__getitem__, range(len(self)))

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("The rows have been closed.")
