"""The longest time with no write acknowledged, once a node is killed or frozen.

etcd loses its leader. Quorlite has none, so it loses each node in turn and the worst counts.
"""

import asyncio
import os
import time
from contextlib import suppress
from functools import partial
from itertools import count, pairwise
from signal import SIGCONT, SIGKILL, SIGSTOP, Signals

import uvloop
from light_http import Connection, Refused
from measures import Figures, Measure, Row, Trial, WrongAnswer
from systems import Etcd, Quorlite, System, on_fresh, require_stored

KILLED = Row("longest pause in writes, a node killed", "ms", at_most=1 / 10)
FROZEN = Row("longest pause in writes, a node frozen", "ms", at_most=1 / 3)

WRITE_EVERY_SECONDS = 0.004
BEFORE_SECONDS = 0.3
# Longer than Quorlite takes to suspect a silent node. It is extended while writes are stalled.
AFTER_SECONDS = 1.2
STALLED_SECONDS = 0.1
GIVE_UP_SECONDS = 15


async def _write_through_fault(
    system: System, victim: int, fault: Signals
) -> tuple[float, dict[str, float]]:
    """Give the time of the fault, and that of each key's acknowledgement.

    Writes to new keys go to the other nodes at a fixed pace. They do not wait for one another, so
    a request that was lost with the node hides no recovery.
    """
    ports = [port for node, port in enumerate(system.ports) if node != victim]
    idle: dict[int, list[Connection]] = {port: [] for port in ports}
    acknowledged: dict[str, float] = {}
    writes: list[asyncio.Task[None]] = []

    async def write(key: str, port: int) -> None:
        connection = idle[port].pop() if idle[port] else Connection(port)
        try:
            with suppress(Refused):
                await connection.send(system.put(key, key))
                acknowledged[key] = time.monotonic()
        except BaseException:
            await connection.aclose()
            raise
        idle[port].append(connection)

    async def keep_writing() -> None:
        for number in count():
            key = f"pause{victim}-{number}"
            writes.append(asyncio.create_task(write(key, ports[number % len(ports)])))
            await asyncio.sleep(WRITE_EVERY_SECONDS)

    writes.append(asyncio.create_task(keep_writing()))
    try:
        await asyncio.sleep(BEFORE_SECONDS)
        os.kill(system.pids[victim], fault)
        struck = time.monotonic()
        await asyncio.sleep(AFTER_SECONDS)
        while time.monotonic() - max(acknowledged.values(), default=0) > STALLED_SECONDS:
            if time.monotonic() - struck > GIVE_UP_SECONDS:
                raise WrongAnswer("writes never resumed")
            await asyncio.sleep(STALLED_SECONDS)
        return struck, dict(acknowledged)
    finally:
        for task in writes:
            task.cancel()
        for connection in (each for spare in idle.values() for each in spare):
            await connection.aclose()


def _pause_milliseconds(system: System, victim: int, fault: Signals) -> float:
    struck, acknowledged = uvloop.run(_write_through_fault(system, victim, fault))
    survivor = victim - 1
    require_stored(system, f"pause{victim}", {key: key for key in acknowledged}, survivor)
    times = [struck, *(at for at in acknowledged.values() if at > struck)]
    return 1000 * max(later - earlier for earlier, later in pairwise(times))


def _lose_each_node(row: Row, fault: Signals, system: Quorlite, _: Trial) -> Figures:
    pauses = []
    for victim, name in enumerate(system.names):
        system.cluster.start()
        system.wait_until_whole()
        pauses.append(_pause_milliseconds(system, victim, fault))
        if fault is SIGSTOP:
            os.kill(system.pids[victim], SIGCONT)
        else:
            system.cluster.kill(name)
    return {row: max(pauses)}


def _lose_leader(row: Row, fault: Signals, system: Etcd, _: Trial) -> Figures:
    return {row: _pause_milliseconds(system, system.fastest_node(), fault)}


def _measure(name: str, row: Row, fault: Signals) -> Measure:
    ours = partial(on_fresh, Quorlite, partial(_lose_each_node, row, fault))
    theirs = partial(on_fresh, Etcd, partial(_lose_leader, row, fault))
    return Measure(name, "etcd", [row], ours, theirs, ["etcd"])


MEASURES = [_measure("kill", KILLED, SIGKILL), _measure("freeze", FROZEN, SIGSTOP)]
