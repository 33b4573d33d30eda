"""Tells SQLAlchemy's test runner how to use a cluster. Only that runner imports it, by its name."""

from typing import Any

from sqlalchemy import URL
from sqlalchemy.dialects.sqlite import provision as _for_sqlite  # noqa: F401
from sqlalchemy.testing import provision

_hooks: Any = provision


def _same_url(url: URL, driver: str, query: str | None) -> URL:
    return url


_hooks.generate_driver_url.for_db("quorlite")(_same_url)
for _hook in (_hooks.temp_table_keyword_args, _hooks.upsert):
    _hook.for_db("quorlite")(_hook.fns["sqlite"])
