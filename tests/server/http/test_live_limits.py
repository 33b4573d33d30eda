"""What stalled watchers may cost a node, and its other clients."""

import json
import select
import socket
from contextlib import ExitStack
from http.client import HTTPResponse

import pytest

import quorlite
from probing import address, ask, head, memory_grows_less_than, needs_proc, request
from quorlite.protocol.limits import KIB, MIB

ROOM = 20 * MIB
# Several heartbeats, and far less than the time after which a stalled reader is dropped.
SILENCE_SECONDS = 15


@pytest.fixture
def node():
    limits = {"concurrent_request_bytes": ROOM, "transfer_seconds": 600}
    with quorlite.local_cluster(1, limits=limits) as running:
        yield running


@pytest.fixture
def open_watch(node):
    """A stream that has given its first heartbeat."""
    with ExitStack() as cleanup:

        def start(prefix):
            connection = cleanup.enter_context(socket.socket())
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16 * KIB)
            connection.settimeout(SILENCE_SECONDS)
            connection.connect(address(node))
            connection.sendall(head(f"GET /v1/watch?prefix={prefix}"))
            response = cleanup.enter_context(HTTPResponse(connection))
            response.begin()
            assert json.loads(response.readline())["changes"] == []
            return response

        yield start


def stall(node, streams, mebibytes):
    """Commit so much under `slow/`, and wait until it has begun to reach one of the streams."""
    ops = [{"op": "put", "key": f"slow/{n}", "value": "x" * MIB} for n in range(mebibytes)]
    assert ask(node, request("POST /v1/atomic", json.dumps({"ops": ops}).encode()))[0] == 200
    while readable := select.select(streams, [], [], SILENCE_SECONDS)[0]:
        if any(b"slow/" in stream.read1(KIB) for stream in readable):
            return
    pytest.fail("no watcher was sent the commit")


@needs_proc
def test_waiting_watchers_do_not_each_get_a_copy_of_a_large_commit(node, open_watch):
    streams = [open_watch("slow/") for _ in range(60)]
    with memory_grows_less_than(node, 10 * ROOM):
        stall(node, streams, 8)
        ask(node, request("GET /v1/kv/absent"))


def test_stalled_watchers_leave_room_for_writers(node, open_watch):
    stall(node, [open_watch("slow/") for _ in range(5)], 8)
    assert ask(node, request("PUT /v1/kv/k", b"1"))[0] == 200


@pytest.mark.long
def test_one_stalled_watcher_does_not_silence_the_others(node, open_watch):
    stall(node, [open_watch("slow/")], 12)
    stream = open_watch("fast/")
    version = ask(node, request("PUT /v1/kv/fast/k", b"1"))[1]["version"]
    assert next(line for line in map(json.loads, stream) if line["changes"])["version"] == version
