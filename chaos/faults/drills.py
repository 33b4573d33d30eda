"""Tests on purpose some guarantees that random faults seldom put to the test."""

import asyncio
import json
from collections.abc import Awaitable
from contextlib import suppress
from random import Random

from quorlite.chaos.check.checker import Violation
from quorlite.chaos.faults.nemesis import ZONE_OUTAGE, Episode, FaultTarget, Impairment, between
from quorlite.chaos.faults.rounds import STUCK_SECONDS, Trial
from quorlite.protocol.errors import QuorliteError, Unavailable

# A cut-off node first has to notice, and a busy machine adds to that.
REFUSAL_SLACK_SECONDS = 1.5
KEYS = 12


async def minority_refuses(trial: Trial, random: Random) -> None:
    """Check that a cut-off node refuses in time and serves stale reads, while the rest commit."""
    target = trial.target
    cut_off, other = random.sample(target.names, 2)
    replicas: list[str] = []
    while cut_off not in replicas:
        key = f"drill/{random.getrandbits(32)}"
        replicas = (await target.request(other, "GET", f"/v1/locate?key={key}"))["replicas"]
    await _put(target, other, key, "before")
    await trial.settle()
    began = trial.clients.elapsed()
    async with trial.nemesis.impaired(Impairment(between([cut_off], target.names), cut=True)):
        await _put(target, other, key, "during")
        await _expect(target, cut_off, f"{key}?consistency=stale", "before")
        await asyncio.gather(
            _refused(target, target.request(cut_off, "PUT", f"/v1/kv/{key}", b'"never"')),
            _refused(target, target.request(cut_off, "GET", f"/v1/kv/{key}")),
        )
    trial.nemesis.episodes.append(Episode("partition", [cut_off], began, trial.clients.elapsed()))
    await trial.settle()
    await _expect(target, cut_off, key, "during")


async def power_fails_at_the_answer(trial: Trial, random: Random) -> None:
    """Check that acknowledged writes survive a power loss after which one node stays off."""
    target = trial.target
    absent, *others = random.sample(target.names, len(target.names))
    keys = [f"drill/{random.getrandbits(32)}" for _ in range(KEYS)]
    await asyncio.gather(*(_put(target, absent, key, "kept") for key in keys))
    began = trial.clients.elapsed()
    await target.kill(target.names, power_lost=True)
    await target.start(others)
    give_up = trial.clients.elapsed() + STUCK_SECONDS
    while trial.clients.elapsed() < give_up:
        with suppress(Unavailable):
            await target.request(others[0], "GET", "/v1/kv?prefix=drill/&limit=1")
            break
    for key in keys:
        await _expect(target, others[0], key, "kept")
    await target.start([absent])
    episode = Episode("power-loss", target.names, began, trial.clients.elapsed())
    trial.nemesis.episodes.append(episode)
    await trial.settle()


async def zone_is_lost(trial: Trial, random: Random) -> None:
    """Check that the cluster goes on without each zone that its status says may be lost."""
    target = trial.target
    for zone in sorted({target.zones.get(name, "") for name in target.names} - {""}):
        lost = [name for name in target.names if target.zones.get(name) == zone]
        keys = [f"drill/{random.getrandbits(32)}" for _ in range(KEYS)]
        await asyncio.gather(*(_put(target, lost[0], key, "before") for key in keys))
        if zone not in (await target.request(lost[0], "GET", "/v1/status"))["can_lose_zones"]:
            continue
        began, others = trial.clients.elapsed(), [n for n in target.names if n not in lost]
        await target.kill(lost, power_lost=True)
        for key in keys:
            await _expect(target, random.choice(others), key, "before")
            await _put(target, random.choice(others), key, "after")
        await target.start(lost)
        trial.nemesis.episodes.append(Episode(ZONE_OUTAGE, lost, began, trial.clients.elapsed()))
        await trial.settle()


DRILLS = (minority_refuses, power_fails_at_the_answer)


async def _put(target: FaultTarget, name: str, key: str, value: str) -> None:
    try:
        await target.request(name, "PUT", f"/v1/kv/{key}", json.dumps(value).encode())
    except QuorliteError as failure:
        raise Violation(f"With a majority in reach, {name} said: {failure.message}") from None


async def _expect(target: FaultTarget, name: str, path: str, value: str) -> None:
    try:
        found = (await target.request(name, "GET", f"/v1/kv/{path}"))["value"]
    except QuorliteError as failure:
        found = failure.code
    if found != value:
        raise Violation(f"Through {name}, {path} was {found!r} and not {value!r}.")


async def _refused(target: FaultTarget, request: Awaitable[object]) -> None:
    seconds = target.majority_timeout_seconds + REFUSAL_SLACK_SECONDS
    with suppress(TimeoutError, QuorliteError):
        try:
            await asyncio.wait_for(request, seconds)
        except Unavailable:
            return
    raise Violation(f"A node in the minority did not refuse a request within {seconds:g} s.")
