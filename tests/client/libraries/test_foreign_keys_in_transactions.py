"""Turning foreign keys on amid a transaction does nothing, so a migration keeps SQLite's rows."""

import sqlite3
from contextlib import closing

import pytest
from click.testing import CliRunner

import quorlite
from quorlite import dbapi
from quorlite.cli.commands.shell import shell

FAMILY = """
CREATE TABLE parent (id INTEGER PRIMARY KEY); INSERT INTO parent VALUES (1), (2);
CREATE TABLE child (id REFERENCES parent ON DELETE CASCADE); INSERT INTO child VALUES (1), (2);
"""
OFF, ON = "PRAGMA foreign_keys = OFF", "PRAGMA foreign_keys = ON"
LOSSES = ["DELETE FROM parent WHERE id = 1", "DROP TABLE parent"]


def by_dbapi(url, before, inside):
    with closing(dbapi.connect(url)) as connection:
        for statement in (*before, "BEGIN", *inside, "COMMIT"):
            connection.execute(statement)


def by_shell(url, before, inside):
    script = "".join(f"{statement};\n" for statement in (*before, "BEGIN", *inside, "COMMIT"))
    result = CliRunner().invoke(shell, ["--url", url], script)
    assert result.exit_code == 0, result.output


def by_transaction(url, before, inside):
    with quorlite.connect(url) as db:
        for statement in before:
            db.sql(statement)
        with db.transaction() as txn:
            for statement in inside:
                txn.sql(statement)


def by_atomic(url, before, inside):
    with quorlite.connect(url) as db:
        for statement in before:
            db.sql(statement)
        db.atomic([{"op": "sql", "sql": statement} for statement in inside])


@pytest.mark.parametrize("route", [by_dbapi, by_shell, by_transaction, by_atomic])
@pytest.mark.parametrize(("before", "first"), [([OFF], []), ([], [OFF]), ([ON], [])])
def test_a_script_keeps_the_children_that_sqlite_keeps(connection, url, route, before, first):
    inside = [*first, ON, *LOSSES]
    connection.executescript(FAMILY)
    route(url, before, inside)
    with closing(sqlite3.connect(":memory:")) as judge:
        judge.executescript(FAMILY + ";".join([*before, "BEGIN", *inside, "COMMIT"]))
        query = "SELECT id FROM child ORDER BY id"
        assert connection.execute(query).fetchall() == judge.execute(query).fetchall()


def test_it_does_not_stand_for_a_choice_and_nothing_outlasts_the_transaction(connection):
    connection.executescript(FAMILY)
    with pytest.raises(dbapi.IntegrityError, match="Before the transaction"):
        connection.executescript(f"BEGIN; {ON}; DROP TABLE parent")
    connection.rollback()
    for outside, inside, expected in (ON, OFF, 1), (OFF, ON, 0):
        connection.executescript(f"{outside}; BEGIN; {inside}; COMMIT")
        assert connection.execute("PRAGMA foreign_keys").fetchone() == (expected,)
