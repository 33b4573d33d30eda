"""What `.schema` prints, and dumps of an export, piped to the shell of an empty cluster."""

import sqlite3
import time
from contextlib import closing
from types import SimpleNamespace

import pytest
from sqlite_dumps import iterdump, program

from quorlite.cli.transfer import lifetimes

SCHEMA = """\
CREATE TABLE counted (id INTEGER PRIMARY KEY AUTOINCREMENT, note TEXT);
CREATE TABLE kv (key TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID;
CREATE TABLE "odd (*/" ("a*/b" TEXT, Id INT, PRIMARY KEY (id)) WITH (shard_key = 'a*/b');
CREATE TABLE places (code TEXT PRIMARY KEY) WITHOUT ROWID WITH (replicas = 'all');
CREATE TABLE sales (sale INT, line INT, PRIMARY KEY (SALE, line)) WITH (shard_key = 'sale');
CREATE INDEX by_line ON sales (line);
CREATE VIEW above AS SELECT * FROM "by sale";
CREATE MATERIALIZED VIEW "by sale" AS SELECT sale, count(*) AS n FROM sales GROUP BY sale;
CREATE INDEX by_n ON "by sale" (n);
"""
ROWS = """
INSERT INTO sales VALUES (1, 1), (1, 2), (2, 1);
INSERT INTO counted (note) VALUES ('a;' || char(13, 10) || 'select''s');
"""


@pytest.fixture
def exported_keys(run, empty_db, start_afresh, monkeypatch):
    """Exports three keys, empties the cluster, and lets 1,000 seconds pass."""
    empty_db.put("lasting", "it's\n")
    empty_db.put("to\nken", 1, ttl=400)
    empty_db.put("count", [1.5], ttl=5000)

    def export():
        run("export", "out.db")
        start_afresh()
        later = time.time() + 1000
        monkeypatch.setattr(lifetimes, "time", SimpleNamespace(time=lambda: later))

    return export


def keys_in(db):
    return {item.key: (item.value, item.ttl and round(item.ttl, -2)) for item in db.scan()}


def test_the_schema_loads_with_its_placement(pipe):
    pipe(SCHEMA)
    assert pipe(".schema") == SCHEMA


def test_the_schema_says_whose_placement_it_cannot_know(pipe):
    shown = pipe("BEGIN; CREATE TABLE t (a, b) WITH (shard_key = 'a');\n.schema t\nROLLBACK;")
    assert shown.startswith("-- Any WITH (...) of this table is shown once it is committed.\n")


@pytest.mark.parametrize("dump", [iterdump, program, None])
def test_an_export_keeps_placement_and_views(pipe, run, stored, start_afresh, dump):
    pipe(SCHEMA + ROWS)
    run("export", "out.db")
    start_afresh()
    pipe(dump("out.db")) if dump else run("import", "out.db")
    assert pipe(".schema") == SCHEMA
    pipe("DELETE FROM sales WHERE sale = 2")
    assert stored("SELECT * FROM above") == "[[1, 2]]"
    assert stored("SELECT note FROM counted") == repr([["a;\r\nselect's"]])


def test_placement_is_adapted_to_the_cluster(pipe):
    comment = '/* Quorlite placement: {"shard_key": [], "replicas": 2, "nodes": ["a", "b"]} */'
    assert '"t" had 2 replicas' in pipe(f"CREATE TABLE t ({comment}x);")
    assert "is damaged" in pipe(f"CREATE TABLE u ({comment.replace('2', '[]')}x);", status=1)


@pytest.mark.parametrize("options", [[], ["--autocommit"]])
@pytest.mark.parametrize("dump", [iterdump, program])
def test_keys_get_their_deadlines(pipe, empty_db, stored, exported_keys, dump, options):
    exported_keys()
    watch = empty_db.watch("to")
    assert "Left out 1 key that had expired" in pipe(dump("out.db"), *options)
    assert keys_in(empty_db) == {"lasting": ("it's\n", None), "count": ([1.5], 4000)}
    assert watch.poll() is None
    assert stored("SELECT name FROM sqlite_master WHERE name NOT GLOB 'sqlite_*'") == "[]"


