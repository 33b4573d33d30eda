"""Which plans are chosen, and what they move. `QUORLITE_REWRITE=1` rewrites the golden plans."""

import os
import re
from pathlib import Path

import pytest

from quorlite.query.execute import workspace
from support import Cluster, simulated

GOLDEN = Path(__file__).with_name("plans.txt")
JOIN = "SELECT a, c FROM r, s WHERE r.b = s.d"


def filled(table, count, columns):
    return (
        f"WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {count}) "
        f"INSERT INTO {table} SELECT {columns} FROM n"
    )


def counted_steps(monkeypatch):
    """Return a list that grows with the work that SQLite does on fragments."""
    steps = []
    evaluate = workspace.Workspace.evaluate

    def counting(self, *arguments):
        self.connection.set_progress_handler(lambda: steps.append(None) or False, 100)
        return evaluate(self, *arguments)

    monkeypatch.setattr(workspace.Workspace, "evaluate", counting)
    return steps


async def two_nodes(sim, offset):
    await sim["n1"].script(
        "CREATE TABLE r (a TEXT, b INT) WITH (nodes = 'n1', replicas = 1)",
        "CREATE TABLE s (c TEXT, d INT) WITH (nodes = 'n2', replicas = 1)",
        filled("r", 2000, "printf('%40d', i), i"),
        filled("s", 2000, f"printf('%40d', i), i + {offset}"),
    )
    return await sim["n1"].sql(JOIN), await sim["n1"].sql(JOIN, strategy="ship")


@simulated()
async def test_when_few_rows_match_a_semijoin_moves_under_a_tenth(sim):
    chosen, shipped = await two_nodes(sim, 1980)
    assert (len(chosen["rows"]), chosen["rows"]) == (20, shipped["rows"])
    assert chosen["stats"]["strategies"] == ["semijoin"]
    assert 0 < chosen["stats"]["bytes_moved"] < shipped["stats"]["bytes_moved"] / 10


@simulated()
async def test_when_all_rows_match_there_is_no_semijoin(sim):
    chosen, shipped = await two_nodes(sim, 0)
    assert chosen["stats"]["strategies"] == ["ship"]
    assert (len(chosen["rows"]), chosen["rows"]) == (2000, shipped["rows"])


@simulated()
async def test_bytes_moved_is_what_crossed_the_network(sim):
    await two_nodes(sim, 0)
    await sim.settled()
    before = sim.network.bytes_sent
    moved = (await sim["n3"].sql(JOIN, strategy="ship"))["stats"]["bytes_moved"]
    assert 0.95 * (sim.network.bytes_sent - before) < moved <= sim.network.bytes_sent - before


@simulated()
async def test_an_index_is_used_in_a_snapshot_older_than_the_latest_writes(sim, monkeypatch):
    await sim["n1"].script(
        "CREATE TABLE t (a INTEGER PRIMARY KEY, b)",
        "CREATE INDEX by_b ON t (b)",
        filled("t", 3000, "i, i"),
    )
    snapshot = await sim["n1"].begin(read_only=True)
    await sim["n1"].sql("UPDATE t SET b = 0 WHERE a IN (5, 6)")
    await sim.settled()
    steps = counted_steps(monkeypatch)
    assert await snapshot.rows(
        "SELECT a FROM t WHERE b BETWEEN 0 AND 5 AND b > 3", strategy="ship"
    ) == [[4], [5]]
    indexed = len(steps)
    assert await snapshot.rows("SELECT a FROM t WHERE b + 0 BETWEEN 4 AND 5") == [[4], [5]]
    assert 20 * indexed < len(steps)


@pytest.mark.long
@simulated()
async def test_loops_follow_an_equality_that_is_only_implied(sim, monkeypatch):
    await sim["n1"].script(
        "CREATE TABLE towns (id INTEGER PRIMARY KEY, name TEXT) WITH (replicas = 'all')",
        "CREATE TABLE shops (id INTEGER PRIMARY KEY, town INT) WITH (replicas = 'all')",
        "CREATE TABLE people (id INTEGER PRIMARY KEY, town INT) WITH (replicas = 'all')",
        "CREATE TABLE sales (buyer INT, shop INT)",
        "CREATE INDEX by_town ON people (town)",
        "CREATE INDEX by_buyer ON sales (buyer)",
        filled("towns", 40, "i, 'town ' || i"),
        filled("shops", 800, "i, 1 + i % 40"),
        filled("people", 1000, "i, 1 + i % 40"),
        filled("sales", 4000, "1 + i % 1000, 1 + i % 800"),
    )
    query = (
        "SELECT count(*) FROM sales, people p, shops s, towns t WHERE p.id = buyer "
        "AND s.id = shop AND p.town = s.town AND s.town = t.id AND name = 'town 7'"
    )
    assert await sim["n1"].rows(query) == [[100]]
    steps = counted_steps(monkeypatch)
    await sim["n1"].sql(query, strategy="local")
    implied = len(steps)
    await sim["n1"].sql(query + " AND p.town = t.id", strategy="local")
    stated = len(steps) - implied
    assert 0 < implied < 1.2 * stated


