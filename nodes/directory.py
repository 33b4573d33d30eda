"""Checks the files of a data directory, and replaces its database with a rewritten one.

    quorlite.db, -wal, -shm   the database
    quorlite.db-synced        how many of its commits have been made durable
    quorlite.db-draft         a rewrite under way, which a crash abandons
    quorlite.db-ready         a finished one, which a crash does not
    damaged-N/                a damaged database, until its data is safe elsewhere

After a crash the log ends in a torn frame, and after damage in a bad one. Only the count of synced
commits tells the two apart. It is written after each fsync, so it is never too high.
"""

import errno
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import count
from pathlib import Path

import apsw
import msgspec

from quorlite.nodes import formats, spare_schema
from quorlite.nodes.checksums import CHECKSUM_BYTES, ChecksumVfs, Damaged, is_whole, sealed
from quorlite.nodes.database import COMMITS, recall
from quorlite.nodes.orderings import connect_replica
from quorlite.nodes.readable_rows import UNREADABLE
from quorlite.nodes.rewrite import Rewrite
from quorlite.nodes.stopped_file import StoppedFile
from quorlite.protocol.errors import StartupError
from quorlite.protocol.limits import MIB

log = logging.getLogger("quorlite")

DATABASE_FILE = "quorlite.db"
SYNCED_FILE = f"{DATABASE_FILE}-synced"
_COMPANIONS = ("-wal", "-shm", "-journal", "-synced")
# A rewritten database is about as large as the old one. The rest is for its first log.
_SPARE_FRACTION, _SPARE_BYTES = 0.1, 16 * MIB
_DRAFT_CACHE_KIB = 32 * 1024
# From SQLite's description of the `-shm` file, which begins with two copies of its header.
_INDEX_HEADER_BYTES = 96


class Outdated(Exception):
    """The database has an older storage format, and must be rewritten."""


def synced_record(commits: int) -> bytes:
    """Give the content of the file that counts synced commits."""
    return sealed(commits.to_bytes(8) + bytes(CHECKSUM_BYTES), 0)


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _commits_in(file: StoppedFile) -> int | None:
    with suppress(*UNREADABLE, msgspec.DecodeError), file.connection() as connection:
        return recall(connection, COMMITS, int) or 0
    return None


