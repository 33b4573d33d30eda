"""Random clients under random faults, checked by replaying what committed against a dict.

Every writing transaction also writes a receipt under a key of its own. Once the faults have
healed, the receipts say which transactions committed and at what version, whatever their clients
were told. `QUORLITE_SEEDS=100-400` runs those seeds in place of the usual few.
"""

import asyncio
import os
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from random import Random

import pytest

from quorlite.protocol.errors import (
    CheckFailed,
    NotFound,
    OutcomeUnknown,
    RolledBack,
    SnapshotTooOld,
    Unavailable,
    UnknownTransaction,
)
from support import Cluster, add, check, delete, get, put, scan

FIRST_SEED, END_SEED = map(int, os.environ.get("QUORLITE_SEEDS", "0-4").split("-"))
# Nodes and replicas.
SHAPES = [(3, 3), (5, 3), (3, 3), (4, 3), (5, 5), (3, 1)]
KEYS = [f"k{group}{number}" for group in "ab" for number in range(3)]
CLIENTS = 5
FAULTY_SECONDS = 5
# A client's patience. A request that outlasts it, with every fault healed, is stuck.
STUCK_SECONDS = 60

REFUSALS = (RolledBack, SnapshotTooOld, Unavailable, UnknownTransaction)
# The version shown for a row that the open transaction wrote itself.
OWN = 1
FAILED = "check_failed"


@dataclass
class Record:
    """One transaction as its client saw it."""

    ops: list
    # The highest version that any answer had shown when it began.
    floor: int
    began: float
    ended: float = 0
    receipt: str | None = None
    results: list | str | None = None
    version: int | None = None
    snapshot: bool = False
    # It was told that nothing was written.
    refused: bool = False


def execute(ops, state, version):
    """The results of the operations on a dict of key: (value, version), and the dict after."""
    rows, results = dict(state), []

    def entry(key):
        value, written = rows.get(key, (None, 0))
        return {"key": key, "value": value, "version": written}

    for op in ops:
        key, result = op.get("key"), {}
        match op["op"]:
            case "get":
                result = entry(key)
            case "put":
                rows[key] = (op["value"], version)
            case "delete":
                result = {"deleted": rows.pop(key, None) is not None}
            case "add":
                rows[key] = (rows.get(key, (0,))[0] + op["by"], version)
                result = {"value": rows[key][0]}
            case "check":
                if entry(key)["version"] != op["version"]:
                    return FAILED, state
            case "scan" | "delete_range":
                found = [name for name in rows if name.startswith(op["prefix"])]
                found = sorted(found, reverse=op.get("reverse", False))[: op.get("limit")]
                result = {"items": [entry(name) for name in found]}
                if op["op"] == "delete_range":
                    result = {"deleted": len([rows.pop(name) for name in found])}
        results.append(result)
    return results, {key: row for key, row in rows.items() if key in KEYS}


def entries_in(results):
    for result in results:
        yield from result.get("items", [result] if "version" in result else [])


def verify(history, receipts, final):
    commits = []
    for record in history:
        version = receipts.get(record.receipt)
        if record.receipt and record.version is not None:
            assert version == record.version, f"lost or applied twice ({version}): {record}"
        if version:
            assert not record.refused, f"refused, yet written at {version}: {record}"
            assert version > record.floor, f"{version} is not after earlier answers: {record}"
            commits.append((version, record))
    commits.sort(key=lambda commit: commit[0])

    # The state as of each version, and the moment before which it cannot have existed.
    states, born = {0: {}}, {0: 0}
    state, latest = {}, 0
    for version, record in commits:
        results, state = execute(record.ops, state, version)
        assert results != FAILED, f"committed despite its check: {record}"
        if record.results is not None:
            for entry in entries_in(record.results):
                entry["version"] = version if entry["version"] == OWN else entry["version"]
            assert record.results == results, f"should have read {results}: {record}"
        latest = max(latest, record.began)
        states[version] = state
        born.setdefault(version, latest)
    assert final == state

    def as_of(version):
        return max(known for known in states if known <= version)

    for record in history:
        if record.results is None or record.receipt in receipts:
            continue
        if record.snapshot:
            assert record.version >= record.floor, f"a stale snapshot: {record}"
            possible = [as_of(record.version)]
        else:
            oldest = as_of(record.floor)
            possible = [v for v in states if v >= oldest and born[v] <= record.ended]
        expected = [execute(record.ops, states[version], OWN)[0] for version in possible]
        assert record.results in expected, f"should have read one of {expected}: {record}"


