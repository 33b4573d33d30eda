"""Streamed answers on real sockets: readers that are slow, stop or leave, and nodes that die."""

import json
import time
from contextlib import closing
from http.client import HTTPConnection, IncompleteRead

import pytest
from protected import READ_TOKEN, until

import quorlite

# This is more than the kernel's buffers take.
COUNT = 3000
LARGE = {
    "sql": "WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < ?) "
    "SELECT n, printf('%10000d', n) FROM s",
    "params": [COUNT],
    "stream": True,
}


@pytest.fixture(scope="module")
def node():
    limits = {"stream_bytes": 40_000_000, "transfer_seconds": 5, "idle_transaction_seconds": 2}
    with quorlite.local_cluster(nodes=1, limits=limits) as running:
        yield running


@pytest.fixture
def post(node):
    connections = []

    def send(path="/v1/sql", body=LARGE):
        connections.append(connection := HTTPConnection(node.url.removeprefix("http://")))
        connection.request("POST", path, json.dumps(body))
        return connection, connection.getresponse()

    yield send
    for connection in connections:
        connection.close()


def is_served(post):
    response = post()[1]
    return response.status == 200 and response.read()


@pytest.mark.long
@pytest.mark.parametrize("leaves", [True, False])
def test_a_reader_that_leaves_or_stops_gives_its_space_back(post, leaves):
    connection, response = post()
    assert response.headers["Content-Type"] == "application/x-ndjson"
    assert b"stream_bytes" in post()[1].read()
    if leaves:
        connection.close()
    until(lambda: is_served(post))
    if not leaves:
        with pytest.raises((IncompleteRead, ConnectionError)):
            response.read()


@pytest.mark.long
def test_a_transaction_is_not_idle_while_its_answer_is_read(post):
    _, response = post("/v1/txns", {"ops": [{"op": "sql", **LARGE}]})
    begun, rows = json.loads(response.readline()), 0
    for line in response:
        rows += len(json.loads(line))
        time.sleep(0.03)
    assert rows == COUNT
    assert post(f"/v1/txns/{begun['txn']}/commit", {})[1].status == 200


@pytest.mark.long
def test_the_answer_of_a_node_that_dies_has_no_proper_end(node, post):
    _, response = post()
    node.kill("n1")
    try:
        with pytest.raises((IncompleteRead, ConnectionError)):
            response.read()
    finally:
        node.start("n1")


def test_the_read_only_token_may_stream_over_tls(protected):
    with closing(
        quorlite.connect(protected.url, token=READ_TOKEN, ca_file=protected.ca_file)
    ) as db:
        assert [n for n, _ in db.stream(LARGE["sql"], [100])] == list(range(1, 101))
