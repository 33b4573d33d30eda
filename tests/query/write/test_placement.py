"""A table's placement through the rebuilds of migration tools, and ALTER TABLE ... SET."""

import asyncio

import pytest

from quorlite.protocol.errors import (
    ConstraintViolation,
    NotFound,
    SqlError,
    Unsupported,
)
from quorlite.query.schema.table_options import DEFAULTS, TableOptions, options_of
from support import Cluster, restore, simulated, sql, still_waiting

COLUMNS = "(id INTEGER PRIMARY KEY, shop INT, code TEXT UNIQUE)"
PLACED = f"CREATE TABLE t {COLUMNS} WITH (shard_key = 'shop', replicas = 2, nodes = 'n1,n2,n3')"
OPTIONS = TableOptions(("shop",), 2, ("n1", "n2", "n3"))
ROWS = [[1, 7, "a"], [2, 8, "b"], [5, 7, "c"]]
FILL = "INSERT INTO t VALUES (1, 7, 'a'), (2, 8, 'b'), (5, 7, 'c')"
NUMBERS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {})"


def swap(new, copy, columns=COLUMNS):
    return [
        f"CREATE TABLE {new} {columns}",
        f"INSERT INTO {new} {copy}",
        "DROP TABLE t",
        f"ALTER TABLE {new} RENAME TO t",
    ]


def there_and_back(kind):
    return [
        f'CREATE {kind} "at" {COLUMNS}',
        'INSERT INTO "at" ("id","shop","code") SELECT "id","shop","code" FROM "t"',
        'DROP TABLE "t"',
        f'CREATE TABLE "t" {COLUMNS}',
        'INSERT INTO "t" ("id","shop","code") SELECT "id","shop","code" FROM "at"',
        'DROP TABLE "at"',
    ]


REBUILDS = {
    "twelve steps": swap("x", "SELECT * FROM t"),
    "alembic": swap("_alembic_tmp_t", "(id, shop, code) SELECT t.id, t.shop, t.code FROM t"),
    "django": swap('"new__t"', """SELECT "id", coalesce("shop", 0), "code" FROM "t" """),
    "sqlite-utils": swap('"t_new_1f"', '("rowid", shop, code) SELECT "rowid", shop, code FROM t'),
    "drizzle": swap("`__new_t`", '("id", "shop", "code") SELECT "id", "shop", "code" FROM `t`'),
    "by the program": swap("new_t", FILL.removeprefix("INSERT INTO t")),
    "keeping the old": [
        *swap("x", "SELECT * FROM t WHERE id > 0")[:2],
        "ALTER TABLE t RENAME TO kept",
        "ALTER TABLE x RENAME TO t",
    ],
    "old renamed first": [
        "ALTER TABLE t RENAME TO old",
        f"CREATE TABLE t {COLUMNS}",
        "INSERT INTO t SELECT * FROM old",
        "DROP TABLE old",
    ],
    "there and back": there_and_back("TABLE"),
    "as a query": [
        "CREATE TABLE saved AS SELECT * FROM t",
        "DROP TABLE t",
        "CREATE TABLE t AS SELECT * FROM saved",
    ],
    "rails": there_and_back("TEMPORARY TABLE"),
}


async def options(sim, table="t"):
    node = sim.node("n4").coordinator
    await sim["n4"].sql("SELECT count(*) FROM sqlite_master")
    schema = node.schemas.latest
    return options_of(schema.relations[table], schema, node.cluster.placement.catalog)


@pytest.fixture(scope="module")
def cluster():
    with Cluster(nodes=4, transaction_rows=40) as sim:
        sim.run(sim["n1"].atomic({"op": "grant", "lease": "own", "ttl": 1e6}))
        yield sim


@pytest.fixture
def run(cluster):
    """Run a scenario on a cluster that has only the placed table `t`."""

    async def start():
        listed = "SELECT name FROM sqlite_master WHERE type = 'table' ORDER BY rowid DESC"
        names = {name for [name] in await cluster["n1"].rows(listed)} - {"sqlite_sequence"}
        drops = [f'DROP TABLE "{name}"' for name in sorted(names)]
        await cluster["n1"].atomic(*map(sql, [*drops, PLACED, FILL]))

    cluster.run(start())
    return cluster.run


def connection_of(tool):
    return {"settings": {"lease": "own"}} if tool == "rails" else {}


def each_tool(*quick):
    marked = [pytest.param(t, marks=() if t in quick else pytest.mark.long) for t in REBUILDS]
    return pytest.mark.parametrize("tool", marked)


