"""Interleavings that random search rarely finds, each set up by hand."""

import asyncio

import pytest

from quorlite.protocol import limits
from quorlite.protocol.errors import BadRequest, CheckFailed, Conflict, TooLarge, TransactionExpired
from quorlite.protocol.messages import (
    Accept,
    Apply,
    Decision,
    LockSpans,
    Page,
    Prepare,
    RaiseClock,
    ReadClock,
    Reason,
    Votes,
)
from support import MISSING, add, ask, check, get, put, scan, simulated, still_waiting


@simulated(nodes=5)
async def test_a_commit_is_stamped_above_a_snapshot_that_missed_its_prepare(sim):
    key = sim.key_on("n1", "n2", "n3")
    # With the wall clocks behind the council's, only the order of steps sets the version.
    await sim["n5"].put(key, "old")
    sim.clock_skew_seconds = dict.fromkeys(sim.names, -3600)
    late = sim.hold(Prepare, source="n5")
    write = await still_waiting(sim["n5"].put(key, "new"), 0.05)
    await sim["n4"].put("other", 1)
    reader = await sim["n4"].begin(get(key), read_only=True)
    sim.network.release(late)
    version = await write
    assert await reader.get(key) == "old"
    assert version > (await reader.commit())["version"]


@simulated(nodes=5)
async def test_a_snapshot_writes_its_clock_back_durably(sim):
    key, other = sim.key_on("n3", "n4", "n5"), sim.key_on("n1", "n2", "n3")
    await sim["n4"].put(key, "old")
    await sim.settled()
    # A decision reaches n1 alone, so that only its clock is ahead.
    sim.network.hold(lambda _, to, message: isinstance(message, Accept) and to != "n1")
    asyncio.ensure_future(sim["n5"].put(other, 1))  # noqa: RUF006
    await asyncio.sleep(0.02)
    sim.hold(ReadClock, source="n4", target="n3")
    reader = await sim["n4"].begin(get(key), read_only=True)
    ahead = sim.node("n1").database.recall("clock", int)
    sim.crash("n1", "n2", "n3", "n5")
    sim.network.holds.clear()
    sim.clock_skew_seconds = dict.fromkeys(sim.names, -3600)
    await sim.restart("n2", "n3")
    version = await sim["n4"].put(key, "new")
    assert await reader.get(key) == "old"
    assert version > (await reader.commit())["version"] == ahead


@simulated(nodes=5)
async def test_a_range_lock_counts_only_under_the_grant_that_was_read(sim):
    key = sim.key_on("n1", "n2", "n3", prefix="p/")
    # The range is read without n3, whose lock request is delayed. Then n2 forgets its grant.
    late = sim.hold(LockSpans, source="n5", target="n3")
    txn = await sim["n5"].begin(scan("p/"))
    sim.crash("n2")
    sim.start("n2")
    await sim.until(lambda: "n2" in sim.node("n4").peers.up)
    sim.network.cut |= {("n4", "n1")}
    await sim["n4"].put(key, "phantom")
    sim.heal()
    sim.network.release(late)
    await sim.healthy()
    with pytest.raises(Conflict):
        await txn.commit(put("count", 0))


@simulated(history_seconds=1)
async def test_a_read_is_not_confirmed_after_its_row_and_tombstone_are_collected(sim):
    await sim["n1"].put("k", 1)
    txn = await sim["n1"].begin(get("k"))
    sim.freeze("n1")
    await sim["n2"].delete("k")
    sim.thaw("n1")
    await sim.until(lambda: not any(sim.stored(name, "k") for name in sim.names))
    with pytest.raises(Conflict):
        await txn.commit(put("copy", 1))


@simulated(nodes=5)
async def test_a_paused_coordinator_cannot_commit_after_its_abort(sim):
    key = sim.key_on("n1", "n2", "n3")
    late = sim.hold(Accept, source="n5")
    write = await still_waiting(sim["n5"].atomic(add(key, 1)), 0.05)
    assert late.caught
    sim.freeze("n5")
    await sim["n4"].atomic(add(key, 10))
    await asyncio.sleep(1)
    sim.network.release(late)
    sim.thaw("n5")
    assert (await write)["results"] == [{"value": 11}]
    await sim.settled()
    assert await sim["n1"].get(key) == 11


