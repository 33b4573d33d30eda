"""Generated requests get an answer that fits the OpenAPI document, and never a 500."""

import json
import os
import re
import signal
import socket
from collections import Counter
from random import Random

import hypothesis
import pytest
import schemathesis
from schemathesis.specs.openapi import checks

import quorlite
from probing import (
    EFFORT,
    HANG_SECONDS,
    ask,
    assert_unharmed,
    dial,
    head,
    long_running,
    request,
    seeds,
    until_closed,
)
from quorlite.server.api.routes import ROUTES

pytestmark = long_running

# A watch never ends. It takes the same query as /v1/changes.
ANSWERED = [route for route in ROUTES if route.path != "/v1/watch"]
CHECKS = [
    schemathesis.checks.not_a_server_error,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]


@pytest.fixture(scope="module")
def cluster():
    """Not the shared one: these requests delete ranges, and leave transactions open."""
    limits = {"idle_transaction_seconds": 0.2, "statement_seconds": 2, "result_bytes": 1 << 20}
    with quorlite.local_cluster(3, limits=limits) as running:
        yield running
        assert_unharmed(running)


@pytest.fixture(scope="module")
def document(cluster):
    return schemathesis.openapi.from_url(cluster.urls["n1"] + "/openapi.json")


@pytest.mark.long
@pytest.mark.parametrize("route", ANSWERED, ids=lambda route: f"{route.method} {route.path}")
def test_requests_made_from_the_document(cluster, document, route):
    operation = document[route.path][route.method]
    modes = schemathesis.GenerationMode
    cases = operation.as_strategy(modes.NEGATIVE)
    # A valid one would move shards under the other tests, which would rightly see a 503.
    # Or it would turn their foreign keys off.
    if route.path not in ("/v1/cluster/replicas", "/v1/cluster/set"):
        cases = operation.as_strategy(modes.POSITIVE) | cases

    @hypothesis.seed(EFFORT)
    @hypothesis.settings(
        max_examples=8 * EFFORT,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(cases, hypothesis.strategies.booleans())
    def send(case, in_open_transaction):
        if in_open_transaction and "{txn}" in route.path:
            case.path_parameters = {"txn": ask(cluster, request("POST /v1/txns"))[1]["txn"]}
        case.call_and_validate(checks=CHECKS, timeout=HANG_SECONDS)

    send()


SCHEMA = [
    "CREATE TABLE IF NOT EXISTS t (a INTEGER PRIMARY KEY, b TEXT UNIQUE, c REAL DEFAULT 1)",
    "CREATE TABLE IF NOT EXISTS u (a, d COLLATE NOCASE CHECK (d <> 'no')) WITH (shard_key = 'a')",
    "CREATE VIEW IF NOT EXISTS v (a, n) AS SELECT a, count(*) FROM u GROUP BY a",
]
STATEMENTS = [
    *SCHEMA,
    "CREATE UNIQUE INDEX i ON u (a, d DESC) WHERE a > 5",
    "CREATE TABLE w AS SELECT a, b FROM t LIMIT 3",
    "CREATE TABLE w (k TEXT NOT NULL, g AS (k || 'x'), PRIMARY KEY (k)) WITH (replicas = 'all')",
    "ALTER TABLE w ADD COLUMN e INT DEFAULT 7",
    "ALTER TABLE w RENAME COLUMN e TO f",
    "DROP TABLE IF EXISTS w",
    "DROP INDEX i",
    "INSERT INTO t (b, c) VALUES ('x', 2.5), (NULL, ?1) ON CONFLICT (b) DO UPDATE SET c = c + 1",
    "INSERT OR REPLACE INTO u SELECT a, b FROM t WHERE a < 4 LIMIT 2 RETURNING *",
    "INSERT INTO kv VALUES ('k', json_array(1)) ON CONFLICT DO NOTHING",
    "UPDATE t SET (b, c) = (d, 1) FROM u WHERE u.a = t.a RETURNING t.a",
    "UPDATE OR IGNORE kv SET value = 5 WHERE key = 'k'",
    "DELETE FROM u WHERE a IN (SELECT a FROM t WHERE b LIKE 'x%' ESCAPE '!')",
    "SELECT t.a, sum(c) AS s FROM t LEFT JOIN u USING (a) GROUP BY 1 HAVING s > 0 ORDER BY 2 DESC",
    "SELECT DISTINCT b FROM t, v WHERE t.a = v.a AND c BETWEEN 1 AND 3 LIMIT 5 OFFSET 1",
    "SELECT CASE WHEN EXISTS (SELECT * FROM u WHERE u.a = t.a) THEN CAST(b AS BLOB) END FROM t",
    "SELECT rank() OVER (PARTITION BY a ORDER BY d), count(*) FILTER (WHERE a) FROM u",
    "WITH x (n) AS (VALUES (1) UNION SELECT a FROM t) SELECT * FROM x NATURAL JOIN u",
    "SELECT key, j.value FROM kv, json_each('[1]') AS j WHERE kv.key = :name FOR UPDATE",
    "EXPLAIN ANALYZE SELECT * FROM t JOIN u ON t.b = u.d COLLATE NOCASE WHERE t.a NOT IN (1, 2)",
    "PRAGMA table_info(t)",
]
TOKEN = re.compile(r"'[^']*'|[\w?:]+|\S")
ODD_TOKENS = [
    "'",
    '"',
    "`",
    "[",
    "\0",
    ";",
    "--",
    "/*",
    "é",
    "''",
    '""',
    "x'0'",
    "x'ff'",
    "?0",
    "?99999",
]
ODD_TOKENS += [
    "9e999",
    "-9223372036854775808",
    "0x",
    "rowid",
    "main.t",
    "sqlite_schema",
    "()",
    "\ufeff",
]
WORDS = [token for statement in STATEMENTS for token in TOKEN.findall(statement)] + ODD_TOKENS * 3


def mutated(random, parts, others):
    """A list with a few of its parts dropped, replaced or repeated, or with its end cut off."""
    parts = list(parts)
    for _ in range(random.choice((1, 1, 1, 2, 4))):
        start = random.randrange(len(parts) + 1)
        end = start + random.choice((0, 1, 1, 1, 2, 3, len(parts)))
        parts[start:end] = random.choice([[], [random.choice(others)], parts[start:end] * 2])
    return parts


@pytest.mark.long
def test_mutated_sql(cluster):
    def run(text, params=None):
        body = json.dumps({"sql": text, "params": params}).encode()
        return ask(cluster, request("POST /v1/sql", body))

    statuses, faults = Counter(), []
    for seed in seeds(400):
        if seed % 100 == 0:
            for text in SCHEMA:
                run(text)
        random = Random(seed)
        text = " ".join(mutated(random, TOKEN.findall(random.choice(STATEMENTS)), WORDS))
        value = random.choice([1, "k", None, 1e308, {"$base64": "/w=="}, [], 2**63])
        status, told = run(text, [value] * ("?" in text or ":" in text))
        statuses[status] += 1
        if status >= 500:
            faults.append((text, value, told))
    assert not faults
    assert min(statuses[200], statuses[400]) > statuses.total() / 20


REQUESTS = [
    request("PUT /v1/kv/a%20b?if_version=0", b'{"a":[1]}', "Idempotency-Key: k"),
    request("POST /v1/atomic", b'{"ops":[{"op":"get","key":"a"}]}', "Expect: 100-continue"),
    head("PUT /v1/kv/a", "Transfer-Encoding: chunked")
    + b"1;x=y\r\n1\r\n1\r\n2\r\n0\r\nA: b\r\n\r\n",
    head("GET /v1/kv?prefix=a&limit=1&cursor=kwHCkwHEAMA", "Connection: upgrade", "Upgrade: h2c"),
    head("GET http://xn--a.test:1/v1/health", "Content-Encoding: gzip"),
]
PIECE = re.compile(rb"\r\n|\w+|.", re.DOTALL)
PIECES = [piece for text in REQUESTS for piece in PIECE.findall(text)]
PIECES += [b"\0", b"\xff", b"%ff", b"\n", b"\r", b"-1", b"9" * 30, b"HEAD", b"CONNECT", b"["] * 8


def test_mutated_http(cluster):
    statuses = Counter()
    for seed in seeds(400):
        random = Random(seed)
        data = b"".join(mutated(random, PIECE.findall(random.choice(REQUESTS)), PIECES))
        with dial(cluster) as connection:
            # What follows either completes the request or breaks it, so an answer is owed.
            connection.sendall(data + b"\r\n\r\n" + head("GET /v1/nothing") * 3)
            if re.search(rb"Length: *\d{3}|\r\n[0-9a-fA-F]{2,}(;|\r|$)", data):
                # Unless it promised more, and this is a client that hangs up.
                connection.shutdown(socket.SHUT_WR)
                until_closed(connection)
                continue
            status = int(connection.recv(12)[9:])
        assert status < 500, data
        statuses[status] += 1
    assert min(statuses[200], statuses[400]) > statuses.total() / 20


def test_a_client_that_asks_to_continue_and_hangs_up(cluster):
    # While the node is stopped, the request and the hang-up both reach it.
    os.kill(cluster.pid("n1"), signal.SIGSTOP)
    try:
        with dial(cluster) as connection:
            asking = head("PUT /v1/kv/k", "Content-Length: 1", "Expect: 100-continue")
            connection.sendall(asking)
    finally:
        os.kill(cluster.pid("n1"), signal.SIGCONT)
    ask(cluster, request("PUT /v1/kv/k", b"1"))
    assert_unharmed(cluster)


def test_an_absolute_url_with_a_broken_host_is_answered(cluster):
    assert ask(cluster, head("GET http://xn--/"))[0] == 404


@pytest.mark.parametrize(("header", "status"), [("Accept: */*", 400), ("Origin: page", 403)])
def test_a_bad_chunk_after_the_request_has_begun(cluster, header, status):
    with dial(cluster) as connection:
        start = head("PUT /v1/kv/cut", "Transfer-Encoding: chunked", "Expect: 100-continue", header)
        connection.sendall(start + b"1\r\n1\r\n")
        received = connection.recv(4096)
        connection.sendall(b"zz\r\n")
        assert f"HTTP/1.1 {status}".encode() in received + until_closed(connection)
    assert ask(cluster, request("GET /v1/kv/cut"))[0] == 404