@each_tool("alembic", "django", "sqlite-utils", "rails")
def test_a_rebuild_just_under_the_limit_keeps_the_placement(cluster, run, tool):
    own_rows = tool in ("by the program", "there and back", "as a query")
    more = [] if own_rows else [[i, i % 3, f"k{i}"] for i in range(6, 42)]
    if more:
        run(cluster["n1"].atomic(*[sql("INSERT INTO t VALUES (?, ?, ?)", row) for row in more]))
    run(cluster["n2"].atomic(*[sql(text, **connection_of(tool)) for text in REBUILDS[tool]]))
    assert run(options(cluster)) == OPTIONS
    assert run(cluster["n3"].rows("SELECT * FROM t ORDER BY id")) == ROWS + more
    assert run(cluster["n3"].rows("SELECT id FROM t WHERE shop = 8 AND code = 'b'")) == [[2]]


@each_tool("twelve steps", "by the program", "old renamed first", "as a query")
def test_each_step_may_be_a_transaction_of_its_own_on_any_node(cluster, run, tool):
    for step, text in enumerate(REBUILDS[tool]):
        run(cluster[f"n{step % 4 + 1}"].sql(text, **connection_of(tool)))
    assert run(options(cluster)) == OPTIONS
    assert run(cluster["n1"].rows("SELECT * FROM t ORDER BY id")) == ROWS


@pytest.mark.parametrize(
    ("columns", "copy", "shard_key"),
    [
        ("(store, id)", "(id, store) SELECT id, shop FROM t", ("store",)),
        ("(id, store, code)", "SELECT * FROM t", ("store",)),
        ("(id, store TEXT)", "SELECT id, CAST(t.shop AS TEXT) AS s FROM t", ("store",)),
        ("(shop, code)", "SELECT code, shop FROM t", ("code",)),
        ("(twin, shop)", "SELECT shop, shop FROM t", ("shop",)),
        ("(id, shop)", "SELECT id, shop + 1 FROM t", ("shop",)),
        ("(id, big)", "SELECT id, shop > 7 FROM t", ()),
        ("(id, shop AS (id))", "SELECT id FROM t", ()),
    ],
)
def test_the_shard_key_follows_its_values(cluster, run, columns, copy, shard_key):
    run(cluster["n1"].atomic(*map(sql, swap("x", copy, columns))))
    assert run(options(cluster)) == TableOptions(shard_key, 2, OPTIONS.nodes)


@pytest.mark.parametrize(
    ("steps", "table", "expected"),
    [
        (swap("x", "SELECT * FROM t", f"{COLUMNS} WITH (replicas = 'all')"), "t", ((), "all")),
        (swap("x", "SELECT * FROM t", f"{COLUMNS} WITH (shard_key = DEFAULT)"), "t", ()),
        (["CREATE TABLE archive AS SELECT * FROM t", "DROP TABLE t"], "archive", ()),
        (["DROP TABLE t", f"CREATE TABLE t {COLUMNS}", FILL], "t", ()),
        (["ALTER TABLE t RENAME TO old", f"CREATE TABLE t {COLUMNS}", "DROP TABLE old"], "t", ()),
        (["CREATE TABLE other (shop)", "DROP TABLE t", "ALTER TABLE other RENAME TO t"], "t", ()),
        (["DROP TABLE t", f"CREATE TABLE t2 {COLUMNS}", "ALTER TABLE t2 RENAME TO t"], "t", ()),
    ],
)
def test_no_other_table_gets_the_placement(cluster, run, steps, table, expected):
    run(cluster["n1"].script(*steps))
    assert run(options(cluster, table)) == TableOptions(*expected)


@pytest.mark.parametrize("way", ["twelve steps", "old renamed first", "as a query", "rails"])
def test_a_table_past_the_limit_keeps_its_placement_and_can_be_moved(cluster, run, way):
    via, own = cluster["n1"], {"lease": "own"}
    run(via.sql(f"{NUMBERS.format(60)} INSERT INTO t SELECT i + 10, i, i FROM n"))
    rows = run(via.rows("SELECT * FROM t ORDER BY id"))
    run(via.atomic(*(sql(step, settings=own) for step in REBUILDS[way])))
    assert run(options(cluster)) == OPTIONS
    run(via.sql("ALTER TABLE t SET (shard_key = 'code')"))
    assert run(options(cluster)) == TableOptions(("code",), 2, OPTIONS.nodes)
    assert run(cluster["n4"].rows("SELECT * FROM t ORDER BY id")) == rows
    assert run(cluster["n4"].rows("SELECT shop FROM t WHERE code = '9'")) == [[9]]


