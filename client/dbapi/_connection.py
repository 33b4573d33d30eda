"""Implements the DB-API's connection, with the settings and methods of `sqlite3`'s."""

import operator
import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from sqlite3.dump import _iterdump  # type: ignore[attr-defined]
from typing import Any, Literal, NoReturn, Self

from quorlite._blocking import database as _blocking
from quorlite._core.transaction import State
from quorlite._transport.access import CaFile
from quorlite._transport.blocking import run_inline
from quorlite._transport.router import DEFAULT_TIMEOUT_SECONDS
from quorlite.dbapi import _errors as _dbapi_errors
from quorlite.dbapi._base_connection import BaseConnection
from quorlite.dbapi._cursor import Cursor, RowFactory
from quorlite.dbapi._errors import NotSupportedError, ProgrammingError, translating_errors
from quorlite.dbapi._own_functions import ANY_NUMBER
from quorlite.dbapi._session import LEGACY_TRANSACTION_CONTROL, DbapiSession

_ISOLATION_LEVELS = ("", "DEFERRED", "IMMEDIATE", "EXCLUSIVE")
# This is the default of the settings that change more than their value once they are given.
_NOT_GIVEN: Any = object()
# A short `timeout` is meant for locks, and must leave a call the time to reach a node.
_LEAST_CALL_SECONDS = 5.0
_DETECTIONS = sqlite3.PARSE_DECLTYPES | sqlite3.PARSE_COLNAMES


