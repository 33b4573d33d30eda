"""Chooses between searching indexes and a bulk plan, before a statement runs and as it does.

Searching costs in proportion to the rows that SQLite would visit, but each of them passes through
Python. A bulk plan does most of its work inside the replicas' SQLite, but may copy whole tables,
and in a transaction it locks them.
"""

from dataclasses import dataclass, field

from quorlite.coordinator.transaction import MOST_RANGE_ROWS, Transaction
from quorlite.protocol.answers.plan import Strategy
from quorlite.protocol.errors import Unavailable, Unsupported
from quorlite.query.analysis.compile import CompiledStatement
from quorlite.query.execute.fetch import RowFetcher
from quorlite.query.execute.searcher import FREE_ROWS
from quorlite.query.execute.session import StatementSession
from quorlite.query.parse.parameters import Parameters
from quorlite.query.parse.statement import LockWait
from quorlite.query.scratch.database import Purpose, ScratchPool
from quorlite.query.search.compile import Search, SearchSql, compile_search, indexes_chosen
from quorlite.query.search.database import SearchDatabase
from quorlite.query.search.expressions import Constant, constants_of
from quorlite.query.search.known_rows import NeedsBulk

# Fetching a row by a search costs as much as copying this many in bulk.
BULK_ROWS_PER_ROW = 3
MOST_VARIANTS = 16


@dataclass
class Searches:
    """Caches one statement's searches, of which parameters that match an index can make several."""

    constants: set[Constant]
    # The reason why there is none is kept too.
    variants: dict[frozenset[tuple[int, Constant]], Search | tuple[str, bool]] = field(
        default_factory=dict
    )
    # This has a write's plan with its triggers, or why they cannot search, by the write's SQL.
    with_triggers: dict[str, SearchSql | tuple[str, bool]] = field(default_factory=dict)

    @classmethod
    def of(cls, compiled: CompiledStatement) -> "Searches":
        return cls({constant for each in compiled.relations for constant in constants_of(each)})


class SearchChoice:
    """Decides for one run of a statement whether, and for how long, to search indexes."""

    def __init__(
        self,
        session: StatementSession,
        compiled: CompiledStatement,
        parameters: Parameters,
        fetcher: RowFetcher,
        strategy: Strategy | None,
    ) -> None:
        self._session = session
        self._compiled = compiled
        self._parameters = parameters
        self._fetcher = fetcher
        # Only a search can pass by a row that is locked.
        self._forced = strategy == "index" or not compiled.statement.waits_for_locks
        wanted = self._forced or not (strategy or fetcher.by_key)
        self.applies = wanted and not compiled.writes_a_view

    async def search(self, pool: ScratchPool, searches: Searches) -> Search:
        """Return the statement's search, or raise `NeedsBulk` if it is not worth trying."""
        locking = isinstance(self._session.txn, Transaction)
        if self._compiled.shape.recursions and not (locking or self._forced):
            raise NeedsBulk("its recursion can be fetched in rounds of semijoins")
        search = await self._compile(pool, searches)
        if self._forced or not (scanned := search.scanned):
            return search
        names = (each.name for each in self._compiled.relations if each.table.id in scanned)
        scanning = NeedsBulk(f"it would have to read every row of {' and '.join(names)}")
        searched = {access.table for access, _ in search.loops} - scanned
        if not searched or self._fetcher.known_rows_in(scanned) > FREE_ROWS:
            raise scanning
        copied = await self._fetcher.estimate_copied_rows()
        if self._fetcher.known_rows_in(scanned) > FREE_ROWS or not (locking or copied > FREE_ROWS):
            raise scanning
        return search

    def check_bulk_will_do(self, reason: NeedsBulk) -> None:
        """Refuse a statement with SKIP LOCKED, since a bulk plan would wait for the whole table."""
        if any(clause.wait is LockWait.SKIP_LOCKED for clause in self._compiled.statement.locking):
            problem = f"SKIP LOCKED must search an index, and this statement cannot: {reason}."
            raise Unavailable(f"{problem} Try again.") if reason.passing else Unsupported(problem)

    async def worth_in_rows(self) -> int:
        """Return how many rows a search may fetch, before the bulk plan would have been better."""
        most = self._session.cluster.limits.transaction_rows
        if self._forced:
            return most
        if isinstance(self._session.txn, Transaction):
            return min(MOST_RANGE_ROWS, most)
        return min(int(await self._fetcher.estimate_copied_rows()) // BULK_ROWS_PER_ROW, most)

    async def _compile(self, pool: ScratchPool, searches: Searches) -> Search:
        compiled, values, schema = self._compiled, self._parameters.values, self._session.schema
        typed = (
            enumerate(((type(value), value) for value in values), 1) if searches.constants else ()
        )
        constants = {number: each for number, each in typed if each in searches.constants}
        if (search := searches.variants.get(key := frozenset(constants.items()))) is None:
            async with pool.to_compile(schema) as scratch:
                preferred = await scratch.run(indexes_chosen, scratch, compiled, values)
            with pool.borrow_kind(
                SearchDatabase, Purpose.SEARCH, schema, compiled.part
            ) as database:
                try:
                    search = await database.run(
                        compile_search, database, compiled, values, constants, preferred
                    )
                except NeedsBulk as reason:
                    search = (str(reason), reason.passing)
            if len(searches.variants) == MOST_VARIANTS:
                searches.variants.clear()
            searches.variants[key] = search
        if isinstance(search, tuple):
            raise NeedsBulk(*search)
        return search