def test_dropping_a_column_of_the_shard_key_leaves_the_primary_key(cluster, run):
    run(cluster["n1"].sql("ALTER TABLE t DROP shop"))
    assert run(options(cluster)) == TableOptions((), 2, OPTIONS.nodes)
    assert run(cluster["n2"].rows("SELECT * FROM t WHERE id = 5")) == [[5, "c"]]


def test_a_savepoint_brings_back_the_writes_to_a_table_that_was_moved_or_dropped(cluster, run):
    steps = ["INSERT INTO t VALUES (6, 1, 'd')", "SAVEPOINT s", "ALTER TABLE t SET (replicas = 1)"]
    steps += ["CREATE TABLE x (a)", "DROP TABLE t", "ROLLBACK TO s"]
    run(run(cluster["n1"].begin(*map(sql, steps))).commit())
    assert run(options(cluster)) == OPTIONS
    assert run(cluster["n2"].rows("SELECT * FROM t ORDER BY id")) == [*ROWS, [6, 1, "d"]]


def test_set_changes_only_the_options_that_it_names(cluster, run):
    for given, expected in [
        ("shard_key = 'code, shop'", TableOptions(("code", "shop"), 2, OPTIONS.nodes)),
        ("nodes = 'n2,n3,n4'", TableOptions(("code", "shop"), 2, ("n2", "n3", "n4"))),
        ("replicas = 1, shard_key = DEFAULT", TableOptions((), 1, ("n2", "n3", "n4"))),
        ("nodes = DEFAULT, replicas = 'all'", TableOptions((), "all")),
        ("replicas = DEFAULT", DEFAULTS),
    ]:
        run(cluster["n1"].sql(f"ALTER TABLE main.'t' SET ({given})"))
        assert run(options(cluster)) == expected
        assert run(cluster["n2"].rows("SELECT * FROM t ORDER BY id")) == ROWS


def test_a_wrong_set_changes_nothing(cluster, run):
    for text, error, message in [
        ("t SET (shard_key = 'nope')", SqlError, "not a stored column"),
        ("t SET (replicas = 4)", SqlError, "from 1 to 3"),
        ("t SET (nodes = 'n9')", SqlError, "no such node"),
        ("t SET (colour = 1)", SqlError, "no such table option"),
        ("t SET (replicas)", SqlError, "each table option once"),
        ("t SET ()", SqlError, "syntax error"),
        ("other.t SET (replicas = 1)", SqlError, "no such table: other.t"),
        ("kv SET (replicas = 1)", Unsupported, "Placing kv"),
    ]:
        with pytest.raises(error, match=message):
            run(cluster["n1"].sql(f"ALTER TABLE {text}"))
    assert run(options(cluster)) == OPTIONS


@simulated(nodes=4)
async def test_a_moved_table_keeps_all_that_it_had(sim):
    await sim["n1"].script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY AUTOINCREMENT, gone, shop, code UNIQUE)",
        "CREATE INDEX by_shop ON t (shop)",
        "CREATE MATERIALIZED VIEW sizes AS SELECT shop, count(*) AS n FROM t GROUP BY shop",
        "INSERT INTO t VALUES (1, 0, 7, 'a'), (2, 0, 8, 'b'), (90, 0, 7, 'z')",
        "DELETE FROM t WHERE id = 90",
        "ALTER TABLE t DROP gone",
        "CREATE TABLE plain (a)",
        "INSERT INTO plain (rowid, a) VALUES (4, 'x'), (9, 'y')",
    )
    before = await sim["n2"].sql("SELECT * FROM t ORDER BY id")
    writer = await sim["n3"].begin(sql("UPDATE t SET code = 'B' WHERE id = 2"))
    change = await still_waiting(
        sim["n1"].atomic(
            sql("ALTER TABLE t ADD extra DEFAULT 3"),
            sql("INSERT INTO t VALUES (3, 8, 'c', 4)"),
            sql("DELETE FROM t WHERE id = 1"),
            sql("ALTER TABLE t SET (shard_key = 'shop', nodes = 'n3,n4')"),
            sql("UPDATE t SET shop = 9 WHERE code = 'c'"),
            sql("ALTER TABLE plain SET (shard_key = 'a')"),
        )
    )
    await writer.commit()
    await change
    via = sim["n2"]
    assert await via.rows("SELECT * FROM t ORDER BY id") == [[2, 8, "B", 3], [3, 9, "c", 4]]
    with pytest.raises(ConstraintViolation, match=r"t\.code"):
        await via.sql("INSERT INTO t (code) VALUES ('B')")
    with pytest.raises(ConstraintViolation, match=r"t\.id"):
        await via.sql("INSERT INTO t (id, shop) VALUES (2, 1)")
    assert await via.rows("INSERT INTO t (shop) VALUES (8) RETURNING id > 90") == [[1]]
    assert await via.rows("SELECT * FROM sizes ORDER BY 1") == [[8, 2], [9, 1]]
    assert await options(sim, "sizes") == TableOptions((), None, ("n3", "n4"))
    await via.sql("INSERT INTO plain VALUES ('z')")
    plain = await via.rows("SELECT min(rowid, 10), a FROM plain ORDER BY rowid")
    assert plain == [[4, "x"], [9, "y"], [10, "z"]]

    past = await sim["n4"].begin(read_only=True, as_of=before["version"])
    assert await past.rows("SELECT * FROM t ORDER BY id") == before["rows"]
    assert await past.rows("SELECT * FROM sizes ORDER BY 1") == [[7, 1], [8, 1]]
    with pytest.raises(NotFound, match="another placement"):
        for _ in range(3):
            before = await via.request("GET", f"/v1/changes?table=t&after={before['version']}")


