"""A watch as a stream, on real sockets."""

import json
import socket
from contextlib import ExitStack, suppress
from http.client import HTTPResponse

import pytest

import quorlite
from probing import address, ask, assert_unharmed, head, request
from quorlite.protocol.limits import KIB


@pytest.fixture(scope="module")
def node():
    limits = {"history_seconds": 0.5, "watchers": 5, "concurrent_requests": 2}
    with quorlite.local_cluster(1, limits=limits) as running:
        yield running
        assert_unharmed(running)


@pytest.fixture
def open_watch():
    with ExitStack() as cleanup:

        def start(cluster, query, *headers):
            connection = cleanup.enter_context(socket.socket())
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16 * KIB)
            connection.settimeout(30)
            connection.connect(address(cluster))
            connection.sendall(head(f"GET /v1/watch?{query}", *headers))
            response = cleanup.enter_context(HTTPResponse(connection))
            response.begin()
            return response

        yield start


def commits(response):
    return (line for line in map(json.loads, response) if line.get("changes") != [])


def test_lines_begin_with_a_heartbeat_and_keep_values_exact(cluster, open_watch):
    stream = open_watch(cluster, "prefix=stream/")
    assert stream.headers["Content-Type"] == "application/x-ndjson"
    start = json.loads(stream.readline())
    assert start["changes"] == []
    with quorlite.connect(cluster.url) as db:
        value = '[1.10,\n 9007199254740993, "a\\nb"]'
        version = db.sql("INSERT INTO kv VALUES ('stream/é', ?)", [value]).version
    assert version > start["version"]
    changes = '[{"key":"stream/é","value":[1.10,9007199254740993,"a\\nb"]}]'
    line = next(line for line in stream if json.loads(line)["changes"])
    assert line.decode() == f'{{"version":{version},"changes":{changes}}}\n'


def test_server_sent_events_resume_from_the_last_one(cluster, open_watch):
    with quorlite.connect(cluster.url) as db:
        first, second = db.put("events/a", 1), db.put("events/a", 2)
    headers = ("Accept: text/event-stream", f"Last-Event-ID: {first}")
    stream = open_watch(cluster, f"prefix=events/&after={first - 1}", *headers)
    assert stream.headers["Content-Type"] == "text/event-stream"
    data = f'{{"version":{second},"changes":[{{"key":"events/a","value":2}}]}}'
    event = [stream.readline().decode() for _ in range(3)]
    assert event == [f"id: {second}\n", f"data: {data}\n", "\n"]


@pytest.mark.parametrize(
    ("query", "status"),
    [("prefix=a&table=t", 400), ("after=-1", 400), (f"after={2**62}", 400), ("table=none", 404)],
)
def test_a_watch_that_cannot_start_gets_a_status(cluster, open_watch, query, status):
    assert open_watch(cluster, query).status == status


@pytest.mark.long
def test_a_slow_reader_has_nothing_queued_and_gets_all_up_to_an_error(node, open_watch):
    stream = open_watch(node, "prefix=slow/")
    with quorlite.connect(node.url) as db:
        versions = [db.put("slow/k", "x" * (256 * KIB)) for _ in range(80)]
        with suppress(quorlite.SnapshotTooOld):
            while True:
                db.get("absent", as_of=versions[-2])
        *given, last = commits(stream)
    assert last["error"]["code"] == "snapshot_too_old"
    assert given
    assert [commit["version"] for commit in given] == versions[: len(given)]
    assert open_watch(node, f"after={versions[0]}").status == 410


def test_watchers_have_a_limit_of_their_own(node, open_watch):
    streams = [open_watch(node, "prefix=many/") for _ in range(6)]
    assert streams[-1].status == 429
    version = ask(node, request("PUT /v1/kv/many/k", b"1"))[1]["version"]
    assert [next(commits(stream))["version"] for stream in streams[:3]] == [version] * 3
