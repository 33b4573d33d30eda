"""Writes the little SQL that differs from what Django writes for SQLite."""

from collections.abc import Sequence
from typing import Any

from django.db.backends.sqlite3 import operations as sqlite

from quorlite.dbapi._values import bound, literal

# This is a call's SQL and its parameters.
Call = tuple[str, tuple[Any, ...]]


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

    def date_trunc_sql(self, *arguments: Any, **options: Any) -> Call:
        return _with_utc_spelled(super().date_trunc_sql(*arguments, **options))

    def time_trunc_sql(self, *arguments: Any, **options: Any) -> Call:
        return _with_utc_spelled(super().time_trunc_sql(*arguments, **options))

    def datetime_trunc_sql(self, *arguments: Any, **options: Any) -> Call:
        return _with_utc_spelled(super().datetime_trunc_sql(*arguments, **options))

    def datetime_extract_sql(self, *arguments: Any, **options: Any) -> Call:
        return _with_utc_spelled(super().datetime_extract_sql(*arguments, **options))

    def datetime_cast_date_sql(self, *arguments: Any, **options: Any) -> Call:
        return _with_utc_spelled(super().datetime_cast_date_sql(*arguments, **options))

    def datetime_cast_time_sql(self, *arguments: Any, **options: Any) -> Call:
        return _with_utc_spelled(super().datetime_cast_time_sql(*arguments, **options))

    def _quote_params_for_last_executed_query(self, params: Sequence[Any]) -> tuple[str, ...]:
        """Quote parameters for the log. Asking a node, as Django would, fails once a query has."""
        return tuple(map(literal, bound("", params)["params"]))


def _with_utc_spelled(call: Call) -> Call:
    """Write a call's two zones into its SQL if they are UTC or none, so that replicas can run it.

    A parameter might name any zone, and would bring every row to the coordinator.
    """
    sql, (*others, wanted, stored) = call
    if not {wanted, stored} <= {"UTC", None}:
        return call
    return f"{sql.removesuffix('%s, %s)')}{literal(wanted)}, {literal(stored)})", tuple(others)
