import asyncio
import os
import subprocess
import sys
from pathlib import Path

from support import Cluster, add, simulated


def trace(seed):
    async def scenario(sim):
        await asyncio.gather(*(sim[n].atomic(add("a", 1), add(n, 1)) for n in sim.names * 3))
        sim.crash("n1")
        await sim.restart("n1")
        await sim.settled()

    with Cluster(nodes=4, seed=seed) as sim:
        sim.run(scenario(sim))
        return sim.network.trace.hexdigest()


def test_one_seed_gives_one_trace_in_any_process():
    here = Path(__file__).parent
    elsewhere = subprocess.check_output(
        [sys.executable, "-c", "from test_simulator import trace; print(trace(1))"],
        env=os.environ | {"PYTHONPATH": f"{here}:{here.parent / 'helpers'}", "PYTHONHASHSEED": "7"},
        text=True,
    )
    assert trace(1) == elsewhere.strip() != trace(2)


@simulated(nodes=1, replicas=1)
async def test_a_crash_loses_what_was_not_synced(sim):
    database = sim.node("n1").database
    database.remember("synced", True)
    synced = []
    database.after_sync(lambda: synced.append(True))
    await sim.until(lambda: synced)
    database.remember("only committed", True)
    database.commit()
    sim.crash("n1")
    await sim.restart("n1")
    database = sim.node("n1").database
    assert (database.recall("synced", bool), database.recall("only committed", bool)) == (
        True,
        None,
    )
