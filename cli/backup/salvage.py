"""Makes a backup from stopped nodes' directories, for when a majority is lost for good.

A copy of a shard has every write through its `complete` mark, and history back to its `horizon`.
Reading every shard as of the lowest of their best marks therefore gives a true snapshot.

A replica whose disk was full may have its horizon past that mark, and then shows no true snapshot.
As of its horizon it still has every row of the mark, or a later version of it.
"""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from quorlite.cli.backup.stopped_node import StoppedNode
from quorlite.cli.backup.writer import BackupSource, Pages
from quorlite.cli.common.failure import Failure
from quorlite.cli.common.terminal import counted, quoted
from quorlite.cli.transfer.lifetimes import Lifetime
from quorlite.protocol import limits
from quorlite.protocol.answers.bulk import TableFacts
from quorlite.protocol.catalog import KV, MARKERS, SCHEMA
from quorlite.protocol.deadlines import TTL_SLOT, deadline_of, expires
from quorlite.protocol.items import ABSENT, Item, Row, Values, size_of
from quorlite.query.export.stored_tables import in_columns, manifest_of
from quorlite.query.parse.tokens import folded
from quorlite.query.schema.databases import everything_in
from quorlite.query.schema.model import Relation, Schema
from quorlite.query.write.sequences import sequence_item


class ShardCopy(NamedTuple):
    """Names a directory that has a shard, and the version as of which to read it."""

    node: StoppedNode
    version: int


