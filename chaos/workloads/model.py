"""Runs every kind of key operation at random, and replays what committed against a dict."""

from collections.abc import Iterator
from contextlib import contextmanager
from random import Random

from quorlite.chaos.check.replay import Record
from quorlite.chaos.workloads.attempts import Action, Attempt, Json, get, put
from quorlite.chaos.workloads.replayed import ReplayedWorkload
from quorlite.protocol.errors import CheckFailed

KEYS = [f"k{group}{number}" for group in "ab" for number in range(3)]
# An open transaction is shown this version for a key that it wrote itself.
OWN_VERSION = 1

# The value and the version of each key.
State = dict[str, tuple[int, int]]


class KeyOperations(ReplayedWorkload):
    """This workload compares the results of random key operations with those of a dict."""

    def __init__(self, space: str, random: Random, numbers: Iterator[int]) -> None:
        super().__init__(space, random, numbers)
        self._versions_seen: dict[str, int] = {}

    def actions(self) -> list[Action]:
        return [self.get, self.snapshot, self.pages, self.atomic, self.atomic, self.interactive]

    async def get(self, attempt: Attempt) -> None:
        with self.recorded(attempt) as record:
            record.ops = [get(key := self._key())]
            record.results = [await attempt.get(key)]

    async def snapshot(self, attempt: Attempt) -> None:
        with self.recorded(attempt) as record:
            await self.run(attempt, record, self._ops(writes=False), read_only=True)
            await attempt.think()
            await self.commit(attempt, record, self._ops(writes=False))

    async def pages(self, attempt: Attempt) -> None:
        with self.recorded(attempt) as record:
            record.ops = [{"op": "scan", "prefix": f"{self.space}/k"}]
            scanned = await attempt.pages(f"{self.space}/k", self.random.randint(1, 4))
            record.results, record.version = [{"items": scanned["items"]}], scanned["version"]

    async def atomic(self, attempt: Attempt) -> None:
        await self.commit_with_receipt(attempt, self._ops(writes=True))

    async def interactive(self, attempt: Attempt) -> None:
        writes, deferred = self.random.random() < 0.7, self.random.random() < 0.3
        with self.recorded(attempt) as record:
            if deferred:
                await self.run(attempt, record, self._ops(writes=False), deferred=True)
                await attempt.think()
            for _ in range(self.random.randint(1, 3)):
                await self.run(attempt, record, self._ops(writes))
                await attempt.think()
            if self.random.random() < 0.1:
                record.error = "rolled back"
                await attempt.rollback()
            elif writes:
                await self.commit(attempt, record, [self.receipt(record)])
            else:
                await attempt.commit()

    async def read_all(self, attempt: Attempt) -> None:
        await self.pages(attempt)
        await self.judge(attempt, DictModel())

    @contextmanager
    def recorded(self, attempt: Attempt) -> Iterator[Record]:
        attempt.may_fail = (CheckFailed,)
        with super().recorded(attempt) as record:
            yield record
        seen = {entry["key"]: entry["version"] for entry in _entries(record.results)}
        self._versions_seen |= {key: seen[key] for key in seen if seen[key] != OWN_VERSION}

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


class DictModel:
    """This model keeps the keys in a dict."""

    def __init__(self) -> None:
        self._state: State = {}

    def commit(self, record: Record, version: int) -> str | None:
        results, self._state = _execute(record.ops, self._state, version)
        if len(results) < len(record.ops):
            return "its check should have failed"
        del self._state[record.receipt]
        for entry in _entries(record.results):
            if entry["version"] == OWN_VERSION:
                entry["version"] = version
        return _difference(record, results)

    def read(self, record: Record) -> str | None:
        results, _ = _execute(record.ops, self._state, OWN_VERSION)
        if (len(results) < len(record.ops)) != record.validated:
            return "its check should have gone the other way"
        return _difference(record, results)


def _difference(record: Record, results: list[Json]) -> str | None:
    return None if record.results == results[: len(record.results)] else f"it missed {results}"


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
