"""Bounds the temporary files of a write: its tables, journals, sorts and intermediate rows.

SQLite can limit only a database's own pages, and an endless INSERT may never reach those.
"""

import threading
from collections.abc import Callable
from typing import Any

import apsw

from quorlite.nodes.temporary_files import TemporaryFile
from quorlite.protocol import limits
from quorlite.protocol.errors import QuorliteError
from quorlite.protocol.spool import check_free_disk
from quorlite.query.schema.errors import no_temporary_room

VFS = "quorlite-metered"
# The disk's free space is looked at whenever the files have grown by this much.
BYTES_BETWEEN_LOOKS = 16 * limits.MIB


class _Running(threading.local):
    meter: "FileMeter | None" = None


_running = _Running()


class FileMeter:
    """Adds up how much the files have grown while a thread is inside its `with` block."""

    def __init__(
        self,
        most_bytes: int,
        refusal: Callable[[], QuorliteError],
        on_growth: Callable[[int], None] | None = None,
    ) -> None:
        self._most_bytes = most_bytes
        self._refusal = refusal
        self._on_growth = on_growth
        self._size = self._looked_at = 0

    def __enter__(self) -> None:
        _running.meter = self

    def __exit__(self, *_: object) -> None:
        _running.meter = None

    def grow(self, size: int) -> None:
        """Count more bytes, or raise if they may not be written."""
        if self._size + size > self._most_bytes:
            raise self._refusal()
        if self._size + size > self._looked_at + BYTES_BETWEEN_LOOKS:
            try:
                check_free_disk(self._size + size)
            except OSError as failure:
                raise no_temporary_room(failure.strerror) from None
            self._looked_at = self._size + size
        self._size += size
        if self._on_growth:
            self._on_growth(size)

    def shrink(self, size: int) -> None:
        self._size -= size


class _MeteredFile(TemporaryFile):
    def xWrite(self, data: Any, offset: int) -> None:
        if (growth := offset + len(data) - self.size) > 0 and _running.meter:
            _running.meter.grow(growth)
        super().xWrite(data, offset)

    def xClose(self) -> None:
        if _running.meter:
            _running.meter.shrink(self.size)
        self.size = 0
        super().xClose()


class MeteredVfs(apsw.VFS):
    """Opens files that report their growth to the meter of whichever thread writes them."""

    def xOpen(self, name: str | apsw.URIFilename | None, flags: list[int]) -> apsw.VFSFile:
        assert name is None
        return _MeteredFile(flags)


_VFS = MeteredVfs(VFS, "")
