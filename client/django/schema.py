"""Ends a migration's transaction, however the migration ends."""

import sys
from types import TracebackType

from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.backends.sqlite3 import schema as sqlite


class DatabaseSchemaEditor(sqlite.DatabaseSchemaEditor):  # type: ignore[misc]
    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """Check the foreign keys and commit, or else roll back, and then turn them on again.

        SQLite's editor checks even after a failure. In a lost transaction that would raise, and
        leave the transaction open and the foreign keys off.
        """
        try:
            if error_type is None:
                self._finish()
            else:
                BaseDatabaseSchemaEditor.__exit__(self, error_type, error, traceback)
        finally:
            self.connection.enable_constraint_checking()

    def _finish(self) -> None:
        try:
            self.connection.check_constraints()
            for sql in self.deferred_sql:
                self.execute(sql, None)
        except BaseException:
            BaseDatabaseSchemaEditor.__exit__(self, *sys.exc_info())
            raise
        if self.atomic_migration:
            self.atomic.__exit__(None, None, None)
