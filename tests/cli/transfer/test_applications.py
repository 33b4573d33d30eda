"""Applications' databases come in and go out with their triggers, foreign keys and versions."""

import sqlite3
from contextlib import closing
from itertools import product
from pathlib import Path

import pytest
from application_schemas import APPLICATIONS, CHAT_LOG, LIBRARY, TRADERS
from sqlite_dumps import iterdump, program

import quorlite
from quorlite.cli.transfer.backup_calls import BackupCalls
from quorlite.nodes.sqlite import connect

HEADER = "SELECT * FROM pragma_user_version, pragma_application_id"


def make(script, name="app.db"):
    with closing(connect(Path(name))) as file:
        file.create_collation("mine", lambda a, b: (a < b) - (a > b))
        file.create_scalar_function("mine", lambda value: value, 1, deterministic=True)
        file.pragma("recursive_triggers", False)
        file.execute(script).fetchall()
    return name


def contents(name, writes=""):
    """Make some writes in SQLite, and give the rows of its ordinary and virtual tables by query."""
    make(f"PRAGMA foreign_keys = ON; {writes}", name)
    with closing(connect(Path(name))) as file:
        listed = file.execute(
            "SELECT name FROM pragma_table_list WHERE name NOT GLOB 'sqlite_*' "
            "AND type IN ('table', 'virtual')"
        )
        queries = [f'SELECT * FROM "{table}" ORDER BY rowid' for (table,) in listed.fetchall()]
        return {query: repr(list(map(list, file.execute(query)))) for query in [*queries, HEADER]}


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("name", "way"),
    [
        case if case in [("rentals", "file"), ("chat log", "iterdump")] else long(*case)
        for case in product(APPLICATIONS, ["file", "script", "dump", "vacuumed", "iterdump"])
    ],
)
def test_an_application_goes_on_as_in_sqlite(run, pipe, stored, name, way):
    script, writes = APPLICATIONS[name]
    make(script + "VACUUM;" * (way == "vacuumed"))
    if way == "file":
        run("import", "app.db", "--skip-unsupported")
    else:
        pipe({"script": lambda _: script, "iterdump": iterdump}.get(way, program)("app.db"))
    for step in ("", writes):
        pipe(step)
        expected = contents("app.db", step)
        # Neither kind of dump has the header's values.
        if way not in ("file", "script"):
            del expected[HEADER]
        assert {query: stored(query) for query in expected} == expected
    assert stored("SELECT name FROM sqlite_master WHERE name GLOB '*_data'") == "[]"


@pytest.mark.parametrize("way", ["backup", *map(long, ["export", "backup as a file", "schema"])])
def test_triggers_and_versions_go_out_and_come_back(run, pipe, stored, start_afresh, way):
    script = """
        CREATE TABLE t (a); CREATE TABLE log (line); CREATE VIEW v AS SELECT * FROM t;
        CREATE TRIGGER t AFTER INSERT ON t BEGIN INSERT INTO log VALUES ('older'); END;
        CREATE TRIGGER kv AFTER INSERT ON main.t BEGIN INSERT INTO log SELECT count(*) FROM kv; END;
        CREATE TRIGGER quorlite_backup INSTEAD OF INSERT ON v BEGIN INSERT INTO t VALUES (1); END;
        PRAGMA user_version = 3; PRAGMA application_id = 99;
    """
    pipe(script + "INSERT INTO v VALUES (1);")
    schema = pipe(".schema")
    if way != "schema":
        run(way.split()[0], "out.db")
        with closing(sqlite3.connect("out.db")) as file:
            assert file.execute(HEADER).fetchall() == [(3, 99)]
            assert file.execute("SELECT * FROM log").fetchall() == [(0,), ("older",)]
    start_afresh()
    if way == "schema":
        pipe(schema + "INSERT INTO v VALUES (1);")
    else:
        run("restore" if way == "backup" else "import", "out.db")
    pipe("INSERT INTO v VALUES (1);")
    assert stored("SELECT * FROM log ORDER BY rowid") == repr([[0], ["older"]] * 2)
    assert (stored(HEADER), pipe(".schema")) == ("[[3, 99]]", schema)


