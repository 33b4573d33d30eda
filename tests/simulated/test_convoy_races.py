"""What sharing a convoy, a line or the event loop must not do to a request."""

import asyncio
import time
from random import Random

import pytest

from quorlite.chaos.checker import Violation, check
from quorlite.chaos.clients import Clients
from quorlite.chaos.workers import SimulatedWorkers
from quorlite.protocol import limits
from quorlite.protocol.errors import CheckFailed, ConstraintViolation
from support import add, put, simulated, sql, still_waiting

SUSPECTED_AFTER_SECONDS = limits.HEARTBEAT_SECONDS * limits.SUSPECT_AFTER_HEARTBEATS


async def seconds_on_the_loop(request, monkeypatch):
    """The processor time that a request takes outside the workers' jobs."""
    start, in_jobs = SimulatedWorkers.start, []

    def timed(job):
        began = time.process_time()
        try:
            return job()
        finally:
            in_jobs.append(time.process_time() - began)

    monkeypatch.setattr(SimulatedWorkers, "start", lambda own, job: start(own, lambda: timed(job)))
    began = time.process_time()
    await request
    return time.process_time() - began - sum(in_jobs)


@simulated()
async def test_a_query_that_flattens_into_a_long_program_stays_off_the_loop(sim, monkeypatch):
    await sim["n1"].sql("CREATE TABLE t (id INTEGER PRIMARY KEY, body)")
    await sim["n1"].sql("INSERT INTO t VALUES (1, ?)", ["a" * 500_000])
    query = "SELECT length(upper(body)) AS n FROM t WHERE id = 1"
    await sim["n1"].sql(query)
    for _ in range(4):
        query = f"SELECT n + n + n + n + n + n + n AS n FROM ({query})"
    held = await seconds_on_the_loop(sim["n1"].sql(query), monkeypatch)
    assert held < SUSPECTED_AFTER_SECONDS / 2


@simulated()
async def test_a_costly_check_on_an_untouched_column_stays_off_the_loop(sim, monkeypatch):
    await sim["n1"].sql(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, n, body, word, CHECK (instr(body, word) = 0))"
    )
    await sim["n1"].sql("INSERT INTO t VALUES (1, 0, ?, ?)", ["a" * 500_000, "a" * 150_000 + "b"])
    bump = sim["n1"].sql("UPDATE t SET n = n + 1 WHERE id = 1")
    assert await seconds_on_the_loop(bump, monkeypatch) < SUSPECTED_AFTER_SECONDS / 2


@simulated()
async def test_an_upsert_that_meets_a_large_row_stays_off_the_loop(sim, monkeypatch):
    await sim["n1"].sql("CREATE TABLE t (id INTEGER PRIMARY KEY, n, body)")
    await sim["n1"].sql("INSERT INTO t VALUES (1, 0, ?)", ["a" * 4_000_000])
    total = " + ".join(["length(upper(body))"] * 80)
    upsert = sim["n1"].sql(f"INSERT INTO t VALUES (1, 0, '') ON CONFLICT DO UPDATE SET n = {total}")
    assert await seconds_on_the_loop(upsert, monkeypatch) < SUSPECTED_AFTER_SECONDS / 2


@simulated()
async def test_a_version_that_no_commit_has_never_matches_another_members_write(sim):
    await sim["n1"].put("k", 10)
    added, swapped = await asyncio.gather(
        sim["n1"].atomic(add("k", 1)),
        sim["n1"].put("k", "overwritten", "?if_version=1"),
        return_exceptions=True,
    )
    assert added["results"] == [{"value": 11}]
    assert (type(swapped), await sim["n2"].get("k")) == (CheckFailed, 11)


@simulated()
async def test_a_member_that_waits_for_a_unique_value_does_not_keep_the_others(sim):
    rename = "UPDATE t SET name = ? WHERE id = ?"
    await sim["n1"].sql("CREATE TABLE t (id INTEGER PRIMARY KEY, name UNIQUE)")
    await sim["n1"].sql("INSERT INTO t VALUES (1, 'a'), (2, 'b')")
    await sim["n1"].sql(rename, ["c", 1])
    await sim["n2"].begin(sql(rename, ["held", 2]))
    blocked = asyncio.ensure_future(sim["n1"].sql(rename, ["held", 1]))
    began = sim.scheduler.now
    await asyncio.ensure_future(sim["n1"].atomic(add("free", 1)))
    assert not blocked.done()
    assert sim.scheduler.now - began < 0.3


@simulated()
async def test_a_key_that_nobody_holds_is_not_kept_by_one_who_waits_for_another(sim):
    await sim["n1"].begin(put("a", 1))
    await still_waiting(sim["n1"].atomic(put("a", 2), put("z", 2)))
    began = sim.scheduler.now
    await sim["n1"].atomic(put("z", 3))
    assert sim.scheduler.now - began < 1


@pytest.mark.parametrize("error", [CheckFailed, ConstraintViolation])
@simulated()
async def test_chaos_reports_a_failure_that_the_request_could_not_have_earned(sim, error):
    class Failing:
        names = sim.names

        async def request(self, *_):
            raise error("A plain put has nothing to check.")

    clients = Clients(Failing(), Random(0))
    with pytest.raises(Violation):
        await clients.run(clients.workload("registers").put, "n1")
        check(clients.history)