@simulated()
async def test_a_replica_that_holds_a_forgotten_commit_drops_it_and_catches_up(sim):
    sim.hold(Apply, target="n3")
    await sim["n1"].put("k", "value")
    await asyncio.sleep(0.02)
    assert sim.node("n3").replica.participant.prepared
    sim.crash("n3")
    sim.network.holds.clear()
    await sim.until(lambda: not sim.count("n1", "decisions") + sim.count("n2", "decisions"))
    sim.crash("n1")
    await sim.restart("n3")
    assert await sim["n3"].get("k") == "value"
    await sim.settled()


@simulated(nodes=5)
async def test_a_decision_is_kept_until_a_majority_has_applied_it(sim):
    key = sim.key_on("n3", "n4", "n5")
    sim.hold(Apply, source="n1")
    await sim["n1"].put(key, "value")
    sim.crash("n4", "n5")
    sim.network.holds.clear()
    sim.network.resume()
    await asyncio.sleep(10)
    sim.crash("n3")
    await sim.restart("n4", "n5")
    assert await sim["n4"].get(key) == "value"


@simulated()
async def test_a_restart_keeps_prepared_locks(sim):
    await sim["n1"].put("k", 0)
    sim.hold(Apply, source="n1")
    await sim["n1"].atomic(get("k"), scan("p/"), put("w", 1))
    sim.crash(*sim.names)
    sim.network.holds.clear()
    sim.start("n2", "n3")
    sim.partition("n2")
    await asyncio.sleep(1)
    holders = [sim.node(name).replica.lock_manager.locks.holders_against for name in ("n2", "n3")]
    for key in ("k", "p/new", "w"):
        assert any(list(against(sim.item(key), True)) for against in holders)
    sim.heal()
    assert await sim["n3"].get("w") == 1


@simulated()
async def test_no_vote_leaves_before_its_fsync(sim):
    for disk in sim.disks.values():
        disk.extra_sync_seconds = 0.2
    votes = sim.hold(Votes)
    await still_waiting(sim["n1"].put("k", 1), 0.19)
    assert not votes.caught
    await sim.until(lambda: votes.caught, 1)


@simulated()
async def test_a_request_sent_to_every_node_at_once_is_applied_once(sim):
    for ops in ([add("n", 1)], [put("p", 1)]):
        answers = await asyncio.gather(*(sim[n].atomic(*ops, key=str(ops)) for n in sim.names * 2))
        assert answers == [answers[0]] * 6
    assert await sim["n1"].get("n") == 1
    with pytest.raises(BadRequest, match="different request"):
        await sim["n2"].atomic(add("n", 2), key=str(ops))


@simulated()
async def test_a_failed_check_is_a_first_answer_too(sim):
    request = [add("balance", -5, min=0)]
    for name in ("n1", "n2"):
        with pytest.raises(CheckFailed):
            await sim[name].atomic(*request, key="withdraw")
        await sim[name].put("balance", 100)
    assert await sim["n3"].get("balance") == 100


@simulated()
async def test_a_commit_repeated_elsewhere_gets_its_answer(sim):
    txn = await sim["n1"].begin(add("n", 1))
    first = await txn.commit(get("n"), check("other", 0), key="commit")
    sim.crash("n1")
    assert first == await txn.commit(get("n"), check("other", 0), key="commit", via=sim["n2"])
    assert first["results"][0] == {"key": "n", "value": 1, "version": first["version"]}


@simulated()
async def test_a_commit_that_was_called_lost_can_never_happen(sim):
    txn = await sim["n1"].begin(put("k", 1))
    for name in ("n2", "n1", "n3"):
        await asyncio.sleep(0.05)
        with pytest.raises(TransactionExpired):
            await txn.commit(key="commit", via=sim[name])
    assert await sim["n1"].get("k") == MISSING


@simulated()
async def test_the_council_refuses_a_late_commit_that_it_has_forgotten(sim):
    await sim["n1"].put("k", 1)
    await sim.until(lambda: not sim.count("n2", "decisions"))
    late = Accept(("n1", sim.node("n1").identity.boot, 1), 0, Decision(5))
    assert (await ask(sim, "n1", "n2", late)).reason is Reason.FORGOTTEN


@simulated()
async def test_the_council_refuses_a_late_commit_from_an_earlier_boot(sim):
    late = Accept(("n3", sim.node("n3").identity.boot, 1), 0, Decision(5))
    sim.crash("n2", "n3")
    await sim.restart("n3")
    await asyncio.sleep(1)
    assert (await ask(sim, "n3", "n1", late)).reason is Reason.OUTBID