class Salvage:
    """Chooses the latest snapshot that some directories hold between them, and reads it."""

    def __init__(self, nodes: Sequence[StoppedNode]) -> None:
        self._nodes = nodes
        for node in nodes:
            if node.catalog.cluster != nodes[0].catalog.cluster:
                raise Failure(
                    f"{nodes[0].directory} and {node.directory} belong to different clusters."
                )
        self._catalog = max((node.catalog for node in nodes), key=lambda catalog: catalog.epoch)
        self._schema_item = self._find_schema()
        self._schema = self._no_tables = Schema.initial(
            len(self._catalog.shards), self._catalog.starts_with_foreign_keys
        )
        needed = {self._schema_item.shard} if self._schema_item else set()
        # The schema names more shards, and one of those may call for an earlier schema.
        while not needed >= (named := self._named_shards()):
            needed |= named
            self._readings = self._choose(sorted(needed))
            self._schema = self._read_schema()
        # Every transaction through this version is there.
        self._version = min(
            min(version, node.complete[shard]) for shard, (node, version) in self._readings.items()
        )

    def defects(self) -> list[str]:
        """List the reasons why the result would not be one whole snapshot."""
        found = []
        if self._schema_is_lost():
            found.append("No directory has the schema, so any tables are lost.")
        for relation in everything_in(self._schema).relations.values():
            if lost := [s for s in relation.shards if not self._reading_of(relation, s)]:
                found.append(
                    f"No directory has {len(lost)} of the {counted(len(relation.shards), 'shard')} "
                    f"of {quoted(relation.name)}."
                )
        readings = self._readings.items()
        whole = {copy for shard, copy in readings if copy.node.has(shard, copy.version)}
        behind = {c.node.directory for shard, c in readings if not c.node.has(shard, c.version)}
        for directory in sorted(behind):
            found.append(
                f"Some shards are only in {directory}, which has missed writes and kept no history "
                "from before them, so a transaction may be there in part."
            )
        if len({copy.version for copy in whole}) > 1:
            oldest = min(whole, key=lambda copy: (copy.version, copy.node.directory))
            found.append(
                f"Some shards are in {oldest.node.directory} only as of {_when(oldest.version)}, "
                "and others have no history that far back, so a transaction may be there in part."
            )
        return found

    def possible_loss(self) -> str:
        version, latest = self._version, self._latest_version()
        later = (
            f"The directories show commits until {_when(latest)}."
            if latest > version
            else "The directories show none, but the other nodes may have had some."
        )
        return f"Transactions committed after {_when(version)} may be lost. {later}"

    def source(self) -> BackupSource:
        relations = everything_in(self._schema).by_id
        marks = {table: self._read(sequence_item(r)) for table, r in relations.items()}
        written = dict(sorted(pair for node in self._nodes for pair in node.written_ids.items()))
        manifest = manifest_of(self._schema, marks, written, self._catalog, self._version)
        return BackupSource(manifest, self._pages, self._latest_version(), time.time_ns() // 1000)

    def _latest_version(self) -> int:
        return max(node.latest_version for node in self._nodes)

    def _named_shards(self) -> set[int]:
        relations = everything_in(self._schema).relations.values()
        return {shard for relation in relations for shard in relation.shards}

    def _choose(self, shards: Sequence[int]) -> dict[int, ShardCopy]:
        """Choose a copy of each shard, all as of one version or else each as of its latest."""
        newest, behind = {}, {}
        for shard in shards:
            copies = [ShardCopy(node, node.complete[shard]) for node in self._nodes]
            if usable := [copy for copy in copies if copy.node.has(shard, copy.version)]:
                newest[shard] = max(usable, key=lambda copy: copy.version)
            elif (best := max(copies, key=lambda copy: copy.version)).version:
                behind[shard] = ShardCopy(best.node, best.node.horizon[shard])
        if not (newest or behind):
            raise Failure("The directories have no whole copy of any shard.")
        version = min((copy.version for copy in newest.values()), default=0)
        together = {
            shard: ShardCopy(node, version)
            for node in self._nodes
            for shard in newest
            if node.has(shard, version)
        }
        return behind | (together if len(together) == len(newest) else newest)

    def _find_schema(self) -> Item | None:
        items = (change.item for node in self._nodes for change in node.scan(SCHEMA.id, None))
        return next((item for item in items if item.key == b""), None)

    def _read_schema(self) -> Schema:
        values = self._schema_item and self._read(self._schema_item).values
        return Schema.decode(values[1]) if values else self._no_tables

    def _schema_is_lost(self) -> bool:
        if self._schema_item:
            return self._schema_item.shard not in self._readings
        if not any(node.on_council for node in self._nodes):
            return True
        # A cluster that never had a table has no schema to lose.
        return any(c.row.values for node in self._nodes for c in node.scan(MARKERS.id, None))

    def _read(self, item: Item) -> Row:
        reading = self._readings.get(item.shard)
        return reading.node.read(item, reading.version) if reading else ABSENT

    def _reading_of(self, relation: Relation, shard: int) -> ShardCopy | None:
        reading = self._readings.get(shard)
        return reading if reading and reading.node.stores(relation.table.id) else None

    def _rows(self, relation: Relation) -> Iterator[Values]:
        shards_of: defaultdict[ShardCopy, set[int]] = defaultdict(set)
        for shard in relation.shards:
            if reading := self._reading_of(relation, shard):
                shards_of[reading].add(shard)
        for (node, version), shards in shards_of.items():
            for change in node.scan(relation.table.id, version):
                if change.item.shard in shards and change.row.values:
                    lifetime = _lifetime(change.row, version) if relation.table.id == KV.id else ()
                    yield (*in_columns(relation, change.row.values), *lifetime)

    def _pages(self, table: TableFacts, database: str) -> Pages:
        page: list[Values] = []
        size = 0
        for row in self._rows(self._schema.databases[database].relations[folded(table.name)]):
            page.append(row)
            size += size_of(row)
            if size >= limits.SLICE_BYTES or len(page) == limits.SLICE_ROWS:
                yield page
                page, size = [], 0
        yield page


def _lifetime(row: Row, version: int) -> Values:
    """Work out a key's time left from versions, since timers stood still with their nodes."""
    if not (row.values and expires(row)):
        return ()
    # A key on a lease gets the most that the lease can have had left.
    left = deadline.seconds_left_at(version) if (deadline := deadline_of(row)) else None
    return Lifetime(row.values[TTL_SLOT] if left is None else left, min(version / 1e6, time.time()))


def _when(version: int) -> str:
    moment = datetime.fromtimestamp(version / 1e6, UTC)
    return f"version {version} (about {moment:%Y-%m-%d %H:%M:%S} UTC)"
