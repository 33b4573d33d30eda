"""What triggers and foreign keys lock, refuse and tell others, where one SQLite is no guide."""

import asyncio

import pytest

from quorlite.protocol.errors import ConstraintViolation, TooLarge, Unsupported
from support import restore, simulated, sql, still_waiting

NUMBERS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {})"
ON, OFF = {"foreign_keys": True}, {"foreign_keys": False}


async def family(sim, clause="ON DELETE CASCADE", column="INT"):
    await sim["n1"].script(
        "CREATE TABLE p (id INTEGER PRIMARY KEY, name)",
        f"CREATE TABLE c (id INTEGER PRIMARY KEY, p {column} REFERENCES p {clause}, n)",
        "CREATE INDEX by_parent ON c (p)",
        f"{NUMBERS.format(20)} INSERT INTO p SELECT i, '' FROM n",
        f"{NUMBERS.format(200)} INSERT INTO c SELECT i, i % 10 + 1, 1 FROM n",
    )


async def at_once(via, *statements):
    for statement in statements:
        async with asyncio.timeout(0.2):
            await via.sql(statement)


@pytest.mark.parametrize("column", ["INT", ""])
@simulated(nodes=5)
async def test_a_parents_delete_locks_only_its_own_children(sim, column):
    await family(sim, column=column)
    deleter = await sim["n1"].begin()
    assert (await deleter.sql("DELETE FROM p WHERE id = 1"))["stats"]["rows_read"] < 50
    await at_once(sim["n2"], "INSERT INTO c VALUES (300, 2, 1)", "DELETE FROM p WHERE id = 3")
    late = await still_waiting(sim["n3"].sql("INSERT INTO c VALUES (301, 1, 1)"))
    await deleter.commit()
    with pytest.raises(ConstraintViolation, match="FOREIGN KEY"):
        await late


@pytest.mark.parametrize(("clause", "left"), [("ON DELETE CASCADE", 0), ("", 3)])
@simulated(nodes=5)
async def test_children_go_side_by_side_and_their_parents_delete_waits(sim, clause, left):
    await family(sim, clause)
    first = await sim["n1"].begin(sql("INSERT INTO c (p) VALUES (15)"))
    await at_once(sim["n2"], "INSERT INTO c (p) VALUES (15), (15)")
    deleting = await still_waiting(sim["n3"].sql("DELETE FROM p WHERE id = 15"))
    await first.commit()
    (outcome,) = await asyncio.gather(deleting, return_exceptions=True)
    assert isinstance(outcome, ConstraintViolation) == bool(left)
    assert await sim["n4"].rows("SELECT count(*) FROM c WHERE p = 15") == [[left]]


@simulated(nodes=3)
async def test_a_node_learns_of_a_new_child_table_and_a_new_trigger(sim):
    await sim["n1"].script("CREATE TABLE p (id INTEGER PRIMARY KEY)", "INSERT INTO p VALUES (1)")
    await sim["n2"].sql("DELETE FROM p WHERE id = ?", [2])
    await sim["n1"].script("CREATE TABLE c (p REFERENCES p)", "INSERT INTO c VALUES (1)")
    with pytest.raises(ConstraintViolation):
        await sim["n2"].sql("DELETE FROM p WHERE id = ?", [1])
    await sim["n1"].sql("CREATE TRIGGER g BEFORE DELETE ON p BEGIN DELETE FROM c; END")
    assert (await sim["n2"].sql("DELETE FROM p WHERE id = ?", [1]))["changes"] == 1


@simulated(nodes=3)
async def test_a_refused_drop_names_the_pragma_unless_the_connection_has_chosen(sim):
    await family(sim, "")
    via = sim["n1"]
    with pytest.raises(ConstraintViolation, match=r"^FOREIGN KEY .* in c\..*foreign_keys = OFF"):
        await via.sql("DROP TABLE p")
    with pytest.raises(ConstraintViolation, match=r"^FOREIGN KEY constraint failed$"):
        await via.begin(sql("DROP TABLE p", settings=ON))


@pytest.mark.parametrize("statement", ["REPLACE INTO p VALUES (1, 'new')", "DROP TABLE p"])
@pytest.mark.parametrize("action", ["CASCADE", "SET NULL"])
@simulated(nodes=3)
async def test_an_implicit_delete_changes_children_only_if_chosen(sim, statement, action):
    await family(sim, f"ON DELETE {action}")
    via, children = sim["n1"], "SELECT count(*) FROM c WHERE p = 1"
    with pytest.raises(ConstraintViolation, match="PRAGMA foreign_keys"):
        await via.sql(statement)
    await via.sql("REPLACE INTO p VALUES (15, 'childless')")
    for settings, left in ((OFF, 20), (ON, 0)):
        txn = await via.begin(sql(statement, settings=settings))
        assert await txn.rows(children) == [[left]]
        await txn.rollback()
    await via.sql("DELETE FROM p WHERE id = 1")
    assert await via.rows(children) == [[0]]


