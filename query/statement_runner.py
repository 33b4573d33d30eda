"""Makes one attempt at one statement, on one version of the schema."""

from contextlib import closing, suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import islice

import msgspec

from quorlite.coordinator.snapshot import Snapshot
from quorlite.coordinator.transaction import Outgrown, lost_locks, too_large
from quorlite.protocol.answers.plan import PlanMeasurement, Strategy
from quorlite.protocol.catalog import KV
from quorlite.protocol.errors import TooLarge, Unavailable
from quorlite.protocol.items import Values, size_of
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.analysis import foreign_key_check
from quorlite.query.analysis.compile import (
    CompiledStatement,
    compile_statement,
    with_tables_of_triggers,
)
from quorlite.query.analysis.copies import copies_in
from quorlite.query.analysis.inline import INLINE_BYTES
from quorlite.query.analysis.wholesale import is_wholesale
from quorlite.query.commands.dispatch import Commands
from quorlite.query.execute.fetch import RowFetcher
from quorlite.query.execute.search_choice import SearchChoice, Searches
from quorlite.query.execute.searcher import Searcher
from quorlite.query.execute.session import StatementSession
from quorlite.query.parse.parameters import Parameters
from quorlite.query.parse.statement import DEFINITIONS, Statement, parse
from quorlite.query.parse.tokens import find, quoted
from quorlite.query.parse.variables import Bindings
from quorlite.query.planner import explain
from quorlite.query.schema.reindexing import covered_by
from quorlite.query.schema.staleness import require_enabled
from quorlite.query.schema.stored_expressions import check_stored_expressions
from quorlite.query.scratch.database import Purpose, ScratchDatabase
from quorlite.query.scratch.results import Result, result_of
from quorlite.query.search.compile import Search
from quorlite.query.search.database import SearchDatabase
from quorlite.query.search.descriptions import searches_in_words
from quorlite.query.search.known_rows import NeedsBulk
from quorlite.query.services import Services
from quorlite.query.write import row_changes
from quorlite.query.write.ddl import SchemaChange
from quorlite.query.write.implicit_delete import delete_before_drop
from quorlite.query.write.sequence_table import SequenceTable
from quorlite.query.write.spilled_changes import too_many_keys
from quorlite.query.write.succession import Succession
from quorlite.query.write.table_storage import TableStorage
from quorlite.query.write.whole_tables import whole_tables
from quorlite.query.write_runner import WriteRunner, searching_only_utf8

# Foreign keys ask the same few queries again and again.
_parsed = lru_cache(maxsize=256)(parse)
# This is a share of a transaction's limits.
LEAST_ROOM_TO_SPILL = 0.1
# A query for children may find others too, so it may give this many times `transaction_rows`.
OWN_ROWS_PER_ROW = 2


