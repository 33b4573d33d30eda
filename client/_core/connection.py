"""Keeps what SQLite would keep for a connection, and sends it with statements. Nodes keep none."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from quorlite._wire.requests import Op
from quorlite._wire.statements import calls_function
from quorlite.protocol.errors import ConstraintViolation, query_only_failure

_COUNTING_FUNCTIONS = ("LAST_INSERT_ROWID", "CHANGES", "TOTAL_CHANGES")


class Counters(NamedTuple):
    """Holds the values of the SQL functions that have these names."""

    last_insert_rowid: int = 0
    changes: int = 0
    total_changes: int = 0


class ConnectionState:
    """Holds the settings and counters of one user, such as the shell. Transactions share it."""

    def __init__(self) -> None:
        # It is replaced, never changed in place.
        self.settings: Mapping[str, bool | int] = {}
        self._counters: Counters | None = Counters()

    @property
    def counters(self) -> Counters | None:
        return self._counters

    def count(self, counters: Counters) -> None:
        self._counters = counters

    def for_transaction(self) -> "ConnectionState":
        """Return the state that a transaction which begins now is to use."""
        return self

    def end_transaction(self) -> None:
        if "defer_foreign_keys" in self.settings:
            self.settings = {k: v for k, v in self.settings.items() if k != "defer_foreign_keys"}

    def check_can_write(self) -> None:
        if self.settings.get("query_only"):
            raise query_only_failure()

    def attach(self, ops: Sequence[Op]) -> list[Op]:
        """Return the ops with the settings in each statement, and the counters in the first."""
        attached, settings, counters = [], self.settings, self._counters_for(ops)
        for op in ops:
            if op.get("op") == "sql":
                if settings:
                    op = {**op, "settings": {**settings, **(op.get("settings") or {})}}
                if counters:
                    op, counters = {"counters": counters._asdict(), **op}, None
            attached.append(op)
        return attached

    def _counters_for(self, ops: Sequence[Op]) -> Counters | None:
        return self.counters

    def note_results(self, results: Iterable[Mapping[str, Any]]) -> None:
        """Take in the members of these results that count a write or change a setting."""
        for result in results:
            if result.get("settings"):
                self.settings = {**self.settings, **result["settings"]}
            if result.get("total_changes") is not None:
                earlier_id, _, total = self.counters or Counters()
                last_id = result["last_insert_id"]
                last_id = earlier_id if last_id is None else last_id
                self.count(Counters(last_id, result["changes"], total + result["total_changes"]))

    def note_failure(self, error: ConstraintViolation) -> None:
        nothing = {"last_insert_id": None, "changes": 0, "total_changes": 0}
        self.note_results([error.kept or nothing])


class SharedState(ConnectionState):
    """Holds the state of a `Database`, which threads or tasks may share.

    Each of them has its own counters, and each transaction its own copy of the settings.
    """

    def __init__(self, caller: Callable[[], object]) -> None:
        super().__init__()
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
        super().__init__()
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
