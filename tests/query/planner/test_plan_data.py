"""The `plan` in the answer to an EXPLAIN."""

import msgspec
import pytest

from quorlite.protocol.answers.data import SqlResult
from support import Cluster

FILL = (
    "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 1500) "
    "INSERT INTO {} SELECT i, i + 1, printf('%40d', i) FROM n"
)
JOIN = "SELECT * FROM a JOIN b ON a.next = b.id WHERE +a.id < 5"


@pytest.fixture(scope="module")
def sim():
    with Cluster(nodes=3) as sim:
        for table in "ab":
            columns = "(id INTEGER PRIMARY KEY, next INT, note TEXT) WITH (nodes = 'n2')"
            sim.run(sim["n1"].script(f"CREATE TABLE {table} {columns}", FILL.format(table)))
        yield sim


def explained(sim, node, statement, **options):
    answer = sim.run(sim[node].sql(statement, **options))
    return msgspec.convert(answer, SqlResult).plan, answer


def test_only_an_explain_has_a_plan(sim):
    assert "plan" not in sim.run(sim["n1"].sql(JOIN))


def test_steps_name_their_inputs_and_what_they_moved(sim):
    plan, answer = explained(sim, "n1", f"EXPLAIN ANALYZE {JOIN}", strategy="semijoin")
    assert (plan.node, plan.strategies, plan.actual.rows) == ("n1", ["semijoin"], 4)
    assert plan.actual.bytes_moved == answer["stats"]["bytes_moved"]
    fetch = plan.steps[plan.inputs[-1]]
    [keys] = [plan.steps[place] for place in fetch.inputs]
    assert (fetch.title, fetch.nodes, fetch.actual.rows) == ("fetch b", ["n2"], 4)
    assert keys.title.startswith("semijoin: keep b.id")
    assert all(source < place for place, step in enumerate(plan.steps) for source in step.inputs)
    costs = {each.strategy: each.estimated for each in plan.rejected}
    assert "semijoin" not in costs
    assert costs["ship"].cost > plan.estimated.cost


def test_a_plan_on_one_node_reports_its_semijoin(sim):
    plan, answer = explained(sim, "n2", f"EXPLAIN {JOIN} UNION ALL VALUES (1, 2, 3, 4, 5, 6)")
    assert ["chosen: local"] in [line.split(",")[:1] for [line] in answer["rows"]]
    assert plan.strategies == ["local", "semijoin"]
    assert "semijoin" not in [each.strategy for each in plan.rejected]
    assert [plan.actual, *(step.actual for step in plan.steps)] == [None] * 4


def test_a_read_by_key_has_no_figures(sim):
    plan, _ = explained(sim, "n1", "EXPLAIN SELECT * FROM a WHERE id = 1")
    [step] = plan.steps
    assert (plan.inputs, plan.estimated, step.estimated, step.nodes) == ([0], None, None, [])


def test_later_rounds_of_a_recursion_are_added_up(sim):
    walk = "SELECT 1 UNION SELECT next FROM a JOIN r ON id = n WHERE n < 15"
    statement = f"EXPLAIN ANALYZE WITH RECURSIVE r(n) AS ({walk}) SELECT * FROM r"
    plan, _ = explained(sim, "n1", statement, strategy="semijoin")
    step = plan.steps[plan.inputs[-1]]
    assert [each.count for each in step.rounds] == [1] * 10 + [5]
    assert sum(each.bytes_moved for each in step.rounds) == step.actual.bytes_moved
