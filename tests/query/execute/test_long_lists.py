"""Statements with long lists of parameters or literals take work in proportion to their length."""

import cProfile
import pstats

import pytest

from quorlite.protocol.errors import SqlError
from quorlite.query.analysis import access_paths
from quorlite.query.parse import variables
from quorlite.query.scratch.worker import Worker
from support import Cluster, simulated

# Each gives the list's items, and the parameters with which they are 1, 2, 3 and so on.
SPELLINGS = {
    "plain": lambda n: (["?"] * n, list(range(1, n + 1))),
    "named": lambda n: ([f":v{i}" for i in range(n)], {f"v{i}": i + 1 for i in range(n)}),
    "numbered": lambda n: ([f"?{n - i}" for i in range(n)], list(range(n, 0, -1))),
    "operands": lambda n: (["? + 1"] * n, list(range(n))),
    "literals": lambda n: ([str(i + 1) for i in range(n)], None),
}
# Each gives 3, or changes a row for each item.
STATEMENTS = [
    "SELECT count(*) FROM t WHERE id IN ({items})",
    "SELECT count(*) FROM t WHERE indexed IN ({items})",
    "SELECT count(*) FROM t JOIN t u ON u.id = t.indexed WHERE t.plain IN ({items})",
    "SELECT count(*) FROM t WHERE id IN (VALUES {rows})",
    "UPDATE t SET plain = plain WHERE id IN ({items})",
    "EXPLAIN ANALYZE INSERT INTO t (plain) VALUES {rows}",
]
TABLE = (
    "CREATE TABLE t (id INTEGER PRIMARY KEY, indexed, plain)",
    "CREATE INDEX by_indexed ON t (indexed)",
    "INSERT INTO t VALUES (1, 1, 1), (2, 2, 2), (40, 40, 40), (-1, -1, -1)",
)


@pytest.fixture(scope="module")
def sim():
    with Cluster(nodes=1, replicas=1, shards=2) as sim:
        sim.run(sim["n1"].script(*TABLE))
        yield sim


def run(sim, statement, spelling, length):
    items, params = SPELLINGS[spelling](length)
    text = statement.format(items=", ".join(items), rows=f"({'), ('.join(items)})")
    answer = sim.run(sim["n1"].sql(text, params))
    if "plan" in answer:
        assert answer["plan"]["actual"]["rows"] == length
    else:
        assert answer["rows"] == [[3]] or answer["changes"] == 3


@pytest.fixture
def searched(monkeypatch):
    """Record the lengths of the lists that SQLite searches while it compiles each statement.

    One has the named and numbered variables. The other has the constants that it factors out,
    which it computes after the program's last Halt.
    """
    lengths, execute = [], Worker.execute

    def measuring(worker, sql, bindings=(), on_compiled=None, explain=-1):
        if len(sql) > 500:
            given, values = sql, bindings
            if not variables.suits_sqlite(sql, bindings):
                overflow = variables.OverflowBindings(sql, bindings)
                overflow.define_in(worker.connection)
                given, values = overflow.sql, overflow.bindings
            cursor = worker.connection.execute(given, values, explain=1, can_cache=False)
            lengths.append(sum(map(bool, cursor.bindings_names)))
            program = cursor.fetchall()
            start = program[0][3]
            end = next(step[0] for step in program[start:] if step[1] == "Goto")
            lengths.append(end - start)
        return execute(worker, sql, bindings, on_compiled, explain)

    monkeypatch.setattr(Worker, "execute", measuring)
    return lengths


@pytest.mark.long
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_lists_that_sqlite_searches_stay_short(sim, spelling, searched, monkeypatch):
    monkeypatch.setattr(variables, "FEW_VARIABLES", 10)
    monkeypatch.setattr(access_paths, "MOST_KEYS", 10)
    for statement in STATEMENTS:
        run(sim, statement, spelling, 300)
        assert 0 < max(searched) < 50, statement


@pytest.mark.long
@pytest.mark.parametrize("spelling", ["plain", "named", "literals"])
@pytest.mark.parametrize("statement", STATEMENTS)
def test_four_times_the_items_take_four_times_the_calls(sim, statement, spelling):
    calls = []
    for length in (2100, 8400):
        with cProfile.Profile() as profile:
            run(sim, statement, spelling, length)
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[1] < 4.6 * calls[0]


@simulated(nodes=1, replicas=1)
async def test_parameters_keep_their_meaning_after_a_long_list(sim):
    items, params = SPELLINGS["named"](1200)
    listed = f"WITH l AS (SELECT id FROM t WHERE id IN ({', '.join(items)}))"
    await sim["n1"].script(*TABLE)
    answer = await sim["n1"].sql(
        f"{listed} SELECT :v999, :back + 0, sum(id) OVER (ORDER BY id ROWS :back PRECEDING) s "
        "FROM l UNION SELECT 1, 1, 1 WHERE 0 ORDER BY :back + 0, :v999, 3 LIMIT:v1100",
        params | {"back": 1},
    )
    assert answer["columns"] == [":v999", ":back + 0", "s"]
    assert answer["rows"] == [[1000, 1, 1], [1000, 1, 3], [1000, 1, 42]]
    with pytest.raises(SqlError, match=r'near ":b": syntax error \(line 2, column 16\)'):
        await sim["n1"].sql(f"{listed}\nSELECT 'é', :a :b FROM l", params | {"a": 1, "b": 1})
    with pytest.raises(SqlError, match="parameters prohibited"):
        await sim["n1"].sql(f"CREATE TABLE c (a CHECK (a IN ({', '.join(items)})))", params)
