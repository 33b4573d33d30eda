"""Connects Django to a cluster, and keeps its idea of a transaction true.

Unlike SQLite, a cluster can roll a transaction back by itself, and can leave a commit in doubt.
Neither may look like success, and a commit in doubt may not look like a rollback.
"""

from contextlib import suppress
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db import DatabaseError
from django.db.backends.sqlite3 import base as sqlite
from django.utils.asyncio import async_unsafe

from quorlite import dbapi
from quorlite._core.reruns import was_overtaken
from quorlite._core.transaction import State
from quorlite.django.client import DatabaseClient
from quorlite.django.creation import DatabaseCreation
from quorlite.django.features import DatabaseFeatures
from quorlite.django.operations import DatabaseOperations
from quorlite.django.reruns import OWNER
from quorlite.django.schema import DatabaseSchemaEditor
from quorlite.django.settings import connect_arguments


class Cursor(sqlite.SQLiteCursorWrapper, dbapi.Cursor):  # type: ignore[misc]
    """Takes Django's `%s` placeholders."""


class DatabaseWrapper(sqlite.DatabaseWrapper):  # type: ignore[misc]
    """Is the backend. Its `vendor` stays "sqlite", which picks every `as_sqlite` method."""

    display_name = "Quorlite"
    Database = dbapi
    SchemaEditorClass = DatabaseSchemaEditor
    client_class = DatabaseClient
    creation_class = DatabaseCreation
    features_class = DatabaseFeatures
    ops_class = DatabaseOperations

    # This savepoint went with its transaction, which the cluster has rolled back.
    _lost_savepoint: str | None = None

    def get_connection_params(self) -> dict[str, Any]:
        options = self.settings_dict["OPTIONS"]
        mode = options.get("transaction_mode")
        self.transaction_mode = None if mode is None else str(mode).upper()
        if self.transaction_mode not in (None, *self.transaction_modes):
            modes = ", ".join(map(repr, sorted(self.transaction_modes)))
            raise ImproperlyConfigured(
                f"The option transaction_mode of the database {self.alias!r} is {mode!r}, and "
                f"must be {modes} or None."
            )
        self.init_commands = options.get("init_command", "").split(";")
        detections = dbapi.PARSE_DECLTYPES | dbapi.PARSE_COLNAMES
        return {"detect_types": detections, **connect_arguments(self.settings_dict)}

    @async_unsafe  # type: ignore[untyped-decorator]
    def get_new_connection(self, conn_params: dict[str, Any]) -> dbapi.Connection:
        connection = dbapi.connect(**conn_params)
        with connection._locked_session() as session:
            session.owner = OWNER
        try:
            connection.execute("PRAGMA foreign_keys = ON")
            for command in filter(str.strip, self.init_commands):
                connection.execute(command)
        except BaseException:
            connection.close()
            raise
        return connection

    def create_cursor(self, name: str | None = None) -> Any:
        return self.connection.cursor(factory=Cursor)

    def is_in_memory_db(self) -> bool:
        return False

    def is_usable(self) -> bool:
        try:
            self.connection.execute("SELECT 1")
        except dbapi.Error:
            return False
        return True

    def disable_constraint_checking(self) -> bool:
        # As in SQLite, the setting changes only between transactions. `loaddata` would otherwise
        # turn foreign keys on amid a migration, and leave them off after a lost transaction.
        if self._is_in_transaction():
            with self.cursor() as cursor:
                return not cursor.execute("PRAGMA foreign_keys").fetchone()[0]
        return bool(super().disable_constraint_checking())

    def enable_constraint_checking(self) -> None:
        if self._is_in_transaction():
            return
        try:
            super().enable_constraint_checking()
        except DatabaseError:
            # The next connection has them on.
            self.close()
            raise

    def _start_transaction_under_autocommit(self) -> None:
        if was_overtaken(OWNER):
            # A transaction that locks as it reads cannot be overtaken a second time.
            self.cursor().execute("BEGIN IMMEDIATE")
        else:
            super()._start_transaction_under_autocommit()

    def _commit(self) -> None:
        try:
            super()._commit()
        except DatabaseError:
            # `atomic` is about to roll back. That would fail and make it connect again, and a
            # failure to connect would then take the place of the error that tells of the doubt.
            if self._state() is State.IN_DOUBT and self.connection.isolation_level is None:
                with suppress(dbapi.ProgrammingError):
                    self.connection.rollback()
            raise

    def _savepoint_rollback(self, sid: str) -> None:
        """Roll back to a savepoint, or leave a lost transaction to fail at its next step.

        If this raised, and the program caught the error that came out of the inner block, the
        outermost `atomic` would roll back and end as if it had committed.
        """
        try:
            super()._savepoint_rollback(sid)
        except DatabaseError:
            if self._state() is not State.FAILED:
                raise
            self._lost_savepoint = sid

    def _savepoint_commit(self, sid: str) -> None:
        lost, self._lost_savepoint = self._lost_savepoint, None
        if sid != lost:
            super()._savepoint_commit(sid)

    def _is_in_transaction(self) -> bool:
        return self._state() is not None

    def _state(self) -> State | None:
        """Return the state of the transaction, if there is one."""
        session = self.connection and self.connection._session
        return session.state if session else None
