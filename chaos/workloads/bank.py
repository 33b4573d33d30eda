"""Transfers money between accounts. Each transfer leaves a receipt, which the checker orders."""

from abc import abstractmethod
from collections.abc import Iterator
from random import Random

from quorlite.chaos.check.history import Append, ReadList
from quorlite.chaos.workloads.attempts import Action, Attempt, Json, get, put, sql
from quorlite.chaos.workloads.workload import Workload, expect
from quorlite.protocol.errors import CheckFailed, ConstraintViolation

ACCOUNTS = range(5)
OPENING_BALANCE = 20
RECENT_RECEIPTS = 10


class _Bank(Workload):
    def __init__(self, space: str, random: Random, numbers: Iterator[int]) -> None:
        super().__init__(space, random, numbers)
        # The source, target and amount of every transfer that was tried, by its receipt.
        self._transfers: dict[int, tuple[int, int, int]] = {}

    @abstractmethod
    async def balance(self, attempt: Attempt, account: int, exclusive: bool) -> int: ...

    @abstractmethod
    def setting(self, account: int, balance: int) -> Json: ...

    @abstractmethod
    def adding(self, account: int, amount: int) -> Json:
        """Return an operation that adds to an account, and fails if that would overdraw it."""

    @abstractmethod
    def receipt(self, number: int) -> Json: ...

    @abstractmethod
    async def books(self, attempt: Attempt, first_receipt: int) -> tuple[list[int], list[int]]:
        """Read the balances, and the receipts from this one on, in one transaction."""

    def actions(self) -> list[Action]:
        return [self.read_then_write, self.add, self.audit]

    async def read_then_write(self, attempt: Attempt) -> None:
        number, source, target, amount = self._new_transfer(attempt)
        exclusive = self.random.random() < 0.5
        left = await self.balance(attempt, source, exclusive) - amount
        await attempt.think()
        grown = await self.balance(attempt, target, exclusive) + amount
        if left < 0:
            attempt.steps.clear()
            await attempt.rollback()
        else:
            writes = [self.setting(source, left), self.setting(target, grown)]
            await attempt.commit([*writes, self.receipt(number)])

    async def add(self, attempt: Attempt) -> None:
        number, source, target, amount = self._new_transfer(attempt)
        attempt.may_fail = (CheckFailed, ConstraintViolation)
        writes = [self.adding(target, amount), self.adding(source, -amount)]
        await attempt.commit([*writes, self.receipt(number)])

    async def audit(self, attempt: Attempt) -> None:
        await self._audit(attempt, list(self._transfers)[-RECENT_RECEIPTS:])

    async def read_all(self, attempt: Attempt) -> None:
        balances, receipts = await self._audit(attempt, list(self._transfers))
        booked = [OPENING_BALANCE for _ in ACCOUNTS]
        for source, target, amount in map(self._transfers.__getitem__, receipts):
            booked[source] -= amount
            booked[target] += amount
        expect(attempt, f"the list of balances in {self.space}", balances, booked)

    async def _audit(self, attempt: Attempt, tried: list[int]) -> tuple[list[int], list[int]]:
        balances, receipts = await self.books(attempt, tried[0] if tried else 0)
        total = OPENING_BALANCE * len(ACCOUNTS)
        expect(attempt, f"the money in {self.space}", sum(balances), total)
        expect(attempt, f"the worst overdraft in {self.space}", min(0, *balances), 0)
        found = set(receipts)
        attempt.steps += [ReadList(f"{self.space}/{n}", (n,) * (n in found)) for n in tried]
        return balances, receipts

    def _new_transfer(self, attempt: Attempt) -> tuple[int, int, int, int]:
        number, (source, target) = next(self.numbers), self.random.sample(ACCOUNTS, 2)
        self._transfers[number] = (source, target, self.random.randint(1, 9))
        attempt.steps.append(Append(f"{self.space}/{number}", number))
        return number, *self._transfers[number]


class Bank(_Bank):
    """This bank keeps its accounts and receipts in keys."""

    def set_up(self) -> list[Json]:
        return [self.setting(account, OPENING_BALANCE) for account in ACCOUNTS]

    async def balance(self, attempt: Attempt, account: int, exclusive: bool) -> int:
        return int((await attempt.run([get(self._key(account), exclusive)]))[0]["value"])

    def setting(self, account: int, balance: int) -> Json:
        return put(self._key(account), balance)

    def adding(self, account: int, amount: int) -> Json:
        return {"op": "add", "key": self._key(account), "by": amount, "min": 0}

    def receipt(self, number: int) -> Json:
        return put(f"{self.space}/receipt/{number:09}", number)

    async def books(self, attempt: Attempt, first_receipt: int) -> tuple[list[int], list[int]]:
        prefix = f"{self.space}/receipt/"
        scan = {"op": "scan", "prefix": prefix, "start": f"{prefix}{first_receipt:09}"}
        *entries, receipts = await attempt.read([*(get(self._key(a)) for a in ACCOUNTS), scan])
        expect(attempt, "the list of lost accounts", [e for e in entries if not e["version"]], [])
        return [e["value"] for e in entries], [item["value"] for item in receipts["items"]]

    def _key(self, account: int) -> str:
        return f"{self.space}/account/{account}"


class SqlBank(_Bank):
    """This bank keeps its accounts and receipts in SQL tables."""

    heavy = True

    def set_up(self) -> list[Json]:
        table, rows = self.space, ", ".join(f"({a}, {OPENING_BALANCE})" for a in ACCOUNTS)
        return [
            sql(f"CREATE TABLE {table} (id INTEGER PRIMARY KEY, balance CHECK (balance >= 0))"),
            sql(f"CREATE TABLE {table}_receipts (number)"),
            sql(f"INSERT INTO {table} VALUES {rows}"),
        ]

    def tear_down(self) -> list[Json]:
        return [sql(f"DROP TABLE {self.space}"), sql(f"DROP TABLE {self.space}_receipts")]

    async def balance(self, attempt: Attempt, account: int, exclusive: bool) -> int:
        query = f"SELECT total(balance) FROM {self.space} WHERE id = ?" + " FOR UPDATE" * exclusive
        return int((await attempt.run([sql(query, account)]))[0]["rows"][0][0])

    def setting(self, account: int, balance: int) -> Json:
        return sql(f"UPDATE {self.space} SET balance = ? WHERE id = ?", balance, account)

    def adding(self, account: int, amount: int) -> Json:
        # The second condition cannot be looked up by key.
        row = self.random.choice(("id = ?", "id = ?", "id + 0 = ?"))
        return sql(f"UPDATE {self.space} SET balance = balance + ? WHERE {row}", amount, account)

    def receipt(self, number: int) -> Json:
        return sql(f"INSERT INTO {self.space}_receipts VALUES (?)", number)

    async def books(self, attempt: Attempt, first_receipt: int) -> tuple[list[int], list[int]]:
        balances, receipts = await attempt.read(
            [
                sql(f"SELECT balance FROM {self.space} ORDER BY id"),
                sql(f"SELECT number FROM {self.space}_receipts WHERE number >= ?", first_receipt),
            ]
        )
        return [row[0] for row in balances["rows"]], [row[0] for row in receipts["rows"]]
