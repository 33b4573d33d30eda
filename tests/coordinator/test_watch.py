"""The change feed, and reads as of a version."""

import asyncio
from urllib.parse import urlencode

import pytest

from quorlite.coordinator.watch import tail
from quorlite.protocol import limits
from quorlite.protocol.errors import BadRequest, NotFound, SnapshotTooOld, Unavailable
from quorlite.protocol.messages import Apply, CompareLog, Prepare, ReadChanges
from support import MISSING, add, delete, get, put, simulated, sql, still_waiting


class Watcher:
    def __init__(self, sim, after, **subject):
        self.sim, self.after, self.subject = sim, after, subject

    async def poll(self, name, wait=1):
        query = urlencode(self.subject | {"after": self.after, "wait": wait})
        batch = await self.sim.request(name, "GET", f"/v1/changes?{query}")
        self.after = batch["version"]
        return [(commit["version"], commit["changes"]) for commit in batch["commits"]]

    async def through(self, name, version):
        commits = []
        while self.after < version:
            commits += await self.poll(name)
        return commits


def wrote(key, value):
    return {"key": key, "value": value}


def deleted(key):
    return {"key": key, "deleted": True}


@simulated(nodes=5)
async def test_commits_come_whole_once_and_in_order_from_any_node(sim, monkeypatch):
    monkeypatch.setattr(limits, "SLICE_ROWS", 3)
    monkeypatch.setattr(limits, "LOG_PAGE_ENTRIES", 4)
    await sim["n1"].put("w/before", 0)
    start = (await sim["n1"].page(prefix="w/"))["version"]
    keys = [f"w/{number:02}" for number in range(20)]
    first = (await sim["n2"].atomic(*(put(key, 1) for key in keys), put("x", 1)))["version"]
    await sim["n3"].atomic(*(put(f"x/{number}", 1) for number in range(20)))
    second = (await sim["n4"].atomic(delete("w/03"), put("w/04", None)))["version"]
    for name in sim.names:
        assert await Watcher(sim, start, prefix="w/").through(name, second) == [
            (first, [wrote(key, 1) for key in keys]),
            (second, [deleted("w/03"), wrote("w/04", None)]),
        ]


@simulated()
async def test_each_member_of_a_convoy_is_a_commit(sim):
    answers = await asyncio.gather(*[sim["n1"].atomic(add("n", 1)) for _ in range(10)])
    expected = sorted((a["version"], [wrote("n", a["results"][0]["value"])]) for a in answers)
    assert await Watcher(sim, 0).through("n2", expected[-1][0]) == expected


@simulated()
async def test_the_holes_in_each_replicas_history_are_filled_by_another(sim):
    sim.hold(CompareLog)
    versions = []
    for absent, writer in (("n2", "n1"), ("n3", "n1"), ("n1", "n2")):
        sim.partition(absent)
        await asyncio.sleep(1)
        versions.append(await sim[writer].put("k", absent))
        sim.network.reset(absent)
        sim.heal()
        await asyncio.sleep(1)
    for name in sim.names:
        commits = await Watcher(sim, 0).through(name, versions[-1])
        assert [version for version, _ in commits] == versions


@simulated()
async def test_a_decided_commit_is_not_passed_by_a_later_one(sim):
    watcher = Watcher(sim, await sim["n1"].put("start", 0))
    await watcher.poll("n2", wait=0)
    held = sim.hold(Apply, source="n1")
    first = await sim["n1"].put("a", 1)
    second = await sim["n3"].put("b", 1)
    waiting = await still_waiting(watcher.through("n2", second))
    sim.network.release(held)
    assert [version for version, _ in await waiting] == [first, second]


@simulated()
async def test_a_watcher_on_a_node_that_is_cut_off_misses_nothing(sim):
    watcher = Watcher(sim, await sim["n1"].put("old", 0))
    await watcher.poll("n3", wait=0)
    sim.partition("n3")
    first = await sim["n1"].put("new", 1)
    second = (await sim["n1"].delete("old"))["version"]
    with pytest.raises(Unavailable):
        await watcher.poll("n3", wait=60)
    sim.heal()
    expected = [(first, [wrote("new", 1)]), (second, [deleted("old")])]
    assert await watcher.through("n3", second) == expected


@simulated(history_seconds=1)
async def test_a_late_watcher_is_refused_and_an_idle_one_is_not(sim, monkeypatch):
    monkeypatch.setattr(tail, "TAIL_BYTES", 1000)
    start = await sim["n1"].put("k", 0)
    idle, late = Watcher(sim, start, prefix="quiet/"), Watcher(sim, start)
    await late.poll("n2", wait=0)
    for value in range(12):
        await sim["n1"].put("k", value)
        assert await idle.poll("n2", wait=0.3) == []
    with pytest.raises(SnapshotTooOld):
        await late.poll("n2")
    with pytest.raises(BadRequest, match="has not reached"):
        await Watcher(sim, 2**62).poll("n2")


@simulated(history_seconds=0.5)
async def test_a_cluster_that_was_never_written_can_be_read_for_ever(sim):
    await asyncio.sleep(3)
    page = await sim["n1"].page()
    assert page["items"] == []
    version = await sim["n1"].put("k", 1)
    assert await Watcher(sim, page["version"]).poll("n2") == [(version, [wrote("k", 1)])]


