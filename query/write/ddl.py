"""Runs CREATE, DROP, ALTER, ANALYZE and REINDEX, as ordinary writes of a transaction.

The schema's row is locked first, and then every marker of what changes, which waits out the
transactions that use it. A new constraint is tested on nearly all the rows before either lock. Only
a change of placement rewrites rows: an added column has a default for older rows, and a dropped one
is no longer read.
"""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from random import Random

import msgspec

from quorlite.coordinator.outcome import STATEMENT_FAILURES
from quorlite.protocol.catalog import KV
from quorlite.protocol.errors import SqlError, Unsupported
from quorlite.protocol.operations import Settings
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.analysis.own_functions import check_definition
from quorlite.query.execute.session import StaleSchema
from quorlite.query.matview.definitions import why_uncomputable
from quorlite.query.parse.statement import Statement
from quorlite.query.parse.table_names import subject_of
from quorlite.query.parse.tokens import folded, quoted, words
from quorlite.query.schema.alterations import (
    Alteration,
    RowsTested,
    alteration_in,
    may_test_rows,
    table_and_action,
)
from quorlite.query.schema.foreign_keys import foreign_keys_in
from quorlite.query.schema.introspection import ShardKeyDropped, TablePlacement
from quorlite.query.schema.model import Relation, Schema
from quorlite.query.schema.relaxing import Relaxed
from quorlite.query.schema.table_options import (
    DEFAULTS,
    TableOptions,
    options_of,
    placing_of,
    with_given,
)
from quorlite.query.scratch.database import Purpose, ScratchDatabase
from quorlite.query.scratch.disabling import usable_statement
from quorlite.query.write.backfill import backfill_view
from quorlite.query.write.children import violation
from quorlite.query.write.next_schema import next_schema, perform_with
from quorlite.query.write.schema_writes import ID_RANGE, lock_markers, note_created, write_schema
from quorlite.query.write.succession import Succession
from quorlite.query.write.table_storage import TableStorage
from quorlite.query.write.validation import Validation, added_uniques


