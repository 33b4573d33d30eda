"""Random queries give SQLite's answers even when they also have to name the rows that they show."""

from functools import partialmethod

import pytest
from test_generated import explore, queries

from support import Via


@pytest.mark.long
def test_naming_rows_changes_no_answer(monkeypatch):
    monkeypatch.setattr(Via, "sql", partialmethod(Via.sql, report_shown=True))
    assert explore(queries, 4)["rows"] > 0
