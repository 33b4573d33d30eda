"""Puts keys on leases, while those are renewed, revoked and left to expire.

A lease's keys must go together and never early, none may be left behind, and a key that was taken
off its lease must stay.
"""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, field
from random import Random

from quorlite.chaos.workloads.attempts import Action, Attempt, Json, put, sql
from quorlite.chaos.workloads.workload import Workload, expect
from quorlite.protocol.errors import CheckFailed

TTLS = (0.05, 0.3, 1.0, 1.5)
LATEST_SECONDS = 1.5
RECENT_LEASES = 4
LEASED, FREED = "leased", "freed"


@dataclass
class _Lease:
    name: str
    ttl: float
    # It must last until then, unless it may have been revoked.
    safe_until: float
    may_be_revoked: bool = False
    # Its keys besides the first, as far as their writers heard.
    keys: list[str] = field(default_factory=list)

    def put(self, key: object) -> Json:
        return put(f"{self.name}/{key}", LEASED) | {"lease": self.name}


class KeyLeases(Workload):
    """Each lease is granted with a key `first`, which shows whether it has ended."""

    def __init__(self, space: str, random: Random, numbers: Iterator[int]) -> None:
        super().__init__(space, random, numbers)
        self._now = asyncio.get_running_loop().time
        self._leases: list[_Lease] = []
        self._freed: list[str] = []

    def actions(self) -> list[Action]:
        changes = [self.attach, self.attach, self.renew, self.rename, self.free]
        return [self.grant, *changes, self.revoke, self.read, self.read]

    async def grant(self, attempt: Attempt) -> None:
        ttl = self.random.choice(TTLS)
        lease = _Lease(f"{self.space}/{next(self.numbers)}", ttl, self._now() + ttl)
        await attempt.commit([{"op": "grant", "lease": lease.name, "ttl": ttl}, lease.put("first")])
        self._leases.append(lease)

    async def attach(self, attempt: Attempt) -> None:
        for lease in self._recent(attempt):
            write = lease.put(next(self.numbers))
            if self.random.random() < 0.5:
                await attempt.commit([write])
            else:
                await attempt.run([write])
                attempt.start_rival(self.revoke)
                await attempt.think()
                await attempt.commit()
            lease.keys.append(write["key"])

    async def renew(self, attempt: Attempt) -> None:
        for lease in self._recent(attempt):
            sent = self._now()
            await attempt.commit([{"op": "renew", "lease": lease.name}])
            lease.safe_until = max(lease.safe_until, sent + lease.ttl)

    async def rename(self, attempt: Attempt) -> None:
        for lease in self._recent(attempt):
            if lease.keys:
                rename = "UPDATE kv SET key = key || '-renamed' WHERE key = ?"
                await attempt.commit([sql(rename, lease.keys.pop())])

    async def free(self, attempt: Attempt) -> None:
        """Take a key off its lease with a plain put."""
        for lease in self._recent(attempt):
            if lease.keys:
                await attempt.commit([put(key := lease.keys.pop(), FREED)])
                self._freed.append(key)

    async def revoke(self, attempt: Attempt) -> None:
        for lease in self._recent(attempt):
            if self.random.random() < 0.4:
                lease.may_be_revoked = True
                await attempt.commit([{"op": "revoke", "lease": lease.name}])

    async def read(self, attempt: Attempt) -> None:
        for lease in self._recent(attempt):
            safe_until, attached = lease.safe_until, list(lease.keys)
            leased = await self._keys(attempt, lease.name, LEASED)
            if f"{lease.name}/first" in leased:
                missing = [key for key in attached if key in lease.keys and key not in leased]
                expect(attempt, f"the list of keys that left {lease.name} early", missing, [])
                return
            expect(attempt, f"the list of keys that outlived {lease.name}", leased, [])
            early = 0 if lease.may_be_revoked else max(0, safe_until - self._now())
            expect(attempt, f"the time that {lease.name} had left when it ended", early, 0)

    async def read_all(self, attempt: Attempt) -> None:
        await asyncio.sleep(max(TTLS) + LATEST_SECONDS)
        leased = await self._keys(attempt, self.space, LEASED)
        expect(attempt, "the list of keys that outlived their leases", leased, [])
        left = await self._keys(attempt, self.space, FREED)
        missing = [key for key in self._freed if key not in left]
        expect(attempt, "the list of keys that went with a lease they had left", missing, [])

    async def _keys(self, attempt: Attempt, folder: str, value: str) -> list[str]:
        items = (await attempt.pages(f"{folder}/", 1000))["items"]
        return [item["key"] for item in items if item["value"] == value]

    def _recent(self, attempt: Attempt) -> list[_Lease]:
        """Pick one of the latest leases, if there is any. It may have ended."""
        attempt.may_fail = (CheckFailed,)
        recent = self._leases[-RECENT_LEASES:]
        return self.random.sample(recent, min(1, len(recent)))
