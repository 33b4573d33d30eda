"""Whatever a cluster holds can be backed up and restored, though SQLite would not take it."""

import os
import time
from contextlib import closing
from pathlib import Path

import pytest
from release_fixtures import FIXTURES, TABLES_WITH_MISSING_PARTS

from quorlite.cli.backup.reader import open_backup
from quorlite.cli.backup.writer import BackupSource, write_backup
from quorlite.cli.common.progress import progress_bars
from quorlite.cli.transfer.backup_calls import BackupCalls
from quorlite.nodes.sqlite import DISABLED, connect
from quorlite.protocol.answers.bulk import Manifest, TableFacts

KV = "CREATE TABLE kv (key TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID"
ODD_VALUES = [b"\0\xff", b"", 4.0, 1e16, 0.1 + 0.2, float("-inf"), -(2**63), "4", "a\0é", None]
# The definitions of a table t with the columns id and v, its values, and how many are set aside.
CASES = {
    "check": (["CREATE TABLE t (id INTEGER PRIMARY KEY, v CHECK (id = 1))"], [0, *ODD_VALUES], 10),
    "not-null": (
        ["CREATE TABLE t (id INTEGER PRIMARY KEY, v NOT NULL ON CONFLICT REPLACE DEFAULT 0)"],
        [1, None],
        1,
    ),
    "strict": (["CREATE TABLE t (id INTEGER PRIMARY KEY, v BLOB) STRICT"], ["", b""], 1),
    "unique": (
        ["CREATE TABLE t (id INTEGER PRIMARY KEY AUTOINCREMENT, v UNIQUE ON CONFLICT REPLACE)"],
        [1, 2, 1, 1],
        2,
    ),
    "generated": (
        ["CREATE TABLE t (id INTEGER PRIMARY KEY, v, a AS (v ->> 'a'))"],
        ["{}", "oops"],
        1,
    ),
    "indexes": (
        [
            "CREATE TABLE t (id INTEGER PRIMARY KEY, v)",
            "CREATE INDEX [failing one] ON t (v ->> 'a')",
            'CREATE UNIQUE INDEX "colliding ""one""" ON T (v)',
            "CREATE INDEX disabled ON t (quorlite_disabled('slug(v)', v))",
            "CREATE INDEX unordered ON t (v COLLATE backwards)",
            "CREATE INDEX sound ON t (v)",
        ],
        ["{}", "oops", "oops"],
        0,
    ),
    "disabled-check": (
        ["CREATE TABLE t (id INTEGER PRIMARY KEY, v CHECK (quorlite_disabled('slug(v)', v)))"],
        [1, 2],
        2,
    ),
    "disabled-collation": (
        ["CREATE TABLE t (id INTEGER PRIMARY KEY, v COLLATE quorlite_disabled, UNIQUE (v, id))"],
        ["a", "b", "c"],
        2,
    ),
    "missing-function": (
        ["CREATE TABLE t (id INTEGER PRIMARY KEY AUTOINCREMENT, v CHECK (slug(v)))"],
        [1, 2],
        2,
    ),
}


def facts(name, columns, **others):
    usual = {"rowid": None, "autoincrement": False, "shard_key": [], "replicas": None, "nodes": []}
    return TableFacts(name=name, columns=columns, highest_id=0, **usual | others)


def back_up(definitions, rows, *other_tables, **options):
    """Write out.db as if a cluster held these rows in t, and give the notices."""
    counted = "AUTOINCREMENT" in definitions[0]
    t = facts("t", ["id", "v"], rowid="id", autoincrement=counted, **options)
    tables = [facts("kv", ["key", "value"]), t, *other_tables]
    manifest = Manifest(cluster="c", version=1, definitions=[KV, *definitions], tables=tables)
    source = BackupSource(
        manifest, lambda table, _: iter([rows if table.name == "t" else []]), 1, 0
    )
    count, notices = write_backup(source, Path("out.db"), progress_bars())
    assert count == len(rows)
    return notices


