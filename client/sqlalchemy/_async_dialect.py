"""Defines the dialect for `quorlite+async://`."""

import sys
from asyncio import CancelledError
from contextlib import nullcontext, suppress
from typing import Any

from sqlalchemy import URL, AsyncAdaptedQueuePool, Pool
from sqlalchemy.dialects.sqlite.base import SQLiteExecutionContext
from sqlalchemy.exc import MissingGreenlet
from sqlalchemy.util.concurrency import in_greenlet

from quorlite.sqlalchemy._async_connection import AsyncEngineConnection
from quorlite.sqlalchemy._connection import EngineCursor
from quorlite.sqlalchemy._dialect import QuorliteDialect


class _Cursor(EngineCursor):
    """Says whether it is for `stream()`, as SQLAlchemy's own asyncio cursors do."""

    __slots__ = ()
    server_side = False

    async def _async_soft_close(self) -> None:
        """Do nothing. SQLAlchemy's asyncio results call this, and the node keeps none of them."""


class _StreamingCursor(_Cursor):
    __slots__ = ()
    server_side = True


class _ExecutionContext(SQLiteExecutionContext):
    """Lets `stream()` go through a result, which the cursor has in memory or on disk."""

    def create_default_cursor(self) -> Any:
        return self._dbapi_connection.cursor(_Cursor)

    def create_server_side_cursor(self) -> Any:
        return self._dbapi_connection.cursor(_StreamingCursor)


class AsyncQuorliteDialect(QuorliteDialect):
    """Runs SQLAlchemy's asyncio extension on a cluster, with no threads for its statements."""

    driver = "async"
    supports_statement_cache = True
    is_async = True
    has_terminate = True
    supports_server_side_cursors = True
    execution_ctx_cls = _ExecutionContext
    connection_class = AsyncEngineConnection

    @classmethod
    def get_pool_class(cls, url: URL) -> type[Pool]:
        return AsyncAdaptedQueuePool

    def connect(self, *arguments: Any, **options: Any) -> Any:
        if not in_greenlet():
            raise MissingGreenlet("A quorlite+async:// URL is for create_async_engine().")
        return super().connect(*arguments, **options)

    def do_terminate(self, dbapi_connection: Any) -> None:
        if not in_greenlet():
            dbapi_connection.close_soon()
            return
        # A second cancellation would replace the first, and keep the pool from dropping this one.
        is_cancelled = isinstance(sys.exception(), CancelledError)
        with suppress(CancelledError) if is_cancelled else nullcontext():
            dbapi_connection.close()
