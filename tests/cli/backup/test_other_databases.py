"""Backup and restore keep a cluster's other databases. Import and export take one at a time."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

SCHEMA = """
CREATE TABLE t (id INTEGER PRIMARY KEY AUTOINCREMENT, a UNIQUE, twice AS (a || a));
CREATE TABLE log (what);
CREATE INDEX i ON log (what);
CREATE VIEW v AS SELECT t.a FROM t;
CREATE TRIGGER g AFTER INSERT ON t BEGIN INSERT INTO log VALUES (new.a); END;
INSERT INTO t (a) VALUES (x'00'), (1.0), ('gone');
DELETE FROM t WHERE a = 'gone';
PRAGMA user_version = 7;
"""


def dump(path):
    with closing(sqlite3.connect(path)) as file:
        return sorted(file.iterdump()), file.execute("PRAGMA user_version").fetchall()


@pytest.mark.long
def test_a_file_goes_in_through_a_backup_and_out_again(run, empty_db, start_afresh):
    with closing(sqlite3.connect("archive.db")) as file:
        file.executescript(SCHEMA)
    load = ("import", "archive.db", "--database", "archive.db")
    assert "no such database" in run(*load, status=1)
    empty_db.sql("CREATE DATABASE 'archive.db'")
    empty_db.sql("CREATE DATABASE empty")
    empty_db.sql("CREATE TABLE t AS SELECT 'main'")
    run(*load)
    run("backup", "all.db")
    empty_db.sql("DROP TABLE t")
    assert 'it has the database "archive.db"' in run("restore", "all.db", status=1)
    start_afresh()
    run("restore", "all.db")
    assert empty_db.sql("PRAGMA cluster_databases").rows == [["archive.db"], ["empty"]]
    # An earlier test may have left `sqlite_sequence`, which cannot be dropped.
    listed = "SELECT name, t.* FROM sqlite_master, t WHERE name <> 'sqlite_sequence'"
    assert empty_db.sql(listed).rows == [["t", "main"]]
    assert '"archive.db" is not in this file' in run("export", "main.db")
    run("export", "out.db", "--database", "archive.db")
    assert dump("out.db") == dump("archive.db")
    run("export", "log.csv", "--table", "log", "--database", "archive.db")
    assert "gone" in Path("log.csv").read_text()
