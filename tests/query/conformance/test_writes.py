"""Writes and changes of schema whose outcome depends on rows in other shards."""

import pytest

NUMBERS = "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 20)"


def refused(twins, sql):
    return twins.check(sql).error[1]


def test_a_random_default_is_drawn_once(twins):
    twins.script(
        "CREATE TABLE pass (id INTEGER PRIMARY KEY, code DEFAULT (hex(randomblob(8))))",
        f"INSERT INTO pass (id) {NUMBERS} SELECT i FROM n",
        "CREATE TABLE copy AS SELECT * FROM pass",
    )
    for name in reversed(twins.sim.names):
        twins.via = name
        sql = "SELECT count(DISTINCT code) FROM pass NATURAL JOIN copy"
        assert twins.query(sql) == [(20,)]


def test_a_row_moves_with_its_shard_key(twins):
    twins.script(
        "CREATE TABLE box (id INTEGER PRIMARY KEY, bay INT) WITH (shard_key = 'bay')",
        f"INSERT INTO box {NUMBERS} SELECT i, i % 4 FROM n",
        "UPDATE box SET bay = bay + 10, id = id + 50 WHERE id % 3 = 0",
    )
    assert twins.query("SELECT * FROM box WHERE id IN (3, 53)") == [(53, 13)]
    assert len(twins.query("SELECT * FROM box WHERE bay IN (3, 13)")) == 5
    assert refused(twins, "INSERT INTO box VALUES (53, 0)") == "UNIQUE constraint failed: box.id"


def test_a_unique_column_holds_across_shards(twins):
    twins.script(
        "CREATE TABLE seat (id INTEGER PRIMARY KEY, label COLLATE NOCASE UNIQUE)",
        f"INSERT INTO seat {NUMBERS} SELECT i, 's' || i FROM n",
        "INSERT OR IGNORE INTO seat VALUES (30, 'S1'), (31, NULL), (32, NULL), (33, 7), (34, 7.0)",
        "REPLACE INTO seat VALUES (2, 'S3')",
    )
    assert len(twins.query("SELECT * FROM seat")) == 22


def test_rows_that_earlier_statements_saw_do_not_upset_a_new_unique_index(twins):
    twins.script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, u)",
        "INSERT INTO t VALUES (1, 'x'), (2, 'x')",
        "SELECT * FROM t",
        "DELETE FROM t WHERE u = 'x'",
        "CREATE UNIQUE INDEX later ON t (u)",
        "SELECT * FROM t",
        "INSERT INTO t VALUES (1, 'x')",
    )


def test_a_partial_unique_index_can_name_the_rowid(twins):
    twins.script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, u)",
        "CREATE UNIQUE INDEX late ON t (u) WHERE rowid > 1",
        "INSERT INTO t VALUES (1, 'x'), (2, 'x')",
    )
    assert refused(twins, "INSERT INTO t VALUES (3, 'x')") == "UNIQUE constraint failed: t.u"


@pytest.mark.parametrize(
    "source",
    [
        "SELECT r FROM reals UNION ALL SELECT 2",
        "WITH two AS (SELECT 2) SELECT r FROM reals UNION SELECT * FROM two ORDER BY r DESC",
        "VALUES (CAST(1 AS REAL)) UNION ALL VALUES (2)",
    ],
)
def test_each_arm_of_an_inserted_compound_keeps_its_types(twins, source):
    twins.script(
        "CREATE TABLE reals (r REAL)",
        "INSERT INTO reals VALUES (1)",
        "CREATE TABLE anything (v)",
        f"INSERT INTO anything {source}",
    )
    assert sorted(twins.query("SELECT typeof(v) FROM anything")) == [("integer",), ("real",)]
    twins.query("SELECT rowid, v FROM anything")


def test_an_insert_takes_as_many_arms_as_sqlite_does(twins):
    arms = " UNION ALL ".join(f"SELECT {number}" for number in range(500))
    twins.script("CREATE TABLE t (n)", f"INSERT INTO t {arms}")


