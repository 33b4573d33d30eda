"""Watches a change feed from node after node, during writes of several keys or rows."""

import json
from abc import abstractmethod
from collections.abc import Iterator
from random import Random
from typing import NamedTuple

from quorlite.chaos.workloads.attempts import Action, Attempt, Json, put, sql
from quorlite.chaos.workloads.workload import Workload, expect
from quorlite.protocol.errors import SnapshotTooOld

SLOTS = range(6)
WATCHERS = 3
WAITS_SECONDS = (0, 0.05, 0.3)


class _Event(NamedTuple):
    version: int
    slot: int
    # None for a delete.
    value: int | None


class _Feed(Workload):
    def __init__(self, space: str, random: Random, numbers: Iterator[int]) -> None:
        super().__init__(space, random, numbers)
        self._positions: list[int | None] = [None] * WATCHERS
        # The slots that each value was written to.
        self._tried: dict[int, list[int]] = {}
        # What a writer or a watcher has been told, and the newest version among that.
        self._known: set[_Event] = set()
        self._newest = 0
        # After one version and through another, a watcher was given these.
        self._given: list[tuple[int, int, list[_Event]]] = []

    @abstractmethod
    def subject(self) -> str: ...

    @abstractmethod
    def writing(self, slot: int, value: int) -> Json: ...

    @abstractmethod
    def deleting(self, slot: int) -> Json: ...

    @abstractmethod
    def read_change(self, change: Json) -> tuple[int, int | None]: ...

    @abstractmethod
    async def state(self, attempt: Attempt, version: int) -> dict[int, int]: ...

    def actions(self) -> list[Action]:
        return [self.write, self.write, self.follow, self.follow]

    async def write(self, attempt: Attempt) -> None:
        value, (doomed, *slots) = next(self.numbers), self.random.sample(SLOTS, 3)
        self._tried[value] = sorted(slots)
        deletes = [self.deleting(doomed)] * (self.random.random() < 0.5)
        answer = await attempt.commit([*(self.writing(slot, value) for slot in slots), *deletes])
        version, last = answer["version"], answer["results"][-1]
        self._known.update(_Event(version, slot, value) for slot in slots)
        if deletes and (last.get("deleted") or last.get("changes")):
            self._known.add(_Event(version, doomed, None))
        self._newest = max(self._newest, version)

    async def follow(self, attempt: Attempt) -> None:
        watcher = self.random.randrange(WATCHERS)
        after = self._positions[watcher]
        try:
            if after is None:
                self._positions[watcher] = await self._start(attempt)
            else:
                await self._advance(attempt, watcher, after, self.random.choice(WAITS_SECONDS))
        except SnapshotTooOld:
            self._positions[watcher] = None
            raise

    async def read_all(self, attempt: Attempt) -> None:
        for watcher in range(WATCHERS):
            try:
                while (after := self._positions[watcher]) is not None and after < self._newest:
                    await self._advance(attempt, watcher, after, WAITS_SECONDS[-1])
            except SnapshotTooOld:
                self._positions[watcher] = None
        known = sorted(self._known, key=lambda event: event[:2])
        for after, through, events in self._given:
            happened = [event for event in known if after < event.version <= through]
            expect(attempt, f"the feed of {self.space} after {after}", events, happened)
        written: dict[int, list[_Event]] = {}
        for event in known:
            if event.value is not None:
                written.setdefault(event.value, []).append(event)
        for value, events in written.items():
            whole = [_Event(events[0].version, slot, value) for slot in self._tried[value]]
            expect(attempt, f"a commit in the feed of {self.space}", events, whole)

    async def _start(self, attempt: Attempt) -> int:
        newest = self._newest
        version: int = (await attempt.fetch(f"/v1/changes?{self.subject()}"))["version"]
        expect(attempt, "how far a new watch began in the past", max(0, newest - version), 0)
        return version

    async def _advance(self, attempt: Attempt, watcher: int, after: int, wait: float) -> None:
        batch = await attempt.fetch(f"/v1/changes?{self.subject()}&after={after}&wait={wait}")
        through, versions = batch["version"], [commit["version"] for commit in batch["commits"]]
        expect(attempt, "the order of a feed's versions", versions, sorted(set(versions)))
        events = [
            _Event(commit["version"], *self.read_change(change))
            for commit in batch["commits"]
            for change in commit["changes"]
        ]
        self._given.append((after, through, events))
        self._known.update(events)
        self._positions[watcher] = through
        # Only this shows a write of unknown outcome that every watcher has missed.
        if through > after and self.random.random() < 0.3:
            before = await self.state(attempt, after)
            replayed = before | {event.slot: event.value for event in events}
            expect(
                attempt,
                f"{self.space} as of {after} with its feed replayed",
                {slot: value for slot, value in replayed.items() if value is not None},
                await self.state(attempt, through),
            )


class KeyFeed(_Feed):
    """This workload watches the keys under a prefix."""

    def subject(self) -> str:
        return f"prefix={self.space}/"

    def writing(self, slot: int, value: int) -> Json:
        return put(f"{self.space}/{slot}", value)

    def deleting(self, slot: int) -> Json:
        return {"op": "delete", "key": f"{self.space}/{slot}"}

    def read_change(self, change: Json) -> tuple[int, int | None]:
        return int(change["key"].removeprefix(f"{self.space}/")), change.get("value")

    async def state(self, attempt: Attempt, version: int) -> dict[int, int]:
        page = await attempt.fetch(f"/v1/kv?{self.subject()}&as_of={version}")
        return {self.read_change(item)[0]: item["value"] for item in page["items"]}


class TableFeed(_Feed):
    """This workload watches the rows of a table."""

    heavy = True

    def set_up(self) -> list[Json]:
        return [sql(f"CREATE TABLE {self.space} (slot INTEGER PRIMARY KEY, value)")]

    def tear_down(self) -> list[Json]:
        return [sql(f"DROP TABLE {self.space}")]

    def subject(self) -> str:
        return f"table={self.space}"

    def writing(self, slot: int, value: int) -> Json:
        return sql(f"REPLACE INTO {self.space} VALUES (?, ?)", slot, value)

    def deleting(self, slot: int) -> Json:
        return sql(f"DELETE FROM {self.space} WHERE slot = ?", slot)

    def read_change(self, change: Json) -> tuple[int, int | None]:
        return change["key"]["slot"], change.get("value", {}).get("value")

    async def state(self, attempt: Attempt, version: int) -> dict[int, int]:
        query = {"sql": f"SELECT * FROM {self.space}", "as_of": version}
        return dict((await attempt.fetch("/v1/sql", json.dumps(query).encode()))["rows"])
