"""Sends many SQL writes in few requests, with the outcome that they would have had one by one."""

from collections.abc import Sequence

from quorlite._blocking.halving import send_halving
from quorlite._blocking.inserts import merged
from quorlite._blocking.session import SqlSession
from quorlite._core.transaction import State
from quorlite._wire.answers import SqlResult
from quorlite._wire.requests import Op
from quorlite.protocol.errors import (
    BadRequest,
    ConstraintViolation,
    QuorliteError,
    SqlError,
    TooLarge,
    Unsupported,
)

# Each of these limits keeps a request to about a second of a node's time.
BATCH_STATEMENTS = 2000
BATCH_CHARACTERS = 1_000_000

_REFUSALS = (SqlError, ConstraintViolation, Unsupported, BadRequest, TooLarge)


class Batch:
    """Collects a session's statements until `run` sends them in one request."""

    def __init__(self, session: SqlSession) -> None:
        self._session = session
        self._ops: list[Op] = []
        self._characters = 0
        self._merges = True
        # These are the indexes of the statements last sent. After an error, all earlier ones ran.
        self.sent: Sequence[int] = ()
        # This counts the rows that all of its runs have changed.
        self.changes = 0

    @property
    def full(self) -> bool:
        return len(self._ops) >= BATCH_STATEMENTS or self._characters >= BATCH_CHARACTERS

    def add(self, op: Op) -> None:
        self._ops.append(op)
        self._characters += len(str(op))

    def run(self) -> None:
        """Send the statements and empty the batch. If one fails, those before it have still run."""
        ops, self._ops, self._characters = self._ops, [], 0

        def send(places: Sequence[int]) -> None:
            self.sent = places
            results = self._send([ops[place] for place in places])
            self.changes += sum(result.changes for result in results)

        if ops:
            send_halving(range(len(ops)), send, self._is_refusal)

    def _send(self, ops: list[Op]) -> list[SqlResult]:
        """Send statements in one request. INSERTs are merged until a node refuses that."""

        def run(some: list[Op]) -> list[SqlResult]:
            if len(some) > 1 and not self._session.transaction:
                some = [{**op, "separate_commit": True} for op in some]
            return self._session.run(some)

        joined = merged(ops) if self._merges else ops
        try:
            return run(joined)
        except Unsupported as error:
            if joined == ops or not self._is_refusal(error):
                raise
        self._merges = False
        return run(ops)

    def _is_refusal(self, error: QuorliteError) -> bool:
        """Say whether the error undid only its own request, and left any transaction open."""
        return isinstance(error, _REFUSALS) and self._session.state in (None, State.OPEN)
