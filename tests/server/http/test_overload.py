"""A node with too many clients refuses some, keeps its peers and its promises, and recovers."""

import asyncio
import re
import resource
from collections import Counter
from itertools import count

import pytest
import uvloop

import quorlite
from probing import EFFORT, address, assert_unharmed, logs, long_running, request
from quorlite.protocol.limits import Limits

pytestmark = long_running


async def flood(cluster, clients, requests):
    """Every client sends a new key as soon as it has an answer. Gives each key's status."""
    statuses, numbers, target = {}, count(), address(cluster)

    async def write(reader, writer):
        while (number := next(numbers)) < requests:
            writer.write(request(f"PUT /v1/kv/flood/{number}", b"1"))
            head = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(re.search(rb"Length: (\d+)", head)[1]))
            statuses[f"flood/{number}"] = int(head[9:12])
        writer.close()

    connections = [await asyncio.open_connection(*target) for _ in range(clients)]
    await asyncio.gather(*(write(*connection) for connection in connections))
    return statuses


@pytest.mark.long
@pytest.mark.parametrize("allowed", [20, Limits().concurrent_requests] if EFFORT > 1 else [20])
def test_a_flood_of_writers(allowed):
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    clients = min(10 * allowed, Limits().connections - 10, files - 1100 * (allowed > 20))
    if allowed > 20 and clients <= allowed:
        pytest.skip("needs a higher limit on open files")
    limits = {"concurrent_requests": allowed, "idle_transaction_seconds": 3600}
    with (
        quorlite.local_cluster(3, limits=limits) as cluster,
        quorlite.connect(cluster.urls["n1"], discover=False) as db,
    ):
        # The other nodes take these locks away if both ever miss n1's heartbeats.
        with db.transaction() as canary:
            list(canary.scan("canary"))
            try:
                statuses = uvloop.run(flood(cluster, clients, 20 * clients))
            finally:
                print(logs(cluster))
            canary.put("canary", 1)
        counts = Counter(statuses.values())
        assert counts.keys() == {200, 429}
        assert "lost the connection" not in logs(cluster)
        assert_unharmed(cluster)
        cluster.kill("n1")
        with quorlite.connect(cluster.urls["n2"], discover=False) as survivor:
            stored = {item.key for item in survivor.scan("flood/")}
        assert stored == {key for key, status in statuses.items() if status == 200}
