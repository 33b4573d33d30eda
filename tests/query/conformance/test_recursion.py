"""Recursions over random graphs, which must give SQLite's rows whichever are left unfetched."""

import os
from random import Random

import pytest

EXAMPLES = int(os.environ.get("QUORLITE_EXAMPLES", "0"))
NODES = 40
QUERIES_A_GRAPH = 12

TYPES = ["INT", "INT", "TEXT", "TEXT COLLATE NOCASE", "", "REAL", "NUMERIC"]
SEEDS = [
    "SELECT :start, 0, '/'",
    "VALUES (:start, 0, '/'), (:other, 1, '/')",
    "SELECT dst, 1, '/' || id FROM edges WHERE src = :start",
    "SELECT id, 0, label FROM nodes WHERE id IN (:start, :other)",
    "SELECT (SELECT id FROM nodes WHERE label = 'node 3'), 0, '/'",
    "SELECT min(src), 0, '/' FROM edges WHERE weight = 2",
    "SELECT CAST(:start AS INT), 0, '/'",
    "SELECT :start COLLATE NOCASE, 0, '/' UNION SELECT NULL, 0, '/'",
    "SELECT first, 0, '/' FROM origin",
]
# The next node, and the tables that give it.
STEPS = [
    ("e.dst", "r JOIN edges e ON e.src = r.node WHERE true"),
    ("e.src", "edges e, r WHERE node = dst"),
    ("e.dst", "r LEFT JOIN edges e ON r.node = e.src AND e.weight > 1 WHERE r.node NOTNULL"),
    ("e.dst", "edges e LEFT JOIN r ON r.node = e.src WHERE r.depth NOTNULL"),
    ("n.id", "r JOIN edges e ON src = node JOIN nodes n ON n.id = e.dst WHERE n.label > 'node 2'"),
    ("iif(src = node, dst, src)", "r JOIN edges e ON src = node OR dst = node WHERE weight < 3"),
    ("CASE WHEN weight > 1 THEN dst ELSE node END", "r, edges e WHERE src = node"),
    ("e.dst + 1", "r JOIN edges e ON e.src = r.node WHERE true"),
    ("e.dst", "r JOIN edges e ON e.src = r.node + 0 WHERE true"),
    (
        "e.dst",
        "r JOIN edges e ON e.src = r.node "
        "WHERE NOT EXISTS (SELECT 1 FROM nodes WHERE id = e.dst AND label LIKE '%7')",
    ),
]
# The next depth and path, and what makes the recursion end.
BOUNDS = [
    ("UNION", "depth, path", "true"),
    ("UNION", "depth + 1, path", "depth < :depth"),
    ("UNION ALL", "depth + 1, path", "r.depth < 3"),
    ("UNION ALL", "depth + e.weight, path", "depth + e.weight <= 4"),
    ("UNION ALL", "depth, path || e.id || '/'", "length(path) < 9 AND NOT instr(path, e.id)"),
]
RESULTS = [
    "SELECT * FROM r",
    "SELECT node, label FROM r JOIN nodes ON nodes.id = r.node",
    "SELECT node, label FROM r LEFT JOIN nodes ON node = id",
    "SELECT node, label FROM nodes LEFT JOIN r ON node = id",
    "SELECT node, label FROM r FULL JOIN nodes ON node = id",
    "SELECT label FROM nodes WHERE id IN (SELECT node FROM r WHERE depth < 3)",
    "SELECT label FROM nodes WHERE id NOT IN (SELECT node FROM r WHERE node NOTNULL)",
    "SELECT e.id, label FROM r JOIN edges e ON e.dst = node JOIN nodes n ON n.id = e.src",
    "SELECT depth, e.id FROM r JOIN edges e ON e.id = r.depth",
    "SELECT count(*), (SELECT count(*) FROM edges WHERE weight = 1) FROM r",
]


