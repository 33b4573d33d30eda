"""pgbench's TPC-B-like transaction, serializable, in one round trip on each side.

There are 10 branches, as in pgbench at scale 10, but each has 1,000 accounts and not 100,000, so
that loading takes a moment. Both sides run the same five statements, and retry until they commit.
"""

import random
import re
import subprocess
import uuid
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from closed_loop import repeat_over_http
from light_http import Connection, post, send
from measures import Figures, Measure, Row, Trial, WrongAnswer
from postgres import Postgres, program
from processes import CpuMeter
from systems import Quorlite, on_fresh

CLIENTS = 16
BRANCHES, TELLERS, ACCOUNTS = 10, 100, 10_000
LARGEST_DELTA = 5000
# A node's first second of SQL runs at half the rate of the later ones.
WARM_UP_SECONDS = 1
RATE = Row("TPC-B-like SQL transactions, 16 clients", "/s", at_least=0.4)
AS_KEYS = Row("the same rows as keys, with no SQL", "/s")


def _numbered(table: str, rows: int, columns: str) -> str:
    numbers = f"SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {rows}"
    insert = f"INSERT INTO {table} SELECT {columns} FROM numbers"
    return f"WITH RECURSIVE numbers (n) AS ({numbers}) {insert}"


SETUP = (
    "CREATE TABLE branches (bid INTEGER PRIMARY KEY, bbalance INTEGER, filler TEXT)",
    "CREATE TABLE tellers (tid INTEGER PRIMARY KEY, bid INTEGER, tbalance INTEGER, filler TEXT)",
    "CREATE TABLE accounts (aid INTEGER PRIMARY KEY, bid INTEGER, abalance INTEGER, filler TEXT)",
    "CREATE TABLE history (tid INTEGER, bid INTEGER, aid INTEGER, delta INTEGER, mtime TIMESTAMP)",
    _numbered("branches", BRANCHES, "n, 0, NULL"),
    _numbered("tellers", TELLERS, f"n, n % {BRANCHES} + 1, 0, NULL"),
    _numbered("accounts", ACCOUNTS, f"n, n % {BRANCHES} + 1, 0, '{' ' * 84}'"),
)
STATEMENTS = (
    "UPDATE accounts SET abalance = abalance + :delta WHERE aid = :aid",
    "SELECT abalance FROM accounts WHERE aid = :aid",
    "UPDATE tellers SET tbalance = tbalance + :delta WHERE tid = :tid",
    "UPDATE branches SET bbalance = bbalance + :delta WHERE bid = :bid",
    "INSERT INTO history VALUES (:tid, :bid, :aid, :delta, CURRENT_TIMESTAMP)",
)
NAMES = {sql: re.findall(r":(\w+)", sql) for sql in STATEMENTS}
RANGES = {
    "aid": (1, ACCOUNTS),
    "tid": (1, TELLERS),
    "bid": (1, BRANCHES),
    "delta": (-LARGEST_DELTA, LARGEST_DELTA),
}
BALANCES = ("aid", "tid", "bid")
TOTALS = """SELECT (SELECT count(*) FROM history), (SELECT sum(delta) FROM history),
    (SELECT sum(abalance) FROM accounts), (SELECT sum(tbalance) FROM tellers),
    (SELECT sum(bbalance) FROM branches)"""

Work = Callable[[Connection], Awaitable[None]]


def _require_balanced(totals: Sequence[int], acknowledged: int) -> None:
    recorded, *sums = totals
    if recorded != acknowledged or len(set(sums)) > 1:
        raise WrongAnswer(f"{acknowledged} acknowledged, {recorded} recorded, sums {sums}")


def _draw() -> dict[str, int]:
    return {name: random.randint(*bounds) for name, bounds in RANGES.items()}


async def transact(connection: Connection) -> None:
    drawn = _draw()
    ops = [
        {"op": "sql", "sql": sql, "params": {name: drawn[name] for name in NAMES[sql]}}
        for sql in STATEMENTS
    ]
    await connection.send_until_accepted(post("/v1/atomic", {"ops": ops}))


