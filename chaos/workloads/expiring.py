"""Writes keys with a ttl, and rewrites some in time. None may go early, and the rest must go."""

import asyncio
import math
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

from quorlite.chaos.workloads.attempts import Action, Attempt, Json, put
from quorlite.chaos.workloads.workload import Workload, expect
from quorlite.protocol.errors import CheckFailed

SHORT_TTLS = (0.05, 0.2, 0.5, 1.5)
# This ttl outlasts a run, but is shorter than a jump of the clock.
LONG_TTL = 1000
LATEST_SECONDS = 1
RECENT_KEYS = 8


@dataclass
class _Lifetime:
    version: int
    # The key must be there until then.
    safe_until: float
    # Whether a write that outlasts the run has been sent.
    may_stay: bool


class Expiring(Workload):
    """This workload checks when keys expire against the times at which it wrote them."""

    def __init__(self, space: str, random: Random, numbers: Iterator[int]) -> None:
        super().__init__(space, random, numbers)
        self._now = asyncio.get_running_loop().time
        self._lifetimes: dict[str, _Lifetime] = {}

    def actions(self) -> list[Action]:
        return [self.put, self.put, self.rewrite, self.change, self.get, self.get]

    async def put(self, attempt: Attempt) -> None:
        ttl = self.random.choice((*SHORT_TTLS, LONG_TTL))
        key, sent = f"{self.space}/{next(self.numbers)}", self._now()
        # Its value is the ttl, for a key whose writer never heard that it was written.
        answer = await attempt.write("PUT", f"/v1/kv/{key}?ttl={ttl}", ttl)
        self._lifetimes[key] = _Lifetime(answer["version"], sent + ttl, ttl == LONG_TTL)

    async def rewrite(self, attempt: Attempt) -> None:
        for key, life in self._recent():
            ttl, sent = self.random.choice((None, None, *SHORT_TTLS)), self._now()
            if life.may_stay or (ttl and sent + ttl < life.safe_until):
                return
            life.may_stay, attempt.may_fail = ttl is None, (CheckFailed,)
            unchanged = {"op": "check", "key": key, "version": life.version}
            answer = await attempt.commit([unchanged, put(key, ttl) | {"ttl": ttl}])
            life.version, life.safe_until = answer["version"], sent + (ttl or math.inf)

    async def change(self, attempt: Attempt) -> None:
        """Write the key in a way that keeps its deadline, and its value too."""
        for key, life in self._recent():
            attempt.may_fail = (CheckFailed,)
            unchanged = {"op": "check", "key": key, "version": life.version}
            update = {"op": "sql", "sql": "UPDATE kv SET value = value WHERE key = ?"}
            answer = await attempt.commit([unchanged, update | {"params": [key]}])
            life.version = max(life.version, answer["version"])

    async def get(self, attempt: Attempt) -> None:
        for key, life in self._recent():
            safe_until = life.safe_until
            self._not_early(attempt, key, safe_until, (await attempt.get(key))["version"])

    async def read_all(self, attempt: Attempt) -> None:
        await asyncio.sleep(max(SHORT_TTLS) + LATEST_SECONDS)
        items = (await attempt.pages(f"{self.space}/", 1000))["items"]
        left: dict[str, Json] = {item["key"]: item["value"] for item in items}
        overdue = [key for key, ttl in left.items() if ttl in SHORT_TTLS]
        expect(attempt, "the list of keys that outlived their ttl", overdue, [])
        for key, life in self._lifetimes.items():
            self._not_early(attempt, key, life.safe_until, key in left)

    def _not_early(self, attempt: Attempt, key: str, safe_until: float, found: object) -> None:
        early = 0 if found else max(0, safe_until - self._now())
        expect(attempt, f"the time that {key} had left when it was gone", early, 0)

    def _recent(self) -> list[tuple[str, _Lifetime]]:
        recent = list(self._lifetimes.items())[-RECENT_KEYS:]
        return self.random.sample(recent, min(1, len(recent)))
