"""Three nodes of Quorlite or of etcd on loopback, each with its default durability."""

import base64
import json
import signal
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from light_http import Refused, post, send, send_all
from measures import Figures, Measure, Row, Trial, WrongAnswer
from processes import free_ports, start_server, wait_until

import quorlite
from quorlite._wire.exchange import NoAnswer, Request

NODES = 3
VALUE_BYTES = 100
VALUE_OPENING = "value of "


def value_of(key: str, label: str) -> str:
    return f"{VALUE_OPENING}{key}, {label} ".ljust(VALUE_BYTES, "x")


class Quorlite:
    # Any answer to a put holds this.
    acknowledgement = '"version"'

    def __init__(self, stack: ExitStack, limits: Mapping[str, float] | None = None) -> None:
        self.cluster = stack.enter_context(quorlite.local_cluster(NODES, limits=limits))
        self.names = list(self.cluster.urls)
        self.ports = [int(url.rpartition(":")[2]) for url in self.cluster.urls.values()]

    @property
    def pids(self) -> list[int]:
        return [self.cluster.pid(name) for name in self.names]

    @property
    def urls(self) -> list[str]:
        return [f"http://127.0.0.1:{port}" for port in self.ports]

    def fastest_node(self) -> int:
        return 0

    def members(self, node: int) -> list[dict[str, Any]]:
        return send(self.ports[node], Request("GET", "/v1/status"))["nodes"]

    def wait_until_whole(self) -> None:
        wait_until(
            lambda: all(member["up"] for node in range(NODES) for member in self.members(node)),
            "the nodes to see one another",
        )

    def wait_until_indexed(self, seconds: float) -> None:
        """Wait for the replicas, which build an index after its statement has ended."""
        request = Request("GET", "/v1/activity")
        wait_until(lambda: not send(self.ports[0], request)["index_builds"], "the indexes", seconds)

    def put(self, key: str, value: str) -> Request:
        return Request("PUT", f"/v1/kv/{key}", json.dumps(value).encode())

    def get(self, key: str) -> Request:
        return Request("GET", f"/v1/kv/{key}")

    def value_in(self, answer: Any) -> Any:
        return answer["value"]

    def on_the_wire(self, text: str) -> str:
        return text

    def load(self, items: Mapping[str, Any]) -> None:
        puts = [{"op": "put", "key": key, "value": value} for key, value in items.items()]
        send_all(self.ports[0], [post("/v1/atomic", {"ops": ops}) for ops in pieces(puts, 1000)])

    def read_all(self, prefix: str, node: int = 0) -> dict[str, Any]:
        with quorlite.connect(self.cluster.urls[self.names[node]]) as db:
            return {item.key: item.value for item in db.scan(prefix)}


class Etcd:
    """Through its JSON gateway. Its gets are linearizable by default, as ours are."""

    acknowledgement = '"revision"'
    OPERATIONS_IN_A_TRANSACTION = 128

    def __init__(self, stack: ExitStack) -> None:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="etcd-")))
        ports = free_ports(2 * NODES)
        urls = [f"http://127.0.0.1:{port}" for port in ports]
        members = ",".join(f"e{node}={peer}" for node, peer in enumerate(urls[NODES:]))
        self.ports = ports[:NODES]
        self.pids = []
        for node, (url, peer) in enumerate(zip(urls[:NODES], urls[NODES:], strict=True)):
            command = [
                *("etcd", f"--name=e{node}", f"--data-dir={directory}/e{node}"),
                *(f"--listen-client-urls={url}", f"--advertise-client-urls={url}"),
                *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
                f"--initial-cluster={members}",
            ]
            self.pids.append(start_server(stack, command, directory / "log", signal.SIGKILL).pid)
        wait_until(self._takes_writes, "etcd to start")

    def _takes_writes(self) -> bool:
        try:
            return all(send(port, self.put("ready", "yes")) for port in self.ports)
        except (NoAnswer, Refused):
            return False

    def fastest_node(self) -> int:
        """The leader."""
        statuses = [send(port, post("/v3/maintenance/status", {})) for port in self.ports]
        return [status["header"]["member_id"] for status in statuses].index(statuses[0]["leader"])

    def put(self, key: str, value: str) -> Request:
        return post("/v3/kv/put", {"key": key.encode(), "value": value.encode()})

    def get(self, key: str) -> Request:
        return post("/v3/kv/range", {"key": key.encode()})

    def value_in(self, answer: Any) -> str:
        return _text(answer["kvs"][0]["value"])

    def on_the_wire(self, text: str) -> str:
        """How a value that begins with this text begins. Base64 takes three bytes at a time."""
        return base64.b64encode(text[: len(text) // 3 * 3].encode()).decode()

    def load(self, items: Mapping[str, Any]) -> None:
        batches = pieces(
            [etcd_put(*item) for item in items.items()], self.OPERATIONS_IN_A_TRANSACTION
        )
        send_all(self.ports[0], [post("/v3/kv/txn", {"success": puts}) for puts in batches])

    def read_all(self, prefix: str, node: int = 0) -> dict[str, Any]:
        bounds = {"key": prefix.encode(), "range_end": prefix.encode() + b"\xff"}
        answer = send(self.ports[node], post("/v3/kv/range", bounds))
        return {_text(item["key"]): _text(item["value"]) for item in answer.get("kvs", ())}


System = Quorlite | Etcd
Workload = Callable[[Any, Trial], Figures]


def etcd_put(key: str, value: object) -> dict[str, Any]:
    """An operation of a transaction. msgspec writes bytes in base64, as the gateway wants them."""
    return {"request_put": {"key": key.encode(), "value": str(value).encode()}}


def pieces(items: Sequence[Any], size: int) -> list[Sequence[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def require_stored(
    system: System, prefix: str, expected: Mapping[str, object], node: int = 0
) -> None:
    stored = system.read_all(prefix, node)
    for key, value in expected.items():
        if str(stored.get(key)) != str(value):
            raise WrongAnswer(f"{key} holds {stored.get(key)!r}, but {value!r} was acknowledged")


def on_fresh(kind: Callable[[ExitStack], Any], workload: Workload, trial: Trial) -> Figures:
    with ExitStack() as stack:
        return workload(kind(stack), trial)


def beside_etcd(
    name: str, rows: Sequence[Row], workload: Workload, programs: Sequence[str] = ()
) -> Measure:
    ours, theirs = (partial(on_fresh, kind, workload) for kind in (Quorlite, Etcd))
    return Measure(name, "etcd", rows, ours, theirs, ("etcd", *programs))


def _text(encoded: str) -> str:
    return base64.b64decode(encoded).decode()
