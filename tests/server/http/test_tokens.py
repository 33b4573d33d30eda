"""Who gets what from the HTTP API: no token, a wrong one, the read-only one, and web pages."""

import json
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from http.client import HTTPConnection, HTTPSConnection

import pytest
from protected import NEXT_TOKEN, READ_TOKEN, SECRETS, TOKEN, protected_cluster, until

import quorlite
from probing import address, answer, dial, head, until_closed
from quorlite.server.api.routes import ROUTES
from support import add, check, delete, get, put, scan, sql

ENDLESS = "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"


def send(connection, method, target, body=None, headers=None):
    with closing(connection):
        connection.request(method, target, body and json.dumps(body), headers or {})
        response = connection.getresponse()
        response.text = response.read().decode()
    assert not any(secret in response.text for secret in SECRETS)
    return response


def trusting(cluster):
    return ssl.create_default_context(cafile=cluster.ca_file)


@pytest.fixture(scope="module")
def call(protected):
    context = trusting(protected)

    def call(token, method, target, body=None, **headers):
        if token:
            headers["Authorization"] = f"Bearer {token}"
        connection = HTTPSConnection(*address(protected), context=context)
        return send(connection, method, target, body, headers)

    return call


@pytest.fixture(scope="module")
def db(protected):
    with quorlite.connect(protected.url, **protected.access) as database:
        database.put("guarded", 1)
        database.sql("CREATE TABLE guarded AS SELECT 1 AS a")
        yield database
        assert database.get("guarded") == 1
        assert database.sql("SELECT * FROM guarded").rows == [[1]]


def target_of(route):
    return route.path.format(key="guarded", txn="none", id="none")


@pytest.mark.parametrize("token", [None, TOKEN[:-1], TOKEN + "x", "é"])
def test_only_public_routes_answer_without_the_token(call, token):
    for route in ROUTES:
        status = call(token, route.method, target_of(route)).status
        assert status == (200 if route.public else 401), route.path
    for target in ("/openapi.json", "/v2/unknown", "/v1/health/../status", "//v1/health"):
        refusal = call(token, "GET", target)
        assert (refusal.status, refusal.headers["WWW-Authenticate"]) == (401, "Bearer")
        assert json.loads(refusal.text)["error"]["code"] == "unauthorized"


def test_head_needs_the_token_that_get_does(call):
    assert call(None, "HEAD", "/v1/health").status == 200
    assert call(None, "HEAD", "/v1/kv/guarded").status == 401
    assert call(READ_TOKEN, "HEAD", "/v1/status").status == 200


def test_the_read_tokens_idempotency_keys_are_its_own(call):
    def begin(token):
        key = {"Idempotency-Key": "whose"}
        return json.loads(call(token, "POST", "/v1/txns", {"read_only": True}, **key).text)["txn"]

    assert begin(READ_TOKEN) == begin(READ_TOKEN) != begin(TOKEN)


def test_the_public_routes_are_health_versions_and_the_console():
    paths = {route.path for route in ROUTES if route.public} - {"/v1/health", "/v2", "/v3", "/"}
    assert all(path.startswith("/console") for path in paths)


@pytest.mark.parametrize(
    ("header", "status"),
    [(f"bearer  {TOKEN}", 200), (f"Bearer {NEXT_TOKEN}", 200), (f"Basic {TOKEN}", 401)]
    + [(header, 401) for header in (TOKEN, "Bearer", "Bearer ", "")],
)
def test_spellings_of_the_header(call, header, status):
    assert call(None, "GET", "/v1/status", Authorization=header).status == status


@pytest.mark.parametrize("line", ["PUT /v1/kv/k", "GET /v1/health"])
def test_a_stranger_is_refused_before_the_body(protected, line):
    with trusting(protected).wrap_socket(dial(protected), server_hostname="127.0.0.1") as secured:
        secured.sendall(head(line, "Content-Length: 1000", "Expect: 100-continue"))
        assert secured.recv(12) == b"HTTP/1.1 401"