def create_graph(twins, random):
    """Gives what draws a node, in one of the spellings that SQLite may or may not hold equal."""
    usual = random.choice(TYPES)
    source, target, key = (usual if random.random() < 0.8 else random.choice(TYPES) for _ in "abc")
    lettered = ["n{}".format, "n{}".format, "N{}".format]
    kinds = lettered if "TEXT" in usual else [int]
    if random.random() < 0.3:
        kinds = [int, int, str, float, "0{}".format]

    def node():
        return None if random.random() < 0.03 else random.choice(kinds)(random.randrange(NODES))

    placement = random.choice(["", " WITH (shard_key = 'src')", " WITH (replicas = 'all')"])
    twins.script(
        f"CREATE TABLE edges (id INTEGER PRIMARY KEY, src {source}, dst {target}, weight INT)"
        + placement,
        f"CREATE TABLE nodes (id {key}, label TEXT UNIQUE)",
        *["CREATE INDEX by_src ON edges (src)"] * random.randrange(2),
    )
    edges = [(n, node(), node(), random.randint(1, 3)) for n in range(random.randint(50, 90))]
    insert(twins, "edges", edges)
    insert(twins, "nodes", [(node(), f"node {n}") for n in range(NODES)])
    return node


def insert(twins, table, rows):
    places = ", ".join([f"({', '.join('?' * len(rows[0]))})"] * len(rows))
    answer = twins.check(f"INSERT INTO {table} VALUES {places}", [v for row in rows for v in row])
    assert not answer.error


def check_a_recursion(twins, random, node):
    union, carried, bound = random.choice(BOUNDS)
    steps = random.sample(STEPS, random.choice([1, 1, 2]))
    arms = [f"SELECT {result}, {carried} FROM {tables} AND {bound}" for result, tables in steps]
    sql = (
        "WITH RECURSIVE origin AS (SELECT dst AS first FROM edges WHERE id < 2), "
        f"r (node, depth, path) AS ({f' {union} '.join([random.choice(SEEDS), *arms])}) "
        + random.choice(RESULTS)
    )
    values = {"start": node(), "other": node(), "depth": random.randint(0, 6)}
    params = {name: value for name, value in values.items() if f":{name}" in sql}
    assert not twins.check(sql, params, strategies=["semijoin"]).error


