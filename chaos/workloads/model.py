"""Runs every kind of key operation at random, and replays what committed against a dict.

Each writing transaction also writes a receipt under a key of its own. Once the faults have healed,
the receipts say which transactions committed and at what version, whatever their clients were
told. That gives the one serial order, so every result and every version can be checked.
"""

import asyncio
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from random import Random

from quorlite.chaos.check.checker import Violation
from quorlite.chaos.workloads.attempts import Attempt, Json, get, put
from quorlite.chaos.workloads.workload import Action, Workload
from quorlite.protocol.errors import CheckFailed, QuorliteError

KEYS = [f"k{group}{number}" for group in "ab" for number in range(3)]
# An open transaction is shown this version for a key that it wrote itself.
OWN_VERSION = 1

# The value and the version of each key.
State = dict[str, tuple[int, int]]


@dataclass
class Record:
    """A record holds one transaction as its client saw it."""

    # The highest version that any answer had shown when the transaction began.
    floor: int
    began: float
    ended: float = 0
    ops: list[Json] = field(default_factory=list)
    # The results that arrived, which are those of the first operations.
    results: list[Json] = field(default_factory=list)
    receipt: str = ""
    # The version of its commit or its snapshot, if the client was told one.
    version: int | None = None
    # The code of the error that ended it, and whether that error said that nothing was written.
    error: str = ""
    refused: bool = False


class Model(Workload):
    """This workload compares the results of random key operations with those of a dict."""

    def __init__(self, space: str, random: Random, numbers: Iterator[int]) -> None:
        super().__init__(space, random, numbers)
        self._now = asyncio.get_running_loop().time
        self._records: list[Record] = []
        self._floor = 0
        self._versions_seen: dict[str, int] = {}

    def actions(self) -> list[Action]:
        return [self.get, self.snapshot, self.pages, self.atomic, self.atomic, self.interactive]

    async def get(self, attempt: Attempt) -> None:
        with self._recorded(attempt) as record:
            record.ops = [get(key := self._key())]
            record.results = [await attempt.get(key)]

    async def snapshot(self, attempt: Attempt) -> None:
        with self._recorded(attempt) as record:
            record.ops = self._ops(writes=False)
            record.results = await attempt.run(record.ops, read_only=True)
            await attempt.think()
            await self._commit(attempt, record, self._ops(writes=False))

    async def pages(self, attempt: Attempt) -> None:
        with self._recorded(attempt) as record:
            record.ops = [{"op": "scan", "prefix": f"{self.space}/k"}]
            scanned = await attempt.pages(f"{self.space}/k", self.random.randint(1, 4))
            record.results, record.version = [{"items": scanned["items"]}], scanned["version"]

    async def atomic(self, attempt: Attempt) -> None:
        with self._recorded(attempt) as record:
            await self._commit(attempt, record, [*self._ops(writes=True), self._receipt(record)])

    async def interactive(self, attempt: Attempt) -> None:
        writes = self.random.random() < 0.7
        with self._recorded(attempt) as record:
            for _ in range(self.random.randint(1, 3)):
                record.ops += (ops := self._ops(writes))
                record.results += await attempt.run(ops)
                await attempt.think()
            if self.random.random() < 0.1:
                record.error = "rolled back"
                await attempt.rollback()
            elif writes:
                await self._commit(attempt, record, [self._receipt(record)])
            else:
                await attempt.commit()

    async def read_all(self, attempt: Attempt) -> None:
        items = (await attempt.pages(f"{self.space}/", 1000))["items"]
        verify(self._records, {item["key"]: (item["value"], item["version"]) for item in items})

    @contextmanager
    def _recorded(self, attempt: Attempt) -> Iterator[Record]:
        self._records.append(record := Record(self._floor, self._now()))
        attempt.may_fail = (CheckFailed,)
        try:
            yield record
        except QuorliteError as failure:
            record.error, record.refused = failure.code, not attempt.in_doubt
            raise
        finally:
            record.ended = self._now()
        seen = {entry["key"]: entry["version"] for entry in _entries(record.results)}
        self._versions_seen |= {key: seen[key] for key in seen if seen[key] != OWN_VERSION}
        self._floor = max(self._floor, record.version or 0, *seen.values())

    async def _commit(self, attempt: Attempt, record: Record, ops: list[Json]) -> None:
        record.ops += ops
        answer = await attempt.commit(ops)
        record.results += answer["results"]
        record.version = answer["version"]

    def _receipt(self, record: Record) -> Json:
        record.receipt = f"{self.space}/receipt/{next(self.numbers)}"
        return put(record.receipt, 1)

    def _key(self) -> str:
        return f"{self.space}/{self.random.choice(KEYS)}"

    def _ops(self, writes: bool) -> list[Json]:
        return [self._op(writes) for _ in range(self.random.randint(1, 3))]

    def _op(self, writes: bool) -> Json:
        random, key = self.random, self._key()
        prefix = f"{self.space}/{random.choice(['k', 'ka', 'kb'])}"
        scan = {"op": "scan", "prefix": prefix, "reverse": random.random() < 0.3}
        if random.random() < 0.3:
            scan["limit"] = random.randint(1, 3)
        choices = [get(key), get(key), scan]
        if writes:
            choices += 2 * [put(key, 1000 * next(self.numbers)), {"op": "add", "key": key, "by": 1}]
            choices += [
                get(key, for_update=True),
                {"op": "delete", "key": key},
                scan | {"op": "delete_range"},
                {"op": "check", "key": key, "version": self._versions_seen.get(key, 0)},
            ]
        return random.choice(choices)