async def transact_on_keys(connection: Connection) -> None:
    drawn = _draw()
    ops = [{"op": "add", "key": f"{name}/{drawn[name]}", "by": drawn["delta"]} for name in BALANCES]
    ops.append({"op": "put", "key": f"history/{uuid.uuid4()}", "value": drawn["delta"]})
    await connection.send_until_accepted(post("/v1/atomic", {"ops": ops}))


def _load(row: Row, work: Work, system: Quorlite, trial: Trial) -> tuple[Figures, int]:
    """Give the rate, and how many transactions were acknowledged in all."""
    warm_up = repeat_over_http(work, system.ports, CLIENTS, WARM_UP_SECONDS)
    meter = CpuMeter(system.pids)
    timings = repeat_over_http(work, system.ports, CLIENTS, trial.seconds)
    trial.cpu_microseconds[row] = meter.microseconds_each(timings.count)
    return {row: timings.rate}, warm_up.count + timings.count


def in_one_request(system: Quorlite, trial: Trial) -> Figures:
    for sql in SETUP:
        send(system.ports[0], post("/v1/sql", {"sql": sql}))
    figures, acknowledged = _load(RATE, transact, system, trial)
    totals = send(system.ports[0], post("/v1/sql", {"sql": TOTALS}))["rows"][0]
    _require_balanced(totals, acknowledged)
    return figures


def as_keys(system: Quorlite, trial: Trial) -> Figures:
    """Lock, read and write as many rows, which shows how fast it would be if SQL were free."""
    system.load({f"{name}/{n + 1}": 0 for name in BALANCES for n in range(RANGES[name][1])})
    figures, acknowledged = _load(AS_KEYS, transact_on_keys, system, trial)
    found = [system.read_all(f"{prefix}/").values() for prefix in ("history", *BALANCES)]
    _require_balanced([len(found[0]), *map(sum, found)], acknowledged)
    return figures


def in_one_function(row: Row, postgres: Postgres, trial: Trial) -> Figures:
    steps = [f"{sql} INTO balance" if sql.startswith("SELECT") else sql for sql in STATEMENTS]
    arguments = ", ".join(f"_{name} INTEGER" for name in RANGES)
    function = f"""CREATE FUNCTION transact({arguments}, OUT balance INTEGER) LANGUAGE plpgsql
        AS $$BEGIN {"; ".join(steps).replace(":", "_")}; END$$"""
    postgres.run("; ".join([*SETUP, function, "ANALYZE"]))
    script = trial.directory / "transact.sql"
    lines = [f"\\set {name} random{bounds}" for name, bounds in RANGES.items()]
    lines.append(f"SELECT transact({', '.join(f':{name}' for name in RANGES)});")
    script.write_text("\n".join(lines))
    options = ["--no-vacuum", "--protocol=prepared", "--max-tries=0", f"--file={script}"]
    command = [program("pgbench"), *options, f"--client={CLIENTS}", postgres.address]
    reports = [
        subprocess.check_output([*command, f"--time={seconds}"], text=True)
        for seconds in (WARM_UP_SECONDS, trial.seconds)
    ]
    acknowledged = sum(int(re.findall(r"processed: (\d+)", report)[0]) for report in reports)
    _require_balanced(postgres.numbers(TOTALS), acknowledged)
    return {row: float(re.findall(r"tps = ([\d.]+)", reports[-1])[0])}


MEASURES = [
    Measure(
        name,
        "PostgreSQL",
        [row],
        partial(on_fresh, Quorlite, ours),
        partial(on_fresh, Postgres, partial(in_one_function, row)),
        [program("postgres"), program("pgbench")],
    )
    for name, row, ours in (("tpcb", RATE, in_one_request), ("tpcb-keys", AS_KEYS, as_keys))
]
