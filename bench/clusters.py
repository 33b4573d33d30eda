"""Five nodes with three replicas, real or simulated, that take statements in turn."""

import http.client
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import cycle
from typing import Any
from urllib.parse import urlsplit

import click
from twins import Send, Twins, encoded

import quorlite
from quorlite.chaos.simulation import Simulation
from quorlite.protocol.errors import ERRORS_BY_CODE, QuorliteError

NODES = 5
REPLICAS = 3

simulator_option: Callable[[Any], Any] = click.option(
    "--simulator", is_flag=True, help="Run the nodes in the simulator, and not as processes."
)


@contextmanager
def cluster_and_sqlite(simulator: bool) -> Iterator[Twins]:
    with _simulated() if simulator else _real() as send, closing(Twins(send)) as twins:
        yield twins


@contextmanager
def _simulated() -> Iterator[Send]:
    with Simulation(NODES, REPLICAS) as sim:
        turns = cycle(sim.names)
        yield lambda body: sim.run(sim.request(next(turns), "POST", "/v1/sql", encoded(body)))


@contextmanager
def _real() -> Iterator[Send]:
    with quorlite.local_cluster(NODES, replicas=REPLICAS) as cluster, ExitStack() as stack:
        hosts = [urlsplit(url).netloc for url in cluster.urls.values()]
        turns = cycle([stack.enter_context(closing(http.client.HTTPConnection(h))) for h in hosts])

        def send(body: dict[str, Any]) -> Any:
            connection = next(turns)
            connection.request("POST", "/v1/sql", encoded(body))
            answer = json.load(connection.getresponse())
            if "error" in answer:
                error = answer["error"]
                raise ERRORS_BY_CODE.get(error["code"], QuorliteError)(error["message"])
            return answer

        yield send
