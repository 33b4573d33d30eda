"""A statement that SQLite answers from an index reads only the rows that it needs."""

import asyncio

import pytest

from quorlite.nodes import index_build, index_reads, layout
from support import Cluster, simulated, sql

NUMBERS = "WITH RECURSIVE n(i) AS (SELECT {} UNION ALL SELECT i + 1 FROM n WHERE i < {})"
NEWEST = "SELECT * FROM posts ORDER BY created DESC LIMIT 20"
# Each statement has the most rows that it may read on three nodes, and the most rounds.
STATEMENTS = {
    "SELECT * FROM published WHERE id = 77": (1, 1),
    "WITH p AS (SELECT * FROM posts) SELECT * FROM p WHERE id = 77": (1, 1),
    "SELECT * FROM (SELECT * FROM posts) WHERE id = 77": (1, 1),
    "SELECT EXISTS (SELECT 1 FROM posts WHERE status = 'pub')": (4, 1),
    "SELECT * FROM posts WHERE id IN (SELECT value FROM json_each('[1, 5, 9]'))": (3, 1),
    f"SELECT name FROM ({NEWEST}) JOIN users u ON u.id = user_id": (40, 2),
    NEWEST.replace("*", "(SELECT name FROM users WHERE id = user_id)"): (40, 2),
    NEWEST.replace("posts", "posts JOIN users u ON u.id = user_id"): (40, 2),
    "SELECT * FROM posts ORDER BY created DESC, body LIMIT 5": (40, 2),
    "SELECT * FROM posts WHERE (created, id) < (50, 50) ORDER BY created DESC, id DESC LIMIT 5": (
        40,
        2,
    ),
    "SELECT * FROM published WHERE json_extract(body, '$.serial') = 77": (1, 1),
    "SELECT * FROM people WHERE email = '77@x'": (1, 1),
    "WITH p AS (SELECT * FROM posts) SELECT id FROM p WHERE status = 'draft' AND created > 0": (
        2,
        1,
    ),
    "SELECT * FROM posts WHERE (user_id, created) > (7, 500) ORDER BY user_id, created LIMIT 2": (
        2,
        1,
    ),
    "SELECT * FROM posts WHERE user_id IN (3, 4, '3') ORDER BY created DESC LIMIT 2": (4, 1),
    "SELECT * FROM users WHERE id = 3 AND id NOT IN (SELECT user_id FROM posts)": (9, 2),
    "SELECT * FROM kv WHERE value ->> '$.email' IN (SELECT value FROM json_each('[\"7@x\"]'))": (
        1,
        1,
    ),
    "SELECT max(id) FROM posts": (4, 1),
    "SELECT min(created) FROM posts": (4, 1),
    "SELECT * FROM posts WHERE slug = 'post-77'": (1, 1),
    "SELECT * FROM posts WHERE json_extract(body, '$.serial') = 77": (1, 1),
    "SELECT * FROM posts WHERE status = 'draft' ORDER BY created": (2, 1),
    "SELECT * FROM posts WHERE created = 5 OR slug = 'post-9'": (2, 1),
    "SELECT * FROM posts WHERE created > 1e9 * julianday('now')": (0, 1),
    "SELECT id > 0 FROM posts WHERE id >= (SELECT abs(random()) % 100) LIMIT 1": (1, 1),
    "SELECT * FROM kv WHERE key >= 'user/77/' AND key < 'user/770'": (1, 1),
    "SELECT * FROM kv WHERE key LIKE 'user/77/%'": (1, 1),
    "SELECT * FROM kv WHERE key GLOB 'user/77/*'": (1, 1),
    "SELECT * FROM kv WHERE value ->> '$.email' = '77@x'": (1, 1),
    "EXPLAIN ANALYZE DELETE FROM posts WHERE id IN (SELECT id FROM posts LIMIT 50)": (50, 3),
}


@pytest.fixture(scope="module")
def blog():
    with Cluster(nodes=3) as sim:
        posts = "i, 1 + i % 100, i, iif(i IN (40, 41), 'draft', 'pub'), json_object('serial', i)"
        keys = "'user/' || i || '/a', json_object('email', i || '@x')"
        script = sim["n1"].script(
            "CREATE TABLE users (id INTEGER PRIMARY KEY, name TEXT)",
            "CREATE TABLE posts (id INTEGER PRIMARY KEY, user_id INT, created INT, status TEXT, "
            "body TEXT, slug TEXT AS ('post-' || id))",
            "CREATE INDEX by_time ON posts (created, id)",
            "CREATE INDEX by_user ON posts (user_id, created)",
            "CREATE INDEX by_slug ON posts (slug)",
            "CREATE INDEX by_serial ON posts (json_extract(body, '$.serial'))",
            "CREATE INDEX drafts ON posts (created) WHERE status = 'draft'",
            "CREATE INDEX by_email ON kv (value ->> '$.email')",
            "CREATE VIEW published AS SELECT * FROM posts WHERE status = 'pub'",
            "CREATE VIEW people AS SELECT key, value ->> '$.email' AS email FROM kv",
            f"{NUMBERS.format(1, 100)} INSERT INTO users SELECT i, 'u' || i FROM n",
            f"{NUMBERS.format(1, 1200)} INSERT INTO posts SELECT {posts} FROM n",
            f"{NUMBERS.format(1, 300)} INSERT INTO kv SELECT {keys} FROM n",
        )
        sim.run(script)
        yield sim


