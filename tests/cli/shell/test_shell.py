import json
import signal
import sqlite3
import uuid
from contextlib import closing

import pytest
from click.testing import CliRunner

import quorlite
from quorlite.cli.commands.shell import shell

# What `sqlite3 .dump` writes, in old versions and new.
DUMP = r"""PRAGMA foreign_keys=OFF;
BEGIN TRANSACTION;
CREATE TABLE {t}(id integer primary key autoincrement, v, b blob);
INSERT INTO {t} VALUES(1,replace('a;\nb','\n',char(10)),X'00ff');
INSERT INTO {t} VALUES(2,1e999,X'');
INSERT INTO {t} VALUES(3,'it''s',NULL);
ANALYZE sqlite_schema;
INSERT INTO sqlite_stat1 VALUES('{t}','{t}_v','3 1');
PRAGMA writable_schema=ON;
CREATE TABLE IF NOT EXISTS sqlite_sequence(name,seq);
DELETE FROM sqlite_sequence;
INSERT INTO sqlite_sequence VALUES('{t}',5000);
CREATE INDEX {t}_v on {t}(v);
CREATE VIEW {t}_view as select * from {t};
PRAGMA writable_schema=OFF;
COMMIT;
"""


@pytest.fixture
def run(cluster):
    """The command in this process, which saves starting one for each case."""

    def run(*arguments, stdin=None, status=0):
        result = CliRunner().invoke(
            shell, ["--url", cluster.url, *arguments], stdin, catch_exceptions=False
        )
        assert result.exit_code == status, result.output
        return result.stderr.removeprefix("Error: ").rstrip() if status else result.stdout

    return run


@pytest.fixture
def name(db):
    name = f"t{uuid.uuid4().hex[:8]}"
    yield name
    db.sql(f"DROP VIEW IF EXISTS {name}_view")
    db.sql(f"DROP TABLE IF EXISTS {name}")


@pytest.fixture
def table(db, name):
    db.sql(f"CREATE TABLE {name} (id INTEGER PRIMARY KEY)")
    return name


def ids(db, table):
    return [number for [number] in db.sql(f"SELECT id FROM {table} ORDER BY id").rows]


def inserts(table, numbers):
    return "".join(f"INSERT INTO {table} VALUES ({number});\n" for number in numbers)


def test_the_shell_is_one_connection(db, run, table):
    script = (
        f"PRAGMA recursive_triggers = ON;\nSAVEPOINT a;\n{inserts(table, [1])}SAVEPOINT b;\n"
        f"put {table} 1\n{inserts(table, [2, 3])}ROLLBACK TO b;\nRELEASE a;\n"
        "SELECT last_insert_rowid() a, total_changes() b, * FROM pragma_recursive_triggers;\n"
    )
    assert run("--format", "csv", stdin=script).splitlines()[1] == "3,3,1"
    assert (ids(db, table), db.get(table)) == ([1], None)
    assert "readonly" in run(stdin=f"PRAGMA query_only = 1;\nput {table} 1\n", status=1)
    assert "without a COMMIT" in run(stdin=f"SAVEPOINT a;\n{inserts(table, [4])}", status=1)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("table", "   n  n   s\n----  --  -------\n   1  猫  x'00'\nNULL      a,\\n\"b\"\n"),
        ("csv", 'n,n,s\n1,猫,x\'00\'\n,"","a,\n""b"""\n'),
        (
            "json",
            '[{"n":1,"n:1":"猫","s":{"$base64":"AA=="}},\n{"n":null,"n:1":"","s":"a,\\n\\"b\\""}]\n',
        ),
    ],
)
def test_formats(run, mode, expected):
    query = "SELECT 1 n, '猫' n, x'00' s UNION ALL SELECT NULL, '', 'a,\n\"b\"'"
    assert run("--format", mode, "-c", query) == expected
    assert run(stdin=f".mode {mode}\n{query};") == expected


def test_no_text_in_csv_reaches_a_spreadsheet_as_a_formula(run, prefix):
    query = "SELECT '=1+1' AS \"@a\", -5 AS n, ' -5' AS s, 'a;=1' AS t, '\uff1d1' AS u"
    shown = run("--format", "csv", "-c", query)
    assert shown == '"\'@a",n,s,t,u\n"\'=1+1",-5,"\' -5","a;=1","\'\uff1d1"\n'
    script = f".mode csv\nput ={prefix} -5\nget ={prefix}\ndelete ={prefix}"
    assert f'\n"\'={prefix}",-5,' in run(stdin=script)


def test_a_dump_loads(run, db, name):
    dump = DUMP.format(t=name)
    assert run(stdin=dump) == ""
    query = f"SELECT * FROM {name}_view ORDER BY id"
    with closing(sqlite3.connect(":memory:")) as reference:
        reference.executescript(dump)
        assert db.sql(query).rows == list(map(list, reference.execute(query)))
    assert db.sql(f"INSERT INTO {name} (v) VALUES (0)").last_insert_id > 5000
    assert run("-c", f".tables {name}%") == f"{name}\n{name}_view\n"
    assert run("-c", f".schema {name}").splitlines() == [dump.splitlines()[n] for n in (2, 12)]


def test_a_script_as_windows_saves_it(run):
    script = "\ufeff.mode csv\r\n-- a comment\r\nSELECT 'é' AS a\r\n;\r\n"
    assert run(stdin=script.encode()) == "a\né\n"


