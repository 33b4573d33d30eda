"""Keeps what SQLite would keep for a connection. A statement carries it, and no engine keeps it.

The Python client holds this for its programs, and a node for each Hrana stream.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from quorlite.protocol.answers.data import SettingValue
from quorlite.protocol.errors import ConstraintViolation, query_only_failure
from quorlite.protocol.statement_kinds import may_make_private

Op = Mapping[str, Any]


class Counters(NamedTuple):
    """Holds the values of the SQL functions that have these names."""

    last_insert_rowid: int = 0
    changes: int = 0
    total_changes: int = 0


class Lease(Protocol):
    """Stands for the lease on which a connection's temporary objects hang."""

    # It has no name until it has been granted.
    name: str | None


class ConnectionState:
    """Holds the settings and counters of one user, such as the shell. Transactions share it."""

    def __init__(self, lease: Lease | None = None) -> None:
        # It is replaced, never changed in place.
        self.settings: Mapping[str, SettingValue] = {}
        self.lease = lease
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

    def lacks_lease_for(self, ops: Sequence[Op]) -> bool:
        """Say whether the connection's lease must be granted before these ops are sent."""
        if self.lease is None or self.lease.name:
            return False
        return any(may_make_private(op.get("sql"), op.get("params")) for op in ops)

    def attach(self, ops: Sequence[Op]) -> list[Op]:
        """Return the ops with the settings in each statement, and the counters in the first."""
        attached, settings, counters = [], self.settings, self._counters_for(ops)
        if self.lease and self.lease.name:
            settings = {**settings, "lease": self.lease.name}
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


class SavepointNames:
    """Follows the savepoints of a transaction that a SAVEPOINT began.

    The outermost one stands for BEGIN, and releasing it for COMMIT.
    """

    def __init__(self) -> None:
        self._names: list[bytes] = []

    def __bool__(self) -> bool:
        return bool(self._names)

    def is_outermost(self, name: bytes) -> bool:
        return self._names[:1] == [name] and self._names.count(name) == 1

    def note(self, verb: str, name: bytes) -> None:
        """Take in a SAVEPOINT, RELEASE or ROLLBACK TO that has succeeded."""
        if verb == "SAVEPOINT":
            self._names.append(name)
            return
        while self._names.pop() != name:
            pass
        if verb == "ROLLBACK":
            self._names.append(name)


def for_update(op: Op) -> dict[str, Any]:
    """Return a statement as BEGIN IMMEDIATE runs it: a query locks what it reads exclusively.

    Programs say IMMEDIATE so that they can write what they read. With shared locks, any two that
    did so to one row would deadlock.
    """
    return {**op, "settings": {**(op.get("settings") or {}), "for_update": True}}


def savepoint_statement(name: bytes) -> str:
    """Return the statement that opens a savepoint of this name."""
    return 'SAVEPOINT "' + name.decode().replace('"', '""') + '"'
