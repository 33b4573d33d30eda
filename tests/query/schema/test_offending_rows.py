"""Stored rows that break their table's definition stay readable, mendable and deletable."""

import asyncio

import pytest
from twins import STRATEGIES

from quorlite.protocol.errors import ConstraintViolation, SqlError, Unsupported
from quorlite.query.parse.statement import parse
from quorlite.query.schema import alterations
from support import backed_up, problems, restore, simulated, sql

WIDE = ", ".join(f"c{number}" for number in range(40))
# Each has the columns id and v. The stored row 2 offends with the v that is given.
KINDS = {
    "check": ("(id INTEGER PRIMARY KEY, v CHECK (v > 0))", "", -1, "CHECK constraint failed"),
    "failing check": ("(id INTEGER PRIMARY KEY, v CHECK (json(v)))", "", "oops", "malformed JSON"),
    "null": ("(id INTEGER PRIMARY KEY, v NOT NULL)", "", None, "^NOT NULL constraint failed: t.v"),
    "null ignored": (
        "(id INT PRIMARY KEY, v NOT NULL ON CONFLICT IGNORE) WITHOUT ROWID",
        "",
        None,
        "^NOT NULL constraint failed: t.v",
    ),
    "type": (
        "(id INTEGER PRIMARY KEY, v INT, w ANY DEFAULT '1') STRICT",
        "",
        "x",
        "^cannot store TEXT value in INT column t.v",
    ),
    "generated": (
        "(id INTEGER PRIMARY KEY, g AS (json(v)) STORED NOT NULL UNIQUE, v)",
        "CREATE INDEX i ON t (g)",
        "oops",
        "malformed JSON",
    ),
    "wide": (f"(id INT PRIMARY KEY, g AS (json(v)), {WIDE}, v)", "", "oops", "malformed JSON"),
    "index": ("(id, v)", "CREATE UNIQUE INDEX i ON t (json(v))", "oops", "malformed JSON"),
    "partial": ("(id, v)", "CREATE INDEX i ON t (id) WHERE json(v)", "oops", "malformed JSON"),
    "unique": (
        "(id INTEGER PRIMARY KEY, v UNIQUE ON CONFLICT REPLACE)",
        "",
        1,
        "^UNIQUE constraint failed: t.v",
    ),
    "unique expression": (
        "(id INT PRIMARY KEY, v) WITHOUT ROWID",
        "CREATE UNIQUE INDEX i ON t (abs(v))",
        -1,
        "^UNIQUE constraint failed: index 'i'",
    ),
    "primary key": (
        "(id, v INTEGER PRIMARY KEY AUTOINCREMENT) WITH (shard_key = 'id')",
        "",
        1,
        "^UNIQUE constraint failed: t.v",
    ),
    "primary key without rowid": (
        "(id, v PRIMARY KEY) WITHOUT ROWID WITH (shard_key = 'id')",
        "",
        1,
        "^UNIQUE constraint failed: t.v",
    ),
    "primary key beside rowid": (
        "(id, v INT PRIMARY KEY) WITH (shard_key = 'id')",
        "",
        1,
        "^UNIQUE constraint failed: t.v",
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS)
@simulated()
async def test_an_offending_row_can_be_read_mended_and_deleted(sim, kind):
    columns, index, bad, error = KINDS[kind]
    n1, n2, rows = sim["n1"], sim["n2"], [[1, 1], [2, bad], [3, 3]]
    view = "CREATE MATERIALIZED VIEW n AS SELECT count(*) FROM t"
    await restore(n1, *filter(None, [f"CREATE TABLE t {columns}", index, view]))
    await restore(n1, sql("INSERT INTO t (id, v) VALUES (1, 1), (2, ?), (3, 3)", [bad]))
    for strategy in STRATEGIES:
        joined = "SELECT a.id, b.v FROM t a JOIN t b USING (id) ORDER BY 1"
        assert await n2.rows(joined, strategy=strategy) == rows
    assert await n2.rows("SELECT v FROM t WHERE id = 2") == [[bad]]
    holders = [[id] for id, v in rows if v == bad]
    assert await n2.rows("SELECT id FROM t WHERE v IS ? ORDER BY 1", [bad]) == holders
    assert len(await n2.rows("SELECT id FROM t WHERE v = 1")) == 1 + (bad == 1)
    assert len(await backed_up(n2, "t")) == 3

    for statement in (
        "INSERT OR ABORT INTO t (id, v) VALUES (4, ?1)",
        "UPDATE OR ABORT t SET v = iif(id = 3, ?1, v) WHERE id = 3 OR id IN (SELECT id + 9 FROM t)",
    ):
        with pytest.raises((ConstraintViolation, SqlError), match=error):
            await n2.sql(statement, [bad])
    await n2.sql("INSERT INTO t (id, v) SELECT max(id) + 2, count(v) * 0 + 5 FROM t")

    for mending in ("UPDATE t SET v = 2 WHERE id = 2", "UPDATE t SET v = id", "DELETE FROM t"):
        txn = await n2.begin(sql(mending))
        expected = [] if "DELETE" in mending else [[1, 1], [2, 2], [3, 3], [5, 5]]
        assert await txn.rows("SELECT id, v FROM t ORDER BY 1") == expected
        await txn.rollback()
    assert (await n2.sql("DELETE FROM t WHERE id = 2"))["changes"] == 1
    assert await n1.rows("SELECT id FROM t WHERE v = 1") == [[1]]
    assert await n1.rows("SELECT * FROM n") == [[3]]
    assert await problems(n1) == []


@simulated()
async def test_rows_that_have_expired_still_hold_their_keys(sim):
    n1 = sim["n1"]
    await n1.script(
        "CREATE TABLE s (id INTEGER PRIMARY KEY, tok TEXT UNIQUE, "
        "expires TEXT CHECK (expires > CURRENT_TIMESTAMP))",
        "CREATE TABLE copy (id)",
    )
    await restore(n1, "INSERT INTO s VALUES (1, 'a', '2000'), (2, 'b', '2000')")
    for row, column in (("1, 'c'", "s.id"), ("3, 'a'", "s.tok")):
        with pytest.raises(ConstraintViolation, match=f"UNIQUE constraint failed: {column}"):
            await n1.sql(f"INSERT INTO s VALUES ({row}, '9999')")
    with pytest.raises(ConstraintViolation, match="CHECK"):
        await n1.sql("UPDATE s SET expires = '2001' WHERE id = 1")
    for statement in (
        "UPDATE s SET tok = tok || 'x'",
        "INSERT INTO copy SELECT id FROM s",
        "DELETE FROM s",
    ):
        assert (await n1.sql(statement))["changes"] == 2


@simulated()
async def test_a_value_with_several_holders(sim):
    n1 = sim["n1"]
    await n1.sql("CREATE TABLE s (id INTEGER PRIMARY KEY, tok TEXT UNIQUE, n)")
    await restore(n1, "INSERT INTO s VALUES (1, 'a', 0), (2, 'a', 0)")
    await restore(n1, "INSERT INTO s VALUES (3, 'a', 0), (4, 'b', 0)")
    [problem] = await problems(sim["n3"])
    assert "table s" in problem and "(s.tok)" in problem and "(1) and (2) and (3)" in problem
    with pytest.raises(ConstraintViolation, match=r"s\.id"):
        await restore(n1, "INSERT INTO s VALUES (3, 'z', 0)")
    for statement in (
        "REPLACE INTO s VALUES (5, 'a', 0)",
        "UPDATE s SET id = 9 WHERE id = 2",
        "UPDATE s SET tok = 'b' WHERE tok = 'a'",
    ):
        with pytest.raises(ConstraintViolation, match=r"UNIQUE constraint failed: s\.tok"):
            await n1.sql(statement)
    for statement, changes in {
        "INSERT OR IGNORE INTO s VALUES (5, 'a', 0)": 0,
        "INSERT INTO s VALUES (5, 'a', 0) ON CONFLICT (tok) DO NOTHING": 0,
        "UPDATE s SET n = 1 WHERE tok = 'a'": 3,
        "DELETE FROM s WHERE id = 1": 1,
    }.items():
        assert (await n1.sql(statement))["changes"] == changes
    assert "(2) and (3) with ('a')." in (await problems(n1))[0]
    await n1.sql("UPDATE s SET tok = 'c' WHERE id = 3")
    assert await problems(sim["n2"]) == []
    assert await n1.rows("SELECT * FROM s WHERE tok = 'a'") == [[2, "a", 1]]


@simulated()
async def test_status_names_the_first_collisions_and_forgets_those_of_a_dropped_index(sim):
    n1 = sim["n1"]
    await n1.script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY)", "CREATE UNIQUE INDEX i ON t (id / 9)"
    )
    await restore(
        n1, "INSERT INTO t SELECT value FROM json_each(?)".replace("?", f"'{[*range(90)]}'")
    )
    [problem] = await problems(n1)
    assert "index i." in problem and "(4) and 4 more" in problem and "there are more" in problem
    assert sim.node("n1").coordinator.sql.findings.counts().colliding_indexes == 1
    await n1.sql("DROP INDEX i")
    assert await problems(n1) == []
    await asyncio.sleep(1)
    assert sim.count("n1", "rows_3 WHERE live") == 1


