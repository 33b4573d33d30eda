"""Watchers and expiring keys that get in each other's way. Times here are the simulator's."""

import asyncio
from itertools import count
from urllib.parse import urlencode

import pytest

from quorlite.coordinator import expiry
from quorlite.coordinator.watch import feed
from quorlite.coordinator.watch.batches import EncodedCommit, line_of
from quorlite.protocol.errors import SnapshotTooOld, Unavailable
from quorlite.protocol.messages import Prepare, ReadChanges
from support import MISSING, put, scan, simulated, sql


async def commits(sim, name, **query):
    batch = await sim.request(name, "GET", f"/v1/changes?wait=1&{urlencode(query)}")
    return [commit["changes"] for commit in batch["commits"]]


async def lose_a_dropped_table(sim):
    """The versions at which it was made and got its row. Its only replica is then removed."""
    made, inserted, _ = await sim["n1"].script(
        "CREATE TABLE t (a PRIMARY KEY) WITH (nodes = 'n4', replicas = 1)",
        "INSERT INTO t VALUES (1)",
        "DROP TABLE t",
    )
    sim.crash("n4")
    await asyncio.sleep(2)
    await sim["n1"].post("/v1/cluster/remove", node="n4")
    await asyncio.sleep(5)
    assert "n4" not in sim.node("n1").membership.catalog.members
    return made["version"], inserted["version"]


@simulated(nodes=4)
async def test_a_watcher_is_told_that_a_dropped_tables_history_was_lost(sim):
    made, _ = await lose_a_dropped_table(sim)
    with pytest.raises(SnapshotTooOld):
        await commits(sim, "n1", after=made, table="t")


@pytest.mark.long
@pytest.mark.parametrize("query", ["SELECT * FROM t", "SELECT * FROM t WHERE a = 1"])
@pytest.mark.parametrize("before", ["SELECT 1", "SELECT * FROM sqlite_master"])
@simulated(nodes=4)
async def test_a_query_is_told_that_a_dropped_tables_history_was_lost(sim, before, query):
    _, inserted = await lose_a_dropped_table(sim)
    txn = await sim["n1"].begin(sql(before), read_only=True, as_of=inserted)
    with pytest.raises(SnapshotTooOld):
        await txn.rows(query)


@simulated()
async def test_a_backlog_of_due_keys_is_deleted_by_one_replica_each(sim, monkeypatch):
    monkeypatch.setattr(expiry, "DELETES_AT_ONCE", 20)
    await sim["n1"].atomic(*(put(f"k{number}", 1) | {"ttl": 1} for number in range(1000)))
    await asyncio.sleep(0.5)
    for disk in sim.disks.values():
        disk.extra_sync_seconds = 0.03
    attempts = set()

    def note(source, target, message):
        if type(message) is Prepare:
            attempts.update((p.txn, write.item) for p in message.vote_units for write in p.writes)

    sim.network.hold(note)
    while (await sim["n1"].page(limit=1))["items"]:
        await asyncio.sleep(0.2)
    assert len(attempts) < 1200


@simulated()
async def test_many_locked_keys_do_not_keep_others_from_expiring(sim, monkeypatch):
    monkeypatch.setattr(expiry, "DELETES_AT_ONCE", 10)
    await sim["n1"].atomic(*(put(f"session/{n}", 1) | {"ttl": 1} for n in range(40)))
    await sim["n1"].put("lock", 1, "?ttl=2")
    await sim["n2"].begin(scan("session/"))
    await asyncio.sleep(3)
    assert await sim["n1"].get("lock") is MISSING


@simulated()
async def test_a_key_that_is_gone_leaves_no_timer(sim):
    await sim["n1"].atomic(*(put(key, 1) | {"ttl": 30 * 86400} for key in "ab"))
    await sim["n1"].delete("a")
    await sim["n1"].put("b", 2)
    await asyncio.sleep(5)
    assert [sim.count(name, "timers") for name in sim.names] == [0, 0, 0]


@simulated(nodes=5)
async def test_watchers_of_a_shard_that_is_down_hold_up_nobody(sim):
    _, inserted = await sim["n1"].script(
        "CREATE TABLE t (a PRIMARY KEY) WITH (nodes = 'n1,n2,n3')", "INSERT INTO t VALUES (1)"
    )
    start = inserted["version"] - 1
    sim.crash("n4", "n5")
    await asyncio.sleep(1)
    doomed = [asyncio.ensure_future(commits(sim, "n1", after=start)) for _ in range(40)]
    await asyncio.sleep(0.1)
    healthy = asyncio.ensure_future(commits(sim, "n1", after=start, table="t"))
    await asyncio.sleep(2)
    in_time = healthy.done()
    await asyncio.sleep(2 * sim.config.limits.majority_timeout_seconds)
    refused = sum(poll.done() and isinstance(poll.exception(), Unavailable) for poll in doomed)
    await asyncio.gather(healthy, *doomed, return_exceptions=True)
    assert (in_time, refused) == (True, len(doomed))


def test_a_narrow_watcher_does_not_examine_all_of_a_large_commit():
    examined = count()

    class Key(bytes):
        def startswith(self, prefix):
            next(examined)
            return super().startswith(prefix)

        def __lt__(self, other):
            next(examined)
            return super().__lt__(other)

    keys = [Key(b"user/%05d/name" % number) for number in range(20_000)]
    commit = EncodedCommit(7, keys, [b"%d" % number for number in range(len(keys))])
    assert commit.line(b"user/00123/") == line_of(7, [b"123"])
    assert next(examined) < 100


@simulated()
async def test_watchers_that_resume_together_share_their_reads(sim):
    start = await sim["n1"].put("start", 0)
    await sim["n1"].put("k", 1)
    reads = []
    sim.network.hold(lambda _, __, message: type(message) is ReadChanges and reads.append(message))
    polls = await asyncio.gather(*[commits(sim, "n2", after=start) for _ in range(200)])
    assert polls == [[[{"key": "k", "value": 1}]]] * 200
    assert len(reads) <= 2 * feed.READS_OF_HISTORY_AT_ONCE


@pytest.mark.parametrize("statement", ["UPDATE t SET a = 'IO'", "REPLACE INTO t VALUES ('IO')"])
@simulated()
async def test_a_key_that_changes_only_its_case_is_a_delete_and_a_write(sim, statement):
    _, before, _ = await sim["n1"].script(
        "CREATE TABLE t (a TEXT COLLATE NOCASE PRIMARY KEY)",
        "INSERT INTO t VALUES ('io')",
        statement,
    )
    assert await commits(sim, "n2", after=before["version"], table="t") == [
        [{"key": {"a": "io"}, "deleted": True}, {"key": {"a": "IO"}, "value": {"a": "IO"}}]
    ]
