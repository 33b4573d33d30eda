"""Random deferred and locking transactions under faults, replayed in order on one SQLite.

QUORLITE_DEFERRED_SEEDS=200 tries that many histories.
"""

import asyncio
import os
import sqlite3
from collections import Counter
from contextlib import closing
from itertools import permutations
from random import Random
from typing import NamedTuple

import pytest

from quorlite.protocol.errors import (
    OutcomeUnknown,
    QuorliteError,
    RolledBack,
    Unavailable,
    UnknownTransaction,
)
from support import Cluster

SCHEMA = (
    "CREATE TABLE t (id INTEGER PRIMARY KEY, owner INT, v INT)",
    "CREATE INDEX t_owner ON t (owner)",
    "CREATE TABLE u (a INT, b INT, v INT, PRIMARY KEY (a, b))",
)
READS = (
    "SELECT * FROM t WHERE id = {id}",
    "SELECT * FROM t WHERE owner = {owner} ORDER BY id",
    "SELECT * FROM t WHERE id > {id} ORDER BY id LIMIT 1",
    "SELECT owner FROM t WHERE owner > {owner} ORDER BY owner LIMIT 1",
    "SELECT count(*), sum(v) FROM u",
    "SELECT * FROM u WHERE a = {owner} ORDER BY b",
)
WRITES = (
    "REPLACE INTO t VALUES ({id}, {owner}, {value})",
    "UPDATE t SET owner = {owner}, v = {value} WHERE id = {id}",
    "DELETE FROM t WHERE id = {id}",
    "REPLACE INTO u VALUES ({owner}, {id}, {value})",
)


class Committed(NamedTuple):
    version: int
    only_read: bool
    seen: list
    fresh: bool
    began: float
    ended: float


async def outcome_of(sim, random, txn, key):
    """Commit, and ask any node until one knows the version. Give None if it did not commit."""
    via = txn.via
    while True:
        try:
            return (await txn.commit(key=key, via=via))["version"]
        except QuorliteError as error:
            if error.code == "txn_expired" or (via is txn.via and isinstance(error, RolledBack)):
                return None
        await asyncio.sleep(0.1)
        via = sim[random.choice(sim.names)]


async def client(sim, random, name, committed, ends):
    now = asyncio.get_running_loop().time
    for number in range(12):
        statements = [random.choice(READS) for _ in range(random.randint(1, 2))]
        if random.random() < 0.75:
            statements += [
                random.choice(WRITES),
                *random.sample(READS + WRITES, random.randint(0, 1)),
            ]
        began, seen, writes = now(), [], False
        deferred = random.random() < 0.85
        try:
            txn = await sim[random.choice(sim.names)].begin(deferred=deferred)
            for template in statements:
                id_, owner, value = (random.randrange(n) for n in (8, 4, 10**9))
                statement = template.format(id=id_, owner=owner, value=value)
                result = await txn.sql(statement)
                seen.append((statement, result["rows"]))
                writes |= result["changes"] > 0
                await asyncio.sleep(random.random() * 0.05)
            if writes:
                version = await outcome_of(sim, random, txn, f"{name}-{number}")
            else:
                version = (await txn.commit())["version"]
        except (RolledBack, Unavailable, UnknownTransaction, OutcomeUnknown) as error:
            ends[error.code] += 1
            await asyncio.sleep(0.1)
        else:
            if version is not None:
                # One that locks and writes nothing is given just some version that has its reads.
                fresh = writes or (deferred and all(each in READS for each in statements))
                committed.append(Committed(version, not writes, seen, fresh, began, now()))


async def faults(sim, random):
    while True:
        await asyncio.sleep(random.random() * 0.6)
        name, crash = random.choice(sim.names), random.random() < 0.5
        sim.crash(name) if crash else sim.partition(name)
        await asyncio.sleep(random.random())
        sim.start(name) if crash else sim.heal()


async def history(sim, seed):
    await sim["n1"].script(*SCHEMA)
    committed, ends = [], Counter()
    nemesis = asyncio.ensure_future(faults(sim, Random(seed)))
    await asyncio.gather(
        *(client(sim, Random(f"{seed}-{n}"), n, committed, ends) for n in range(4))
    )
    nemesis.cancel()
    return committed, ends


@pytest.mark.long
@pytest.mark.parametrize("seed", range(int(os.environ.get("QUORLITE_DEFERRED_SEEDS", 2))))
def test_committed_transactions_are_strictly_serializable(seed):
    with Cluster(nodes=3 + 2 * (seed % 2), replicas=3, seed=seed) as sim:
        committed, ends = sim.run(history(sim, seed))
    assert committed and ends
    with closing(sqlite3.connect(":memory:")) as model:
        model.executescript(";".join(SCHEMA))
        for txn in sorted(committed, key=lambda txn: (txn.version, txn.only_read)):
            for statement, rows in txn.seen:
                assert list(map(list, model.execute(statement))) == rows, (statement, txn)
    for first, second in permutations(committed, 2):
        if first.ended < second.began and second.fresh:
            assert first.version <= second.version
