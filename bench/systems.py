"""Three nodes of Quorlite or of etcd on loopback, each with its default durability."""

import base64
import json
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import quorlite

START_SECONDS = 30


@dataclass(frozen=True)
class HttpRequest:
    method: str
    path: str
    body: str = ""

    def send(self, url: str) -> Any:
        request = urllib.request.Request(
            url + self.path, self.body.encode() or None, method=self.method
        )
        with _direct.open(request, timeout=10) as response:
            return json.load(response)


_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class System(Protocol):
    name: str
    urls: list[str]

    def put(self, key: str, value: str) -> HttpRequest: ...

    def get(self, key: str) -> HttpRequest: ...

    def value_in(self, answer: Any) -> str: ...

    def worst_to_lose(self, attempt: int) -> int:
        """Which node to kill."""

    def kill(self, node: int) -> None: ...


class Quorlite:
    name = "Quorlite"

    def __init__(self, stack: ExitStack) -> None:
        self._cluster = stack.enter_context(quorlite.local_cluster(3))
        self.urls = list(self._cluster.urls.values())

    def put(self, key: str, value: str) -> HttpRequest:
        return HttpRequest("PUT", f"/v1/kv/{key}", json.dumps(value))

    def get(self, key: str) -> HttpRequest:
        return HttpRequest("GET", f"/v1/kv/{key}")

    def value_in(self, answer: Any) -> str:
        return str(answer["value"])

    def worst_to_lose(self, attempt: int) -> int:
        return attempt % 3

    def kill(self, node: int) -> None:
        self._cluster.kill(f"n{node + 1}")


def _base64(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def _free_urls(count: int) -> list[str]:
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"http://127.0.0.1:{bound.getsockname()[1]}" for bound in sockets]


class Etcd:
    """Through its JSON gateway. Its gets are linearizable by default, as ours are."""

    name = "etcd"

    def __init__(self, stack: ExitStack) -> None:
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="etcd-"))
        addresses = _free_urls(6)
        self.urls, peers = addresses[:3], addresses[3:]
        members = ",".join(f"e{node}={peer}" for node, peer in enumerate(peers))
        self._processes = []
        for node, (url, peer) in enumerate(zip(self.urls, peers, strict=True)):
            command = [
                *("etcd", f"--name=e{node}", f"--data-dir={directory}/e{node}"),
                *(f"--listen-client-urls={url}", f"--advertise-client-urls={url}"),
                *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
                f"--initial-cluster={members}",
            ]
            self._processes.append(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            stack.callback(self.kill, node)
        deadline = time.monotonic() + START_SECONDS
        for url in self.urls:
            while True:
                try:
                    self.put("ready", "yes").send(url)
                    break
                except OSError:
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(0.1)

    def put(self, key: str, value: str) -> HttpRequest:
        body = json.dumps({"key": _base64(key), "value": _base64(value)})
        return HttpRequest("POST", "/v3/kv/put", body)

    def get(self, key: str) -> HttpRequest:
        return HttpRequest("POST", "/v3/kv/range", json.dumps({"key": _base64(key)}))

    def value_in(self, answer: Any) -> str:
        return base64.b64decode(answer["kvs"][0]["value"]).decode()

    def worst_to_lose(self, attempt: int) -> int:
        statuses = [HttpRequest("POST", "/v3/maintenance/status", "{}").send(u) for u in self.urls]
        return [status["header"]["member_id"] for status in statuses].index(statuses[0]["leader"])

    def kill(self, node: int) -> None:
        self._processes[node].kill()
        self._processes[node].wait()


@contextmanager
def running(kind: type[Quorlite] | type[Etcd]) -> Iterator[System]:
    with ExitStack() as stack:
        yield kind(stack)
