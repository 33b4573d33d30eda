"""Changes of schema among triggers and foreign keys, chosen rowids, and temporary tables."""

import pytest

from quorlite.protocol.errors import ConstraintViolation, SqlError, Unsupported
from support import simulated, sql

LISTING = "SELECT type, name, tbl_name, sql FROM sqlite_master WHERE name <> 'kv'"
FAMILY = (
    "CREATE TABLE parent (id INTEGER PRIMARY KEY, name, spare)",
    "CREATE TABLE child (id INTEGER PRIMARY KEY, parent REFERENCES parent (id))",
    "CREATE TABLE log (line)",
    "CREATE UNIQUE INDEX names ON parent (name)",
    "CREATE VIEW named AS SELECT parent.name FROM parent",
    "CREATE TRIGGER names AFTER UPDATE OF name ON parent BEGIN INSERT INTO log SELECT 1; END",
    "CREATE TRIGGER parent AFTER DELETE ON child BEGIN UPDATE parent SET spare = 1; END",
    "CREATE TRIGGER adding INSTEAD OF INSERT ON named BEGIN INSERT INTO log SELECT new.name; END",
    "INSERT INTO parent VALUES (1, 'a', NULL)",
    "INSERT INTO child VALUES (1, 1)",
)


@pytest.mark.long
def test_changes_of_schema_treat_triggers_and_references_as_sqlite_does(twins):
    twins.script(*FAMILY)
    for step, change in enumerate(
        [
            "CREATE INDEX spares ON parent (spare)",
            "REINDEX parent",
            "REINDEX adding",
            "ANALYZE adding",
            "DROP INDEX spares",
            "ALTER TABLE parent DROP COLUMN spare",
            "ALTER TABLE child DROP COLUMN parent",
            "ALTER TABLE child ADD mother REFERENCES parent DEFAULT 1",
            "ALTER TABLE parent RENAME name TO title",
            "ALTER TABLE parent RENAME id TO number",
            "ALTER TABLE log RENAME TO diary",
            "ALTER TABLE parent RENAME TO adult",
            "DROP TRIGGER parent",
            "DROP TRIGGER parent",
            "DROP TRIGGER IF EXISTS child",
            "ALTER TABLE adult DROP COLUMN spare",
            "DROP TABLE diary",
            "ALTER TABLE adult RENAME TO parent",
            "DROP VIEW named",
            "DROP TABLE child",
            "DROP TABLE adult",
        ]
    ):
        twins.via = f"n{step % 5 + 1}"
        twins.check(change)
        twins.check(LISTING)
        twins.via = f"n{(step + 2) % 5 + 1}"
        for write in ("UPDATE parent SET name = 'b'", "INSERT INTO named VALUES (1)"):
            twins.check(write)
        twins.check("SELECT * FROM log")
    twins.via = "n1"


@pytest.mark.long
@pytest.mark.parametrize("foreign_keys", [None, False, True])
@pytest.mark.parametrize("legacy", [False, True])
def test_a_rename_follows_the_settings_of_its_connection(twins, legacy, foreign_keys):
    twins.script(*FAMILY[:-2])
    rename = "ALTER TABLE parent RENAME TO old"
    settings = {"legacy_alter_table": legacy, "foreign_keys": foreign_keys}
    twins.sim.run(twins.sim["n2"].atomic(sql(rename, settings=settings)))
    was = twins.sqlite.pragma("foreign_keys")
    twins.sqlite.execute(
        f"PRAGMA legacy_alter_table = {legacy}; PRAGMA foreign_keys = {bool(foreign_keys)};"
        f"{rename}; PRAGMA legacy_alter_table = 0; PRAGMA foreign_keys = {was}"
    )
    twins.check(LISTING)
    twins.check("SELECT * FROM named")


@simulated()
async def test_an_added_reference_makes_no_orphans(sim):
    via = sim["n1"]
    await via.script(*FAMILY)
    add = "ALTER TABLE child ADD {} REFERENCES parent DEFAULT {}".format
    with pytest.raises(SqlError, match="Cannot add a REFERENCES column with non-NULL default"):
        await via.atomic(sql(add("a", 1), settings={"foreign_keys": True}))
    with pytest.raises(ConstraintViolation, match="FOREIGN KEY"):
        await via.sql(add("a", 2))
    await via.sql(add("a", "'1'"))
    await via.atomic(sql(add("b", 2), settings={"foreign_keys": False}))
    await via.sql("ALTER TABLE log ADD c REFERENCES parent DEFAULT 2")
    assert await via.rows("SELECT a, b FROM child") == [["1", 2]]


