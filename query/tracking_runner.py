"""Runs a statement whose answer is to name the rows that it showed or overwrote."""

from collections.abc import Iterator
from dataclasses import replace

from quorlite.coordinator.snapshot import Snapshot
from quorlite.protocol import limits
from quorlite.protocol.answers.data import ROW_NAME_BYTES, ShownRows
from quorlite.protocol.items import Values
from quorlite.protocol.operations import SqlStatement
from quorlite.protocol.runtime import Workers
from quorlite.query.analysis.compile import CompiledStatement
from quorlite.query.analysis.key_columns import naming_parts
from quorlite.query.analysis.provenance import Provenance, provenance_of
from quorlite.query.execute.row_tracker import RowTracker
from quorlite.query.execute.session import StatementSession
from quorlite.query.parse.parameters import Parameters
from quorlite.query.parse.statement import QUERIES, Statement
from quorlite.query.schema.model import Schema
from quorlite.query.scratch.caches import RecentlyUsed
from quorlite.query.scratch.results import Result, result_of
from quorlite.query.services import Services
from quorlite.query.statement_runner import StatementRunner

# A larger result is gone through off the event loop.
QUICK_BYTES = 8 * limits.KIB
# This much of a request's room is left for the answer's numbers and punctuation.
SPARE_BYTES = 200

Provenances = RecentlyUsed[tuple[Schema, Statement], Provenance]


class TrackingRunner(StatementRunner):
    """Adds `shown` to the result of a query, and `overwritten` to that of a write."""

    def __init__(
        self,
        services: Services,
        session: StatementSession,
        parameters: Parameters,
        request: SqlStatement,
        room: int,
        provenances: Provenances,
        workers: Workers,
    ) -> None:
        super().__init__(services, session, parameters, request.strategy, room)
        self._request = request
        self._provenances = provenances
        self._workers = workers
        self._tracker = session.tracker = RowTracker(request.report_overwritten_after)

    async def run(self, statement: Statement) -> Result:
        if self._request.report_shown and statement.verb in QUERIES and not statement.explain:
            return await self._run_query(await self._compile(statement))
        result = await super().run(statement)
        result.overwritten = self._tracker.overwritten()
        return result

    async def _run_query(self, compiled: CompiledStatement) -> Result:
        provenance = self._tracker.provenance = await self._provenance_of(compiled)
        if not (provenance.keys or provenance.matches):
            return await self._evaluate(compiled)
        room, running = self._room, compiled
        if provenance.statement is not compiled.statement:
            running = await self._compile(provenance.statement)
            # The hidden columns are no part of the answer, so they must not use up its room.
            self._room += self._session.cluster.limits.result_bytes
        result = await self._evaluate(self._with_keys(running, provenance))

        stream = self._session.stream

        def rows() -> Iterator[Values]:
            for page in result.decoded_pages():
                if stream:
                    stream.progress.note_moved(limits.CHUNK_BYTES)
                yield from page

        def finish() -> list[bytes]:
            names = self._tracker.shown_in(rows())
            if running is not compiled:
                own_rows = (row[: len(compiled.columns)] for row in rows())
                own = result_of(compiled.columns, own_rows, room, stream)
                result.rows, result.pages = own.rows, own.pages
                result.columns, result.declared_types = compiled.columns, compiled.declared_types
            return names

        quick = len(result.rows) < QUICK_BYTES and not (result.pages or provenance.matches)
        names = finish() if quick else await self._workers.start(finish)
        # Names never make an answer too large. In base64, each takes less than twice its bytes.
        spare = max(room - len(result.encode(b"0", self._session.work)) - SPARE_BYTES, 0)
        if names := names[: spare // (2 * ROW_NAME_BYTES)]:
            result.shown = ShownRows(b"".join(names), await self._version_read())
        return result

    async def _provenance_of(self, compiled: CompiledStatement) -> Provenance:
        schema, text = self._session.schema, compiled.statement.source
        provenance = self._provenances.get((schema, compiled.statement))
        if provenance is None:
            async with self._services.pool.to_compile(schema) as scratch:
                provenance = await scratch.run(provenance_of, scratch, compiled, text, schema)
            self._provenances.put((schema, compiled.statement), provenance, len(text))
        return provenance

    def _with_keys(self, compiled: CompiledStatement, provenance: Provenance) -> CompiledStatement:
        """Have a query fetch the keys of the rows that will be matched with its result."""
        slots = dict(compiled.slots)
        for table in provenance.matches:
            key = (part.slot for part in naming_parts(self._session.schema.by_id[table]))
            slots[table] = tuple(sorted({*slots[table], *key}))
        return replace(compiled, slots=slots)

    async def _version_read(self) -> int:
        """Return a version that has the rows as they were read, and no later change to them."""
        txn, tracker = self._session.txn, self._tracker
        if isinstance(txn, Snapshot):
            return txn.version
        # The rows are locked, so whatever changes them next is stamped above either of these.
        if tracker.knows_versions and tracker.newest:
            return tracker.newest
        return await self._session.cluster.council.snapshot()