@simulated()
async def test_a_shared_rowid_is_not_guessed_at(sim):
    n1 = sim["n1"]
    await n1.sql("CREATE TABLE t (id INTEGER PRIMARY KEY, owner) WITH (shard_key = 'owner')")
    await restore(n1, "INSERT INTO t VALUES (7, 'ann'), (7, 'bob')")
    assert await n1.rows("SELECT id FROM t WHERE id = 7") == [[7], [7]]
    with pytest.raises(SqlError, match="share a rowid; call it id"):
        await n1.sql("DELETE FROM t WHERE rowid = 7")
    with pytest.raises(ConstraintViolation, match="datatype mismatch"):
        await n1.sql("UPDATE t SET id = 'x' || owner")
    with pytest.raises(ConstraintViolation, match=r"UNIQUE constraint failed: t\.id"):
        await n1.sql("UPDATE t SET owner = 'ann'")
    assert await n1.rows("DELETE FROM t RETURNING owner ORDER BY owner LIMIT 1") == [["ann"]]


@simulated()
async def test_a_restored_row_that_a_view_fails_on_disables_the_view(sim):
    n1 = sim["n1"]
    await n1.script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, j, n)",
        "CREATE MATERIALIZED VIEW parsed AS SELECT max(json(j)) FROM t",
        "CREATE MATERIALIZED VIEW summed AS SELECT sum(n) FROM t",
        "CREATE MATERIALIZED VIEW counted AS SELECT count(*) FROM t",
    )
    await sim["n2"].sql("INSERT INTO t VALUES (1, '1', 1)")
    await restore(
        n1, f"INSERT INTO t VALUES (2, 'oops', {2**63 - 1})", "INSERT INTO t (id) VALUES (3)"
    )
    for view, reason in (("parsed", "malformed JSON"), ("summed", "integer overflow")):
        with pytest.raises(SqlError, match=f"{view} is disabled: {reason}"):
            await sim["n3"].sql(f"SELECT * FROM {view}")
    await sim["n2"].script("DELETE FROM t WHERE id = 2", "REINDEX t")
    assert await n1.rows("SELECT * FROM parsed, summed, counted") == [["1", 1, 2]]


