"""Connects SQLAlchemy and Alembic to a cluster, by `quorlite://` or `quorlite+async://` URLs.

The dialects are SQLAlchemy's own for SQLite, name included, over `quorlite.dbapi`.
"""

from importlib.util import find_spec

from quorlite.sqlalchemy._async_dialect import AsyncQuorliteDialect
from quorlite.sqlalchemy._dialect import QuorliteDialect
from quorlite.sqlalchemy._errors import OutcomeUnknown
from quorlite.sqlalchemy._transactional import transactional

__all__ = ["AsyncQuorliteDialect", "OutcomeUnknown", "QuorliteDialect", "transactional"]

# Alembic learns of a database when its class is defined, and `env.py` only ever names the URL.
if find_spec("alembic"):
    from quorlite.sqlalchemy import _alembic  # noqa: F401
