import csv
import json
import math
import os
from pathlib import Path

import pytest

import quorlite

FORMATS = ["csv", "tsv", "json", "jsonl"]
FORMULAS = ["=1+1", "+1", "-5", "@a", "\t=a", " =a", "\r"]
TEXTS = [*FORMULAS, "'=a", "''-", "'a", "", " ", None, 'a,"b";\r\n|', "x'00'", "Infinity", "é\0😀"]


@pytest.mark.parametrize("file_format", FORMATS)
def test_a_table_imports_back_the_same(run, empty_db, stored, file_format):
    empty_db.sql('CREATE TABLE t (n INT, "=a;b" TEXT, digits TEXT, r REAL, b BLOB)')
    reals, blobs = [4.0, -1e-7, 1e22, 0.1 + 0.2, -math.inf, None], [b"", b"\0\xff", None]
    for n, text in enumerate(TEXTS):
        row = [2**63 - 1 - n, text, str(n), reals[n % 6], blobs[n % 3]]
        empty_db.sql("INSERT INTO t VALUES (?, ?, ?, ?, ?)", row)
    assert f"Exported {len(TEXTS)} rows" in run("export", f"t.{file_format}", "--table", "t")
    run("import", f"t.{file_format}", "--table", "back")
    query = 'SELECT n, "=a;b", digits, r, b FROM {} ORDER BY n'
    assert stored(query.format("back")) == stored(query.format("t"))


@pytest.mark.parametrize("file_format", ["csv", "json"])
def test_keys_import_back_the_same(run, empty_db, file_format):
    values = ['"text"', "null", "-4.10", '{"$base64":"AA=="}', '{"n":[1e999]}', '""']
    for number, value in enumerate(values):
        empty_db.put(f"a/{number}", quorlite.RawJSON(value))
    empty_db.put("b", 1)
    run("export", f"keys.{file_format}", "--prefix", "a/")
    empty_db.delete_range("")
    run("import", f"keys.{file_format}", "--table", "kv")
    assert [item.json for item in empty_db.scan()] == values


def test_no_text_reaches_a_spreadsheet_as_a_formula(run):
    literals = ", ".join(f"'{text}'" for text in FORMULAS)
    run("export", "out.csv", "--query", f'SELECT -5 AS "=n", {literals}')
    with open("out.csv", newline="") as file:
        header, row = csv.reader(file)
    assert header[0] == "'=n"
    assert row == ["-5", *("'" + text for text in FORMULAS)]


def test_csv_rows_that_resemble_no_row(run, empty_db, stored):
    empty_db.sql("CREATE TABLE t (a TEXT)")
    run("export", "none.csv", "--table", "t")
    run("import", "none.csv", "--table", "back")
    empty_db.sql("INSERT INTO t VALUES ('a'), (''), (' '), (NULL)")
    assert "skip 1 row of nothing but NULL" in run("export", "some.csv", "--table", "t")
    run("import", "some.csv", "--table", "back")
    assert stored("SELECT a FROM back ORDER BY a") == repr([[""], [" "], ["a"]])


def fill(db, definition, padding="''"):
    db.sql(f"CREATE TABLE t {definition}")
    db.sql(
        "WITH RECURSIVE s(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM s WHERE n < 199) "
        f"INSERT INTO t SELECT char(65 + n % 2 * 32 + n % 3), n, {padding} FROM s"
    )


def exported(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


@pytest.mark.parametrize(
    "definition",
    [
        "(a, n INTEGER PRIMARY KEY, pad)",
        "(a, n, pad)",
        "(a COLLATE NOCASE, n, pad, PRIMARY KEY (a COLLATE BINARY, n DESC)) WITHOUT ROWID",
    ],
)
def test_a_table_past_the_limit_on_results_is_whole(run, empty_db, definition):
    fill(empty_db, definition, padding="iif(n > 190, hex(zeroblob(20000)), '')")
    run("export", "t.jsonl", "--table", "t")
    assert sorted(row["n"] for row in exported("t.jsonl")) == list(range(200))


def test_a_query_past_the_limit_on_results_keeps_its_order(run, empty_db):
    fill(empty_db, "(a, n, pad)", padding="hex(zeroblob(1000))")
    run("export", "q.jsonl", "--query", "SELECT *, n FROM t ORDER BY a DESC, 2 LIMIT 190; -- why")
    expected = empty_db.sql("SELECT a, n FROM t ORDER BY a DESC, n LIMIT 190").rows
    assert [[row["a"], row["n:1"]] for row in exported("q.jsonl")] == expected
    empty_db.sql("CREATE VIEW shuffled AS SELECT * FROM t ORDER BY random()")
    run("export", "q.jsonl", "--table", "shuffled")
    assert sorted(row["n"] for row in exported("q.jsonl")) == list(range(200))


@pytest.mark.parametrize(
    "definition, order",
    [
        ("(a, n INTEGER PRIMARY KEY, pad)", "n"),
        ("(a, n, pad)", "rowid"),
        ("(a, n, pad, PRIMARY KEY (a COLLATE NOCASE, n))", "a COLLATE NOCASE, n"),
    ],
)
def test_a_table_comes_in_the_order_of_its_key(run, empty_db, definition, order):
    fill(empty_db, definition)
    run("export", "t.jsonl", "--table", "t")
    expected = empty_db.sql(f"SELECT n FROM t ORDER BY {order}").rows
    assert [[row["n"]] for row in exported("t.jsonl")] == expected


@pytest.mark.parametrize("mode, other_lines", [("table", 2), ("csv", 1), ("json", 0)])
def test_the_shell_prints_a_result_past_the_limit_too(run, empty_db, mode, other_lines):
    fill(empty_db, "(a, n, pad)", padding="hex(zeroblob(1000))")
    printed = run("shell", "-c", f".mode {mode}\nSELECT * FROM t;")
    assert len(printed.splitlines()) == 200 + other_lines
    assert mode != "json" or len(json.loads(printed)) == 200


@pytest.mark.parametrize(
    "options, status, message",
    [
        (["--table", "absent"], 1, 'no table or view "absent"'),
        (["--query", "DELETE FROM kv"], 1, "must be a SELECT"),
        (["--table", "t", "--prefix", ""], 2, "Give one of"),
        ([], 2, "Give one of"),
    ],
)
def test_a_failed_export_leaves_the_old_file(run, options, status, message):
    Path("out.csv").write_text("old")
    assert message in run("export", "out.csv", *options, status=status)
    assert os.listdir() == ["out.csv"]
    assert Path("out.csv").read_text() == "old"


def test_a_view_to_standard_output(cli, empty_db):
    empty_db.sql("CREATE VIEW v AS SELECT 1 AS a, 'é' AS b")
    assert cli.succeeds("export", "-", "--format", "csv", "--table", "V") == "a,b\n1,é\n"


@pytest.mark.parametrize("file_format, text", [("tsv", "a\n2\tb\n3\tc"), ("csv", "a\n2,b\n3,c")])
def test_text_that_resembles_rows_imports_back(run, stored, file_format, text):
    run("export", f"t.{file_format}", "--query", f"SELECT 1 AS id, '{text}' AS note")
    run("import", f"t.{file_format}", "--table", "back")
    assert stored("SELECT * FROM back") == repr([[1, text]])
