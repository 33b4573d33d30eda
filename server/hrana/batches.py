"""Runs the steps of a batch. A single statement and a script are run as batches too.

libSQL's clients never retry, so the node does it for them while they have seen nothing. A
transaction that arrives whole is one atomic request. If a statement of it fails, that request has
written nothing, and the steps run one by one to find which. A transaction that began in the batch,
and loses a conflict or a deadlock before the batch ends, is run again from its BEGIN.
"""

import asyncio
from collections.abc import Callable, Sequence
from copy import copy
from typing import NamedTuple

from quorlite.coordinator.outcome import STATEMENT_FAILURES
from quorlite.protocol.connection import ConnectionState, Counters
from quorlite.protocol.errors import (
    BadRequest,
    Forbidden,
    OutcomeUnknown,
    QuorliteError,
    RolledBack,
    TooLarge,
)
from quorlite.server.hrana import messages
from quorlite.server.hrana.messages import Condition, StmtResult
from quorlite.server.hrana.preparation import Statement, Step
from quorlite.server.hrana.results import ResultEncoder
from quorlite.server.hrana.session import OpenTransaction, Result, Session

# A step that is skipped or refused waits for nothing, so the event loop is given turns.
TURN_STEPS = 50
# One statement is to blame for each of these.
_FAULTS_OF_A_STEP = (*STATEMENT_FAILURES, BadRequest, Forbidden)

# A step that was skipped has None.
StepOutcome = StmtResult | QuorliteError | None


class _Checkpoint(NamedTuple):
    """Holds what is needed to go back to the step that began a transaction."""

    step: int
    connection: ConnectionState
    result_bytes: int
    give_up: float


class BatchRun:
    """Runs one batch on a session."""

    def __init__(
        self, session: Session, steps: Sequence[Step], encoder: ResultEncoder, retry_seconds: float
    ) -> None:
        self._session = session
        self._steps = steps
        self._encoder = encoder
        self._retry_seconds = retry_seconds
        self._now = asyncio.get_running_loop().time
        self._outcomes: list[StepOutcome] = []
        # This is of the open transaction, if it began in this batch.
        self._checkpoint: _Checkpoint | None = None

    async def run(self) -> list[StepOutcome]:
        session, outcomes = self._session, self._outcomes
        while (number := len(outcomes)) < len(self._steps):
            if number % TURN_STEPS == 0:
                await asyncio.sleep(0)
            statement, condition = self._steps[number]
            if not _holds(condition, outcomes.__getitem__, session.transaction is None):
                outcomes.append(None)
            elif session.transaction:
                await self._continue_transaction(session.transaction, statement)
            else:
                await self._run_outside(statement)
        return outcomes

    async def _run_outside(self, statement: Statement) -> None:
        session, give_up = self._session, self._now() + self._retry_seconds
        before = _Checkpoint(
            len(self._outcomes), copy(session.connection), self._encoder.used, give_up
        )
        await self._run_step(statement)
        self._checkpoint = before
        if statement.control and session.transaction and (body := self._rest_of_transaction()):
            await self._run_whole(session.transaction, body, before)

    async def _continue_transaction(
        self, transaction: OpenTransaction, statement: Statement
    ) -> None:
        session, checkpoint = self._session, self._checkpoint
        had_failed = transaction.failure is not None
        await self._run_step(statement)
        lost = not had_failed and isinstance(transaction.failure, RolledBack)
        if lost and checkpoint and self._now() < checkpoint.give_up:
            session.end_transaction()
            self._go_back(checkpoint, checkpoint.step)
            await self._run_step(self._steps[checkpoint.step].statement, retry_of=transaction)

    def _go_back(self, checkpoint: _Checkpoint, step: int) -> None:
        """Forget what the steps from this one on have given, and done to the connection."""
        self._session.connection = copy(checkpoint.connection)
        self._encoder.used = checkpoint.result_bytes
        del self._outcomes[step:]

    async def _run_step(
        self, statement: Statement, retry_of: OpenTransaction | None = None
    ) -> None:
        try:
            # To refuse a BEGIN would let the statements that follow it commit by themselves.
            if not (statement.control or statement.savepoint):
                self._encoder.check_room()
            result = await self._session.execute(statement, retry_of)
            await self._add(statement, result, owed=statement.may_write)
        except QuorliteError as failure:
            self._outcomes.append(failure.with_traceback(None))

    async def _add(self, statement: Statement, result: Result, owed: bool) -> None:
        last_rowid = (self._session.connection.counters or Counters()).last_insert_rowid
        self._outcomes.append(await self._encoder.encode(statement, result, last_rowid, owed))

    def _rest_of_transaction(self) -> list[Statement]:
        """Return the statements before the COMMIT, if all would run and commit when none fails."""
        outcomes = self._outcomes
        body: list[Statement] = []

        def hoped_for(number: int) -> StepOutcome:
            # A step that is still to run is supposed to end as the BEGIN just has.
            return outcomes[min(number, len(outcomes) - 1)]

        for number in range(len(outcomes), len(self._steps)):
            statement, condition = self._steps[number]
            if not _holds(condition, hoped_for, is_autocommit=False):
                break
            if statement.control == "COMMIT" and not statement.params:
                return body
            if statement.control or statement.verb == "VACUUM":
                break
            body.append(statement)
        return []

    async def _run_whole(
        self, transaction: OpenTransaction, body: list[Statement], checkpoint: _Checkpoint
    ) -> None:
        """Run the rest of a transaction as one request, or leave it to be run step by step."""
        session, outcomes = self._session, self._outcomes
        try:
            self._encoder.check_room()
            results = await session.commit_whole(body)
        except _FAULTS_OF_A_STEP:
            return
        except QuorliteError as failure:
            outgrown = isinstance(failure, TooLarge) and failure.limit == "result_bytes"
            if outgrown and self._encoder.for_cursor:
                # Step by step, its queries are streamed.
                return
            transaction.fail(failure)
            # In doubt, no step up to the COMMIT is known to have failed, or known not to have run.
            outcomes += [failure] * (len(body) + 1 if isinstance(failure, OutcomeUnknown) else 1)
            return
        # Were any step to fail now, its client would take those writes for rolled back.
        owed = any(statement.may_write for statement in body)
        for statement, result in zip(body, results, strict=True):
            session.note(result)
            try:
                await self._add(statement, result, owed)
            except TooLarge:
                self._go_back(checkpoint, checkpoint.step + 1)
                return
            if len(outcomes) % TURN_STEPS == 0:
                await asyncio.sleep(0)
        session.end_transaction()
        await self._add(self._steps[len(outcomes)].statement, Result(), owed=True)


def _holds(
    condition: Condition | None, outcome_of: Callable[[int], StepOutcome], is_autocommit: bool
) -> bool:
    match condition:
        case messages.OkCondition(step):
            return isinstance(outcome_of(step), StmtResult)
        case messages.ErrorCondition(step):
            return isinstance(outcome_of(step), QuorliteError)
        case messages.NotCondition(inner):
            return not _holds(inner, outcome_of, is_autocommit)
        case messages.AndCondition(parts):
            return all(_holds(part, outcome_of, is_autocommit) for part in parts)
        case messages.OrCondition(parts):
            return any(_holds(part, outcome_of, is_autocommit) for part in parts)
        case messages.AutocommitCondition():
            return is_autocommit
    return True
