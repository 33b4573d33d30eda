"""Builds the indexes that tables lack, and gives the space of what is gone back to the disk."""

import asyncio
import logging
from functools import partial

import apsw

from quorlite.nodes.background import Step
from quorlite.nodes.checksums import DAMAGE
from quorlite.nodes.database import Database
from quorlite.nodes.index_build import IndexBuild
from quorlite.nodes.room import Room
from quorlite.nodes.sqlite import SQLITE_FAILURES
from quorlite.nodes.store import Store
from quorlite.protocol import limits
from quorlite.protocol.runtime import Runtime

log = logging.getLogger("quorlite")

# A sort that has failed, as for want of temporary space, is tried again after this.
SORT_AGAIN_SECONDS = 30
STEPS_BETWEEN_CHECKS = 100_000
# Later writes reuse free pages, so this share of the file may stay free, within these bounds.
# SQLite searches the whole list of them for each that it gives back.
FREE_SHARE, LEAST_FREE_PAGES, MOST_FREE_PAGES = 1 / 8, 256, 16_384
RETURNED_PAGES = 512


class IndexBuilder:
    """Takes the builds that a store's layout asks for through their steps, one at a time."""

    def __init__(self, database: Database, store: Store, room: Room, runtime: Runtime) -> None:
        self._database = database
        self._store = store
        self._room = room
        self._runtime = runtime
        self._writes_seen = 0

    async def run(self) -> None:
        layout = self._store.layout
        while True:
            await layout.until_unindexed()
            await self._room.until_not_full()
            if not (build := layout.next_build()):
                continue
            if not build.is_loaded:
                await self._load(build)
            if build.is_loaded:
                await self._store.background.run(partial(self._catch_up, build))

    async def _load(self, build: IndexBuild) -> None:
        def load_some(_: Step) -> bool:
            if not build.has_ended:
                build.load_some(reader)
            return not (build.has_ended or build.is_loaded)

        self._database.commit()
        reader = self._runtime.disk.open_reader()
        stopped = False
        reader.set_progress_handler(lambda: stopped or build.has_ended, STEPS_BETWEEN_CHECKS)
        sorting = self._runtime.workers.start(partial(build.sort, reader))
        try:
            if await self._succeeds(build, sorting):
                while await self._store.background.run_slice(load_some):
                    await self._room.until_not_full()
        finally:
            stopped = True
            sorting.add_done_callback(partial(self._close, reader))

    @staticmethod
    async def _succeeds(build: IndexBuild, sorting: asyncio.Future[None]) -> bool:
        try:
            await asyncio.shield(sorting)
        except DAMAGE:
            raise
        except (*SQLITE_FAILURES, OSError) as failure:
            if not build.has_ended:
                build.sort_failure = str(failure)
                log.error("an index cannot be sorted in TMPDIR yet: %s", failure)
                await asyncio.sleep(SORT_AGAIN_SECONDS)
            return False
        build.sort_failure = None
        return True

    def _close(self, reader: apsw.Connection, sorting: asyncio.Future[None]) -> None:
        # If nobody has waited for it, its being interrupted is no news.
        sorting.exception()
        # The file system takes its time to delete a large temporary file.
        self._runtime.workers.start(reader.close)

    def _catch_up(self, build: IndexBuild, _: Step) -> bool:
        if build.has_ended:
            return False
        # It does as much more as the writers have done meanwhile, so that it gains on them.
        writes = self._store.writes[build.wanted.table]
        lately, self._writes_seen = writes - self._writes_seen, writes
        if build.catch_up(limits.SLICE_ROWS + min(max(lately, 0), 3 * limits.SLICE_ROWS)):
            return True
        self._store.layout.finish_build()
        return False


class Reclaimer:
    """Empties discarded tables and indexes, and shortens the file by its free pages."""

    def __init__(self, database: Database, store: Store) -> None:
        self._database = database
        self._pragma = database.connection.pragma
        self._drop_abandoned = store.drop_abandoned
        self._background = store.background
        self._stand_ins = store.layout.stand_ins

    async def run(self) -> None:
        while True:
            await asyncio.sleep(limits.REPAIR_SECONDS)
            await self._background.run(lambda _: self._drop_abandoned())
            if self._stand_ins.discarded or self._has_too_many_free():
                await self._background.run(self._reclaim)

    def _has_too_many_free(self) -> bool:
        free: int = self._pragma("freelist_count")
        return free > LEAST_FREE_PAGES and (
            free > MOST_FREE_PAGES or free > FREE_SHARE * self._pragma("page_count")
        )

    def _reclaim(self, step: Step) -> bool:
        if self._stand_ins.discarded and self._pragma("freelist_count") < MOST_FREE_PAGES:
            self._stand_ins.empty_some(step)
            return True
        self._pragma("incremental_vacuum", RETURNED_PAGES)
        # Only a checkpoint shortens the file, and one that cut off much would take long.
        self._database.commit(checkpoint=True)
        step.ends_slice = True
        return bool(self._stand_ins.discarded or self._pragma("freelist_count"))
