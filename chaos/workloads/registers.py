"""Writes single keys blindly, among gets and snapshots of several."""

from urllib.parse import quote

from quorlite.chaos.check.history import Read, Write
from quorlite.chaos.workloads.attempts import Action, Attempt, Json, get, put
from quorlite.chaos.workloads.workload import Workload

REGISTERS = 4


def _read_of(entry: Json) -> Read:
    return Read(entry["key"], entry["value"], entry["version"])


class Registers(Workload):
    """This workload treats a few keys as registers, whose versions order their writes."""

    def actions(self) -> list[Action]:
        return [self.put, self.put_two, self.delete_and_put, self.get, self.get, self.read_all]

    async def put(self, attempt: Attempt) -> None:
        key, value = self.random.choice(self._keys()), next(self.numbers)
        attempt.steps = [Write(key, value)]
        answer = await attempt.write("PUT", f"/v1/kv/{quote(key)}", value)
        attempt.steps = [Write(key, value, answer["version"])]

    async def put_two(self, attempt: Attempt) -> None:
        keys, value = self.random.sample(self._keys(), 2), next(self.numbers)
        attempt.steps = [Write(key, value) for key in keys]
        answer = await attempt.commit([put(key, value) for key in keys])
        attempt.steps = [Write(key, value, answer["version"]) for key in keys]

    async def delete_and_put(self, attempt: Attempt) -> None:
        """Delete a key and put it again. A delete reads, so this commits in a convoy."""
        key, value = self.random.choice(self._keys()), next(self.numbers)
        attempt.steps = [Write(key, value)]
        answer = await attempt.commit([{"op": "delete", "key": key}, put(key, value)])
        attempt.steps = [Write(key, value, answer["version"])]

    async def get(self, attempt: Attempt) -> None:
        attempt.steps.append(_read_of(await attempt.get(self.random.choice(self._keys()))))

    async def read_all(self, attempt: Attempt) -> None:
        attempt.steps += map(_read_of, await attempt.read([get(key) for key in self._keys()]))

    def _keys(self) -> list[str]:
        return [f"{self.space}/{number}" for number in range(REGISTERS)]
