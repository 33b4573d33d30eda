"""Copies a node's database into a new one, to upgrade its format or to leave its damage behind.

Indexes are made afresh, and the log and the timers follow from the rows, so damage to those loses
nothing. A row that cannot be read is still named by its table's index, and is recorded as a loss
for its peers to make good. Anything else that is missing may have been a vote, which no peer can
give back. The new database then says so, and the node rejoins as a wiped one does.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from typing import Any

import apsw
import msgspec

from quorlite.nodes import formats, history, layout
from quorlite.nodes.database import recall, remember
from quorlite.nodes.identity import VOTES_IN_DOUBT
from quorlite.nodes.missing import LossRecorder, Missing
from quorlite.nodes.orphans import orphaned_leaves
from quorlite.nodes.participant import decode_record
from quorlite.nodes.readable_rows import UNREADABLE, ReadableRows, is_sound
from quorlite.nodes.stopped_file import StoppedFile
from quorlite.protocol import limits
from quorlite.protocol.catalog import BUILT_IN_TABLES, KEY_LEASES, KV, MARKERS, STORED_KV, Table
from quorlite.protocol.deadlines import STARTED_SLOT, TTL_SLOT
from quorlite.protocol.messages import Decision

# Older damage gets a valid checksum here. So these facts say that the replicas are to be compared,
# that requests are to wait for it, and how far it is.
COMPARISON_DUE, HOLDS_REQUESTS, COMPARED = "comparison due", "holds requests", "compared"
# The types of a stored row's rowid, key, shard, version and liveness.
_ROW_HEAD = (int, bytes, int, int, int)

_decode_table = msgspec.msgpack.Decoder(Table).decode
_decode_decision = msgspec.msgpack.Decoder(Decision).decode


def _unchained(row: Sequence[Any]) -> tuple[Any, ...]:
    """Leave out the `until` that follows a history row's rowid."""
    return (*row[:1], *row[2:])


class Abandoned(Exception):
    """The node is stopping."""


