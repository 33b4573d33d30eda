"""Sends one client's transaction, by any of the ways that the API offers."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from random import Random
from typing import Any, Protocol, get_args
from urllib.parse import quote, urlencode

from quorlite.chaos.check.history import Step
from quorlite.protocol.answers.plan import Strategy
from quorlite.protocol.errors import (
    DiskFull,
    NotFound,
    OutcomeUnknown,
    Overloaded,
    QuorliteError,
    RolledBack,
    SnapshotTooOld,
    TransactionExpired,
    Unavailable,
    UnknownTransaction,
)

Json = Any
Action = Callable[["Attempt"], Awaitable[None]]

# What a client may be told under faults, each of which says that nothing was written.
REFUSALS = (DiskFull, RolledBack, Overloaded, SnapshotTooOld, Unavailable, UnknownTransaction)
THINKING_SECONDS = (0, 0, 0, 0, 0, 0.002, 0.005, 0.02, 0.05, 0.7)
# How long a write with an idempotency key is waited for before it is sent to another node too.
PATIENCE_SECONDS = (0.005, 0.5, 5)
MOST_REPEATS = 5


class Api(Protocol):
    """The API takes HTTP requests for the nodes of a cluster, simulated or real."""

    names: list[str]
    # A write of this many rows is too large for a transaction's memory.
    large_rows: int

    async def request(
        self,
        name: str,
        method: str,
        target: str,
        body: bytes = b"",
        idempotency_key: str | None = None,
    ) -> Json:
        """Return the parsed answer or raise its error, or OutcomeUnknown if none came."""


def get(key: str, for_update: bool = False) -> Json:
    return {"op": "get", "key": key, "for_update": for_update}


def put(key: str, value: Json) -> Json:
    return {"op": "put", "key": key, "value": value}


def sql(text: str, *params: Json, strategy: str | None = None) -> Json:
    return {"op": "sql", "sql": text, "params": params, "strategy": strategy}


def search_strategy(random: Random) -> str | None:
    """Pick a strategy for a search. The bulk ones are rare, since they lock whole tables."""
    if random.random() < 0.1:
        return str(random.choice(get_args(Strategy)))
    return random.choice((None, None, "index"))


class Attempt:
    """An attempt is one try at a transaction, through one node.

    A workload lists its writes in `steps` before it commits, and its reads as they come.
    """

    def __init__(
        self, api: Api, node: str, random: Random, name: str, start: Callable[[Action], None]
    ) -> None:
        self.steps: list[Step] = []
        # Whether a request to commit has been sent, and is not known to have failed.
        self.in_doubt = False
        # The errors that the workload's own conditions can earn.
        self.may_fail: tuple[type[QuorliteError], ...] = ()
        # Whether the transaction itself made every read in `steps`, so such an error proves them.
        self.failure_validates = False
        # How many more repeats of a write wait for their answers, after the hasty ones.
        self.patient_repeats = 0
        self.node = node
        # This starts another action at once, as another client, so that the two race.
        self.start_rival = start
        self._api = api
        self._random = random
        self._name = name
        self._txn: str | None = None

    async def think(self) -> None:
        await asyncio.sleep(self._random.choice(THINKING_SECONDS))

    async def get(self, key: str) -> Json:
        try:
            return await self._api.request(self.node, "GET", f"/v1/kv/{quote(key)}")
        except NotFound:
            return {"key": key, "value": None, "version": 0}

    async def fetch(self, target: str, body: bytes = b"") -> Json:
        """Send any request that only reads."""
        return await self._api.request(self.node, "POST" if body else "GET", target, body)

    async def pages(self, prefix: str, limit: int) -> Json:
        """Scan a prefix, each page through any node, and return the items and their version."""
        items: list[Json] = []
        options: dict[str, object] = {"prefix": prefix, "limit": limit}
        while options.get("cursor", True):
            node = self._random.choice(self._api.names)
            page = await self._api.request(node, "GET", f"/v1/kv?{urlencode(options)}")
            items += page["items"]
            options["cursor"] = page["cursor"]
        return {"items": items, "version": page["version"]}

    async def read(self, ops: Sequence[Json]) -> list[Json]:
        """Run operations that only read, from a snapshot or under locks, and return results."""
        way = self._random.choice(("at once", "at once", "snapshot", "locked"))
        if way == "at once":
            return list((await self._post("/v1/atomic", ops=ops))["results"])
        split = self._random.randrange(len(ops) + 1)
        results = await self.run(ops[:split], read_only=way == "snapshot")
        await self.think()
        last = await self._post(f"/v1/txns/{self._txn}/commit", ops=ops[split:])
        return [*results, *last["results"]]

    async def run(
        self, ops: Sequence[Json], read_only: bool = False, deferred: bool = False
    ) -> list[Json]:
        """Run operations in the open transaction, beginning it if need be."""
        if self._txn:
            answer = await self._post(f"/v1/txns/{self._txn}", ops=ops)
        else:
            answer = await self._post("/v1/txns", ops=ops, read_only=read_only, deferred=deferred)
            self._txn = answer["txn"]
        return list(answer["results"])

    async def commit(self, ops: Sequence[Json] = ()) -> Json:
        """Commit the open transaction with these last operations, or else run them as one."""
        target = f"/v1/txns/{self._txn}/commit" if self._txn else "/v1/atomic"
        return await self.write("POST", target, {"ops": ops})

    async def rollback(self) -> None:
        if self._txn:
            await self._post(f"/v1/txns/{self._txn}/rollback")

    async def write(self, method: str, target: str, body: Json) -> Json:
        """Send a request that commits. With an idempotency key, repeat it while it is in doubt."""
        encoded = json.dumps(body).encode()
        key = self._name if self._random.random() < 0.6 else None

        def send(node: str) -> asyncio.Future[Json]:
            sent = asyncio.ensure_future(self._api.request(node, method, target, encoded, key))
            # One that the client has given up on ends by itself.
            sent.add_done_callback(lambda _: sent.cancelled() or sent.exception())
            return sent

        self.in_doubt = True
        return await self._repeated(send, MOST_REPEATS + self.patient_repeats if key else 0)

    async def _repeated(self, send: Callable[[str], asyncio.Future[Json]], repeats: int) -> Json:
        sent, first = send(self.node), True
        while True:
            is_hasty = repeats > self.patient_repeats
            patience = self._random.choice(PATIENCE_SECONDS) if is_hasty else None
            await asyncio.wait([sent], timeout=patience)
            failure = sent.exception() if sent.done() else OutcomeUnknown("There was no answer.")
            if isinstance(failure, REFUSALS):
                # A refusal speaks for earlier attempts only if it is about their transaction.
                self.in_doubt = not first and not isinstance(failure, TransactionExpired)
            elif not isinstance(failure, OutcomeUnknown):
                self.in_doubt = False
            if not (self.in_doubt and repeats):
                return sent.result()
            sent, first, repeats = send(self._random.choice(self._api.names)), False, repeats - 1

    async def _post(self, target: str, **body: Json) -> Json:
        return await self._api.request(self.node, "POST", target, json.dumps(body).encode())
