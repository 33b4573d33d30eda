"""Keys with a ttl, through backups and exports, loaded by a command whose clock is moved."""

import json
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from release_fixtures import FIXTURES
from stored_files import rows_in

from quorlite.cli.backup.reader import open_backup
from quorlite.cli.transfer import lifetimes

WAYS = {
    "backup": (["backup", "out.db"], ["restore", "out.db"]),
    "imported backup": (["backup", "out.db"], ["import", "out.db"]),
    "database": (["export", "out.db"], ["import", "out.db"]),
    "json": (["export", "out.json", "--prefix", ""], ["import", "out.json", "--table", "kv"]),
    "jsonl": (["export", "out.jsonl", "--table", "kv"], ["import", "out.jsonl", "--table", "kv"]),
}


@pytest.fixture
def set_clock(monkeypatch):
    return lambda now: monkeypatch.setattr(lifetimes, "time", SimpleNamespace(time=lambda: now))


@pytest.fixture
def keys(empty_db):
    empty_db.put("lasting", 1)
    empty_db.put("token", [1.10], ttl=400)
    empty_db.put("count", 1, ttl=5000)
    empty_db.add("count", 1)


def ttls(db):
    return {item.key: item.ttl and round(item.ttl, -2) for item in db.scan()}


@pytest.mark.parametrize("way", WAYS)
def test_what_has_expired_stays_gone(run, empty_db, keys, start_afresh, set_clock, way):
    save, load = WAYS[way]
    run(*save)
    start_afresh()
    watch = empty_db.watch("token")
    set_clock(time.time() + 1000)
    said = run(*load)
    assert "Left out 1 key that had expired" in said
    assert "2 rows" in said
    assert ttls(empty_db) == {"lasting": None, "count": 4000}
    assert empty_db.get("count") == 2
    assert watch.poll() is None
    assert empty_db.sql("SELECT name FROM sqlite_master WHERE name NOT GLOB 'sqlite_*'").rows == []


@pytest.mark.parametrize("way", WAYS)
def test_ttls_can_count_from_now(run, empty_db, keys, start_afresh, set_clock, way):
    save, load = WAYS[way]
    run(*save)
    start_afresh()
    set_clock(time.time() + 10_000)
    assert "Left out" not in run(*load, "--ttl-from-now")
    assert ttls(empty_db) == {"lasting": None, "token": 400, "count": 5000}


def test_a_file_has_the_time_left_and_a_slow_clock_adds_none(
    run, empty_db, start_afresh, set_clock
):
    empty_db.put("k", 1, ttl=60)
    time.sleep(0.3)
    run("backup", "out.db")
    start_afresh()
    set_clock(time.time() - 1000)
    run("restore", "out.db")
    assert 30 < empty_db.get_item("k").ttl < 59.8


def test_format_2_counts_from_its_snapshot(run, empty_db, set_clock):
    path = FIXTURES / "backup-2.db"
    with open_backup(path) as backup:
        set_clock(backup.facts.taken_micros / 1e6 + 1)
    run("restore", str(path))
    assert 1 < empty_db.get_item("expiring").ttl <= 3


@pytest.mark.parametrize("command", ["backup", "export"])
def test_a_users_table_is_not_taken_for_that_of_the_ttls(run, empty_db, start_afresh, command):
    names = ["quorlite_backup_ttl", "quorlite_ttl"]
    for name in names:
        empty_db.sql(lifetimes.table_definition(name))
        empty_db.sql(f"INSERT INTO {name} VALUES ('lasting', 1, 1)")
    empty_db.put("lasting", 1)
    run(command, "out.db")
    start_afresh()
    run("import", "out.db")
    assert ttls(empty_db) == {"lasting": None}
    for name in names:
        assert empty_db.sql(f"SELECT * FROM {name}").rows == [["lasting", 1, 1]]


def test_an_export_without_ttls_has_no_table_for_them(run, empty_db):
    empty_db.put("lasting", 1)
    run("export", "out.db")
    assert rows_in("out.db", "SELECT name FROM sqlite_master") == [["kv"]]


@pytest.mark.parametrize("name", ["out.csv", "out.tsv"])
def test_a_format_that_cannot_hold_a_ttl_says_so(run, keys, name):
    assert "cannot hold a ttl, so 2 keys would never" in run("export", name, "--prefix", "")
    assert "ttl" not in run("export", name, "--prefix", "lasting")


def test_a_query_that_reads_expiring_keys_says_so(run, empty_db):
    empty_db.put("lasting", 1)
    empty_db.sql("CREATE VIEW inner_keys AS SELECT * FROM KV")
    empty_db.sql("CREATE VIEW outer_keys AS SELECT * FROM inner_keys")
    assert "ttl" not in run("export", "out.json", "--query", "select * from kv")
    empty_db.put("token", 1, ttl=400)
    assert "has no ttl" in run("export", "out.json", "--query", "select * from kv")
    assert "has no ttl" in run("export", "out.csv", "--table", "outer_keys")
    assert "ttl" not in run("export", "out.json", "--query", "select 1")


def test_exported_rows_keep_their_ttls_under_a_prefix(run, empty_db, keys, start_afresh, set_clock):
    run("export", "k.json", "--prefix", "")
    start_afresh()
    set_clock(time.time() + 1000)
    load = ["import", "k.json", "--prefix", "p/", "--key", "key"]
    said = run(*load)
    assert "Left out 1 key" in said and "2 rows" in said
    assert ttls(empty_db) == {"p/lasting": None, "p/count": 4000}
    run(*load, "--ttl-from-now")
    assert ttls(empty_db) == {"p/lasting": None, "p/token": 400, "p/count": 5000}


def test_a_rows_own_ttl_field_is_only_data_under_a_prefix(run, empty_db):
    Path("dns.json").write_text(json.dumps([{"name": "a", "ttl": 300}]))
    run("import", "dns.json", "--prefix", "p/", "--key", "name")
    assert ttls(empty_db) == {"p/a": None}


def test_a_ttl_in_a_users_own_file(run, empty_db):
    Path("in.json").write_text(json.dumps([{"key": "k", "value": 1, "ttl": 500}]))
    run("import", "in.json", "--table", "kv")
    assert ttls(empty_db) == {"k": 500}
    assert "UNIQUE" in run("import", "in.json", "--table", "kv", status=1)
    Path("in.json").write_text(json.dumps([{"key": "j", "value": 1, "ttl": "500"}]))
    assert "numbers of seconds. Nothing was" in run("import", "in.json", "--table", "kv", status=1)