def test_a_row_that_replaces_another_is_updated_again(twins):
    twins.script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, k INT, v)",
        "INSERT INTO t VALUES (1, 1, 0), (2, 2, 0)",
        "CREATE TABLE names (k INT, name)",
        "INSERT INTO names VALUES (1, 'one'), (2, 'two'), (11, 'eleven')",
    )
    twins.check(
        "UPDATE OR REPLACE t SET id = id + 1, k = k + 10, "
        "v = (SELECT name FROM names WHERE k = t.k)",
        strategies=["semijoin"],
    )
    assert twins.query("SELECT v FROM t") == [("eleven",)]


@pytest.mark.parametrize("change", ["a = 2, b = b WHERE id = 1", "a = 3, b = b", "id = 2, a = 3"])
def test_an_update_replaces_by_one_unique_value_and_keeps_another(twins, change):
    twins.script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, a UNIQUE, b UNIQUE, c AS (b || a) UNIQUE)",
        "INSERT INTO t VALUES (1, 1, 'x'), (2, 2, 'y'), (3, 3, 'z')",
        f"UPDATE OR REPLACE t SET {change}",
        "SELECT * FROM t",
        "INSERT OR IGNORE INTO t VALUES (4, 4, 'x'), (5, 5, 'y'), (6, 6, 'z'), (7, 1, 'w')",
        "SELECT * FROM t",
    )


def test_create_table_as_runs_its_query_only_on_the_real_rows(twins):
    twins.script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, r REAL)",
        "INSERT INTO t VALUES (1, 2)",
        "CREATE TABLE made AS SELECT json(ifnull(max(id), 'not JSON')), t.r, r, id FROM t",
        "SELECT * FROM made",
        "SELECT sql FROM sqlite_master WHERE name <> 'kv'",
    )
    assert refused(twins, "CREATE TABLE other AS SELECT nothing_such FROM t")


def test_an_added_column_is_checked_against_the_rows(twins):
    twins.script("CREATE TABLE t (n INT)", "INSERT INTO t VALUES (1), (2), (NULL)")
    assert "CHECK" in refused(twins, "ALTER TABLE t ADD COLUMN m DEFAULT 2 CHECK (m > n)")
    assert "NOT NULL" in refused(twins, "ALTER TABLE t ADD COLUMN m AS (n * 2) NOT NULL")
    twins.script("ALTER TABLE t ADD COLUMN m DEFAULT 3 CHECK (m > n)", "SELECT * FROM t")
    assert twins.ask_cluster("PRAGMA quick_check").error is None


def test_one_client_of_one_node_gets_the_ids_that_sqlite_gives(twins):
    twins.script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, v UNIQUE)",
        "INSERT INTO t (v) VALUES ('a'), ('b') RETURNING id",
        "INSERT INTO t VALUES (NULL, 'c') RETURNING id",
        "INSERT INTO t VALUES (40, 'd')",
        "INSERT INTO t DEFAULT VALUES RETURNING id",
        "INSERT INTO t (v) SELECT v || v FROM t ORDER BY v DESC RETURNING *",
    )


@pytest.mark.parametrize(
    "change", ["ID = 2", "_rowid_ = 2", "oid = 2", "(n, id) = (5, 2)", "(n, [A b]) = (5, 2)"]
)
def test_an_update_finds_its_conflict_however_it_names_the_key(twins, change):
    twins.script(
        'CREATE TABLE pair (id INTEGER PRIMARY KEY, "a B" UNIQUE, n)',
        "INSERT INTO pair VALUES (1, 1, 0), (2, 2, 0)",
        f"UPDATE OR IGNORE pair SET {change} WHERE id = 1",
        f"UPDATE OR REPLACE pair SET {change} WHERE id = 1",
    )
    assert len(twins.query("SELECT * FROM pair")) == 1
