"""Defines the DB-API connection that an asyncio engine's pool holds."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from sqlalchemy.util import await_only

from quorlite import dbapi
from quorlite._blocking.database import Database
from quorlite._core.database import open_database
from quorlite._transport.access import access_to
from quorlite._transport.blocking import run_inline
from quorlite._transport.router import Router
from quorlite._transport.urls import node_urls
from quorlite.dbapi._session import DbapiSession
from quorlite.protocol.errors import OutcomeUnknown
from quorlite.sqlalchemy._bridge import GreenletTransport, finish, spawn
from quorlite.sqlalchemy._connection import EngineConnection
from quorlite.sqlalchemy._session import EngineSession


class AsyncEngineConnection(EngineConnection):
    """Waits on the event loop. Ending a transaction is never cut short by a cancellation."""

    __slots__ = ("_holder", "_transport", "_turn")

    def _new_session(self, url: str | Sequence[str] | None, **options: Any) -> EngineSession:
        urls = node_urls(url, options["ca_file"])
        # This reads certificates from the disk.
        access = await_only(
            asyncio.to_thread(access_to, urls, options["token"], options["ca_file"])
        )
        self._turn = asyncio.Lock()
        self._holder: object = None
        self._transport = GreenletTransport(access)
        discovery = access.url_of if options["discover"] else None
        router = Router(self._transport, urls, options["timeout"], discovery)
        return EngineSession(Database(run_inline(open_database(router, access))))

    def commit_or_roll_back(self) -> None:
        finish(super().commit_or_roll_back, _outcome_in_words)

    def commit(self) -> None:
        finish(super().commit, _outcome_in_words)

    def rollback(self) -> None:
        finish(super().rollback)

    def close(self) -> None:
        finish(self._close_in_turn)

    def close_soon(self) -> None:
        """Have the loop close the connection, for a caller that cannot wait, as a finalizer."""
        # A loop that has closed can send nothing, and the node's idle limit then frees the locks.
        with suppress(RuntimeError):
            self._transport.loop.call_soon_threadsafe(spawn, self._close_in_turn)

    def __del__(self) -> None:
        if getattr(self, "_session", None):
            self.close_soon()

    def _close_in_turn(self) -> None:
        with self._in_turn():
            self._close()

    @contextmanager
    def _locked_session(self) -> Iterator[DbapiSession]:
        with self._in_turn(), super()._locked_session() as session:
            yield session

    @contextmanager
    def _in_turn(self) -> Iterator[None]:
        """Admit one task at a time. Two might each begin a transaction, and one never commit."""
        if self._holder is (task := asyncio.current_task()):
            yield
            return
        await_only(self._turn.acquire())
        self._holder = task
        try:
            yield
        finally:
            self._holder = None
            self._turn.release()


def _outcome_in_words(failure: BaseException | None) -> str:
    if failure is None:
        return "The transaction committed before the cancellation took effect."
    if isinstance(failure, dbapi.Error) and not isinstance(failure.__cause__, OutcomeUnknown):
        return f"The transaction did not commit: {failure}"
    return "The transaction may or may not have committed. Read what it wrote to find out."
