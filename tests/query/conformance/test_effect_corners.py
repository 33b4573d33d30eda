"""Corners of triggers and foreign keys, where some rows or some text could mislead a run."""

from contextlib import suppress

import pytest
from test_triggers import agree

from quorlite.protocol.errors import ConstraintViolation, QuorliteError, SqlError, Unsupported
from support import restore, simulated

NUMBERS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {}) ".format
PARENT = "CREATE TABLE p (id INTEGER PRIMARY KEY)"
DEFERRED = "DEFERRABLE INITIALLY DEFERRED"


def test_a_deferred_key_follows_its_renamed_parent(twins):
    twins.script(PARENT, f"CREATE TABLE c (p REFERENCES p {DEFERRED})")
    with twins.transaction():
        twins.script("INSERT INTO c VALUES (5)", "ALTER TABLE p RENAME TO old", PARENT)


@simulated(nodes=3)
async def test_a_materialized_view_cannot_become_a_parent_later(sim):
    via = sim["n1"]
    await via.script("CREATE TABLE b (a)", "INSERT INTO b VALUES (1)")
    with suppress(QuorliteError):
        await via.script(
            "CREATE TABLE c (p REFERENCES m (a))",
            "CREATE MATERIALIZED VIEW m AS SELECT a, count(*) n FROM b GROUP BY a",
            "INSERT INTO c VALUES (1)",
            "DELETE FROM b",
        )
    assert await via.rows("PRAGMA foreign_key_check") == []


@pytest.mark.parametrize(
    ("action", "write"),
    [
        ("", "UPDATE p SET k = 'A'"),
        ("ON UPDATE CASCADE", "UPDATE p SET k = 'A'"),
        ("", "REPLACE INTO c VALUES (1, 'A')"),
    ],
)
def test_a_primary_key_with_a_collation_of_its_own(twins, action, write):
    twins.script(
        "CREATE TABLE p (k TEXT, PRIMARY KEY (k COLLATE NOCASE))",
        f"CREATE TABLE c (id INTEGER PRIMARY KEY, k TEXT REFERENCES p {action})",
        "CREATE TABLE d (c REFERENCES c)",
        "INSERT INTO p VALUES ('a')",
        "INSERT INTO c VALUES (1, 'a')",
    )
    agree(twins, write)


@pytest.mark.parametrize("key", ["PRIMARY KEY ((a), b))", "PRIMARY KEY (a, b, a)) WITHOUT ROWID"])
def test_an_oddly_spelled_primary_key_is_still_enforced(twins, key):
    twins.script(
        f"CREATE TABLE p (a, b, {key}", "CREATE TABLE c (x, y, FOREIGN KEY (x, y) REFERENCES p)"
    )
    agree(twins, "INSERT INTO c VALUES (2, 2)")


def test_setting_oid_beside_a_column_named_rowid(twins):
    twins.script(
        "CREATE TABLE p (id INTEGER PRIMARY KEY, rowid)",
        "CREATE TABLE c (p REFERENCES p)",
        "INSERT INTO p VALUES (1, 1)",
        "INSERT INTO c VALUES (1)",
    )
    agree(twins, "UPDATE p SET oid = 5")


def test_a_deferred_orphan_that_does_not_convert_back(twins):
    twins.script(
        "CREATE TABLE p (id TEXT PRIMARY KEY)", f"CREATE TABLE c (p REAL REFERENCES p {DEFERRED})"
    )
    with twins.transaction():
        twins.script("INSERT INTO c VALUES (9e999)")


@simulated(nodes=3)
async def test_an_unchosen_replace_by_a_default_key_is_refused(sim):
    await sim["n1"].script(
        "CREATE TABLE p (k TEXT NOT NULL DEFAULT 'a' PRIMARY KEY) WITHOUT ROWID",
        "CREATE TABLE c (k REFERENCES p ON DELETE CASCADE)",
        "INSERT INTO p VALUES ('a')",
        "INSERT INTO c VALUES ('a')",
    )
    with pytest.raises(ConstraintViolation, match="PRAGMA foreign_keys"):
        await sim["n1"].sql("REPLACE INTO p VALUES (NULL)")