def test_full_text_search_is_the_one_thing_left_out(run, empty_db):
    make(LIBRARY[0])
    refusal = run("import", "app.db", status=1)
    assert '"remarks_fts" (fts5)' in refusal
    assert "trigger" not in refusal
    output = run("import", "app.db", "--skip-unsupported")
    assert output.count("Leaving out") == 1
    assert 'The trigger "remark_out" now keeps an ordinary table up to date' in output
    assert 'fires the trigger "work_in" will fail (no such function: title_sort)' in output
    assert 'Reading the view "shelf" will fail (no such function: title_sort)' in output
    assert 'INSERT on "works" that gives no "tag" will fail' in output
    assert output.count("will fail") == 3
    with pytest.raises(quorlite.SqlError, match="title_sort"):
        empty_db.sql("INSERT INTO works (title, tag) VALUES ('x', 'y')")
    assert "DEFAULT (uuid4())" in str(empty_db.sql("SELECT sql FROM sqlite_master").rows)


def test_rowids_still_tie_rows_to_their_text(run, empty_db, stored):
    make(CHAT_LOG[0] + "UPDATE replies SET rowid = 5000 WHERE id = 'z'")
    run("import", "app.db", "--skip-unsupported")
    assert empty_db.sql("INSERT INTO replies VALUES ('a', 't', 'last')").last_insert_id > 5000
    joined = "SELECT r.id, f.said FROM replies r JOIN replies_fts f ON f.rowid = r.rowid ORDER BY 1"
    assert stored(joined) == repr([["a", "last"], ["x", "third"], ["y", "second"], ["z", "first"]])


def test_what_needs_the_programs_collation_is_disabled_and_keeps_its_rows(run, stored):
    make("""
        CREATE TABLE t (a COLLATE mine UNIQUE, b CHECK (mine(b) > 0));
        CREATE INDEX i ON t (mine(b)); INSERT INTO t VALUES ('x', 1), ('y', 2);
    """)
    output = run("import", "app.db")
    for part in ("collation of the column a", "CHECK constraint of t", "index i of t"):
        assert part in output
    assert stored("SELECT * FROM t ORDER BY b") == "[['x', 1], ['y', 2]]"


@pytest.mark.long
def test_orphans_are_kept_and_named_and_outlast_a_backup(run, empty_db, stored, start_afresh):
    make(
        TRADERS[0]
        + """
        PRAGMA foreign_keys = off; INSERT INTO [Sale Lines] VALUES (8, 1), (9, 1);
        CREATE TABLE lost (a REFERENCES nowhere); CREATE TABLE odd (a REFERENCES Sales (After));
    """
    )
    output = run("import", "app.db")
    orphans = "2 orphans in Sale Lines with no parent in Sales (rowid 3, 4)"
    assert orphans in output
    assert "This will now run: ON DELETE CASCADE, from Sales to Sale Lines (sale)." in output
    assert '"lost" will fail while foreign keys are enforced, until there is a table' in output
    assert '"odd" will fail while foreign keys are enforced (foreign key mismatch' in output
    run("backup", "out.db")
    start_afresh()
    run("cluster", "set", "foreign_keys", "off")
    run("restore", "out.db")
    assert empty_db.status()["foreign_keys"] is True
    assert stored("SELECT Sale FROM [Sale Lines] ORDER BY 1") == "[[1], [2], [8], [9]]"
    with pytest.raises(quorlite.ConstraintViolation, match="on already") as refusal:
        run("cluster", "set", "foreign_keys", "on")
    assert orphans in str(refusal.value)


def test_a_backup_keeps_foreign_keys_off(run, empty_db, start_afresh):
    run("cluster", "set", "foreign_keys", "off")
    assert "This will run once foreign keys are on" in run("import", make(TRADERS[0]))
    run("backup", "out.db")
    start_afresh()
    assert "Foreign keys are off" not in run("status")
    assert "Foreign keys are off" in run("restore", "out.db")
    assert "`quorlite cluster set foreign_keys on`" in run("status")
    assert "will now run: ON DELETE CASCADE" in run("cluster", "set", "foreign_keys", "on")


def test_a_restore_that_fails_at_any_step_fires_nothing(run, stored, start_afresh, monkeypatch):
    run("import", make(APPLICATIONS["rentals"][0] + "PRAGMA user_version = 4"))
    run("backup", "out.db")
    start_afresh()
    commit, calls = BackupCalls.commit, []

    def every_other(self, statements):
        calls.append(statements)
        if len(calls) % 2:
            raise quorlite.Unavailable("No majority.")
        commit(self, statements)

    monkeypatch.setattr(BackupCalls, "commit", every_other)
    for _ in range(3):
        run("restore", "out.db", status=1)
    run("restore", "out.db")
    expected = contents("app.db")
    assert {query: stored(query) for query in expected} == expected


def test_an_import_says_which_version_it_replaces(run, empty_db, stored):
    empty_db.sql("PRAGMA user_version = 2")
    run("import", make("CREATE TABLE a (x)", "a.db"))
    output = run("import", make("CREATE TABLE b (x); PRAGMA user_version = 5", "b.db"))
    assert "user_version was 2, and is now the file's 5" in output
    assert stored(HEADER) == "[[5, 0]]"


