"""Holds the database classes for peewee, which are its SQLite ones over `quorlite.dbapi`.

Importing this module also gives `playhouse.db_url` the schemes `quorlite` and `quorlite+pool`.
"""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import peewee
from playhouse import db_url, pool  # type: ignore[import-untyped]

from quorlite import dbapi
from quorlite._core.reruns import (
    Reruns,
)
from quorlite._transport.urls import DEFAULT_URL

__all__ = ["PooledQuorliteDatabase", "QuorliteDatabase"]

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# A cluster is one database. peewee wants a name for it, and this is SQLite's.
_MAIN = "main"
_SCHEMES = ("quorlite", "quorlite+pool")
_DEFAULT_PORT = DEFAULT_URL.rpartition(":")[2]
# playhouse.migrate rebuilds a table by filling one with this after its name, and dropping the old.
_COPY_SUFFIX = "__tmp__"
_DROP_TABLE = re.compile(r'DROP TABLE "((?:[^"]|"")+)"')


class _Reruns(Reruns):
    """Reruns after the driver's errors that peewee has wrapped."""

    def refusal_in(self, error: Exception) -> BaseException | None:
        original = (
            getattr(error, "orig", None) if isinstance(error, peewee.OperationalError) else None
        )
        return super().refusal_in(original) if isinstance(original, dbapi.Error) else None


class QuorliteDatabase(peewee.SqliteDatabase):
    """Stands in for `SqliteDatabase`. It takes a cluster's URL in the place of a file's name."""

    for_update = True
    server_version = dbapi.sqlite_version_info
    _timeout: float | None
    _add_conn_hooks: Callable[[dbapi.Connection], None]

    def __init__(self, database: str | None, *arguments: Any, **options: Any) -> None:
        database, options = _with_url_read(database, options)
        super().__init__(database, *arguments, **options)
        # The nodes have those that peewee itself registers.
        self._functions: dict[str, Any] = {
            name: entry
            for name, entry in self._functions.items()
            if entry[0].__module__ != peewee.__name__
        }

    def init(self, database: str | None, *arguments: Any, **options: Any) -> None:
        """Take the cluster's URL, or the name `main` with `host`, `port` and `password`."""
        database, options = _with_url_read(database, options)
        # Without a timeout, a statement waits for a lock as long as the cluster lets it.
        options.setdefault("timeout", None)
        super().init(database, *arguments, **options)

    def _connect(self) -> dbapi.Connection:
        options = _connect_options(self.database, self.connect_params)
        connection = dbapi.connect(timeout=self._timeout, isolation_level=None, **options)
        with connection._locked_session() as session:
            session.owner = self
        try:
            self._add_conn_hooks(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def _set_server_version(self, connection: dbapi.Connection) -> None:
        self.server_version = dbapi.sqlite_version_info

    def execute_sql(self, sql: str, *arguments: Any, **options: Any) -> Any:
        """Run a statement. Dropping a table that a migration has just copied spares its children.

        The migrator counts on foreign keys being off, and a cluster enforces them by default.
        """
        execute: Callable[..., Any] = super().execute_sql
        dropped = _DROP_TABLE.fullmatch(sql)
        if not (dropped and self._has_copy(dropped[1].replace('""', '"'))):
            return execute(sql, *arguments, **options)
        connection: dbapi.Connection = self.connection()  # type: ignore[no-untyped-call]
        with connection._locked_session() as session, session.without_foreign_keys():
            return execute(sql, *arguments, **options)

    def _has_copy(self, table: str) -> bool:
        """Ask past peewee's log of queries, which is for the program's own."""
        query = "SELECT 1 FROM sqlite_master WHERE type = 'table' AND name = ?"
        with peewee.__exception_wrapper__:  # type: ignore[attr-defined]
            cursor = self.cursor()  # type: ignore[no-untyped-call]
            return bool(cursor.execute(query, [table + _COPY_SUFFIX]).fetchall())

    def transactional(self, function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        """Run a function as `atomic` would, and again if its transaction is lost to a conflict.

        It is also run again after a deadlock or the death of a node. Inside another transaction it
        runs once, since only the whole of that could be repeated.
        """
        if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
            raise TypeError("Only a plain function can be transactional: this would run too late.")

        @functools.wraps(function)
        def run(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
            reruns = _Reruns(self)

            def attempt() -> Result:
                with self.atomic("IMMEDIATE") if reruns.was_overtaken else self.atomic():
                    return function(*arguments, **keywords)

            return attempt() if self.in_transaction() else reruns.call(attempt)

        return run


class PooledQuorliteDatabase(pool.PooledSqliteDatabase, QuorliteDatabase):  # type: ignore[misc]
    """Keeps closed connections for reuse, with the options of peewee's other pools."""

    # The pool's own options may be in the URL, and it takes them before QuorliteDatabase is called.
    def __init__(self, database: str | None, *arguments: Any, **options: Any) -> None:
        database, options = _with_url_read(database, options)
        super().__init__(database, *arguments, **options)

    def init(self, database: str | None, *arguments: Any, **options: Any) -> None:
        database, options = _with_url_read(database, options)
        super().init(database, *arguments, **options)


def _with_url_read(
    database: str | None, given: dict[str, Any]
) -> tuple[str | None, dict[str, Any]]:
    """Turn a `quorlite://` URL into the name and the options that `db_url` would have given."""
    if str(database).partition("://")[0] not in _SCHEMES:
        return database, given
    options = db_url.parse(database, unquote_password=True) | given
    return options.pop("database") or _MAIN, options


def _connect_options(database: str, given: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `dbapi.connect`. No error quotes a value, which may be a token."""
    options = dict(given)
    host, port, tls = (options.pop(name, None) for name in ("host", "port", "tls"))
    if options.pop("user", None) and not options.get("password"):
        raise peewee.ImproperlyConfigured(
            "Quorlite has no users. Give the token as the password, or in QUORLITE_TOKEN."
        )
    if password := options.pop("password", None):
        options["token"] = password
    if not host:
        if port is not None or tls is not None:
            raise peewee.ImproperlyConfigured("The options port and tls need a host.")
        return options | {"url": None if database == _MAIN else database}
    if database != _MAIN:
        raise peewee.ImproperlyConfigured(
            "A cluster is one database, which is called main, as in quorlite://host:7401/main."
        )
    # With no scheme, the client uses TLS if it has a CA file.
    scheme = "" if tls is None else "https://" if tls else "http://"
    host = f"[{host}]" if ":" in host else host
    others = filter(None, str(options.pop("nodes", "")).split(","))
    addresses = (f"{host}:{_DEFAULT_PORT if port is None else port}", *others)
    return options | {"url": [scheme + address for address in addresses]}


db_url.register_database(QuorliteDatabase, _SCHEMES[0])
db_url.register_database(PooledQuorliteDatabase, _SCHEMES[1])
