"""Puts a checksum on every page that a node stores, and checks it whenever SQLite reads one.

A page of the database ends with a hash of its other bytes and its place. So a flipped bit, a page
of zeros and a page written to the wrong place all fail, and no byte of the header can turn the
check off. Any SQLite can still read the file, since those bytes are reserved in its format.

The write-ahead log is left as SQLite writes it, whose own checksums count only after a crash. So
the hash of each page in the log is kept in memory. A node empties the log whenever it starts.
"""

from collections.abc import Callable
from typing import Any

import apsw
from xxhash import xxh3_64_digest

from quorlite.nodes.write_queue import WriteQueue

PAGE_BYTES, CHECKSUM_BYTES = 4096, 8
# From SQLite's description of its file formats.
DATABASE_HEADER_BYTES, WAL_HEADER_BYTES, FRAME_HEADER_BYTES = 100, 32, 24
FRAME_BYTES = FRAME_HEADER_BYTES + PAGE_BYTES
# A frame that ends no commit has this in place of the database's size.
_NO_SIZE = bytes(4)

_read = apsw.VFSFile.xRead


class Damaged(Exception):
    """What a node has read is not what it stored. The message says where."""


# SQLite finds by itself what is wrong with a page's meaning, rather than with its bytes.
DAMAGE = (Damaged, apsw.CorruptError, apsw.NotADBError)


def sealed(page: bytes, offset: int) -> bytes:
    """Give the page with its checksum in place."""
    content = page[:-CHECKSUM_BYTES]
    return content + xxh3_64_digest(content, offset)


def is_whole(page: bytes, offset: int) -> bool:
    return xxh3_64_digest(page[:-CHECKSUM_BYTES], offset) == page[-CHECKSUM_BYTES:]


def checked(page: bytes, offset: int) -> bytes:
    # This is `is_whole`, spelled out since a scan comes here for every page.
    if xxh3_64_digest(page[:-CHECKSUM_BYTES], offset) != page[-CHECKSUM_BYTES:]:
        raise Damaged(f"page {offset // PAGE_BYTES + 1} does not match its checksum")
    return page


def changed_frame(offset: int) -> Damaged:
    return Damaged(f"frame {offset // FRAME_BYTES + 1} of the write-ahead log has changed")


def part_of_page(file: apsw.VFSFile, amount: int, offset: int) -> bytes:
    """Read some bytes by way of their whole page, which alone can be checked."""
    within = offset % PAGE_BYTES
    if within + amount > PAGE_BYTES:
        raise Damaged("the header gives another size of page")
    return file.xRead(PAGE_BYTES, offset - within)[within : within + amount]


def corrected(page: bytes, offset: int) -> bytes | None:
    """Give the page as it was written, if just one of its bytes has changed since.

    Of a million guesses, a wrong one passes a checksum of 64 bits once in 10**13 pages.
    """
    content, checksum = bytearray(page[:-CHECKSUM_BYTES]), page[-CHECKSUM_BYTES:]
    if sum(a != b for a, b in zip(xxh3_64_digest(content, offset), checksum, strict=True)) == 1:
        return sealed(page, offset)
    # The single bits first, which are the likeliest.
    for flips in ([1 << bit for bit in range(8)], range(1, 256)):
        for place, found in enumerate(bytes(content)):
            for flip in flips:
                content[place] = found ^ flip
                if xxh3_64_digest(content, offset) == checksum:
                    return bytes(content) + checksum
            content[place] = found
    return None


class ChecksumVfs(apsw.VFS):
    """Gives SQLite checked access to one database's files, for the connection that writes them."""

    def __init__(self) -> None:
        self.name = f"quorlite-checksums-{id(self)}"
        # The hash of the page at each offset of the write-ahead log.
        self.logged: dict[int, bytes] = {}
        # The header of each page's frame, by the same offsets, and the last that ends a commit.
        self.frame_heads: dict[int, bytes] = {}
        self.last_committed = 0
        # Readers are told before a page of the database goes, and before the log starts again.
        self.before_overwrite: Callable[[int], None] = lambda offset: None
        self.before_restart: Callable[[], None] = lambda: None
        # What the database's own file should have. Whoever opens an existing one sets it.
        self.size_bytes = 0
        self.queue = WriteQueue()
        super().__init__(self.name, "")

    def xOpen(self, name: str | apsw.URIFilename | None, flags: list[int]) -> apsw.VFSFile:
        if name and flags[0] & apsw.SQLITE_OPEN_MAIN_DB:
            return _DatabaseFile(name, flags, self)
        if name and flags[0] & apsw.SQLITE_OPEN_WAL:
            return _LogFile(name, flags, self)
        return apsw.VFSFile("", name, flags)

    def restart_log(self) -> None:
        self.before_restart()
        self.logged.clear()
        self.frame_heads.clear()
        self.last_committed = 0


