"""Raw sockets to a test's own cluster, and what its processes show of the strain."""

import json
import os
import re
import socket
import sys
import tomllib
from contextlib import contextmanager
from http.client import HTTPResponse
from pathlib import Path

import pytest

from quorlite.protocol.addresses import split_address
from quorlite.protocol.limits import KIB

# A long run multiplies the generated cases, and starts from other seeds.
EFFORT = int(os.environ.get("QUORLITE_EFFORT", "1"))
# Far more than any answer takes, and less than the node's own patience.
HANG_SECONDS = 30

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
long_running = pytest.mark.timeout(120 * EFFORT)


def seeds(count):
    return range((EFFORT - 1) * count, (2 * EFFORT - 1) * count)


def address(cluster, port="http"):
    config = tomllib.loads((cluster.directory / "cluster.toml").read_text())
    return split_address(config["nodes"]["n1"][port])


def dial(cluster, port="http"):
    return socket.create_connection(address(cluster, port), timeout=HANG_SECONDS)


def head(line, *headers):
    return "\r\n".join([f"{line} HTTP/1.1", "Host: localhost", *headers, "", ""]).encode()


def request(line, body=b"", *headers):
    return head(line, f"Content-Length: {len(body)}", *headers) + body


def answer(connection):
    """The status, and the error's code and message or else the whole body."""
    with HTTPResponse(connection) as response:
        response.begin()
        body = json.loads(response.read())
    return response.status, "{code}: {message}".format(**body["error"]) if "error" in body else body


def ask(cluster, data):
    with dial(cluster) as connection:
        connection.sendall(data)
        return answer(connection)


def call(cluster, method, target, body=None, *headers):
    """Give the whole response, with its body as `text`. A header may be given twice."""
    with dial(cluster) as connection:
        connection.sendall(request(f"{method} {target}", body or b"", *headers))
        with HTTPResponse(connection, method=method) as response:
            response.begin()
            response.text = response.read().decode()
    return response


def until_closed(connection):
    received = b""
    try:
        while data := connection.recv(1024 * KIB):
            received += data
    except ConnectionResetError:
        pass
    return received


def logs(cluster):
    return "".join((cluster.directory / f"{name}.log").read_text() for name in cluster.urls)


def assert_unharmed(cluster):
    assert "Traceback" not in logs(cluster), logs(cluster)
    assert ask(cluster, request("PUT /v1/kv/unharmed", b"1"))[0] == 200


@contextmanager
def memory_grows_less_than(cluster, size):
    process = Path(f"/proc/{cluster.pid('n1')}")

    def peak():
        return int(re.search(r"VmHWM:\s+(\d+)", (process / "status").read_text())[1]) * KIB

    # This sets the peak back to the present size.
    (process / "clear_refs").write_text("5")
    before = peak()
    yield
    assert (grown := peak() - before) < size, f"the node grew by {grown:,} bytes"
