"""Numbers as people's files spell them, into new and existing tables."""

import re
from pathlib import Path
from random import Random

import pytest


@pytest.fixture
def load(run, empty_db):
    """Imports columns, each given as its cells with bars between, and gives what was printed."""

    def write_and_import(columns, *options, delimiter=";", ending="\n", status=0):
        rows = zip(*(cells.split("|") for cells in columns), strict=True)
        lines = map(delimiter.join, [[f"c{n}" for n in range(len(columns))], *rows])
        Path("rows.csv").write_bytes(ending.join(lines).encode())
        return run("import", "rows.csv", "--table", "t", *options, status=status)

    return write_and_import


@pytest.fixture
def columns_of_t(empty_db):
    def read():
        rows = empty_db.sql("SELECT * FROM t ORDER BY rowid").rows
        return repr([list(column) for column in zip(*rows, strict=True)])

    return read


@pytest.mark.parametrize(
    "delimiter, columns",
    [
        (
            ",",
            {
                ".25|-.5": [0.25, -0.5],
                "5.|6": [5.0, 6.0],
                "+1|-2": [1, -2],
                "+1.5|1e5": [1.5, 100000.0],
                " 12 |\u22123": [12, -3],
                "7| ": [7, None],
                '"1,200.50"|950': [1200.5, 950.0],
                '"1,200"|3': [1200, 3],
                '"12,34,567"|3': [1234567, 3],
                "1'200.5|1\u202f200": [1200.5, 1200.0],
                "3|3.0": [3.0, 3.0],
                "1.50|2.25": [1.5, 2.25],
                "1.10|1.1": ["1.10", "1.1"],
                "3.9|3.10": ["3.9", "3.10"],
                "+4915112345678|5551234": ["+4915112345678", "5551234"],
                "192.168.100.200|10.100.100.100": ["192.168.100.200", "10.100.100.100"],
                '"1,200.5"|"3,400"': ["1,200.5", "3,400"],
                "$5|6": ["$5", "6"],
            },
        ),
        (",", {"1.200|3.456": [1.2, 3.456], "1|2": [1, 2]}),
        ("\t", {"1.234|3": [1.234, 3.0], "a|b": ["a", "b"]}),
        (
            ";",
            {
                "12,50|7,25": [12.5, 7.25],
                "3|1.200": [3, 1200],
                "1.200,5|-,5": [1200.5, -0.5],
                "1.200.000|1 200": [1200000, 1200],
                "1,234|1,5E+03": [1.234, 1500.0],
                "1,10|1,1": ["1,10", "1,1"],
                "1.2.2024|3.2.2024": ["1.2.2024", "3.2.2024"],
            },
        ),
    ],
)
def test_a_new_column_gets_what_its_cells_mean(load, columns_of_t, delimiter, columns):
    load(columns, delimiter=delimiter)
    assert columns_of_t() == repr(list(columns.values()))


def test_what_was_made_of_a_column_is_said(load, columns_of_t):
    said = load(["12,50|7,25|1|2", "3|1.200|1|2", "1,10|1,1|3,10|3,1"])
    assert '"c1" with a decimal comma: "1.200" on line 3 is 1200.' in said
    assert re.search('"c2" is text, because line 2 holds "1,10" and line 3 .* c2=real', said)
    assert columns_of_t().endswith("['1,10', '1,1', '3,10', '3,1']]")


def test_a_spreadsheets_quoted_amounts_are_numbers(load, columns_of_t):
    load(['"1,200.50"|"3,400"', "1|2"], delimiter=",", ending="\r\n")
    assert columns_of_t() == "[[1200.5, 3400.0], [1, 2]]"


@pytest.mark.parametrize(
    "delimiter, cells, cause, option, values",
    [
        (";", "3|1.200", "is 1.2 with a decimal point, and 1200", "--decimal comma", [3, 1200]),
        (";", "3|1.234", "is 1.234 with", "--decimal point", [3.0, 1.234]),
        (",", "3|1.200", "is 1.2 with", "--decimal comma", [3, 1200]),
        ("\t", "2.500|1.200", "is 2.5 with", "--type c0=text", ["2.500", "1.200"]),
        (",", '3|"1,200"', "is 1200 with", "--decimal point", [3, 1200]),
        (",", '3|"1,2"', "only with a decimal comma", "--decimal comma", [3.0, 1.2]),
        (";", "1.5|2,5", "only with a point", "--type c0=text", ["1.5", "2,5"]),
        (",", "+1|+44", "a number or a code", "--type c0=integer", [1, 44]),
        (
            ";",
            "555.123.456|555.123.457",
            "or a code",
            "--type c0=text",
            ["555.123.456", "555.123.457"],
        ),
    ],
)
def test_an_ambiguous_column_is_refused_with_the_option_that_settles_it(
    load, columns_of_t, delimiter, cells, cause, option, values
):
    refusal = load([cells, "a|b"], delimiter=delimiter, status=1)
    assert re.search(f"line [23]: .*{cause}.*{option}.* Nothing was written", refusal)
    load([cells, "a|b"], *option.split(), delimiter=delimiter)
    assert columns_of_t() == repr([values, ["a", "b"]])