class SchemaChange:
    """Runs one DDL statement in a transaction."""

    def __init__(self, storage: TableStorage, statement: Statement) -> None:
        self._storage = storage
        self._session = storage.session
        self._pool = storage.pool
        self._fill = storage.fill
        self._statement = statement
        # A worker's thread draws from this.
        self._ids = Random(storage.random.getrandbits(64))
        self._validations: dict[str, Validation] = {}
        self._files = ExitStack()

    async def run(self) -> Relation | None:
        """Make the change, and return the table that it created, if any."""
        with self._files:
            return await self._run()

    async def _run(self) -> Relation | None:
        session = self._session
        refuse_name_of_kv(self._statement)
        check_definition(self._statement, session.rules.redefined)
        await self._get_ahead_of_the_schema_lock()
        await session.hold_schema(exclusive=True)
        if self._statement.verb == "ALTER" and self._statement.options:
            await self._set_options()
            return None
        try:
            return await self._run_in_sqlite()
        except ShardKeyDropped as dropped:
            placement = session.cluster.placement
            options = options_of(dropped.relation, session.schema, placement.catalog)
            options = msgspec.structs.replace(options, shard_key=())
            await self._storage.move(dropped.relation, placing_of(options, placement))
            return await self._run_in_sqlite()

    async def _get_ahead_of_the_schema_lock(self) -> None:
        """Test the rows on the latest schema, so that other changes of schema need not wait."""
        session, statement = self._session, self._statement
        has_lock = session.transaction.wrote(session.schemas.item)
        if has_lock or statement.restoring or not may_test_rows(statement):
            return
        latest = session.context.schema or await session.schemas.current()
        if latest.revision != session.shared.revision:
            raise StaleSchema
        try:
            new, alteration = await self._next_schema()
        except (ShardKeyDropped, *STATEMENT_FAILURES):
            # Such an error counts only under the lock, where it will come again.
            return
        await self._get_ahead(new, alteration)

    async def _get_ahead(self, new: Schema, alteration: Alteration | None) -> None:
        """Validate the tables that need it, as far as that can be done without locking them."""
        session, schema = self._session, self._session.schema
        earlier, self._validations = self._validations, {}
        for name, now in (
            new.relations.items() if self._statement.verb in ("CREATE", "ALTER") else ()
        ):
            was = schema.by_id.get(now.table.id)
            if was is None or was is now:
                continue
            session.require_fresh(was)
            validation, test = earlier.get(name), None
            if self._rows_tested(was, now, alteration) is RowsTested.EVERY_ROW:
                test = partial(_perform_on_rows, self._statement, session.settings, was, now)
            elif not added_uniques(was, now):
                continue
            if not (validation and validation.is_for(was, now)):
                if validation:
                    validation.discard()
                validation = Validation(
                    session, self._pool, was, now, test, self._new_id, self._files
                )
                await validation.get_ahead()
            self._validations[name] = validation

    async def _next_schema(self) -> tuple[Schema, Alteration | None]:
        session = self._session
        old, placement = session.schema, self._placement(DEFAULTS)
        with self._pool.borrow(Purpose.COMPILE, old) as scratch:
            if self._statement.restoring:
                self._statement = await scratch.run(usable_statement, self._statement, old)
            new = await scratch.run(
                next_schema,
                scratch,
                self._statement,
                session.settings,
                old,
                placement,
                self._new_id,
            )
        return new, alteration_in(self._statement) if self._statement.verb == "ALTER" else None

    async def _run_in_sqlite(self) -> Relation | None:
        old = self._session.schema
        new, alteration = await self._next_schema()
        if new is old:
            return None
        created = await self._change_to(new, alteration)
        for name in old.relations.keys() - new.relations.keys():
            await Succession(self._storage).after_leaving(old.relations[name], old)
        return created

    async def _change_to(self, new: Schema, alteration: Alteration | None) -> Relation | None:
        """Test and fill what a new schema needs, and write it."""
        session, old, verb = self._session, self._session.schema, self._statement.verb
        for table, was in old.by_id.items() if verb not in ("DROP", "REINDEX") else ():
            if new.by_id.get(table) is not was:
                session.require_fresh(was)
        await self._get_ahead(new, alteration)
        await lock_markers(session, new)

        created, altered, relations = None, session.context.altered, dict(new.relations)
        for name, relation in new.relations.items():
            earlier = old.by_id.get(relation.table.id)
            if earlier is None and not relation.derivation:
                note_created(session, created := relation)
            elif earlier is None and (reason := await self._why_uncomputable(relation)):
                relations[name] = msgspec.structs.replace(relation, disabled=reason)
                note_created(session, relation)
            elif earlier is None:
                await backfill_view(session, self._pool, self._fill, relation)
            elif earlier is not relation and verb in ("CREATE", "ALTER"):
                if validation := self._validations.get(name):
                    relations[name] = await validation.finish(relation)
                if len(relation.table.columns) > len(earlier.table.columns):
                    relations[name] = await self._with_added_column(earlier, relations[name])
                    altered = {relation.table.id: len(earlier.table.columns)} | altered
                    await self._check_default_has_parent(relations[name], new)
        reindexed = session.context.reindexed | (new.stale.keys() - old.stale.keys())
        session.remember(replace(session.context, altered=altered, reindexed=reindexed))
        await write_schema(session, msgspec.structs.replace(new, relations=relations))
        return created

    async def _set_options(self) -> None:
        """Run an ALTER TABLE ... SET (...), which leaves the options that it does not name."""
        schema, catalog = self._session.schema, self._session.cluster.placement.catalog
        relation, _ = table_and_action(self._statement, schema)
        if relation.table.id == KV.id or relation.derivation:
            raise Unsupported(
                f"Placing {relation.name} is not supported. The table kv is in every shard, and a "
                "materialized view is on the nodes of its base table."
            )
        await self._storage.move(relation, self._placement(options_of(relation, schema, catalog)))

    def _placement(self, earlier: TableOptions) -> TablePlacement:
        """Return the placement that the statement's options make of these earlier ones."""
        placement, given = self._session.cluster.placement, self._statement.options
        placed = placing_of(with_given(earlier, given, placement.members), placement)
        return placed if given else replace(placed, stated=None)

    def _new_id(self) -> int:
        return self._ids.randrange(*ID_RANGE)

    def _rows_tested(
        self, was: Relation, now: Relation, alteration: Alteration | None
    ) -> RowsTested:
        """Say on how many of a table's rows SQLite's answer to the statement depends."""
        if alteration:
            return alteration.needs_of(was, self._session.schema.sql_of[folded(was.name)])
        # An index's expression may fail on some row. A put may store such a row in kv at any
        # time, so reading them all would prove nothing, and would keep puts waiting.
        indexes = may_test_rows(self._statement) and now.computes and was.table.id != KV.id
        return RowsTested.EVERY_ROW if indexes else RowsTested.NO_ROWS

    async def _with_added_column(self, was: Relation, now: Relation) -> Relation:
        """Run an ADD COLUMN again on one row, which shows if it may be added, and its default."""
        with self._pool.borrow(Purpose.COMPILE, self._session.schema) as scratch:
            scratch.reusable = False
            await self._fill(scratch, f"SELECT * FROM {quoted(was.name)} LIMIT 1")
            settings = self._session.settings
            await scratch.run(_perform_on_rows, self._statement, settings, was, now, scratch)
            return await scratch.run(_with_default, scratch, now)

    async def _why_uncomputable(self, view: Relation) -> str:
        """Say why a new view cannot be computed. Outside a restore, that is an error."""
        schema = self._session.schema
        with self._pool.borrow(Purpose.READ, schema) as scratch:
            reason = await scratch.run(why_uncomputable, scratch, view, schema.base_of(view))
        if reason and not self._statement.restoring:
            raise SqlError(reason)
        return reason

    async def _check_default_has_parent(self, relation: Relation, new: Schema) -> None:
        """Refuse an added column whose default would make orphans of the stored rows.

        With enforcement on, SQLite refuses any such default. A connection that has not chosen may
        have been written with it off, so its default is accepted if the parent has the value.
        """
        session, default = self._session, relation.table.columns[-1].default
        if default is None or not session.enforces_foreign_keys:
            return
        added = folded(relation.by_slot[len(relation.table.columns) - 1].name)
        for key in (key for key in foreign_keys_in(new).of(relation) if key.columns == (added,)):
            found = False
            with self._pool.borrow(Purpose.READ, session.schema) as scratch:
                if key.parent in new.relations and len(key.parent_columns) == 1:
                    value = await scratch.run(_first_value, scratch, "SELECT quote(?)", [default])
                    assert isinstance(value, str)
                    condition = f"parent.{quoted(key.parent_columns[0])} = {value}"
                    query = f"SELECT 1 FROM {quoted(key.parent)} AS parent WHERE {condition}"
                    await self._fill(scratch, query)
                    found = bool(await scratch.run(_first_value, scratch, query, []))
            if not found:
                raise violation()


