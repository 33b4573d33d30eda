"""The threads on which a real node runs SQL."""

import asyncio
import os
import sys

from quorlite.server.runtime.machine import Threads


def test_a_job_gives_way_to_the_event_loop_where_threads_have_priorities():
    async def niceness_of_a_job():
        return await Threads(2**30).start(lambda: os.nice(0))

    own = os.nice(0)
    expected = min(own + 5, 19) if sys.platform == "linux" else own
    assert (asyncio.run(niceness_of_a_job()), os.nice(0)) == (expected, own)


def test_jobs_run_where_priority_may_not_be_changed(monkeypatch):
    def refused(_):
        raise PermissionError(1, "Operation not permitted")

    async def job():
        return await Threads(2**30).start(lambda: 1)

    monkeypatch.setattr(os, "nice", refused)
    assert asyncio.run(job()) == 1
