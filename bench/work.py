"""Counts the work that three nodes do for each request, which the machine's noise hardly changes.

\b
    uv run python bench/work.py [NAME...]           # Python calls and SQLite statements
    apt-get install strace valgrind
    uv run python bench/work.py --all [NAME...]     # and system calls and instructions

Calls, statements and instructions are counted in the simulator, which has no HTTP, sockets or
files. Calls are of the nodes' own functions and the libraries', and resuming a coroutine is one.
Instructions include the simulator's and the clients'. System calls are those of real nodes.
Sixteen clients share the requests, except that TPC-C has one, and all counts include the nodes'
background work.
"""

import asyncio
import cProfile
import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, Protocol
from unittest.mock import patch

import apsw
import click
import tpcb
import tpcc
import transfers
import uvloop
from light_http import Connection, connections, post
from processes import wait_until
from results import markdown, rounded
from systems import Quorlite, value_of

import quorlite
from quorlite._transport.blocking import BlockingTransport
from quorlite._wire.exchange import Answer, Request
from quorlite.chaos.sim.disk import SimulatedDisk
from quorlite.chaos.simulation import Simulation

CLIENTS, KEYS = 16, 1000
SYNC_SECONDS = 0.001
# So many requests are counted, after half as many to fill the caches.
REQUESTS = {"put": 1600, "get": 1600, "transfer": 800, "tpcb": 400, "tpcc": 100}
# The simulator's event loop is in Python, and a real node's is not.
NOT_THE_NODES = re.compile(r"/(bench|chaos|json|unittest)/|/(random|events|base_events)\.py")
CLIENT = re.compile(r"^/(client|dbapi|_[a-z]+)/")

Operation = Callable[[Connection], Awaitable[object]]


class Nodes(Protocol):
    urls: list[str]

    def repeat(self, operation: Operation, times: int) -> None: ...


async def _shared(operation: Operation, clients: Sequence[Connection], times: int) -> None:
    turns = iter(range(times))

    async def keep_busy(client: Connection) -> None:
        for _ in turns:
            await operation(client)

    await asyncio.gather(*map(keep_busy, clients))


class RealNodes:
    def __init__(self, stack: ExitStack) -> None:
        self.system = Quorlite(stack)
        self.urls = list(self.system.cluster.urls.values())

    def repeat(self, operation: Operation, times: int) -> None:
        async def main() -> None:
            async with connections(self.system.ports, CLIENTS) as clients:
                await _shared(operation, clients, times)

        uvloop.run(main())


class SimulatedConnection(Connection):
    def __init__(self, sim: Simulation, node: str) -> None:
        self._sim, self._node = sim, node

    async def send(self, request: Request) -> Any:
        method, target, body, key = request[:4]
        return await self._sim.request(self._node, method, target, body or b"", key)


class SimulatedNodes:
    """The blocking client is led to these too, and their disks keep no images."""

    def __init__(self, stack: ExitStack) -> None:
        def sync(_: SimulatedDisk, done: Callable[[None], None]) -> None:
            asyncio.get_running_loop().call_later(SYNC_SECONDS, done, None)

        stack.enter_context(patch.object(SimulatedDisk, "sync", sync))
        stack.enter_context(patch.object(BlockingTransport, "exchange", self._exchange))
        self._sim = stack.enter_context(Simulation())
        self.urls = [f"http://{name}:1" for name in self._sim.names]

    def repeat(self, operation: Operation, times: int) -> None:
        names = self._sim.names
        clients = [SimulatedConnection(self._sim, names[n % len(names)]) for n in range(CLIENTS)]
        self._sim.run(_shared(operation, clients, times))

    @contextmanager
    def _exchange(self, url: str, request: Request, _: float) -> Iterator[Any]:
        client = SimulatedConnection(self._sim, self._sim.names[self.urls.index(url)])

        async def wait(_: float) -> Answer:
            return Answer(200, json.dumps(self._sim.run(client.send(request))).encode())

        yield wait


def _key(number: int | None = None) -> str:
    return f"key{random.randrange(KEYS) if number is None else number:04}"


async def put(client: Connection) -> None:
    key = _key()
    await client.send(Request("PUT", f"/v1/kv/{key}", json.dumps(value_of(key, "")).encode()))


async def get(client: Connection) -> None:
    await client.send(Request("GET", f"/v1/kv/{_key()}"))


async def transfer(client: Connection) -> None:
    source, target = map(_key, sorted(random.sample(range(KEYS), 2)))
    await transfers.lock_then_write(client, {source: -1, target: 1})


