"""Appends to lists and reads them. A list is stored in one key, in many keys or in many rows."""

from abc import abstractmethod
from collections.abc import Iterator
from random import Random

from quorlite.chaos.check.checker import Violation
from quorlite.chaos.check.history import Append, ReadList
from quorlite.chaos.workloads.attempts import Action, Attempt, Json, get, put, sql
from quorlite.chaos.workloads.workload import Workload
from quorlite.protocol.errors import CheckFailed

# A list is retired after about this many appends, so that reads stay short.
APPENDS_PER_LIST = 12


class _Lists(Workload):
    def __init__(self, space: str, random: Random, numbers: Iterator[int]) -> None:
        super().__init__(space, random, numbers)
        self._in_use = random.choice((2, 3, 6))
        self._appends = 0

    @abstractmethod
    def reading(self, name: str, exclusive: bool = False) -> Json:
        """Return the operation that reads a list."""

    @abstractmethod
    def elements(self, result: Json) -> list[int]: ...

    @abstractmethod
    def appending(self, name: str, result: Json, element: int) -> list[Json]:
        """Return the operations that add to a list which was read with this result."""

    def actions(self) -> list[Action]:
        return [self.read, self.read, self.append, self.append, self.append, self.append_and_fail]

    async def read(self, attempt: Attempt) -> None:
        await self._read(attempt, self.some_lists(3))

    async def read_all(self, attempt: Attempt) -> None:
        count = self._appends // APPENDS_PER_LIST + self._in_use
        await self._read(attempt, [self._name(number) for number in range(count)])

    async def append(self, attempt: Attempt) -> None:
        await attempt.commit(await self._read_and_append(attempt))

    async def append_and_fail(self, attempt: Attempt) -> None:
        """End with a check that cannot hold. Its error may come only if the reads were valid."""
        attempt.may_fail, attempt.failure_validates = (CheckFailed,), True
        last = await self._read_and_append(attempt)
        await attempt.commit([*last, {"op": "check", "key": f"{self.space}/absent", "version": 1}])
        raise Violation(f"Through {attempt.node}, a transaction committed despite its check.")

    async def _read_and_append(self, attempt: Attempt) -> list[Json]:
        """Read some lists and append to some of those. Return the operations still to be sent.

        The lists that are only read are where write skew would show.
        """
        names = self.some_lists(3)
        last: list[Json] = []
        for name in names:
            writes = name == names[-1] or self.random.random() < 0.5
            reading = self.reading(name, writes and self.random.random() < 0.5)
            result = (await attempt.run([*last, reading]))[-1]
            attempt.steps.append(ReadList(name, tuple(self.elements(result))))
            last = self.appending(name, result, self.new_element(attempt, name)) if writes else []
            await attempt.think()
        return last

    def some_lists(self, most: int) -> list[str]:
        first = self._appends // APPENDS_PER_LIST
        count = self.random.randint(1, min(most, self._in_use))
        return [self._name(first + n) for n in self.random.sample(range(self._in_use), count)]

    def new_element(self, attempt: Attempt, name: str) -> int:
        self._appends += 1
        attempt.steps.append(Append(name, element := next(self.numbers)))
        return element

    def _name(self, number: int) -> str:
        return f"{self.space}/{number}/"

    async def _read(self, attempt: Attempt, names: list[str]) -> None:
        results = await attempt.read([self.reading(name) for name in names])
        for name, result in zip(names, results, strict=True):
            attempt.steps.append(ReadList(name, tuple(self.elements(result))))