class _QueuedFile(apsw.VFSFile):
    def __init__(self, name: str | apsw.URIFilename, flags: list[int], vfs: ChecksumVfs) -> None:
        super().__init__("", name, flags)
        self._vfs = vfs
        self._queue = vfs.queue
        self._path = name if isinstance(name, str) else name.filename()

    def xSync(self, flags: int) -> None:
        self._queue.sync(self._path)


class _DatabaseFile(_QueuedFile):
    def xRead(self, amount: int, offset: int) -> bytes:
        if amount != PAGE_BYTES:
            # SQLite glances at the header before it has a lock, and then reads the whole page.
            is_glance = offset + amount <= DATABASE_HEADER_BYTES
            return (_read if is_glance else part_of_page)(self, amount, offset)
        if offset >= self._vfs.size_bytes:
            # SQLite reads the place that it has just moved a new page from, before clearing it.
            return bytes(PAGE_BYTES)
        try:
            page = self._queue.queued(self._path, offset) or _read(self, amount, offset)
        except apsw.IOError as failure:
            raise Damaged(f"page {offset // PAGE_BYTES + 1} cannot be read") from failure
        return checked(page, offset)

    def xWrite(self, data: Any, offset: int) -> None:
        if offset < self._vfs.size_bytes:
            self._vfs.before_overwrite(offset)
        self._fill_to(offset)
        self._queue.write(self._path, sealed(data, offset), offset)
        self._vfs.size_bytes = max(self._vfs.size_bytes, offset + PAGE_BYTES)

    def xFileSize(self) -> int:
        return self._vfs.size_bytes

    def xTruncate(self, newsize: int) -> None:
        for offset in range(newsize, self._vfs.size_bytes, PAGE_BYTES):
            self._vfs.before_overwrite(offset)
        self._fill_to(newsize)
        self._queue.truncate(self._path, newsize)
        self._vfs.size_bytes = newsize

    def _fill_to(self, end: int) -> None:
        # SQLite skips some free pages, and a scrub could not tell such a hole from damage.
        for hole in range(self._vfs.size_bytes, end, PAGE_BYTES):
            self._queue.write(self._path, sealed(bytes(PAGE_BYTES), hole), hole)


class _LogFile(_QueuedFile):
    def __init__(self, name: str | apsw.URIFilename, flags: list[int], vfs: ChecksumVfs) -> None:
        super().__init__(name, flags, vfs)
        self._logged, self._heads = vfs.logged, vfs.frame_heads

    def xRead(self, amount: int, offset: int) -> bytes:
        """Read through whole pieces, since the queue and the hashes know only those.

        To work its checksums out again, SQLite reads the end of a header, and then whole frames.
        """
        start, size = _piece_at(offset)
        piece = self._queue.queued(self._path, start) or _read(self, size, start)
        if (checksum := self._logged.get(start)) and xxh3_64_digest(piece) != checksum:
            raise changed_frame(start)
        data, rest = piece[offset - start :][:amount], offset + amount - start - size
        return data + self.xRead(rest, start + size) if rest > 0 else data

    def xWrite(self, data: Any, offset: int) -> None:
        if offset == 0:
            self._vfs.restart_log()
        self._queue.write(self._path, data, offset)
        if len(data) == PAGE_BYTES:
            self._logged[offset] = xxh3_64_digest(data)
        elif offset:
            self._heads[offset + FRAME_HEADER_BYTES] = data
            # SQLite writes a header after its page, so a reader's thread may now ask for them all.
            if data[4:8] != _NO_SIZE:
                self._vfs.last_committed = offset + FRAME_HEADER_BYTES

    def xTruncate(self, newsize: int) -> None:
        if newsize == 0:
            self._vfs.restart_log()
        for offset in [offset for offset in self._logged if offset + PAGE_BYTES > newsize]:
            del self._logged[offset]
        self._queue.truncate(self._path, newsize)


def _piece_at(offset: int) -> tuple[int, int]:
    """Give the start and size of the header or page that has this byte, as SQLite writes a log."""
    if offset < WAL_HEADER_BYTES:
        return 0, WAL_HEADER_BYTES
    frame = offset - (offset - WAL_HEADER_BYTES) % FRAME_BYTES
    page = frame + FRAME_HEADER_BYTES
    return (frame, FRAME_HEADER_BYTES) if offset < page else (page, PAGE_BYTES)