@pytest.mark.parametrize("table", ["(a TEXT PRIMARY KEY, b)", "(a, b) WITH (shard_key = 'a')"])
def test_the_rowid_of_a_table_that_has_another_key_can_be_set(twins, table):
    twins.script(f"CREATE TABLE t {table}", "INSERT INTO t VALUES ('x', 1), ('y', 2)")
    for step, write in enumerate(
        [
            "INSERT INTO t (rowid, a) VALUES (2, 'z')",
            "INSERT INTO t (rowid, a) VALUES (7, 'z')",
            "ALTER TABLE t ADD oid",
            "INSERT INTO t (rowid, a) VALUES (1, 'w')",
            "REPLACE INTO t (_rowid_, a) VALUES (1, 'w')",
            "UPDATE t SET rowid = 7 WHERE a = 'y'",
            "UPDATE OR REPLACE t SET rowid = 7 WHERE a = 'y'",
            "INSERT INTO t (rowid, a) SELECT rowid + 10, a || a FROM t",
            "DELETE FROM t WHERE rowid = 11",
            "INSERT OR IGNORE INTO t (rowid, a) VALUES (11, 'p'), (17, 'q')",
        ]
    ):
        twins.via = f"n{step % 5 + 1}"
        twins.check(write)
        twins.check("SELECT rowid, * FROM t")
    twins.via = "n1"
    twins.script("INSERT INTO t (a) VALUES ('last')")
    twins.check("SELECT a FROM t ORDER BY rowid", ordered=True)


def test_temporary_objects_work_inside_a_transaction(twins):
    twins.script("CREATE TABLE t (a PRIMARY KEY, b)", "INSERT INTO t VALUES (1, 2), (3, 4)")
    with twins.transaction():
        twins.script(
            "CREATE TEMP TABLE x AS SELECT * FROM t",
            'CREATE TABLE IF NOT EXISTS "temp".y (id INTEGER PRIMARY KEY, c UNIQUE)',
            "CREATE TEMPORARY TABLE IF NOT EXISTS y (other)",
            "CREATE INDEX by_b ON x (b)",
            "CREATE TEMP VIEW v AS SELECT a, c FROM temp.x JOIN y ON a = id",
            "CREATE TEMP TRIGGER quiet AFTER DELETE ON main.t BEGIN DELETE FROM y; END",
            "INSERT INTO temp.y (c) VALUES ('p'), ('q')",
            "ALTER TABLE temp.x RENAME TO z",
            "UPDATE t SET b = (SELECT c FROM v WHERE v.a = t.a)",
        )
        for query in [
            "INSERT INTO y (c) VALUES ('p')",
            "SELECT temp.b FROM z AS temp WHERE b = 4",
            "SELECT * FROM temp.v",
            "SELECT * FROM temp.t",
            "DROP TABLE IF EXISTS temp.t",
            LISTING,
            "SELECT type, name, tbl_name FROM sqlite_temp_master",
            "SELECT sql FROM temp.sqlite_master WHERE name = 'y'",
            "PRAGMA temp.table_info(y)",
            "PRAGMA main.table_info(y)",
            "SELECT name FROM pragma_index_list('z')",
            "DELETE FROM t WHERE a = 1",
            "SELECT * FROM y",
        ]:
            twins.check(query)
        assert twins.sim.run(twins.sim["n2"].rows("SELECT name FROM sqlite_temp_master")) == []
        twins.script("DROP TRIGGER temp.quiet", "DROP VIEW v", "DROP TABLE temp.y", "DROP TABLE z")
    twins.query("SELECT * FROM t")
    twins.check(LISTING)


@simulated()
async def test_what_a_temporary_table_cannot_do_is_refused_and_loses_nothing(sim):
    via = sim["n1"]
    await via.script("CREATE TABLE t (a)", "INSERT INTO t VALUES (1)")
    save = "CREATE TEMP TABLE saved AS SELECT * FROM t"
    with pytest.raises(Unsupported, match="temporary table saved past the end"):
        await via.sql(save)
    txn = await via.begin(sql(save))
    for text in [
        "CREATE TEMP TABLE IF NOT EXISTS t (a)",
        "CREATE TABLE IF NOT EXISTS saved (a)",
        "DROP TABLE IF EXISTS main.saved",
        "INSERT INTO saved SELECT name FROM sqlite_master WHERE name <> 'kv'",
    ]:
        with pytest.raises(Unsupported):
            await txn.sql(text)
    await txn.sql("DROP TABLE t")
    with pytest.raises(Unsupported, match="nothing was committed"):
        await txn.commit()
    assert await sim["n2"].rows("SELECT * FROM t") == [[1]]

    logged = sim.count("n2", "tables")
    await via.atomic(sql(save), sql("DROP TABLE saved"))
    await sim.settled()
    assert sim.count("n2", "tables") == logged
