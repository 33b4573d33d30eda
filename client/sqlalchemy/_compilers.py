"""Adds locking clauses and placement options to the SQL that SQLAlchemy writes for SQLite."""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import Column, Table
from sqlalchemy.dialects.sqlite.base import SQLiteCompiler, SQLiteDDLCompiler
from sqlalchemy.exc import CompileError
from sqlalchemy.sql.util import surface_selectables_only

PLACEMENT_OPTIONS = ("shard_key", "replicas", "nodes")


class QuorliteCompiler(SQLiteCompiler):
    """Writes queries and writes."""

    def for_update_clause(self, select: Any, **options: Any) -> str:
        """Write FOR UPDATE. It serves for `read=True` too, since there is no weaker clause."""
        lock, text = select._for_update_arg, " FOR UPDATE"
        if lock.nowait and lock.skip_locked:
            raise CompileError("with_for_update() takes nowait or skip_locked, and not both.")
        if lock.of:
            tables = dict.fromkeys(t for named in lock.of for t in surface_selectables_only(named))
            options |= {"ashint": True, "use_schema": False}
            text += " OF " + ", ".join(self.process(table, **options) for table in tables)
        return text + (" NOWAIT" if lock.nowait else " SKIP LOCKED" if lock.skip_locked else "")

    def limit_clause(self, select: Any, **options: Any) -> str:
        """Leave out the usual OFFSET 0, with which SKIP LOCKED would lock more than it returns."""
        if select._offset_clause is None and select._for_update_arg is not None:
            return "\n LIMIT " + self.process(select._limit_clause, **options)
        return str(super().limit_clause(select, **options))  # type: ignore[no-untyped-call]

    def visit_floor_func(self, function: Any, **options: Any) -> str:
        """Give an integer, as the `floor` that SQLAlchemy registers with SQLite does."""
        return f"CAST(floor{self.function_argspec(function, **options)} AS INTEGER)"


class QuorliteDDLCompiler(SQLiteDDLCompiler):
    """Writes changes of schema."""

    def post_create_table(self, table: Table) -> str:
        options = ", ".join(
            f"{name} = {_quoted_list(name, value)}" for name, value in placement_of(table).items()
        )
        text: str = super().post_create_table(table)  # type: ignore[no-untyped-call]
        return text + (f"\n WITH ({options})" if options else "")


def placement_of(table: Table) -> dict[str, Any]:
    """Return the placement options that a table has been given."""
    options = table.dialect_options["quorlite"]
    return {name: options[name] for name in PLACEMENT_OPTIONS if options[name] is not None}


def _quoted_list(option: str, value: object) -> str:
    """Write an option's value, or its list of values. An option's quotes have no escapes."""
    values = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    text = ",".join(each.name if isinstance(each, Column) else str(each) for each in values)
    mark = next((mark for mark in "'\"`" if mark not in text), None)
    if not (text and mark):
        raise CompileError(f"quorlite_{option} cannot be {value!r}.")
    return mark + text + mark
