"""Statements whose meaning a virtual table could easily change, held against one SQLite."""

import pytest

NUMBERS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {})"


@pytest.mark.parametrize(
    "statement",
    ["SELECT * FROM t WHERE c = 5", "SELECT max(c) FROM t", "UPDATE t SET a = 9 WHERE c = 5"],
)
def test_own_rows_written_before_a_column_was_added_are_in_its_index(twins, statement):
    with twins.transaction():
        twins.script(
            "CREATE TABLE t (id INTEGER PRIMARY KEY, a)",
            "INSERT INTO t VALUES (1, 1), (2, 2)",
            "ALTER TABLE t ADD COLUMN c DEFAULT 5",
            "CREATE INDEX by_c ON t (c)",
        )
        twins.check(statement)


@pytest.mark.parametrize(
    "write",
    [
        "UPDATE cart SET n = 10 WHERE id = 1",
        "DELETE FROM cart WHERE id = 1",
        "INSERT INTO cart VALUES (3, 7, 5)",
    ],
)
def test_a_subquery_in_returning_sees_the_changed_row(twins, write):
    twins.script(
        "CREATE TABLE cart (id INTEGER PRIMARY KEY, owner INT, n INT)",
        "CREATE INDEX by_owner ON cart (owner)",
        "INSERT INTO cart VALUES (1, 7, 1), (2, 7, 2)",
    )
    twins.check(f"{write} RETURNING (SELECT sum(n) FROM cart c WHERE c.owner = 7)")


@pytest.mark.parametrize(
    "query",
    [
        "SELECT json_object('tags', tags) FROM t WHERE id < 3",
        "SELECT json_group_array(tags) FROM t WHERE id < 3",
        "SELECT json_array(max(doc -> '$.b')) FROM t",
    ],
)
def test_json_stays_json(twins, query):
    twins.script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, doc TEXT, tags AS (doc -> '$.tags'))",
        "CREATE INDEX by_b ON t (doc -> '$.b')",
        """INSERT INTO t VALUES (1, '{"tags": [1], "b": [2]}')""",
    )
    twins.check(query)


def test_order_by_a_name_that_a_star_gives(twins):
    twins.script(
        "CREATE TABLE teams (id INTEGER PRIMARY KEY, name TEXT)",
        "CREATE INDEX by_name ON teams (name COLLATE NOCASE)",
        "CREATE TABLE users (id INTEGER PRIMARY KEY, name TEXT, team INT)",
        "INSERT INTO teams VALUES (1, 'a'), (2, 'b')",
        "INSERT INTO users VALUES (1, 'z', 1), (2, 'y', 2)",
    )
    twins.check(
        "SELECT users.* FROM users JOIN teams ON teams.id = team WHERE users.id < 9 "
        "ORDER BY name COLLATE NOCASE LIMIT 1"
    )


@pytest.mark.parametrize("kind", ["", "TEXT"])
def test_a_join_with_a_subquery_converts_text(twins, kind):
    twins.script(
        f"CREATE TABLE t (id INTEGER PRIMARY KEY, code {kind}, other)",
        "CREATE INDEX by_code ON t (code)",
        "CREATE TABLE u (id INTEGER PRIMARY KEY, k INT)",
        "INSERT INTO t (id, code) VALUES (1, '5'), (2, '05')",
        "INSERT INTO u VALUES (1, 5)",
    )
    twins.check(
        "SELECT t.id FROM t JOIN (SELECT k FROM u ORDER BY id DESC LIMIT 20) c ON t.code = c.k"
    )


def test_rowid_is_not_a_column_of_a_table_without_one(twins):
    twins.script(
        "CREATE TABLE t (a)",
        "CREATE TABLE w (k INT PRIMARY KEY, v) WITHOUT ROWID",
        "INSERT INTO t (rowid, a) VALUES (1, 'x'), (2, 'y')",
        "INSERT INTO w VALUES (1, 'one'), (2, 'two')",
    )
    twins.check("DELETE FROM t WHERE rowid < 9 AND NOT EXISTS (SELECT 1 FROM w WHERE k = rowid)")


@pytest.mark.parametrize(
    "write",
    [
        "WITH c AS (SELECT id FROM t WHERE id > 0 ORDER BY randomblob(8) LIMIT 5) "
        "UPDATE t SET x = 1 FROM c WHERE c.id = t.id",
        "WITH c AS (SELECT id FROM t WHERE id > 0 ORDER BY randomblob(8) LIMIT 5) "
        "DELETE FROM t WHERE id IN c",
        "UPDATE t SET x = 1 WHERE id > 0 AND randomblob(1) < x'80'",
        'UPDATE t SET x = 1 WHERE id > 0 AND "random"() > 0',
    ],
)
def test_a_random_condition_is_tested_once(twins, write):
    twins.script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, x)",
        f"{NUMBERS.format(800)} INSERT INTO t SELECT i, 0 FROM n",
    )
    changes = twins.ask_cluster(write).changes
    # Half of 800 is 400, with a standard deviation of 14.
    assert changes == 5 if "LIMIT" in write else changes > 300


def test_skip_locked_is_refused_on_a_cte_that_has_a_tables_name(twins):
    twins.script("CREATE TABLE jobs (id INTEGER PRIMARY KEY)", "INSERT INTO jobs VALUES (1), (50)")
    answer = twins.ask_cluster(
        "WITH jobs AS (SELECT * FROM main.jobs WHERE id > 40) "
        "SELECT id FROM jobs LIMIT 1 FOR UPDATE SKIP LOCKED"
    )
    assert answer.error[0] == "unsupported"


@pytest.mark.parametrize(
    "statement",
    [
        'SELECT "quorlite row" FROM t WHERE id > 0',
        "SELECT count(*) FROM sqlite_temp_master, t WHERE id > 0",
        "SELECT t.id FROM t, u WHERE t.id > 0 AND u.id = 1 "
        "AND n + 0 = u.word COLLATE NOCASE COLLATE BINARY",
    ],
)
def test_nothing_of_the_virtual_tables_shows(twins, statement):
    twins.script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, n INT)",
        "CREATE INDEX by_sum ON t (n + 0)",
        "CREATE TABLE u (id INTEGER PRIMARY KEY, word TEXT)",
        "INSERT INTO t VALUES (1, 5)",
        "INSERT INTO u VALUES (1, '5')",
    )
    twins.check(statement)