def verify(records: list[Record], final: State) -> None:
    """Raise a Violation unless the order of the receipts explains every answer and the end."""
    receipts = {r.receipt: final[r.receipt][1] for r in records if r.receipt in final}
    # Each state has the version that made it, and a moment before which it cannot have existed.
    states: list[State] = [{}]
    versions, earliest = [0], [0.0]
    committed = (record for record in records if record.receipt in receipts)
    for record in sorted(committed, key=lambda record: receipts[record.receipt]):
        version = receipts[record.receipt]
        _require(record.version in (None, version), f"was applied at {version}", record)
        _require(not record.refused, f"was refused, yet applied at {version}", record)
        _require(version > record.floor, f"got {version}, below an earlier answer", record)
        results, state = _execute(record.ops, states[-1], version)
        _require(len(results) == len(record.ops), "committed despite its check", record)
        for entry in _entries(record.results):
            if entry["version"] == OWN_VERSION:
                entry["version"] = version
        _require(record.results == results[: len(record.results)], f"missed {results}", record)
        state.pop(record.receipt)
        if version == versions[-1]:
            states[-1] = state
        else:
            states.append(state)
            versions.append(version)
            earliest.append(max(earliest[-1], record.began))
    if (left := {key: final[key] for key in final if key not in receipts}) != states[-1]:
        raise Violation(f"The keys ended as {left}, and the receipts lead to {states[-1]}.")

    for record in records:
        if record.receipt in receipts or record.error not in ("", CheckFailed.code):
            continue
        _require(bool(record.error or not record.receipt), "was acknowledged, and lost", record)
        if record.version is None:
            first = bisect_right(versions, record.floor) - 1
            possible = states[first : max(first + 1, bisect_right(earliest, record.ended))]
        else:
            _require(record.version >= record.floor, "read from a stale snapshot", record)
            possible = [states[bisect_right(versions, record.version) - 1]]
        explained = any(_explains(state, record) for state in possible)
        _require(explained, "got an answer that no state of its time would give", record)


def _explains(state: State, record: Record) -> bool:
    results, _ = _execute(record.ops, state, OWN_VERSION)
    check_fails = len(results) < len(record.ops)
    return check_fails == bool(record.error) and record.results == results[: len(record.results)]


def _execute(ops: list[Json], before: State, version: int) -> tuple[list[Json], State]:
    """Return the results of the operations, up to a check that fails, and the state after them."""
    state = dict(before)
    results: list[Json] = []

    def entry(key: str) -> Json:
        value, written = state.get(key, (None, 0))
        return {"key": key, "value": value, "version": written}

    for op in ops:
        key, result = op.get("key"), {}
        match op["op"]:
            case "get":
                result = entry(key)
            case "put":
                state[key] = (op["value"], version)
            case "delete":
                result = {"deleted": state.pop(key, None) is not None}
            case "add":
                state[key] = (state.get(key, (0, 0))[0] + op["by"], version)
                result = {"value": state[key][0]}
            case "check" if entry(key)["version"] != op["version"]:
                break
            case "scan" | "delete_range":
                found = [name for name in state if name.startswith(op["prefix"])]
                found = sorted(found, reverse=op.get("reverse", False))[: op.get("limit")]
                result = {"items": [entry(name) for name in found]}
                if op["op"] == "delete_range":
                    result = {"deleted": len([state.pop(name) for name in found])}
        results.append(result)
    return results, state


def _entries(results: list[Json]) -> Iterator[Json]:
    for result in results:
        yield from result.get("items", [result] if "version" in result else [])


def _require(holds: bool, otherwise: str, record: Record) -> None:
    if not holds:
        raise Violation(f"A transaction {otherwise}.\n  {record}")
