"""Automatic ids stay ordered and unique through races, crashes and changes of members."""

import asyncio
from collections import Counter
from contextlib import suppress
from itertools import cycle, islice

import pytest
from damage_scenes import spoil
from spoiling import zero

from quorlite.protocol.errors import ConstraintViolation, Unavailable
from quorlite.protocol.messages import LockKeys, Prepare, Reserved, ReserveIds, ReturnIds
from quorlite.replication.counters import EXACT_GRANTS, HEADROOM_IDS, IDLE_SECONDS, stored_counters
from support import simulated, sql, still_waiting

COUNTED = "CREATE TABLE t (id INTEGER PRIMARY KEY AUTOINCREMENT, v)"
# No key would show that two of its rows had one rowid.
HIDDEN = "CREATE TABLE t (k PRIMARY KEY DEFAULT (random()), v)"
INSERT = "INSERT INTO t (v) VALUES (0)"


async def new_id(via):
    return (await via.sql(INSERT))["last_insert_id"]


async def in_turn(sim, number, names=None):
    return [await new_id(sim[name]) for name in islice(cycle(names or sim.names), number)]


def count_sent(sim):
    sent = Counter()
    sim.network.hold(lambda _, __, message: sent.update([type(message)]))
    return sent


@simulated(nodes=5, shards=4)
async def test_an_automatic_id_costs_one_round_through_any_node_and_a_given_one_none(sim):
    await sim["n1"].sql(COUNTED)
    sent = count_sent(sim)
    assert await in_turn(sim, 10) == list(range(1, 11))
    # The three members of the council need no message to ask themselves.
    assert sent[ReserveIds] == 2 * (3 * 2 + 2 * 3)
    sent.clear()
    await sim["n4"].sql("INSERT INTO t VALUES (70, 0)")
    await sim["n5"].atomic(*[sql(INSERT)] * 50)
    assert sent[ReserveIds] <= 3
    assert await new_id(sim["n1"]) == 121


@simulated(nodes=3, shards=4)
async def test_racing_clients_get_ids_above_all_that_had_committed(sim):
    await sim["n1"].sql(HIDDEN)
    committed = [0]

    async def client(name):
        for _ in range(6):
            before = max(committed)
            committed.append(await new_id(sim[name]))
            assert committed[-1] > before

    await asyncio.gather(*map(client, sim.names * 4))
    assert len(set(committed)) == 73


@pytest.mark.parametrize("first", [INSERT, "INSERT INTO t VALUES (1, 0)"])
@simulated(nodes=3, shards=4)
async def test_an_insert_does_not_wait_for_an_open_transaction(sim, first):
    await sim["n1"].sql(COUNTED)
    txn = await sim["n1"].begin(sql(first))
    await asyncio.sleep(0.005)
    assert await asyncio.wait_for(in_turn(sim, 3), 0.5) == [2, 3, 4]
    assert (await txn.sql(INSERT))["last_insert_id"] == 5
    await txn.commit()


UNIQUE = "CREATE TABLE t (id INTEGER PRIMARY KEY, v, u UNIQUE)"
UNDONE = ["SAVEPOINT s", INSERT, "ROLLBACK TO s"]


@simulated(nodes=3, shards=4)
async def test_an_insert_does_not_wait_for_an_id_that_an_open_transaction_only_tried(sim):
    await sim["n1"].script(UNIQUE, "INSERT INTO t (u) VALUES ('taken')")
    for steps in (
        UNDONE,
        ["INSERT INTO t (u) VALUES ('taken')"],
        ["INSERT OR IGNORE INTO t (u) VALUES ('taken')"],
        ["INSERT INTO t (u) VALUES ('taken') ON CONFLICT DO UPDATE SET v = 1"],
        ["INSERT INTO t (id, u) VALUES ({next}, 'taken')"],
        ["INSERT OR FAIL INTO t (id, u) VALUES ({next}, NULL), ({next} + 1, 'taken')"],
    ):
        last, txn = await new_id(sim["n3"]), await sim["n1"].begin()
        for step in steps:
            with suppress(ConstraintViolation):
                await txn.sql(step.format(next=last + 1))
        await asyncio.sleep(0.005)
        other = await asyncio.wait_for(new_id(sim["n2"]), 0.5)
        assert (await txn.sql(INSERT))["last_insert_id"] > other > last
        await txn.commit()