@pytest.mark.parametrize(
    ("clause", "settings"),
    [("DEFERRABLE INITIALLY DEFERRED", ON), ("ON DELETE RESTRICT", {"defer_foreign_keys": True})],
)
@simulated(nodes=3)
async def test_a_deferred_key_is_checked_at_the_commit(sim, clause, settings):
    await family(sim, clause)
    orphan, delete = "INSERT INTO c (p) VALUES (50)", "DELETE FROM p WHERE id = 1"
    for statements, commits in (
        ([orphan], False),
        ([delete], False),
        ([delete, "ALTER TABLE c RENAME p TO q", "ALTER TABLE c RENAME TO d"], False),
        (["DROP TABLE p"], False),
        ([orphan, "DELETE FROM c WHERE p = 50"], True),
        ([orphan, "INSERT INTO p VALUES (50, '')"], True),
        ([delete, "INSERT INTO p VALUES (1, '')"], True),
        ([delete, "DROP TABLE c"], True),
    ):
        txn = await sim["n2"].begin(*(sql(each, settings=settings) for each in statements))
        (outcome,) = await asyncio.gather(txn.commit(), return_exceptions=True)
        assert isinstance(outcome, dict if commits else ConstraintViolation), statements
        assert await sim["n3"].rows("PRAGMA foreign_key_check") == []


@simulated(nodes=5)
async def test_a_trigger_reads_and_locks_only_what_it_needs(sim):
    await family(sim)
    await sim["n1"].script(
        "CREATE TABLE sums (p INTEGER PRIMARY KEY, n)",
        "CREATE TABLE emails (address TEXT)",
        "CREATE INDEX by_address ON emails (lower(address))",
        f"{NUMBERS.format(200)} INSERT INTO emails SELECT 'A' || i FROM n",
        "INSERT INTO sums SELECT id, 0 FROM p",
        "CREATE TRIGGER g AFTER INSERT ON c WHEN NEW.p IN (SELECT id FROM p) BEGIN "
        "UPDATE sums SET n = (SELECT count(*) FROM c WHERE p = NEW.p) WHERE p = NEW.p;"
        "DELETE FROM emails WHERE lower(address) = NEW.n; END",
    )
    holder = await sim["n1"].begin()
    assert (await holder.sql("INSERT INTO c (p, n) VALUES (1, 'a7')"))["stats"]["rows_read"] < 40
    await at_once(sim["n2"], "INSERT INTO c (p, n) VALUES (2, 'a8')", "DELETE FROM p WHERE id = 3")
    sibling = await still_waiting(sim["n3"].sql("INSERT INTO c (p) VALUES (1)"))
    await holder.commit()
    await sibling
    assert await sim["n4"].rows("SELECT n FROM sums WHERE p < 3 ORDER BY p") == [[22], [21]]
    assert await sim["n4"].rows("SELECT count(*) FROM emails") == [[198]]


@simulated(nodes=3)
async def test_what_is_set_off_reaches_views_and_watchers_and_a_restore_sets_off_nothing(sim):
    await family(sim)
    via = sim["n1"]
    await via.script(
        "CREATE TABLE log (id INTEGER PRIMARY KEY, p)",
        "CREATE MATERIALIZED VIEW logged AS SELECT p, count(*) FROM log GROUP BY p",
        "CREATE TRIGGER gone AFTER DELETE ON c BEGIN INSERT INTO log (p) VALUES (OLD.p); END",
        "CREATE TRIGGER come AFTER INSERT ON c BEGIN INSERT INTO log (p) VALUES (NEW.p); END",
    )
    await restore(via, "INSERT INTO c VALUES (500, 99, 1)")
    version = (await via.sql("DELETE FROM p WHERE id = 4"))["version"]
    assert await sim["n2"].rows("SELECT * FROM logged") == [[4, 20]]
    for table in ("c", "log"):
        watched = await sim["n3"].request("GET", f"/v1/changes?table={table}&after={version - 1}")
        assert [len(commit["changes"]) for commit in watched["commits"]] == [20]


@simulated(nodes=3, transaction_rows=500, spill_rows=5000)
async def test_a_trigger_that_doubles_its_work_meets_the_limit_on_rows(sim):
    await sim["n1"].script(
        "CREATE TABLE t (n)",
        "CREATE TRIGGER g AFTER INSERT ON t WHEN NEW.n < 60 "
        "BEGIN INSERT INTO t VALUES (NEW.n + 1), (NEW.n + 1); END",
    )
    with pytest.raises(TooLarge, match="spill_rows"):
        await sim["n1"].sql("INSERT INTO t VALUES (1)", settings={"recursive_triggers": True})
    assert await sim["n1"].rows("SELECT count(*) FROM t") == [[0]]


@simulated(nodes=3)
async def test_tables_that_change_outside_sql_take_no_triggers_or_children(sim):
    via = sim["n1"]
    await via.script(
        "CREATE TABLE t (a)", "CREATE MATERIALIZED VIEW m AS SELECT a FROM t GROUP BY a"
    )
    for name in ("kv", "m"):
        with pytest.raises(Unsupported, match="trigger"):
            await via.sql(f"CREATE TRIGGER g AFTER DELETE ON {name} BEGIN SELECT 1; END")
        with pytest.raises(Unsupported, match="foreign key"):
            await via.sql(f"CREATE TABLE c (x REFERENCES {name})")


@simulated(nodes=3)
async def test_only_a_statements_own_rows_count_as_overwritten(sim):
    await family(sim)
    via = sim["n1"]
    await via.script(
        "CREATE TRIGGER g AFTER INSERT ON c BEGIN UPDATE p SET name = name || '+'; END",
        "CREATE VIEW v AS SELECT * FROM p",
        "CREATE TRIGGER h INSTEAD OF UPDATE ON v BEGIN UPDATE p SET name = '' WHERE id = 1; END",
    )
    assert "overwritten" not in await via.sql(
        "INSERT INTO c (p) VALUES (1)", report_overwritten_after=0
    )
    assert "overwritten" in await via.sql("UPDATE v SET name = 1", report_overwritten_after=0)
