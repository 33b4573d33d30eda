"""Counts a process's requests and errors, across every run of its node.

Every request passes through here, so these are plain counters. A scrape gives them their form.
"""

import asyncio
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable
from contextvars import ContextVar

# A bucket holds the requests that took up to its bound. One more holds all the slower ones.
BOUNDS_SECONDS = (
    *(0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0),
)

# A host's tasks inherit its metrics, so the simulator's nodes each find their own.
of_this_host: ContextVar["Metrics"] = ContextVar("metrics")


class Latencies:
    """Counts one route's requests in buckets by how long they took."""

    __slots__ = ("begun", "buckets", "seconds")

    def __init__(self) -> None:
        self.begun = 0
        self.buckets = [0] * (len(BOUNDS_SECONDS) + 1)
        self.seconds = 0.0


class _Timing:
    __slots__ = ("_began", "_clock", "_latencies")

    def __init__(self, latencies: Latencies, clock: Callable[[], float]) -> None:
        self._latencies = latencies
        self._clock = clock
        self._began = clock()

    def __enter__(self) -> None:
        self._latencies.begun += 1

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        seconds, latencies = self._clock() - self._began, self._latencies
        latencies.buckets[bisect_left(BOUNDS_SECONDS, seconds)] += 1
        latencies.seconds += seconds


class Metrics:
    """Holds the latencies of each route, and the count of each error."""

    def __init__(self) -> None:
        self.requests: defaultdict[tuple[str, str], Latencies] = defaultdict(Latencies)
        self.errors: Counter[str] = Counter()
        # A running node puts its runtime's clock here, since uvloop's has whole milliseconds.
        self.clock: Callable[[], float] = lambda: asyncio.get_running_loop().time()
        of_this_host.set(self)

    def request(self, method: str, route: str) -> _Timing:
        return _Timing(self.requests[method, route], self.clock)

    def failed(self, code: str) -> None:
        self.errors[code] += 1
