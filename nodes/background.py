"""Does a replica's long jobs on the event loop, in slices that no request waits long behind.

Rows differ too much in size and in spread for a count of them to bound the work. So a step ends
when SQLite has visited so many pages, and a slice when its steps have written so many. One slice
runs at a time, whatever the number of jobs, and is on disk before the next begins.
"""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import apsw

from quorlite.nodes.database import Database

# That is a few milliseconds. Changes at random places write about one page in five of those.
VISITS_A_STEP = 4000
# A request may wait behind one slice at each of its hops between nodes, and it makes several.
STEPS_A_SLICE, PAGES_A_SLICE = 2, 256
# Requests have the loop to themselves for this long after a slice, for each of its steps.
REST_SECONDS = 0.002

Work = TypeVar("Work")


class Step:
    """Counts the pages that SQLite visits in one step."""

    def __init__(self, connection: apsw.Connection) -> None:
        # A job sets this after work that writes more than SQLite counts.
        self.ends_slice = False
        self._status = connection.status

    def share_of(self, work: Iterable[Work]) -> Iterator[Work]:
        """Give work until the step has done enough, and at least one piece of it."""
        end = self._visits() + VISITS_A_STEP
        for piece in work:
            yield piece
            if self._visits() >= end:
                return

    def _visits(self) -> int:
        hits, _ = self._status(apsw.SQLITE_DBSTATUS_CACHE_HIT)
        misses, _ = self._status(apsw.SQLITE_DBSTATUS_CACHE_MISS)
        return hits + misses


class Background:
    """Lets the long jobs of one database take turns."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._connection = database.connection
        self._turn = asyncio.Lock()

    async def run(self, job: Callable[[Step], bool]) -> None:
        """Have a job take steps until it says that it has no more. A crash may follow any step."""
        while await self.run_slice(job):
            pass

    async def run_slice(self, job: Callable[[Step], bool]) -> bool:
        """Have a job take one slice's steps, and say whether it has more."""
        database, connection = self._database, self._connection
        async with self._turn:
            # SQLite's counters would wrap round in a long life.
            for counter in (apsw.SQLITE_DBSTATUS_CACHE_HIT, apsw.SQLITE_DBSTATUS_CACHE_MISS):
                connection.status(counter, True)
            connection.status(apsw.SQLITE_DBSTATUS_CACHE_WRITE, True)
            commits, steps, written, more = database.commits, 0, 0, True
            while more and steps < STEPS_A_SLICE and written < PAGES_A_SLICE:
                changes, step = connection.total_changes(), Step(connection)
                more, steps = job(step), steps + 1
                if step.ends_slice:
                    break
                if connection.total_changes() != changes:
                    database.commit()
                written, _ = connection.status(apsw.SQLITE_DBSTATUS_CACHE_WRITE)
            if database.commits != commits:
                await database.synced()
            if more:
                await asyncio.sleep(steps * REST_SECONDS)
        return more
