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
                '"12,34,567"|3': ["12,34,567", "3"],
                "1'200.5|1\u202f200": [1200.5, 1200.0],
                "3|3.0": [3.0, 3.0],
                "1.50|2.25": [1.5, 2.25],
                "1.10|1.1": ["1.10", "1.1"],
                "3.9|3.10": [3.9, 3.1],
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
                "3,5|1.200": [3.5, 1200.0],
                "1.|2.": [1.0, 2.0],
                "1.200,5|-,5": [1200.5, -0.5],
                "1.200.000|1\u00a0200": [1200000, 1200],
                "1 200,50|1 200": [1200.5, 1200.0],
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
    said = load(["12,50|7,25|1|2", "3|1.200|1|2", "1,10|1,1|3,10|3,1"], "--decimal", "C1=comma")
    assert '"c0" with a decimal comma: "12,50" on line 2 is 12.50. --type c0=text' in said
    assert (
        'thousands separator in the column "c1": "1.200" on line 3 is 1200. --type c1=text' in said
    )
    assert re.search('"c2" is text, because line 2 holds "1,10" and line 3 .* c2=real', said)
    assert columns_of_t().endswith("['1,10', '1,1', '3,10', '3,1']]")


def test_a_spreadsheets_quoted_amounts_are_numbers(load, columns_of_t):
    load(['"1,200.50"|"3,400"', "1|2"], delimiter=",", ending="\r\n")
    assert columns_of_t() == "[[1200.5, 3400.0], [1, 2]]"


@pytest.mark.parametrize(
    "delimiter, cells, cause, option, values",
    [
        (";", "3|1.200", "is 1.2 with a decimal point, and 1200", "--decimal c0=comma", [3, 1200]),
        (";", "3|1.234", "is 1.234 with", "--decimal point", [3.0, 1.234]),
        (";", "2.500|1.200", "is 2.5 with", "--type c0=text", ["2.500", "1.200"]),
        (",", '3|"1,200"', "is 1200 with", "--decimal c0=point", [3, 1200]),
    ],
)
def test_an_ambiguous_column_is_refused_with_the_option_that_settles_it(
    load, columns_of_t, delimiter, cells, cause, option, values
):
    refusal = load([cells, "a|b"], delimiter=delimiter, status=1)
    assert re.search(f"line [23]: .*{cause}.*{option}.* Nothing was written", refusal)
    load([cells, "a|b"], *option.split(), delimiter=delimiter)
    assert columns_of_t() == repr([values, ["a", "b"]])


@pytest.mark.parametrize(
    "delimiter, columns, options, values",
    [
        ("\t", ["1,2|3,4", "2.125|1.375"], "--type c0=text", [["1,2", "3,4"], [2.125, 1.375]]),
        ("\t", ["1,2|3,4", "2.125|1.375"], "--decimal point", [["1,2", "3,4"], [2.125, 1.375]]),
        (
            ";",
            ["12,50|7,25", "48.137|52.520"],
            "--decimal c1=point",
            [[12.5, 7.25], [48.137, 52.52]],
        ),
        (";", ["12,50|7,25", "3|1.200"], "--decimal comma", [[12.5, 7.25], [3, 1200]]),
        ("\t", ["2,50 €|3 €", "3|1.200"], "--decimal comma", [["2,50 €", "3 €"], [3, 1200]]),
        ("\t", ["12,50|NA", "3|1.200"], "--decimal c1=comma", [["12,50", "NA"], [3, 1200]]),
        ("\t", ["1,2|3,4", "3|1,200"], "--decimal c1=point", [[1.2, 3.4], [3, 1200]]),
        (",", ['"1,5"|"2,5"', "3|1.200"], "--decimal comma", [[1.5, 2.5], [3, 1200]]),
    ],
)
def test_one_columns_commas_never_decide_another(
    load, columns_of_t, delimiter, columns, options, values
):
    refusal = load(columns, delimiter=delimiter, status=1)
    assert re.search('"c1" .* "c0" seems .*--decimal c1=point or --decimal c1=comma', refusal)
    load(columns, *options.split(), delimiter=delimiter)
    assert columns_of_t() == repr(values)


@pytest.mark.parametrize(
    "delimiter, columns",
    [
        ("\t", {"1,2|3,4": str, "2.5|1.25": float, "2.125|1.375": float}),
        ("\t", {"1.250|2.375|3.500": float, "a|b|c": str}),
        (",", {"a|b": str, "1.250|2": float}),
        (",", {'"18,878"|28|"12,14,878"': str, '"1,2"|3|4': str, "2.125|1.375|2": float}),
        ("\t", {"100,250|120,340,560": str, "100|120,340,560": str, "100.250|120.340": float}),
        (";", {"612 345 678|12": str, "+1|+44": str, "555.123.456|555.123.457": str}),
        (
            ",",
            {
                "1.5|1.50|10.00|100": float,
                "1.5|1.50|-3.07|2": float,
                "51.50|51.5|48.8566|2.35": float,
                "3.10|3.9|2.75|10.5": float,
                "3.10|3.11|3.12|3.13": float,
                "1.10|1.1|3.10|3.1": str,
                "1|1.1|1.10|1.100": str,
            },
        ),
    ],
)
def test_lists_and_codes_stay_text_and_quantities_do_not(load, columns_of_t, delimiter, columns):
    load(columns, delimiter=delimiter)
    expected = [[kind(c.strip('"')) for c in cells.split("|")] for cells, kind in columns.items()]
    assert columns_of_t() == repr(expected)


@pytest.mark.parametrize(
    "delimiter, cells, cause, results",
    [
        (",", '"1,200"|"35,000"', "in quotes", [[1200, 35000], [1.2, 35.0]]),
        (",", '"18,35"|"28"', "in quotes", [[18.35, 28.0]]),
        (",", '3|"1,2"', "commas separate the fields", [[3.0, 1.2]]),
        ("\t", '"1.200"|"3"', "in quotes", [[1.2, 3.0], [1200, 3]]),
        ("\t", "612 345 678|12", "a code", [[612345678, 12]]),
        ("\t", "100,250|120,340,560", "a list", [[100250, 120340560]]),
        (";", "1.5|2,5", "has decimal points", []),
    ],
)
def test_the_options_that_a_note_names_give_numbers(
    load, empty_db, columns_of_t, delimiter, cells, cause, results
):
    said = load([cells, "a|b"], delimiter=delimiter)
    assert re.search(f'"c0" is text, because .*{cause}', said)
    advised = re.findall(r"with (--type c0=\w+(?: --decimal c0=\w+)?)", said)
    for options, values in zip(advised, results, strict=True):
        empty_db.sql("DROP TABLE t")
        load([cells, "a|b"], *options.split(), delimiter=delimiter)
        assert columns_of_t() == repr([values, ["a", "b"]])


def test_commas_in_a_csv_files_integers_set_off_thousands(load, columns_of_t):
    said = load(["a|b", '"1,200"|"35,000"'], "--type", "c1=integer", delimiter=",")
    assert re.search("thousands separator .* --type c1=text", said)
    assert columns_of_t() == "[['a', 'b'], [1200, 35000]]"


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
        (["1|2", "1|2"], ["--decimal", "c9=point"], '"c9", which the file lacks'),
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
