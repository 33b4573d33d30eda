"""A function or a collation that this SQLite lacks disables only the object that names it."""

import apsw
import pytest
from msgspec.structs import replace
from twins import STRATEGIES

from quorlite.nodes import sqlite
from quorlite.protocol.errors import SqlError
from quorlite.query.analysis import expressions
from quorlite.query.schema.model import Schema
from support import backed_up, problems, restore, simulated, sql

TABLES = {
    "indexed": "name TEXT",
    "uniquely": "name TEXT",
    "checked": "name TEXT CHECK (slug(name) <> '') CHECK (id > 0)",
    "defaulted": "name TEXT, tag DEFAULT (slug('no tag'))",
    "generated": "name TEXT, tag AS (slug(name)), twice AS (id * 2)",
    "collated": "name TEXT COLLATE backwards",
    "keyed": "name TEXT, UNIQUE (name COLLATE backwards)",
    "viewed": "name TEXT",
}
DEFINITIONS = [
    *(f"CREATE TABLE {t} (id INTEGER PRIMARY KEY, n, {rest})" for t, rest in TABLES.items()),
    "CREATE TABLE bare (id, n, name COLLATE backwards PRIMARY KEY) WITHOUT ROWID",
    "CREATE INDEX by_slug ON indexed (slug(name)) WHERE n",
    "CREATE UNIQUE INDEX one_slug ON uniquely (slug(name))",
    "CREATE INDEX by_name ON collated (name)",
    "CREATE VIEW plain AS SELECT slug(name) FROM viewed",
    "CREATE MATERIALIZED VIEW slugs AS SELECT slug(name), count(*) FROM viewed GROUP BY 1",
]
ROWS = [f"INSERT INTO {t} (id, name) VALUES (1, 'A b'), (2, 'C d')" for t in (*TABLES, "bare")]


def extend(database):
    sqlite.define(database, "slug", lambda text: text.replace(" ", "-"), 1, deterministic=True)
    database.create_collation("backwards", lambda one, other: (one < other) - (one > other))


async def on_another_build(sim, statements):
    with pytest.MonkeyPatch.context() as patch:
        sim.crash(*sim.names)
        patch.setattr(apsw, "connection_hooks", [extend])
        patch.setattr(expressions, "_functions", expressions._functions.__wrapped__)
        patch.setattr(sqlite, "BUILD", "another")
        await sim.restart(*sim.names)
        await sim["n1"].atomic(*map(sql, statements))
        await sim.settled()
        sim.crash(*sim.names)
    await sim.restart(*sim.names)


@pytest.mark.long
@pytest.mark.parametrize("by", ["upgrade", "restore"])
@simulated()
async def test_each_kind_of_object_is_disabled_alone(sim, by):
    n2 = sim["n2"]
    if by == "upgrade":
        await on_another_build(sim, DEFINITIONS + ROWS)
    else:
        await restore(n2, *DEFINITIONS)
        await restore(
            n2,
            *(
                row.replace("name)", "name, tag)").replace("')", "', 0)")
                if "defaulted" in row
                else row
                for row in ROWS
            ),
        )
    for table in (*TABLES, "bare"):
        assert await n2.rows(f"SELECT name FROM {table} ORDER BY id") == [["A b"], ["C d"]]
        assert len(await backed_up(n2, table)) == 2
        assert (await n2.sql(f"UPDATE {table} SET n = 1 WHERE id = 1"))["changes"] == 1
        assert (await n2.sql(f"DELETE FROM {table} WHERE id = 2"))["changes"] == 1
    for table in ("indexed", "generated", "collated", "viewed"):
        await n2.sql(f"INSERT INTO {table} (id, name) VALUES (3, 'E f')")
    for table in ("uniquely", "checked", "defaulted", "keyed", "bare"):
        with pytest.raises(SqlError, match=r"is disabled.*(Drop the|Copy the)"):
            await n2.sql(f"INSERT INTO {table} (id, name) VALUES (3, 'E f')")
    for statement in (
        "SELECT tag FROM generated",
        "UPDATE generated SET n = tag",
        "SELECT * FROM slugs",
    ):
        with pytest.raises(SqlError, match=r"slug.* is disabled"):
            await n2.sql(statement)
    for strategy in STRATEGIES:
        for query in (
            "collated WHERE name = 'z'",
            "bare WHERE name = 'z'",
            "collated JOIN viewed USING (name)",
            "collated GROUP BY name",
        ):
            with pytest.raises(SqlError, match="no such collation"):
                await n2.sql(f"SELECT count(*) FROM {query}", strategy=strategy)
    assert await n2.rows("SELECT id FROM collated WHERE name = 'E f' COLLATE BINARY") == [[3]]
    assert await n2.rows("SELECT twice FROM generated ORDER BY 1") == [[2], [6]]
    assert await n2.rows("SELECT count(*) FROM indexed INDEXED BY by_slug") == [[2]]
    for statement in (
        "CREATE INDEX i ON viewed (slug(name))",
        "CREATE INDEX i ON collated (name)",
        "ALTER TABLE indexed ADD CHECK (slug(name))",
        "CREATE TABLE new (a COLLATE backwards)",
    ):
        with pytest.raises(SqlError, match=r"no such (function|collation)"):
            await n2.sql(statement)

    said = " ".join(await problems(n2))
    assert all(name in said for name in (*TABLES.keys() - {"viewed"}, "bare", "slugs"))
    version = (await n2.sql("SELECT 1"))["version"]
    manifest = await n2.request("GET", f"/v1/backup/manifest?version={version}")
    assert {t["name"]: t["disabled"] for t in manifest["tables"] if t["disabled"]} == {
        "slugs": "no such function: slug"
    }
    await n2.script(
        "REINDEX",
        "CREATE INDEX by_n ON viewed (n)",
        "ALTER TABLE collated RENAME name TO title",
        "DROP INDEX one_slug",
        "INSERT INTO uniquely (name) VALUES ('A b')",
        "ALTER TABLE checked DROP CONSTRAINT disabled_1",
        "INSERT INTO checked (name) VALUES ('')",
        "ALTER TABLE generated DROP tag",
        "DROP MATERIALIZED VIEW slugs",
        "DROP VIEW plain",
        *(f"DROP TABLE {table}" for table in (*TABLES, "bare")),
    )
    assert await problems(n2) == []


@simulated()
async def test_definitions_that_this_sqlite_cannot_parse_do_not_take_the_schema_down(sim):
    encode = Schema.encode

    def in_another_dialect(schema):
        written = (replace(d, sql=d.sql.replace("/**/", "FROM")) for d in schema.definitions)
        return encode(replace(schema, definitions=tuple(written)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Schema, "encode", in_another_dialect)
        statements = [
            "CREATE TABLE other (a)",
            "CREATE TABLE t (a TEXT /**/ PRIMARY KEY, b UNIQUE, g AS (b))",
            "INSERT INTO t VALUES ('x', 1), ('y', 2)",
            "CREATE INDEX i ON other (a /**/)",
            "CREATE VIEW v AS SELECT /**/ 1",
        ]
        await on_another_build(sim, statements)
    n1 = sim["n1"]
    await n1.script("INSERT INTO other VALUES (1)", "DELETE FROM t WHERE a = 'y'")
    assert await n1.rows("SELECT a, b FROM t") == [["x", 1]]
    for statement in ("INSERT INTO t (a) VALUES ('x')", "SELECT * FROM v"):
        with pytest.raises(SqlError, match="is disabled"):
            await n1.sql(statement)
    await n1.script("DROP VIEW v", "DROP INDEX i", "DROP TABLE t")
    assert await problems(n1) == []
