"""How many round trips each request takes, on real nodes whose links are delayed.

    uv run python bench/rounds.py

It then makes one node slow, and times the clients of the others beside their usual times.
"""

import asyncio
import json
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from itertools import count, permutations
from pathlib import Path
from random import Random
from statistics import median
from typing import Any, NamedTuple

import click
from measures import WrongAnswer
from results import markdown

from quorlite.chaos.faults.nemesis import Impairment
from quorlite.chaos.real.target import real_target
from quorlite.chaos.workloads.attempts import Api, get, put, sql

ONE_WAY_SECONDS, NEAR_SECONDS, FAR_SECONDS = 0.04, 0.001, 0.15
# The nodes notice a change of delay within this time.
SETTLE_SECONDS = 3
SCHEMA = (
    "CREATE TABLE t (id INTEGER PRIMARY KEY, name TEXT, n INT)",
    "CREATE INDEX by_name ON t (name)",
    "CREATE TABLE given (id INTEGER PRIMARY KEY)",
    "INSERT INTO t VALUES (1, 'a', 0), (2, 'b', 0)",
)
CONTENDED = "six clients adding to one key"

_numbers = count(1)


class Client(NamedTuple):
    api: Api
    node: str

    async def post(self, path: str, *ops: Any) -> Any:
        """Send operations under an idempotency key, as the Python client does."""
        body, key = json.dumps({"ops": ops}).encode(), f"request {next(_numbers)}"
        return await self.api.request(self.node, "POST", path, body, key)

    async def atomic(self, *ops: Any) -> Any:
        return (await self.post("/v1/atomic", *ops))["results"]

    async def put(self) -> None:
        await self.api.request(self.node, "PUT", "/v1/kv/k", b"1", f"request {next(_numbers)}")

    async def select(self, column: str, value: object) -> None:
        [result] = await self.atomic(sql(f"SELECT id FROM t WHERE {column} = ?", value))
        if result["rows"] != [[1]]:
            raise WrongAnswer(f"The row with this {column} is not {result['rows']}.")

    async def read_then_write(self) -> None:
        begun = await self.post("/v1/txns", get("k", for_update=True))
        await self.post(f"/v1/txns/{begun['txn']}/commit", put("k", 2))


Request = Callable[[Client], Awaitable[object]]


def add(key: str) -> Any:
    return {"op": "add", "key": key, "by": 1}


REQUESTS: dict[str, Request] = {
    "put": Client.put,
    "a transaction that only writes": lambda c: c.atomic(put("a", 1), put("b", 1)),
    "two gets from one snapshot": lambda c: c.atomic(get("a"), get("b")),
    "`SELECT` by key": lambda c: c.select("id", 1),
    "`SELECT` by index": lambda c: c.select("name", "a"),
    "`INSERT`": lambda c: c.atomic(sql("INSERT INTO given VALUES (?)", next(_numbers))),
    "`INSERT` with an automatic id": lambda c: c.atomic(sql("INSERT INTO t (n) VALUES (0)")),
    "`UPDATE` by key": lambda c: c.atomic(sql("UPDATE t SET n = n + 1 WHERE id = 2")),
    "`add`": lambda c: c.atomic(add("sum")),
    "read, then write and commit": Client.read_then_write,
}


async def create_tables(api: Api) -> None:
    await Client(api, api.names[0]).atomic(*map(sql, SCHEMA))


async def timings(request: Request, client: Client, times: int) -> list[float]:
    now, taken = asyncio.get_running_loop().time, []
    for _ in range(times):
        began = now()
        await request(client)
        taken.append(now() - began)
    return taken


async def median_seconds(api: Api, nodes: Sequence[str], times: int) -> dict[str, float]:
    """Time each request from one client of the last node, and then six clients of all of them."""
    lone, key = Client(api, nodes[-1]), f"hot {next(_numbers)}"
    taken = {name: await timings(request, lone, times) for name, request in REQUESTS.items()}
    rivals = [Client(api, nodes[number % len(nodes)]) for number in range(6)]
    runs = [timings(lambda c: c.atomic(add(key)), client, 2 * times) for client in rivals]
    taken[CONTENDED] = [seconds for run in await asyncio.gather(*runs) for seconds in run]
    if (await lone.atomic(get(key)))[0]["value"] != len(taken[CONTENDED]):
        raise WrongAnswer("An add was lost or doubled.")
    return {name: median(seconds) for name, seconds in taken.items()}


async def measured(nodes: int, one_way: float, slow: str = "") -> dict[str, float]:
    """Time the requests on a new cluster. `slow` says whether n1 is far, or has a slow disk."""
    with tempfile.TemporaryDirectory(prefix="bench-") as directory:
        async with real_target(Path(directory), nodes, 3, Random(0), None) as target:
            await create_tables(target)
            routes = frozenset(permutations(target.names, 2))
            far = frozenset(route for route in routes if "n1" in route and slow == "far")
            target.impair(
                [
                    Impairment(routes - far, distance_seconds=one_way),
                    Impairment(far, distance_seconds=FAR_SECONDS),
                ]
            )
            if slow == "disk":
                target.set_disk_fault("n1", "slow")
                await Client(target, "n2").put()
            await asyncio.sleep(SETTLE_SECONDS)
            near = target.names if one_way == ONE_WAY_SECONDS else target.names[1:]
            return await median_seconds(target, near, 7 if one_way == ONE_WAY_SECONDS else 41)


@click.command(help=__doc__)
def main() -> None:
    three, five = (asyncio.run(measured(nodes, ONE_WAY_SECONDS)) for nodes in (3, 5))
    usual, far, disk = (asyncio.run(measured(3, NEAR_SECONDS, s)) for s in ("", "far", "disk"))
    header = ("request", "round trips, 3 nodes", "5 nodes", "with a far node", "with a slow disk")
    rows = [
        (
            name,
            *(f"{taken[name] / (2 * ONE_WAY_SECONDS):.1f}" for taken in (three, five)),
            *(f"{taken[name] / usual[name]:.2f}" for taken in (far, disk)),
        )
        for name in three
    ]
    print(markdown(header, rows))


if __name__ == "__main__":
    main()
