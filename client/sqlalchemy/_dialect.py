"""Defines the dialect for `quorlite://`."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sqlalchemy import URL, Connection, Pool, QueuePool, Table, event
from sqlalchemy.dialects.sqlite.pysqlite import SQLiteDialect_pysqlite
from sqlalchemy.engine import reflection
from sqlalchemy.exc import ArgumentError
from sqlalchemy.sql.compiler import InsertmanyvaluesSentinelOpts

from quorlite import dbapi
from quorlite.sqlalchemy._compilers import PLACEMENT_OPTIONS, QuorliteCompiler, QuorliteDDLCompiler
from quorlite.sqlalchemy._connection import EngineConnection
from quorlite.sqlalchemy._errors import is_lost_connection, set_apart_unknown_outcome
from quorlite.sqlalchemy._urls import connect_arguments

# These map SQLAlchemy's isolation levels to the DB-API's. Every transaction is serializable.
_LEVELS = {
    "SERIALIZABLE": "",
    "READ UNCOMMITTED": "DEFERRED",
    "IMMEDIATE": "IMMEDIATE",
    "AUTOCOMMIT": None,
}


class QuorliteDialect(SQLiteDialect_pysqlite):
    """Runs SQLAlchemy on a cluster.

    Its `name` stays "sqlite", so that whatever a program or a library does for SQLite applies.
    """

    driver = "quorlite"
    supports_statement_cache = True
    statement_compiler = QuorliteCompiler
    ddl_compiler = QuorliteDDLCompiler
    # SQLAlchemy finds the owner of `quorlite_*` by the URL's scheme, and of `sqlite_*` likewise.
    construct_arguments = [(Table, dict.fromkeys(PLACEMENT_OPTIONS))]  # noqa: RUF012
    # One statement's automatic ids always rise, so the ORM can insert many objects in each.
    insertmanyvalues_implicit_sentinel = InsertmanyvaluesSentinelOpts.ANY_AUTOINCREMENT
    connection_class = EngineConnection

    @classmethod
    def import_dbapi(cls) -> Any:
        return dbapi

    @classmethod
    def get_async_dialect_cls(cls, url: URL) -> Any:
        """Let `create_async_engine` take a plain `quorlite://` URL too."""
        return url.set(drivername="quorlite+async").get_dialect()

    @classmethod
    def get_pool_class(cls, url: URL) -> type[Pool]:
        return QueuePool

    def create_connect_args(self, url: URL) -> tuple[list[Any], dict[str, Any]]:
        return [], {**connect_arguments(url), "factory": self.connection_class}

    def on_connect(self) -> Any:
        """Register no functions, since the nodes have REGEXP and floor()."""
        return _refuse_other_connections

    def get_isolation_level_values(self, dbapi_connection: Any) -> list[Any]:
        return list(_LEVELS)

    def set_isolation_level(self, dbapi_connection: Any, level: str) -> None:
        dbapi_connection.isolation_level = _LEVELS[level]

    def get_isolation_level(self, dbapi_connection: Any) -> Any:
        names = {setting: name for name, setting in _LEVELS.items()}
        return names.get(dbapi_connection.isolation_level, "IMMEDIATE")

    def do_commit(self, dbapi_connection: Any) -> None:
        dbapi_connection.commit_or_roll_back()

    def do_ping(self, dbapi_connection: Any) -> bool:
        """Ask any node for an answer, and leave no transaction open."""
        with dbapi_connection._locked_session() as session:
            session.database.sql("SELECT 1")
        return True

    def is_disconnect(self, e: Any, connection: Any, cursor: Any) -> bool:
        return is_lost_connection(e) or super().is_disconnect(e, connection, cursor)

    def has_table(
        self, connection: Connection, table_name: str, schema: str | None = None, **options: Any
    ) -> bool:
        """Deny `kv`, or `create_all` would let a model of that name write among the keys."""
        has_table: Callable[..., bool] = super().has_table
        return table_name.lower() != "kv" and has_table(connection, table_name, schema, **options)

    @reflection.cache
    def get_table_options(
        self, connection: Connection, table_name: str, schema: str | None = None, **options: Any
    ) -> dict[str, Any]:
        found: dict[str, Any] = {}
        # Before SQLAlchemy 2.1, SQLite's dialect reflects no options.
        with suppress(NotImplementedError):
            found |= super().get_table_options(connection, table_name, schema, **options)  # type: ignore[no-untyped-call]
        # This raises if there is no such table.
        self.get_columns(connection, table_name, schema, **options)  # type: ignore[no-untyped-call]
        name = self.identifier_preparer.quote_identifier(table_name)
        database = f"{self.identifier_preparer.quote_identifier(schema)}." if schema else ""
        pragma = f"PRAGMA {database}table_placement({name})"
        for option, value in connection.exec_driver_sql(pragma):
            found[f"quorlite_{option}"] = value
        return found


def _refuse_other_connections(connection: object) -> None:
    if not hasattr(connection, "commit_or_roll_back"):
        raise ArgumentError(
            "A Quorlite engine makes its own connections. In place of a creator or a factory, use "
            "connect_args or the do_connect event."
        )


event.listen(QuorliteDialect, "handle_error", set_apart_unknown_outcome)
