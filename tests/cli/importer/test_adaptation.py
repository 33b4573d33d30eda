"""Triggers keep an ordinary table as they kept the full-text table that it replaces."""

from contextlib import closing

import pytest

from quorlite.cli.importer.adaptation import Adaptation
from quorlite.cli.importer.virtual_tables import VirtualTable
from quorlite.nodes.sqlite import connect

TABLES = [
    "CREATE VIRTUAL TABLE f USING fts5(a, content=t, content_rowid=docid)",
    "CREATE VIRTUAL TABLE g USING fts4(a)",
]
LOG = "INSERT INTO log VALUES (1)"


def fire(body, when=""):
    """Fire an adapted trigger, and give what was said of it with the rows of f, g and log."""
    adaptation, file = Adaptation(), connect()
    for table in (VirtualTable(sql, list) for sql in TABLES):
        adaptation.replace(table)
        file.execute(f"{table.definition()}; INSERT INTO {table.name} VALUES ('old')")
    file.execute("CREATE TABLE t (docid, a, f_data); CREATE TABLE log (n)")
    sql, change = adaptation.trigger(f"CREATE TRIGGER x AFTER INSERT ON t {when} BEGIN {body}; END")
    with closing(file):
        file.execute(f"{sql or ''}; INSERT INTO t VALUES (1, 'new', 0)")
        return change, [file.execute(f"SELECT * FROM {name}").get for name in ("f", "g", "log")]


@pytest.mark.parametrize(
    ("body", "rows"),
    [
        ("INSERT INTO f (f, rowid, a) VALUES ('delete', new.docid, 'x')", [None, "old", None]),
        ("INSERT INTO f (a, rowid, f) SELECT a, docid, 'delete' FROM t", [None, "old", None]),
        ("INSERT INTO f (f) VALUES ('delete-all')", [None, "old", None]),
        ("INSERT INTO \"F\" ([f]) VALUES ('rebuild')", ["new", "old", None]),
        ("INSERT INTO f (rowid, a) VALUES (1, 'delete')", ["delete", "old", None]),
        ("DELETE FROM g WHERE (docid = new.docid)", ["old", None, None]),
        ("INSERT INTO g (docid, a) SELECT docid, a FROM t", ["old", "new", None]),
        ("UPDATE OR IGNORE g SET a = 2 WHERE g.docid IN (SELECT docid FROM t)", ["old", 2, None]),
        ("INSERT INTO log SELECT docid FROM log AS l RIGHT JOIN g AS h", ["old", "old", 1]),
    ],
)
def test_a_statement_is_translated(body, rows):
    assert fire(body) == (
        "now keeps an ordinary table up to date, in place of a full-text index",
        rows,
    )


@pytest.mark.parametrize(
    "statement",
    [
        "INSERT INTO f (f, rank) VALUES ('merge', 10)",
        "DELETE FROM g WHERE a MATCH 'old'",
        "INSERT INTO log SELECT 2 FROM f('old')",
        "INSERT INTO log SELECT 2 FROM t, f WHERE f = 'old'",
        "INSERT INTO log SELECT count(*) FROM (t JOIN main.f_data)",
    ],
)
def test_a_statement_that_cannot_work_is_taken_out(statement):
    change, rows = fire(f"{statement}; {LOG}")
    assert change.startswith("has lost each statement that")
    assert rows == ["old", "old", 1]
    assert fire(statement)[0].startswith("it ")


def test_a_trigger_whose_condition_searches_is_left_out():
    assert fire(LOG, "WHEN EXISTS (SELECT 1 FROM g WHERE g MATCH 'old')") == (
        'its WHEN searches "g"',
        ["old", "old", None],
    )


def test_a_column_is_not_taken_for_a_table():
    assert fire("INSERT INTO log SELECT docid + f_data FROM t, f") == ("", ["old", "old", 1])
