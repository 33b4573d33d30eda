"""Tells SQLAlchemy's test runner how to use a cluster. Only that runner imports it, by its name."""

from typing import Any

from sqlalchemy import URL, event
from sqlalchemy.dialects.sqlite import provision as _for_sqlite  # noqa: F401
from sqlalchemy.testing import provision

_hooks: Any = provision


def _same_url(url: URL, driver: str, query: str | None) -> URL:
    return url


def _set_up(url: URL, engine: Any, follower: str | None) -> None:
    # A test expects to find its temporary tables again, as on SQLite's one connection in memory.
    # An option would be passed on to other engines, whose pools refuse it.
    engine.pool._pool.use_lifo = True

    @event.listens_for(engine, "connect")
    def attach(connection: Any, _: object) -> None:
        cursor = connection.cursor()
        cursor.execute("CREATE DATABASE IF NOT EXISTS test_schema")
        connection.commit()
        cursor.execute("ATTACH test_schema AS test_schema")


_hooks.post_configure_engine.for_db("quorlite")(_set_up)
_hooks.generate_driver_url.for_db("quorlite")(_same_url)
for _hook in (_hooks.temp_table_keyword_args, _hooks.upsert):
    _hook.for_db("quorlite")(_hook.fns["sqlite"])