@simulated(nodes=3, shards=4)
async def test_a_kept_id_is_not_used_once_a_commit_has_passed_it(sim):
    await sim["n1"].sql(UNIQUE)
    txn = await sim["n1"].begin(*map(sql, UNDONE))
    await txn.run(sql("INSERT INTO t (id) VALUES (9)"), sql("ROLLBACK TO s"))
    await asyncio.sleep(0.005)
    await sim["n2"].sql("INSERT INTO t (id) VALUES (5)")
    assert (await txn.sql(INSERT))["last_insert_id"] == 6


@simulated(nodes=3, shards=4)
async def test_a_rollback_leaves_no_gap_while_an_id_given_by_hand_is_being_reserved(sim):
    await sim["n1"].sql(COUNTED)
    txn = await sim["n1"].begin(sql(INSERT))
    await asyncio.sleep(0.005)
    hold = sim.hold(Reserved, target="n1")
    await txn.sql("INSERT INTO t VALUES (9, 0)")
    await txn.rollback()
    sim.network.release(hold)
    await asyncio.sleep(0.005)
    assert await new_id(sim["n2"]) == 1


@pytest.mark.parametrize("held", [Reserved, Prepare, LockKeys])
@simulated(nodes=3, shards=4)
async def test_an_id_that_is_given_by_hand_and_deleted_meanwhile_is_not_repeated(sim, held):
    await sim["n1"].sql(COUNTED)
    assert await new_id(sim["n1"]) == 1
    if held is LockKeys:
        txn = await sim["n1"].begin(sql("SELECT * FROM t WHERE id = 1"))
        hold, slow = sim.hold(held, source="n1"), txn.sql(INSERT)
    else:
        hold = sim.hold(held, **{"target" if held is Reserved else "source": "n1"})
        slow = sim["n1"].sql(INSERT)
    slow = await still_waiting(slow, 0.02)
    await sim["n2"].script("INSERT INTO t VALUES (2, 0)", "DELETE FROM t WHERE id = 2")
    sim.network.release(hold)
    assert (await slow)["last_insert_id"] == 3


@simulated(nodes=3, shards=4)
async def test_replace_does_not_remove_a_row_that_was_given_its_id_meanwhile(sim):
    await sim["n1"].script(COUNTED, "CREATE TABLE u (k PRIMARY KEY)")
    blocker = await sim["n3"].begin(sql("INSERT INTO u VALUES (1)"))
    replace = "REPLACE INTO t (v) SELECT count(*) FROM t"
    slow = sim["n1"].atomic(sql(INSERT), sql("INSERT INTO u VALUES (1)"), sql(replace))
    slow = await still_waiting(slow, 0.02)
    await sim["n2"].sql("INSERT INTO t VALUES (2, 'kept')")
    await blocker.rollback()
    await slow
    assert await sim["n1"].rows("SELECT * FROM t ORDER BY id") == [[1, 0], [2, "kept"], [3, 2]]


@pytest.mark.parametrize("before", [2, EXACT_GRANTS + 4])
@simulated(nodes=3, shards=4)
async def test_a_member_that_crashes_does_not_grant_an_id_again(sim, before):
    await sim["n1"].sql(HIDDEN)
    sim.crash("n3")
    await in_turn(sim, before, ["n1"])
    txn = await sim["n1"].begin(sql(INSERT))
    sim.crash("n2")
    sim.partition("n1")
    sim.start("n2", "n3")
    # Of these two, only n2 had granted the open transaction its id.
    assert txn.results[0]["last_insert_id"] == before + 1
    assert before + 1 < await new_id(sim["n3"]) < before + 10 + HEADROOM_IDS * (before > 2)