def test_the_document_describes_the_token(call):
    document = json.loads(call(READ_TOKEN, "GET", "/openapi.json").text)
    [[scheme]] = document["security"]
    assert document["components"]["securitySchemes"][scheme]["scheme"] == "bearer"
    assert document["paths"]["/v1/health"]["get"]["security"] == []
    assert "security" not in document["paths"]["/v1/status"]["get"]


READS = [get("guarded"), scan("guarded"), check("absent", 0), sql("SELECT * FROM guarded")]
READS += [sql("EXPLAIN DELETE FROM guarded"), sql("PRAGMA table_info(guarded)")]
WRITES = [put("guarded", 2), add("guarded", 1), delete("guarded"), get("guarded", for_update=True)]
WRITES += [{"op": "delete_range", "prefix": "guarded"}]
WRITING_SQL = [
    "UPDATE kv SET value = '2'",
    "WITH two (a) AS (SELECT 2) INSERT INTO guarded SELECT a FROM two",
    "/* SELECT */ delete FROM guarded",
    "EXPLAIN ANALYZE DELETE FROM guarded",
    "SELECT * FROM guarded FOR UPDATE",
    "DROP TABLE guarded",
    "CREATE TABLE other AS SELECT 1",
    "ANALYZE",
]


def test_the_read_token_reads(call, db):
    read = partial(call, READ_TOKEN)
    for target in ("/v1/kv/guarded", "/v1/kv?limit=1", "/v1/status", "/v1/locate?key=k"):
        assert read("GET", target).status == 200
    assert read("POST", "/v1/atomic", {"ops": READS}).status == 200
    assert read("POST", "/v1/sql", {"sql": "SELECT 1", "id": "one"}).status == 200
    for ending in ("commit", "rollback"):
        begun = read("POST", "/v1/txns", {"read_only": True, "hold": True, "ops": READS})
        txn = "/v1/txns/" + json.loads(begun.text)["txn"]
        assert read("POST", txn, {"ops": READS}).status == 200
        assert read("POST", f"{txn}/{ending}").status == 200


def test_the_read_token_writes_nothing_by_any_route(call, db):
    read = partial(call, READ_TOKEN)
    txn = "/v1/txns/" + json.loads(read("POST", "/v1/txns", {"read_only": True}).text)["txn"]
    attempts = [("PUT", "/v1/kv/guarded", 2), ("DELETE", "/v1/kv/guarded"), ("POST", "/v1/txns")]
    attempts += [("POST", "/v1/sql", {"sql": text}) for text in WRITING_SQL]
    attempts += [(route.method, target_of(route)) for route in ROUTES if route.administers]
    for op in [*WRITES, *map(sql, WRITING_SQL)]:
        body = {"ops": [get("guarded"), op]}
        attempts += [("POST", target, body) for target in ("/v1/atomic", txn, f"{txn}/commit")]
        attempts += [("POST", "/v1/txns", body | {"read_only": True})]
    assert [attempt for attempt in attempts if read(*attempt).status != 403] == []
    assert read("POST", f"{txn}/commit").status == 200


def test_the_read_token_leaves_a_writers_transaction_alone(call):
    begun = call(TOKEN, "POST", "/v1/txns", {"ops": [put("writers", 1)]})
    txn = "/v1/txns/" + json.loads(begun.text)["txn"]
    for target in (txn, f"{txn}/commit", f"{txn}/rollback"):
        assert call(READ_TOKEN, "POST", target).status == 403
    # Given a key, a commit of an unknown transaction would take that key for good.
    key = {"Idempotency-Key": "the writer's"}
    assert call(READ_TOKEN, "POST", "/v1/txns/unknown/commit", **key).status == 404
    assert call(TOKEN, "POST", f"{txn}/commit", **key).status == 200


