"""A crash after every single step that a node takes during a cross-shard commit."""

import asyncio
from itertools import count

import pytest

from quorlite.protocol.errors import OutcomeUnknown
from support import Cluster, add, put


async def transfer_with_crash(sim, coordinator, victims, step, restart):
    """The victim's stage, what the client was told and what is true; None past the last step."""
    source, target = sim.key_on("n1", "n2", "n3"), sim.key_on("n3", "n4", "n5")
    await sim["n2"].atomic(put(source, 10), put(target, 0))
    await sim.settled()

    loop = sim.processes[victims[0]].loop
    last = loop.steps + step
    stage = None

    def crash_at_the_last_step():
        nonlocal stage
        if loop.steps == last:
            prepared = sim.node(victims[0]).replica.participant.prepared
            applied = sim.stored(victims[0], target).values[1] == "3"
            stage = "applied" if applied else "prepared" if prepared else "unprepared"
            sim.crash(*victims)

    loop.after_step = crash_at_the_last_step
    transfer = [add(source, -3), add(target, 3)]
    try:
        await sim[coordinator].atomic(*transfer, key="transfer")
        told = "committed"
    except OutcomeUnknown:
        told = "unknown"
    await asyncio.sleep(0.005)
    loop.after_step = None
    if not loop.crashed:
        return None

    if restart:
        await sim.restart(*victims)
    # With the victim still dead, this shows that nobody waits for its return.
    await sim.settled()
    survivor = sim["n2"]
    balances = await survivor.values(source, target)
    assert balances == [7, 3] or (balances == [10, 0] and told == "unknown")
    await survivor.atomic(*transfer, key="transfer")
    assert await survivor.values(source, target) == [7, 3]
    return stage, told, balances == [7, 3]


def outcomes(coordinator, victims, restart):
    seen = set()
    for step in count(1):
        with Cluster(nodes=5) as sim:
            outcome = sim.run(transfer_with_crash(sim, coordinator, victims, step, restart))
        if outcome is None:
            break
        seen.add(outcome)
    assert {stage for stage, _, _ in seen} == {"unprepared", "prepared", "applied"}
    return {(told, committed) for _, told, committed in seen}


@pytest.mark.long
@pytest.mark.parametrize("coordinator", ["n3", "n5"], ids=["on the council", "off the council"])
def test_a_coordinator_that_stays_dead_leaves_all_or_nothing(coordinator):
    seen = outcomes(coordinator, [coordinator], restart=False)
    assert seen == {("unknown", False), ("unknown", True), ("committed", True)}


@pytest.mark.long
@pytest.mark.parametrize("restart", [False, True])
def test_the_loss_of_a_participant_is_not_noticed(restart):
    seen = outcomes("n5", ["n3"], restart)
    assert seen == {("committed", True)}


@pytest.mark.long
def test_a_power_cut_everywhere_keeps_what_was_acknowledged():
    seen = outcomes("n3", ["n3", "n1", "n2", "n4", "n5"], restart=True)
    assert seen == {("unknown", False), ("unknown", True), ("committed", True)}
