"""Writes the little SQL that differs from what Django writes for SQLite."""

from collections.abc import Sequence
from typing import Any

from django.db.backends.sqlite3 import operations as sqlite

from quorlite.dbapi._values import bound, literal


class DatabaseOperations(sqlite.DatabaseOperations):  # type: ignore[misc]
    def for_update_sql(
        self,
        nowait: bool = False,
        skip_locked: bool = False,
        of: Sequence[str] = (),
        no_key: bool = False,
    ) -> str:
        """There is one kind of exclusive lock, which also serves for the weaker `no_key`."""
        return str(super().for_update_sql(nowait, skip_locked, of))

    def _quote_params_for_last_executed_query(self, params: Sequence[Any]) -> tuple[str, ...]:
        """Quote parameters for the log. Asking a node, as Django would, fails once a query has."""
        return tuple(map(literal, bound("", params)["params"]))
