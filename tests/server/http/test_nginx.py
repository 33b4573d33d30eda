"""Clients behind a real nginx: with the manual's config, and with one that rewrites paths."""

import json
import re
import shutil
import socket
import ssl
import subprocess
import threading
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPSConnection, parse_headers
from pathlib import Path
from socketserver import StreamRequestHandler, ThreadingTCPServer
from urllib.request import Request, urlopen

import pytest
from protected import until, write_certificates

import quorlite
from probing import HANG_SECONDS, address, dial, request, until_closed
from quorlite._local.cluster import free_addresses
from quorlite._wire import requests
from quorlite.protocol.addresses import split_address
from quorlite.protocol.limits import KIB, MIB, Limits

NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
MANUAL = Path(__file__).parents[3] / "docs" / "deployment.md"

pytestmark = pytest.mark.skipif(not NGINX, reason="needs nginx")

CLOSE = "Connection: close"
KEYS = ["user/../config/admin", "cache/https://a.com/x", "..", "/", "./a", "a%2Fb", "a b+c"]
KEYS += ["a?b=c&d#e", "nul\0", "é\n", "a\\..\\b", "../../v1/sql"]
LONGEST_KEY = "nginx/" + "é" * (Limits().key_bytes // 2 - 4)


@contextmanager
def nginx(directory, listen, servers):
    temporary = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (directory / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; events {} http {"
        + "".join(f"{name}_temp_path {name};" for name in temporary)
        + "log_format keyed '$status $http_idempotency_key'; access_log access.log keyed;"
        + f"{servers}}}"
    )
    command = [NGINX, "-p", directory, "-c", "nginx.conf", "-e", "error.log"]

    def listens():
        assert process.poll() is None
        with suppress(ConnectionRefusedError), socket.create_connection(split_address(listen)):
            return True

    with subprocess.Popen(command) as process:
        try:
            until(listens)
            yield
        finally:
            process.terminate()


@contextmanager
def plain(directory, node, options=""):
    listen = next(free_addresses())
    location = f"location / {{ proxy_pass http://{node}/; {options} }}"
    with nginx(directory, listen, f"server {{ listen {listen}; {location} }}"):
        yield f"http://{listen}"


@contextmanager
def as_in_the_manual(directory, nodes):
    listen = next(free_addresses())
    write_certificates(directory, {"proxy": "127.0.0.1"})
    [config] = re.findall(r"```nginx\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    config = config.replace("listen 443", f"listen {listen}").replace(
        "/etc/quorlite", str(directory)
    )
    config = re.sub(r"127\.0\.0\.1:740(\d)\b", lambda found: nodes[int(found[1]) - 1], config)
    with nginx(directory, listen, config):
        yield f"https://{listen}"


def addresses(cluster):
    return [url.removeprefix("http://") for url in cluster.urls.values()]


@pytest.fixture(scope="module")
def proxies(cluster, tmp_path_factory):
    """The URL of each, and what a client needs to trust it."""
    first, second = tmp_path_factory.mktemp("plain"), tmp_path_factory.mktemp("manual")
    with (
        plain(first, addresses(cluster)[0]) as plain_url,
        as_in_the_manual(second, addresses(cluster)) as manual_url,
    ):
        yield {"plain": (plain_url, None), "manual": (manual_url, second / "ca.pem")}


def connect(url, ca_file=None):
    return quorlite.connect(url, discover=False, ca_file=ca_file)


def fetch(url, ca_file):
    context = ca_file and ssl.create_default_context(cafile=ca_file)
    return urlopen(url, timeout=HANG_SECONDS, context=context)


@pytest.fixture(params=["plain", "manual"])
def proxy(request, proxies):
    return proxies[request.param]


def test_keys_arrive_as_they_are(cluster, proxy):
    with connect(*proxy) as db, connect(cluster.url) as direct:
        for key in KEYS:
            version = db.put(key, key, if_version=0)
            assert direct.get_item(key).version == version
            assert db.get(key) == key
            assert key in [item.key for item in db.scan(key)]
            assert db.delete(key)
        assert direct.get("config/admin") is None


def test_transactions_and_watches(proxy):
    url, ca_file = proxy
    prefix = "nginx/a//../"
    with connect(url, ca_file) as db, fetch(f"{url}/v1/watch?prefix={prefix}", ca_file) as stream:
        watch = db.watch(prefix)
        with db.transaction() as txn:
            txn.put(prefix, 1)
            txn.add(prefix, 1)
        assert [(change.key, change.value) for change in next(watch).changes] == [(prefix, 2)]
        line = next(line for line in map(json.loads, stream) if line["changes"])
        assert line["changes"] == [{"key": prefix, "value": 2}]


def test_a_statement_is_cancelled_whatever_its_id(proxy):
    name = "nginx/../a//b?"
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"
    url, ca_file = proxy
    context = ca_file and ssl.create_default_context(cafile=ca_file)
    cancel, stop = requests.cancel(name), threading.Event()

    def keep_cancelling():
        while not stop.wait(0.02):
            urlopen(url + cancel.target, cancel.body, context=context).close()

    (canceller := threading.Thread(target=keep_cancelling)).start()
    try:
        with connect(url, ca_file) as db, pytest.raises(quorlite.Cancelled):
            db.atomic([{"op": "sql", "sql": endless}], idempotency_key=name)
    finally:
        stop.set()
        canceller.join()


@pytest.mark.long
def test_the_manuals_config_takes_all_that_a_node_does(proxies):
    url, ca_file = proxies["manual"]
    value = "x" * (Limits().value_bytes - 2)
    with connect(url, ca_file) as db:
        db.put(LONGEST_KEY, value)
        assert db.get(LONGEST_KEY) == value
        found = db.scan(LONGEST_KEY, start=LONGEST_KEY, end=LONGEST_KEY + "z")
        assert [item.key for item in found] == [LONGEST_KEY]
        db.delete(LONGEST_KEY)


def test_the_manuals_config_leaves_a_path_alone(proxies):
    url, ca_file = proxies["manual"]
    target = f"{url}/v1/kv/nginx//a/../b"
    fetch(Request(target, b"1", method="PUT"), ca_file).close()
    with fetch(target, ca_file) as answer:
        assert json.load(answer)["key"] == "nginx//a/../b"


def test_what_passes_nginxs_default_sizes_is_refused(cluster, proxies):
    with connect(*proxies["plain"]) as db, connect(cluster.url) as direct:
        fitting = "nginx" + "/" * 4000
        db.put(fitting, "x" * 900 * KIB)
        assert len(db.get(fitting)) == 900 * KIB
        db.delete(fitting)
        for key, value in [(LONGEST_KEY, 1), ("nginx/large", "x" * 2 * MIB)]:
            with pytest.raises(quorlite.BadRequest, match="Nothing was written"):
                db.put(key, value)
            assert direct.get(key) is None


@contextmanager
def losing_one_answer(cluster, lost, hangs=False):
    """Give the address of a relay to a node, which puts the first write's answer in `lost`."""

    class Relay(StreamRequestHandler):
        def handle(self):
            line, headers = self.rfile.readline(), parse_headers(self.rfile)
            body = self.rfile.read(int(headers.get("Content-Length", 0)))
            key = [f"{name}: {headers[name]}" for name in ["Idempotency-Key"] if name in headers]
            with dial(cluster) as node:
                node.sendall(request(line.decode().rpartition(" ")[0], body, CLOSE, *key))
                answer = until_closed(node)
            if lost or not key:
                self.wfile.write(answer)
                return
            lost.append(answer)
            if hangs:
                until_closed(self.request)

    with ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, args=[0.005]).start()
        try:
            yield "{}:{}".format(*relay.server_address)
        finally:
            relay.shutdown()


def assert_resent_with_its_key(directory, status):
    log = [line.split() for line in (directory / "access.log").read_text().splitlines()]
    statuses, keys = zip(*(line for line in log if line[1] != "-"), strict=True)
    assert (statuses[0], statuses[-1], len(set(keys))) == (str(status), "200", 1)


@pytest.mark.parametrize("status", [502, 504])
def test_a_write_whose_answer_nginx_never_got_is_applied_once(cluster, tmp_path, status):
    lost, hangs = [], status == 504
    with (
        losing_one_answer(cluster, lost, hangs) as relay,
        plain(tmp_path, relay, "proxy_read_timeout 500ms;" * hangs) as url,
        connect(url) as db,
    ):
        assert db.add(f"nginx/once/{status}", 1) == 1
        assert db.get(f"nginx/once/{status}") == 1
    assert lost[0][9:12] == b"200"
    assert_resent_with_its_key(tmp_path, status)


def test_the_manuals_config_leaves_resending_to_the_client(cluster, tmp_path):
    lost = []
    with ExitStack() as stack:
        relays = [stack.enter_context(losing_one_answer(cluster, lost)) for _ in range(3)]
        url = stack.enter_context(as_in_the_manual(tmp_path, relays))
        db = stack.enter_context(connect(url, tmp_path / "ca.pem"))
        assert b"%d" % db.put("nginx/resent", 1, if_version=0) in lost[0]
    assert_resent_with_its_key(tmp_path, 502)


def test_the_manuals_config_outlives_its_nodes(cluster, tmp_path):
    def watch(url, accept):
        context = ssl.create_default_context(cafile=tmp_path / "ca.pem")
        with closing(HTTPSConnection(url.removeprefix("https://"), context=context)) as connection:
            connection.request("GET", "/v1/watch", headers={"Accept": accept})
            answer = connection.getresponse()
            return answer.status, answer.headers["Content-Type"], answer.read()

    with ExitStack() as stack:
        # A port that is bound and not listened on refuses connections, as a dead node's does.
        ports = [stack.enter_context(socket.socket()) for _ in range(3)]
        for port in ports:
            port.bind(("127.0.0.1", 0))
        dead = ["{}:{}".format(*port.getsockname()) for port in ports]
        with as_in_the_manual(tmp_path, dead) as url:
            assert watch(url, "text/event-stream") == (200, "text/event-stream", b"retry: 1000\n\n")
            assert watch(url, "*/*")[0] == 502
        with (
            as_in_the_manual(tmp_path, [*dead[:2], "{}:{}".format(*address(cluster))]) as url,
            connect(url, tmp_path / "ca.pem") as db,
        ):
            assert db.add("nginx/survivor", 1) == 1
