"""How long a commit takes to reach each of a thousand watchers on one node."""

import asyncio
import time
from collections.abc import Callable
from contextlib import ExitStack
from statistics import median, quantiles

import msgspec
import uvloop
from light_http import connections
from measures import Figures, Measure, Row, Trial, WrongAnswer
from systems import Quorlite

from quorlite._wire.exchange import Request

WATCHERS = 1000
SAME = Row(f"{WATCHERS:,} watchers of one prefix, 10 commits a second, median delay", "ms")
SAME_P99 = Row("the same, p99", "ms")
OWN = Row(f"{WATCHERS:,} watchers of a prefix each, 200 commits a second, median delay", "ms")
OWN_P99 = Row("the same, p99 ", "ms")
DRAIN_SECONDS = 1


class _Watcher(asyncio.Protocol):
    """Notes when each piece came, and leaves the parsing for later."""

    def __init__(self) -> None:
        self.pieces: list[tuple[float, bytes]] = []

    def data_received(self, data: bytes) -> None:
        self.pieces.append((time.perf_counter(), data))

    def arrivals(self) -> list[tuple[int, float]]:
        found, unfinished = [], b""
        for moment, data in self.pieces:
            *lines, unfinished = (unfinished + data).split(b"\n")
            commits = [msgspec.json.decode(line) for line in lines if line.startswith(b"{")]
            found += [(commit["version"], moment) for commit in commits if commit["changes"]]
        return found


async def _delays(
    ports: list[int], prefix_of: Callable[[int], str], rate: int, seconds: int
) -> list[float]:
    """From sending a put to another node, which is before its commit, until a watcher has it."""
    loop, watchers = asyncio.get_running_loop(), []
    with ExitStack() as sockets:
        for number in range(WATCHERS):
            socket, watcher = await loop.create_connection(_Watcher, "127.0.0.1", ports[0])
            sockets.callback(socket.close)
            target = f"/v1/watch?prefix={prefix_of(number)}"
            socket.write(f"GET {target} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n".encode())
            watchers.append(watcher)
        while not all(watcher.pieces for watcher in watchers):
            await asyncio.sleep(0.05)
        sent: dict[str, dict[int, float]] = {}
        async with connections(ports[1:], 1) as [writer]:
            started = loop.time()
            for number in range(rate * seconds):
                await asyncio.sleep(max(0, started + number / rate - loop.time()))
                prefix, moment = prefix_of(number * 7 % WATCHERS), time.perf_counter()
                answer = await writer.send(Request("PUT", f"/v1/kv/{prefix}key", b"%d" % number))
                sent.setdefault(prefix, {})[answer["version"]] = moment
        await asyncio.sleep(DRAIN_SECONDS)
    delays = []
    for number, watcher in enumerate(watchers):
        expected, arrivals = sent.get(prefix_of(number), {}), watcher.arrivals()
        if [version for version, _ in arrivals] != list(expected):
            raise WrongAnswer(f"watcher {number} did not get its commits once and in order")
        delays += [1000 * (moment - expected[version]) for version, moment in arrivals]
    return delays


def watchers(trial: Trial) -> Figures:
    with ExitStack() as stack:
        ports = Quorlite(stack).ports
        same = uvloop.run(_delays(ports, lambda _: "same/", 10, trial.seconds))
        own = uvloop.run(_delays(ports, "own/{}/".format, 200, trial.seconds))
    return {
        SAME: median(same),
        SAME_P99: quantiles(same, n=100)[-1],
        OWN: median(own),
        OWN_P99: quantiles(own, n=100)[-1],
    }


MEASURES = [Measure("watchers", "", [SAME, SAME_P99, OWN, OWN_P99], watchers, None)]
