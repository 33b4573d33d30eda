"""Makes a replica's store by itself, with no node around it."""

import asyncio
from random import Random

from quorlite.chaos.sim.disk import SimulatedDisk
from quorlite.nodes.database import Database
from quorlite.nodes.store import Store
from quorlite.protocol.supervisor import Supervisor


def new_store():
    async def build():
        return Store(Database(SimulatedDisk(Random(0)), Supervisor()))

    return asyncio.run(build())