@pytest.mark.parametrize(
    ("script", "error"),
    [
        ("SELECT 1;\n SELECT 2; SELECT nope;", "line 2, column 19: no such column: nope."),
        ("\n  SELECT 1,\n   nope;", "line 3, column 4: no such column: nope."),
        ("SELECT 'open;\n", "line 1, column 8: unrecognized token"),
        ("SELECT 1; /* open\nSELECT 2;", "line 1: the comment is not closed"),
        (b"SELECT 1;\nSELECT '\xe9';", "line 2: the text is not UTF-8"),
        ("-- a\rSELECT 1;\r", "line 1: the lines end with CR alone"),
        ("SQLite format 3\0", "line 1: this is a database"),
        ("COMMIT;", "line 1: There is no transaction"),
        ("BEGIN; BEGIN;", "line 1, column 8: A transaction is already open"),
        ("BEGIN;", "The script ended without a COMMIT"),
        (".tabels", 'line 1: There is no command ".tabels"'),
        (".mode xml", 'line 1: There is no mode "xml"'),
        (".read", "line 1: Write it as: .read FILE."),
        (".read a b", "line 1: Write it as: .read FILE, with quotes"),
        (".read 'a", "line 1: No closing quotation."),
        ("put k", "line 1: Write it as: put KEY VALUE."),
        ("put k {a: 1}", "line 1: The value is not valid JSON"),
        ("get no/such/key", 'line 1: There is no key "no/such/key".'),
        (
            "INSERT INTO sqlite_schema(type,name,tbl_name,rootpage,sql)"
            "VALUES('table','f','f',0,'CREATE VIRTUAL TABLE f using unknown(x)');",
            "line 1: CREATE VIRTUAL TABLE is not supported",
        ),
    ],
)
def test_errors_name_their_place(run, script, error):
    assert run(stdin=script, status=1).startswith(error)


def test_a_batched_script_stops_exactly_at_its_first_error(run, db, table):
    error = run(stdin=inserts(table, [*range(70), 5, *range(70, 99)]), status=1)
    assert error == f"line 71: UNIQUE constraint failed: {table}.id."
    assert ids(db, table) == list(range(70))


def test_an_error_rolls_the_scripts_transaction_back(run, db, table):
    script = f"BEGIN;\n{inserts(table, [1])}COMMIT;\nBEGIN;\n{inserts(table, [2, 1])}COMMIT;"
    error = run(stdin=script, status=1)
    assert error.startswith("line 6: UNIQUE") and error.endswith("was rolled back.")
    assert ids(db, table) == [1]


@pytest.mark.long
def test_a_dump_too_large_for_a_transaction_says_how_to_load_it(run):
    dump = f"BEGIN;\nCREATE TABLE t (id INTEGER PRIMARY KEY);\n{inserts('t', range(120))}COMMIT;"
    with quorlite.local_cluster(nodes=1, limits={"transaction_rows": 100}) as small:
        assert "--autocommit" in run("--url", small.url, stdin=dump, status=1)
        run("--url", small.url, "--autocommit", stdin=dump)
        assert run("--url", small.url, "-c", "SELECT count(*) FROM t").split()[-1] == "120"


def test_key_commands_are_part_of_the_transaction(run, prefix):
    script = f"""
        put "{prefix}a b" {{"n": 1.5}};
        put {prefix}c plain words
        BEGIN;
        delete '{prefix}a b'
        scan {prefix}
        ROLLBACK;
        scan {prefix} 1
        get {prefix}c
    """
    outputs = map(json.loads, run("--format", "json", stdin=script).splitlines())
    values = [[row["value"] for row in rows] for rows in outputs]
    assert values == [["plain words"], [{"n": 1.5}], ["plain words"]]


def test_read_names_the_innermost_file(run, tmp_path):
    outer, inner = tmp_path / "outer.sql", tmp_path / "in ner.sql"
    outer.write_text(f".read '{inner}'\n")
    inner.write_text("SELECT 1;\nSELEC 2;")
    assert run("-c", f".read {outer}", status=1).startswith(f"{inner}, line 2, column 1: near")
    inner.write_text(f".read {outer}")
    assert "is already being read" in run("-c", f".read {outer}", status=1)


def test_import(run, db, table, tmp_path):
    file = tmp_path / "rows.csv"
    file.write_text("id\n1\n2\n")
    command = f".import {file} {table}"
    assert "end the transaction first" in run(stdin=f"BEGIN;\n{command}", status=1)
    run(stdin=command)
    assert ids(db, table) == [1, 2]
    assert run(stdin=f"\n{command}", status=1).startswith("line 2: ")


def test_nodes_help_and_quit(run):
    output = run(stdin=".nodes\n.help\n.quit\nSELECT nope;")
    assert "n3" in output and ".schema [PATTERN]" in output


@pytest.mark.long
def test_a_pipe_is_run_as_it_arrives_and_a_signal_ends_it(cli, db, table, wait_until):
    process = cli.spawn("shell")
    process.stdin.write(inserts(table, [1]))
    process.stdin.flush()
    wait_until(lambda: ids(db, table) == [1])
    process.send_signal(signal.SIGINT)
    assert "Stopped by SIGINT" in cli.failure_of(process, status=130)
