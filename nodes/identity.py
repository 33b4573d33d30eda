"""What a data directory knows about itself: its node, its cluster and how often it has booted."""

from quorlite.nodes.database import Database
from quorlite.protocol.catalog import Catalog
from quorlite.protocol.errors import StartupError
from quorlite.protocol.items import Record
from quorlite.protocol.runtime import Runtime


class _Stored(Record, frozen=True):
    name: str
    directory: str
    boot: int


class Identity:
    """Changes are durable after the database's next sync."""

    def __init__(self, name: str, database: Database, runtime: Runtime) -> None:
        self._database = database
        stored = database.recall("identity", _Stored)
        if stored is None:
            stored = _Stored(name, runtime.random.randbytes(8).hex(), 0)
        if stored.name != name:
            raise StartupError(f"The data directory belongs to node {stored.name}, not to {name}.")
        self.name = name
        self.directory = stored.directory
        # The wall clock keeps a directory restored from a copy from repeating a boot number.
        self.boot = max(stored.boot + 1, runtime.wall_micros() // 1_000_000)
        database.remember("identity", _Stored(name, self.directory, self.boot))
        self.catalog = database.recall("catalog", Catalog)
        self.outdated = bool(database.recall("outdated", bool))
        self.witnessed = database.recall("witnessed", dict[str, int]) or {}

    def join(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self._database.remember("catalog", catalog)

    def mark_outdated(self) -> None:
        """Record that this directory is an older copy of one that has since voted."""
        self.outdated = True
        self._database.remember("outdated", True)

    def witness(self, peer: str, complete: int) -> None:
        if complete > self.witnessed.get(peer, 0):
            self.witnessed[peer] = complete
            self._database.remember("witnessed", self.witnessed)
