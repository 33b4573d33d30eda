"""How soon a cycle of locks between two coordinators is broken."""

import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from measures import Figures, Measure, Row, Trial, WrongAnswer

import quorlite

CYCLES = 10
MEDIAN = Row("breaking a deadlock, median", "ms")
SLOWEST = Row(f"breaking a deadlock, slowest of {CYCLES}", "ms")
# For the first waiter's request to arrive.
SETTLE_SECONDS = 0.05


def _seconds_to_break(one: quorlite.Database, other: quorlite.Database, cycle: int) -> float:
    """From the request that closes the cycle until both transactions are answered."""
    a, b = f"deadlock{cycle}/a", f"deadlock{cycle}/b"
    with ThreadPoolExecutor() as pool, one.transaction() as older:
        older.put(a, 1)
        younger = other.transaction()
        younger.put(b, 2)
        waiting = pool.submit(older.put, b, 1)
        time.sleep(SETTLE_SECONDS)
        started = time.monotonic()
        try:
            younger.put(a, 2)
        except quorlite.Deadlock:
            waiting.result()
            return time.monotonic() - started
    raise WrongAnswer("the deadlock had no victim")


def deadlocks(_: Trial) -> Figures:
    with (
        quorlite.local_cluster(3) as cluster,
        quorlite.connect(cluster.urls["n1"], discover=False) as one,
        quorlite.connect(cluster.urls["n2"], discover=False) as other,
    ):
        times = [1000 * _seconds_to_break(one, other, cycle) for cycle in range(CYCLES)]
    return {MEDIAN: median(times), SLOWEST: max(times)}


MEASURES = [Measure("deadlocks", "", [MEDIAN, SLOWEST], deadlocks, None)]
