"""Gives SQLite temporary files that hold up neither the event loop nor commits, however large.

The kernel would write hundreds of megabytes at once, and an fsync of the database, which often
shares the disk, would wait behind all of them. APSW also keeps the interpreter's lock through each
call on a file. So the slow calls go through a descriptor of our own, and a stream of writes pauses.
"""

import errno
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import apsw

from quorlite.protocol.limits import MIB

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
BYTES_BETWEEN_SYNCS = 16 * MIB
BYTES_BETWEEN_PAUSES, PAUSE_SECONDS = MIB // 4, 0.001


@contextmanager
def _as_sqlite_error() -> Iterator[None]:
    try:
        yield
    except OSError as failure:
        kind = apsw.FullError if failure.errno in NO_ROOM else apsw.IOError
        raise kind(f"a file in TMPDIR has failed: {failure.strerror}") from None


class TemporaryFile(apsw.VFSFile):
    """Pauses and syncs whenever enough has been appended or written in sequence.

    Scattered writes do not count. They come back to the same pages, which each sync would repeat.
    """

    size = _following = _streamed = 0

    def __init__(self, flags: list[int]) -> None:
        flags[0] &= ~(apsw.SQLITE_OPEN_EXCLUSIVE | apsw.SQLITE_OPEN_DELETEONCLOSE)
        with _as_sqlite_error():
            self._descriptor, path = tempfile.mkstemp(prefix="quorlite-")
        try:
            super().__init__("", path, flags)
        except apsw.Error:
            os.close(self._descriptor)
            raise
        finally:
            os.unlink(path)

    def xWrite(self, data: Any, offset: int) -> None:
        super().xWrite(data, offset)
        before, end = self._streamed, offset + len(data)
        if offset == self._following or end > self.size:
            self._streamed += len(data)
        self._following, self.size = end, max(self.size, end)
        if self._streamed // BYTES_BETWEEN_SYNCS > before // BYTES_BETWEEN_SYNCS:
            with _as_sqlite_error():
                os.fsync(self._descriptor)
        elif self.size > BYTES_BETWEEN_SYNCS and (
            self._streamed // BYTES_BETWEEN_PAUSES > before // BYTES_BETWEEN_PAUSES
        ):
            time.sleep(PAUSE_SECONDS)

    def xTruncate(self, newsize: int) -> None:
        with _as_sqlite_error():
            os.ftruncate(self._descriptor, newsize)

    def xClose(self) -> None:
        """Close our descriptor last, since that is when the file's blocks are freed."""
        super().xClose()
        if (descriptor := self._descriptor) >= 0:
            self._descriptor = -1
            os.close(descriptor)
