"""Holds the results that are too large for one answer, from their statement until they are sent.

A query runs to its end before any of it is sent. So its rows are of one snapshot, it can still be
run again or fail with a plain error, and a slow reader holds no snapshot, thread or SQLite memory.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from quorlite.coordinator.progress import ProgressMeter
from quorlite.protocol import limits
from quorlite.protocol.errors import Overloaded, TooLarge
from quorlite.protocol.spool import Spool, check_free_disk
from quorlite.query.schema.errors import no_temporary_room


class StreamSpace:
    """Lists a node's spooled results, and holds them together to its limits.

    Workers' threads share it without a lock, since each use of its dict is a single operation.
    """

    def __init__(self, allowed: limits.Limits) -> None:
        self.allowed = allowed
        self.spools: dict[Spool, None] = {}

    def fit(self, spool: Spool) -> None:
        """Find room for a spool that has just grown, or raise."""
        allowed, spools = self.allowed, list(self.spools)
        if spool.size > allowed.stream_bytes:
            raise TooLarge(
                f"A streamed result may have {allowed.stream_bytes:,} bytes (stream_bytes). "
                "Ask for fewer rows or columns.",
                "stream_bytes",
            )
        if sum(each.size for each in spools) > allowed.stream_bytes:
            raise Overloaded(
                f"The node's streamed results have {allowed.stream_bytes:,} bytes together "
                "(stream_bytes). Nothing was written; wait and try again."
            )
        in_memory = [each.size for each in spools if not each.is_on_disk]
        if spool.is_on_disk or sum(in_memory) <= allowed.result_bytes:
            return
        if len(spools) - len(in_memory) >= allowed.concurrent_statements:
            raise Overloaded(
                f"The node has {allowed.concurrent_statements:,} streamed results on its disk "
                "(concurrent_statements). Nothing was written; wait and try again."
            )
        spool.spill()


class ResultStream:
    """Holds the rows of one statement that may be streamed.

    Whoever makes one must close it.
    """

    def __init__(self, space: StreamSpace) -> None:
        self.allowed = space.allowed
        # Once the statement has ended, these are its rows if its result does not have them.
        self.pages: Spool | None = None
        self._space = space
        self._spools: list[Spool] = []
        self._closed = False
        # Its statement sets this as it starts.
        self.progress = ProgressMeter()

    def new_pages(self) -> Spool:
        # `fit` moves it to the disk, by what all the node's spools have in memory.
        spool = Spool(memory_bytes=self.allowed.stream_bytes)
        self._spools.append(spool)
        self._space.spools[spool] = None
        if self._closed:
            # This is the thread of a statement that has been given up on.
            self.close()
        return spool

    def add(self, pages: Spool, page: bytes) -> None:
        with _within_the_disk():
            pages.append(page)
            self._space.fit(pages)
        self.progress.note_moved(len(page))

    def keep(self, pages: Spool | None) -> None:
        """Take these for the statement's rows, and free those of every other run."""
        spools, self.pages = self._spools, pages
        self._spools = [spool for spool in spools if spool is pages]
        for spool in spools:
            if spool is not pages:
                self._space.spools.pop(spool, None)
                spool.close()

    def close(self) -> None:
        self._closed = True
        self.keep(None)


def check_room_to_load(size: int) -> None:
    """Raise if a scratch database that has been given so many bytes is filling the disk."""
    with _within_the_disk():
        check_free_disk(size)


@contextmanager
def _within_the_disk() -> Iterator[None]:
    try:
        yield
    except OSError as failure:
        raise no_temporary_room(failure.strerror) from failure
