import asyncio
import multiprocessing
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import quorlite
from quorlite import BadRequest, Unavailable


@pytest.fixture
def dead_url():
    with socket.socket() as never_listens:
        never_listens.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{never_listens.getsockname()[1]}"


def test_urls_come_as_text_a_list_or_from_the_environment(connect, cluster, dead_url, monkeypatch):
    monkeypatch.setenv("QUORLITE_URL", cluster.urls["n3"].removeprefix("http://"))
    assert connect().status()["node"] == "n3"
    assert connect(f"{dead_url}, {cluster.urls['n2']}/").status()["node"] == "n2"
    assert connect([dead_url, cluster.urls["n1"]]).status()["node"] == "n1"


def test_a_bad_url_or_timeout_is_refused(connect, dead_url):
    for url in ["", [], "http://", "http://127.0.0.1:99999", "http://127.0.0.1:x", "a..b:1"]:
        with pytest.raises(BadRequest, match="URL"):
            connect(url)
    for url in [dead_url + "/v1", dead_url.replace("http", "ftp")]:
        with pytest.raises(BadRequest, match="URL"):
            connect(url)
    with pytest.raises(BadRequest, match="timeout"):
        connect(dead_url, timeout=0)


def test_an_unreachable_cluster_is_one_sentence(connect, dead_url):
    with pytest.raises(Unavailable) as raised:
        connect(dead_url)
    reason = f"{dead_url} cannot be reached (Connection refused)"
    assert str(raised.value) == f"No Quorlite node answered: {reason}."


@pytest.mark.parametrize(
    "reply",
    [
        lambda relay: relay.answer(200, b'{"status": "ok"}'),
        lambda relay: relay.answer(404, b"<html>"),
        lambda relay: relay.wfile.write(b"220 mail ready\r\n\r\n"),
    ],
)
def test_another_kind_of_server_is_called_out(connect, proxy, reply):
    proxy.on("/v1/status", reply)
    with pytest.raises(Unavailable, match="not a Quorlite answer"):
        connect(proxy.url)


def test_a_node_of_another_cluster_is_sent_nothing(connect, proxy, key, monkeypatch):
    monkeypatch.setattr("quorlite._transport.router.UNAVAILABLE_SECONDS", 0.2)
    db = connect(proxy.url, discover=False)
    proxy.lose_request("GET /v1/kv")
    foreign_status = b'{"cluster": "another", "nodes": []}'
    proxy.on("/v1/status", lambda relay: relay.answer(200, foreign_status), times=1000)
    with pytest.raises(Unavailable):
        db.get(key)
    assert len(proxy.requests("GET /v1/kv")) == 1


def test_proxy_variables_are_ignored(connect, cluster, dead_url, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, dead_url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    assert connect(cluster.url).status()["node"] == "n1"


def test_a_closed_client_says_so(db, key):
    db.close()
    with pytest.raises(BadRequest, match="closed"):
        db.get(key)


def test_importing_the_client_stays_light():
    code = "import quorlite, sys; print({'aiohttp', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


async def test_the_blocking_client_works_inside_a_running_loop(cluster, key):
    with quorlite.connect(cluster.url) as db:
        quorlite.transactional(lambda txn: txn.put(key, 1))(db)
        assert [item.value for item in db.scan(key)] == [1]


async def test_many_tasks_share_a_client(cluster, prefix):
    async with await quorlite.connect_async(cluster.url) as db:
        await asyncio.gather(*(db.put(f"{prefix}{number:03}", number) for number in range(300)))
        assert [item.value async for item in db.scan(prefix)] == list(range(300))


def read_own_writes(db, key):
    for number in range(10):
        db.put(key, [key, number])
        assert db.get(key) == [key, number]


def test_threads_share_a_client(cluster, prefix):
    with quorlite.connect(cluster.url) as db, ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda name: read_own_writes(db, prefix + name), "abcdefgh"))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_opens_its_own_connection(proxy, key):
    client_ports = []

    def note_port(relay):
        client_ports.append(relay.client_address[1])
        relay.answer(*relay.forward())

    proxy.on("PUT", note_port, times=3)
    with quorlite.connect(proxy.url, discover=False) as db:
        db.put(key, "parent")
        child = multiprocessing.get_context("fork").Process(target=db.put, args=[key, "child"])
        child.start()
        child.join()
        db.put(key, "parent")
    before, in_child, after = client_ports
    assert before == after != in_child


def test_a_node_of_the_last_release_is_named_as_such(connect, proxy):
    proxy.on("/v1/status", lambda relay: relay.answer(200, b'{"cluster": "c", "nodes": []}'))
    with pytest.raises(quorlite.Unavailable, match="runs an older Quorlite"):
        connect(proxy.url)