def ask(query):
    with closing(connect(Path("out.db"))) as file:
        # PRAGMA integrity_check compares the entries of indexes.
        file.create_collation(DISABLED, lambda one, other: (one > other) - (one < other))
        return file.execute(query).fetchall()


def held_in(db, table):
    pages = BackupCalls(db).pages(db.sql("SELECT 1").version, table)
    return sorted((tuple(row) for page in pages for row in page), key=repr)


@pytest.mark.parametrize(("definitions", "values", "aside"), CASES.values(), ids=CASES)
def test_every_row_is_kept_exactly(run, empty_db, definitions, values, aside):
    rows = list(enumerate(values, 1))
    notices = back_up(definitions, rows)
    assert ask("PRAGMA integrity_check") == [("ok",)]
    assert ask("SELECT count(*) FROM quorlite_backup_aside WHERE type = 'row'") == [(aside,)]
    assert any(f"restore: {aside} row" in notice for notice in notices) == bool(aside)
    with open_backup(Path("out.db")) as backup:
        assert backup.verify(lambda _: None) == len(rows)
        assert sorted(d.sql for d in backup.definitions()) == sorted(definitions)
        assert repr(sorted(backup.rows(backup.facts.tables[1]))) == repr(rows)
        assert backup.facts.tables[1].highest_id == len(rows)

    assert f"Restored {len(rows)} rows" in run("restore", "out.db")
    assert repr(held_in(empty_db, "t")) == repr(sorted(rows, key=repr))
    made = empty_db.sql("SELECT count(*) FROM sqlite_master WHERE tbl_name = 't' AND sql NOTNULL")
    assert made.rows == [[len(definitions)]]


def test_no_index_is_made_last_beside_one_that_was_set_aside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table, failing, *_, sound = CASES["indexes"][0]
    back_up([table, failing, sound], [(1, "oops")])
    with open_backup(Path("out.db")) as backup:
        assert backup.plain_indexes(backup.facts.tables[1], 1) == []


def test_rows_that_share_a_primary_key_are_restored(run, empty_db):
    rows = [(1, "ann"), (1, "bob")]
    back_up(
        ["CREATE TABLE t (id INTEGER PRIMARY KEY ON CONFLICT IGNORE, v)"], rows, shard_key=["v"]
    )
    assert ask("SELECT name, reason, content ->> 'v' FROM quorlite_backup_aside") == [
        ("t", "UNIQUE constraint failed: t.id", "bob")
    ]
    run("restore", "out.db")
    assert held_in(empty_db, "t") == rows
    assert 'The table "t" has a row' in run("export", "copy.db", status=1)


def test_an_export_skips_no_row_that_shares_a_key(run):
    rows = [(1, "ann"), (2, "ann"), (2, "bob")]
    back_up(["CREATE TABLE t (id INTEGER PRIMARY KEY, v)"], rows, shard_key=["v"])
    run("restore", "out.db")
    assert f"Exported {len(rows)} rows" in run("export", "t.csv", "--table", "t")
    assert f"Exported {len(rows)} rows" in run("export", "t.csv", "--query", "SELECT * FROM t")


def test_a_definition_cannot_bring_a_second_statement(run, empty_db, stored):
    [notice] = back_up([CASES["strict"][0][0], "CREATE VIEW v AS SELECT 1; DROP TABLE t"], [])
    assert "more than one statement" in notice
    assert ask("SELECT name FROM sqlite_master WHERE name IN ('t', 'v')") == [("t",)]
    assert 'The definition of "v" was refused' in run("restore", "out.db", status=1)
    assert stored("SELECT name FROM sqlite_master WHERE name IN ('t', 'v')") == "[['t']]"


def test_the_checksum_covers_what_is_set_aside(run):
    definitions, values, _ = CASES["unique"]
    back_up(definitions, list(enumerate(values, 1)))
    ask("UPDATE quorlite_backup_aside SET content = json_set(content, '$.v', 1.0)")
    assert "match its checksum" in run("restore", "out.db", status=1)