@pytest.mark.parametrize("statement", STATEMENTS)
def test_rows_and_rounds(blog, statement):
    answer = blog.run(blog["n1"].sql(statement))
    stats, (rows, rounds) = answer["stats"], STATEMENTS[statement]
    assert stats["strategies"] == ["index"]
    assert stats["rows_read"] <= rows and 0 < stats["rounds"] <= rounds
    if "plan" not in answer and "random" not in statement:
        assert answer["rows"] == blog.run(blog["n1"].rows(statement, strategy="ship"))


def test_a_parameter_can_meet_a_partial_index_on_one_run_and_not_the_next(blog):
    query = "SELECT count(*) FROM posts WHERE status = ? AND created < 100"
    answers = [blog.run(blog["n1"].sql(query, [status])) for status in ("draft", "pub", "draft")]
    assert [answer["rows"] for answer in answers] == [[[2]], [[97]], [[2]]]
    assert [answer["stats"]["rows_read"] for answer in answers] == [2, 99, 2]


def test_many_rows_go_to_a_bulk_plan_unless_that_would_copy_more(blog, monkeypatch):
    monkeypatch.setattr("quorlite.query.execute.searcher.FREE_ROWS", 50)
    for table, strategies in (("posts", []), ("published", ["index"])):
        answer = blog.run(blog["n1"].sql(f"SELECT sum(id) FROM {table} WHERE created > 1000"))
        assert (answer["rows"], answer["stats"]["strategies"]) == ([[220100]], strategies)


def test_explain_analyze_shows_rows_rounds_and_locks(blog):
    lines = blog.run(blog["n1"].rows("EXPLAIN ANALYZE DELETE FROM posts WHERE created < 3"))
    assert [line for (line,) in lines[1:]] == [
        "└─ search posts by index by_time (created < ?)",
        "read 2 rows in 3 rounds, and took 4 locks",
    ]


async def numbers(sim, rows):
    await sim["n1"].script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, n INT)",
        f"{NUMBERS.format(1, rows)} INSERT INTO t SELECT i, i FROM n",
    )


@simulated(nodes=3)
async def test_deleted_rows_are_not_gone_through(sim):
    await numbers(sim, 500)
    await sim["n1"].script("CREATE INDEX by_n ON t (n)", "DELETE FROM t WHERE n < 500")
    await asyncio.sleep(1)
    steps, connection = [], sim.node("n1").database.connection
    connection.set_progress_handler(lambda: steps.append(None) or False, 100)
    for column in ("id", "n"):
        assert await sim["n1"].rows(f"SELECT id FROM t ORDER BY {column} LIMIT 1") == [[500]]
    assert len(steps) < 10


@pytest.mark.parametrize(("nearly", "strategies"), [(1000, ["index"]), (0, [])])
@simulated(nodes=3)
async def test_an_index_that_is_being_built_is_waited_for_or_done_without(
    sim, monkeypatch, nearly, strategies
):
    await numbers(sim, 100)
    await asyncio.sleep(1)
    for name, rows in (("INDEX_AT_ONCE", 10), ("NEARLY_INDEXED", nearly)):
        monkeypatch.setattr(layout, f"{name}_ROWS", rows)
    monkeypatch.setattr(index_build, "LOADED_ROWS", 1)
    await sim["n1"].sql("CREATE INDEX by_n ON t (n)")
    answer = await sim["n1"].sql("SELECT id FROM t WHERE n = 7")
    assert (answer["rows"], answer["stats"]["strategies"]) == ([[7]], strategies)


@simulated(nodes=3)
async def test_an_old_snapshot_finds_rows_where_they_were(sim, monkeypatch):
    await numbers(sim, 20)
    await sim["n1"].sql("CREATE INDEX by_n ON t (n DESC)")
    snapshot = await sim["n2"].begin(read_only=True)
    await sim["n1"].atomic(
        sql("UPDATE t SET n = -n WHERE id % 2"), sql("DELETE FROM t WHERE id = 18")
    )
    for most, strategies in ((100, ["index"]), (5, [])):
        monkeypatch.setattr(index_reads, "MOST_REPLACED", most)
        answer = await snapshot.sql("SELECT id FROM t ORDER BY n DESC LIMIT 4")
        assert answer["rows"] == [[20], [19], [18], [17]]
        assert answer["stats"]["strategies"] == strategies
