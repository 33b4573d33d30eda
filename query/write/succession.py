"""Passes a table's placement on to the copy that takes its name, as when a migration rebuilds it.

A table's origins are the placed tables whose rows it has received, directly or through other
copies, each under the name that it had. They are stored beside the schema, since the steps of a
rebuild may be separate transactions. They have no effect until the table bears one of those names.
"""

import asyncio
import re
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from quorlite.protocol.catalog import KV
from quorlite.protocol.errors import LockNotAvailable, TooLarge
from quorlite.protocol.items import Record
from quorlite.protocol.messages import Claim
from quorlite.query.analysis.copies import Copy
from quorlite.query.execute.table_pages import table_page
from quorlite.query.parse.tokens import folded, quoted
from quorlite.query.schema.model import GENERATED, Relation, Schema
from quorlite.query.schema.table_options import DEFAULTS, TableOptions, options_of, placing_of
from quorlite.query.write.schema_writes import origins_item, origins_of
from quorlite.query.write.table_storage import TableStorage

# A table that has more rows than this before a copy is in use, and is not being rebuilt.
MOST_EARLIER_ROWS = 1000
# A table that is filled from ever more tables keeps only the latest.
MOST_ORIGINS = 32

Origins = dict[str, TableOptions]


class _StoredOrigin(Record, frozen=True):
    """Holds an origin with its shard key as slots, which outlast the renaming of a column."""

    options: TableOptions
    slots: tuple[int, ...]


class Succession:
    """Keeps the origins of tables, and moves a table when it comes to succeed one."""

    def __init__(self, storage: TableStorage) -> None:
        self._storage = storage
        self._session = storage.session

    async def before_copying(self, copies: list[Copy]) -> bool:
        """Note the origins that a table is about to gain, and say whether it has been moved."""
        session, target = self._session, copies[0].target
        if self._keeps_its_placement(target):
            return False
        known, *inherited = await asyncio.gather(
            self._origins(target), *[self._origins(copy.source) for copy in copies]
        )
        origins = dict(known)
        for copy, of_source in zip(copies, inherited, strict=True):
            origins |= _through(copy, of_source | self._as_origin(copy.source, session.schema))
        if origins == known:
            return False
        await session.verify()
        options = origins.get(folded(target.name), DEFAULTS)
        if options != DEFAULTS and not await self._is_in_use(target):
            await session.hold_schema(exclusive=True)
            await self._move(session.schema.by_id[target.table.id], options)
            return True
        # Writers do not queue for this. Whoever holds the lock is most likely noting the same.
        with suppress(LockNotAvailable):
            claim = Claim(origins_item(target.table.id), True, False)
            await session.transaction.lock([claim], wait=False)
            self._store(target, origins)
        return False

    async def after_leaving(self, was: Relation, old: Schema) -> None:
        """Follow up the dropping or renaming of a table, which had been in the schema `old`."""
        schema = self._session.schema
        own, now = self._as_origin(was, old), schema.by_id.get(was.table.id)
        # A program may copy the rows itself. Its new table then shows what it is for by its name.
        names = list(old.relations)
        similar = re.compile(rf"(?<![a-z]){re.escape(folded(was.name))}(?![a-z])")
        for name in names[names.index(folded(was.name)) + 1 :] if own else ():
            later = schema.relations[name]
            if similar.search(name) and not self._keeps_its_placement(later):
                self._store(later, _through(Copy(was, later), own) | await self._origins(later))
        if now and own:
            self._store(now, own)
        elif now and not self._keeps_its_placement(now):
            await self._succeed(was, now)

    async def _succeed(self, was: Relation, now: Relation) -> None:
        """Move a table that has been renamed, if its new name is that of an origin."""
        options = (await self._origins(now)).get(folded(now.name), DEFAULTS)
        if options != DEFAULTS:
            try:
                await self._move(now, options)
            except TooLarge as failure:
                raise TooLarge(
                    f"{was.name} would get the placement that {now.name} had. {failure.message} "
                    f"To rename it as it is, first run ALTER TABLE {quoted(was.name)} SET "
                    "(shard_key = DEFAULT).",
                    failure.limit,
                ) from None

    async def _move(self, relation: Relation, options: TableOptions) -> None:
        if relation.table.id not in self._session.private.tables:
            await self._storage.move(relation, placing_of(options, self._session.cluster.placement))

    def _keeps_its_placement(self, relation: Relation) -> bool:
        fixed = relation.stated is not None or relation.derivation or relation.table.id == KV.id
        return bool(fixed or self._as_origin(relation, self._session.schema))

    def _as_origin(self, relation: Relation, schema: Schema) -> Origins:
        """Return the table as an origin of its copies, unless it has the default placement."""
        if relation.derivation:
            return {}
        options = options_of(relation, schema, self._session.cluster.placement.catalog)
        return {} if options == DEFAULTS else {folded(relation.name): options}

    async def _is_in_use(self, relation: Relation) -> bool:
        session, rows = self._session, 0
        if relation.table.id not in session.context.created:
            version = await session.cluster.council.snapshot()
            page, more = await table_page(
                session.cluster, relation, version, b"", MOST_EARLIER_ROWS
            )
            rows = len(page) + (more is not None) * MOST_EARLIER_ROWS
        written = sum(item.table == relation.table.id for item in session.transaction.written())
        return rows + written > MOST_EARLIER_ROWS

    async def _origins(self, relation: Relation) -> Origins:
        if (row := await origins_of(self._session, relation.table.id)) is None:
            return {}
        origins = {}
        stored = msgspec.msgpack.decode(row[1], type=dict[str, _StoredOrigin])
        for name, origin in stored.items():
            whole = set(origin.slots) <= relation.by_slot.keys()
            key = tuple(folded(relation.by_slot[slot].name) for slot in origin.slots if whole)
            origins[name] = replace(origin.options, shard_key=key)
        return origins

    def _store(self, relation: Relation, origins: Origins) -> None:
        stored = {
            name: _StoredOrigin(each, tuple(relation.by_name[c].slot for c in each.shard_key))
            for name, each in list(origins.items())[-MOST_ORIGINS:]
        }
        values = (0, msgspec.msgpack.encode(stored))
        self._session.transaction.write(origins_item(relation.table.id), values)


def _through(copy: Copy, origins: Origins) -> Origins:
    """Put origins in the terms of a copy. One that loses a column of its shard key has none."""
    columns = copy.target.declared_names
    passed = {}
    for name, options in origins.items():
        key = tuple(map(copy.column_for, options.shard_key))
        whole = all(column in columns and columns[column].slot != GENERATED for column in key)
        passed[name] = replace(options, shard_key=key if whole else ())
    return passed
