"""What sharing a convoy, a line or the event loop must not do to a request."""

import asyncio
from random import Random

import pytest

from quorlite.chaos.check.checker import Violation, check
from quorlite.chaos.sim.workers import SimulatedWorkers
from quorlite.chaos.workloads.clients import Clients
from quorlite.protocol.errors import CheckFailed, ConstraintViolation
from support import add, put, simulated, sql, still_waiting

NESTED = "SELECT length(upper(body)) AS n FROM plain WHERE id = 1"
for _ in range(3):
    NESTED = f"SELECT n + n + n + n + n + n + n AS n FROM ({NESTED})"


@pytest.mark.parametrize(
    ("statement", "on_the_loop"),
    [
        ("UPDATE plain SET n = n + 1 WHERE id = 1", True),
        ("UPDATE plain SET n = n + 1 WHERE id = 2", False),
        ("INSERT INTO plain VALUES (2, 0, '') ON CONFLICT DO UPDATE SET n = n + 1", False),
        ("UPDATE checked SET n = n + 1 WHERE id = 1", False),
        (NESTED, False),
        ("SELECT id FROM plain WHERE id BETWEEN 10 AND 20", True),
        ("UPDATE plain SET n = n + 1 WHERE id BETWEEN 10 AND 20", True),
        ("SELECT id FROM plain WHERE id BETWEEN 10 AND 200", False),
        ("SELECT length(body) FROM plain WHERE id BETWEEN 1 AND 2", False),
    ],
    ids=[
        *("brief", "large row", "upsert of a large row", "costly check", "long program"),
        *("search", "write by a search", "search of many rows", "search of a large row"),
    ],
)
@simulated()
async def test_only_what_must_be_quick_runs_on_the_loop(sim, monkeypatch, statement, on_the_loop):
    await sim["n1"].script(
        "CREATE TABLE plain (id INTEGER PRIMARY KEY, n, body)",
        "CREATE TABLE checked (id INTEGER PRIMARY KEY, n, body CHECK (instr(body, 'b') = 0))",
        "INSERT INTO plain VALUES (1, 0, 'a'), (2, 0, zeroblob(100000))",
        "INSERT INTO plain VALUES " + ", ".join(f"({n}, 0, '')" for n in range(10, 200)),
        "INSERT INTO checked VALUES (1, 0, 'a')",
        statement,
    )
    start, jobs = SimulatedWorkers.start, []
    monkeypatch.setattr(SimulatedWorkers, "start", lambda *job: jobs.append(job) or start(*job))
    await sim["n1"].sql(statement)
    assert (not jobs) == on_the_loop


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
        large_rows = 0
        names = sim.names

        async def request(self, *_):
            raise error("A plain put has nothing to check.")

    clients = Clients(Failing(), Random(0))
    with pytest.raises(Violation):
        await clients.run(clients.workload("registers").put, "n1")
        check(clients.history)