class StatementRunner:
    """Compiles a statement, has its rows fetched, and runs it in a scratch database."""

    def __init__(
        self,
        services: Services,
        session: StatementSession,
        parameters: Parameters,
        strategy: Strategy | None,
        room: int,
    ) -> None:
        self._services = services
        self._session = session
        self._parameters = parameters
        self._strategy = strategy
        self._room = room
        self._most_rows: int | None = None
        # A count has shown that the write changes too many rows of its own table.
        self._fills_target = False

    async def run(self, statement: Statement) -> Result:
        if statement.verb == "PRAGMA" and foreign_key_check.is_pragma(statement):
            statement = foreign_key_check.as_query(statement)
        if statement.command:
            return await self._commands().run(statement, self._room)
        if statement.verb in DEFINITIONS:
            return await self._define(statement)
        if statement.sets_statistics:
            return Result()
        compiled = await self._prepare(statement)
        return await (self._write(compiled) if compiled.may_spill else self._evaluate(compiled))

    def plain(self) -> "StatementRunner":
        """Return a runner with the same parameters, for a statement that is part of this one."""
        return StatementRunner(self._services, self._session, self._parameters, None, self._room)

    async def check(self, statement: Statement) -> CompiledStatement:
        """Compile a query or a write, and make sure of the schema that it relies on."""
        compiled = await self._compile(statement)
        await self._session.verify()
        return compiled

    def _commands(self) -> Commands:
        services = self._services
        losses = services.planner_context.progress.reports
        return Commands(self._session, services.pool, self._fill, services.own_file, losses)

    async def _equip(self, scratch: ScratchDatabase, compiled: CompiledStatement) -> None:
        """Give a scratch database what the statement may ask about its connection."""
        scratch.last_write = self._session.last_write
        if compiled.reads_schema:
            scratch.pragmas = await self._commands().tables_of(compiled)

    async def _define(self, statement: Statement) -> Result:
        services = self._services
        # What a restore creates has any such expression disabled instead.
        if not (statement.restoring and statement.verb == "CREATE"):
            check_stored_expressions(statement.tokens)
        change = SchemaChange(self._storage, statement)
        if statement.verb == "REINDEX":
            await self._wait_for_rebuilds(statement)
        await delete_before_drop(
            self._session, statement, self._rows_of, lambda sql: self.run(parse(sql))
        )
        created = await change.run()
        kv = self._session.schema.relations["kv"].table
        if statement.verb == "REINDEX" or kv.revision > self._session.schemas.latest.revision:
            services.rebuilder.expect_reindex()
        if statement.verb == "ANALYZE":
            services.planner_context.statistics.forget()
        query = statement.tokens[find(statement.tokens, "AS") + 1 :]
        if created and query:
            insert = f"INSERT INTO {quoted(created.name)} {statement.text[query[0].start :]}"
            await self.run(parse(insert))
        return Result()

    async def _wait_for_rebuilds(self, reindex: Statement) -> None:
        """Wait for the rebuilds under way of the tables that a REINDEX covers.

        Later statements of the transaction then have old derived data to go on with. A rebuild that
        takes too long is started again instead, since it may be stuck on damage.
        """
        session, rebuilder = self._session, self._services.rebuilder
        if session.context.schema is None:
            await session.refresh()
        deadline = rebuilder.deadline()
        for base in covered_by(reindex, session.schema):
            if base.table.id in session.schema.stale and session.can_wait_for(base):
                with suppress(Unavailable):
                    await rebuilder.wait_for(base, deadline)

    async def _fill(self, scratch: ScratchDatabase, query: str) -> None:
        compiled = await self._compile(parse(query))
        fetcher = RowFetcher(
            self._session, self._services.planner_context, compiled, Parameters([])
        )
        await fetcher.fill(scratch)

    async def _rows_of(
        self, session: StatementSession, sql: str, values: list[SqlValue], strategy: Strategy | None
    ) -> list[Values]:
        """Run one of Quorlite's own queries in the transaction."""
        allowed = session.cluster.limits
        room = 2 * allowed.transaction_bytes
        runner = StatementRunner(self._services, session, Parameters(values), strategy, room)
        runner._most_rows = OWN_ROWS_PER_ROW * allowed.transaction_rows
        try:
            result = await runner.run(_parsed(sql))
        except TooLarge as failure:
            if failure.limit == "result_bytes":
                raise too_large(allowed, "transaction_bytes") from None
            raise
        if result.count == runner._most_rows:
            raise too_large(allowed, "transaction_rows")
        return result.decoded_rows()

    @property
    def _storage(self) -> TableStorage:
        services = self._services
        return TableStorage(
            self._session, services.pool, services.sequences, services.random, self._fill
        )

    async def _prepare(self, statement: Statement) -> CompiledStatement:
        """Compile a statement, after any change that it needs to how a table is stored."""
        session, compiled = self._session, await self._compile(statement)
        selects = compiled.insertion and compiled.shape.references
        if not ((selects or compiled.unkeyed_rowids) and statement.writes):
            return compiled
        in_convoy = session.transaction.convoy
        if in_convoy and compiled.unkeyed_rowids:
            # The table has changed since the statement joined. It must now run alone.
            raise lost_locks()
        copies = [] if in_convoy else copies_in(compiled)
        if copies and await Succession(self._storage).before_copying(copies):
            compiled = await self._compile(statement)
        for relation in compiled.unkeyed_rowids:
            await session.verify()
            await session.hold_schema(exclusive=True)
            await self._storage.make_rowids_unique(session.schema.by_id[relation.table.id])
        return await self._compile(statement) if compiled.unkeyed_rowids else compiled

    async def _compile(self, statement: Statement) -> CompiledStatement:
        """Compile a statement or find it in the cache, and note the tables that it relies on."""
        session, cache = self._session, self._services.compiled
        txn = session.txn
        past = isinstance(txn, Snapshot) and session.schemas.may_predate_a_move(txn.version)
        # The end of a rebuild changes no marker, so markers cannot vouch for an older snapshot.
        if past or (isinstance(txn, Snapshot) and txn.version < session.schemas.latest_since):
            await session.use_snapshot_schema()
        schema = session.schema
        compiled = cache.get(key := (schema, statement, session.rules))
        if compiled is None:
            async with self._services.pool.to_compile(schema) as scratch:
                compiled = cache.get(key) or await scratch.run(
                    compile_statement, scratch, statement, schema, session.rules
                )
            cache.put(key, compiled, len(statement.text))
        if compiled.reads_schema:
            renumbers = (
                compiled.uses_sequences and statement.writes and not compiled.effects.written
            )
            await session.hold_schema(exclusive=renumbers)
            if session.schema.revision != schema.revision:
                return await self._compile(statement)
            session.schema = schema
        relations, written = compiled.relations, compiled.effects.written
        for relation in written:
            session.require_fresh(relation)
        for relation in relations:
            if relation.derivation:
                session.require_fresh(relation)
                require_enabled(relation)
        for relation in relations if past else ():
            await session.schemas.check_kept(relation, await session.version())
        session.rely_on([*relations, *written], compiled.views)
        return compiled

    async def _write(self, compiled: CompiledStatement) -> Result:
        """Run a write in memory, or if it proves too large for its transaction, again on disk."""
        session, services, txn = self._session, self._services, self._session.transaction
        allowed, room, self._fills_target = session.cluster.limits, txn.room, False
        try:
            return await self._evaluate(compiled)
        except Outgrown as failure:
            if txn.convoy:
                raise
            if compiled.target and compiled.target.table.id == KV.id:
                raise too_many_keys(allowed, failure.limit or "") from None
            # In a transaction that is nearly full, each small statement would copy a whole table.
            left = min(room.rows / allowed.transaction_rows, room.size / allowed.transaction_bytes)
            if left < LEAST_ROOM_TO_SPILL and not is_wholesale(compiled):
                raise
        txn.regain(room)
        with whole_tables(
            session, services.pool, services.sequences, self._storage.new_id
        ) as tables:
            await self._equip(tables.scratch, compiled)
            result = await self._writer(compiled).spilled(tables, self._fills_target)
        result.declared_types = compiled.declared_types
        return result

    async def _evaluate(self, compiled: CompiledStatement) -> Result:
        """Run a query or a write, or explain it."""
        session, services, statement = self._session, self._services, compiled.statement
        fetcher = RowFetcher(
            session, services.planner_context, compiled, self._parameters, self._strategy
        )
        started = session.cluster.supervisor.loop.time()
        choice = SearchChoice(session, compiled, self._parameters, fetcher, self._strategy)
        search, result, unsearched = None, None, ""
        try:
            if choice.applies:
                search = await choice.search(services.pool, self._searches(compiled))
                if statement.explain != "plan":
                    result = await self._search(compiled, search, choice)
        except NeedsBulk as reason:
            choice.check_bulk_will_do(reason)
            search, unsearched = None, str(reason)
        if statement.explain == "plan":
            if not search:
                await fetcher.plan_only()
            await session.verify()
        else:
            result = result or await self._execute(compiled, fetcher, choice)
            result.declared_types = compiled.declared_types
        chosen = (
            explain.Choice(gets=searches_in_words(search, session.schema), searched=True)
            if search and statement.explain
            else None
        )
        if statement.explain or result is None:
            seconds = session.cluster.supervisor.loop.time() - started
            chosen = chosen or replace(fetcher.choice(), unsearched=unsearched)
            result = self._explained(chosen, result, seconds)
        result.strategies = ["index"] if search else fetcher.plan.strategies if fetcher.plan else []
        result.statistics_bytes = fetcher.statistics_bytes
        return result

    def _searches(self, compiled: CompiledStatement) -> Searches:
        cache, key = (
            self._services.searches,
            (self._session.schema, compiled.statement, self._session.rules),
        )
        if (searches := cache.get(key)) is None:
            cache.put(key, searches := Searches.of(compiled), len(compiled.statement.text))
        return searches

    async def _search(
        self, compiled: CompiledStatement, search: Search, choice: SearchChoice
    ) -> Result:
        """Run a statement by searching indexes, or raise `NeedsBulk` with nothing written."""
        session, values, target = self._session, self._parameters.values, compiled.target
        first_rows = max(
            (each.first_rows(self._parameters) or 0 for each in search.limits), default=0
        )
        pool = self._services.pool
        with pool.borrow_kind(
            SearchDatabase, Purpose.SEARCH, session.schema, compiled.part
        ) as database:
            await self._equip(database, compiled)
            database.defer(database.show, search.definitions)
            claims = (search.claims, values) if search.claims else None
            searcher = Searcher(
                session, compiled, database, claims, first_rows, choice.worth_in_rows
            )
            await searcher.open()
            self._stay_on_loop_if_quick(database, compiled)
            with searching_only_utf8():
                if target:
                    writer, searches = self._writer(compiled), self._searches(compiled)
                    return await writer.in_search(database, searcher, search, searches)
                main = replace(compiled, sql=search.main.sql)
                parameters = Parameters(search.main.bindings(values))
                query = partial(self._query, database, main, parameters, None)
                return await searcher.settle(search.main, query)

    def _stay_on_loop_if_quick(self, scratch: ScratchDatabase, compiled: CompiledStatement) -> None:
        if compiled.inline and size_of(self._parameters.values) < INLINE_BYTES:
            scratch.stay_on_loop(self._session.schema)

    def _writer(self, compiled: CompiledStatement) -> WriteRunner:
        return WriteRunner(
            self._services, self._session, compiled, self._parameters, self._room, self._rows_of
        )

    async def _execute(
        self, compiled: CompiledStatement, fetcher: RowFetcher, choice: SearchChoice
    ) -> Result:
        """Run a statement on real tables, into which its rows are fetched by key or in bulk."""
        session, services, effects = self._session, self._services, compiled.effects
        if compiled.may_spill:
            rows, size = session.transaction.room
            if await fetcher.is_sure_to_outgrow(min(rows, row_changes.MOST_UNSPILLED), size):
                # An INSERT may yet ignore most of its rows.
                self._fills_target = compiled.effects.only_adds or not compiled.insertion
                raise too_large(session.cluster.limits, "transaction_rows")
        if effects.triggers:
            with suppress(NeedsBulk):
                writer, searches = self._writer(compiled), self._searches(compiled)
                return await writer.with_searching_triggers(fetcher, choice, searches)
            compiled = with_tables_of_triggers(compiled)
            fetcher = RowFetcher(
                session, services.planner_context, compiled, self._parameters, self._strategy
            )
        writes = bool(effects.written or effects.triggers)
        with services.pool.borrow(
            Purpose.WRITE if writes else Purpose.READ, session.schema, compiled.part
        ) as scratch:
            await self._equip(scratch, compiled)
            # Its triggers will no longer be as the schema has them.
            scratch.reusable &= not effects.triggers
            await fetcher.fill(scratch)
            if fetcher.is_small:
                self._stay_on_loop_if_quick(scratch, compiled)
            sequence_table = None
            if compiled.uses_sequences:
                sequence_table = SequenceTable(session, services.sequences, scratch)
                await sequence_table.load()
            if writes:
                return await self._writer(compiled).run(scratch, fetcher.loaded)
            await session.verify()
            final_sql = fetcher.plan.final_sql if fetcher.plan else None
            result = await scratch.run(self._query, scratch, compiled, self._parameters, final_sql)
            if sequence_table and compiled.statement.writes and not compiled.statement.explain:
                result.changes = await sequence_table.store(services.random)
            return result

    def _query(
        self,
        scratch: ScratchDatabase,
        compiled: CompiledStatement,
        parameters: Parameters,
        final_sql: str | None,
    ) -> Result:
        if stream := self._session.stream:
            # A search runs its statement several times.
            stream.keep(None)
        sql = compiled.sql
        bindings: Bindings = parameters.values
        if final_sql:
            sql, bindings = final_sql, parameters.named_by_place(set(range(1, len(bindings) + 1)))
        with (
            scratch.listings.unlisted(compiled.reads_schema and not compiled.statement.writes),
            scratch.guarded(len(compiled.columns)),
            closing(scratch.execute(sql, bindings)) as rows,
        ):
            if compiled.statement.explain:
                return Result(count=sum(1 for _ in rows))
            return result_of(compiled.columns, islice(rows, self._most_rows), self._room, stream)

    def _explained(self, choice: explain.Choice, result: Result | None, seconds: float) -> Result:
        session, actual = self._session, None
        if result:
            work, rows = session.work, result.count or result.changes
            actual = PlanMeasurement(rows=rows, bytes_moved=work.bytes_moved, seconds=seconds)
            choice = replace(choice, work=work)
        plan = explain.described(choice, session.cluster.peers.name, actual)
        encoded = msgspec.json.encode(plan)
        lines = [(line,) for line in explain.lines_of(plan, choice)]
        result = result_of(["plan"], lines, self._room - len(encoded))
        result.plan = encoded
        return result
