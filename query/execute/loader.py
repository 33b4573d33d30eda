"""Runs a plan's steps on the nodes, and loads their rows into the scratch database."""

from collections.abc import Callable, Mapping
from functools import partial

from quorlite.coordinator.progress import Phase
from quorlite.protocol import limits
from quorlite.protocol.fragments import Form
from quorlite.protocol.items import Item, Values
from quorlite.query.execute.session import StatementSession
from quorlite.query.execute.steps import StepExecutor
from quorlite.query.planner.chunks import unpack
from quorlite.query.planner.plan import Delivery, Step
from quorlite.query.scratch.database import REUSABLE_BYTES, ScratchDatabase
from quorlite.query.scratch.streaming import check_room_to_load

# This holds the rows that the transaction has written, by table. None is a deleted row.
OwnWrites = Mapping[int, Mapping[Item, Values | None]]


class StepLoader:
    """Loads the output of steps, leaving out the rows that the transaction has overwritten."""

    def __init__(
        self,
        session: StatementSession,
        scratch: ScratchDatabase,
        own_writes: OwnWrites,
        new_execution: Callable[[], StepExecutor],
    ) -> None:
        self.scratch = scratch
        self.own_writes = own_writes
        self.rows = 0
        self._session = session
        self._new_execution = new_execution
        self._bytes = self._waiting_bytes = 0

    def now(self) -> float:
        return self._session.cluster.supervisor.loop.time()

    async def deliver(
        self,
        steps: list[Step],
        deliveries: list[Delivery],
        on_chunk: Callable[[Delivery, bytes], None] | None = None,
    ) -> int:
        """Run the steps, load each delivery's rows, and return how many bytes moved."""
        scratch, execution = self.scratch, self._new_execution()
        progress, allowed = self._session.progress, self._session.cluster.limits
        note_fetched = partial(progress.note_fetched, most=2 * allowed.stream_bytes)
        execution.follow(note_fetched)
        try:
            with progress.phase("reading"):
                await execution.run(steps, {delivery.step for delivery in deliveries})
            with progress.phase("loading", sum(each.step.rows for each in deliveries)) as phase:
                for delivery in deliveries:
                    self.rows += delivery.step.rows
                    self._session.rows_read += delivery.step.rows
                    if delivery.reference is None:
                        scratch.defer(scratch.create_joined, delivery.step.columns)
                    async for chunk in execution.output(delivery.step):
                        note_fetched(len(chunk))
                        if self._bytes > allowed.result_bytes:
                            check_room_to_load(self._bytes)
                        if on_chunk:
                            on_chunk(delivery, chunk)
                        await self._queue(delivery, chunk, phase)
        finally:
            execution.end()
            self._session.bytes_moved += execution.meter.bytes
            self._session.rounds += execution.meter.rounds
        return execution.meter.bytes

    async def _queue(self, delivery: Delivery, chunk: bytes, phase: Phase) -> None:
        """Queue a chunk for loading, and wait for the queue whenever it has grown large."""
        self.scratch.defer(self._load, delivery, chunk, phase)
        self._bytes += len(chunk)
        self._waiting_bytes += len(chunk)
        self.scratch.reusable &= self._bytes < REUSABLE_BYTES
        if self._waiting_bytes >= limits.CHUNK_BYTES:
            self._waiting_bytes = 0
            await self.scratch.run(lambda: None)

    def _load(self, delivery: Delivery, chunk: bytes, phase: Phase) -> None:
        rows = unpack(Form.ROWS, chunk)
        # They have earned their time already, by their bytes.
        phase.rows += len(rows)
        if delivery.reference is None:
            self.scratch.load_joined(rows)
            return
        relation = delivery.reference.relation
        if self._session.tracker:
            self._session.tracker.note_columns(relation, delivery.slots, rows)
        written = self.own_writes.get(relation.table.id)
        if written or relation.table.id in self._session.context.altered:
            rows = [row for row in rows if relation.item(row) not in (written or ())]
            self.scratch.load_whole(relation, rows)
        else:
            self.scratch.load(relation, delivery.slots, rows)
