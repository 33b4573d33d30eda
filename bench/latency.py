"""How long one client waits for a put and for a get. etcd's client talks to the leader."""

import random

from closed_loop import repeat_over_http
from light_http import Connection
from measures import Figures, Row, Trial, WrongAnswer
from processes import CpuMeter
from systems import System, beside_etcd, value_of

PUT_MEDIAN = Row("one client's put, median", "ms", at_most=1.3)
PUT_P99 = Row("one client's put, p99", "ms", at_most=1.5)
GET_MEDIAN = Row("one client's get, median", "ms", at_most=1)
GET_P99 = Row("one client's get, p99", "ms", at_most=1)


def latencies(system: System, trial: Trial) -> Figures:
    written: list[str] = []

    async def put(connection: Connection) -> None:
        key = f"key{len(written):07}"
        await connection.send(system.put(key, value_of(key, "new")))
        written.append(key)

    async def get(connection: Connection) -> None:
        key = random.choice(written)
        if system.value_in(await connection.send(system.get(key))) != value_of(key, "new"):
            raise WrongAnswer(f"{key} does not hold what was put")

    ports = [system.ports[system.fastest_node()]]
    figures = {}
    for operation, middle, tail in ((put, PUT_MEDIAN, PUT_P99), (get, GET_MEDIAN, GET_P99)):
        meter = CpuMeter(system.pids)
        timings = repeat_over_http(operation, ports, 1, trial.seconds / 2)
        trial.cpu_microseconds[middle] = meter.microseconds_each(timings.count)
        figures |= {middle: timings.milliseconds(50), tail: timings.milliseconds(99)}
    return figures


MEASURES = [beside_etcd("latency", [PUT_MEDIAN, PUT_P99, GET_MEDIAN, GET_P99], latencies)]
