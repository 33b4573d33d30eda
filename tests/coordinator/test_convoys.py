"""Transactions that share a commit, and keys that many want."""

import asyncio
from random import Random

import pytest

from quorlite.protocol.errors import CheckFailed, ConstraintViolation
from quorlite.protocol.messages import Accept
from support import add, get, put, simulated, sql, still_waiting


def count_commits(sim):
    commits = set()
    sim.network.hold(
        lambda _, __, message: isinstance(message, Accept) and commits.add(message.commit)
    )
    return commits


@simulated()
async def test_writers_of_one_key_share_a_commit_and_each_has_its_version(sim):
    commits = count_commits(sim)
    answers = await asyncio.gather(*(sim["n1"].atomic(add("k", 1)) for _ in range(20)))
    assert len(commits) == 1
    await sim.settled()
    store = sim.node("n2").replica.store
    for total, answer in enumerate(answers, 1):
        assert answer["results"] == [{"value": total}]
        row = store.read(sim.item("k"), answer["version"])
        assert (row.version, row.values[1]) == (answer["version"], str(total))


@simulated()
async def test_a_convoys_versions_all_follow_what_came_before(sim):
    before = await sim["n2"].put("k", 0)
    sim.clock_skew_seconds = dict.fromkeys(sim.names, -3600)
    answers = await asyncio.gather(*(sim["n1"].atomic(add("k", 1)) for _ in range(5)))
    after = await sim["n3"].put("k", 0)
    assert [before, *(a["version"] for a in answers), after] == list(range(before, before + 7))


@simulated()
async def test_a_member_fails_by_itself_and_a_repeat_gets_that_answer(sim):
    await sim["n1"].put("k", 2)
    spend = [add("spent", 1), add("k", -1, min=0)]
    requests = [sim["n1"].atomic(*spend, key=key) for key in "abcca"]
    a, b, c, c_again, a_again = await asyncio.gather(*requests, return_exceptions=True)
    assert (a, b["results"][1], type(c), type(c_again)) == (
        a_again,
        {"value": 0},
        *[CheckFailed] * 2,
    )
    await sim["n1"].put("k", 9)
    with pytest.raises(CheckFailed):
        await sim["n2"].atomic(*spend, key="c")
    assert await sim["n3"].values("k", "spent") == [9, 2]


@simulated()
async def test_a_member_that_must_wait_does_not_keep_the_others(sim):
    holder = await sim["n2"].begin(put("held", 10))
    blocked = asyncio.ensure_future(sim["n1"].atomic(add("held", 1)))
    await asyncio.wait_for(sim["n1"].atomic(add("free", 1)), 0.2)
    await still_waiting(blocked, 2)
    await holder.commit()
    assert (await blocked)["results"] == [{"value": 11}]


@simulated()
async def test_statements_by_key_share_a_commit_and_a_taken_key_fails_only_its_insert(sim):
    bump, insert = "UPDATE t SET n = n + 1 WHERE id = ? RETURNING n", "INSERT INTO t VALUES (?, 0)"
    await sim["n1"].sql("CREATE TABLE t (id INTEGER PRIMARY KEY, n)")
    await sim["n1"].atomic(sql(insert, [1]), sql(bump, [1]))
    commits = count_commits(sim)
    both = [sim["n1"].atomic(sql(insert, [key]), sql(bump, [1])) for key in range(2, 7)]
    totals = [answer["results"][1]["rows"] for answer in await asyncio.gather(*both)]
    assert (totals, len(commits)) == ([[[n]] for n in range(2, 7)], 1)
    inserts = [sim["n1"].sql(insert, [key]) for key in (7, 1, 8, 8)]
    outcomes = await asyncio.gather(*inserts, return_exceptions=True)
    assert [type(outcome) for outcome in outcomes].count(ConstraintViolation) == 2
    assert await sim["n2"].rows("SELECT count(*), sum(n) FROM t") == [[8, 6]]


@simulated()
async def test_without_faults_nobody_who_locks_in_order_is_rolled_back(sim):
    random = Random(1)

    async def transfers(via):
        for _ in range(8):
            a, b = sorted(random.sample("vwxyz", 2))
            txn = await via.begin(get(a, for_update=True), get(b, for_update=True))
            await txn.commit(add(a, 1), add(b, 1))

    await asyncio.gather(*(transfers(sim[name]) for name in sim.names * 4))
    assert sum(await sim["n1"].values(*"vwxyz")) == 2 * 8 * 12


@pytest.mark.parametrize("deferred", ["", "DEFERRABLE INITIALLY DEFERRED"])
@simulated()
async def test_children_share_a_commit_and_no_later_member_is_their_parent(sim, deferred):
    via = sim["n1"]
    child, parent = "INSERT INTO c (p) VALUES (?)", "INSERT INTO p VALUES (?)"
    await via.script(
        "CREATE TABLE p (id INTEGER PRIMARY KEY)",
        f"CREATE TABLE c (id INTEGER PRIMARY KEY, p INT REFERENCES p {deferred})",
    )
    await via.atomic(sql(parent, [1]), sql(parent, [2]), sql(child, [1]))
    commits = count_commits(sim)
    await asyncio.gather(*(via.sql(child, [1 + number % 2]) for number in range(10)))
    assert len(commits) == 1
    early, late = await asyncio.gather(
        via.sql(child, [3]), via.sql(parent, [3]), return_exceptions=True
    )
    assert isinstance(early, ConstraintViolation) or early["version"] > late["version"]
