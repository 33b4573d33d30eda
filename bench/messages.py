"""Counts, in the simulator, the messages between nodes that a transaction costs as a cluster grows.

Clients are spread evenly over the nodes. A node handles a message if it sends or receives it; what
it says to itself is not counted. Background traffic is counted first, on the idle cluster.
Repair is then put off, so that all but the heartbeats belongs to the transactions.
"""

import asyncio
import json
from collections import Counter
from collections.abc import Callable, Collection, Coroutine
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import click
from measures import WrongAnswer
from results import markdown, rounded

from quorlite.chaos.simulation import Simulation
from quorlite.protocol import limits, messages

TO_COUNCIL = (messages.ReadClock, messages.RaiseClock, messages.Promise, messages.Accept)
FROM_COUNCIL = (messages.Clock, messages.Promised, messages.Done)
# For the applies that follow the last answer.
DRAIN_SECONDS = 0.02
PUT_OFF_SECONDS = 3600
SETTLE_SECONDS, IDLE_SECONDS = 3, 2


@dataclass
class Traffic:
    heartbeats: int = 0
    bytes_sent: int = 0
    # By node, heartbeats apart.
    handled: Counter[str] = field(default_factory=Counter)
    handled_as_council: Counter[str] = field(default_factory=Counter)

    def count(self, source: str, target: str, message: messages.Message) -> bool:
        """As a hold on the network that never catches anything."""
        if isinstance(message, messages.Heartbeat):
            self.heartbeats += 1
        else:
            self.handled.update((source, target))
            if isinstance(message, TO_COUNCIL + FROM_COUNCIL):
                self.handled_as_council[target if isinstance(message, TO_COUNCIL) else source] += 1
        return False


def watch(sim: Simulation, scenario: Coroutine[Any, Any, None]) -> Traffic:
    traffic, before = Traffic(), sim.network.bytes_sent
    hold = sim.network.hold(traffic.count)
    sim.run(scenario)
    sim.network.release(hold)
    traffic.bytes_sent = sim.network.bytes_sent - before
    return traffic


def watch_idle(sim: Simulation) -> Traffic:
    sim.run(asyncio.sleep(SETTLE_SECONDS))
    return watch(sim, asyncio.sleep(IDLE_SECONDS))


async def put(sim: Simulation, node: str, key: str) -> None:
    await sim.request(node, "PUT", f"/v1/kv/{key}", b"1")


async def get(sim: Simulation, node: str, key: str) -> None:
    if (await sim.request(node, "GET", f"/v1/kv/{key}"))["value"] != 1:
        raise WrongAnswer(f"{key} does not hold what was put")


async def transfer(sim: Simulation, node: str, key: str) -> None:
    ops = [{"op": "add", "key": key, "by": -1}, {"op": "add", "key": f"{key}-payee", "by": 1}]
    answer = await sim.request(node, "POST", "/v1/atomic", json.dumps({"ops": ops}).encode())
    if answer["results"] != [{"value": 0}, {"value": 1}]:
        raise WrongAnswer(f"a transfer from {key} gave {answer}")


Work = Callable[[Simulation, str, str], Coroutine[Any, Any, None]]
# Each uses the keys that the one before it left.
WORKS: tuple[Work, ...] = (put, get, transfer)


async def perform(sim: Simulation, work: Work, clients: int, transactions: int) -> None:
    async def client(first: int) -> None:
        for number in range(first, transactions, clients):
            await work(sim, sim.names[number % len(sim.names)], f"{clients}-{number}")

    await asyncio.gather(*map(client, range(clients)))
    await asyncio.sleep(DRAIN_SECONDS)


def cells(traffic: Traffic, transactions: int) -> list[str]:
    handled, busiest = traffic.handled.total(), max(traffic.handled.values())
    council = max(traffic.handled_as_council.values(), default=0)
    other = handled - traffic.handled_as_council.total()
    return [
        rounded(handled / 2 / transactions),
        rounded(busiest / transactions),
        f"{busiest / handled:.0%}",
        f"{council / transactions:.2f}",
        # The other work is divided among the nodes, and a council member's is not.
        f"{other / council:.0f} nodes" if council else "never",
    ]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--nodes", "sizes", type=click.IntRange(3), multiple=True, default=(3, 9, 27, 81))
@click.option("--clients", type=click.IntRange(1), default=16, help="On each node, when busy.")
@click.option("--each", type=click.IntRange(1), default=4, help="Transactions of a busy client.")
def main(sizes: Collection[int], clients: int, each: int) -> None:
    rows: dict[tuple[int, bool, int], list[str]] = {}
    background = []
    for nodes in sizes:
        with Simulation(nodes) as sim, ExitStack() as stack:
            idle = watch_idle(sim)
            sent = idle.heartbeats + idle.handled.total() / 2
            counts = (sent, idle.heartbeats, 2 * sent / nodes, idle.bytes_sent / 1000)
            background.append([str(nodes), *(rounded(count / IDLE_SECONDS) for count in counts)])
            stack.enter_context(patch.object(limits, "REPAIR_SECONDS", PUT_OFF_SECONDS))
            if watch_idle(sim).handled:
                raise WrongAnswer("background traffic goes on, and would be counted")
            # One client shows the protocol's own cost, and many show what batching saves.
            for at_once, transactions in (
                (1, 27 * each),
                (nodes * clients, nodes * clients * each),
            ):
                for place, work in enumerate(WORKS):
                    traffic = watch(sim, perform(sim, work, at_once, transactions))
                    names = [work.__name__, str(at_once), str(nodes)]
                    rows[place, at_once > 1, nodes] = names + cells(traffic, transactions)
    header = ["each", "clients", "nodes", "messages", "handled by the busiest node", "its share"]
    header += ["as a council member", "which is half its work at"]
    print(markdown(header, [rows[key] for key in sorted(rows)]), end="\n\n")
    print(
        markdown(
            ("idle nodes", "messages a second", "of them heartbeats", "handled by a node", "kB"),
            background,
        )
    )


if __name__ == "__main__":
    main()
