"""Changes of schema among triggers and foreign keys, and chosen rowids."""

import pytest

from quorlite.protocol.errors import ConstraintViolation, SqlError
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
