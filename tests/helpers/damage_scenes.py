"""What the simulated tests of damage share."""

import asyncio

from spoiling import zero_leaf_with

from quorlite.protocol.catalog import SCHEMA
from quorlite.protocol.errors import DataLost
from quorlite.protocol.items import Span
from quorlite.query.schema.model import Schema
from support import put

KEYS = [f"k{number:03}" for number in range(120)]
ROW_OF_K007 = zero_leaf_with("rows_1", b"value of k007")
HUNDRED_ROWS = (
    "WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 100) "
    "INSERT INTO t SELECT i, printf('%200d', i) FROM n"
)


def value_of(key):
    return f"{'.' * 100} value of {key}"


async def fill(sim):
    await sim["n1"].atomic(*(put(key, value_of(key)) for key in KEYS))
    await asyncio.sleep(2)


async def spoil(sim, damage, *names):
    """Stop these nodes, damage their files, and start them."""
    sim.crash(*names)
    for name in names:
        sim.disks[name].damage(damage)
    sim.start(*names)
    await asyncio.sleep(0.1)


async def status(sim, name="n1"):
    return await sim.request(name, "GET", "/v1/status")


async def outcomes(via, keys=KEYS):
    """The keys that are refused as lost. Every other has its value."""
    lost = []
    for key in keys:
        try:
            assert await via.get(key) == value_of(key)
        except DataLost:
            lost.append(key)
    return lost


def relations_of(sim):
    definitions = (
        c.row.values[1] for c in sim.node("n1").replica.store.scan(Span(SCHEMA.id), False, None)
    )
    return Schema.decode(next(definitions)).relations


def table_id(sim, name):
    return relations_of(sim)[name].table.id


async def accept_loss(sim):
    return await sim.request("n1", "POST", "/v1/verify/accept-loss")
