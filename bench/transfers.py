"""Transfers between accounts. Each balance must end as the acknowledged transfers leave it."""

import base64
import random
from collections.abc import Awaitable, Callable
from functools import partial

from closed_loop import repeat_over_http
from light_http import Connection, Refused, post
from measures import Figures, Measure, Row, Trial
from processes import CpuMeter
from systems import Etcd, Quorlite, System, etcd_put, on_fresh, require_stored

CLIENTS = 32
# No account runs dry, so every transfer writes.
OPENING_BALANCE = 1_000_000

SPREAD = Row("read-then-write transfers, 1,000 accounts", "/s", at_least=1.5)
HOT = Row("read-then-write transfers, 10 accounts", "/s", at_least=2)
HOT_P99 = Row("read-then-write transfers, 10 accounts, p99", "ms", at_most=0.5)
ADDED = Row("one-request transfers, 10 accounts", "/s", at_least=4)

# From each of two accounts, in the order of their keys, to what it gains.
Changes = dict[str, int]
Transfer = Callable[[Connection, Changes], Awaitable[None]]


async def lock_then_write(connection: Connection, changes: Changes) -> None:
    begin = {"ops": [{"op": "get", "key": key, "for_update": True} for key in changes]}
    while True:
        try:
            begun = await connection.send(post("/v1/txns", begin))
            begin["retry_of"] = begun["txn"]
            puts = [
                {"op": "put", "key": item["key"], "value": item["value"] + changes[item["key"]]}
                for item in begun["results"]
            ]
            await connection.send(post(f"/v1/txns/{begun['txn']}/commit", {"ops": puts}))
            return
        except Refused as refusal:
            if not refusal.is_retryable:
                raise


async def add(connection: Connection, changes: Changes) -> None:
    ops = [{"op": "add", "key": key, "by": change, "min": 0} for key, change in changes.items()]
    await connection.send_until_accepted(post("/v1/atomic", {"ops": ops}))


async def compare_and_swap(connection: Connection, changes: Changes) -> None:
    """A failed swap brings the fresh balances with it, so each retry is one request."""
    reads = [{"request_range": {"key": key.encode()}} for key in changes]
    answer = await connection.send(post("/v3/kv/txn", {"success": reads}))
    while True:
        items = [response["response_range"]["kvs"][0] for response in answer["responses"]]
        unchanged = [
            {"key": item["key"], "target": "MOD", "mod_revision": item["mod_revision"]}
            for item in items
        ]
        puts = [
            etcd_put(key, int(base64.b64decode(item["value"])) + change)
            for item, (key, change) in zip(items, changes.items(), strict=True)
        ]
        swap = {"compare": unchanged, "success": puts, "failure": reads}
        answer = await connection.send(post("/v3/kv/txn", swap))
        if answer.get("succeeded"):
            return


def _run(
    transfer: Transfer, accounts: int, rows: list[Row], system: System, trial: Trial
) -> Figures:
    keys = [f"account{number:04}" for number in range(accounts)]
    balances = dict.fromkeys(keys, OPENING_BALANCE)
    system.load(balances)

    async def transfer_at_random(connection: Connection) -> None:
        source, target = random.sample(keys, 2)
        amount = random.randint(1, 10)
        await transfer(connection, dict(sorted([(source, -amount), (target, amount)])))
        balances[source] -= amount
        balances[target] += amount

    meter = CpuMeter(system.pids)
    timings = repeat_over_http(transfer_at_random, system.ports, CLIENTS, trial.seconds)
    trial.cpu_microseconds[rows[0]] = meter.microseconds_each(timings.count)
    require_stored(system, "account", balances)
    return dict(zip(rows, (timings.rate, timings.milliseconds(99)), strict=False))


def _measure(name: str, transfer: Transfer, accounts: int, rows: list[Row]) -> Measure:
    ours = partial(on_fresh, Quorlite, partial(_run, transfer, accounts, rows))
    theirs = partial(on_fresh, Etcd, partial(_run, compare_and_swap, accounts, rows))
    return Measure(name, "etcd", rows, ours, theirs, ["etcd"])


MEASURES = [
    _measure("transfers", lock_then_write, 1000, [SPREAD]),
    _measure("hot-transfers", lock_then_write, 10, [HOT, HOT_P99]),
    _measure("adds", add, 10, [ADDED]),
]