@pytest.fixture(scope="module")
def shop():
    with Cluster(nodes=5) as sim:
        schema = sim["n1"].script(
            "CREATE TABLE regions (id INTEGER PRIMARY KEY, name TEXT)",
            "CREATE TABLE customers (id INTEGER PRIMARY KEY, region INT, email TEXT UNIQUE)",
            "CREATE TABLE orders (id INTEGER PRIMARY KEY, customer INT, note TEXT)",
            "CREATE TABLE lines (sale INT, line INT, price INT, PRIMARY KEY (sale, line)) "
            "WITH (shard_key = 'sale')",
            filled("regions", 50, "i, 'region ' || i"),
            filled("customers", 1000, "i, 1 + i % 50, i || '@example.com'"),
            filled("orders", 2000, "i, 1 + i % 1000, printf('%30d', i)"),
            filled("lines", 4000, "1 + i % 2000, i, i % 97"),
        )
        sim.run(schema)
        yield sim


def plan_of(sim, statement):
    return "\n".join(line for (line,) in sim.run(sim["n1"].rows(statement)))


@pytest.mark.long
def test_golden_plans(shop):
    statements = re.findall(r"^> (.*)", GOLDEN.read_text(), re.MULTILINE)
    drawn = "\n".join(f"> {text}\n{plan_of(shop, 'EXPLAIN ' + text)}\n" for text in statements)
    if os.environ.get("QUORLITE_REWRITE"):
        GOLDEN.write_text(drawn)
    assert drawn == GOLDEN.read_text()


@pytest.mark.parametrize(
    "query",
    [
        "SELECT count(*) FROM orders o WHERE EXISTS (SELECT 1 FROM lines WHERE sale = o.id)",
        "SELECT id FROM orders WHERE id IN "
        "(SELECT sale FROM lines GROUP BY sale HAVING sum(price) > 130)",
        "SELECT count(*) FROM customers c WHERE region = 3 AND NOT EXISTS "
        "(SELECT 1 FROM lines WHERE sale = c.region)",
        "SELECT max(n) FROM (SELECT count(sale) n FROM regions r "
        "LEFT JOIN lines ON price = r.id GROUP BY r.id)",
        "SELECT sum(price), max(note) FROM lines, orders o, customers c "
        "WHERE sale = o.id AND c.id = customer AND c.region = 3",
    ],
)
def test_subqueries_and_aggregates_of_joins_move_little(shop, query):
    chosen, shipped = (shop.run(shop["n1"].sql(query, strategy=s)) for s in (None, "ship"))
    assert sorted(chosen["rows"]) == sorted(shipped["rows"])
    assert chosen["stats"]["bytes_moved"] < shipped["stats"]["bytes_moved"] / 2


def test_rows_that_pass_one_subquery_cut_down_the_table_of_the_next(shop):
    query = (
        "SELECT count(*) FROM customers c WHERE id % 2 AND region > (SELECT avg(id) FROM regions) "
        "AND NOT EXISTS (SELECT 1 FROM orders WHERE customer = c.id AND id > 1500)"
    )
    assert shop.run(shop["n1"].rows(query)) == [[130]]
    plan = plan_of(shop, "EXPLAIN ANALYZE " + query)
    assert re.search(r"broadcast: orders .* actual 130 rows", plan)


@simulated()
async def test_a_filtered_table_gives_its_keys_without_scanning_their_index(sim, monkeypatch):
    await two_nodes(sim, 0)
    await sim["n1"].sql("CREATE INDEX by_b ON r (b)")
    query = JOIN + " AND a LIKE '%77'"
    await sim["n1"].sql(query)
    plans = []
    execute = workspace.Workspace.execute

    def explaining(self, sql, bindings=(), *more):
        if "GROUP BY" in sql:
            plans.append(execute(self, f"EXPLAIN QUERY PLAN {sql}", bindings).fetchall())
        return execute(self, sql, bindings, *more)

    monkeypatch.setattr(workspace.Workspace, "execute", explaining)
    await sim["n1"].sql(query, strategy="semijoin")
    assert plans
    assert "USING INDEX" not in str(plans)


@simulated()
async def test_a_few_keys_that_match_many_rows_are_broadcast(sim):
    await sim["n1"].script(
        "CREATE TABLE r (a TEXT, b INT) WITH (nodes = 'n1', replicas = 1)",
        "CREATE TABLE s (c TEXT, d INT) WITH (nodes = 'n2', replicas = 1)",
        filled("r", 40, "i, i"),
        filled("s", 4000, "printf('%40d', i), iif(i % 2, 1 + i % 40, i + 40)"),
    )
    counted = await sim["n1"].sql("SELECT max(a), max(c) FROM r, s WHERE b = d")
    assert counted["stats"]["strategies"] == ["broadcast"]


def test_explain_analyze_adds_what_happened_and_writes_nothing(shop):
    plan = plan_of(shop, "EXPLAIN ANALYZE DELETE FROM orders WHERE customer = 7")
    assert re.match(r".*actual 2 rows, [\d.]+ k?B moved in all, [\d.]+ ms", plan)
    assert shop.run(shop["n1"].rows("SELECT count(*) FROM orders")) == [[2000]]


def test_statistics_follow_a_table_as_it_grows(shop):
    shop.run(shop["n1"].sql("CREATE TABLE growing (a)"))
    assert "estimated 0 rows" in plan_of(shop, "EXPLAIN SELECT * FROM growing")
    shop.run(shop["n1"].sql(filled("growing", 100, "i")))
    assert "estimated 100 rows" in plan_of(shop, "EXPLAIN SELECT * FROM growing")
    shop.run(shop["n2"].script(filled("growing", 10, "i"), "ANALYZE growing"))
    assert "estimated 110 rows" in plan_of(shop, "EXPLAIN SELECT * FROM growing")
