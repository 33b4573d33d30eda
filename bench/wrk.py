"""Keeps 64 connections busy with wrk: one process of one thread for each node."""

import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from measures import WrongAnswer
from processes import CpuMeter
from systems import System

from quorlite._wire.exchange import Request

CONNECTIONS = 64
SCRIPT = Path(__file__).with_name("requests.lua")


class Load(NamedTuple):
    rate: float
    cpu_microseconds: float
    # At least so many different requests were answered.
    distinct: int


def drive(system: System, requests: Sequence[Request], expected: str, seconds: int) -> Load:
    """Deal the requests round the nodes. Every answer must hold the text `expected`."""
    nodes = len(system.ports)
    shares = [requests[node::nodes] for node in range(nodes)]
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="wrk-")))
        commands = []
        for node, (port, share) in enumerate(zip(system.ports, shares, strict=True)):
            file = directory / str(node)
            listed = (f"{r.method} {r.target} {(r.body or b'').decode()}\n" for r in share)
            file.write_text("".join(listed))
            options = ["-t1", f"-c{len(range(node, CONNECTIONS, nodes))}", f"-d{seconds}s"]
            options += ["--timeout=10s", f"--script={SCRIPT}"]
            commands.append(["wrk", *options, f"http://127.0.0.1:{port}", str(file), expected])
        meter = CpuMeter(system.pids)
        runs = [stack.enter_context(subprocess.Popen(c, stdout=subprocess.PIPE)) for c in commands]
        lines = [run.communicate()[0].splitlines()[-1].split() for run in runs]
    answered, failed, micros = zip(*(map(int, line) for line in lines), strict=True)
    if any(failed) or not any(answered):
        raise WrongAnswer(f"{sum(failed)} requests failed, and {sum(answered)} were answered")
    return Load(
        sum(count / took * 1e6 for count, took in zip(answered, micros, strict=True)),
        meter.microseconds_each(sum(answered)),
        # Any connection may have had a request under way when wrk stopped.
        sum(min(count, len(share)) for count, share in zip(answered, shares, strict=True))
        - CONNECTIONS,
    )
