"""Has SQLAlchemy's test runner ask of Quorlite what it asks of SQLite. It is a pytest plugin.

The requirements are the project's own, from its source archive, but for those in `CLOSED`.
"""

import pytest

NO_ATTACH = "A cluster is one database, so no second schema can be attached."
NO_LASTING_TEMP = "A temporary table lasts no longer than its transaction."
CLOSED = {
    "schemas": NO_ATTACH,
    "temporary_tables": NO_LASTING_TEMP,
    "temporary_views": NO_LASTING_TEMP,
    "temp_table_names": NO_LASTING_TEMP,
    "temp_table_reflect_indexes": NO_LASTING_TEMP,
    "has_temp_table": NO_LASTING_TEMP,
}


@pytest.hookimpl(wrapper=True)
def pytest_sessionstart():
    from quorlite.sqlalchemy import AsyncQuorliteDialect, QuorliteDialect

    # Some requirements name the drivers that have a feature, and the tests' names end with one.
    QuorliteDialect.driver, AsyncQuorliteDialect.driver = "pysqlite", "aiosqlite"
    yield
    from sqlalchemy.testing import config, exclusions

    for name, reason in CLOSED.items():
        # Each use needs a rule of its own, since the runner adds a test's other rules to it.
        closed = property(lambda _, reason=reason: exclusions.skip_if(lambda: True, reason))
        setattr(type(config.requirements), name, closed)