@dataclass
class Clients:
    sim: Cluster
    random: Random
    history: list = field(default_factory=list)
    floor: int = 0
    versions: dict = field(default_factory=dict)
    numbers: count = field(default_factory=lambda: count(1))
    abandoned: list = field(default_factory=list)
    stopping: bool = False

    async def run(self):
        kinds = [self.get, self.snapshot, self.pages, self.atomic, self.atomic, self.interactive]
        while not self.stopping:
            record = Record([], self.floor, self.sim.scheduler.now)
            self.history.append(record)
            try:
                await self.random.choice(kinds)(record)
            except CheckFailed:
                record.results, record.refused = FAILED, True
            except REFUSALS:
                record.refused = True
            except OutcomeUnknown:
                pass
            record.ended = self.sim.scheduler.now
            if record.results not in (None, FAILED):
                seen = {entry["key"]: entry["version"] for entry in entries_in(record.results)}
                self.versions |= seen
                self.floor = max(self.floor, record.version or 0, *seen.values())
            await asyncio.sleep(self.random.expovariate(15))

    def via(self):
        return self.sim[self.random.choice(self.sim.names)]

    def span(self):
        random = self.random
        options = {"reverse": random.random() < 0.3}
        if random.random() < 0.3:
            options["limit"] = random.randint(1, 3)
        return scan(random.choice(["k", "ka", "kb"]), **options)

    def ops(self, writes):
        random, ops = self.random, []
        for _ in range(random.randint(1, 3)):
            key = random.choice(KEYS)
            choices = [get(key), get(key), self.span()]
            if writes:
                value = 1000 * next(self.numbers)
                choices += [put(key, value), put(key, value), add(key, 1), add(key, 1), delete(key)]
                choices += [get(key, for_update=True), self.span() | {"op": "delete_range"}]
                seen = self.versions.get(key, 0)
                choices.append(check(key, 0 if seen == OWN else seen))
            ops.append(random.choice(choices))
        return ops

    def with_receipt(self, record, ops):
        record.receipt = f"receipt/{next(self.numbers)}"
        return [*ops, put(record.receipt, 1)]

    async def get(self, record):
        key = self.random.choice(KEYS)
        record.ops = [get(key)]
        try:
            record.results = [await self.via().entry(key)]
        except NotFound:
            record.results = [{"key": key, "value": None, "version": 0}]

    async def snapshot(self, record):
        first, second = self.ops(False), self.ops(False)
        txn = await self.via().begin(*first, read_only=True)
        await self.think()
        answer = await txn.commit(*second)
        record.ops, record.results = first + second, txn.results + answer["results"]
        record.snapshot, record.version = True, answer["version"]

    async def pages(self, record):
        options, items = {"prefix": "k", "limit": self.random.randint(1, 4)}, []
        while True:
            page = await self.via().page(**options)
            items += page["items"]
            if not page["cursor"]:
                break
            options["cursor"] = page["cursor"]
            await self.think()
        record.ops, record.results = [scan("k")], [{"items": items}]
        record.snapshot, record.version = True, page["version"]

    async def atomic(self, record):
        record.ops = self.with_receipt(record, self.ops(True))
        answer = await self.repeated(
            record, self.via(), lambda via, key: via.atomic(*record.ops, key=key)
        )
        record.results, record.version = answer["results"], answer["version"]

    async def interactive(self, record):
        writes = self.random.random() < 0.7
        txn, results = await self.via().begin(), []
        try:
            for _ in range(self.random.randint(1, 3)):
                ops = self.ops(writes)
                record.ops += ops
                results += await txn.run(*ops)
                await self.think()
        except OutcomeUnknown:
            raise Unavailable("It never asked to commit.") from None
        if self.random.random() < 0.1:
            await txn.rollback()
        elif writes:
            last = self.with_receipt(record, [])
            record.ops += last
            answer = await self.repeated(
                record, txn.via, lambda via, key: txn.commit(*last, key=key, via=via)
            )
            record.results, record.version = results + answer["results"], answer["version"]
        else:
            await txn.commit()
            record.results = results

    async def repeated(self, record, via, send):
        """Send a write, and with an idempotency key repeat it when it is slow or in doubt."""
        if self.random.random() < 0.3:
            return await send(via, None)
        attempts, in_doubt = [], False
        try:
            while True:
                attempts.append(asyncio.ensure_future(send(via, record.receipt)))
                patience = STUCK_SECONDS if self.stopping else self.random.choice([0.005, 0.5, 5])
                await asyncio.wait(attempts[-1:], timeout=patience)
                try:
                    if attempts[-1].done():
                        return attempts[-1].result()
                except OutcomeUnknown:
                    pass
                except REFUSALS as refusal:
                    # A refusal speaks for earlier attempts only if it has taken their key.
                    if not in_doubt or "new Idempotency-Key" in refusal.message:
                        raise
                    if self.random.random() < 0.2:
                        raise OutcomeUnknown("The client gave up.") from None
                via, in_doubt = self.via(), True
                await asyncio.sleep(0.02)
        finally:
            self.abandoned += attempts

    async def think(self):
        await asyncio.sleep(self.random.choice([0, 0, 0, 0.005, 0.005, 0.02, 0.05, 0.7]))


