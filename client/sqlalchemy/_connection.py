"""Defines the DB-API connection that an engine's pool holds."""

from collections.abc import Callable, Sequence
from typing import Any

from quorlite import dbapi
from quorlite._blocking.database import connect
from quorlite._core.transaction import State
from quorlite.sqlalchemy._rebuilds import check_children
from quorlite.sqlalchemy._session import EngineSession


class EngineCursor(dbapi.Cursor):
    """Is a cursor whose values SQLAlchemy will convert."""

    __slots__ = ()
    # `sqlite3` gives none either. polars would take them for the converted types.
    _gives_type_codes = False


class EngineConnection(dbapi.Connection):
    """Is a DB-API connection whose transactions begin and end where SQLAlchemy's do."""

    __slots__ = ()

    def _new_session(self, url: str | Sequence[str] | None, **options: Any) -> EngineSession:
        return EngineSession(connect(url, **options))

    def cursor(self, factory: Callable[[Any], dbapi.Cursor] = EngineCursor) -> dbapi.Cursor:  # type: ignore[override]
        return super().cursor(factory)

    def commit_or_roll_back(self) -> None:
        """Commit, and leave no transaction behind unless its outcome is unknown.

        SQLAlchemy sends no rollback after a commit that failed, and reuses the connection.
        """
        with self._locked_session() as session:
            assert isinstance(session, EngineSession)
            try:
                check_children(session)
                session.commit()
            finally:
                if session.state is not State.IN_DOUBT:
                    session.rollback()
