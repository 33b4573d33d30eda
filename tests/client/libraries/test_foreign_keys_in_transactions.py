"""`PRAGMA foreign_keys` takes effect inside a transaction, and no migration loses rows by it."""

import json
from contextlib import closing
from urllib.request import urlopen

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
DELETE, DROP = "DELETE FROM parent WHERE id = 1", "DROP TABLE parent"
REPLACE = "REPLACE INTO parent VALUES (1)"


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


def by_hrana(url, before, inside):
    statements = (*before, "BEGIN", *inside, "COMMIT")
    steps = [{"stmt": {"sql": statement}} for statement in statements]
    body = {"requests": [{"type": "batch", "batch": {"steps": steps}}, {"type": "close"}]}
    address = url.split(",")[0] + "/v2/pipeline"
    with urlopen(address, json.dumps(body).encode()) as answer:
        assert not any(json.load(answer)["results"][0]["response"]["result"]["step_errors"])


@pytest.mark.parametrize("route", [by_dbapi, by_shell, by_transaction, by_atomic, by_hrana])
@pytest.mark.parametrize(
    ("before", "inside", "children"),
    [
        ([ON], [OFF, DELETE, DROP], [1, 2]),
        ([OFF], [ON, DELETE], [2]),
        ([], [ON, REPLACE], [2]),
        ([], [ON, DROP], []),
        ([OFF], [ON, DELETE, DROP], [2]),
        ([ON], [OFF, ON, DROP], [1, 2]),
    ],
)
def test_what_becomes_of_the_children(connection, url, route, before, inside, children):
    connection.executescript(FAMILY)
    route(url, before, inside)
    assert [id for (id,) in connection.execute("SELECT id FROM child ORDER BY id")] == children


def test_the_setting_outlasts_the_transaction(connection):
    connection.executescript(FAMILY)
    for outside, inside, expected in (ON, OFF, 0), (OFF, ON, 1):
        connection.executescript(f"{outside}; BEGIN; {inside}; COMMIT")
        assert connection.execute("PRAGMA foreign_keys").fetchone() == (expected,)
    connection.execute(DROP)
    assert connection.execute("SELECT * FROM child").fetchall() == []