def test_an_exports_schema_leaves_no_table_of_ttls(pipe, exported_keys):
    pipe(SCHEMA)
    tables = pipe(".tables")
    exported_keys()
    pipe(program("out.db", ".schema"))
    assert pipe(".tables") == tables


def test_a_users_table_is_not_taken_for_the_ttls(pipe, empty_db, stored, exported_keys):
    pipe(lifetimes.table_definition("quorlite_ttl"))
    pipe("INSERT INTO quorlite_ttl VALUES ('lasting', 1, 1); CREATE INDEX i ON quorlite_ttl (ttl);")
    exported_keys()
    assert pipe(iterdump("out.db"), "--ttl-from-now") == ""
    assert [ttl for _, ttl in keys_in(empty_db).values()] == [5000, None, 400]
    assert stored("SELECT * FROM quorlite_ttl") == "[['lasting', 1.0, 1.0]]"
    assert pipe(".tables") == "kv\nquorlite_ttl\n"


@pytest.mark.parametrize("options", [[], ["--autocommit"]])
def test_a_dump_that_breaks_off_makes_no_key_permanent(pipe, empty_db, exported_keys, options):
    exported_keys()
    cut = iterdump("out.db").partition("CREATE TABLE quorlite_ttl")[0]
    assert "without a COMMIT" in pipe(cut, *options, status=1)
    pipe(cut + "ROLLBACK; -- due to errors", *options, status=len(options))
    assert keys_in(empty_db) == {}


def test_a_dump_replaces_no_key(pipe, empty_db, exported_keys):
    exported_keys()
    empty_db.put("count", 7)
    assert "UNIQUE" in pipe(iterdump("out.db"), status=1)
    assert keys_in(empty_db) == {"count": (7, None)}


def test_a_script_sees_the_keys_that_it_has_written(pipe):
    script = f"""{SCHEMA.splitlines()[1]} CREATE TABLE t (n);
        INSERT INTO kv VALUES ('a', '1'); INSERT INTO t VALUES ((SELECT count(*) FROM kv));
        SELECT n FROM t;"""
    assert pipe(script, "--format", "csv") == "n\n1\n"


def test_a_dump_of_a_backup_is_sent_to_restore(pipe, run, empty_db, start_afresh):
    empty_db.put("token", 1, ttl=400)
    run("backup", "out.db")
    start_afresh()
    assert "`quorlite restore`" in pipe(iterdump("out.db"), status=1)
    assert keys_in(empty_db) == {}


@pytest.mark.parametrize("options", [[], pytest.param(["--autocommit"], marks=pytest.mark.long)])
@pytest.mark.parametrize("dump", [iterdump, program])
def test_a_dump_keeps_its_orphans_and_names_them(pipe, stored, dump, options):
    with closing(sqlite3.connect("app.db")) as file:
        file.executescript("""
            CREATE TABLE p (id INTEGER PRIMARY KEY); INSERT INTO p VALUES (1);
            CREATE TABLE c (p REFERENCES p ON DELETE SET NULL); INSERT INTO c VALUES (1), (2);
        """)
    assert pipe(dump("app.db"), *options).splitlines() == [
        "Kept as they are: 1 orphan in c with no parent in p (rowid 2).",
        "This will now run: ON DELETE SET NULL, from p to c (p).",
    ]
    assert stored("SELECT * FROM c ORDER BY 1") == "[[1], [2]]"


@pytest.mark.parametrize(
    "rest", ["INSERT INTO c VALUES (1, 5);", 'COMMIT; INSERT INTO "c" VALUES(1, 5);']
)
def test_a_script_that_is_no_dump_obeys_foreign_keys(pipe, rest):
    script = """BEGIN TRANSACTION; CREATE TABLE c (id INTEGER PRIMARY KEY, p REFERENCES c);
        INSERT INTO "c" VALUES(0, 0);"""
    assert "FOREIGN KEY constraint failed" in pipe(script + rest, status=1)


def test_rows_after_a_trigger_fire_it_though_the_script_looks_like_a_dump(pipe, stored):
    pipe("""
        CREATE TABLE 'own_data'(a); CREATE TABLE t (a);
        CREATE TRIGGER copy AFTER INSERT ON t BEGIN INSERT INTO own_data VALUES (new.a); END;
        INSERT INTO t VALUES (1);
    """)
    assert stored("SELECT * FROM own_data") == "[[1]]"
