"""Queries that a sharded database is apt to get wrong, each under every strategy."""

import pytest


def listed(rows):
    spelled = (", ".join("NULL" if value is None else repr(value) for value in row) for row in rows)
    return ", ".join(f"({row})" for row in spelled)


CITIES = ("Oslo", "OSLO", "lima", "Lima", "Pune", None)
TRIPS = [
    (n, n % 9 or None, CITIES[n % 6], n * n % 37 if n % 5 else None, f'{{"legs":[{n % 3}]}}')
    for n in range(1, 49)
]


@pytest.fixture(scope="module")
def db(module_twins):
    module_twins.script(
        "CREATE TABLE trip (id INTEGER PRIMARY KEY, van INT, city COLLATE NOCASE, km INT, doc)",
        f"INSERT INTO trip VALUES {listed(TRIPS)}",
        "CREATE TABLE van (id INTEGER PRIMARY KEY, depot TEXT)",
        f"INSERT INTO van VALUES {listed((n, f'd{n % 3}') for n in range(4, 13))}",
        "CREATE TABLE tag (code TEXT PRIMARY KEY, van INT)",
        "INSERT INTO tag VALUES ('4', 1), ('05', 2), ('6.0', NULL), (' 7', 8), ('8x', 30)",
        "CREATE TABLE gauge (id INTEGER PRIMARY KEY, reading)",
        f"INSERT INTO gauge VALUES {listed((n, (1, 1.0, '1', 2.5)[n % 4]) for n in range(24))}",
        "CREATE TABLE padded (word TEXT COLLATE RTRIM PRIMARY KEY)",
        "INSERT INTO padded VALUES ('d0  '), ('d1 '), ('d2x')",
        'CREATE TABLE flag (id INTEGER PRIMARY KEY, "true" INT)',
        "INSERT INTO flag VALUES (1, 0), (2, 1)",
    )
    return module_twins


