"""A replica's store and its background jobs on real files, with counts of what each step costs."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import apsw
import msgspec

from quorlite.nodes.checksums import PAGE_BYTES
from quorlite.nodes.database import Database
from quorlite.nodes.directory import DATABASE_FILE
from quorlite.nodes.room import Room
from quorlite.nodes.store import Store
from quorlite.nodes.upkeep import IndexBuilder, Reclaimer
from quorlite.protocol.catalog import MARKERS
from quorlite.protocol.items import Change, Item, Row
from quorlite.protocol.limits import Limits
from quorlite.protocol.supervisor import Supervisor
from quorlite.server.runtime.disk import FileDisk
from quorlite.server.runtime.machine import Threads


class StoredReplica:
    def __init__(self, directory):
        self.directory, self.supervisor = directory, Supervisor()
        self.disk = FileDisk(directory)
        self.database = Database(self.disk, self.supervisor)
        self.connection = self.database.connection
        self.store = Store(self.database)
        self.version = self.database.execute("SELECT max(version) FROM log").get or 0
        # The most pages that SQLite has visited, and put in its log, in one slice of a job.
        self.most_visited = self.most_written = self.written = self.most_log_bytes = 0
        self.after_slice = lambda: None

    def start_jobs(self):
        runtime = SimpleNamespace(disk=self.disk, workers=Threads(2**30))
        room = Room("n1", self.disk, self.database, self.supervisor, Limits())
        run_slice = self.store.background.run_slice

        async def counted(job):
            more = await run_slice(job)
            hits, misses, written = (
                self.connection.status(getattr(apsw, f"SQLITE_DBSTATUS_CACHE_{name}"))[0]
                for name in ("HIT", "MISS", "WRITE")
            )
            self.most_visited = max(self.most_visited, hits + misses)
            self.most_written = max(self.most_written, written)
            self.written += written
            self.most_log_bytes = max(self.most_log_bytes, self.disk.space().log)
            self.after_slice()
            return more

        self.store.background.run_slice = counted
        self.supervisor.spawn(IndexBuilder(self.database, self.store, room, runtime).run())
        self.supervisor.spawn(Reclaimer(self.database, self.store).run())

    def define(self, table):
        self.mark(table.id, (table.revision, msgspec.msgpack.encode(table)))

    def mark(self, table, values):
        return self.write(MARKERS.id, {table: values})

    def write(self, table, rows):
        """Commit rows, given by the numbers that are their keys."""
        self.version += 1
        self.store.write(
            Change(Item(table, key.to_bytes(8), 0), Row(self.version, values))
            for key, values in rows.items()
        )
        self.store.publish()
        return self.version

    def used_pages(self):
        return self.connection.pragma("page_count") - self.connection.pragma("freelist_count")

    def file_pages(self):
        return (self.directory / DATABASE_FILE).stat().st_size // PAGE_BYTES

    async def checkpoint(self):
        self.database.commit(checkpoint=True)
        await self.database.synced()

    async def until(self, condition, seconds=100):
        async with asyncio.timeout(seconds):
            while not condition():
                if self.supervisor.failure:
                    raise self.supervisor.failure
                await asyncio.sleep(0.01)

    async def until_indexed(self):
        await self.until(lambda: not self.store.index_builds())

    async def until_reclaimed(self):
        discarded = self.store.layout.stand_ins.discarded
        await self.until(lambda: not discarded and self.file_pages() == self.used_pages())


@asynccontextmanager
async def stored_replica(directory):
    replica = StoredReplica(directory)
    try:
        yield replica
    finally:
        replica.supervisor.stop()
        replica.disk._lock.close()
