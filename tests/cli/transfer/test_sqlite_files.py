from contextlib import closing
from pathlib import Path

import pytest

from quorlite.cli.importer.sqlite_source import SqliteSource
from quorlite.nodes.sqlite import connect

SCHEMA = """
CREATE TABLE anything (v, n NUMERIC);
INSERT INTO anything (rowid, v, n) VALUES (-3, x'00ff', 1), (5, 4.0, 1.5), (6, '4', 'x'),
  (70, 9e999, NULL), (71, -9223372036854775808, NULL), (72, 'a' || char(0) || 'b', x'');
CREATE TABLE "the log" (id INTEGER PRIMARY KEY AUTOINCREMENT, line TEXT UNIQUE -- why
  , size AS (length(line)), loud AS (upper(line)) STORED);
INSERT INTO "the log" (id, line) VALUES (1, 'a'), (5000, 'gone');
DELETE FROM "the log" WHERE id = 5000;
CREATE TABLE pairs (a TEXT COLLATE NOCASE, b INT, PRIMARY KEY (a, b DESC)) WITHOUT ROWID;
INSERT INTO pairs VALUES ('a', 1), ('A', 2);
CREATE TABLE loose (code TEXT PRIMARY KEY, v ANY);
INSERT INTO loose VALUES ('z', 1), (NULL, 2), (NULL, 3);
CREATE TABLE hidden (rowid TEXT, v ANY) STRICT;
INSERT INTO hidden (_rowid_, rowid, v) VALUES (9, 'mine', '1');
CREATE UNIQUE INDEX positive ON pairs (b) WHERE b > 0;
CREATE VIEW outer_view AS SELECT * FROM inner_view;
CREATE VIEW inner_view AS SELECT line FROM "the log";
ANALYZE;
"""
QUERIES = [
    "SELECT rowid, * FROM anything ORDER BY 1",
    'SELECT * FROM "the log"',
    "SELECT * FROM pairs ORDER BY b",
    "SELECT * FROM loose ORDER BY v",
    "SELECT _rowid_, * FROM hidden",
    "SELECT * FROM outer_view",
    "SELECT name, sql FROM sqlite_master WHERE name NOT GLOB 'sqlite_*' AND name <> 'kv' "
    "ORDER BY 1",
]


def make(script, name="app #1?.db"):
    with closing(connect(Path(name))) as file:
        file.create_collation("mine", lambda a, b: (a < b) - (a > b))
        file.create_scalar_function("lower", lambda text, locale: text, 2, deterministic=True)
        file.execute(script).fetchall()
    return name


def ask(name, query):
    with closing(connect(Path(name))) as file:
        return repr([list(row) for row in file.execute(query)])


def test_a_database_goes_in_and_out_unchanged(run, empty_db, stored, start_afresh):
    name = make(SCHEMA)
    before = Path(name).read_bytes()
    assert "Imported 13 rows into 5 tables" in run("import", name)
    assert Path(name).read_bytes() == before
    empty_db.put("k", {"n": 1})
    run("export", "copy.db")
    assert ask("copy.db", "PRAGMA integrity_check") == "[['ok']]"
    start_afresh()
    run("import", "copy.db")
    for query in QUERIES:
        assert stored(query) == ask("copy.db", query) == ask(name, query)
    assert empty_db.get("k") == {"n": 1}
    assert empty_db.sql("INSERT INTO \"the log\" (line) VALUES ('b')").last_insert_id > 5000


def test_what_cannot_come_is_named_first(run, stored):
    name = make("""
        CREATE TABLE notes (body); INSERT INTO notes VALUES ('kept');
        CREATE TRIGGER notes AFTER INSERT ON notes BEGIN DELETE FROM kv; END;
        CREATE VIRTUAL TABLE search USING fts5(body);
        CREATE VIEW found AS SELECT * FROM search('word');
        CREATE TABLE kv (k, v);
        CREATE INDEX sorted ON kv (v);
    """)
    names = ['trigger "notes"', 'table "search"', 'view "found"', 'index "sorted"', 'table "kv"']
    refusal = run("import", name, status=1)
    assert stored("SELECT name FROM sqlite_master WHERE name NOT GLOB 'sqlite_*'") == "[]"
    output = run("import", name, "--skip-unsupported")
    assert all(what in refusal and what in output for what in names)
    assert "1 row into 2 tables" in output
    assert stored("SELECT * FROM notes") == "[['kept']]"