@simulated(nodes=4)
async def test_a_move_is_rolled_back_and_loses_no_racing_write(sim):
    await sim["n1"].script(PLACED, FILL)
    txn = await sim["n1"].begin(sql("ALTER TABLE t SET (shard_key = 'code')"))
    assert await txn.rows("SELECT * FROM t ORDER BY id") == ROWS
    await txn.rollback()
    assert await options(sim) == OPTIONS

    async def insert(name):
        for _ in range(5):
            await sim[name].sql("INSERT INTO t (shop) VALUES (1)")

    move = sim["n1"].sql("ALTER TABLE t SET (shard_key = 'id', nodes = DEFAULT)")
    await asyncio.gather(insert("n2"), move, insert("n3"))
    assert await sim["n4"].rows("SELECT count(DISTINCT id) FROM t") == [[13]]


@simulated(nodes=4)
async def test_rows_that_break_a_constraint_are_moved_or_refused_but_never_merged(sim):
    await restore(sim["n1"], PLACED, "INSERT INTO t VALUES (1, 7, 'a'), (1, 8, 'a')")
    with pytest.raises(ConstraintViolation, match=r"UNIQUE constraint failed: t\.id"):
        await sim["n1"].sql("ALTER TABLE t SET (shard_key = DEFAULT)")
    await sim["n1"].sql("ALTER TABLE t SET (replicas = 3)")
    assert await sim["n2"].rows("SELECT shop FROM t WHERE code = 'a' ORDER BY 1") == [[7], [8]]


@simulated(nodes=4)
async def test_a_move_fires_nothing_and_leaves_triggers_and_foreign_keys_working(sim):
    await sim["n1"].script(
        PLACED,
        FILL,
        "CREATE TABLE child (id REFERENCES t ON DELETE CASCADE DEFERRABLE INITIALLY DEFERRED)",
        "CREATE TABLE log (line)",
        "CREATE TRIGGER added AFTER INSERT ON t BEGIN INSERT INTO log VALUES ('in'); END",
        "CREATE TRIGGER gone AFTER DELETE ON t BEGIN INSERT INTO log VALUES ('out'); END",
    )
    await sim["n2"].sql("INSERT INTO child VALUES (1), (2)")
    await sim["n3"].sql("DELETE FROM t WHERE id = 99")
    move_child = "ALTER TABLE child SET (shard_key = 'id')"
    with pytest.raises(ConstraintViolation, match="FOREIGN KEY"):
        await sim["n1"].atomic(sql("INSERT INTO child VALUES (99)"), sql(move_child))
    await sim["n1"].sql(move_child)
    await sim["n3"].sql("DELETE FROM t WHERE id = 1")
    await sim["n1"].sql("ALTER TABLE t SET (shard_key = DEFAULT)")
    await sim["n2"].sql("INSERT INTO child VALUES (5)")
    await sim["n3"].sql("DELETE FROM t WHERE id = 2")
    await sim["n1"].sql("DROP TABLE IF EXISTS temp.t")
    assert await sim["n4"].rows("SELECT * FROM child") == [[5]]
    assert await sim["n4"].rows("SELECT * FROM log") == [["out"], ["out"]]
