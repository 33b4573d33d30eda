import asyncio
import inspect
import json
import secrets
import threading
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import pytest

import quorlite

WRAPPED = (
    quorlite.AsyncDatabase,
    quorlite.AsyncTransaction,
    quorlite.AsyncWatch,
    quorlite.AsyncLease,
    quorlite.AsyncLock,
)


class Awaited:
    """Makes an object of the asyncio API look blocking, so that one test covers both clients."""

    def __init__(self, target, loop):
        self._target, self._loop = target, loop

    def __getattr__(self, name):
        attribute = getattr(self._target, name)
        if not callable(attribute):
            return attribute

        def call(*arguments, **keywords):
            named = {name: unwrapped(each) for name, each in keywords.items()}
            return self._settle(attribute(*map(unwrapped, arguments), **named))

        return call

    def __enter__(self):
        return self.__getattr__("__aenter__")()

    def __exit__(self, *error):
        return self.__getattr__("__aexit__")(*error)

    def _settle(self, result):
        if inspect.isasyncgen(result):
            return iter(lambda: self._settle(anext(result, None)), None)
        if inspect.isawaitable(result):

            async def wait(awaitable=result):
                return await awaitable

            result = asyncio.run_coroutine_threadsafe(wait(), self._loop).result()
        if isinstance(result, WRAPPED):
            return Awaited(result, self._loop)
        return result


def unwrapped(argument):
    return argument._target if isinstance(argument, Awaited) else argument


@pytest.fixture(scope="session")
def connectors():
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    yield {"blocking": quorlite.connect, "asyncio": Awaited(quorlite, loop).connect_async}
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request, connectors):
    connector = connectors[request.param]
    with ExitStack() as clients:
        yield lambda *url, **options: clients.enter_context(connector(*url, **options))


@pytest.fixture
def db(connect, cluster):
    return connect(cluster.url)


@pytest.fixture
def prefix():
    return f"client/{secrets.token_hex(6)}/"


@pytest.fixture
def key(prefix):
    return prefix + "key"


@pytest.fixture
def table(cluster):
    name = f"t_{secrets.token_hex(6)}"
    with quorlite.connect(cluster.url) as db:
        db.sql(f"CREATE TABLE {name} (id INTEGER PRIMARY KEY, v)")
        yield name
        db.sql(f"DROP TABLE {name}")


class Seen(NamedTuple):
    line: str
    idempotency_key: str | None
    body: bytes


class Proxy(ThreadingHTTPServer):
    """Stands in front of one node, and mistreats the requests that a test names."""

    def __init__(self, node_url):
        super().__init__(("127.0.0.1", 0), Relay)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.node_address = node_url.removeprefix("http://")
        self.seen = []
        self.faults = []
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()

    def on(self, text, fault, times=1):
        """Apply `fault(relay)` to the next requests whose method and target contain `text`."""
        self.faults += [(text, fault)] * times

    def lose_answer(self, text, times=1):
        self.on(text, Relay.forward, times)

    def lose_request(self, text, times=1):
        self.on(text, lambda relay: None, times)

    def refuse(self, text, error_type, times=1):
        error = {"code": error_type.code, "message": "Refused.", "retryable": error_type.retryable}
        body = json.dumps({"error": error}).encode()
        self.on(text, lambda relay: relay.answer(error_type.status, body), times)

    def requests(self, text):
        return [request for request in self.seen if text in request.line]

    def close(self):
        self.shutdown()
        self.socket.close()


class Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    content_type = "application/json"

    def relay(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        line = f"{self.command} {self.path}"
        self.server.seen.append(Seen(line, self.headers["Idempotency-Key"], self.body))
        self.close_connection = True  # Unless something is answered.
        for text, fault in self.server.faults:
            if text in line:
                self.server.faults.remove((text, fault))
                fault(self)
                return
        self.answer(*self.forward())

    do_GET = do_PUT = do_POST = do_DELETE = relay

    def forward(self):
        with closing(HTTPConnection(self.server.node_address)) as node:
            node.request(self.command, self.path, self.body or None, dict(self.headers))
            response = node.getresponse()
            self.content_type = response.headers.get("Content-Type", self.content_type)
            return response.status, response.read()

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", self.content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
        self.close_connection = False

    def log_message(self, *_):
        pass


@pytest.fixture
def proxy(cluster):
    with closing(Proxy(cluster.urls["n1"])) as running:
        yield running