def test_a_view_whose_trigger_has_its_name_can_be_read(twins):
    twins.script(
        "CREATE TABLE u (id INTEGER PRIMARY KEY, a)",
        "INSERT INTO u VALUES (1, 1)",
        "CREATE VIEW v AS SELECT * FROM u",
        "CREATE TRIGGER v INSTEAD OF INSERT ON v BEGIN SELECT 1; END",
    )
    twins.query("SELECT * FROM v")


@simulated(nodes=3)
async def test_rows_that_a_trigger_would_refuse_are_skipped_in_linear_time(sim):
    await sim["n1"].script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, email)",
        NUMBERS(200) + "INSERT INTO t SELECT i, i FROM n",
        "CREATE TRIGGER g AFTER INSERT ON t WHEN NEW.email IS NULL "
        "BEGIN SELECT RAISE(ABORT, 'needs email'); END",
    )
    again = NUMBERS(200) + "INSERT INTO t (id) SELECT i FROM n WHERE 1 ON CONFLICT DO NOTHING"
    assert (await sim["n1"].sql(again))["stats"]["rows_read"] < 2000


@simulated(nodes=3)
async def test_a_cascade_under_a_guard_takes_few_rounds(sim):
    await sim["n1"].script(
        PARENT,
        "CREATE TABLE c (p INT REFERENCES p ON DELETE CASCADE)",
        "CREATE INDEX i ON c (p)",
        NUMBERS(100) + "INSERT INTO p SELECT i FROM n",
        NUMBERS(100) + "INSERT INTO c SELECT i FROM n",
        "CREATE TRIGGER g AFTER DELETE ON p WHEN EXISTS (SELECT 1 FROM c WHERE p = OLD.id) "
        "BEGIN SELECT RAISE(ABORT, 'has children'); END",
    )
    assert (await sim["n1"].sql("DELETE FROM p"))["stats"]["rounds"] < 50


@pytest.mark.long
@simulated(nodes=3, transaction_rows=1000)
async def test_a_composite_cascade_counts_only_its_own_children(sim):
    via = sim["n1"]
    await via.script(
        "CREATE TABLE p (t INT, id INT, PRIMARY KEY (t, id))",
        "CREATE TABLE c (t INT, p INT, FOREIGN KEY (t, p) REFERENCES p ON DELETE CASCADE)",
        "CREATE INDEX i ON c (t, p)",
    )
    for k in range(8):
        for table in "pc":
            await via.sql(NUMBERS(140) + f"INSERT INTO {table} SELECT i, i + {k * 1000} FROM n")
    keys = ", ".join(f"({i}, {i})" for i in range(1, 141))
    assert (await via.sql(f"DELETE FROM p WHERE (t, id) IN (VALUES {keys})"))["changes"] == 140


BIG = (
    "CREATE TABLE big (id INTEGER PRIMARY KEY, n INT)",
    NUMBERS(2000) + "INSERT INTO big SELECT i, 0 FROM n",
    "CREATE TABLE t (k INT, total)",
)


@pytest.mark.parametrize("row", ["(k, total) VALUES (1, 1)", "VALUES (1, 'total')"])
@simulated(nodes=3)
async def test_a_word_that_is_also_a_views_name_reads_no_table_whole(sim, row):
    await sim["n1"].script(
        *BIG,
        "CREATE VIEW total AS SELECT 1",
        "CREATE TRIGGER g AFTER INSERT ON t BEGIN UPDATE big SET n = n + 1 WHERE id = NEW.k; END",
    )
    assert (await sim["n1"].sql(f"INSERT INTO t {row}"))["stats"]["rows_read"] < 10


@simulated(nodes=3)
async def test_a_guard_on_a_batch_of_rows_reads_no_table_whole(sim):
    await sim["n1"].script(
        *BIG,
        "CREATE TRIGGER g BEFORE INSERT ON t BEGIN SELECT RAISE(ABORT, 'unknown') "
        "WHERE NOT EXISTS (SELECT 1 FROM big WHERE id = NEW.k); END",
    )
    result = await sim["n1"].sql(NUMBERS(110) + "INSERT INTO t (k) SELECT i FROM n")
    assert result["stats"]["rows_read"] < 500


