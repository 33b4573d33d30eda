"""Reads the changes to watched keys and tables, and encodes them as JSON."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby

import msgspec

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.keys import prefixed
from quorlite.coordinator.operations import PREFETCH_KEYS
from quorlite.coordinator.snapshot import Snapshot
from quorlite.coordinator.watch.batches import EncodedCommit
from quorlite.protocol import limits
from quorlite.protocol.errors import NotFound, SnapshotTooOld
from quorlite.protocol.items import Change, Item, Span, Values
from quorlite.protocol.sql_values import to_json
from quorlite.query.execute.schema_cache import SchemaCache
from quorlite.query.parse.tokens import folded
from quorlite.query.schema.model import GENERATED, Relation
from quorlite.query.schema.staleness import require_enabled
from quorlite.replication.history import changes_between

_encode = msgspec.json.Encoder().encode


async def _commits_of(encoded: Iterable[tuple[Change, bytes]]) -> list[EncodedCommit]:
    """Group encoded changes into commits by their version."""
    commits, count = [], 0
    for version, pairs in groupby(encoded, lambda pair: pair[0].row.version):
        commits.append(commit := EncodedCommit(version, [], []))
        for change, text in pairs:
            commit.keys.append(change.item.key)
            commit.changes.append(text)
            count += 1
            if count % (4 * limits.SLICE_ROWS) == 0:
                await asyncio.sleep(0)
    return commits


@dataclass(frozen=True)
class WatchedKeys:
    """Supplies a watch with the commits that changed keys under a prefix."""

    cluster: Cluster = field(compare=False)

    async def commits(
        self, prefix: bytes, after: int, through: int
    ) -> AsyncIterator[tuple[list[EncodedCommit], int]]:
        peers, groups = self.cluster.peers, self.cluster.placement.groups
        async for changes, reached in changes_between(
            peers, prefixed(prefix), groups, after, through
        ):
            yield await _commits_of((change, _key_change(change)) for change in changes), reached


def _key_change(change: Change) -> bytes:
    key, values = change.item.key.decode(), change.row.values
    if values is None:
        return _encode({"key": key, "deleted": True})
    # SQL can store JSON that has line breaks, and a commit must stay one line.
    return _encode({"key": key, "value": msgspec.Raw(msgspec.json.format(values[1], indent=-1))})


@dataclass(frozen=True)
class WatchedTable:
    """Supplies a watch with a table's commits, each with the columns that the table had then."""

    name: str
    cluster: Cluster = field(compare=False)
    schemas: SchemaCache = field(compare=False)

    async def commits(
        self, prefix: bytes, after: int, through: int
    ) -> AsyncIterator[tuple[list[EncodedCommit], int]]:
        followed, _ = await self._at(after)
        definitions = await self._definitions_between(after, through)
        if not (followed or any(relation for relation, _ in definitions)):
            raise NotFound(
                f"There is no table {self.name[:100]!r}. A view that is not materialized cannot "
                "be watched."
            )
        for relation, last in definitions:
            if followed and not (relation and relation.table.id == followed.table.id):
                raise NotFound(
                    f"The table {self.name[:100]!r} was dropped or renamed at version {after + 1}, "
                    "or written again whole, by a large write or for another placement. Read it "
                    "and watch afresh."
                )
            if relation and not followed and await self._had_rows(relation, after):
                raise NotFound(
                    f"The table {self.name[:100]!r} appeared at version {after + 1} with rows that "
                    "were written beforehand. Read it and watch afresh."
                )
            if relation:
                await self.schemas.check_kept(relation, after)
                span = Span(relation.table.id)
                groups = self.cluster.placement.groups_of(relation.shards)
                pages = changes_between(self.cluster.peers, span, groups, after, last)
                async for changes, reached in pages:
                    yield await self._commits(relation, changes), reached
            followed, after = relation, last

    async def _at(self, version: int) -> tuple[Relation | None, int]:
        """Return the table in a snapshot, and the version at which that schema was written."""
        row = await self.cluster.reads.item(self.schemas.item, version)
        schema = await self.schemas.from_row(row)
        relation = schema.relations.get(folded(self.name))
        if relation and relation.derivation:
            if relation.derivation.base in schema.stale:
                raise SnapshotTooOld(
                    f"The materialized view {relation.name} has been rebuilt since this version, "
                    "or is being; read it and watch afresh."
                )
            require_enabled(relation)
        return relation, row.version

    async def _had_rows(self, relation: Relation, version: int) -> bool:
        """Say whether a table had rows at a version, while it was staged or had another name."""
        groups = self.cluster.placement.groups_of(relation.shards)
        pages = Snapshot(self.cluster, version).scan(Span(relation.table.id), False, 1, groups)
        async for page in pages:
            if page:
                return True
        return False

    async def _definitions_between(
        self, after: int, through: int
    ) -> list[tuple[Relation | None, int]]:
        """List the table's definitions between two versions, each with its last version."""
        definitions = []
        while through > after:
            relation, since = await self._at(through)
            definitions.append((relation, through))
            through = since - 1
        return definitions[::-1]

    async def _commits(self, relation: Relation, changes: list[Change]) -> list[EncodedCommit]:
        # A stored key cannot be turned back into values, so a delete needs the row that it ended.
        # So does any write, if a key can change its spelling and stay the same key.
        respelt = any(part.collation != "BINARY" for part in relation.key)
        earlier: dict[tuple[Item, int], dict[str, object]] = {}
        wanted = [(c.item, c.row.version) for c in changes if respelt or c.row.values is None]
        for start in range(0, len(wanted), PREFETCH_KEYS):
            some = wanted[start : start + PREFETCH_KEYS]
            reads = [self.cluster.reads.item(item, version - 1) for item, version in some]
            for write, row in zip(some, await asyncio.gather(*reads), strict=True):
                if row.values is not None:
                    earlier[write] = _identity(relation, relation.padded(row.values))
        return await _commits_of(
            (change, text)
            for change in changes
            for text in _row_changes(
                relation, earlier.get((change.item, change.row.version)), change.row.values
            )
        )


def _identity(relation: Relation, row: Values) -> dict[str, object]:
    """Return the columns that identify a row: its key, and its rowid if the key has a NULL."""
    slots = [part.slot for part in relation.key]
    if relation.rowid_slot is not None and any(row[slot] is None for slot in slots):
        slots.append(relation.rowid_slot)
    return {relation.by_slot[slot].name: to_json(row[slot]) for slot in slots}


def _row_changes(
    relation: Relation, earlier_key: dict[str, object] | None, stored: Values | None
) -> Iterator[bytes]:
    """Encode one write. If it respells the row's key, a delete of the old key comes first."""
    row = stored and relation.padded(stored)
    key = row and _identity(relation, row)
    if earlier_key not in (None, key):
        yield _encode({"key": earlier_key, "deleted": True})
    if row:
        declared = relation.fields[: relation.declared]
        value = {each.name: to_json(row[each.slot]) for each in declared if each.slot != GENERATED}
        yield _encode({"key": key, "value": value})
