"""An INSERT of many rows, which is run in other ways than one of a few, does what SQLite does."""

import pytest

ROWS = 120
TABLES = {
    "rowid": "(a INTEGER PRIMARY KEY, b REAL, c TEXT)",
    "hidden rowid": "(a, b NOT NULL, c, d AS (b * 2), e DEFAULT 'e')",
    "without rowid": "(a, b, c COLLATE NOCASE, PRIMARY KEY (c, b)) WITHOUT ROWID",
    "null keys": "(a INT PRIMARY KEY, b UNIQUE, c)",
    "ignoring": "(a INTEGER PRIMARY KEY, b, c UNIQUE ON CONFLICT IGNORE)",
}
IDS = {
    "falling": [1000 - number for number in range(ROWS)],
    "mixed": [None if number % 3 else 5000 + 10 * number for number in range(ROWS)],
    "repeated": [9000 + number % (ROWS - 1) for number in range(ROWS)],
}


@pytest.mark.parametrize("table", TABLES)
def test_rows_and_errors_are_the_same(twins, table):
    twins.script(f"CREATE TABLE t {TABLES[table]}")
    insert = "INSERT INTO t (a, b, c) VALUES " + ",".join(["(?, ?, ?)"] * ROWS)
    for name, ids in (*IDS.items(), ("falling", IDS["falling"])):
        rows = [(a, f"{len(name)}{place}", f"{name} é{place}") for place, a in enumerate(ids)]
        twins.check(f"{insert} RETURNING b", [value for row in rows for value in row])
        twins.check("SELECT * FROM t")
    twins.check("SELECT * FROM t WHERE a = 990")


def test_the_last_id_is_that_of_the_last_row(twins):
    twins.script("CREATE TABLE t (a INTEGER PRIMARY KEY)")
    insert = "INSERT INTO t VALUES " + ",".join(["(?)"] * ROWS)
    assert twins.send({"sql": insert, "params": IDS["falling"]})["last_insert_id"] == 881
    twins.sqlite.execute(insert, IDS["falling"])