def test_an_existing_table_reads_numbers_the_same_way(load, empty_db, columns_of_t):
    empty_db.sql("CREATE TABLE t (c0 DECIMAL(9, 2), c1 INT, c2, c3 TEXT, c4 DATE, c5, c6 INT)")
    columns = {
        "12,50|1.200,25": [12.5, 1200.25],
        "1.200|0042": [1200, 42],
        "1,5|x": [1.5, "x"],
        "1,50|1.200": ["1,50", "1.200"],
        "1.2.2024|": ["1.2.2024", None],
        "1.10|1.1": ["1.10", "1.1"],
        "9007199254740993,0| ": [9007199254740993, None],
    }
    load(columns, "--decimal", "comma")
    assert columns_of_t() == repr(list(columns.values()))


@pytest.mark.parametrize(
    "columns, options, message",
    [
        (["1|1.200", "1|2"], [], "is 1.2 with a decimal point, and 1200 .*--decimal"),
        (['1|"1.000"', "1|2"], [], "is 1 with a decimal point, and 1000 .*--decimal"),
        (["1|1.200", "1|2.5"], [], "is 1.2 with a decimal point, and 1200 .*--decimal"),
        (["1|2", "1|2.5"], ["--decimal", "comma"], '"2.5" does not fit .* decimal comma'),
        (["1|2", "1|$5"], [], r'"\$5" does not fit'),
        (["1|2", "1|12%"], [], '"12%" does not fit'),
        (["1|2", "1|2"], ["--type", "c0=text"], "--type cannot change"),
        (["1|2", "1|2"], ["--type", "c9=text"], '"c9", which the file lacks'),
    ],
)
def test_an_existing_column_gets_no_guess(load, empty_db, columns, options, message):
    empty_db.sql("CREATE TABLE t (c0 INTEGER, c1 REAL)")
    refusal = load(columns, *options, delimiter=",", status=1)
    assert re.search(message + ".*Nothing was written", refusal)


@pytest.mark.parametrize(
    "ids, found",
    [("1.0|2.0", [1.0]), ("+1|2", [1]), ("1|1.5", [1.0]), ("1|1.0", ["1"]), ("1|2.10", ["1"])],
)
def test_a_key_is_found_by_its_number(load, stored, ids, found):
    load([ids], "--key", "C0")
    assert stored("SELECT c0 FROM t WHERE c0 = 1") == repr([found])
    assert stored("SELECT count(*) FROM t") == "[[2]]"


def test_json_ids_with_a_fraction_are_numbers(run, stored):
    Path("rows.json").write_text('[{"ID": 1.0, "n": 1.10}, {"ID": 2.0, "n": 1.1}]')
    run("import", "rows.json", "--table", "t", "--key", "id")
    assert stored("SELECT * FROM t WHERE id = 1") == "[[1.0, 1.1]]"


@pytest.mark.parametrize("file_format", ["csv", "tsv"])
def test_an_export_keeps_text_that_looks_like_numbers(run, empty_db, stored, file_format):
    random = Random(1)
    texts = [".25", "5.", "1.200", "1,200", "12,50", "1 200", "1.200.000", "1e5", "$5", "1.10"]
    texts += ["".join(random.choices("0112., +e'", k=random.randint(1, 6))) for _ in range(60)]
    values = [*texts, 1.125, 1e-7, 1200]
    names = [f"c{n}" for n in range(len(values))]
    for table in ("t", "untyped"):
        empty_db.sql(f"CREATE TABLE {table} ({', '.join(names)})")
    empty_db.sql(f"INSERT INTO t VALUES ({', '.join('?' * len(values))})", values)
    run("export", f"t.{file_format}", "--table", "t")
    for table in ("new", "untyped"):
        run("import", f"t.{file_format}", "--table", table)
        assert stored(f"SELECT * FROM {table}") == repr([values])