@simulated()
async def test_a_member_reports_only_a_clock_that_is_on_its_disk(sim):
    sim.disks["n2"].extra_sync_seconds = 0.2
    raised = await still_waiting(ask(sim, "n1", "n2", RaiseClock(7)), 0.05)
    assert (await ask(sim, "n1", "n2", ReadClock())).version == 0
    await raised
    assert (await ask(sim, "n1", "n2", ReadClock())).version == 7


@simulated()
async def test_a_replica_whose_page_was_not_used_does_not_vouch_for_a_range(sim):
    late = sim.hold(Page, source="n3")
    txn = await sim["n1"].begin(scan("p/"))
    sim.network.release(late)
    sim.crash("n2")
    with pytest.raises(Conflict):
        await txn.commit(put("count", 0))


@simulated(result_bytes=1000)
async def test_a_result_that_was_too_large_is_a_first_answer_too(sim):
    await sim["n1"].put("\0" * 300, 1)
    for name in ("n1", "n2"):
        with pytest.raises(TooLarge):
            await sim[name].atomic(scan(), put("k", 1), key="request")
        await sim[name].delete("\0" * 300)
    assert await sim["n1"].get("k") == MISSING


@simulated()
async def test_nobody_queues_for_long_at_a_peer_that_cannot_hear(sim):
    key = sim.key_on("n1", "n2", "n3")
    holder = await sim["n3"].begin(put(key, 1))
    sim.network.cut.add(("n2", "n1"))
    started = sim.scheduler.now
    write = await still_waiting(sim["n2"].put(key, 2))
    await holder.commit()
    await write
    assert sim.scheduler.now - started < 1


@simulated(nodes=5)
async def test_a_stalled_shard_does_not_hold_up_commits_on_the_others(sim):
    sim.crash("n5")
    sim.disks["n4"].extra_sync_seconds = 3
    stalled = await still_waiting(sim["n1"].put(sim.key_on("n3", "n4", "n5"), 1), 0.01)
    await sim["n1"].put(sim.key_on("n1", "n2", "n3"), 1)
    assert not stalled.done()


@simulated()
async def test_a_snapshot_reads_a_version_that_arrived_after_a_newer_one(sim):
    first = await sim["n1"].put("k", "first")
    await sim.settled()
    to_n3 = sim.hold(Apply, "n1", "n3")
    await sim["n1"].put("k", "second")
    await sim.until(lambda: to_n3.caught)
    snapshot = await sim["n2"].begin(read_only=True)
    # n3 is outvoted, and is sent the row while it still holds the earlier write prepared.
    third = await sim["n2"].put("k", "third")
    await sim["n2"].get("k")
    await sim.until(lambda: sim.stored("n3", "k").version == third, 0.3)
    sim.network.release(to_n3)
    await sim.settled()
    store = sim.node("n3").replica.store
    assert [store.read(sim.item("k"), at).values[1] for at in (first, third - 1, third)] == [
        '"first"',
        '"second"',
        '"third"',
    ]
    assert await snapshot.get("k") == "second"


@simulated()
async def test_a_restart_that_keeps_a_later_prepare_keeps_the_write_before_it(sim):
    await sim["n1"].put("k", 1)
    accepts = sim.hold(Accept)
    doomed = asyncio.ensure_future(sim["n2"].atomic(add("k", 1), put("other", 1)))
    await sim.until(lambda: accepts.caught)
    sim.crash(*sim.names)
    await asyncio.wait([doomed])
    assert doomed.exception()
    sim.network.release(accepts)
    await sim.restart("n1", "n3")
    assert await sim["n3"].values("k", "other") in ([1, None], [2, 1])


@pytest.mark.parametrize("trouble", ["failing", "full"])
@simulated()
async def test_no_yes_vote_follows_a_failed_write_to_disk(sim, trouble):
    await sim.settled()
    votes = sim.hold(Votes, "n2")
    setattr(sim.disks["n2"], trouble, True)
    await sim["n1"].put("k", 1)
    await asyncio.sleep(3)
    assert not votes.caught
    setattr(sim.disks["n2"], trouble, False)
    sim.network.release(votes)
    await sim.healthy()
    await sim.settled()


@simulated()
async def test_nothing_piles_up_for_a_peer_that_reads_nothing(sim, monkeypatch):
    monkeypatch.setattr(limits, "SEND_QUEUE_BYTES", 100_000)
    sim.network.cut.add(("n1", "n3"))
    for _ in range(40):
        await sim["n1"].put("k", "x" * 20_000)
        queues = [s.get_write_buffer_size() for s in sim.network.sockets if not s.is_closing()]
        assert max(queues) < 150_000
