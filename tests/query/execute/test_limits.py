"""Statements that are too long or too large, on real processes."""

import asyncio
import platform
import re
from pathlib import Path

import aiohttp
import pytest

import quorlite
from quorlite.protocol.limits import MIB

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT {} FROM n"
MANY = ENDLESS.format("i") + " LIMIT 2000"
SLOW_JOIN = "SELECT count(*) FROM t a, t b, t c, t d WHERE a.x + b.x + c.x > d.x"

# On a busy machine, a statement would otherwise reach its time limit before any other.
patient = pytest.mark.parametrize(
    "strict", [{"statement_seconds": 60}], indirect=True, ids=["patient"]
)


@pytest.fixture(scope="module")
def strict(request):
    limits = {"statement_seconds": 2, "result_bytes": 16 * MIB, "sqlite_memory_bytes": 128 * MIB}
    with quorlite.local_cluster(nodes=3, limits=limits | getattr(request, "param", {})) as running:
        yield running


@pytest.fixture
async def post(strict):
    async with aiohttp.ClientSession(strict.urls["n1"]) as session:

        async def send(path="/v1/sql", **body):
            async with session.post(path, json=body or None) as response:
                answer = await response.json()
                return answer.get("error", answer)

        yield send


def memory_bytes(cluster, name, kind):
    status = Path(f"/proc/{cluster.pid(name)}/status").read_text()
    return 1024 * int(re.search(rf"{kind}:\s*(\d+)", status)[1])


@pytest.mark.long
async def test_a_statement_is_stopped_at_its_time_limit_while_others_are_served(post):
    await post(sql="CREATE TABLE t (x) WITH (nodes = 'n2', replicas = 1)")
    await post(sql=f"INSERT INTO t {MANY}")
    slow = [asyncio.ensure_future(post(sql=text)) for text in (ENDLESS.format("max(i)"), SLOW_JOIN)]
    await asyncio.sleep(0.2)
    assert (await post(sql="SELECT count(*) FROM t"))["rows"] == [[2000]]
    for error in await asyncio.gather(*slow):
        assert (error["code"], "statement_seconds" in error["message"]) == ("too_large", True)


async def test_a_cancelled_statement_writes_nothing(post):
    insert = "INSERT INTO kv " + ENDLESS.format("'cancelled', max(i)")
    running = asyncio.ensure_future(post(sql=insert, id="mine"))
    assert await post("/v1/sql/another/cancel") == {"cancelled": False}
    while not (await post("/v1/sql/mine/cancel"))["cancelled"]:
        await asyncio.sleep(0.01)
    assert (await running)["code"] == "cancelled"
    assert (await post(sql="SELECT * FROM kv WHERE key = 'cancelled'"))["rows"] == []


@pytest.mark.long
@patient
@pytest.mark.parametrize(
    ("statement", "limit"),
    [
        (ENDLESS.format("printf('%1000d', i)"), "result_bytes"),
        ("SELECT zeroblob(900000000)", "result_bytes"),
        (f"SELECT group_concat(printf('%9999d', i)) FROM ({MANY})", "result_bytes"),
        (f"SELECT length(max({', '.join(['randomblob(15000000)'] * 100)}))", "sqlite_memory_bytes"),
    ],
    ids=["rows", "blob", "aggregate", "registers"],
)
async def test_a_large_statement_is_refused_by_name_in_bounded_memory(
    strict, post, statement, limit
):
    error = await post(sql=statement)
    assert (error["code"], limit in error["message"]) == ("too_large", True), error
    assert (await post(sql="REPLACE INTO kv VALUES ('still', '1')"))["changes"] == 1
    assert memory_bytes(strict, "n1", "VmHWM") < 400 * MIB


# It has a cluster of its own, since its large puts would count in another test's peak memory.
@pytest.mark.long
@pytest.mark.parametrize("strict", [{"statement_seconds": 120}], indirect=True, ids=["apart"])
async def test_statements_that_use_up_sqlites_memory_do_not_restart_the_replica(strict, post):
    greedy = f"SELECT length(max({', '.join(['randomblob(200000)'] * 900)}))"
    starts = (strict.directory / "n1.log").read_text().count("is running")
    running = asyncio.gather(*(post(sql=greedy) for _ in range(4)))
    large = {"op": "put", "key": "large", "value": "x" * 2 * MIB}
    while not running.done():
        assert "version" in await post("/v1/atomic", ops=[large])
    errors = running.result()
    assert all("sqlite_memory_bytes" in error["message"] for error in errors), errors
    assert (strict.directory / "n1.log").read_text().count("is running") == starts


@pytest.mark.long
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_large_values_give_their_memory_back():
    greedy = f"SELECT length(max({', '.join(['randomblob(15000000)'] * 100)}))"
    limits = {"sqlite_memory_bytes": 128 * MIB}
    with quorlite.local_cluster(1, limits=limits) as cluster, quorlite.connect(cluster.url) as db:
        before = memory_bytes(cluster, "n1", "VmRSS")
        for _ in range(4):
            with pytest.raises(quorlite.TooLarge):
                db.sql(greedy)
            db.put("between", "x" * 100_000)
        assert memory_bytes(cluster, "n1", "VmRSS") < before + 40 * MIB