def test_an_import_names_what_is_set_aside(run, stored):
    definitions, values, _ = CASES["unique"]
    back_up([*definitions, "CREATE INDEX i ON t (v ->> '$x')"], list(enumerate(values, 1)))
    named = ['2 rows of "t" (UNIQUE constraint failed: t.v)', 'the index "i"']
    refusal = run("import", "out.db", status=1)
    assert all(what in refusal for what in (*named, "`quorlite restore`", "Nothing was written"))
    output = run("import", "out.db", "--skip-unsupported")
    assert all(f"Leaving out {what}" in output for what in named)
    assert stored("SELECT * FROM t") == "[[1, 1], [2, 2]]"


def test_a_materialized_view_that_cannot_be_worked_out_becomes_a_view(run, stored):
    view = "VIEW m AS SELECT v ->> 'a' AS a, count(*) AS n FROM t GROUP BY a"
    definitions = [
        "CREATE TABLE t (id INTEGER PRIMARY KEY, v)",
        f'CREATE TABLE "m" (\n-- CREATE MATERIALIZED {view}\na, n, PRIMARY KEY (a))',
        "CREATE INDEX by_n ON M (n)",
    ]
    disabled = facts("m", ["a", "n"], disabled="malformed JSON")
    [notice] = back_up(definitions, [(1, "oops")], disabled)
    assert '"m" cannot be worked out (malformed JSON)' in notice
    assert '"m" is now an ordinary view' in run("restore", "out.db")
    assert stored("SELECT sql FROM sqlite_master WHERE tbl_name = 'm'") == repr(
        [[f"CREATE {view}"]]
    )


@pytest.mark.long
def test_a_row_whose_check_has_expired_is_backed_up_and_not_exported(run, empty_db):
    empty_db.sql("CREATE TABLE quorlite_backup_aside (expires CHECK (expires > CURRENT_TIMESTAMP))")
    empty_db.sql("INSERT INTO quorlite_backup_aside VALUES (datetime('now', '+2 seconds'))")
    time.sleep(2)
    refusal = run("export", "copy.db", status=1)
    assert all(
        what in refusal for what in ('"quorlite_backup_aside"', "CHECK", "`quorlite backup`")
    )
    assert os.listdir() == []
    output = run("backup", "out.db")
    assert "Kept in quorlite_backup__aside, for the restore: 1 row of" in output
    assert "Backed up 1 row" in output


def test_a_format_2_backup_with_expired_rows(run, stored):
    file = str(FIXTURES / "backup-2-sqlite-3.40.db")
    assert "Restored 11 rows" in run("restore", file)
    assert stored("SELECT id, tok FROM s ORDER BY id") == "[[1, 'a'], [2, 'b'], [3, 'c']]"
    assert stored("SELECT id FROM offers ORDER BY id") == "[[1], [2], [3]]"
    assert stored("SELECT * FROM by_price ORDER BY 1") == "[[2.67, 1], [5.0, 1]]"
    assert "has a row that SQLite will not take" in run("export", "copy.db", status=1)
    stored("DELETE FROM s")
    stored("DELETE FROM owned")
    assert 'cannot make the index "one_offer" of "offers"' in run("export", "copy.db", status=1)
    stored("DELETE FROM offers WHERE id = 2")
    assert "Exported 6 rows" in run("export", "copy.db")


def test_a_format_2_backup_that_names_missing_functions(run, stored):
    file = str(FIXTURES / "backup-2-sqlite-icu.db")
    refusal = run("import", file, status=1)
    assert 'the table "by_name"' in refusal and "`quorlite restore`" in refusal
    assert "Restored 18 rows" in run("restore", file)
    for table in TABLES_WITH_MISSING_PARTS:
        assert stored(f"SELECT id, name FROM {table} ORDER BY id") == (
            "[[1, 'Ann Lee'], [2, 'Bo Ek']]"
        )
    assert '"by_name" cannot be worked out' in run("export", "copy.db", status=1)
    assert stored("SELECT tag FROM with_default") == "[['no-tag'], ['no-tag']]"
    assert stored("SELECT id FROM users WHERE lower(email) = lower('Émile@x.fr')") == "[[1]]"