def warmed_up(name: str, nodes: Nodes, stack: ExitStack) -> Callable[[], None]:
    """Load a workload's data, and return the function that makes the requests to be counted."""
    random.seed(0)
    if name == "tpcc":
        driver = tpcc.dbapi_driver(nodes.urls)
        connection = stack.enter_context(closing(driver.connect(0)))
        tpcc.create_tables(driver, connection)

        def repeat(times: int) -> None:
            for _ in range(times):
                tpcc.transact(driver, connection)
    else:
        operation = {"put": put, "get": get, "transfer": transfer, "tpcb": tpcb.transact}[name]
        puts = [{"op": "put", "key": _key(number), "value": 0} for number in range(KEYS)]
        statements = [post("/v1/sql", {"sql": sql}) for sql in tpcb.SETUP]
        for request in statements if name == "tpcb" else [post("/v1/atomic", {"ops": puts})]:
            nodes.repeat(lambda client, request=request: client.send(request), 1)

        def repeat(times: int) -> None:
            nodes.repeat(operation, times)

    repeat(REQUESTS[name] // 2)
    # The same requests are drawn however many numbers the nodes and the client have used.
    random.seed(1)
    return lambda: repeat(REQUESTS[name])


def calls_and_statements(name: str, listed: int) -> tuple[int, int, int]:
    """Count the nodes' calls, the Python client's calls, and SQLite's statements."""
    statements: Counter[str] = Counter()

    def note(event: dict[str, Any]) -> None:
        statements[event["sql"][:100]] += not event["trigger"]

    def trace(connection: apsw.Connection) -> None:
        connection.trace_v2(apsw.SQLITE_TRACE_STMT, note, id=__name__)

    with ExitStack() as stack, patch.object(apsw, "connection_hooks", [trace]):
        work = warmed_up(name, SimulatedNodes(stack), stack)
        statements.clear()
        with cProfile.Profile(builtins=False) as profile:
            work()
        counted = statements.copy()
    root = os.path.commonpath([quorlite.chaos.__path__[0], quorlite.protocol.__path__[0]])
    calls: Counter[str] = Counter()
    for entry in profile.getstats():
        if not NOT_THE_NODES.search(file := entry.code.co_filename):
            calls[f"{file.removeprefix(root)} {entry.code.co_qualname}"] += entry.callcount
    for what, count in (*calls.most_common(listed), *counted.most_common(listed)):
        print(f"{count / REQUESTS[name]:8.2f} {' '.join(what.split())}", file=sys.stderr)
    in_client = sum(count for function, count in calls.items() if CLIENT.search(function))
    return calls.total() - in_client, in_client, counted.total()


def system_calls(name: str) -> int:
    with ExitStack() as stack, tempfile.NamedTemporaryFile("r") as summary:
        nodes = RealNodes(stack)
        work, pids = warmed_up(name, nodes, stack), nodes.system.pids
        command = ["strace", "-cfq", "-U", "calls", "-o", summary.name]
        with subprocess.Popen([*command, *(f"-p{pid}" for pid in pids)]) as strace:
            try:
                wait_until(lambda: all(map(_is_traced, pids)), "strace to attach")
                work()
            finally:
                strace.send_signal(signal.SIGINT)
        return int(re.findall(r"(\d+) total", summary.read())[0])


def _is_traced(pid: int) -> bool:
    return "TracerPid:\t0\n" not in Path(f"/proc/{pid}/status").read_text()


def instructions(name: str) -> int:
    """Run this script again under callgrind, which counts only from when it is told to."""
    with tempfile.NamedTemporaryFile("r") as counts:
        options = ["--tool=callgrind", "--instr-atstart=no", f"--callgrind-out-file={counts.name}"]
        command = ["valgrind", "-q", *options, sys.executable, __file__, "--in-callgrind", name]
        subprocess.run(command, check=True, env=os.environ | {"PYTHONHASHSEED": "0"})
        return int(re.findall(r"^totals: (\d+)", counts.read(), re.MULTILINE)[0])


def _run_in_callgrind(name: str) -> None:
    def instrument(state: str) -> None:
        command = ["callgrind_control", f"--instr={state}", str(os.getpid())]
        subprocess.run(command, check=True, capture_output=True)

    with ExitStack() as stack:
        work = warmed_up(name, SimulatedNodes(stack), stack)
        instrument("on")
        work()
        instrument("off")


@click.command(help=__doc__, epilog=f"The names: {', '.join(REQUESTS)}.")
@click.argument("names", nargs=-1, type=click.Choice(list(REQUESTS)), metavar="[NAME]...")
@click.option("--all", "everything", is_flag=True, help="Use strace and valgrind too.")
@click.option("--list", "listed", default=0, help="List so many of the commonest calls and SQL.")
@click.option("--in-callgrind", is_flag=True, hidden=True)
def main(names: tuple[str, ...], everything: bool, listed: int, in_callgrind: bool) -> None:
    if in_callgrind:
        _run_in_callgrind(*names)
        return
    header = ["for each", "Python calls", "in the client", "SQLite statements"]
    header += ["system calls", "thousand instructions"] * everything
    rows = []
    for name in names or REQUESTS:
        counts = [*calls_and_statements(name, listed)]
        if everything:
            counts += [system_calls(name), instructions(name) / 1000]
        rows.append([name, *(rounded(count / REQUESTS[name]) if count else "" for count in counts)])
    print(markdown(header, rows))


if __name__ == "__main__":
    main()
