import json
import shutil

import pytest
from hrana_client import Stream, batch, whole

from quorlite.chaos.sim import workers
from quorlite.protocol import limits
from quorlite.protocol.errors import DiskFull, Overloaded, SqlError, TooLarge
from support import get, put, simulated, sql

NUMBERS = "WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < {})"
WIDE = NUMBERS + " SELECT n, printf('%1000d', n) FROM s"


def results_in(text):
    """Read a streamed answer as the manual says to."""
    answer, *lines = map(json.loads, text.splitlines())
    results = answer.get("results", [answer])
    for result in results:
        if streamed := result.get("streamed"):
            assert result["rows"] == []
            result["rows"] = [row for _ in range(streamed["lines"]) for row in lines.pop(0)]
            assert len(result["rows"]) == streamed["rows"]
    assert not lines
    return results


def spools(sim, name="n1"):
    return sim.node(name).coordinator.sql.stream_space.spools


@simulated(nodes=1, replicas=1, result_bytes=20_000)
async def test_each_large_result_of_a_request_takes_its_lines_in_turn(sim):
    first, small, last = (sql(WIDE.format(count), stream=True) for count in (600, 2, 300))
    for path in ("/v1/atomic", "/v1/txns"):
        results = results_in(await sim["n1"].post(path, ops=[first, small, get("a"), last]))
        assert [len(result.get("rows", ())) for result in results] == [600, 2, 0, 300]
        assert [n for n, _ in results[0]["rows"]] == list(range(1, 601))
    assert await sim["n1"].rows("SELECT 1", stream=True) == [[1]]
    assert not spools(sim)


@simulated(nodes=1, replicas=1, result_bytes=20_000)
async def test_an_answer_that_may_be_repeated_is_never_streamed(sim):
    large = sql(WIDE.format(100), stream=True)
    for path, key, ops in (("/v1/atomic", None, [large, put("a", 1)]), ("/v1/txns", "k", [large])):
        with pytest.raises(TooLarge, match="result_bytes"):
            await sim["n1"].post(path, key, ops=ops)


@simulated(nodes=1, replicas=1, result_bytes=20_000, stream_bytes=1_000_000)
async def test_a_request_that_fails_frees_what_it_had_spooled(sim, monkeypatch):
    large = sql(WIDE.format(600), stream=True)
    with pytest.raises(SqlError):
        await sim["n1"].atomic(large, sql("SELECT * FROM absent"))
    with pytest.raises(Overloaded, match="stream_bytes"):
        await sim["n1"].atomic(large, large)
    full = shutil.disk_usage("/")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    with pytest.raises(DiskFull, match="nearly full"):
        await sim["n1"].atomic(large)
    assert not spools(sim)


@simulated(nodes=1, replicas=1, result_bytes=20_000, concurrent_statements=2)
async def test_a_node_has_only_so_many_files_of_rows_open(sim):
    with pytest.raises(Overloaded, match="concurrent_statements"):
        await sim["n1"].atomic(*[sql(WIDE.format(100), stream=True)] * 3)


@simulated(nodes=1, replicas=1, statement_seconds=1)
async def test_a_streamed_query_outlasts_the_time_limit_only_while_it_advances(sim, monkeypatch):
    await sim["n1"].script("CREATE TABLE t (n, text)", f"INSERT INTO t {WIDE.format(3000)}")
    await sim["n1"].sql("SELECT * FROM t")
    # Each chunk now takes this long to load.
    monkeypatch.setattr(workers, "JOB_SECONDS", (0.2, 0.2))
    with pytest.raises(TooLarge, match="statement_seconds"):
        await sim["n1"].sql("SELECT * FROM t")
    [result] = results_in(await sim["n1"].sql("SELECT * FROM t", stream=True))
    assert len(result["rows"]) == 3000

    monkeypatch.setattr(limits, "ADVANCING_BYTES_PER_SECOND", 10 * limits.MIB)
    with pytest.raises(TooLarge, match="statement_seconds"):
        await sim["n1"].sql("SELECT * FROM t", stream=True)


@simulated(nodes=1, replicas=1, result_bytes=20_000)
async def test_a_hrana_cursor_gives_a_result_of_any_size(sim):
    stream, large = Stream(sim["n1"]), "SELECT * FROM t ORDER BY n"
    await sim["n1"].sql("CREATE TABLE t (n, text)")
    for request in (whole(f"INSERT INTO t {WIDE.format(600)}", large), batch(large)):
        entries = await stream.cursor(request)
        assert not [entry for entry in entries if entry["type"] == "step_error"]
        numbers = [entry["row"][0]["value"] for entry in entries if entry["type"] == "row"]
        assert numbers == [str(n) for n in range(1, 601)]
    assert not spools(sim)
