"""What a data directory knows about itself: its node, its cluster and how often it has booted."""

from quorlite.nodes.database import Database
from quorlite.protocol.catalog import Catalog
from quorlite.protocol.errors import StartupError
from quorlite.protocol.items import Record
from quorlite.protocol.messages import Witnessed
from quorlite.protocol.runtime import Runtime


class _Stored(Record, frozen=True):
    name: str
    directory: str
    boot: int


class Identity:
    """Changes are durable after the database's next sync."""

    def __init__(self, name: str, database: Database, runtime: Runtime) -> None:
        self._database = database
        self._random = runtime.random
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
        self.witnessed = database.recall("witnessed", Witnessed) or {}

    def adopt(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self._database.remember("catalog", catalog)

    def renew(self) -> None:
        """Become a directory that the cluster has never counted on."""
        self.directory = self._random.randbytes(8).hex()
        self._database.remember("identity", _Stored(self.name, self.directory, self.boot))

    def witness(self, directory: str, epoch: int, complete: int) -> None:
        before = self.witnessed.get(directory, (0, 0))
        if epoch > before[0] or complete > before[1]:
            self.witnessed[directory] = (epoch, max(complete, before[1]))
            self._database.remember("witnessed", self.witnessed)