@pytest.mark.parametrize(
    "script, message",
    [
        ("CREATE TABLE TAKEN (a)", 'the name of the table "TAKEN". Nothing'),
        ("CREATE TABLE t (a); INSERT INTO t VALUES (CAST(x'ff' AS TEXT))", '"t" cannot be read'),
    ],
)
def test_a_database_that_cannot_be_loaded_writes_nothing(run, empty_db, script, message):
    empty_db.sql("CREATE TABLE taken (b)")
    output = run("import", make("CREATE TABLE first (a);" + script), status=1)
    assert message in output
    assert output.endswith("Nothing was written.\n")
    assert empty_db.sql("PRAGMA table_info(first)").rows == []


def test_importing_again_warns_that_the_tables_may_lack_rows(run, empty_db, stored):
    schema = "CREATE TABLE t (a)", "CREATE VIEW v AS SELECT a FROM t"
    name = make(";".join([*schema, "INSERT INTO t VALUES (1)"]))
    for statement in schema:
        empty_db.sql(statement)
    output = run("import", name, status=1)
    assert 'the table "t", and 1 other name' in output
    assert "was cut short, its tables lack rows" in output
    assert stored("SELECT * FROM t") == "[]"


def test_a_file_of_another_sqlite_imports(run, stored):
    name = make("""
        CREATE TABLE new (n DEFAULT 1_000, oid AS (1), rowid AS (2));
        INSERT INTO new (_rowid_) VALUES (7);
        CREATE INDEX in_turkish ON new (lower(n, 'tr_TR'));
        CREATE TABLE checked (a CHECK (lower(a, 'tr_TR') = a));
        CREATE VIRTUAL TABLE `some boxes` USING rtree(id, low, high);
    """)
    output = run("import", name)
    assert all(what in output for what in ("in_turkish", "checked", "some boxes"))
    assert "1 row into 3 tables" in output
    assert stored("SELECT _rowid_, n FROM new") == "[[7, 1000]]"


@pytest.mark.parametrize(
    ("joint", "message"), [("';'", "malformed database schema (t)"), ("char(0)", "NUL")]
)
def test_a_definition_cannot_bring_a_second_statement(run, stored, joint, message):
    name = make(f"""
        CREATE TABLE t (a); CREATE TABLE u (a); PRAGMA writable_schema = ON;
        UPDATE sqlite_master SET sql = sql || {joint} || 'VACUUM INTO ''made.db''' WHERE name = 't'
    """)
    assert message in run("import", name, status=1)
    assert stored("SELECT name FROM sqlite_master WHERE name IN ('t', 'u')") == "[]"
    assert not Path("made.db").exists()


def test_a_conflict_clause_drops_no_row(run):
    name = make("""
        CREATE TABLE t (a); INSERT INTO t VALUES (NULL); PRAGMA writable_schema = ON;
        UPDATE sqlite_master SET sql = 'CREATE TABLE t (a NOT NULL ON CONFLICT IGNORE)'
    """)
    assert 'table "t", row 1: the row was refused: NOT NULL' in run("import", name, status=1)


def test_rows_come_from_the_snapshot_that_the_schema_did(run, stored, monkeypatch):
    name = make("PRAGMA journal_mode = WAL; CREATE TABLE t (a); INSERT INTO t VALUES (1)")
    count = SqliteSource.count

    def changing(source, table):
        make("ALTER TABLE t RENAME a TO b; INSERT INTO t VALUES (2)")
        return count(source, table)

    monkeypatch.setattr(SqliteSource, "count", changing)
    run("import", name)
    assert (stored("SELECT a FROM t"), ask(name, "SELECT b FROM t")) == ("[[1]]", "[[1], [2]]")


def test_a_damaged_file_is_named(run):
    path = Path(make(SCHEMA))
    path.write_bytes(path.read_bytes()[:5000])
    assert "malformed. Nothing was written." in run("import", str(path), status=1)


def test_a_refused_row_is_accounted_for(run, stored):
    name = make("""
        CREATE TABLE a (v); CREATE TABLE b (v); CREATE TABLE c (v);
        INSERT INTO a VALUES (1); INSERT INTO b VALUES (1), (zeroblob(150000)), (3);
        INSERT INTO c VALUES (1);
    """)
    output = run("import", name, status=1)
    assert 'table "b", row 2: the row was refused' in output
    assert 'in full: "a". In "b", written: the first 1 row, and no others. No other' in output
    assert stored("SELECT * FROM a UNION ALL SELECT * FROM b UNION ALL SELECT * FROM c") == (
        "[[1], [1]]"
    )


def test_a_sqlite_file_is_never_replaced_nor_taken_for_text(run):
    name = make("CREATE TABLE t (a)")
    assert "exists" in run("export", name, status=1)
    assert ask(name, "SELECT name FROM sqlite_master") == "[['t']]"
    assert "imported whole" in run("import", name, "--table", "t", status=2)
