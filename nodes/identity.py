"""Keeps what a data directory knows about itself: its node, its cluster and its boots."""

import logging
from collections.abc import Iterable

from msgspec.structs import replace

from quorlite.nodes.database import Database
from quorlite.protocol.catalog import Catalog
from quorlite.protocol.errors import StartupError
from quorlite.protocol.items import Record
from quorlite.protocol.messages import Sighting, Start, Witnessed
from quorlite.protocol.runtime import Runtime

log = logging.getLogger("quorlite")

# The fact by which a rewritten database says that damage may have taken some of its votes.
VOTES_IN_DOUBT = "votes in doubt"
# The fact that it has been rewritten so, and still has what could be read of its rows.
_SALVAGED = "salvaged"
REMEMBERED_STARTS = 32


class _Stored(Record, frozen=True):
    name: str
    directory: str
    boot: int


def furthest_mark(database: Database) -> int:
    """Give the highest `complete` that this directory has ever had, shed shards included."""
    complete = database.recall("complete", dict[int, int]) or {}
    return max([database.recall("furthest", int) or 0, *complete.values()])


def _went_back(starts: Iterable[Start], seen: Sighting) -> Start | None:
    """Give the start at which a directory had less than it had been seen with before."""
    following = next((start for start in starts if start.boot > seen.boot), None)
    return following if following and seen.boot and following.complete < seen.complete else None


class Identity:
    """Holds a directory's id and catalog, and what it has seen of its peers' directories.

    Changes are durable after the database's next sync.
    """

    def __init__(self, name: str, database: Database, runtime: Runtime) -> None:
        self._database = database
        self._random = runtime.random
        self._wall_micros = runtime.wall_micros
        stored = database.recall("identity", _Stored)
        if stored is None:
            stored = _Stored(name, runtime.random.randbytes(8).hex(), 0)
        if stored.name != name:
            raise StartupError(f"The data directory belongs to node {stored.name}, not to {name}.")
        self.name = name
        self.directory = stored.directory
        # The wall clock keeps a directory restored from a copy from repeating a boot number.
        self.boot = max(stored.boot + 1, runtime.wall_micros() // 1_000_000)
        self._store()
        self.catalog = database.recall("catalog", Catalog)
        self.witnessed = database.recall("witnessed", Witnessed) or {}
        self.votes_in_doubt = bool(database.recall(VOTES_IN_DOUBT, bool))
        self.salvaged = bool(database.recall(_SALVAGED, bool))
        self.starts = database.recall("starts", list[Start]) or []
        if self.catalog:
            self.adopt(self.catalog)
        self.starts.append(Start(self.directory, self.boot, furthest_mark(database)))
        database.remember("starts", self.starts[-REMEMBERED_STARTS:])
        # The versions between which some peer's directory is known to have lost its writes.
        self._gaps: set[tuple[int, int]] = set()

    def adopt(self, catalog: Catalog) -> None:
        if self.votes_in_doubt:
            self._settle_doubt(catalog)
        self.catalog = catalog
        self._database.remember("catalog", catalog, with_spare=True)

    def renew(self) -> None:
        """Become a directory that the cluster has never counted on."""
        self.directory = self._random.randbytes(8).hex()
        self._store()
        self._set_salvaged(False)

    def witness(self, directory: str, seen: Sighting) -> None:
        """Remember how far a peer's directory has got, so that an older copy of it is caught."""
        before = self.witnessed.get(directory, Sighting(0, 0))
        if seen.epoch > before.epoch or seen.complete > before.complete:
            further = seen if seen.complete > before.complete else before
            self.witnessed[directory] = replace(further, epoch=seen.epoch)
            self._database.remember("witnessed", self.witnessed)
            # An idle node might not sync again before it crashes, and would then trust the copy.
            self._database.after_sync(lambda: None, spare=True)

    def is_older_copy(self, witnessed: Witnessed) -> bool:
        """Say whether a peer has seen this directory with more than it has, or had at a start."""
        seen = witnessed.get(self.directory)
        return seen is not None and bool(
            (self.catalog and seen.epoch > self.catalog.epoch)
            or seen.complete > furthest_mark(self._database)
            or _went_back([s for s in self.starts if s.directory == self.directory], seen)
        )

    def note_starts(self, starts: list[Start]) -> None:
        """Learn from a peer's starts whether any of its directories has been an older copy."""
        for directory in self.witnessed.keys() & {start.directory for start in starts}:
            own = [start for start in starts if start.directory == directory]
            if start := _went_back(own, self.witnessed[directory]):
                # Versions follow the wall clock, and so do boot numbers.
                self._gaps.add((start.complete, (start.boot + 1) * 1_000_000))

    def has_gone_back(self, start: Start) -> bool:
        seen = self.witnessed.get(start.directory)
        return bool(seen and _went_back([start], seen))

    def in_a_gap(self, version: int) -> bool:
        """Say whether some peer's directory is known to have lost the writes of this version."""
        return any(after < version <= through for after, through in self._gaps)

    def _settle_doubt(self, catalog: Catalog) -> None:
        """Give the vote up, unless this node is the whole council and nobody could admit it."""
        self.votes_in_doubt = False
        self._database.remember(VOTES_IN_DOUBT, False)
        if catalog.map.council != (self.name,):
            log.warning("the node gives its vote up, and rejoins as a wiped one does")
            self.renew()
            self._set_salvaged(self.catalog is not None)
            return
        # It must pass for no older copy, and must stamp no commit below one that it has lost.
        now = max(self._wall_micros(), self._database.recall("clock", int) or 0)
        self._database.remember("clock", now)
        self._database.remember("furthest", max(now, furthest_mark(self._database)))
        self.starts = []

    def _set_salvaged(self, salvaged: bool) -> None:
        self.salvaged = salvaged
        self._database.remember(_SALVAGED, salvaged)

    def _store(self) -> None:
        stored = _Stored(self.name, self.directory, self.boot)
        self._database.remember("identity", stored, with_spare=True)
