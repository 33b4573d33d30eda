import re
import signal
import tracemalloc
from pathlib import Path

import pytest

import quorlite
from quorlite.cli.common.failure import Failure
from quorlite.cli.importer.table_import import import_table
from quorlite.cli.transfer import table_writer


@pytest.fixture
def load(run):
    def write_and_import(content, *options, name="rows.csv", status=0):
        Path(name).write_bytes(content.encode())
        return run("import", name, "--table", "t", *options, status=status)

    return write_and_import


def test_csv_types_change_no_value(load, empty_db):
    columns = {
        "1 -9223372036854775808": ("INTEGER", [1, -(2**63)]),
        "3 4.10": ("REAL", [3.0, 4.1]),
        "1.5E+3 ": ("REAL", [1500.0, None]),
        "7 0042": ("TEXT", ["7", "0042"]),
        "4.10 NA": ("TEXT", ["4.10", "NA"]),
        "+1 -0": ("INTEGER", [1, 0]),
        "12E3 1": ("TEXT", ["12E3", "1"]),
        "2 9223372036854775808": ("TEXT", ["2", "9223372036854775808"]),
        "0.5 9007199254740993": ("TEXT", ["0.5", "9007199254740993"]),
        "0.5 0.12345678901234567890": ("TEXT", ["0.5", "0.12345678901234567890"]),
        "1e+999 1e-999": ("TEXT", ["1e+999", "1e-999"]),
        '"1" ""': ("TEXT", ["1", ""]),
        " ": ("TEXT", [None, None]),
    }
    rows = zip(*(cells.split(" ") for cells in columns), strict=True)
    load("\n".join(map(",".join, [[f"c{n}" for n in range(len(columns))], *rows])))
    types = [row[2] for row in empty_db.sql("PRAGMA table_info(t)").rows]
    values = map(list, zip(*empty_db.sql("SELECT * FROM t ORDER BY rowid").rows, strict=True))
    assert repr(list(zip(types, values, strict=True))) == repr(list(columns.values()))


def test_json_values_keep_their_types(load, stored):
    load(
        '{"id": 1, "mixed": "7", "nested": {"n": [1.10]}, "flag": true}\n'
        '{"id": 2, "mixed": 7, "long": 123456789012345678901234567890}',
        name="rows.jsonl",
    )
    assert stored("SELECT * FROM t ORDER BY id") == repr(
        [[1, "7", '{"n":[1.10]}', 1, None], [2, 7, None, None, "123456789012345678901234567890"]]
    )


@pytest.mark.parametrize(
    "content",
    [
        '\ufeffid;note;n\r\n1;"a\r\nb";\r\n;;\r\n\r\n2;;5\r\n',
        '"id","note","n"\n"1","a\r\nb",""\n"","",""\n"2","","5"\n',
    ],
)
def test_a_spreadsheets_file_gives_the_clean_result(load, stored, content):
    assert '"id" INTEGER NOT NULL PRIMARY KEY' in load(content, "--key", "id")
    assert stored("SELECT * FROM t ORDER BY id") == repr([[1, "a\r\nb", None], [2, None, 5]])


def test_importing_again_says_that_the_earlier_rows_are_kept(load, empty_db, stored):
    empty_db.sql("CREATE TABLE t (a INT)")
    assert "already had rows" not in load("a\n1\n")
    assert "already had rows" in load("a\n1\n")
    assert stored("SELECT * FROM t") == "[[1], [1]]"


def test_numbers_that_stay_text_are_explained(load):
    output = load("price;zip;name\n2;0042;a\n1,5 €;7;b\n")
    assert '"price" is text, because line 3 holds "1,5 €"' in output
    assert output.count("is text") == 1


def test_names_stay_text(empty_db, tmp_path):
    (tmp_path / "rows.csv").write_text('select,"a""); DROP TABLE kv; --",?,rowid\n1,2,3,x\n')
    assert import_table(empty_db, tmp_path / "rows.csv", 'my "table"') == 1
    result = empty_db.sql('SELECT * FROM "my ""table"""')
    assert result.columns == ["select", 'a"); DROP TABLE kv; --', "?", "rowid"]
    assert result.rows == [[1, 2, 3, "x"]]


def test_an_existing_table_keeps_its_types_and_defaults(load, empty_db, stored):
    empty_db.sql("CREATE TABLE t (id INTEGER PRIMARY KEY, code TEXT NOT NULL, n DEFAULT 9)")
    load("CODE,id\n4.10,1\n,2\n")
    load('[{"id":3,"code":1.50,"n":null},{"id":4,"code":"x"}]', name="rows.json")
    assert stored("SELECT * FROM t ORDER BY id") == repr(
        [[1, "4.10", 9], [2, "", 9], [3, "1.50", None], [4, "x", 9]]
    )


