"""Runs a write with its triggers, which search indexes if they can, or get whole tables."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from msgspec import Struct, structs

from quorlite.coordinator.outcome import PartialViolation
from quorlite.protocol.errors import SqlError
from quorlite.protocol.items import Item
from quorlite.query.analysis.compile import CompiledStatement
from quorlite.query.execute.fetch import RowFetcher
from quorlite.query.execute.search_choice import SearchChoice, Searches
from quorlite.query.execute.searcher import Searcher
from quorlite.query.execute.session import StatementSession
from quorlite.query.parse.parameters import Parameters
from quorlite.query.scratch.database import Purpose, ScratchDatabase
from quorlite.query.scratch.results import Result
from quorlite.query.search.access import Hints
from quorlite.query.search.compile import Search, SearchSql
from quorlite.query.search.database import SearchDatabase
from quorlite.query.search.known_rows import NeedsBulk
from quorlite.query.search.triggers import TriggerSearch
from quorlite.query.services import Services
from quorlite.query.write.change_capture import CapturedWrite, ChangeCapture
from quorlite.query.write.children import Query
from quorlite.query.write.dml import Searching, Write
from quorlite.query.write.spilled_write import SpilledWrite
from quorlite.query.write.whole_tables import WholeTables


@contextmanager
def searching_only_utf8() -> Iterator[None]:
    """Ask for bulk if text cannot pass a virtual table, though SQLite may only compare it."""
    try:
        yield
    except SqlError as failure:
        if isinstance(failure.__cause__, UnicodeError):
            raise NeedsBulk("it has text that is not UTF-8") from None
        raise


class WriteRunner(Struct):
    """Makes one write, in whichever scratch database its own rows are fetched into."""

    services: Services
    session: StatementSession
    compiled: CompiledStatement
    parameters: Parameters
    room: int
    query: Query

    async def in_search(
        self, database: SearchDatabase, searcher: Searcher, search: Search, searches: Searches
    ) -> Result:
        """Run a write that finds its own rows by a search."""
        values, finder = self.parameters.values, search.finder
        main = await self._with_triggers(database, search.main, searches)
        loaded = await searcher.load_targets(finder, values) if finder else set()
        return await self._searching(database, searcher, main, loaded)

    async def with_searching_triggers(
        self, fetcher: RowFetcher, choice: SearchChoice, searches: Searches
    ) -> Result:
        """Run a write whose own rows come by key or in bulk, or raise `NeedsBulk`."""
        session, compiled, values = self.session, self.compiled, self.parameters.values
        if compiled.writes_a_view:
            choice.check_bulk_will_do(NeedsBulk("it writes a view"))
        elif compiled.views and compiled.shape.views != set():
            raise NeedsBulk("it reads a view in bulk")
        pool = self.services.pool
        with pool.borrow_kind(
            SearchDatabase, Purpose.TRIGGERS, session.schema, compiled.part
        ) as database:
            database.last_write = session.last_write
            own = SearchSql(compiled.sql, list(range(1, len(values) + 1)), Hints(), [])
            main = await self._with_triggers(database, own, searches)
            if not compiled.writes_a_view:
                await fetcher.fill(database)
            searcher = Searcher(session, compiled, database, None, 0, choice.worth_in_rows)
            await searcher.open()
            with searching_only_utf8():
                return await self._searching(database, searcher, main, fetcher.loaded)

    async def run(
        self, scratch: ScratchDatabase, loaded: set[Item], searching: Searching | None = None
    ) -> Result:
        """Run the write in a database that has its rows."""
        session, services, compiled = self.session, self.services, self.compiled
        write = Write(session, services.sequences, scratch, compiled, self.query, loaded, searching)
        run = await write.run(self.parameters, self.room)
        if not compiled.statement.explain:
            if write.failed_views:
                await services.rebuilder.steps.disable(session, write.failed_views)
            for table, written in run.tables.items():
                services.planner_context.statistics.note_own_writes(table, len(written.changes))
        return self._result_of(run)

    async def spilled(self, tables: WholeTables, fills_target: bool) -> Result:
        """Run the write on disk, where it has whole tables."""
        services = self.services
        write = SpilledWrite(
            self.session,
            services.pool,
            services.sequences,
            tables,
            self.compiled,
            self.query,
            fills_target,
        )
        return self._result_of(await write.run(self.parameters, self.room))

    def _result_of(self, run: CapturedWrite) -> Result:
        if not self.compiled.statement.explain:
            self.session.note_write(
                run.result.last_insert_id, run.result.changes, run.total_changes
            )
        if run.failure:
            raise PartialViolation(run.failure.message, run.failure.sqlite_code)
        return run.result

    async def _searching(
        self,
        database: SearchDatabase,
        searcher: Searcher,
        main: SearchSql,
        loaded: set[Item],
    ) -> Result:
        compiled, rewrite = replace(self.compiled, sql=main.sql), None
        if compiled.effects.triggers:
            triggers = TriggerSearch(database, compiled)
            database.defer(triggers.show)
            rewrite = triggers.rewrite
        runner = structs.replace(
            self, compiled=compiled, parameters=Parameters(main.bindings(self.parameters.values))
        )
        return await runner.run(database, loaded, Searching(searcher, main, rewrite))

    async def _with_triggers(
        self, database: SearchDatabase, main: SearchSql, searches: Searches
    ) -> SearchSql:
        """Return a write as it is planned together with its triggers."""
        compiled = self.compiled
        if not compiled.effects.triggers:
            return main

        def plan() -> SearchSql | tuple[str, bool]:
            triggers, capture = TriggerSearch(database, compiled), ChangeCapture.of(database)
            install = partial(capture.triggers.install, compiled.effects.triggers, triggers.rewrite)
            try:
                return triggers.plan(main, install)
            except NeedsBulk as reason:
                return str(reason), reason.passing

        if (planned := searches.with_triggers.get(main.sql)) is None:
            planned = searches.with_triggers[main.sql] = await database.run(plan)
        if isinstance(planned, tuple):
            raise NeedsBulk(*planned)
        return planned
