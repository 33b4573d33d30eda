"""An index on kv goes into backups, exports and dumps, and comes back from them."""

import sqlite3
from contextlib import closing

import pytest
from click.testing import CliRunner

from quorlite.cli.commands.shell import shell

INDEX = "CREATE INDEX by_email ON kv (value ->> '$.email')"
FAILING = "CREATE INDEX nested ON kv (value ->> 'inner' ->> 'n')"
INDEXES = "SELECT sql FROM quorlite_schema WHERE type = 'index'"


@pytest.mark.parametrize("keys", [{}, {"ada": {"email": "a@example.com"}}])
def test_an_export_keeps_it(run, empty_db, start_afresh, small_node, keys):
    def piped(script):
        return CliRunner().invoke(shell, ["--url", small_node.url], script).output

    empty_db.sql(INDEX)
    for key, value in keys.items():
        empty_db.put(key, value, ttl=1000)
    assert f"{INDEX};" in piped(".schema kv")
    run("export", "copy.db")
    with closing(sqlite3.connect("copy.db")) as file:
        dump = "\n".join(file.iterdump())
    for load in (lambda: run("import", "copy.db"), lambda: piped(dump)):
        start_afresh()
        load()
        assert empty_db.sql(INDEXES).rows == [[INDEX]]
        assert {item.key: item.value for item in empty_db.scan()} == keys


def test_a_backup_keeps_it_even_if_it_fails_on_some_value(run, empty_db, start_afresh):
    empty_db.sql(INDEX)
    empty_db.sql(FAILING)
    assert 'it has the index "by_email"' in run("backup", "empty.db") + run(
        "restore", "empty.db", status=1
    )
    empty_db.put("odd", {"inner": "["})
    empty_db.put("brief", {"inner": "{"}, ttl=1000)
    run("backup", "backup.db")
    start_afresh()
    run("restore", "backup.db")
    assert sorted(empty_db.sql(INDEXES).rows) == [[INDEX], [FAILING]]
    assert [item.value["inner"] for item in empty_db.scan()] == ["{", "["]


def test_an_import_names_a_unique_index_that_it_cannot_make(run, empty_db, start_afresh):
    empty_db.put("k", 1)
    run("export", "copy.db")
    with closing(sqlite3.connect("copy.db")) as file:
        file.execute("CREATE UNIQUE INDEX once ON kv (value)")
    start_afresh()
    assert '"once" (kv can have no unique index)' in run("import", "copy.db", status=1)