AGGREGATES = [
    "SELECT van, avg(km) FROM trip GROUP BY van",
    "SELECT city IS NULL, count(DISTINCT van), count(van), sum(DISTINCT km) FROM trip GROUP BY 1",
    "SELECT km, count(*) AS n FROM trip GROUP BY km HAVING n BETWEEN 2 AND 3",
    "SELECT count(*), count(DISTINCT km), sum(km), total(km), avg(km) FROM trip WHERE km < 0",
    "SELECT upper(city), count(*) FROM trip GROUP BY city",
    "SELECT city || '', count(*) FROM trip GROUP BY 1",
    "SELECT lower(min(city)), max(city || ''), min(city COLLATE BINARY) FROM trip",
    "SELECT count(DISTINCT reading), count(DISTINCT typeof(reading)), sum(reading) FROM gauge",
    "SELECT DISTINCT quote(reading) FROM gauge",
    "SELECT van, max(id), km FROM trip GROUP BY van",
    "SELECT van, count(*) FILTER (WHERE km > 9) FROM trip GROUP BY van",
    "SELECT sum(r), total(r), avg(r) FROM (SELECT (id % 2 - 0.5) * 9e999 AS r FROM trip)",
    "SELECT total(iif(id > 2, 1, (id - 1.5) * 9e999)), sum((id % 2 - 0.5) * 9e999) FROM trip",
    "SELECT avg(iif(van = 1, (id % 2 - 0.5) * 9e999, 1)) FROM trip",
    "SELECT json(ifnull(max(doc), 'not JSON')) FROM trip",
    "SELECT json_array(max(doc -> '$.legs')) FROM trip",
    "SELECT json_array(coalesce(json(doc), 1)) FROM trip GROUP BY coalesce(json(doc), 1)",
    "SELECT doc -> '$.legs' AS legs FROM trip GROUP BY legs HAVING json_array(legs) = '[[1]]'",
]
JOINS = [
    "SELECT t.id FROM trip t LEFT JOIN van v ON v.id = t.van WHERE v.id IS NULL",
    "SELECT v.id, count(*), count(t.id) FROM van v LEFT JOIN trip t ON t.van = v.id GROUP BY 1",
    "SELECT v.id, t.id FROM van v LEFT JOIN trip t ON t.van = v.id AND v.depot = 'd1' AND km > 9",
    "SELECT v.id, t.id FROM van v JOIN tag ON t.id IS NULL LEFT JOIN trip t ON t.van = v.id",
    "SELECT v.id, code FROM tag JOIN van v ON v.id = code",
    "SELECT a.id, b.id FROM gauge a JOIN gauge b ON a.reading = b.reading WHERE a.id < 4",
    "SELECT count(*) FROM trip a JOIN trip b ON a.city = b.city",
    "SELECT word, id FROM van LEFT JOIN padded ON word = depot",
    "SELECT van, code, id FROM tag FULL JOIN trip USING (van)",
    "SELECT t.id FROM van v JOIN trip t ON t.id = v.id WHERE json(iif(t.id > 12, 'x', doc)) > ''"
    " AND t.id <= 12",
]
SUBQUERIES = [
    "SELECT count(*) FROM van WHERE id NOT IN (SELECT van FROM trip)",
    "SELECT id FROM van WHERE id NOT IN (SELECT van FROM trip WHERE van > 0)",
    "SELECT count(*) FROM trip WHERE van NOT IN (SELECT id FROM van WHERE id > 99)",
    "SELECT id FROM van WHERE id IN (SELECT van FROM trip ORDER BY km DESC, id LIMIT 5)",
    "SELECT id FROM van v WHERE EXISTS (SELECT count(*) FROM trip WHERE van = v.id)",
    "SELECT id FROM van WHERE id IN (SELECT van FROM tag RIGHT JOIN trip USING (van))",
    "SELECT id FROM van v WHERE EXISTS "
    "(SELECT 1 FROM tag FULL JOIN trip USING (van) WHERE van = v.id)",
    "SELECT id FROM flag WHERE EXISTS (SELECT 1 FROM (SELECT * FROM van WHERE NOT true))",
    "SELECT * FROM (WITH van AS (SELECT 1 AS one) SELECT * FROM van), van WHERE id = 4",
    "SELECT * FROM (SELECT id, rank() OVER (PARTITION BY van ORDER BY km) r FROM trip) WHERE r = 1",
    "SELECT count(*) FROM van v WHERE NOT EXISTS (SELECT * FROM trip WHERE van = v.id AND km > 9)",
    "SELECT count(*) FROM trip t WHERE km > (SELECT avg(km) FROM trip WHERE city = t.city)",
    "SELECT count(*) FROM trip WHERE id IN (SELECT van FROM trip GROUP BY van HAVING sum(km) > 70)",
    "SELECT count(*) FROM trip WHERE (id IN (SELECT van FROM trip)) IS NULL",
    "SELECT count(*) FROM trip WHERE id > 40 OR van IN (SELECT id FROM van WHERE depot = 'd1')",
    "SELECT count(*) FROM van WHERE id IN (SELECT code FROM tag)",
    "SELECT id FROM trip WHERE van IN (SELECT id FROM van) ORDER BY id LIMIT 3",
    "SELECT count(*) FROM trip t WHERE (SELECT count(*) FROM trip WHERE van = t.van)"
    " > (SELECT count(*) + 3 FROM trip WHERE km = t.km)",
    "SELECT v.id, count(km) FROM van v LEFT JOIN trip t ON van = v.id"
    " WHERE NOT EXISTS (SELECT 1 FROM tag WHERE van = t.van) GROUP BY 1",
    "SELECT n, count(*) FROM (SELECT v.id, count(km) AS n FROM van v"
    " LEFT JOIN trip ON van = v.id GROUP BY 1) GROUP BY n",
    "SELECT depot, count(km), min(km), avg(km) FROM van v LEFT JOIN trip ON van = v.id GROUP BY 1",
    "SELECT depot, sum(km IS NULL) FROM van v LEFT JOIN trip ON van = v.id GROUP BY 1",
    "SELECT km ISNULL, count(km) FROM van v LEFT JOIN trip ON van = v.id GROUP BY 1",
    "SELECT sum(n) FROM (SELECT city, van, count(*) n FROM trip GROUP BY 1, 2) x"
    " WHERE x.city = 'oslo' AND van > '3'",
]
KEYS_AND_SPELLINGS = [
    "SELECT id FROM van WHERE id IN (4.0, '5', '06', 7.5, 8e0, '9.0', 0xA, 'x', NULL)",
    "SELECT code FROM tag WHERE code IN (4, 5, 6.0)",
    "SELECT word FROM padded WHERE word = 'd0'",
    "SELECT id FROM van WHERE id = 4 = 0",
    "SELECT id FROM van WHERE id BETWEEN id BETWEEN 1 AND 5 AND 6 AND depot > 'd0'",
    "SELECT CAST(code AS DATE), CAST(code AS NUMERIC) / 2, van & 0x0C, mod(van, 2) FROM tag",
    "SELECT id FROM trip WHERE km < 10 NOT IN (0)",
    "SELECT km end FROM trip JOIN van ON van.id = trip.van",
]
ORDERED = [
    "SELECT id FROM trip ORDER BY km, id DESC LIMIT 4 OFFSET 11",
    "SELECT id FROM trip ORDER BY city DESC NULLS FIRST, id LIMIT 9, 3",
    "SELECT t.id FROM trip t JOIN van v ON v.id = t.van ORDER BY depot, km DESC, 1 LIMIT 2, 3",
    "SELECT DISTINCT van FROM trip ORDER BY 1 DESC LIMIT 3",
    "SELECT id, count(*) OVER () FROM trip ORDER BY id LIMIT 1",
    "SELECT -id AS id FROM trip ORDER BY id LIMIT 2",
    "SELECT -id AS id FROM trip ORDER BY +id LIMIT 2",
    "SELECT -id AS id FROM trip ORDER BY (id COLLATE BINARY) COLLATE NOCASE LIMIT 2",
    "SELECT -id desc FROM trip ORDER BY desc LIMIT 2",
]


@pytest.mark.parametrize("sql", AGGREGATES + JOINS + SUBQUERIES + KEYS_AND_SPELLINGS)
def test_rows(db, sql):
    assert db.query(sql)


@pytest.mark.parametrize("sql", ORDERED)
def test_order(db, sql):
    assert db.query(sql, ordered=True)


@pytest.mark.parametrize(
    "strategy", ["local", "semijoin", "bloom", "broadcast", "repartition", "ship"]
)
def test_a_forced_strategy_is_the_one_used(db, strategy):
    sql = "SELECT depot, km FROM van JOIN trip USING (id)"
    assert db.send({"sql": sql, "params": [], "strategy": strategy})["stats"]["strategies"] == [
        strategy
    ]


def test_local_makes_the_nodes_aggregate_a_single_table(db):
    plan = db.ask_cluster("EXPLAIN SELECT avg(id) FROM van", strategy="local").rows
    assert any("partial aggregate" in line for (line,) in plan)


def test_parameters_in_every_clause_of_a_join_on_the_nodes(db):
    sql = (
        "SELECT depot, sum(km * ?), ? FROM van v JOIN trip ON van = v.id AND km > ? "
        "GROUP BY depot HAVING count(*) > ? ORDER BY 1 LIMIT ?, ?"
    )
    assert len(db.query(sql, [2, "x", 3, 1, 1, 2], ordered=True)) == 2
