"""Keeps the settings and counters of a `Database`, which threads or tasks may share."""

from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

from quorlite._core.connection_lease import ConnectionLease
from quorlite._wire.requests import Op
from quorlite.protocol.connection import ConnectionState, Counters
from quorlite.protocol.statement_kinds import calls_function

_COUNTING_FUNCTIONS = ("LAST_INSERT_ROWID", "CHANGES", "TOTAL_CHANGES")


async def with_state(state: ConnectionState, ops: Sequence[Op]) -> list[Op]:
    """Return ops as a connection sends them, once it has any lease that they need."""
    if state.lacks_lease_for(ops):
        assert isinstance(state.lease, ConnectionLease)
        await state.lease.grant()
    return state.attach(ops)


class SharedState(ConnectionState):
    """Holds the state of a `Database`, which threads or tasks may share.

    Each of them has its own counters, and each transaction its own copy of the settings.
    """

    def __init__(self, caller: Callable[[], object], lease: ConnectionLease) -> None:
        super().__init__(lease)
        self._caller = caller
        self._by_caller: WeakKeyDictionary[object, Counters] = WeakKeyDictionary()

    @property
    def counters(self) -> Counters | None:
        return self._by_caller.get(self._caller(), self._counters)

    def count(self, counters: Counters) -> None:
        # A caller that has not written may mean another's write, so it gets an error and not 0.
        self._by_caller[self._caller()], self._counters = counters, None

    def for_transaction(self) -> ConnectionState:
        state = _TransactionState(self)
        self.end_transaction()
        return state

    def _counters_for(self, ops: Sequence[Op]) -> Counters | None:
        # A write that is repeated under its idempotency key must be the same request.
        texts = (sql for op in ops if isinstance(sql := op.get("sql"), str))
        wanted = any(calls_function(sql, name) for sql in texts for name in _COUNTING_FUNCTIONS)
        return self.counters if wanted else None


class _TransactionState(ConnectionState):
    """Holds one transaction's copy of a state, to which only its counters go back."""

    def __init__(self, origin: ConnectionState) -> None:
        super().__init__(origin.lease)
        self._origin = origin
        self.settings, self._counters = origin.settings, None

    @property
    def counters(self) -> Counters | None:
        return self._counters or self._origin.counters

    def count(self, counters: Counters) -> None:
        self._counters = counters
        self._origin.count(counters)

    def for_transaction(self) -> ConnectionState:
        return _TransactionState(self)
