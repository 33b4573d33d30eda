"""Has SQLAlchemy's test runner ask of Quorlite what it asks of SQLite. It is a pytest plugin.

The requirements are the project's own, from its source archive.
"""

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart():
    from quorlite.sqlalchemy import AsyncQuorliteDialect, QuorliteDialect

    # Some requirements name the drivers that have a feature, and the tests' names end with one.
    QuorliteDialect.driver, AsyncQuorliteDialect.driver = "pysqlite", "aiosqlite"