class Rewrite:
    """Copies all that can be read of a database into a draft. It blocks, so a worker runs it."""

    def __init__(
        self,
        file: StoppedFile,
        draft: apsw.Connection,
        lacks_commits: bool,
        go_on: Callable[[], bool],
    ) -> None:
        self._file = file
        self._draft = draft
        self._lacks_commits = lacks_commits
        self._go_on = go_on
        self._source: apsw.Connection
        self._missing = Missing()

    def run(self) -> list[str]:
        """Make the copy, and give a sentence for the log on each kind of loss."""
        with ExitStack() as cleanup:
            try:
                self._file.page(1)
                self._source = cleanup.enter_context(self._file.connection())
                self._source.execute("SELECT count(*) FROM sqlite_master").fetchall()
            except UNREADABLE:
                remember(self._draft, VOTES_IN_DOUBT, True)
                return ["Nothing of the damaged database can be read."]
            self._copy_votes()
            tables = self._definitions()
            for table in tables:
                self._copy_rows(table)
            self._copy_or_derive_log(tables)
            self._copy_or_derive_timers(tables)
        if self._file.format < formats.FIRST_WITH_CHECKSUMS:
            remember(self._draft, COMPARISON_DUE, True)
            remember(self._draft, HOLDS_REQUESTS, True)
        said = LossRecorder(self._draft, [table.id for table in tables], self._missing).run()
        # This comes last, since a history with no row is a sign of a loss.
        for table in tables:
            history.link(self._draft, table.id)
        return said

    def _copy_votes(self) -> None:
        self._copy("facts", "name", lambda row: msgspec.msgpack.decode(row[1]))
        self._copy("prepared", "id", lambda row: decode_record(row[1]))
        order = "coordinator, boot, number"
        self._copy("decisions", order, lambda row: row[5] and _decode_decision(row[5]))
        if self._file.format >= formats.FIRST_WITH_CHECKSUMS:
            self._copy("losses", "kind, tbl, key, shard")
            if "facts" in self._missing.parts:
                spare = ReadableRows(self._source, "spare_facts").from_both_ends("name")
                self._insert("facts", spare)
        if self._lacks_commits:
            self._missing.parts.append("its last commits")

    def _copy(self, name: str, order: str, decode: Callable[[Any], object] = tuple) -> None:
        if not self._copied_whole(name, order, decode):
            self._missing.parts.append(name)

    def _copied_whole(self, name: str, order: str, decode: Callable[[Any], object]) -> bool:
        rows = ReadableRows(self._source, name)

        def decodes(row: Any) -> bool:
            try:
                decode(row)
            except (msgspec.DecodeError, UnicodeDecodeError, TypeError):
                rows.whole = False
                return False
            return True

        self._insert(name, filter(decodes, rows.from_both_ends(*order.split(", "))))
        return rows.whole

    def _definitions(self) -> list[Table]:
        if not self._copied_whole("tables", "id", lambda row: _decode_table(row[1])):
            # A table's markers have its definition too.
            known = list(BUILT_IN_TABLES.values())
            for *_, definition in ReadableRows(self._source, f"rows_{MARKERS.id}").by_rowid():
                with suppress(msgspec.DecodeError, TypeError):
                    known.append(_decode_table(definition))
            known.sort(key=lambda table: -table.revision)
            self._insert("tables", ((table.id, msgspec.msgpack.encode(table)) for table in known))
            self._missing.parts.append("tables")
        if self._file.format == formats.OLDEST:
            # That format has a narrower kv.
            widen = "UPDATE tables SET definition = ? WHERE id = ?"
            self._draft.execute(widen, (msgspec.msgpack.encode(STORED_KV), KV.id))
        stored: Iterable[Any] = self._draft.execute("SELECT definition FROM tables")
        return [_decode_table(definition) for (definition,) in stored]

    def _copy_rows(self, table: Table) -> None:
        layout.create_tables(self._draft, table)
        slots = len(table.columns)
        if table.id == KV.id and self._file.format == formats.OLDEST:
            slots = STARTED_SLOT
        width = len(_ROW_HEAD) + slots
        columns = ", ".join(["rowid, key, shard, version, live", *(f"c{n}" for n in range(slots))])

        def fits(row: Any) -> bool:
            return len(row) == width and tuple(map(type, row[:5])) == _ROW_HEAD

        for past, name in enumerate((f"rows_{table.id}", f"history_{table.id}")):
            rows = ReadableRows(self._source, name)
            # Format 2 filed its history by key. Any other's is chained afresh, around its holes.
            is_chained = past and self._file.format != formats.OLDEST
            plain = _unchained if is_chained else tuple
            insert = partial(self._insert, name, columns=columns, fits=fits, unlinked=bool(past))
            offered = insert(map(plain, rows.by_rowid()))
            # A checkpoint may have left pages of the lost commits among those of earlier ones.
            if self._lacks_commits and not is_sound(self._source, name):
                self._missing.tables.add(table.id)
            elif rows.whole and offered == self._draft.execute(f"SELECT count(*) FROM {name}").get:
                continue
            insert(map(plain, self._orphaned_rows(name)))
            index = ReadableRows(self._source, name)
            order = ("until", "key", "shard") if is_chained else ("key", "shard")
            for key, shard, rowid in index.from_both_ends(*order, columns="key, shard, rowid"):
                if not self._draft.execute(f"SELECT 1 FROM {name} WHERE rowid = ?", (rowid,)).get:
                    if fits(row := plain(rows.one(rowid) or ())):
                        insert([row])
                    else:
                        self._missing.rows.setdefault((table.id, key, shard), not past)
            if not index.whole:
                self._missing.tables.add(table.id)
        layout.create_indexes(self._draft, table)

    @cached_property
    def _roots(self) -> dict[str, int]:
        listed: Iterable[Any] = self._source.execute(
            "SELECT name, rootpage FROM sqlite_master WHERE type = 'table' "
            "AND sql NOT LIKE '%WITHOUT ROWID'"
        )
        return dict(listed, sqlite_master=1)

    @cached_property
    def _orphans(self) -> dict[str, list[int]]:
        return orphaned_leaves(self._file, self._roots)

    def _orphaned_rows(self, name: str) -> Iterator[Any]:
        """Have SQLite read each leaf that damage has cut off, as if it were the table's root."""
        in_place_of: dict[int, int] = {}
        with self._file.connection(in_place_of) as connection:
            for leaf in self._orphans.get(name, ()):
                in_place_of[self._roots[name]] = leaf
                # That empties its cache, which has the last one.
                connection.release_memory()
                yield from ReadableRows(connection, name).by_rowid()

    def _copy_or_derive_log(self, tables: list[Table]) -> None:
        def check_types(entry: Any) -> None:
            if tuple(map(type, entry)) != (int, int, bytes, int):
                raise TypeError

        if self._copied_whole("log", "version, tbl, key, shard", check_types):
            return
        if self._missing.rows or "losses" in self._missing.parts:
            # Nothing then tells how new the lost rows were.
            self._missing.parts.append("log")
        for table in tables:
            for name in (f"rows_{table.id}", f"history_{table.id}"):
                self._draft.execute(
                    f"INSERT OR IGNORE INTO log SELECT version, {table.id}, key, shard FROM {name} "
                    "WHERE version"
                )

    def _copy_or_derive_timers(self, tables: list[Table]) -> None:
        """Copy the timers, or else start each again in full until other replicas shorten it."""
        running = recall(self._draft, "running", float)
        # They are due by the running time, and mean nothing without it.
        are_usable = running is not None or "facts" not in self._missing.parts
        if are_usable and self._copied_whole("timers", "id", tuple):
            return
        for table in (table.id for table in tables if table.id in (KV.id, KEY_LEASES.id)):
            self._draft.execute(
                "INSERT OR IGNORE INTO timers (key, shard, version, due) SELECT key, shard, "
                f"ifnull(c{STARTED_SLOT}, version), ? + c{TTL_SLOT} FROM rows_{table} "
                f"WHERE live AND c{TTL_SLOT} AND typeof(c{STARTED_SLOT}) <> 'blob'",
                (running or 0,),
            )

    def _insert(
        self,
        name: str,
        rows: Iterable[Any],
        columns: str = "",
        fits: Callable[[Any], bool] = bool,
        unlinked: bool = False,
    ) -> int:
        """Add those rows that fit and are not there yet, and give the number that were offered."""
        columns = columns or ", ".join(row[1] for row in self._draft.pragma("table_info", name))
        offered = 0

        def fitting() -> Iterator[Any]:
            nonlocal offered
            for offered, row in enumerate(rows, 1):
                if offered % limits.SLICE_ROWS == 0 and not self._go_on():
                    raise Abandoned
                if fits(row):
                    yield row

        blanks = ", ".join("?" * (columns.count(",") + 1))
        if unlinked:
            # The fourth value is the version, as `history.link` expects.
            columns, blanks = f"{columns}, until", f"{blanks}, ?4"
        self._draft.executemany(
            f"INSERT OR IGNORE INTO {name} ({columns}) VALUES ({blanks})", fitting()
        )
        return offered
