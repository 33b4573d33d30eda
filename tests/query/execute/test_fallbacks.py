"""A slow way that is always right may stand in for a fast one, and never without a word."""

from collections import Counter

import pytest

from quorlite.coordinator.operations import Program
from quorlite.protocol import fallbacks
from quorlite.protocol.fallbacks import Fallback
from quorlite.query.analysis import compile
from quorlite.query.execute import workspace
from support import add, simulated

TABLE = ("CREATE TABLE t (id INTEGER PRIMARY KEY, j)", "INSERT INTO t VALUES (1, '1'), (2, 'oops')")


@pytest.fixture
def counts(monkeypatch):
    monkeypatch.setattr(fallbacks, "counts", Counter())
    return fallbacks.counts


@simulated()
async def test_a_fragment_with_a_syntax_error_is_a_bug(sim, counts, monkeypatch, caplog):
    await sim["n1"].script(*TABLE)
    execute = workspace.Workspace.execute
    monkeypatch.setattr(
        workspace.Workspace,
        "execute",
        lambda self, sql, *more: execute(self, sql.replace("'oops'", "'oops' !"), *more),
    )
    assert await sim["n1"].rows("SELECT id FROM t WHERE j = 'oops'") == [[2]]
    assert counts == {(Fallback.FRAGMENT, False): 1}
    assert "unexpected fallback" in caplog.text
    metrics = await sim.request("n1", "GET", "/metrics")
    assert 'quorlite_fallbacks_total{expected="false",kind="fragment"} 1.0' in metrics


@simulated()
async def test_a_fragment_that_fails_on_a_row_is_expected(sim, counts, caplog):
    caplog.set_level("INFO")
    await sim["n1"].script(*TABLE, "CREATE TABLE empty (a)")
    query = "SELECT id FROM empty CROSS JOIN t WHERE json(j) = '1'"
    assert await sim["n1"].rows(query, strategy="ship") == []
    assert counts == {(Fallback.FRAGMENT, True): 1}
    assert "fallback: a fragment failed" in caplog.text


@simulated()
async def test_the_analysers_own_failure_is_a_bug(sim, counts, monkeypatch):
    await sim["n1"].script(*TABLE)
    assert await sim["n1"].rows("WITH t AS (SELECT 5) SELECT * FROM t") == [[5]]
    monkeypatch.setattr(compile, "shape_of", lambda *_: [][0])
    assert await sim["n1"].rows("SELECT j FROM t WHERE id = 1") == [["1"]]
    assert counts == {(Fallback.ANALYSIS, True): 1, (Fallback.ANALYSIS, False): 1}


@simulated()
async def test_a_bug_in_a_convoy_is_logged(sim, counts, monkeypatch, caplog):
    run = Program.run
    monkeypatch.setattr(Program, "run", lambda self, txn: {}[1] if txn.convoy else run(self, txn))
    assert (await sim["n1"].atomic(add("n", 2)))["results"] == [{"value": 2}]
    assert counts == {(Fallback.CONVOY, False): 1}
    assert "KeyError" in caplog.text