@simulated(nodes=3)
async def test_skip_locked_in_a_write_of_a_view_is_refused(sim):
    await sim["n1"].script(
        "CREATE TABLE j (id INTEGER PRIMARY KEY, s TEXT)",
        "CREATE INDEX i ON j (s)",
        "INSERT INTO j (s) VALUES ('new'), ('new')",
        "CREATE VIEW v AS SELECT * FROM j",
        "CREATE TRIGGER g INSTEAD OF UPDATE ON v "
        "BEGIN UPDATE j SET s = NEW.s WHERE id = OLD.id; END",
    )
    claim = (
        "UPDATE v SET s = 'run' WHERE id = "
        "(SELECT id FROM j WHERE s = 'new' ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED) RETURNING id"
    )
    with pytest.raises(Unsupported, match="writes a view"):
        await sim["n1"].sql(claim)


@simulated(nodes=3)
async def test_parents_that_share_a_unique_value_can_be_mended(sim):
    via = sim["n1"]
    await via.script(
        "CREATE TABLE p (id INTEGER PRIMARY KEY, u UNIQUE)", "CREATE TABLE c (u REFERENCES p (u))"
    )
    await restore(via, "INSERT INTO p VALUES (1, 1), (2, 1)")
    with pytest.raises(SqlError, match="PRAGMA foreign_keys = OFF"):
        await via.sql("DELETE FROM p")
    assert (await via.sql("DELETE FROM p", settings={"foreign_keys": False}))["changes"] == 2


@pytest.mark.parametrize(
    "body",
    [
        "INSERT INTO log (a) VALUES (0)",
        "INSERT INTO log SELECT 0, x FROM latest",
    ],
    ids=["default", "view"],
)
def test_counts_inside_a_trigger(twins, body):
    twins.script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY)",
        "CREATE TABLE u (id INTEGER PRIMARY KEY)",
        "CREATE TABLE log (a, b DEFAULT (last_insert_rowid()))",
        "CREATE VIEW latest AS SELECT last_insert_rowid() x",
        f"CREATE TRIGGER g AFTER INSERT ON t BEGIN {body}; END",
        "INSERT INTO u VALUES (1), (2)",
    )
    with twins.transaction():
        agree(twins, "INSERT INTO u VALUES (55)", "INSERT INTO t VALUES (9)")


def test_or_fail_keeps_a_change_of_type_alone(twins):
    twins.script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, a CHECK (a <> 2 OR typeof(a) = 'integer'))",
        "INSERT INTO t VALUES (1, 1), (2, 2)",
    )
    agree(twins, "UPDATE OR FAIL t SET a = a * 1.0")


def test_a_rewritten_subquery_keeps_its_column_name(twins):
    twins.script(
        "CREATE TABLE t (a)",
        "CREATE TABLE log (x)",
        "CREATE TRIGGER g AFTER INSERT ON t BEGIN INSERT INTO log "
        'SELECT "(SELECT max(a) FROM t)" FROM (SELECT (SELECT max(a) FROM t)); END',
    )
    agree(twins, "INSERT INTO t VALUES (3)")


def test_setting_an_old_orphans_deferred_key_to_itself(twins):
    twins.configure(foreign_keys=False)
    twins.script(PARENT, f"CREATE TABLE c (p REFERENCES p {DEFERRED})", "INSERT INTO c VALUES (9)")
    twins.configure(foreign_keys=True)
    agree(twins, "UPDATE c SET p = p")


def test_a_write_reads_its_own_trigger_as_it_was_defined(twins):
    twins.script("CREATE TABLE t (sql)", "CREATE TRIGGER g after insert on t begin select 1; end")
    agree(twins, "INSERT INTO t SELECT sql FROM sqlite_master WHERE type = 'trigger'")


def test_or_fail_does_not_use_up_the_id_of_the_row_that_failed(twins):
    twins.script("CREATE TABLE t (id INTEGER PRIMARY KEY AUTOINCREMENT, u UNIQUE)")
    agree(twins, "INSERT OR FAIL INTO t (u) VALUES (1), (1)", "INSERT INTO t (u) VALUES (2)")
