"""Status advises removing a dead node exactly when the cluster would do it."""

import asyncio

import pytest

from quorlite.protocol.errors import BadRequest
from support import Cluster


@pytest.mark.parametrize(
    ("nodes", "dead", "only_copy", "advice"),
    [
        (3, ["n3"], False, "first add a node with `quorlite node --join`."),
        (4, ["n3"], False, "or `quorlite cluster remove n3`."),
        (4, ["n3"], True, "is down. Start it."),
        (5, ["n2", "n3"], False, "is down. Start it."),
    ],
)
def test_the_advice_for_a_dead_node_can_be_followed(nodes, dead, only_copy, advice):
    async def scenario(sim):
        if only_copy:
            await sim["n1"].sql("CREATE TABLE t (a) WITH (nodes = 'n3', replicas = 1)")
        await asyncio.sleep(1)
        sim.crash(*dead)
        await asyncio.sleep(1)
        problems = (await sim["n1"].request("GET", "/v1/status"))["problems"]
        [said] = [problem for problem in problems if problem.startswith("n3 is down")]
        assert said.endswith(advice)
        removal = sim.request("n1", "POST", "/v1/cluster/remove", b'{"node": "n3"}')
        if "cluster remove" in said:
            await removal
        else:
            with pytest.raises(BadRequest):
                await removal

    with Cluster(nodes=nodes, shards=8) as sim:
        sim.run(scenario(sim))
