"""The floor under Quorlite's figures: three skeleton nodes, under the same loads and checks."""

import signal
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from light_http import send, send_all
from measures import Measure, Side
from processes import free_ports, start_server, wait_until
from systems import NODES, Quorlite, on_fresh

from quorlite._wire.exchange import NoAnswer

NODE_SCRIPT = str(Path(__file__).with_name("skeleton") / "node.py")
# The comparisons that the skeleton can run.
FLOORS = (
    *("puts", "gets", "latency", "transfers", "hot-transfers", "client"),
    *("tpcb", "tpcc", "import"),
)


class Skeleton(Quorlite):
    """Takes the same requests as Quorlite does."""

    def __init__(self, stack: ExitStack) -> None:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="skeleton-")))
        ports = free_ports(2 * NODES)
        self.ports, self._pids, self._keys = ports[::2], [], []
        for node in range(NODES):
            command = [sys.executable, NODE_SCRIPT, *map(str, [f"{node}.db", node, *ports])]
            self._pids.append(start_server(stack, command, directory / "log", signal.SIGKILL).pid)
        wait_until(self._takes_writes, "the skeleton to start")

    @property
    def pids(self) -> list[int]:
        return self._pids

    def _takes_writes(self) -> bool:
        try:
            return all(send(port, self.put("ready", "yes")) for port in self.ports)
        except NoAnswer:
            return False

    def load(self, items: Mapping[str, Any]) -> None:
        self._keys = list(items)
        send_all(self.ports[0], [self.put(*item) for item in items.items()], at_once=64)

    def read_all(self, prefix: str, node: int = 0) -> dict[str, Any]:
        answers = send_all(self.ports[node], list(map(self.get, self._keys)), at_once=64)
        return dict(zip(self._keys, map(self.value_in, answers), strict=True))


def floor_of(measure: Measure) -> Side | None:
    """Give the side that runs a comparison's load on the skeleton, in place of Quorlite."""
    if measure.name not in FLOORS:
        return None
    _, load = measure.ours.args
    return partial(on_fresh, Skeleton, load)