class DataDirectory:
    """Checks and rewrites a node's database files. No connection to them may be open meanwhile."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.database = path / DATABASE_FILE
        self._draft, self._ready = (self._beside(end) for end in ("-draft", "-ready"))

    def check(self) -> None:
        """See that there is a database which can be opened, or raise `Damaged` or `Outdated`."""
        if self._ready.exists():
            self._replace_with(self._ready)
        synced = self._synced_commits()
        if self.database.exists() and self.database.stat().st_size:
            with ExitStack() as cleanup:
                if self._check_file(StoppedFile(self.database, cleanup), synced):
                    self._spoil_log_index()
                    return
        if synced:
            raise Damaged("the database is empty or missing")
        with self._drafting():
            pass
        self._take_draft()

    def rewrite(self, damaged: bool, go_on: Callable[[], bool]) -> bool:
        """Copy all that can be read into a new database, which then takes the old one's place.

        Say whether the old one was damaged.
        """
        self.database.touch()
        self._draft.unlink(missing_ok=True)
        with ExitStack() as cleanup:
            source, lacks_commits = self.latest_state(cleanup)
            self._check_room(source.size_bytes, damaged)
            with self._drafting() as draft:
                losses = Rewrite(source, draft, lacks_commits, go_on).run()
        for loss in losses:
            log.error("%s", loss)
        if damaged := bool(damaged or losses or source.damage):
            self._keep_damaged()
            self._take_draft()
        else:
            self._take_draft_at_once()
        return damaged

    def latest_state(self, cleanup: ExitStack) -> tuple[StoppedFile, bool]:
        """Open the database for reading, and say whether it may lack synced commits."""
        file = StoppedFile(self.database, cleanup)
        spare_schema.stand_in_if_needed(file)
        commits, synced = _commits_in(file), self._synced_commits()
        if commits is None or commits >= synced:
            return file, commits is None and synced > 0
        # What is left of the log may be older than what a checkpoint has taken from it.
        alone = StoppedFile(self.database, cleanup, with_log=False)
        return alone if (_commits_in(alone) or 0) > commits else file, True

    def discard_damaged(self) -> None:
        for kept in sorted(self.path.glob("damaged-*/")):
            shutil.rmtree(kept)
            log.info("deleted %s, whose data is safe elsewhere or given up", kept)

    def _check_file(self, file: StoppedFile, synced: int) -> bool:
        """Raise if a database is damaged or outdated, and say whether it has anything in it."""
        if file.format == formats.UNKNOWN and not file.damage:
            return False
        if formats.UNKNOWN < file.format < formats.CURRENT:
            raise Outdated(f"from storage format {file.format} to {formats.CURRENT}")
        try:
            with file.connection() as connection:
                commits = recall(connection, COMMITS, int) or 0
        except UNREADABLE as failure:
            raise Damaged(file.damage or str(failure)) from failure
        if commits < synced and not file.damage:
            raise Damaged(f"the last {synced - commits:,} of its synced commits are gone")
        if file.damage:
            raise Damaged(file.damage)
        file.check_length()
        if not formats.can_shrink(file.page(1)):
            raise Outdated("to a file that can give space back")
        return True

    def _spoil_log_index(self) -> None:
        """Have SQLite index the log afresh, which it omits if another program has the files open.

        The last run's index may list writes that were still queued, or whose sync failed.
        """
        with suppress(FileNotFoundError), self._beside("-shm").open("r+b") as index:
            index.write(bytes(_INDEX_HEADER_BYTES))

    def _synced_commits(self) -> int:
        """Read the count of synced commits, or 0 if unknown, as in a copy without its file."""
        with suppress(FileNotFoundError):
            if is_whole(record := (self.path / SYNCED_FILE).read_bytes(), 0):
                return int.from_bytes(record[:-CHECKSUM_BYTES])
        return 0

    def _check_room(self, size_bytes: int, damaged: bool) -> None:
        needed = int(size_bytes * (1 + _SPARE_FRACTION)) + _SPARE_BYTES
        if (free := shutil.disk_usage(self.path).free) >= needed:
            return
        lack = f"needs {needed / MIB:,.0f} MiB free in {self.path}, which has {free / MIB:,.0f}"
        if damaged:
            raise OSError(errno.ENOSPC, f"mending {lack}")
        raise StartupError(
            f"The upgrade to storage format {formats.CURRENT} {lack}. Nothing was changed."
        )

    @contextmanager
    def _drafting(self) -> Iterator[apsw.Connection]:
        """Give a new database, which is whole and on disk if the block ends well."""
        self._draft.unlink(missing_ok=True)
        vfs = ChecksumVfs()
        try:
            with closing(connect_replica(self._draft, vfs=vfs.name)) as draft:
                if self.database.exists():
                    shutil.copymode(self.database, self._draft)
                formats.create(draft)
                # An unfinished draft is thrown away, so it needs no journal.
                draft.execute(
                    "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;"
                    f"PRAGMA cache_size = -{_DRAFT_CACHE_KIB}; BEGIN"
                ).fetchall()
                yield draft
                spare_schema.store(draft)
                draft.execute("COMMIT; PRAGMA journal_mode = WAL").fetchall()
            sync_path(self._draft)
        except BaseException:
            self._draft.unlink(missing_ok=True)
            raise
        finally:
            vfs.queue.close()
            vfs.unregister()

    def _keep_damaged(self) -> None:
        kept = next(path for n in count(1) if not (path := self.path / f"damaged-{n}").exists())
        kept.mkdir()
        for file in filter(Path.exists, map(self._beside, ("", *_COMPANIONS))):
            try:
                os.link(file, kept / file.name)
            except PermissionError:
                # That is how a file system says that it has no links.
                shutil.copy2(file, kept)
                sync_path(kept / file.name)
        sync_path(kept)
        log.warning("the damaged database is kept in %s", kept)

    def _take_draft_at_once(self) -> None:
        """Replace a healthy database by one rename. Until then, its own release can open it."""
        with closing(connect_replica(self.database)) as old:
            old.pragma("wal_checkpoint", "TRUNCATE")
        self._replace_with(self._draft)

    def _take_draft(self) -> None:
        """Replace a database whose log is part of it, in steps that `check` can finish."""
        self._draft.rename(self._ready)
        sync_path(self.path)
        self._replace_with(self._ready)

    def _replace_with(self, new: Path) -> None:
        # First, since SQLite would play the old database's log into the new one.
        for end in _COMPANIONS:
            self._beside(end).unlink(missing_ok=True)
        sync_path(self.path)
        new.replace(self.database)
        sync_path(self.path)

    def _beside(self, end: str) -> Path:
        return self.path / f"{DATABASE_FILE}{end}"