@simulated()
async def test_a_column_that_fails_on_a_row_fails_only_when_it_is_read(sim):
    n1 = sim["n1"]
    await n1.script(
        "CREATE TABLE d (id INTEGER PRIMARY KEY, j)",
        """INSERT INTO d VALUES (1, '{"a":1}'), (2, 'oops'), (3, 'oops')""",
        "ALTER TABLE d ADD a AS (json_extract(j, '$.a'))",
    )
    assert await n1.rows("SELECT j FROM d WHERE id = 2") == [["oops"]]
    for statement in ("SELECT * FROM d", "CREATE INDEX i ON d (a)"):
        with pytest.raises(SqlError, match="malformed JSON"):
            await n1.sql(statement)
    await n1.script("DELETE FROM d WHERE id = 2", "UPDATE d SET j = '{}' WHERE j = 'oops'")
    assert await n1.rows("SELECT a FROM d ORDER BY id") == [[1], [None]]


@simulated()
async def test_an_alter_is_tested_on_the_rows(sim):
    n1 = sim["n1"]
    await n1.script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, v INT) STRICT",
        "INSERT INTO t VALUES (1, 1), (2, NULL), (3, -1)",
    )
    for action in (
        "ADD k BLOB DEFAULT ''",
        "ALTER v SET NOT NULL",
        "ADD CHECK (v > 0)",
        "ADD CONSTRAINT c CHECK (v > 0)",
        "ADD g INT AS (v) NOT NULL",
    ):
        with pytest.raises((ConstraintViolation, SqlError), match=r"constraint failed|mismatch"):
            await n1.sql(f"ALTER TABLE main.t {action}")
    await n1.script("DELETE FROM t WHERE id = 2", "ALTER TABLE t ALTER COLUMN v SET NOT NULL")
    with pytest.raises(ConstraintViolation, match="NOT NULL"):
        await sim["n2"].sql("INSERT INTO t VALUES (2, NULL)")
    await restore(n1, "INSERT INTO t VALUES (4, 'x')")
    with pytest.raises(SqlError, match="wrong type; mend it"):
        await n1.sql("ALTER TABLE t ADD g INT AS (v)")
    await n1.script("ALTER TABLE t ALTER v DROP NOT NULL", "INSERT INTO t VALUES (2, NULL)")
    assert await n1.rows("SELECT count(*), count(v) FROM t") == [[4, 3]]


def test_an_unknown_form_of_alter_is_refused():
    for action in (
        "ALTER v TYPE TEXT",
        "ADD UNIQUE (v)",
        "ADD CONSTRAINT u UNIQUE (v)",
        "SET STRICT",
    ):
        with pytest.raises(Unsupported, match="form of ALTER"):
            alterations.alteration_in(parse(f"ALTER TABLE t {action}"))
