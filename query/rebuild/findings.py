"""Finds what `status` reports about SQL data: rebuilds, collisions and disabled objects."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.snapshot import Snapshot
from quorlite.coordinator.transaction import Transaction
from quorlite.nodes.sqlite import DISABLED
from quorlite.protocol import limits
from quorlite.protocol.backup_api import UNFINISHED_TABLE
from quorlite.protocol.errors import QuorliteError
from quorlite.protocol.items import Change, Span
from quorlite.query.execute.schema_cache import SchemaCache
from quorlite.query.execute.unique_entries import ALL_NOTES, Collision, notes_of, unique_table_of
from quorlite.query.parse.definition_text import IndexText, TableText
from quorlite.query.parse.tokens import Tokens, folded, tokenize, walk
from quorlite.query.rebuild.rebuilder import Rebuilder
from quorlite.query.schema.databases import everything_in
from quorlite.query.schema.errors import described
from quorlite.query.schema.introspection import PRIMARY_KEY
from quorlite.query.schema.lock_names import key_in_words
from quorlite.query.schema.model import Definition, Relation, Schema, Unique
from quorlite.query.schema.staleness import (
    RebuildCursor,
    disabled_view_in_words,
    progress_item,
    rebuild_in_words,
)

# Status must answer quickly, so past this it gives what the last refresh found.
REFRESH_SECONDS = 0.5
VALUES_SHOWN = 5
_LACKS = "needs a function or collation that this SQLite lacks"
_RESTORING = (
    "A restore is unfinished, so the cluster holds only part of its backup. Keep clients away. If "
    "`quorlite restore` has stopped, run it again."
)


@dataclass(frozen=True)
class Counts:
    """Holds the number of findings of each kind, for metrics."""

    rebuilding_tables: int
    disabled_objects: int
    colliding_indexes: int


class Findings:
    """Looks for what is wrong with the SQL data, and remembers what it last found."""

    def __init__(self, cluster: Cluster, schemas: SchemaCache, rebuilder: Rebuilder) -> None:
        self._cluster = cluster
        self._schemas = schemas
        self._rebuilder = rebuilder
        self._progress: dict[int, RebuildCursor | None] = {}
        self._collisions: list[str] = []
        self._refreshes_started = 0
        self._latest_refresh = 0
        self._sweeping = False

    async def problems(self) -> list[str]:
        """Describe each finding in a sentence or two. Without a majority they may be stale."""
        if self._cluster.council.reachable:
            await asyncio.wait([self._cluster.supervisor.spawn(self._refresh())])
        schema = everything_in(self._schemas.latest)
        rebuilds = (
            rebuild_in_words(r.name, self._progress.get(t)) for t, r in schema.stale.items()
        )
        restoring = [_RESTORING] * (UNFINISHED_TABLE in schema.relations)
        return [*restoring, *rebuilds, *self._collisions, *_disabled(schema)]

    def counts(self) -> Counts:
        """Count the findings as last seen, and start a refresh for the next call."""
        if self._cluster.council.reachable:
            self._cluster.supervisor.spawn(self._refresh())
        schema = everything_in(self._schemas.latest)
        return Counts(len(schema.stale), len(list(_disabled(schema))), len(self._collisions))

    async def _refresh(self) -> None:
        self._refreshes_started = number = self._refreshes_started + 1
        with suppress(QuorliteError, TimeoutError):
            async with asyncio.timeout(REFRESH_SECONDS):
                snapshot = await Snapshot.take(self._cluster)
                shared = await self._schemas.from_row(await snapshot.read(self._schemas.item))
                schema = everything_in(shared)
                self._rebuilder.start_rebuilds()
                rows = await asyncio.gather(
                    *[snapshot.read(progress_item(t)) for t in schema.stale]
                )
                collisions = await self._collisions_in(snapshot, schema)
            # One that started later may have ended sooner.
            if number > self._latest_refresh:
                self._progress = dict(
                    zip(schema.stale, map(RebuildCursor.in_row, rows), strict=True)
                )
                self._latest_refresh, self._collisions = number, collisions

    async def _collisions_in(self, snapshot: Snapshot, schema: Schema) -> list[str]:
        uniques = {u.table.id: (r, u) for r in schema.relations.values() for u in r.uniques}
        sentences, span = [], ALL_NOTES
        while notes := await self._first(snapshot, span, VALUES_SHOWN + 1):
            table = unique_table_of(notes[0].item)
            own = notes_of(table)
            if table in uniques:
                sentences.append(
                    _in_words(*uniques[table], [n for n in notes if own.contains(n.item.key)])
                )
            elif not self._sweeping:
                self._sweeping = True
                self._cluster.supervisor.spawn(self._sweep(own))
            span = span.within(own.high or b"", None)
        return sentences

    async def _first(self, snapshot: Snapshot, span: Span, wanted: int) -> list[Change]:
        found: list[Change] = []
        async for page in snapshot.scan(span, False, wanted, [self._cluster.placement.council]):
            if len(found := found + page) >= wanted:
                break
        return found[:wanted]

    async def _sweep(self, span: Span) -> None:
        """Delete the notes of a dropped hidden table. The next refresh finds any that stay."""
        cluster = self._cluster
        most = min(limits.SLICE_ROWS, cluster.limits.transaction_bytes // limits.KIB + 1)
        with suppress(QuorliteError):
            while notes := await self._first(await Snapshot.take(cluster), span, most):
                txn = Transaction(cluster, cluster.wall_micros(), optimistic=True)
                for note in notes:
                    txn.write(note.item, None)
                await txn.commit()
                span = span.past(notes[-1].item.key, reverse=False)
        self._sweeping = False


def _in_words(relation: Relation, unique: Unique, notes: list[Change]) -> str:
    """Describe the rows that collide in one unique constraint."""
    groups = []
    for note in notes[:VALUES_SHOWN]:
        assert note.row.values
        collision = msgspec.msgpack.decode(note.row.values[1], type=Collision)
        keys = list(map(_shown, collision.first_keys))
        more = collision.holders - len(keys)
        value = _shown(note.item.key.removeprefix(notes_of(unique.table.id).low))
        groups.append(f"{' and '.join(keys + [f'{more:,} more'] * bool(more))} with {value}")
    key = ", ".join(relation.by_slot[part.slot].name for part in relation.key)
    columns = described(relation, unique)
    index = unique.name if unique.name == PRIMARY_KEY else f"the unique index {unique.name}"
    index += "" if columns.startswith("index '") else f" ({columns})"
    return (
        f"Rows of the table {relation.name} collide in {index}. By ({key}) they "
        f"are {'; '.join(groups)}{'; and there are more' * (len(notes) > VALUES_SHOWN)}. Update or "
        "delete all but one of each."
    )


def _shown(key: bytes) -> str:
    # A long unique value is stored as its hash.
    return f"({key_in_words(key)[: limits.SHOWN_KEY_BYTES] or '...'})"


def _disabled(schema: Schema) -> Iterator[str]:
    """Describe each object that this SQLite cannot use, and what to do about it."""
    for definition in schema.definitions:
        relation = schema.relations.get(folded(definition.name))
        if relation and relation.derivation and definition.type == "table":
            yield from [disabled_view_in_words(relation)] * bool(relation.disabled)
        elif DISABLED in definition.sql:
            yield from disabled_parts(definition)


def disabled_parts(definition: Definition) -> Iterator[str]:
    """Describe each part of a definition that is disabled, and what to do about it."""
    name, table, sql = definition.name, definition.table, definition.sql
    if definition.type == "view" and _is_disabled(tokenize(sql)):
        yield f"The view {name} is disabled, since this SQLite refuses its definition. Drop it."
    if definition.type == "index" and _is_disabled((index := IndexText(sql)).rest):
        effect = "Writes that need it fail until you run" if index.unique else "Remove it with"
        yield f"The index {name} of {table} is disabled: it {_LACKS}. {effect} DROP INDEX {name}."
    if definition.type != "table":
        return
    for clause in (clause for clause in TableText(sql).clauses if _is_disabled(clause.tokens)):
        column = clause.column
        what, remedy = {
            "CHECK": (
                "A CHECK constraint",
                f"Writes that need it fail until ALTER TABLE {table} DROP CONSTRAINT {clause.name}",
            ),
            "DEFAULT": (f"The default of the column {column}", "Inserts must give it a value"),
            "AS": (f"The generated column {column}", "It cannot be read; drop it"),
            "COLLATE": (
                f"The collation of the column {column}",
                "Compare it with COLLATE BINARY, or copy the rows to a new table",
            ),
        }.get(clause.kind, ("A unique constraint", "Copy the rows to a new table"))
        yield f"{what} of {table} is disabled: it {_LACKS}. {remedy}."


def _is_disabled(tokens: Tokens) -> bool:
    return any(token.word == DISABLED.upper() for token in walk(tokens))
