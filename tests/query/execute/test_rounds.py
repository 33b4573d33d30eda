"""What a recursion's rounds move and show, and how they meet faults, limits and other writers."""

import asyncio
import re

import pytest

from quorlite.protocol.errors import Cancelled, TooLarge
from quorlite.protocol.messages import Ran, RunFragments
from quorlite.query.execute import recursion
from support import Cluster, simulated, still_waiting

NUMBERS = "WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i + 1 < {})"
REACH = "WITH RECURSIVE r (n) AS (SELECT {} UNION SELECT dst FROM r JOIN {} ON src = n) "
COUNT = REACH.format(0, "edges") + "SELECT count(*) FROM r"
DEPTH = (
    "WITH RECURSIVE r (n, depth) AS (SELECT 1, 0 UNION ALL SELECT child, depth + 1 "
    "FROM r JOIN tree ON parent = n {}) "
)
RING = (
    "CREATE TABLE edges (src INT, dst INT)",
    NUMBERS.format(8) + " INSERT INTO edges SELECT i, (i + 1) % 8 FROM n",
)


@pytest.fixture(scope="module")
def graphs():
    """`edges` has islands of 20 nodes, and `tree` is binary. n1 holds none of their rows."""
    away = "WITH (nodes = 'n2,n3', replicas = 1)"
    filled = NUMBERS.format(3000) + " INSERT INTO {} SELECT {}, printf('%100d', i) FROM n"
    with Cluster(nodes=3) as sim:
        schema = sim["n1"].script(
            f"CREATE TABLE edges (src INT, dst INT, note TEXT) {away}",
            f"CREATE TABLE tree (child INTEGER PRIMARY KEY, parent INT, note TEXT) {away}",
            f"CREATE TABLE chain (src INTEGER PRIMARY KEY, dst INT, note TEXT) {away}",
            "CREATE INDEX by_src ON edges (src)",
            "CREATE INDEX by_parent ON tree (parent)",
            filled.format("edges", "i / 2, i / 40 * 20 + (i + 1) % 20"),
            filled.format("tree", "i + 2, i / 2 + 1"),
            filled.format("chain", "i, i + 1"),
        )
        sim.run(schema)
        yield sim


def plan_of(sim, statement):
    return "\n".join(line for (line,) in sim.run(sim["n1"].rows(f"EXPLAIN ANALYZE {statement}")))


@pytest.mark.long
@pytest.mark.parametrize(
    "query",
    [
        REACH.format(0, "edges") + "SELECT * FROM r",
        REACH.format("dst FROM edges WHERE src = 3", "edges") + "SELECT * FROM r",
        REACH.format(0, "edges") + "SELECT n, note FROM r LEFT JOIN tree ON child = n",
        REACH.format(0, "edges") + "SELECT note FROM tree WHERE child IN r",
        REACH.format(0, "edges")
        + "SELECT chain.note FROM r JOIN tree ON child = n JOIN chain ON src = parent",
        "WITH RECURSIVE r (n) AS (SELECT 0 UNION SELECT dst FROM r JOIN edges ON src = n "
        "UNION SELECT src FROM r JOIN edges ON dst = n) SELECT * FROM r",
        "WITH RECURSIVE r (n) AS (SELECT 0 UNION ALL SELECT dst FROM r JOIN edges ON src = n) "
        "SELECT * FROM r LIMIT 500",
        DEPTH.format("WHERE depth < 4") + "SELECT * FROM r",
        DEPTH.format("LIMIT 20") + "SELECT * FROM r",
        DEPTH.format("WHERE depth < 4") + "SELECT depth, note FROM r JOIN chain ON src = depth",
        "WITH RECURSIVE r (n, path) AS (SELECT 1, '' UNION ALL SELECT child, path || '/' || child "
        "FROM r JOIN tree ON parent = n WHERE length(path) < 8) SELECT * FROM r",
    ],
)
def test_a_small_part_of_a_graph_moves_a_small_part_of_its_table(graphs, query):
    # Reading the notes makes the rows wide, as the rounds' messages are not.
    query = query.replace("ON src = n", "ON src = n AND note > ''")
    query = query.replace("ON parent = n", "ON parent = n AND note > ''")
    chosen, shipped = (graphs.run(graphs["n1"].sql(query, strategy=s)) for s in (None, "ship"))
    assert chosen["rows"] == shipped["rows"]
    assert 0 < chosen["stats"]["bytes_moved"] < shipped["stats"]["bytes_moved"] / 10


def test_explain_analyze_shows_each_round_with_only_its_new_keys(graphs):
    plan = plan_of(graphs, DEPTH.format("WHERE depth < 3") + "SELECT * FROM r, chain WHERE src = n")
    assert "semijoin in rounds: follow r" in plan
    assert re.search(r"fetch tree if tree.parent is among r.n, .* actual 30 rows", plan)
    assert re.findall(r"─ (round \d|joined to the result): (\d+) keys?, (\d+) rows", plan) == [
        *((f"round {n + 1}", str(2**n), str(2 * 2**n)) for n in range(4)),
        ("joined to the result", "15", "15"),
    ]


