"""Input past a limit is refused, and neither it nor a stalled client costs much memory."""

import json
import resource
import select
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

import pytest

import quorlite
from probing import (
    HANG_SECONDS,
    answer,
    ask,
    assert_unharmed,
    dial,
    head,
    memory_grows_less_than,
    needs_proc,
    request,
    until_closed,
)
from quorlite.protocol.limits import KIB, MIB

pytestmark = needs_proc

REQUEST_BYTES = 4 * MIB
CONNECTIONS = 400
LIMITS = {
    "request_bytes": REQUEST_BYTES,
    "concurrent_request_bytes": 2 * REQUEST_BYTES,
    "value_bytes": 2 * MIB,
    "result_bytes": 4 * MIB,
    "transaction_rows": 1000,
    "transaction_bytes": 3 * MIB,
    "transaction_scans": 10,
    "connections": CONNECTIONS,
}


@pytest.fixture(scope="module")
def strict_cluster():
    with quorlite.local_cluster(1, limits=LIMITS) as running:
        yield running


@pytest.fixture
def cluster(strict_cluster):
    with memory_grows_less_than(strict_cluster, 80 * MIB):
        yield strict_cluster
    assert_unharmed(strict_cluster)


def many(part, size=REQUEST_BYTES - KIB):
    return b",".join([part] * (size // (len(part) + 1)))


def ops(*parts):
    return "POST /v1/atomic", b'{"ops":[%s]}' % b",".join(parts)


def sql(text, params=b"null"):
    return "POST /v1/sql", b'{"sql":"%s","params":%s}' % (text, params)


def put(number, size=1):
    return json.dumps({"op": "put", "key": str(number), "value": "x" * size}).encode()


def fields():
    return b",".join(b'"%x":1' % number for number in range(REQUEST_BYTES // 11))


EXCESSES = {
    "key": (lambda: ops(b'{"op":"get","key":"%s"}' % (b"k" * 3 * MIB)), "key_bytes"),
    "value": (lambda: ("PUT /v1/kv/k", b"[%s]" % many(b"[]")), "value_bytes"),
    "depth": (lambda: ("PUT /v1/kv/k", b"[" * REQUEST_BYTES), "json_depth"),
    "operations": (lambda: ops(many(b'{"op":"scan"}')), "transaction_rows"),
    "operations that are not": (lambda: ops(many(b"1")), "Expected `object`"),
    "rows": (lambda: ops(*map(put, range(1001))), "transaction_rows"),
    "bytes": (lambda: ops(*(put(n, MIB + KIB) for n in range(3))), "transaction_bytes"),
    "scans": (
        lambda: ops(*(b'{"op":"delete_range","prefix":"%d/"}' % n for n in range(11))),
        "transaction_scans",
    ),
    "fields": (lambda: ("POST /v1/atomic", b"{%s}" % fields()), "unknown field"),
    "an operation's fields": (lambda: ops(b'{"op":"get",%s}' % fields()), "unknown field"),
    "options": (lambda: ("GET /v1/kv?" + "&".join(map(str, range(9000))), b""), "more options"),
    "parameters": (lambda: sql(b"SELECT ?", b"[%s]" % many(b"[]")), "`params` may have"),
    "parentheses": (lambda: sql(b"SELECT " + b"(" * 3 * MIB), "too_large"),
    "result": (lambda: sql(b"SELECT zeroblob(900000000)"), "result_bytes"),
}


@pytest.mark.parametrize("excess", EXCESSES)
def test_a_request_past_a_limit(cluster, excess):
    make, named = EXCESSES[excess]
    status, error = ask(cluster, request(*make()))
    assert status in (400, 413)
    assert named in error


def test_commas_in_text_are_not_counted_as_parameters(cluster):
    text = '",[{\\' * 400_000
    line, body = sql(b"SELECT length(?)", json.dumps([text]).encode())
    assert ask(cluster, request(line, body))[1]["rows"] == [[len(text)]]


def test_a_declared_length_is_refused_before_the_body_is_sent(cluster):
    assert "request_bytes" in ask(cluster, head("PUT /v1/kv/k", f"Content-Length: {2**60}"))[1]


def test_an_endless_chunked_body(cluster):
    with dial(cluster) as connection:
        connection.sendall(head("PUT /v1/kv/k", "Transfer-Encoding: chunked"))
        for _ in range(200):
            connection.sendall(b"%x\r\n%s\r\n" % (MIB, b" " * MIB))
        assert "(request_bytes)" in answer(connection)[1]


def crowd(stack, cluster, count, data):
    connections = [stack.enter_context(dial(cluster)) for _ in range(count)]
    for connection in connections:
        with suppress(ConnectionError):
            connection.sendall(data)
    return connections


def answered(connections):
    return select.select(connections, [], [], HANG_SECONDS)[0]


def test_bodies_that_stall(cluster):
    with ExitStack() as stack:
        stalled = crowd(stack, cluster, 40, request("PUT /v1/kv/k", b" " * REQUEST_BYTES)[:-1])
        assert "concurrent_request_bytes" in answer(answered(stalled)[0])[1]


@pytest.mark.parametrize(("count", "headers", "status"), [(100, 60, 413), (300, 11, 429)])
def test_headers_that_never_end(cluster, count, headers, status):
    unfinished = head("GET /v1/health", *(f"H{n}: {'x' * 8000}" for n in range(headers)))[:-2]
    with ExitStack() as stack:
        assert answer(answered(crowd(stack, cluster, count, unfinished))[0])[0] == status


@pytest.mark.long
def test_answers_that_nobody_reads(cluster):
    ask(cluster, request("PUT /v1/kv/large", b"1" * 2 * MIB))
    with ExitStack() as stack:
        for _ in range(100):
            # Several, to get past what the kernel will hold.
            answered(crowd(stack, cluster, 1, head("GET /v1/kv/large") * 4))
        assert "concurrent_request_bytes" in ask(cluster, head("GET /v1/kv/large"))[1]
        assert ask(cluster, head("GET /v1/health"))[0] == 200


@pytest.mark.long
def test_idle_connections_do_not_keep_their_last_answers(cluster):
    ask(cluster, request("PUT /v1/kv/large", b'"%s"' % (b"x" * MIB)))
    with ExitStack() as stack:
        for _ in range(150):
            assert answer(*crowd(stack, cluster, 1, head("GET /v1/kv/large")))[0] == 200


def test_idle_connections_make_way_for_new_ones(cluster):
    with ExitStack() as stack:
        oldest, *_ = crowd(stack, cluster, CONNECTIONS, b"")
        while (told := ask(cluster, head("GET /v1/health")))[0] != 200:
            assert "connections" in told[1]
            select.select([oldest], [], [], 0.1)
        assert until_closed(oldest) == b""


def test_pipelined_requests_are_not_taken_for_a_long_head(cluster):
    holder = ask(cluster, request("POST /v1/txns", ops(put("piped"))[1]))[1]["txn"]
    large = request("PUT /v1/kv/piped", b"1" * 300 * KIB, "Connection: close")
    with dial(cluster) as connection:
        connection.sendall(request("PUT /v1/kv/piped", b"1") + head("GET /v1/health") + large[:99])
        for part in (large[99 : 150 * KIB], large[150 * KIB :]):
            assert not select.select([connection], [], [], 0.03)[0]
            connection.sendall(part)
        ask(cluster, request(f"POST /v1/txns/{holder}/rollback"))
        assert until_closed(connection).count(b"HTTP/1.1 200") == 3


def test_a_long_head_behind_a_waiting_request_is_refused_in_its_turn(cluster):
    holder = ask(cluster, request("POST /v1/txns", ops(put("piped"))[1]))[1]["txn"]
    with dial(cluster) as connection:
        connection.sendall(request("PUT /v1/kv/piped", b"1"))
        assert not select.select([connection], [], [], 0.03)[0]
        connection.sendall(head("GET /v1/health", *(f"H{n}: {'x' * 8000}" for n in range(60)))[:-2])
        ask(cluster, request(f"POST /v1/txns/{holder}/rollback"))
        first, _, second = until_closed(connection).partition(b"HTTP/1.1 413")
        assert first.startswith(b"HTTP/1.1 200") and b"too long" in second


@pytest.mark.parametrize(("end", "status"), [(b"0\r\nA: b\r\n\r\n", 200), (b"1\r\n3zz", 400)])
def test_a_chunked_request_that_comes_a_byte_at_a_time(cluster, end, status):
    text = head("PUT /v1/kv/slow", "Transfer-Encoding: chunked") + b"1;x=y\r\n1\r\n1\r\n2\r\n" + end
    with dial(cluster) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        for byte in text:
            if select.select([connection], [], [], 0.001)[0]:
                break
            connection.sendall(bytes([byte]))
        assert answer(connection)[0] == status
    assert ask(cluster, request("DELETE /v1/kv/slow"))[1]["deleted"] == (status == 200)


@pytest.mark.long
def test_slow_clients_are_cut_off_and_busy_ones_are_not_displaced():
    limits = {"transfer_seconds": 0.5, "connections": 4}
    with quorlite.local_cluster(1, limits=limits) as cluster, ExitStack() as stack:
        holder, waiter = crowd(stack, cluster, 2, b"")
        holder.sendall(request(*sql(b"SELECT zeroblob(%d)" % (12 * MIB))))
        answered([holder])
        for unfinished in (b"GET /v1/he", request("PUT /v1/kv/k", b"12")[:-1]):
            assert "transfer_seconds" in ask(cluster, unfinished)[1]
        cut_short = until_closed(holder)
        assert cut_short.startswith(b"HTTP/1.1 200") and len(cut_short) < 16 * MIB

        waiter.sendall(request("POST /v1/txns", ops(put("held"))[1]))
        assert answer(waiter)[0] == 200
        waiter.close()
        writers = crowd(stack, cluster, 8, request("PUT /v1/kv/held", b"1"))
        assert answer(writers[-1])[0] == 429
        assert writers[0] not in answered(writers)
        # Stopping would wait for the writers, and no connection is free to end their wait.
        cluster.kill("n1")


@pytest.mark.long
@pytest.mark.parametrize(("hard", "room"), [(256, 128), (3000, 1976), (4000, 2000)])
def test_connections_leave_files_for_the_database(hard, room):
    if hard > resource.getrlimit(resource.RLIMIT_NOFILE)[1]:
        pytest.skip("the system allows fewer open files")
    program = (
        f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, {hard}));"
        "from quorlite.server.http.connections import _room_for_connections as room;"
        "print(room(2000))"
    )
    assert int(subprocess.check_output([sys.executable, "-P", "-c", program])) == room
