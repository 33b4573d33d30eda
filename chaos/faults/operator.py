"""Changes the cluster's membership, one change at a time, while the other faults go on."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from itertools import count
from random import Random
from typing import Protocol

from quorlite.chaos.check.checker import Violation
from quorlite.chaos.workloads.attempts import Api, Json
from quorlite.protocol.errors import BadRequest, NotFound, OutcomeUnknown, Unavailable

POLL_SECONDS = 0.25
# Other faults hold a change up, but they end.
STUCK_SECONDS = 90
MOST_NODES = 6


class MembershipTarget(Api, Protocol):
    """A membership target is a cluster whose nodes can be added and ended."""

    def join(self, name: str) -> None:
        """Start a new node, and add it to `names`."""

    def retire(self, name: str) -> None:
        """End a node for good. Faults that were aimed at it miss from then on."""


class Operator:
    """The operator changes a cluster as a careful person would, and waits for each change."""

    def __init__(self, target: MembershipTarget, random: Random) -> None:
        self._target = target
        self._random = random
        self._changing = asyncio.Lock()
        self._new_names = (f"n{number}" for number in count(len(target.names) + 1))
        self._replicas: int | None = None

    @asynccontextmanager
    async def exclusive_change(self) -> AsyncIterator[int]:
        """Keep other changes out until the cluster is whole again, and yield its replica count.

        A disk that was lost during another change could be one loss too many.
        """
        async with self._changing:
            yield self._replicas or await self._until_whole()
            await self._until_whole()

    async def change_something(self, aimed: str, replicas: int) -> list[str]:
        """Make one random change of membership, and return the nodes that it concerns."""
        names, random = self._target.names, self._random
        victim = aimed if aimed in names else names[0]
        counts = [count for count in (1, 3, 5) if count != replicas and count <= len(names)]
        if counts and random.random() < 0.25:
            self._replicas = random.choice(counts)
            await self._ask("replicas", {"replicas": self._replicas})
            return []
        if len(names) < MOST_NODES and random.random() < 0.3:
            return [self._join() for _ in range(random.choice((1, 2)))]
        dead = replicas > 1 and random.random() < 0.5
        struck = [victim, self._join()] if len(names) == replicas else [victim]
        if dead:
            self._target.retire(victim)
        await self._ask("remove", {"node": victim})
        if not dead:
            # It is switched off once it has gone, or with a copy to spare, while it is leaving.
            if replicas > 1 and random.random() < 0.3:
                await asyncio.sleep(random.uniform(0, 2))
            else:
                await self._until_whole(without=victim)
            self._target.retire(victim)
        return struck

    async def until_scrubbed(self, name: str) -> None:
        """Wait until all of a node's pages pass, since damage to two nodes could lose data."""
        async for _ in _polls():
            with suppress(Unavailable, OutcomeUnknown):
                start = 0
                while start is not None:
                    body = json.dumps({"node": name, "start": start}).encode()
                    answer = await self._target.request(name, "POST", "/v1/verify/pages", body)
                    start = answer["next"]
                if not (await self._target.request(name, "GET", "/v1/verify/damage"))["problems"]:
                    return
        raise Violation(f"After {STUCK_SECONDS} s, {name} has not mended its damage.")

    def _join(self) -> str:
        self._target.join(name := next(self._new_names))
        return name

    async def _ask(self, action: str, options: Json) -> None:
        body, refusal = json.dumps(options).encode(), ""
        async for _ in _polls():
            try:
                node = self._random.choice(self._target.names)
                await self._target.request(node, "POST", f"/v1/cluster/{action}", body)
            except NotFound:
                # An earlier attempt, of unknown outcome, has been carried through.
                return
            except (BadRequest, Unavailable, OutcomeUnknown) as failure:
                refusal = failure.message
            else:
                return
        raise Violation(f"After {STUCK_SECONDS} s, {action} is still refused: {refusal}")

    async def _until_whole(self, without: str | None = None) -> int:
        """Wait until every node says that nothing is changing, and give the number of replicas."""
        waiting: dict[str, str] = {name: "" for name in self._target.names if name != without}
        members, replicas = set(waiting), 0
        async for _ in _polls():
            for name in list(waiting):
                with suppress(Unavailable, OutcomeUnknown):
                    status = await self._target.request(name, "GET", "/v1/status")
                    waiting[name] = " ".join([status["summary"], *status["problems"]])
                    up = {node["name"]: node["up"] for node in status["nodes"]}
                    replicas = status["replicas"]
                    wanted = up == dict.fromkeys(members, True) and self._replicas in (
                        None,
                        replicas,
                    )
                    if status["changing"] or not wanted:
                        # An earlier yes may be from before the change began.
                        waiting = dict.fromkeys(sorted(members), "") | waiting
                        break
                    del waiting[name]
            if not waiting:
                self._replicas = replicas
                return replicas
        raise Violation(f"After {STUCK_SECONDS} s, a change is unfinished: {waiting}")


async def _polls() -> AsyncIterator[None]:
    """Yield once for each poll, until a change counts as stuck."""
    for _ in range(int(STUCK_SECONDS / POLL_SECONDS)):
        yield
        await asyncio.sleep(POLL_SECONDS)