def test_a_deep_chain_is_given_up_for_the_rest_of_its_table(graphs):
    plan = plan_of(graphs, REACH.format(0, "chain") + "SELECT * FROM r")
    assert "actual 3,001 rows" in plan.splitlines()[0]
    assert re.search(r"fetch chain .* actual 3,000 rows", plan)
    assert re.search(r"rounds 11 to \d\d: \d+ keys and the rest of chain", plan)


def test_rounds_that_scan_are_given_up_sooner(graphs):
    query = "WITH RECURSIVE r (n) AS (SELECT {} UNION SELECT {} FROM r, chain WHERE {} = n) "
    plans = (
        plan_of(graphs, query.format(*way) + "SELECT * FROM r")
        for way in ((0, "dst", "src"), (3000, "src", "dst"))
    )
    indexed, scanning = (int(re.search(r"(\d+): .*the rest of", plan)[1]) for plan in plans)
    assert scanning < indexed


def test_a_trial_that_never_ends_is_stopped_and_not_repeated_each_round(graphs, monkeypatch):
    trials = []

    def recording(*arguments, run_trial=recursion.run_trial):
        trials.append(run_trial(*arguments))
        return trials[-1]

    monkeypatch.setattr(recursion, "run_trial", recording)
    endless = (
        "WITH RECURSIVE r (n, depth) AS (SELECT 0, 0 UNION ALL SELECT dst, depth + 1 "
        "FROM r, edges WHERE src = n AND depth >= 0) SELECT count(*) FROM (SELECT 1 FROM r LIMIT 9)"
    )
    assert graphs.run(graphs["n1"].rows(endless)) == [[9]]
    assert sum(trial.values is None for trial in trials) == 1


def test_bytes_moved_counts_every_round(graphs):
    graphs.run(graphs["n1"].sql(COUNT))
    graphs.run(graphs.settled())

    def sent_and_moved():
        before = graphs.network.bytes_sent
        moved = graphs.run(graphs["n1"].sql(COUNT))["stats"]["bytes_moved"]
        return graphs.network.bytes_sent - before, moved

    # The nodes' own reports go out twice a second, and may fall within any one run.
    sent, moved = min(sent_and_moved() for _ in range(5))
    assert 0.6 * sent < moved <= sent


async def held_in_a_later_round(sim, **options):
    """Starts the count of the ring, and holds up the node that is asked for its third key."""
    await sim["n1"].script(RING[0] + " WITH (nodes = 'n2,n3,n4')", RING[1])
    asked = []

    def later(source, target, message):
        if isinstance(message, RunFragments) and message.fragments[0].keys:
            asked.append(target)
        return isinstance(message, Ran) and len(asked) == 3 and source == asked[2]

    hold = sim.network.hold(later)
    query = asyncio.ensure_future(sim["n1"].rows(COUNT, strategy="semijoin", **options))
    await sim.until(lambda: hold.caught)
    return query, hold, asked[2]


@simulated(nodes=4)
async def test_every_round_reads_the_same_snapshot(sim):
    query, hold, _ = await held_in_a_later_round(sim)
    await sim["n4"].sql("UPDATE edges SET dst = 0 WHERE src IN (1, 5)")
    sim.network.release(hold)
    assert await query == [[8]]
    assert await sim["n1"].rows(COUNT, strategy="semijoin") == [[2]]


@simulated(nodes=4)
async def test_a_node_may_die_between_rounds(sim):
    query, _, site = await held_in_a_later_round(sim)
    sim.crash(site)
    assert await query == [[8]]


@simulated(nodes=4)
async def test_rounds_can_be_cancelled(sim):
    query, _, _ = await held_in_a_later_round(sim, id="walk")
    await sim["n1"].post("/v1/sql/walk/cancel")
    with pytest.raises(Cancelled):
        await query


@simulated(nodes=4, statement_seconds=0.3)
async def test_rounds_count_towards_the_time_limit(sim):
    query, _, _ = await held_in_a_later_round(sim)
    with pytest.raises(TooLarge, match="statement_seconds"):
        await query


@simulated(nodes=3)
async def test_a_transaction_keeps_out_edges_that_its_recursion_would_reach(sim):
    await sim["n1"].script(*RING)
    txn = await sim["n1"].begin()
    assert await txn.rows(COUNT, strategy="semijoin") == [[8]]
    insert = await still_waiting(sim["n2"].sql("INSERT INTO edges VALUES (3, 99)"))
    await txn.commit()
    await insert
    assert await sim["n1"].rows(COUNT, strategy="semijoin") == [[9]]
