"""Starts other people's servers so that none outlives us, and reads what a process has used."""

import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from signal import Signals

START_SECONDS = 30


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [bound.getsockname()[1] for bound in held]


def start_server(
    stack: ExitStack,
    command: Sequence[str],
    log: Path,
    stop_signal: Signals,
    user: str | None = None,
) -> subprocess.Popen[bytes]:
    """It gets `stop_signal` when the stack closes, or from the kernel if we are killed first."""
    with log.open("ab") as output:
        process = subprocess.Popen(
            ["setpriv", f"--pdeathsig={stop_signal.name}", *command],
            stdout=output,
            stderr=output,
            cwd=log.parent,
            user=user,
        )
    stack.callback(process.wait)
    stack.callback(process.send_signal, stop_signal)
    return process


def wait_until(is_ready: Callable[[], object], goal: str, seconds: float = START_SECONDS) -> None:
    deadline = time.monotonic() + seconds
    while not is_ready():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds} seconds for {goal}.")
        time.sleep(0.02)


def cpu_seconds(pids: Iterable[int]) -> float:
    """User and system time, of all threads and of the children that have been waited for."""
    ticks = 0
    for pid in pids:
        after_name = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        ticks += sum(map(int, after_name[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def side_thread_seconds(pid: int) -> float:
    """The CPU time of all of a process's threads but the first, and far finer than a tick."""
    # This is the id that clock_getcpuclockid(3) gives on Linux.
    whole = time.clock_gettime(~pid << 3 | 2)
    return whole - int(Path(f"/proc/{pid}/task/{pid}/schedstat").read_text().split()[0]) / 1e9


def memory_megabytes(pid: int, peak: bool = False) -> float:
    """What is resident now, or the most that ever was."""
    status = dict(
        line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines()
    )
    return int(status["VmHWM" if peak else "VmRSS"].split()[0]) * 1024 / 1e6


class CpuMeter:
    """Counts from when it is made."""

    def __init__(self, pids: Sequence[int]) -> None:
        self._pids = pids
        self._before = cpu_seconds(pids)

    def seconds(self) -> float:
        return cpu_seconds(self._pids) - self._before

    def microseconds_each(self, operations: int) -> float:
        return self.seconds() / operations * 1e6
