"""Shows each of a query's read transactions an image: the database's pages as of one commit.

A reader of SQLite's own write-ahead log keeps it from being checkpointed, so the log would grow
for as long as queries overlap. These readers take no lock and see a plain file, whose pages come
from the log or the database. Before a checkpoint replaces a page that some image still needs, that
page is copied to a temporary file. So no query waits, fails or starts again, no writer waits, and
the longest query costs at most one copy of each page.
"""

import errno
import os
import tempfile
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from pathlib import Path
from threading import RLock
from typing import IO, NamedTuple

import apsw
from xxhash import xxh3_64_digest

from quorlite.nodes.checksums import (
    DATABASE_HEADER_BYTES,
    FRAME_BYTES,
    FRAME_HEADER_BYTES,
    PAGE_BYTES,
    WAL_HEADER_BYTES,
    ChecksumVfs,
    Damaged,
    changed_frame,
    checked,
    part_of_page,
)
from quorlite.nodes.temporary_files import TemporaryFile
from quorlite.protocol.spool import check_free_disk

# Queries share this many pages that have passed the check, which saves reading them again too.
CACHED_PAGES = 128 * 1024 * 1024 // PAGE_BYTES
# A full cache takes one page of this many, so that a scan of more than fits leaves most of it be.
MISSES_PER_REPLACEMENT = 16
# The temporary directory's free space is looked at whenever the copies have grown by this many.
PAGES_BETWEEN_CHECKS = 256

# From SQLite's description of its file format.
_JOURNAL_VERSIONS, _WITHOUT_WAL = slice(18, 20), b"\x01\x01"
_CHANGE_COUNTERS = (slice(24, 28), slice(92, 96))
_FIRST_LOGGED = WAL_HEADER_BYTES + FRAME_HEADER_BYTES


class _Copy(NamedTuple):
    slot: int
    checksum: bytes


# A page is at an offset of the log, or has been copied, or that has failed.
_Place = int | _Copy | OSError


@dataclass(eq=False)
class _Image:
    size_bytes: int
    # It differs between commits, which tells SQLite to empty its cache.
    number: int
    # By offset, the pages that are not in the database's own file.
    places: dict[int, _Place]
    slots: list[int] = field(default_factory=list)