async def fault(sim, random, name):
    """Do one thing to a node for a while, and undo it."""
    other = random.choice([node for node in sim.names if node != name])
    pause = asyncio.sleep(random.choice([0.01, 0.2, 0.7, 1.5, 3.5]) * random.uniform(0.8, 1.2))
    disk, network = sim.disks[name], sim.network
    everyone = [node for node in sim.names if node != name]
    cuts = {
        "isolate": {route for node in everyone for route in ((name, node), (node, name))},
        "deaf": {(node, name) for node in everyone},
        "mute": {(name, node) for node in everyone},
        "link": {(name, other), (other, name)},
        "one way": {(name, other)},
    }
    kind = random.choice([*cuts, "crash", "crash", "freeze", "reset", "slow", "full", "skew"])
    if kind in cuts:
        network.cut |= cuts[kind]
        await pause
        network.cut -= cuts[kind]
        network.resume()
    elif kind == "crash":
        sim.crash(name)
        await pause
        sim.start(name)
    elif kind == "freeze":
        sim.freeze(name)
        await pause
        sim.thaw(name)
    elif kind == "slow":
        disk.extra_sync_seconds = random.choice([0.02, 0.3, 2])
        await pause
        disk.extra_sync_seconds = 0
    elif kind == "full":
        disk.full = True
        await pause
        disk.full = False
    else:
        pause.close()
        if kind == "reset":
            network.reset(name)
        else:
            sim.clock_skew_seconds[name] = random.choice([-3600, -1, 0.05, 3600])


async def trouble(sim, random, name, until):
    while True:
        await asyncio.sleep(min(random.expovariate(1.5 / len(sim.names)), FAULTY_SECONDS))
        # Faults matter most while a commit is under way, which is a small part of the time.
        for _ in range(random.choice([0, 200])):
            nodes = [process.host.node for process in sim.processes.values()]
            if any(node and node.replica and node.replica.participant.prepared for node in nodes):
                break
            await asyncio.sleep(0.001)
        if sim.scheduler.now > until:
            return
        await fault(sim, random, name)


async def scenario(sim, random):
    clients = Clients(sim, random)
    running = asyncio.gather(*(clients.run() for _ in range(CLIENTS)))
    until = sim.scheduler.now + FAULTY_SECONDS
    await asyncio.gather(*(trouble(sim, random, name, until) for name in sim.names))
    clients.stopping = True
    await asyncio.wait_for(running, STUCK_SECONDS)
    for attempt in clients.abandoned:
        with suppress(CheckFailed, OutcomeUnknown, *REFUSALS):
            await asyncio.wait_for(attempt, STUCK_SECONDS)
    await sim.healthy()
    await sim.settled()
    rows = (await sim["n1"].atomic(scan()))["results"][0]["items"]
    receipts = {row["key"]: row["version"] for row in rows if row["key"] not in KEYS}
    final = {row["key"]: (row["value"], row["version"]) for row in rows if row["key"] in KEYS}
    verify(clients.history, receipts, final)


@pytest.mark.parametrize("seed", range(FIRST_SEED, END_SEED))
def test_random_faults(seed):
    random = Random(seed)
    nodes, replicas = SHAPES[seed % len(SHAPES)]
    limits = {
        "history_seconds": random.choice([0.3, 1, 600]),
        "idle_transaction_seconds": 2,
        "majority_timeout_seconds": random.choice([1, 5]),
    }
    with Cluster(nodes, replicas, seed, **limits) as sim:
        sim.network.latency_seconds = (0.0001, random.choice([0.001, 0.001, 0.01]))
        sim.run(scenario(sim, random))