VIRTUAL_TABLES = """
CREATE TABLE ext_content (id INTEGER PRIMARY KEY, a);
INSERT INTO ext_content VALUES (7, 'Kept, too');
CREATE VIRTUAL TABLE ext USING fts5(a, content=ext_content, content_rowid=id);
CREATE VIRTUAL TABLE ext4 USING fts4(content="ext_content");
CREATE VIRTUAL TABLE "it's 5" USING fts5(a, "b c" UNINDEXED, prefix='2 3');
INSERT INTO "it's 5" (rowid, a, "b c") VALUES (7, 'Some; text', 1.5);
CREATE VIRTUAL TABLE three USING fts3; INSERT INTO three (docid, content) VALUES (7, '007');
CREATE VIRTUAL TABLE four USING fts4(a VARCHAR(9), tokenize=porter, languageid="lang");
INSERT INTO four (docid, a, lang) VALUES (7, 'Running', 2);
CREATE VIRTUAL TABLE none5 USING fts5(a, b, content='');
INSERT INTO none5 (rowid, a, b) VALUES (7, 'To be, or not to', 'B'), (8, '', '');
CREATE VIRTUAL TABLE none4 USING fts4(a, b, content='');
INSERT INTO none4 (docid, a, b) VALUES (7, 'Yes OR no', 'B');
CREATE VIRTUAL TABLE boxes USING rtree(id, low, high, +label);
INSERT INTO boxes VALUES (7, 1, 2.5, 'x');
CREATE VIRTUAL TABLE terms USING fts5vocab(none5, row);
CREATE TABLE 'own_data'(a); INSERT INTO own_data (rowid, a) VALUES (1, 'mine');
CREATE VIEW found AS SELECT * FROM four WHERE a MATCH 'run';
CREATE VIEW above AS SELECT * FROM found;
CREATE VIEW plain AS SELECT docid, a FROM four;
"""
HELD = {
    "ext": [[7, "Kept, too"]],
    "ext4": [[7, 7, "Kept, too"]],
    "ext_content": [[7, 7, "Kept, too"]],
    "it's 5": [[7, "Some; text", 1.5]],
    "three": [[7, "007"]],
    "four": [[7, "Running", 2]],
    "none5": [[7, "to be or not to", "b"], [8, None, None]],
    "none4": [[7, "no or yes", "b"]],
    "boxes": [[7, 7, 1.0, 2.5, "x"]],
    "own_data": [[1, "mine"]],
}


@pytest.mark.parametrize("way", ["file", "dump", long("vacuumed")])
def test_virtual_tables_keep_their_rows(run, pipe, empty_db, stored, way):
    make(VIRTUAL_TABLES + "VACUUM;" * (way == "vacuumed"))
    output = (
        run("import", "app.db", "--skip-unsupported") if way == "file" else pipe(program("app.db"))
    )
    assert all(f'"{name}"' in output for name in ("terms", "found", "above", "boxes", "none4"))
    assert set(pipe(".tables").splitlines()) == {*HELD, "kv", "plain"}
    for table, rows in HELD.items():
        assert stored(f'SELECT rowid, * FROM "{table}" ORDER BY 1') == repr(rows)
    assert stored("SELECT docid FROM plain") == "[[7]]"


def test_a_module_that_is_not_known_leaves_its_tables(run, stored):
    make("""
        CREATE TABLE v_chunks (a); INSERT INTO v_chunks VALUES (1); CREATE TABLE t (a);
        CREATE TRIGGER copy AFTER INSERT ON t BEGIN INSERT INTO v VALUES (new.a); END;
        PRAGMA writable_schema = ON;
        INSERT INTO sqlite_master
        VALUES ('table', 'v', 'v', 0, 'CREATE VIRTUAL TABLE v USING vec(a)');
    """)
    output = run("import", "app.db", "--skip-unsupported")
    assert 'Leaving out the trigger "copy" (it uses "v", which is left out)' in output
    assert stored("INSERT INTO t SELECT a FROM v_chunks RETURNING a") == "[[1]]"


def test_stored_values_that_cannot_be_computed_are_not_dropped_unasked(run, stored):
    make("CREATE TABLE t (a, b AS (mine(a)) STORED, c AS (mine(a))); INSERT INTO t VALUES (1)")
    refusal = run("import", "app.db", status=1)
    assert 'column "b" of "t"' in refusal
    assert '"c"' not in refusal
    run("import", "app.db", "--skip-unsupported")
    assert stored("SELECT a FROM t") == "[[1]]"