def refuse_name_of_kv(statement: Statement) -> None:
    """Refuse to give anything but a trigger the name `kv`, even with IF NOT EXISTS.

    The application would otherwise go on to write its rows among the keys.
    """
    tokens = statement.tokens
    renames = statement.verb == "ALTER" and words(tokens[-3:-1]) == ("RENAME", "TO")
    created = subject_of(tokens) if statement.verb == "CREATE" else None
    name = tokens[-1] if renames else created and created.name.token
    if name and name.name == "kv" and words(tokens[1:2]) != ("TRIGGER",):
        raise SqlError(
            "the name kv is taken by the built-in table of keys and values, which needs no CREATE; "
            "give yours another name"
        )


def _first_value(scratch: ScratchDatabase, query: str, values: list[SqlValue]) -> SqlValue:
    rows = scratch.execute(f"{query} LIMIT 1", values).fetchall()
    return rows[0][0] if rows else None


def _perform_on_rows(
    statement: Statement, settings: Settings, was: Relation, now: Relation, scratch: ScratchDatabase
) -> None:
    # SQLite would refuse it too. A relaxed table would not test the new column's type.
    if now.declared > was.declared and Relaxed.TYPES in scratch.stored.relaxed(was):
        raise SqlError(
            f"a row of the STRICT table {was.name} has a value of the wrong type; mend it before "
            "adding a column"
        )
    perform_with(settings, scratch, statement)


def _with_default(scratch: ScratchDatabase, relation: Relation) -> Relation:
    """Record the value that an added column has in the rows that are already stored."""
    *earlier, added = relation.table.columns
    column = quoted(relation.by_slot[len(earlier)].name)
    default = _first_value(scratch, f"SELECT {column} FROM {quoted(relation.name)}", [])
    columns = (*earlier, msgspec.structs.replace(added, default=default))
    table = msgspec.structs.replace(relation.table, columns=columns)
    return msgspec.structs.replace(relation, table=table)