class ListAppend(_Lists):
    """This workload stores each list as one key's value."""

    def reading(self, name: str, exclusive: bool = False) -> Json:
        return get(name, exclusive)

    def elements(self, result: Json) -> list[int]:
        return result["value"] or []

    def appending(self, name: str, result: Json, element: int) -> list[Json]:
        return [put(name, [*self.elements(result), element])]

    def actions(self) -> list[Action]:
        return [*super().actions(), self.get, self.get, self.check_and_put, self.upsert]

    async def get(self, attempt: Attempt) -> None:
        (name,) = self.some_lists(1)
        attempt.steps.append(ReadList(name, tuple(self.elements(await attempt.get(name)))))

    async def check_and_put(self, attempt: Attempt) -> None:
        ops, attempt.may_fail = [], (CheckFailed,)
        for name in self.some_lists(2):
            entry = await attempt.get(name)
            attempt.steps.append(ReadList(name, tuple(self.elements(entry))))
            ops.append({"op": "check", "key": name, "version": entry["version"]})
            ops += self.appending(name, entry, self.new_element(attempt, name))
        await attempt.commit(ops)

    async def upsert(self, attempt: Attempt) -> None:
        """Append without reading first, so that a write that is applied twice shows twice."""
        statement = (
            "INSERT INTO kv VALUES (?1, json_array(?2)) "
            "ON CONFLICT DO UPDATE SET value = json_insert(value, '$[#]', ?2)"
        )
        names = self.some_lists(3)
        await attempt.commit([sql(statement, n, self.new_element(attempt, n)) for n in names])


class Ranges(_Lists):
    """This workload stores each list as the keys under a prefix.

    An append adds a key, and may fold the others into it. Only a range lock keeps two appends
    apart, and a deleted key that came back would repeat its elements.
    """

    def reading(self, name: str, exclusive: bool = False) -> Json:
        return {"op": "scan", "prefix": name}

    def elements(self, result: Json) -> list[int]:
        return [element for item in result["items"] for element in item["value"]]

    def appending(self, name: str, result: Json, element: int) -> list[Json]:
        before = self.elements(result)
        key = f"{name}{len(before):04}-{element}"
        if self.random.random() < 0.5:
            return [put(key, [element])]
        deletes = [{"op": "delete", "key": item["key"]} for item in result["items"]]
        if self.random.random() < 0.3:
            deletes = [{"op": "delete_range", "prefix": name}]
        return [*deletes, put(key, [*before, element])]

    def actions(self) -> list[Action]:
        return [*super().actions(), self.pages]

    async def pages(self, attempt: Attempt) -> None:
        (name,) = self.some_lists(1)
        scanned = await attempt.pages(name, self.random.randint(1, 3))
        attempt.steps.append(ReadList(name, tuple(self.elements(scanned))))


class SqlRanges(_Lists):
    """This workload stores each list as rows, found by shard key or through an index."""

    heavy = True

    def set_up(self) -> list[Json]:
        table = self.space
        options = self.random.choice(("", "WITH (shard_key = 'list')", "WITH (replicas = 'all')"))
        return [
            sql(f"CREATE TABLE {table} (element INTEGER PRIMARY KEY, list TEXT, place) {options}"),
            sql(f"CREATE INDEX {table}_by_list ON {table} (list)"),
        ]

    def tear_down(self) -> list[Json]:
        return [sql(f"DROP TABLE {self.space}")]

    def reading(self, name: str, exclusive: bool = False) -> Json:
        query = f"SELECT element FROM {self.space} WHERE list = ? ORDER BY place, element"
        return sql(query + " FOR UPDATE" * exclusive, name)

    def elements(self, result: Json) -> list[int]:
        return [element for (element,) in result["rows"]]

    def appending(self, name: str, result: Json, element: int) -> list[Json]:
        place = len(result["rows"])
        return [sql(f"INSERT INTO {self.space} VALUES (?, ?, ?)", element, name, place)]

    def actions(self) -> list[Action]:
        return [*super().actions(), self.insert_from_select]

    async def insert_from_select(self, attempt: Attempt) -> None:
        table, (name,) = self.space, self.some_lists(1)
        statement = f"INSERT INTO {table} SELECT ?1, ?2, count(*) FROM {table} WHERE list = ?2"
        await attempt.commit([sql(statement, self.new_element(attempt, name), name)])
