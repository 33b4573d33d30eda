"""Many writes in few requests, with the outcome that they would have had one by one."""

from quorlite._blocking.inserts import merged
from quorlite._blocking.session import SqlSession
from quorlite._core.transaction import State
from quorlite._wire.requests import Op
from quorlite.protocol.errors import (
    BadRequest,
    ConstraintViolation,
    SqlError,
    TooLarge,
    Unsupported,
)

# Either keeps a request to about a second of a node's time.
BATCH_STATEMENTS = 2000
BATCH_CHARACTERS = 1_000_000


class Batch:
    def __init__(self, session: SqlSession) -> None:
        self._session = session
        self._ops: list[Op] = []
        self._characters = 0
        # The places of the statements last sent. After an error, all before them have run.
        self.sent = range(0)
        # How many rows all of its runs have changed.
        self.changes = 0

    @property
    def full(self) -> bool:
        return len(self._ops) >= BATCH_STATEMENTS or self._characters >= BATCH_CHARACTERS

    def add(self, op: Op) -> None:
        self._ops.append(op)
        self._characters += len(str(op))

    def run(self) -> None:
        """Send the statements, which empties the batch."""
        ops, self._ops, self._characters = self._ops, [], 0
        if ops:
            self._run(ops, range(len(ops)))

    def _run(self, ops: list[Op], places: range) -> None:
        self.sent = places
        try:
            results = self._session.run(merged(ops[places.start : places.stop]))
        except (SqlError, ConstraintViolation, Unsupported, BadRequest, TooLarge):
            if len(places) == 1 or self._session.state not in (None, State.OPEN):
                raise
        else:
            self.changes += sum(result.changes for result in results)
            return
        # The request was undone. Its halves keep what came before the fault, and close in on it.
        half = len(places) // 2
        self._run(ops, places[:half])
        self._run(ops, places[half:])