@pytest.mark.parametrize(
    "content, options, message",
    [
        ("id,other\n1,2\n", [], 'line 1: the table "t" has no column "other"'),
        ("id,ID\n1,2\n", [], "the same column"),
        ("id;n\n1;2\n2;1,5\n", [], 'line 3: "1,5" does not fit'),
        ("id,n\n1,99999999999999999999\n", [], "all of its digits"),
        ("id,n\n1,2\n", ["--key", "n"], 'its primary key is not "n"'),
        ("id,n\n1,2\n1,3\n", ["--key", "id"], "line 3: .* also on line 2"),
    ],
)
def test_a_file_that_does_not_fit_writes_nothing(load, empty_db, content, options, message):
    empty_db.sql("CREATE TABLE t (id INT PRIMARY KEY, n INT)")
    assert re.search(message + ".* Nothing was written.$", load(content, *options, status=1))
    assert empty_db.sql("SELECT * FROM t").rows == []


@pytest.mark.parametrize("content", ["", "a,b\n1,2\n3\n", "a,A\n1,2\n"])
def test_a_faulty_file_creates_no_table(load, empty_db, content):
    assert load(content, status=1).endswith("Nothing was written.\n")
    assert empty_db.sql("PRAGMA table_info(t)").rows == []


def test_a_broken_constraint_names_its_line_and_what_was_written(load, empty_db):
    empty_db.sql("CREATE TABLE t (n INT CHECK (n <> 7))")
    output = load("n\n" + "\n".join(map(str, range(20))), status=1)
    assert "line 9: the row was refused: CHECK" in output
    assert output.endswith("Written: the first 7 rows, up to line 8, and no others.\n")
    assert empty_db.sql("SELECT count(*), max(n) FROM t").rows == [[7, 6]]


def test_a_lost_answer_is_reported_with_the_new_table(empty_db, tmp_path, monkeypatch):
    def atomic(_db, _ops):
        raise quorlite.OutcomeUnknown("No answer.")

    monkeypatch.setattr(quorlite.Database, "atomic", atomic)
    (tmp_path / "rows.csv").write_text("n\n1\n2\n")
    with pytest.raises(Failure, match=r'"t" was created\. The first 2 rows may have been written'):
        import_table(empty_db, tmp_path / "rows.csv", "t")


@pytest.mark.long
def test_an_interrupted_import_from_a_pipe_says_what_was_written(cli, empty_db, wait_until):
    empty_db.sql("CREATE TABLE t (n INT)")
    process = cli.spawn("import", "-", "--format", "csv", "--table", "t")
    process.stdin.write("n\n" + "1\n" * 50_000)
    process.stdin.close()
    process.stdin = None
    wait_until(lambda: empty_db.sql("SELECT 1 FROM t LIMIT 1").rows)
    process.send_signal(signal.SIGINT)
    message = cli.failure_of(process, stdin=None, status=130)
    [[count]] = empty_db.sql("SELECT count(*) FROM t").rows
    assert f"the first {count:,} rows, up to line {count + 1}, and no others" in message


def test_a_wide_file_fits_the_limit_on_parameters(load, empty_db):
    load(",".join(f"c{n}" for n in range(200)) + ("\n" + ",".join("1" * 200)) * 170)
    assert empty_db.sql("SELECT sum(c199) FROM t").rows == [[170]]


def test_memory_does_not_grow_with_the_file(empty_db, tmp_path, monkeypatch):
    monkeypatch.setattr(quorlite.Database, "atomic", lambda _db, _ops: None)
    monkeypatch.setattr(table_writer, "BATCH_ROWS", 50)
    size = (tmp_path / "rows.csv").write_text("note\n" + ("x" * 2000 + "\n") * 4000)
    tracemalloc.start()
    count = import_table(empty_db, tmp_path / "rows.csv", "t")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 4000
    assert peak < size / 8


def test_the_index_that_pandas_writes(load, empty_db, stored):
    load(",ID,É\n0,7,a\n1,8,b\n", "--key", "id")
    assert stored("SELECT * FROM t ORDER BY id") == "[[0, 7, 'a'], [1, 8, 'b']]"
    empty_db.sql('ALTER TABLE t DROP COLUMN "index"')
    assert "Left out the unnamed first column" in load(",id,é\n5,9,c\n", "--key", "Id")
    assert stored("SELECT * FROM t WHERE id = 9") == "[[9, 'c']]"
    for content in (",id,é\n2024-01-31,10,d\n", ",é\n10,d\n"):
        assert "may be more than the row's number" in load(content, status=1)


def test_a_dropped_apostrophe_is_reported_once(load, run):
    assert load('id,a\n1,"\'-5 below"\n2,"\'=1"\n').count("--keep-apostrophes") == 1
    assert "--keep-apostrophes" in run("import", "rows.csv", "--prefix", "p/", "--key", "ID")


def test_advice_is_given_only_where_it_would_help(load):
    said = load("price,n\n$5,1\n6,2\n7,NA\n")
    assert '"price" is text' in said and "price=real" not in said
    assert "--type n=integer" in said
    assert "--skip-lines" in load("Report\nprice,n\n1,2\n", status=1)
