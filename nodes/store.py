"""Stores a node's replicas: versioned rows, a log of them, and three marks for each shard.

`complete`: every committed write up to this version has reached the replica.
`horizon`: history below this version may be gone, so snapshots there are refused.
`audited`: no other replica has lost a write that this one has, up to this version.

Writes gather in memory and go into the tables together, since a page that is written once for
many commits costs far less. Until then their prepare records stand in for them: those are deleted
only with the flush, so a crash brings the commits back as prepared, to be recovered again.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence

import msgspec

from quorlite.nodes.background import Background
from quorlite.nodes.database import Database
from quorlite.nodes.layout import TableLayout
from quorlite.nodes.losses import Losses
from quorlite.nodes.tables import StoredTable
from quorlite.nodes.timers import Timers
from quorlite.nodes.write_log import WriteLog
from quorlite.protocol import limits
from quorlite.protocol.blocks import Block
from quorlite.protocol.catalog import ANSWERS, BUILT_IN_TABLES, KEY_LEASES, KV, MARKERS, Table
from quorlite.protocol.deadlines import deadline_of
from quorlite.protocol.items import ABSENT, Change, Item, Row, Span, by_table, keys_of, size_of
from quorlite.protocol.messages import CopyPlace, LogEntry, Seen

COPY_START: CopyPlace = (0, b"", -1, 0)
_TIMED_TABLES = (KV.id, KEY_LEASES.id)

_decode_table = msgspec.msgpack.Decoder(Table).decode


def _marker_of(item: Item) -> Item:
    return Item(MARKERS.id, item.table.to_bytes(8), item.shard)


def stored_marks(database: Database, name: str) -> Counter[int]:
    """Read one kind of mark for every shard. It is 0 for a shard that has none yet."""
    return Counter(database.recall(name, dict[int, int]) or {})


class Store:
    """Reads rows as of any version, and takes committed writes in any order."""

    def __init__(self, database: Database, founding: bool = True) -> None:
        """`founding` says that no shard has ever moved, so an empty replica is merely new."""
        self._founding = founding
        self._database = database
        self.layout = TableLayout(database)
        self.tables = {table.id: StoredTable(database, table) for table in self.layout.open()}
        self.index_names = self.layout.index_names
        self.is_nearly_indexed = self.layout.is_nearly_indexed
        self.index_builds = self.layout.builds
        self.background = Background(database)
        self.log = WriteLog(database)
        self.timers = Timers(database)
        self.complete = stored_marks(database, "complete")
        self.horizon = stored_marks(database, "horizon")
        self.audited = stored_marks(database, "audited")
        # Others collect on the strength of the marks that they are told, which a crash must keep.
        self.audited_on_disk = dict(self.audited)
        # No idempotency key above these has been collected. An earlier run kept below `complete`.
        self.answers_collected = Counter(self.complete)
        self.losses = Losses(database)
        # The node sets this, since a shard that is far behind may have no mark yet.
        self.shards_held: Callable[[], Iterable[int]] = self.complete.keys
        # Since this node started: the shards that it has had writes to, and how many by table.
        self.shards_written: set[int] = set()
        self.writes: Counter[int] = Counter()
        self._unflushed: list[Change] = []
        self._unflushed_bytes = 0
        self._newest_unflushed: dict[Item, Row] = {}
        self._spent_records: list[tuple[int]] = []

    def definitions(self, changes: Iterable[Change]) -> list[Table]:
        """Return the table definitions that another replica needs to store these changes."""
        tables = dict.fromkeys(change.item.table for change in changes)
        return [self.tables[table].definition for table in tables if table not in BUILT_IN_TABLES]

    def blank(self, shard: int) -> bool:
        """Say whether this replica of a shard may lack rows that no log lists any more."""
        return not (self._founding or self.complete[shard])

    def versions(self, after: CopyPlace) -> Iterator[tuple[CopyPlace, Change]]:
        """Give every stored version after a place, for a copy.

        An item's current version comes first, so no tombstone is overtaken.
        """
        self.flush()
        for table in sorted(self.tables):
            if table >= after[0]:
                start = after if table == after[0] else COPY_START
                for change in self.tables[table].versions(start[1:]):
                    yield (table, change.item.key, change.item.shard, change.row.version), change

    def read(self, item: Item, at: int | None = None) -> Row:
        """Read an item as of a version, or its latest.

        This raises `RowLost`, as every other way of reading does, rather than give a wrong row.
        """
        if item.table not in self.tables:
            return ABSENT
        unflushed = self._newest_unflushed.get(item)
        if unflushed and at is not None and unflushed.version > at:
            self.flush()
            unflushed = None
        stored = self.tables[item.table].read(item, at)
        row = unflushed if unflushed and unflushed.version > stored.version else stored
        if self.losses.hides_rows:
            self.losses.check(item, row.version)
        return row

    def scan(self, span: Span, reverse: bool, at: int | None) -> Iterator[Change]:
        self.flush()
        table = self.tables.get(span.table)
        changes = table.scan(span, reverse, at) if table else iter(())
        return self._unless_lost(span.table, changes) if self.losses.hides_rows else changes

    def check_whole(self, table: int | None, shards: Container[int] | None, at: int | None) -> None:
        """Raise `RowLost` unless SQL can read these shards of a table, or of all, as they are."""
        self.losses.check_named(table, shards)
        for item in self.losses.rows:
            if table in (None, item.table) and (shards is None or item.shard in shards):
                self.read(item, at)

    def is_marked(self, item: Item, at: int | None = None) -> bool:
        """Say whether an item's table exists. Replicas keep a dropped one for a while."""
        if item.table in BUILT_IN_TABLES:
            return True
        return self.read(_marker_of(item), at).values is not None

    def was_staged(self, item: Item, at: int) -> bool:
        """Say whether an item's table was staged at a version. Its rows may then go at any time."""
        marker = item.table not in BUILT_IN_TABLES and self.read(_marker_of(item), at).values
        return bool(marker and marker[1] and _decode_table(marker[1]).staged)

    def has_dropped(self, item: Item) -> bool:
        """Say whether this replica has dropped an item's table, and still has the tombstone."""
        marker = self.read(_marker_of(item))
        return item.table not in self.tables and marker.version > 0 and marker.values is None

    def has_live(self, item: Item) -> bool:
        """Say whether an item's latest flushed version here is a row, and not a tombstone."""
        return item.table in self.tables and self.tables[item.table].head(item)[1]

    def has_outlived(self, entry: LogEntry) -> bool:
        """Say whether a write was replaced, or its table dropped, at or below the horizon.

        No snapshot can read such a write, so a replica that missed it has no need of it.
        """
        version, table, key, shard = entry
        if version >= (horizon := self.horizon[shard]):
            return False
        dropped_at, exists = self.tables[MARKERS.id].head(
            Item(MARKERS.id, table.to_bytes(8), shard)
        )
        if table not in BUILT_IN_TABLES and not exists and version < dropped_at <= horizon:
            return True
        stored = self.tables.get(table)
        return stored is not None and version < stored.head(Item(table, key, shard))[0] <= horizon

    def awaits_replacement(self, item: Item, version: int) -> bool:
        """Say whether a write may have been replaced below the horizon, by one that is yet to come.

        A peer may collect that far while this replica catches up through an earlier version.
        """
        horizon = self.horizon[item.shard]
        return version <= horizon and self.complete[item.shard] < horizon

    def unchanged_since(self, seen: Seen, throughout: bool) -> bool:
        """Say whether this replica knows of nothing that contradicts what a transaction read.

        A key that was absent, and is absent again, counts as changed only with `throughout`.
        """
        table = self.tables.get(seen.item.table)
        version, live = table.head(seen.item) if table else (0, False)
        unflushed = self._newest_unflushed.get(seen.item)
        if unflushed and unflushed.version > version:
            version, live = unflushed.version, unflushed.values is not None
        if self.losses.hides_rows and self.losses.hides(seen.item, version):
            return False
        if version == 0:
            if seen.unused_since is not None and seen.item.table == ANSWERS.id:
                return seen.unused_since >= self.answers_collected[seen.item.shard]
            # Being complete past a row and not having it means that its tombstone was collected.
            return not seen.live or seen.version > self.complete[seen.item.shard]
        if seen.unused_since is not None and version > max(seen.version, seen.unused_since):
            return False
        return version <= seen.version or not (throughout or live or seen.live)

    def still_absent(self, items: Sequence[Item]) -> bool:
        """Do as `unchanged_since` does, for items that were read as never written."""
        suspects = self.perhaps_written(items)
        return all(self.unchanged_since(Seen(item, 0, False), False) for item in suspects)

    def perhaps_written(self, items: Sequence[Item]) -> Sequence[Item]:
        """Leave out the items that have no version here, as one query of each table shows."""
        if self.losses.hides_rows:
            return items
        suspects = list(filter(self._newest_unflushed.__contains__, items))
        for table, run in by_table(items).items():
            if table in self.tables and (keys := self.tables[table].keys_among(keys_of(run))):
                suspects += [item for item in run if item.key in keys]
        return suspects

    def has_none_of(self, block: Block) -> bool:
        """Say whether it is sure that no key of a block has ever been written here."""
        if self.losses.hides_rows or any(map(block.bounds.covers, self._newest_unflushed)):
            return False
        table = self.tables.get(block.table)
        return not (table and table.has_key_in(block.bounds) and table.keys_among(block.keys()))

    def keep_prepared(self, record: bytes) -> int:
        """Insert a prepare record and return its id. It is durable after the next sync."""
        self._database.execute("INSERT INTO prepared (record) VALUES (?)", (record,))
        return self._database.connection.last_insert_rowid()

    def prepared_records(self) -> list[tuple[int, bytes]]:
        return self._database.execute("SELECT id, record FROM prepared").fetchall()

    def write(
        self,
        changes: Iterable[Change],
        tables: Iterable[Table] = (),
        spent_record: int = 0,
        even_below_complete: bool = False,
    ) -> None:
        """Take committed writes, and with them end the prepare record that they came from.

        Only a repair comes without its `tables`. One that does not fit is left to anti-entropy.
        """
        offered = {table.id: table for table in sorted(tables, key=lambda t: t.revision)}
        complete, taken = self.complete, []
        # The widest row that each table is known to have room for.
        room: dict[int, int] = {}
        for change in changes:
            item, row = change.item, change.row
            # Anything older has been here already. Taking it again could revive a row whose
            # tombstone has been collected.
            if row.version <= complete[item.shard] and not even_below_complete:
                continue
            if item.table not in BUILT_IN_TABLES:
                if len(row.values or ()) > room.get(item.table, -1):
                    room[item.table] = self._make_room(item.table, offered.pop(item.table, None))
                    if len(row.values or ()) > room[item.table]:
                        continue
            elif item.table in _TIMED_TABLES:
                if deadline := deadline_of(row):
                    self.timers.start(item, row.version, deadline)
            elif item.table == MARKERS.id and row.values and row.values[1]:
                self._install(_decode_table(row.values[1]))
            taken.append(change)
        self._unflushed += taken
        if spent_record:
            self._spent_records.append((spent_record,))
        if max(len(self._unflushed), len(self._spent_records)) >= limits.SLICE_ROWS:
            self.flush()
            return
        newest = self._newest_unflushed
        for change in taken:
            item, row = change.item, change.row
            self._unflushed_bytes += size_of(row.values)
            if newest.setdefault(item, row).version < row.version:
                newest[item] = row
        if self._unflushed_bytes >= limits.SLICE_BYTES:
            self.flush()

    def write_block(self, block: Block, version: int, tables: Sequence[Table]) -> None:
        """Do as `write` does with a block's rows. They are just appended if all are still new."""
        self.flush()
        offered = [table for table in tables if table.id == block.table]
        definition = max(offered, key=lambda table: table.revision, default=None)
        if (
            all(self.complete[shard] < version for shard in block.shards)
            and block.width <= self._make_room(block.table, definition)
            and self.has_none_of(block)
        ):
            self.tables[block.table].append(block, version, self.log)
            self.writes[block.table] += block.count
            self.shards_written.update(block.shards)
        else:
            self.write(block.changes(version), tables)

    def flush(self) -> None:
        """Move the writes in memory into their tables and the log, and delete their records."""
        if self._unflushed:
            written: defaultdict[int, list[Change]] = defaultdict(list)
            for change in self._unflushed:
                written[change.item.table].append(change)
            for table, changes in written.items():
                self.tables[table].write(changes, self.log)
                self.writes[table] += len(changes)
                if table in _TIMED_TABLES:
                    self.timers.stop_replaced(changes)
            self.shards_written.update([change.item.shard for change in self._unflushed])
            self._unflushed, self._unflushed_bytes, self._newest_unflushed = [], 0, {}
        if self._spent_records:
            self._database.execute_many("DELETE FROM prepared WHERE id = ?", self._spent_records)
            self._spent_records = []

    def publish(self) -> None:
        """Let other connections see every write so far."""
        self.flush()
        self._database.commit()

    def log_page(
        self, shards: Iterable[int] | None, after: LogEntry, through: int, limit: int = 0
    ) -> list[LogEntry]:
        """Return the log's next entries for some shards, or for all, with every write so far."""
        self.flush()
        return self.log.page(shards, after, through, limit)

    def mark_complete(self, shards: Iterable[int], version: int) -> None:
        self.flush()
        self._raise("complete", self.complete, shards, version)

    def mark_audited(self, shards: Iterable[int], version: int) -> None:
        if marks := {shard: version for shard in shards if self.audited[shard] < version}:
            self._raise("audited", self.audited, marks, version)
            self._database.after_sync(lambda: self.audited_on_disk.update(marks), spare=True)

    def raise_horizon(self, shards: Iterable[int], version: int) -> None:
        self._raise("horizon", self.horizon, shards, version)

    def drop_history(self, entry: LogEntry) -> None:
        """Delete the versions that this write replaced, or the table that it dropped."""
        version, table, key, shard = entry
        if table in self.tables:
            for replaced in self.tables[table].history.drop_before(key, shard, version):
                self.log.remove((replaced, table, key, shard))
        if self.losses.rows and self.losses.rows.get(Item(table, key, shard), version) < version:
            self.losses.forget_row(Item(table, key, shard))
        marked = int.from_bytes(key) if table == MARKERS.id else 0
        if marked in self.tables and self._is_unmarked(marked, self.horizon):
            self._drop_for_good(marked, version)

    def drop_abandoned(self) -> bool:
        """Drop a table that was never more than staged, and say whether there was one.

        A replica that is complete through its tombstones would have any later definition. One
        shard is not enough, since it may have passed over that below a horizon of its own.
        """
        for table, stored in self.tables.items():
            if stored.definition.staged:
                shards = self._shards()
                least = min((self.complete[shard] for shard in shards), default=0)
                if self._is_unmarked(table, Counter(dict.fromkeys(shards, least))):
                    self._drop(table)
                    return True
        return False

    def retire(self, entry: LogEntry, even_live: bool) -> None:
        """Forget a write that every replica has: its log entry, and its row if a tombstone."""
        version, table, key, shard = entry
        stored = self.tables.get(table)
        self.log.remove(entry)
        if table == ANSWERS.id:
            self.answers_collected[shard] = max(version, self.answers_collected[shard])
        if stored and stored.drop_row(key, shard, version, even_live):
            # Mending may have brought back versions that this one hid. A copy would revive them.
            self.drop_history(entry)
            if table == MARKERS.id and not stored.keys_among([key]):
                self._drop_for_good(int.from_bytes(key), version)

    def _unless_lost(self, table: int, changes: Iterator[Change]) -> Iterator[Change]:
        self.losses.check_named(table)
        for change in changes:
            self.losses.check(change.item, change.row.version)
            yield change

    def _make_room(self, table: int, definition: Table | None) -> int:
        """Install a table's definition if it is newer, and give its width, or -1 without one."""
        if definition:
            self._install(definition)
        return len(self.tables[table].definition.columns) if table in self.tables else -1

    def _install(self, definition: Table) -> None:
        before = self.tables.get(definition.id)
        if before is None or before.definition.revision < definition.revision:
            self.layout.install(definition, before.definition if before else None)
            self.tables[definition.id] = StoredTable(self._database, definition)

    def _is_unmarked(self, table: int, marks: Counter[int]) -> bool:
        """Say whether a stored table's markers are all tombstones, at or below these marks."""
        self.flush()
        span, has_any = Span(MARKERS.id, table.to_bytes(8), table.to_bytes(8) + b"\0"), False
        for marker in self.tables[MARKERS.id].scan(span, False, None):
            # Version 0 keeps the place of a marker that is lost.
            if marker.row.values or not 0 < marker.row.version <= marks[marker.item.shard]:
                return False
            has_any = True
        return has_any

    def _shards(self) -> list[int]:
        return sorted({*self.shards_held(), *self.shards_written})

    def _drop_for_good(self, table: int, version: int) -> None:
        if table in self.tables:
            # A shard that is far behind may hold some of its rows and none of its markers yet.
            self.raise_horizon([s for s in self._shards() if self.complete[s] < version], version)
            self._drop(table)

    def _drop(self, table: int) -> None:
        self.flush()
        del self.tables[table]
        self.layout.drop(table)
        for item in [item for item in self.losses.rows if item.table == table]:
            self.losses.forget_row(item)

    def _raise(self, name: str, marks: Counter[int], shards: Iterable[int], version: int) -> None:
        behind = [shard for shard in shards if marks[shard] < version]
        for shard in behind:
            marks[shard] = version
        if behind:
            self._database.remember(name, marks)
