"""EXPLAIN says why it rejects each plan that costs no more than the chosen one."""

import pytest

from support import Cluster

NUMBERS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {})"
TABLES = {
    "parts": ("n2", 1200, "i, i + 1, 'part ' || i"),
    "orders": ("n3", 600, "i, 2 * i, i % 60 = 0"),
    "tiny": ("n2", 30, "i, i % 2, printf('%2000d', i)"),
    "tinier": ("n2", 2, "i, i, 'x'"),
    "some": ("n2", 40, "i, i % 30, i"),
    "wide": ("n2", 100, "i, i, printf('%2000d', i)"),
    "most": ("n3", 95, "i, i, i"),
    "names": ("n3", 800, "i, i, hex(i * 2654435761 % 1000003 * 998244353)"),
}


@pytest.fixture(scope="module")
def sim():
    with Cluster(nodes=3) as sim:
        for name, (node, rows, columns) in TABLES.items():
            create = (
                f"CREATE TABLE {name} (id INTEGER PRIMARY KEY, a INT, b) WITH (nodes = '{node}')"
            )
            fill = f"{NUMBERS.format(rows)} INSERT INTO {name} SELECT {columns} FROM n"
            sim.run(sim["n1"].script(create, fill))
        yield sim


LATE = "SELECT o.id, p.b FROM orders o JOIN parts p ON o.a = p.id WHERE o.b"
WALK = (
    "WITH RECURSIVE r(n) AS (SELECT 1190 UNION SELECT a FROM parts JOIN r ON id = n) "
    "SELECT * FROM r"
)


@pytest.mark.parametrize(
    ("statement", "forced", "strategy", "reason"),
    [
        (LATE, None, "broadcast", "gives up SQLite's order of rows, so it must cost under"),
        ("SELECT a, count(*) FROM some GROUP BY a", None, "local", "gives up SQLite's order"),
        (LATE, "ship", "semijoin", "the request forces ship"),
        ("SELECT count(*) FROM tiny JOIN tinier USING (id)", None, "local", "always fetched"),
        ("SELECT * FROM tiny JOIN tinier USING (id)", None, "semijoin", "on 32 rows or fewer"),
        (WALK, None, "ship", "rounds are priced as if they fetched whole tables"),
        (
            "SELECT w.a FROM names n LEFT JOIN wide w ON w.b = n.b UNION ALL SELECT 1",
            None,
            "bloom",
            "1,000 keys or more",
        ),
        (
            "SELECT w.b FROM wide w JOIN most USING (id) UNION ALL SELECT 1",
            None,
            "semijoin",
            "only if they drop over 10% of the rows",
        ),
    ],
)
def test_a_plan_that_costs_no_more_has_a_reason(sim, statement, forced, strategy, reason):
    answer = sim.run(sim["n1"].sql(f"EXPLAIN {statement}", strategy=forced))
    lines, plan = [line for (line,) in answer["rows"]], answer["plan"]
    priced = {each["strategy"]: each for each in plan["rejected"] if each["estimated"]}
    assert reason in priced[strategy]["reason"], "\n".join(lines)
    for name, other in priced.items():
        cheap = round(other["estimated"]["cost"]) <= round(plan["estimated"]["cost"])
        assert cheap == (other["reason"] != "it costs more")
        if cheap:
            place = next(n for n, line in enumerate(lines) if f"─ {name}: estimated" in line)
            assert lines[place + 1].endswith(f"└─ because {other['reason']}")