class _Copies:
    """Keeps the copied pages in a file without a name, for as long as an image uses each."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._users: Counter[int] = Counter()
        self._free: list[int] = []

    @property
    def is_open(self) -> bool:
        return self._file is not None

    @property
    def size_bytes(self) -> int:
        return (len(self._users) + len(self._free)) * PAGE_BYTES

    def add(self, page: bytes, users: list[_Image]) -> _Copy:
        slot = self._free[-1] if self._free else len(self._users)
        if not self._free and slot % PAGES_BETWEEN_CHECKS == 0:
            check_free_disk(self.size_bytes)
        self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        if os.pwrite(self._file.fileno(), page, slot * PAGE_BYTES) != PAGE_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        del self._free[-1:]
        self._users[slot] = len(users)
        for image in users:
            image.slots.append(slot)
        return _Copy(slot, xxh3_64_digest(page))

    def read(self, copy: _Copy) -> bytes:
        assert self._file
        page = os.pread(self._file.fileno(), PAGE_BYTES, copy.slot * PAGE_BYTES)
        if xxh3_64_digest(page) != copy.checksum:
            raise OSError(errno.EIO, "a page has changed in the temporary directory")
        return page

    def release(self, image: _Image) -> None:
        for slot in image.slots:
            self._users[slot] -= 1
            if not self._users[slot]:
                del self._users[slot]
                self._free.append(slot)

    def close(self) -> None:
        if self._file:
            self._file.close()


class ImageVfs(apsw.VFS):
    """Gives read-only connections their images of the database that a `ChecksumVfs` writes.

    The writer always moves a page in the images before it overwrites it. So a reader needs no
    lock: what it has read counts if the page has the same place afterwards as before.
    """

    def __init__(self, writer: ChecksumVfs, database: Path) -> None:
        """Begin to follow the writer, whose log must be empty."""
        self.name = f"quorlite-images-{id(self)}"
        self.copies = _Copies()
        self._writer, self._queue = writer, writer.queue
        self._paths = [f"{database}{end}" for end in ("", "-wal")]
        self._files = [open(path, "rb", buffering=0) for path in self._paths]  # noqa: SIM115
        # The garbage collector may close a forgotten reader on a thread that holds this.
        self._lock = RLock()
        self._images: list[_Image] = []
        # The latest commit that has been looked at, and where the log goes on after it.
        self._latest = _Image(writer.size_bytes, 0, {})
        self._next_logged = _FIRST_LOGGED
        # Checked pages of the database's own file, by offset, and the oldest first.
        self._cached: OrderedDict[int, bytes] = OrderedDict()
        self._misses = 0
        writer.before_overwrite, writer.before_restart = self._leave_database, self._leave_log
        super().__init__(self.name, "")

    def xOpen(self, name: str | apsw.URIFilename | None, flags: list[int]) -> apsw.VFSFile:
        if name and flags[0] & apsw.SQLITE_OPEN_MAIN_DB:
            return _ImageFile(name, flags, self)
        return TemporaryFile(flags)

    def xAccess(self, pathname: str, flags: int) -> bool:
        """Hide the write-ahead log, which is part of each image already."""
        return False

    def close(self) -> None:
        """Call this after the writer has closed, since closing a file drops SQLite's locks."""
        self._writer.before_overwrite, self._writer.before_restart = lambda _: None, lambda: None
        self.unregister()
        self._cached.clear()
        for file in self._files:
            file.close()

    def take(self) -> _Image:
        with self._lock:
            latest = self._catch_up()
            self._images.append(
                image := _Image(latest.size_bytes, latest.number, {**latest.places})
            )
        return image

    def release(self, image: _Image) -> None:
        with self._lock:
            self._images.remove(image)
            if not self.copies.is_open or any(other.slots for other in self._images):
                self.copies.release(image)
                return
            unused, self.copies = self.copies, _Copies()
        # Deleting a large file takes a while, and a checkpoint may be waiting for the lock.
        unused.close()

    def page(self, image: _Image, offset: int) -> bytes:
        places = image.places
        while True:
            place = places.get(offset)
            if place is None and (page := self._cached.get(offset)) and offset not in places:
                return page
            try:
                page = self._read(offset, place)
            except Damaged:
                if places.get(offset) is place:
                    raise
                continue
            if places.get(offset) is place:
                if place is None:
                    self._cache(image, offset, page)
                return page

    def _read(self, offset: int, place: _Place | None) -> bytes:
        if isinstance(place, OSError):
            raise OSError(place.errno, f"a long query could not keep its pages: {place.strerror}")
        if isinstance(place, _Copy):
            return self.copies.read(place)
        in_log = place is not None
        start = offset if place is None else place
        try:
            page = self._queue.queued(self._paths[in_log], start) or os.pread(
                self._files[in_log].fileno(), PAGE_BYTES, start
            )
        except OSError as failure:
            raise Damaged(f"page {offset // PAGE_BYTES + 1} cannot be read") from failure
        if not in_log:
            return checked(page, offset)
        if xxh3_64_digest(page) != self._writer.logged.get(start):
            raise changed_frame(start)
        return page

    def _cache(self, image: _Image, offset: int, page: bytes) -> None:
        is_full = len(self._cached) >= CACHED_PAGES
        self._misses += is_full
        if is_full and self._misses % MISSES_PER_REPLACEMENT:
            return
        # Without the lock, a checkpoint could replace the page between the test and the entry.
        with self._lock:
            if offset not in image.places:
                if is_full and self._cached:
                    self._cached.popitem(last=False)
                self._cached[offset] = page

    def _catch_up(self) -> _Image:
        latest, writer = self._latest, self._writer
        for logged in range(self._next_logged, writer.last_committed + 1, FRAME_BYTES):
            head = writer.frame_heads[logged]
            latest.places[(int.from_bytes(head[:4]) - 1) * PAGE_BYTES] = logged
            if pages := int.from_bytes(head[4:8]):
                latest.size_bytes, latest.number = pages * PAGE_BYTES, latest.number + 1
            self._next_logged = logged + FRAME_BYTES
        return latest

    def _leave_database(self, offset: int) -> None:
        """Copy a page that is about to be overwritten or cut off, for the images that show it.

        An image that is taken meanwhile has the page in the log, or ends before it.
        """
        if self._images:
            with self._lock:
                users = [
                    i for i in self._images if offset < i.size_bytes and offset not in i.places
                ]
                self._copy(offset, None, users)
        self._cached.pop(offset, None)

    def _leave_log(self) -> None:
        """Move the images off a log that has been checkpointed, and is about to start again."""
        with self._lock:
            latest, outdated = self._catch_up(), dict[tuple[int, int], list[_Image]]()
            for image in self._images:
                for offset in latest.places.keys() & image.places.keys():
                    place = image.places[offset]
                    if place == latest.places[offset] and offset < latest.size_bytes:
                        del image.places[offset]
                    elif isinstance(place, int):
                        outdated.setdefault((offset, place), []).append(image)
            for (offset, place), users in outdated.items():
                self._copy(offset, place, users)
            latest.places.clear()
            self._next_logged, self._writer.last_committed = _FIRST_LOGGED, 0

    def _copy(self, offset: int, place: int | None, users: list[_Image]) -> None:
        if users:
            copy: _Place
            try:
                copy = self.copies.add(self._read(offset, place), users)
            except OSError as failure:
                # That fails these queries if they need the page, and not the node.
                copy = failure.with_traceback(None)
            for image in users:
                image.places[offset] = copy


class _ImageFile(apsw.VFSFile):
    def __init__(self, name: str | apsw.URIFilename, flags: list[int], vfs: ImageVfs) -> None:
        super().__init__("", name, flags)
        self._vfs = vfs
        self._image: _Image | None = None

    def xLock(self, level: int) -> None:
        self._image = self._image or self._vfs.take()

    def xUnlock(self, level: int) -> None:
        if self._image:
            self._vfs.release(self._image)
            self._image = None

    def xFileSize(self) -> int:
        assert self._image
        return self._image.size_bytes

    def xRead(self, amount: int, offset: int) -> bytes:
        if (image := self._image) is None:
            # SQLite glances at the header before it has a lock, and then reads the whole page.
            assert offset + amount <= DATABASE_HEADER_BYTES
            return super().xRead(amount, offset)
        if amount != PAGE_BYTES:
            return part_of_page(self, amount, offset)
        page = self._vfs.page(image, offset)
        if offset:
            return page
        first = bytearray(page)
        first[_JOURNAL_VERSIONS] = _WITHOUT_WAL
        for counter in _CHANGE_COUNTERS:
            first[counter] = (image.number % 2**32).to_bytes(4)
        return bytes(first)
