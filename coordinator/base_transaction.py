"""Holds what snapshots and locking transactions both keep from one operation to the next."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from quorlite.coordinator.progress import ProgressMeter
from quorlite.coordinator.savepoints import Savepoints
from quorlite.protocol.answers.data import SettingValue
from quorlite.protocol.connection import Counters


class Connection(Struct, frozen=True):
    """Holds what SQLite would keep for the connection, for as long as the transaction lasts."""

    # The transaction's PRAGMAs have given these settings, which override those of its statements.
    pragmas: Mapping[str, SettingValue] = {}
    # These are unknown until a statement brings them or writes.
    counters: Counters | None = None
    # This is the `busy_timeout` of its latest statement.
    busy_seconds: float | None = None
    # This is true once a PRAGMA has changed `foreign_keys` from OFF.
    had_foreign_keys_off: bool = False


NEW_CONNECTION = Connection()


class BaseTransaction:
    """Keeps a transaction's savepoints and SQL state, and undoes a request's changes to them."""

    # Only a statement that has measured something has this, so a short one pays nothing.
    meter: ProgressMeter | None = None

    def __init__(self) -> None:
        # The SQL layer's state between statements. It is replaced, never changed in place.
        self.context: Any = None
        # Unlike the context, this is not affected by ROLLBACK TO.
        self.connection = self._saved_connection = NEW_CONNECTION
        self.savepoints = Savepoints()

    @property
    def progress(self) -> ProgressMeter:
        """Return the meter of the statement or commit that is under way."""
        self.meter = self.meter or ProgressMeter()
        return self.meter

    def save(self) -> None:
        """Set the point that `undo` goes back to. Locks and reads are kept either way."""
        self._saved_connection = self.connection
        self.savepoints.begin_request()

    def undo(self) -> None:
        self.connection = self._saved_connection
        self.savepoints.undo_request()

    def open_savepoint(self, name: str) -> None:
        self.savepoints.open(name, None, 0)

    def roll_back_to(self, name: str) -> None:
        self.savepoints.roll_back_to(name)

    def continue_from(self, earlier: "BaseTransaction") -> None:
        """Take over from the other half of a deferred transaction. The two share one stack."""
        self.connection, self.savepoints = earlier.connection, earlier.savepoints
