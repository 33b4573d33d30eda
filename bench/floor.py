"""The floor under Quorlite's puts and gets: three skeleton nodes, under the same load as etcd."""

import signal
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import latency
import point_rates
from light_http import send, send_all
from measures import Figures, Measure, Row, Trial
from processes import free_ports, start_server, wait_until
from systems import NODES, Etcd, Quorlite, System, on_fresh

from quorlite._wire.exchange import NoAnswer

NODE_SCRIPT = str(Path(__file__).with_name("skeleton_node.py"))
ROWS = {
    point_rates.PUTS: Row("a skeleton's puts", "/s"),
    point_rates.GETS: Row("a skeleton's gets", "/s"),
    latency.PUT_MEDIAN: Row("a skeleton's put for one client, median", "ms"),
}


class Skeleton(Quorlite):
    """Takes the same puts and gets as Quorlite does."""

    def __init__(self, stack: ExitStack) -> None:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="skeleton-")))
        ports = free_ports(2 * NODES)
        self.ports, peers = ports[:NODES], ports[NODES:]
        self._pids, self._keys = [], []
        for node, port in enumerate(self.ports):
            arguments = map(str, [f"{node}.db", port, *peers[node:], *peers[:node]])
            command = [sys.executable, NODE_SCRIPT, *arguments]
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


def key_requests(system: System, trial: Trial) -> Figures:
    loads = (point_rates.puts, point_rates.gets, latency.latencies)
    figures = {row: figure for load in loads for row, figure in load(system, trial).items()}
    trial.cpu_microseconds.update({own: trial.cpu_microseconds[row] for row, own in ROWS.items()})
    return {own: figures[row] for row, own in ROWS.items()}


MEASURES = [
    Measure(
        "floor",
        "etcd",
        list(ROWS.values()),
        partial(on_fresh, Skeleton, key_requests),
        partial(on_fresh, Etcd, key_requests),
        ["etcd", "wrk"],
    )
]