@simulated(nodes=3, shards=4)
async def test_crashes_leave_no_gap_unless_a_majority_is_caught_in_a_burst(sim):
    await sim["n1"].sql(COUNTED)
    ids = await in_turn(sim, EXACT_GRANTS + 4)
    sim.crash("n2")
    ids += await in_turn(sim, 2, ["n1", "n3"])
    await asyncio.sleep(2.5 * IDLE_SECONDS)
    sim.crash("n1", "n3")
    await sim.restart("n1", "n3")
    ids += await in_turn(sim, 2, ["n1", "n3"])
    await sim.restart("n2")
    ids += await in_turn(sim, 3)
    assert ids == list(range(1, len(ids) + 1))


@simulated(nodes=3, shards=4)
async def test_a_member_that_was_cut_off_goes_on_from_what_it_missed(sim):
    await sim["n1"].sql(COUNTED)
    sim.partition("n3")
    with pytest.raises(Unavailable):
        await new_id(sim["n3"])
    await sim["n1"].script("INSERT INTO t VALUES (40, 0)", "DELETE FROM t")
    sim.crash("n1")
    sim.heal()
    await sim.healthy()
    assert await in_turn(sim, 2, ["n3", "n2"]) == [41, 42]


@simulated(nodes=3, shards=4)
async def test_members_that_hear_late_of_a_rollback_leave_no_gap(sim):
    await sim["n1"].sql(COUNTED)
    for late, other, first in (("n2", "n3", 1), ("n3", "n2", 3)):
        txn, hold = await sim["n1"].begin(sql(INSERT)), sim.hold(ReturnIds, "n1", late)
        await txn.rollback()
        assert await in_turn(sim, 2, [other]) == [first, first + 1]
        sim.network.release(hold)


@simulated(nodes=3, shards=4)
async def test_members_that_are_wiped_in_turn_learn_the_counters(sim):
    await sim["n1"].script(COUNTED, "INSERT INTO t VALUES (40, 0)", "DELETE FROM t")
    for name in ("n1", "n2"):
        epoch = sim.node("n3").membership.catalog.epoch
        sim.crash(name)
        sim.disks[name].durable = None
        sim.start(name)
        await sim.until(lambda old=epoch: all(moved(sim, n, sim.names, old) for n in sim.names))
    sim.crash("n3")
    assert await new_id(sim["n1"]) == 41


@simulated(nodes=1, replicas=1, shards=4)
async def test_a_lone_node_repeats_no_id_after_damage_to_its_counters(sim):
    await sim["n1"].script(HIDDEN, INSERT, INSERT, INSERT)
    await spoil(sim, zero("facts"), "n1")
    assert await new_id(sim["n1"]) > 3


@simulated(nodes=1, replicas=1, shards=4)
async def test_a_new_council_takes_over_the_counters(sim):
    await sim["n1"].script(COUNTED, "INSERT INTO t VALUES (40, 0)", "DELETE FROM t")
    sim.join("n2")
    await sim.until(lambda: moved(sim, "n2", ["n1", "n2"]))
    await sim["n2"].post("/v1/cluster/remove", node="n1")
    await sim.until(lambda: moved(sim, "n2", ["n2"]))
    assert await new_id(sim["n2"]) == 41


def moved(sim, name, members, since_epoch=0):
    node = sim.processes[name].host.node
    catalog = node and node.takes_requests and node.membership.catalog
    is_new = catalog and catalog.epoch > since_epoch and not catalog.target
    return is_new and not catalog.map.lost and sorted(catalog.map.nodes) == members


@simulated(nodes=1, replicas=1, shards=4, history_seconds=1)
async def test_only_the_counters_that_no_table_has_are_forgotten(sim):
    other = COUNTED.replace(" t ", " u ")
    await sim["n1"].script(COUNTED, INSERT, "DELETE FROM sqlite_sequence", INSERT, "DELETE FROM t")
    await sim["n1"].script(other, "INSERT INTO u VALUES (7, 0)", "DROP TABLE u")
    assert len(stored_counters(sim.node("n1").database)) == 3
    await asyncio.sleep(3.5 + IDLE_SECONDS)
    assert len(stored_counters(sim.node("n1").database)) == 1
    assert await new_id(sim["n1"]) == 3
