"""Reads a node's database while nobody is writing it, without changing a byte of any file.

SQLite is shown one file: the database with its write-ahead log laid over it. A page that fails its
checksum is corrected if it can be, and otherwise raises `Damaged` in the statement that needs it.
"""

import os
import struct
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import apsw

from quorlite.nodes import formats
from quorlite.nodes.checksums import PAGE_BYTES, Damaged, corrected, is_whole
from quorlite.nodes.orderings import connect_replica
from quorlite.nodes.sqlite import READ_ONLY
from quorlite.nodes.wal import Log, read_log

# Each try takes up to a second, and damage to more pages than this is not of single bytes.
MOST_FAILED_CORRECTIONS = 8

# From SQLite's description of its file format. It never uses the page that has its locks.
SIZE_IN_PAGES = slice(28, 32)
_FIRST_FREE_TRUNK = 32
_VACUUM_FIELDS = (slice(52, 56), slice(64, 68))
_LOCK_PAGE = 2**30 // PAGE_BYTES + 1


class StoppedFile:
    """Gives checked pages, and SQLite connections, for a database that is not in use."""

    def __init__(self, path: Path, cleanup: ExitStack, with_log: bool = True) -> None:
        """Open the files, or raise `StartupError` if this version cannot use them."""
        self._path = path
        self._main = cleanup.enter_context(path.open("rb")).fileno()
        self._log = Log()
        if with_log and os.path.exists(f"{path}-wal"):
            wal = cleanup.enter_context(open(f"{path}-wal", "rb"))  # noqa: SIM115
            self._wal, self._log = wal.fileno(), read_log(wal)
        self._stored_bytes = self._log.size * PAGE_BYTES or os.fstat(self._main).st_size
        # By number, pages that are shown in place of the file's own, or after them.
        self.patches: dict[int, bytes] = {}
        # By number, the damaged pages so far: as corrected, or None.
        self._damaged: dict[int, bytes | None] = {}
        header = self._stored(1)
        self._has_checksums = not formats.predates_checksums(header)
        self._header_is_whole = True
        try:
            header = self.page(1)
        except Damaged:
            self._header_is_whole = False
        self.format = formats.format_of(header, self._header_is_whole)

    @property
    def size_bytes(self) -> int:
        return max(self._stored_bytes, max(self.patches, default=0) * PAGE_BYTES)

    @property
    def damage(self) -> str | None:
        """Say what has been found wrong so far, even if it was corrected."""
        if self._log.damaged:
            return "a frame of the write-ahead log does not match its checksum"
        return next((_fails(number) for number in self._damaged), None)

    def page(self, number: int) -> bytes:
        if number in self.patches:
            return self.patches[number]
        if number not in self._damaged:
            page, offset = self._stored(number), (number - 1) * PAGE_BYTES
            whole = len(page) == PAGE_BYTES
            # A page in the log has the log's checksum, and gets its own when it leaves.
            if whole and (
                number in self._log.pages or not self._has_checksums or is_whole(page, offset)
            ):
                return page
            failed = sum(other is None for other in self._damaged.values())
            hopeful = whole and any(page) and failed < MOST_FAILED_CORRECTIONS
            self._damaged[number] = corrected(page, offset) if hopeful else None
        if (mended := self._damaged[number]) is None:
            raise Damaged(_fails(number))
        return mended

    def free_pages(self) -> Iterator[int]:
        (trunk,) = struct.unpack_from(">I", self.page(1), _FIRST_FREE_TRUNK)
        trunks = set()
        while trunk:
            following, count = struct.unpack_from(">2I", page := self.page(trunk))
            if trunk in trunks or count > PAGE_BYTES // 4 - 2:
                raise Damaged("the list of free pages makes no sense")
            trunks.add(trunk)
            yield from (trunk, *struct.unpack_from(f">{count}I", page, 8))
            trunk = following

    def check_length(self) -> None:
        """Raise `Damaged` if the file is cut short, which a checkpoint would fill with zeros."""
        beyond = range(os.fstat(self._main).st_size // PAGE_BYTES + 1, self._log.size + 1)
        lacking = {number for number in beyond if number not in self._log.pages} - {_LOCK_PAGE}
        if lacking and lacking.difference(self.free_pages()):
            raise Damaged("the database has been cut short")

    @contextmanager
    def connection(
        self, in_place_of: Mapping[int, int] = {}, patching: bool = False
    ) -> Iterator[apsw.Connection]:
        """Open a connection that reads these pages.

        `in_place_of` gives, for some pages, the number of another that is to be read instead.

        A connection that is `patching` can write, and its pages go into `patches`.
        """
        vfs = _Overlay(self, in_place_of)
        name = f"{self._path.absolute().as_uri()}?{'nolock' if patching else 'immutable'}=1"
        flags = apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_URI if patching else READ_ONLY
        try:
            with closing(connect_replica(name, flags, vfs.name)) as connection:
                # A file that is cut short, or a definition that is spoilt, must not hide the rest.
                connection.config(apsw.SQLITE_DBCONFIG_WRITABLE_SCHEMA, 1)
                yield connection
        finally:
            vfs.unregister()

    def _stored(self, number: int) -> bytes:
        logged = self._log.pages.get(number)
        if isinstance(logged, bytes):
            return logged
        if logged:
            return os.pread(self._wal, PAGE_BYTES, logged)
        if number < 1:
            return b""
        try:
            return os.pread(self._main, PAGE_BYTES, (number - 1) * PAGE_BYTES)
        except OSError:
            # A disk that cannot give even the first page has failed, and may yet come back.
            if number == 1:
                raise
            return b""


def _fails(number: int) -> str:
    return f"page {number} does not match its checksum"


class _Overlay(apsw.VFS):
    def __init__(self, file: StoppedFile, in_place_of: Mapping[int, int]) -> None:
        self.name = f"quorlite-stopped-{id(self)}"
        self.file = file
        self.in_place_of = in_place_of
        super().__init__(self.name, "")

    def xOpen(self, name: str | apsw.URIFilename | None, flags: list[int]) -> apsw.VFSFile:
        if name and flags[0] & apsw.SQLITE_OPEN_MAIN_DB:
            # The real file is never opened for writing, whatever SQLite is told.
            read_only = apsw.SQLITE_OPEN_MAIN_DB | apsw.SQLITE_OPEN_READONLY
            flags[1] = flags[0]
            return _OverlaidFile(name, [read_only, 0], self)
        return apsw.VFSFile("", name, flags)

    def xAccess(self, pathname: str, flags: int) -> bool:
        """Hide the write-ahead log, which is laid over the database already."""
        return False


class _OverlaidFile(apsw.VFSFile):
    def __init__(self, name: str | apsw.URIFilename, flags: list[int], vfs: _Overlay) -> None:
        super().__init__("", name, flags)
        self._file, self._in_place_of = vfs.file, vfs.in_place_of

    def xRead(self, amount: int, offset: int) -> bytes:
        before, within = divmod(offset, PAGE_BYTES)
        number = self._in_place_of.get(before + 1, before + 1)
        page = self._file.page(number)
        if number == 1:
            # Without these SQLite leaves the pointer map alone, so damage to that loses no row.
            for field in _VACUUM_FIELDS:
                page = page[: field.start] + bytes(4) + page[field.stop :]
        return page[within : within + amount]

    def xWrite(self, data: Any, offset: int) -> None:
        self._file.patches[offset // PAGE_BYTES + 1] = bytes(data)

    def xSync(self, flags: int) -> None:
        pass

    def xFileControl(self, op: int, ptr: int) -> bool:
        return False

    def xFileSize(self) -> int:
        return self._file.size_bytes
