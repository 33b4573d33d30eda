"""Simulates worker threads: each job runs whole, at some later moment of virtual time."""

import asyncio
from collections.abc import Callable
from random import Random

from quorlite.protocol.runtime import Result
from quorlite.protocol.supervisor import fulfil

JOB_SECONDS = (0.00005, 0.0005)


class SimulatedWorkers:
    """These workers run jobs on the node's own loop, so that a seed decides their order."""

    def __init__(self, random: Random) -> None:
        self._random = random

    def start(self, job: Callable[[], Result]) -> asyncio.Future[Result]:
        loop = asyncio.get_running_loop()
        outcome: asyncio.Future[Result] = loop.create_future()

        def run() -> None:
            try:
                fulfil(outcome, job())
            except Exception as failure:
                fulfil(outcome, failure)

        loop.call_later(self._random.uniform(*JOB_SECONDS), run)
        return outcome

    def clock(self) -> float:
        return asyncio.get_running_loop().time()