@simulated()
async def test_watchers_share_their_reads_and_leave_no_work_behind(sim):
    start = await sim["n1"].put("start", 0)
    watchers = [Watcher(sim, start, prefix=f"w/{number % 10}") for number in range(100)]
    for watcher in watchers:
        await watcher.poll("n2", wait=0)
    reads = []
    sim.network.hold(lambda _, __, message: type(message) is ReadChanges and reads.append(message))
    polls = asyncio.gather(*[watcher.poll("n2") for watcher in watchers])
    version = (await sim["n1"].atomic(*(put(f"w/{n}", n) for n in range(10))))["version"]
    assert await polls == [[(version, [wrote(f"w/{n % 10}", n % 10)])] for n in range(100)]
    assert len(reads) == 1
    await asyncio.sleep(10)
    await sim["n1"].put("w/0", 1)
    await asyncio.sleep(1)
    assert len(reads) == 1


@simulated()
async def test_a_watcher_goes_on_through_a_change_of_members(sim):
    versions = [await sim["n1"].put(f"k{number % 4}", number) for number in range(8)]
    sim.join("n4")
    await asyncio.sleep(5)
    await sim["n2"].post("/v1/cluster/remove", node="n1")
    await asyncio.sleep(5)
    assert list(sim.node("n4").membership.catalog.members) == ["n2", "n3", "n4"]
    sim.crash("n2")
    commits = await Watcher(sim, 0).through("n4", versions[-1])
    assert [version for version, _ in commits] == versions


@simulated()
async def test_a_table_is_shown_with_the_columns_that_it_had_then(sim):
    n1 = sim["n1"]
    *_, last = await n1.script(
        "CREATE TABLE t (name TEXT COLLATE NOCASE PRIMARY KEY, old, data BLOB UNIQUE)",
        "INSERT INTO t VALUES ('Io', 1.0, x'00')",
        "ALTER TABLE t DROP COLUMN old",
        "ALTER TABLE t ADD COLUMN size DEFAULT 7",
        "UPDATE t SET data = NULL",
        "UPDATE t SET name = 'Europa'",
    )
    await n1.atomic(sql("INSERT INTO t (name) VALUES ('brief')"), sql("DELETE FROM t"))
    dropped = (await n1.sql("DROP TABLE t"))["version"]
    await n1.script("CREATE TABLE t (a)", "INSERT INTO t VALUES (1)")
    watcher, io, europa = Watcher(sim, 0, table="T"), {"name": "Io"}, {"name": "Europa"}
    assert [changes for _, changes in await watcher.through("n2", last["version"] + 1)] == [
        [wrote(io, io | {"old": 1.0, "data": {"$base64": "AA=="}})],
        [wrote(io, io | {"data": None, "size": 7})],
        [wrote(europa, europa | {"data": None, "size": 7}), deleted(io)],
        [deleted(europa)],
    ]
    with pytest.raises(NotFound, match=f"dropped or renamed at version {dropped}"):
        await watcher.through("n2", dropped)
    [(_, changes)] = await Watcher(sim, dropped, table="t").poll("n2")
    assert changes == [wrote({"rowid": 1}, {"a": 1})]
    with pytest.raises(NotFound, match="no table"):
        await Watcher(sim, dropped, table="absent").poll("n2")


@simulated()
async def test_a_waiting_watcher_hears_that_its_pinned_table_is_gone(sim):
    made = await sim["n1"].sql("CREATE TABLE t (a PRIMARY KEY) WITH (nodes = 'n3', replicas = 1)")
    watcher = Watcher(sim, made["version"], table="t")
    waiting = await still_waiting(watcher.poll("n2"))
    version = (await sim["n1"].sql("INSERT INTO t VALUES (1)"))["version"]
    assert await waiting == [(version, [wrote({"a": 1}, {"a": 1})])]
    waiting = await still_waiting(watcher.poll("n2"))
    await sim["n1"].sql("ALTER TABLE t RENAME TO u")
    with pytest.raises(NotFound):
        await waiting


@simulated()
async def test_a_write_that_is_prepared_and_aborted_is_not_shown(sim):
    watcher = Watcher(sim, await sim["n1"].put("start", 0))
    sim.hold(Prepare, source="n1", target="n3")
    sim.network.hold(lambda source, target, _: (source, target) == ("n2", "n1"))
    doomed = await still_waiting(sim["n1"].put("k", 1), 0.05)
    sim.crash("n1")
    await asyncio.gather(doomed, return_exceptions=True)
    version = await sim["n3"].put("later", 1)
    assert await watcher.through("n2", version) == [(version, [wrote("later", 1)])]


@simulated(history_seconds=2)
async def test_reads_and_queries_as_of_a_version(sim):
    n1, n2 = sim["n1"], sim["n2"]
    await n1.script("CREATE TABLE t (a)", "INSERT INTO t VALUES (1)")
    then = await n1.put("k", "then")
    await n1.script("DROP TABLE t", "CREATE TABLE t (b, c)", "UPDATE kv SET value = 2")
    assert await n2.get("k", f"?as_of={then}") == "then"
    assert await n2.get("k", f"?as_of={then - 1}") is MISSING
    assert (await n2.page(as_of=then))["items"] == [{"key": "k", "value": "then", "version": then}]
    assert await n2.rows("SELECT * FROM t, kv", as_of=then) == [[1, "k", '"then"']]
    assert (await n2.post("/v1/atomic", ops=[get("k")], as_of=then))["version"] == then
    assert await (await n2.begin(read_only=True, as_of=then)).get("k") == "then"
    for refused in (
        n2.sql("DELETE FROM kv", as_of=then),
        n2.begin(as_of=then),
        n2.get("k", f"?as_of={then}&consistency=stale"),
        n2.get("k", f"?as_of={2**62}"),
    ):
        with pytest.raises(BadRequest):
            await refused
    await asyncio.sleep(4)
    for old in (n2.get("k", f"?as_of={then}"), n2.rows("SELECT * FROM kv", as_of=then)):
        with pytest.raises(SnapshotTooOld):
            await old
