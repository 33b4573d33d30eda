"""Sends SQLite's large temporary files to the disk a little at a time.

The kernel would write hundreds of megabytes at once, and an fsync of the database, which often
shares the disk, would wait behind all of them.
"""

from typing import Any

import apsw

from quorlite.protocol.limits import MIB

BYTES_BETWEEN_SYNCS = 16 * MIB


class TemporaryFile(apsw.VFSFile):
    """Syncs whenever enough has been appended or written in sequence.

    Scattered writes do not count. They come back to the same pages, which each sync would repeat.
    """

    size = _following = _unsynced = 0

    def xWrite(self, data: Any, offset: int) -> None:
        super().xWrite(data, offset)
        end = offset + len(data)
        if offset == self._following or end > self.size:
            self._unsynced += len(data)
        self._following, self.size = end, max(self.size, end)
        if self._unsynced >= BYTES_BETWEEN_SYNCS:
            self._unsynced = 0
            self.xSync(apsw.SQLITE_SYNC_NORMAL | apsw.SQLITE_SYNC_DATAONLY)