@pytest.mark.long
@pytest.mark.parametrize("seed", range(100, 100 + EXAMPLES) or range(2))
def test_random_recursions(twins, seed):
    random = Random(seed)
    node = create_graph(twins, random)
    for _ in range(QUERIES_A_GRAPH):
        check_a_recursion(twins, random, node)
    with twins.transaction():
        twins.check("DELETE FROM edges WHERE id % 7 = 0")
        twins.check("UPDATE edges SET dst = ? WHERE id % 9 = 0", [node()])
        insert(twins, "edges", [(100 + n, node(), node(), 1) for n in range(5)])
        for _ in range(QUERIES_A_GRAPH // 3):
            check_a_recursion(twins, random, node)


RING = "SELECT dst, depth + 1 FROM r JOIN edges ON src = node"
CASES = [
    f"r (node, depth) AS (SELECT 1, 0 UNION ALL {RING}) SELECT * FROM r LIMIT 30",
    f"r (node, depth) AS (SELECT 1, 0 UNION ALL {RING} WHERE depth >= 0) SELECT * FROM r LIMIT 30",
    f"r (node, depth) AS (SELECT 1, 0 UNION ALL {RING} LIMIT 7) SELECT * FROM r",
    f"r (node, depth) AS (SELECT 1, 0 UNION ALL {RING} LIMIT 3 OFFSET 6) SELECT * FROM r",
    f"r (node, depth) AS (SELECT 1, 0 UNION ALL {RING} LIMIT 6, 3) SELECT * FROM r",
    f"r (node, depth) AS (SELECT 1, 0 UNION ALL {RING} ORDER BY 2 DESC, 1 LIMIT 9) SELECT * FROM r",
    "r (node, path) AS (SELECT 1, 'x' UNION ALL SELECT dst, path || path FROM r, edges "
    "WHERE src = node AND path > '') SELECT node, length(path) FROM r LIMIT 19",
    "r (node, depth) AS (SELECT 1, 0 UNION ALL SELECT dst + 0, depth + 1 FROM r, edges "
    "WHERE src = node) SELECT * FROM r LIMIT 30",
    "r AS (SELECT * FROM edges WHERE src = 1 UNION SELECT e.* FROM edges e, r WHERE e.src = r.dst) "
    "SELECT * FROM r",
    "r (src) AS (SELECT 1 UNION SELECT dst FROM r JOIN edges USING (src)) SELECT * FROM r",
    "r (a, b) AS (SELECT 1, 21 UNION SELECT b, dst FROM r, edges WHERE src = a) SELECT * FROM r",
    "r (n) AS (SELECT value FROM json_each('[1, 25]') UNION SELECT dst FROM r, edges "
    "WHERE src = n) SELECT dst FROM edges WHERE src IN r ORDER BY 1",
    'r (n) AS (SELECT "dst" UNION SELECT e.dst FROM r, edges e WHERE e.src = n) '
    "SELECT (SELECT sum(n) FROM r) FROM edges WHERE src = 22",
    "r (n) AS (SELECT 1 UNION SELECT dst FROM r, edges WHERE src = n), "
    "s (n) AS (SELECT n + 20 FROM r UNION SELECT src FROM s, edges WHERE dst = n) "
    "SELECT * FROM s ORDER BY 1",
    "r (n) AS (SELECT 1 UNION SELECT dst FROM r, edges WHERE src = n) SELECT count(*) FROM r "
    "UNION ALL SELECT * FROM (WITH r (n) AS (SELECT 30) SELECT dst FROM r, edges WHERE src = n)",
    "unused (n) AS (SELECT nothing_of_the_kind UNION SELECT dst FROM unused, edges WHERE src = n) "
    "SELECT 1",
]


def create_rings(twins):
    """1 to 12 are a ring, and so are 21 to 32."""
    twins.script("CREATE TABLE edges (src INT, dst INT)")
    insert(twins, "edges", [(b + n, b + n % 12 + 1) for b in (0, 20) for n in range(1, 13)])


def test_limits_and_other_shapes_keep_their_rows_and_order(twins):
    create_rings(twins)
    for case in CASES:
        answer = twins.check(f"WITH RECURSIVE {case}", ordered=True, strategies=["semijoin"])
        assert answer.rows


def test_a_random_seed_or_step_finds_its_edges(twins):
    create_rings(twins)
    for seed, step in (("1 + abs(random() % 2) * 20", "1"), ("1", "random() NOTNULL")):
        for _ in range(2):
            sql = (
                f"WITH RECURSIVE r (n) AS (SELECT {seed} UNION "
                f"SELECT dst FROM r, edges WHERE src = n AND {step}) SELECT count(*) FROM r"
            )
            assert twins.check(sql, strategies=["semijoin"]).rows == [(12,)]


def test_writes_that_recurse(twins):
    create_rings(twins)
    reach = "WITH RECURSIVE r (n) AS (SELECT ? UNION SELECT dst FROM r, edges WHERE src = n)"
    for write, start in (
        (f"{reach} INSERT INTO edges SELECT n + 100, n FROM r", 1),
        (f"INSERT INTO edges {reach} SELECT n + 200, n FROM r", 105),
        (f"{reach} UPDATE edges SET dst = 21 WHERE src IN r AND dst > 10", 1),
        (f"{reach} DELETE FROM edges WHERE src IN r", 22),
    ):
        assert twins.check(write, [start], strategies=["semijoin"]).changes
        twins.check("SELECT * FROM edges")


@pytest.mark.parametrize(
    ("stored", "src", "seed", "converted"),
    [
        # Arms of unlike types leave the column of a compound with no affinity.
        ("", "'1'", "CAST(1 AS INT)", False),
        ("TEXT", "'1'", "1", False),
        ("TEXT", "'01'", "number FROM starts", False),
        ("TEXT", "'a'", "word FROM starts", True),
        ("INT", "'a'", "'A' COLLATE NOCASE", True),
        ("TEXT COLLATE NOCASE", "'a'", "word FROM starts", True),
        ("INT", "1", "'01'", True),
    ],
)
def test_a_key_finds_its_edge_just_where_sqlite_converts_it(twins, stored, src, seed, converted):
    twins.script(
        f"CREATE TABLE edges (src {stored}, dst {stored}) WITH (shard_key = 'src')",
        "CREATE TABLE starts (number INT, word TEXT COLLATE NOCASE)",
        f"INSERT INTO edges VALUES ({src}, 'end')",
        "INSERT INTO starts VALUES (1, 'A')",
    )
    sql = (
        f"WITH RECURSIVE r (n) AS (SELECT {seed} UNION SELECT dst FROM r JOIN edges ON n = src) "
        "SELECT * FROM r"
    )
    assert (("end",) in twins.check(sql, strategies=["semijoin"]).rows) == converted


def test_a_transactions_own_edge_leads_on_to_stored_ones(twins):
    create_rings(twins)
    sql = "WITH r (n) AS (SELECT 1 UNION SELECT dst FROM r, edges WHERE src = n) SELECT n FROM r"
    with twins.transaction():
        twins.check("UPDATE edges SET dst = 21 WHERE src = 3")
        assert len(twins.check(sql, strategies=["semijoin"]).rows) == 3 + 12
