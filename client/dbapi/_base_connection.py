"""Holds the part of a DB-API connection that its cursors use: the session, and who may use it."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from quorlite.dbapi._errors import ProgrammingError, translated
from quorlite.dbapi._session import DbapiSession
from quorlite.protocol.errors import QuorliteError


class BaseConnection(sqlite3.Connection):
    """Lends a connection's session to one thread at a time, for as long as it is open."""

    __slots__ = ("_detect_types", "_lock", "_session", "_thread")

    def __init__(self, session: DbapiSession, detect_types: int, check_same_thread: bool) -> None:
        self._detect_types = detect_types
        self._thread = threading.get_ident() if check_same_thread else None
        # Two threads might otherwise each begin a transaction, and one of them never be committed.
        self._lock = threading.RLock()
        self._session: DbapiSession | None = session

    def _close(self) -> None:
        with self._lock:
            session, self._session = self._session, None
            if session:
                session.close()

    @contextmanager
    def _locked_session(self) -> Iterator[DbapiSession]:
        """Give the session to one thread at a time, and translate its errors."""
        self._check_thread()
        with self._lock:
            try:
                session = self._open_session()
                session.send_batched()
                yield session
            except QuorliteError as error:
                raise translated(error) from error

    def _open_session(self) -> DbapiSession:
        if self._session is None:
            raise ProgrammingError("Cannot operate on a closed database.")
        return self._session

    def _check_open(self) -> None:
        self._check_thread()
        self._open_session()

    def _check_thread(self) -> None:
        if self._thread is not None and self._thread != threading.get_ident():
            raise ProgrammingError(
                "With check_same_thread, a connection can only be used in the thread that made it."
            )