class _UnsupportedMethod:
    """Stands in for a method of `sqlite3`'s connections that cannot work here, and says why."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __call__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NotSupportedError(f"{self._name}() is not supported: {self._reason}.")


_NO_CALLBACKS = "SQL runs on the nodes, which cannot call this program"
_NO_FILE = "a cluster is not one file; use `quorlite backup` or `quorlite export`"
_NO_SETTINGS = "the nodes' SQLite is set up by the cluster alone"


class Connection(BaseConnection):
    """Runs statements on a cluster. Its `with` block commits or rolls back, and does not close it.

    It is a `sqlite3.Connection` because libraries test for that. It opens no SQLite database, so
    any method that is not replaced here raises.
    """

    # With slots, setting a misspelt attribute raises.
    __slots__ = ("__weakref__", "_process")
    row_factory: RowFactory | None

    Warning = _dbapi_errors.Warning
    Error = _dbapi_errors.Error
    InterfaceError = _dbapi_errors.InterfaceError
    DatabaseError = _dbapi_errors.DatabaseError
    DataError = _dbapi_errors.DataError
    OperationalError = _dbapi_errors.OperationalError
    IntegrityError = _dbapi_errors.IntegrityError
    InternalError = _dbapi_errors.InternalError
    ProgrammingError = _dbapi_errors.ProgrammingError
    NotSupportedError = _dbapi_errors.NotSupportedError

    set_authorizer = _UnsupportedMethod(_NO_CALLBACKS)
    set_progress_handler = _UnsupportedMethod(_NO_CALLBACKS)
    backup = _UnsupportedMethod(_NO_FILE)
    serialize = _UnsupportedMethod(_NO_FILE)
    deserialize = _UnsupportedMethod("load a file with `quorlite import` or `quorlite restore`")
    enable_load_extension = _UnsupportedMethod(_NO_SETTINGS)
    load_extension = _UnsupportedMethod(_NO_SETTINGS)
    getlimit = _UnsupportedMethod(_NO_SETTINGS)
    setlimit = _UnsupportedMethod(_NO_SETTINGS)
    getconfig = _UnsupportedMethod(_NO_SETTINGS)
    setconfig = _UnsupportedMethod(_NO_SETTINGS)
    blobopen = _UnsupportedMethod("read and write a blob whole, with SQL")

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        *,
        token: str | None = None,
        ca_file: CaFile | None = None,
        timeout: float | None = None,
        discover: bool = True,
        isolation_level: str | None = _NOT_GIVEN,
        autocommit: int = _NOT_GIVEN,
        detect_types: int = 0,
        check_same_thread: bool = False,
    ) -> None:
        by_hand = isolation_level is not _NOT_GIVEN or autocommit is not _NOT_GIVEN
        isolation_level = "" if isolation_level is _NOT_GIVEN else isolation_level
        autocommit = LEGACY_TRANSACTION_CONTROL if autocommit is _NOT_GIVEN else autocommit
        _check_autocommit(autocommit)
        isolation_level = _checked_isolation_level(isolation_level, autocommit)
        if detect_types & ~_DETECTIONS:
            raise ValueError("detect_types must be 0, PARSE_DECLTYPES, PARSE_COLNAMES or both.")
        self.row_factory, self.text_factory = None, str
        self._process = os.getpid()
        call_seconds = (
            DEFAULT_TIMEOUT_SECONDS if timeout is None else max(timeout, _LEAST_CALL_SECONDS)
        )
        with translating_errors():
            session = self._new_session(
                url, token=token, ca_file=ca_file, timeout=call_seconds, discover=discover
            )
        if timeout is not None:
            milliseconds = round(min(max(timeout, 0) * 1000, 2**31 - 1))
            session.connection.settings = {"busy_timeout": milliseconds}
        if by_hand:
            session.configure(autocommit, isolation_level)
        super().__init__(session, detect_types, check_same_thread)

    def _new_session(self, url: str | Sequence[str] | None, **options: Any) -> DbapiSession:
        """Connect to the cluster. A subclass may use another transport, or kind of session."""
        return DbapiSession(_blocking.connect(url, **options))

    @property
    def in_transaction(self) -> bool:
        """Say whether a transaction is open, or is lost and has yet to be rolled back."""
        return self._open_session().in_transaction

    @property
    def total_changes(self) -> int:
        """Count the rows that this connection has changed, whether or not they were committed."""
        return self._open_session().counters.total_changes

    @property  # type: ignore[override]
    def isolation_level(self) -> str | None:
        """Return the isolation level, which is None if a write begins no transaction.

        Setting it to None commits any open transaction.
        """
        return self._open_session().isolation_level

    @isolation_level.setter
    def isolation_level(self, level: str | None) -> None:
        with self._locked_session() as session:
            level = _checked_isolation_level(level, session.autocommit)
            if level is None:
                session.commit()
            session.configure(session.autocommit, level)

    @property
    def autocommit(self) -> int:
        """Return True, False or LEGACY_TRANSACTION_CONTROL.

        Setting it to True commits any open transaction.
        """
        return self._open_session().autocommit

    @autocommit.setter
    def autocommit(self, mode: int) -> None:
        _check_autocommit(mode)
        with self._locked_session() as session:
            if mode is True:
                session.commit()
            session.configure(mode, session.isolation_level)

    def cursor(self, factory: Callable[[Self], Cursor] = Cursor) -> Cursor:  # type: ignore[override]
        """Make a cursor, which starts with the connection's `row_factory`."""
        self._check_open()
        cursor = factory(self)
        if not isinstance(cursor, Cursor):
            raise TypeError(f"factory must return a quorlite.dbapi.Cursor, not {cursor!r}.")
        if self.row_factory is not None:
            cursor.row_factory = self.row_factory
        return cursor

    def execute(self, sql: str, parameters: Any = (), /) -> Cursor:
        return self.cursor().execute(sql, parameters)

    def executemany(self, sql: str, parameters: Iterable[Any], /) -> Cursor:
        return self.cursor().executemany(sql, parameters)

    def executescript(self, sql_script: str, /) -> Cursor:
        return self.cursor().executescript(sql_script)

    def commit(self) -> None:
        """Commit any open transaction.

        If the outcome is unknown, the transaction stays, and another call finds out.
        """
        with self._locked_session() as session:
            session.commit()

    def rollback(self) -> None:
        """Roll back any open transaction."""
        with self._locked_session() as session:
            session.rollback()

    def set_trace_callback(self, trace_callback: Callable[[str], object] | None) -> None:
        """Have each statement passed to a function, with its parameters written in."""
        with self._locked_session() as session:
            session.trace = trace_callback

    def create_function(
        self, name: str, narg: int, func: Callable[..., Any] | None, *, deterministic: bool = False
    ) -> None:
        """Define a function, which only `UPDATE ... SET column = function(...)` can call.

        Any other statement that needs it fails, even if the nodes have a function of that name.
        """
        self._define(name, narg, func is not None, func)

    def create_aggregate(self, name: str, n_arg: int, aggregate_class: Any) -> None:
        """Define an aggregate. A statement that needs it fails, since the nodes cannot call it."""
        self._define(name, n_arg, aggregate_class is not None, None)

    def create_window_function(self, name: str, num_params: int, aggregate_class: Any, /) -> None:
        """Define a window function. A statement that needs it fails, as for an aggregate."""
        self._define(name, num_params, aggregate_class is not None, None)

    def create_collation(self, name: str, callback: Callable[[str, str], Any] | None, /) -> None:
        """Define a collation. A statement that needs it fails, since the nodes cannot call it."""
        if callback is not None and not callable(callback):
            raise TypeError("parameter must be callable")
        with self._locked_session() as session, session.defining() as own:
            own.set_collation(_checked_name(name), callback is not None)

    def _define(
        self, name: str, arguments: int, is_defined: bool, scalar: Callable[..., Any] | None
    ) -> None:
        if operator.index(arguments) < ANY_NUMBER:
            raise ProgrammingError(f"A function cannot take {arguments} arguments.")
        with self._locked_session() as session, session.defining() as own:
            if is_defined:
                own.define(_checked_name(name), arguments, scalar)
            else:
                own.remove(_checked_name(name), arguments)

    def interrupt(self) -> None:
        """Stop the statement that another thread is running, and roll back its transaction."""
        with translating_errors():
            run_inline(self._open_session().database._core._router.nodes.cancel_running())

    def iterdump(self, **options: Any) -> Iterator[str]:  # type: ignore[override]
        """Return the SQL that makes the application's tables again, as of one moment."""
        with self._locked_session() as session, session.one_snapshot():
            lines: list[str] = list(_iterdump(self, **options))
            if self.execute("SELECT 1 FROM kv LIMIT 1").fetchall():
                lines.append("-- The keys in kv are not in this dump. `quorlite export` has them.")
        return (line for line in lines)

    def close(self) -> None:
        """Close the connection, and roll back whatever is not committed."""
        self._check_thread()
        self._close()

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> Literal[False]:
        if error_type is not None:
            self.rollback()
            return False
        try:
            self.commit()
        except _dbapi_errors.Error:
            # A transaction in doubt stays, since another commit finds out how it ended.
            if self._open_session().state in (State.FAILED, State.OPEN):
                self.rollback()
            raise
        return False

    def __del__(self) -> None:
        """Free the locks of a connection that was dropped. A forked child leaves its parent's."""
        if getattr(self, "_session", None) and self._process == os.getpid():
            self._close()


def _checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"A name must be a str, not {type(name).__name__}.")
    return name


def _check_autocommit(mode: object) -> None:
    if not isinstance(mode, bool) and (type(mode), mode) != (int, LEGACY_TRANSACTION_CONTROL):
        raise ValueError("autocommit must be True, False or LEGACY_TRANSACTION_CONTROL.")


def _checked_isolation_level(level: object, autocommit: int) -> str | None:
    if level is None:
        if autocommit is False:
            raise ProgrammingError(
                "isolation_level=None would have no effect with autocommit=False, and writes would "
                "still need a commit(). Set autocommit to True instead."
            )
        return None
    if not isinstance(level, str):
        raise TypeError(f"isolation_level must be a str or None, not {type(level).__name__}.")
    if not level.isascii() or str.upper(level) not in _ISOLATION_LEVELS:
        raise ValueError(
            "isolation_level must be '', 'DEFERRED', 'IMMEDIATE', 'EXCLUSIVE' or None."
        )
    return str.upper(level)
