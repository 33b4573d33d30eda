"""Tells SQLAlchemy's test runner how to use a cluster. Only that runner imports it, by its name."""

from typing import Any

from sqlalchemy import URL, Engine, event
from sqlalchemy.dialects.sqlite import provision as _for_sqlite  # noqa: F401
from sqlalchemy.testing import provision

_hooks: Any = provision


def _same_url(url: URL, driver: str, query: str | None) -> URL:
    return url


def _attach_test_schema(url: URL, engine: Engine, follower: str | None) -> None:
    @event.listens_for(engine, "connect")
    def attach(connection: Any, _: object) -> None:
        cursor = connection.cursor()
        cursor.execute("CREATE DATABASE IF NOT EXISTS test_schema")
        connection.commit()
        cursor.execute("ATTACH test_schema AS test_schema")


def _reuse_connections(url: URL, engine_options: dict[str, Any], options: object) -> None:
    """Have a test find its temporary tables again, as with SQLite's one connection in memory."""
    engine_options["pool_use_lifo"] = True


_hooks.update_db_opts.for_db("quorlite")(_reuse_connections)
_hooks.post_configure_engine.for_db("quorlite")(_attach_test_schema)
_hooks.generate_driver_url.for_db("quorlite")(_same_url)
for _hook in (_hooks.temp_table_keyword_args, _hooks.upsert):
    _hook.for_db("quorlite")(_hook.fns["sqlite"])