@pytest.mark.parametrize(
    ("owner", "canceller"), [(TOKEN, TOKEN), (READ_TOKEN, READ_TOKEN), (READ_TOKEN, TOKEN)]
)
def test_the_read_token_cancels_only_its_own_statements(call, owner, canceller):
    def cancels(token):
        return json.loads(call(token, "POST", "/v1/sql/endless/cancel").text)["cancelled"]

    def cancelled():
        assert owner == READ_TOKEN or not any(cancels(READ_TOKEN) for _ in range(5))
        return cancels(canceller)

    with ThreadPoolExecutor() as threads:
        running = threads.submit(call, owner, "POST", "/v1/sql", {"sql": ENDLESS, "id": "endless"})
        until(cancelled)
        assert json.loads(running.result().text)["error"]["code"] == "cancelled"


def test_plain_http_is_told_to_use_tls(protected):
    with dial(protected) as connection:
        connection.sendall(head("GET /v1/health"))
        assert "https://" in answer(connection)[1]


@pytest.mark.long
def test_unfinished_handshakes_count_as_connections_and_run_out_of_time(tmp_path):
    limits = {"connections": 4, "transfer_seconds": 1}
    with protected_cluster(tmp_path, 1, limits) as cluster, ExitStack() as stack:
        context = trusting(cluster)
        stalled = []
        with pytest.raises(OSError):
            for _ in range(20):
                stalled.append(stack.enter_context(dial(cluster)))
                stalled[-1].sendall(b"\x16\x03\x01" * (len(stalled) % 2))
                context.wrap_socket(dial(cluster), server_hostname="127.0.0.1").close()
        assert {until_closed(connection) for connection in stalled} == {b""}
        # Nor does one that fails keep its place.
        for _ in range(8):
            with dial(cluster) as connection:
                connection.sendall(b"\x16" * 100)
                until_closed(connection)
        until(cluster.is_whole)


def from_page(cluster, method, target, **headers):
    headers = {name.replace("_", "-"): text for name, text in headers.items()}
    return send(HTTPConnection(*address(cluster)), method, target, None, headers).status


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://page.test"},
        {"Origin": "null"},
        {"Host": "localhost:7401", "Origin": "http://localhost:3000"},
        {"Host": "rebound.test:7401", "Origin": "http://rebound.test:7401"},
        {"Host": "rebound.test:7401", "Sec_Fetch_Site": "same-origin"},
        {"Host": "127.0.0.1.rebound.test"},
        {"Host": "localhost.rebound.test"},
        {"Sec_Fetch_Site": "cross-site", "Sec_Fetch_Dest": "script"},
        {"Sec_Fetch_Site": "same-site", "Sec_Fetch_Dest": "document"},
    ],
    ids=str,
)
def test_a_foreign_page_neither_reads_nor_writes(cluster, headers):
    assert from_page(cluster, "GET", "/v1/kv?limit=1", **headers) == 403
    assert from_page(cluster, "DELETE", "/v1/kv/absent", **headers) == 403


@pytest.mark.parametrize("host", ["localhost:7401", "LOCALHOST", "127.0.0.1:9", "[::1]:9", "[::1]"])
def test_the_nodes_own_page_writes(cluster, host):
    own = {"Host": host, "Origin": f"http://{host}", "Sec_Fetch_Site": "same-origin"}
    assert from_page(cluster, "DELETE", "/v1/kv/absent", **own) == 200


@pytest.mark.parametrize(("destination", "status"), [("document", 200), ("iframe", 403)])
def test_another_site_may_link_to_a_public_page(cluster, destination, status):
    link = {"Sec_Fetch_Site": "cross-site", "Sec_Fetch_Dest": destination}
    assert from_page(cluster, "GET", "/v1/health", **link) == status


def test_with_a_token_a_proxy_may_rename_the_node(call):
    headers = {"Host": "inner.test:7401", "Origin": "https://outer.test"}
    assert call(TOKEN, "DELETE", "/v1/kv/absent", **headers).status == 200
