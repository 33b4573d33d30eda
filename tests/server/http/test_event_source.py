"""An event stream, and a scraper, outlast what a node goes through."""

import json
import os
import resource
import shutil
import signal
import sys
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPResponse

import pytest
from playwright.sync_api import sync_playwright
from protected import until

import quorlite
from probing import ask, call, dial, head, request

ACCEPT = "Accept: text/event-stream"
WATCH = "/v1/watch?prefix=e/"


def put(cluster, key):
    return ask(cluster, request(f"PUT /v1/kv/{key}", b"1"))[1]["version"]


def put_off(cluster, code, options="", *headers):
    """Check that a stream is told to reconnect, and give the id that it would resume from."""
    answer = call(cluster, "GET", WATCH + options, None, ACCEPT, *headers)
    assert (answer.status, answer.headers["Content-Type"]) == (200, "text/event-stream")
    assert answer.text.endswith("\n\n")
    event = dict(line.split(": ", 1) for line in answer.text.strip().splitlines())
    assert (event["event"], event["retry"]) == ("error", "1000")
    assert json.loads(event["data"])["error"]["code"] == code
    return event.get("id")


@contextmanager
def events(cluster, *headers):
    with dial(cluster) as connection, HTTPResponse(connection) as response:
        connection.sendall(head(f"GET {WATCH}", ACCEPT, *headers))
        response.begin()
        yield (json.loads(line[6:]) for line in response if line.startswith(b"data: "))


def keys_through(stream, last):
    keys = []
    while last not in keys:
        keys += [change["key"] for change in next(stream)["changes"]]
    return keys


@pytest.mark.long
def test_overload():
    limits = {"concurrent_requests": 1, "connections": 6}
    with quorlite.local_cluster(1, limits=limits) as node, ExitStack() as stack:
        put(node, "before")
        slow = stack.enter_context(dial(node))
        slow.sendall(request("PUT /v1/kv/e/first", b"12")[:-1])
        until(lambda: ask(node, head("GET /v1/kv/e"))[0] == 429)
        for method in ("GET", "HEAD"):
            assert call(node, method, "/metrics").status == 200
        # The slow request has the only place, and a watch does not need one.
        watchers = [stack.enter_context(events(node)) for _ in range(5)]
        assert all(next(watcher)["changes"] == [] for watcher in watchers)

        assert "(connections" in ask(node, head("GET /v1/health"))[1]
        assert "quorlite_errors_total" in call(node, "GET", "/metrics").text
        assert call(node, "GET", WATCH).status == 429
        assert put_off(node, "overloaded", "&after=5") is None
        assert put_off(node, "overloaded", "&after=5", "Last-Event-ID: 7") == "7"
        position = put_off(node, "overloaded")
        slow.sendall(b"2" + head(f"GET {WATCH}", ACCEPT, f"Last-Event-ID: {position}"))
        received = b""
        while b'{"key":"e/first","value":12}' not in received:
            received += slow.recv(4096) or pytest.fail("the stream ended")
        node.kill("n1")


def test_a_failure_that_will_not_pass_is_a_status(cluster):
    assert call(cluster, "GET", "/v1/watch?table=none", None, ACCEPT).status == 404


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="sets another process's limits")
def test_a_replica_that_restarts():
    def limit_files(size):
        resource.prlimit(node.pid("n1"), resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    with quorlite.local_cluster(1) as node:
        put(node, "before")
        with events(node) as running:
            # A second heartbeat shows that the node has had time to note its version.
            next(running), next(running), next(running)
            limit_files(0)
            ask(node, request("PUT /v1/kv/fails", b"1"))
            position = put_off(node, "unavailable")
            limit_files(resource.RLIM_INFINITY)
            node.wait_until_healthy()
            put(node, "e/after")
            assert keys_through(running, "e/after") == ["e/after"]
        with events(node, f"Last-Event-ID: {position}") as resumed:
            assert keys_through(resumed, "e/after") == ["e/after"]


FOLLOW = """name => {
    const source = new EventSource("/v1/watch?prefix=e/");
    const state = (window[name] = { keys: [], errors: [], messages: 0 });
    source.onmessage = (event) => {
        state.messages += 1;
        state.keys.push(...JSON.parse(event.data).changes.map((change) => change.key));
    };
    source.onerror = (event) => event.data && state.errors.push(JSON.parse(event.data).error.code);
}"""


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_misses_nothing():
    def wait_for(condition):
        until(lambda: page.evaluate(condition))

    def signal_peers(number):
        for name in ("n2", "n3"):
            with suppress(ProcessLookupError):
                os.kill(cluster.pid(name), number)

    with (
        quorlite.local_cluster(3, limits={"majority_timeout_seconds": 1}) as cluster,
        quorlite.connect(cluster.urls["n2"], discover=False) as db,
        sync_playwright() as playwright,
    ):
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(cluster.urls["n1"] + "/v1/health")
        put(cluster, "before")
        page.evaluate(FOLLOW, "early")
        wait_for("early.messages")

        signal_peers(signal.SIGSTOP)
        try:
            page.evaluate(FOLLOW, "late")
            wait_for("late.errors.length >= 2")
        finally:
            signal_peers(signal.SIGCONT)
        db.put("e/1", 1)
        wait_for("early.keys.length && late.keys.length")

        cluster.stop("n1")
        cluster.wait_until_healthy("n2", "n3")
        db.put("e/2", 1)
        signal_peers(signal.SIGSTOP)
        try:
            page.evaluate("early.errors = []")
            cluster.start("n1")
            wait_for("early.errors.length")
        finally:
            signal_peers(signal.SIGCONT)
        db.put("e/3", 1)
        wait_for("[early, late].every((state) => state.keys.includes('e/3'))")
        assert page.evaluate("[early.keys, late.keys]") == [["e/1", "e/2", "e/3"]] * 2
