"""Tokens, TLS, the guard against web pages and the metrics hold for Hrana over real sockets."""

import json
import ssl
from contextlib import closing
from http.client import HTTPConnection, HTTPSConnection

import pytest
from hrana_client import CLOSE, batch, codes, execute, whole
from protected import NEXT_TOKEN, READ_TOKEN, TOKEN

from probing import address


def send(connection, method, path, body, headers):
    with closing(connection):
        connection.request(method, path, body and json.dumps(body), headers)
        response = connection.getresponse()
        # The clients read an error only under exactly this type.
        assert response.headers["Content-Type"] == "application/json"
        return response.status, json.loads(response.read())


@pytest.fixture(scope="module")
def call(protected):
    context = ssl.create_default_context(cafile=protected.ca_file)

    def call(token, *requests, baton=None, method="POST", path="/v2/pipeline"):
        body = {"baton": baton, "requests": requests} if requests else None
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        connection = HTTPSConnection(*address(protected), context=context)
        return send(connection, method, path, body, headers)

    return call


def test_only_the_version_is_told_without_a_token(call):
    assert call(None, method="GET", path="/v3") == (200, {})
    for path in ("/v2/pipeline", "/v3/pipeline", "/v3/cursor"):
        status, error = call("wrong", execute("SELECT 1"), path=path)
        assert (status, error["code"]) == (401, "SQLITE_AUTH")


@pytest.mark.parametrize(
    ("owner", "other"), [(TOKEN, READ_TOKEN), (TOKEN, NEXT_TOKEN), (READ_TOKEN, TOKEN)]
)
def test_a_baton_is_only_for_the_token_that_got_it(call, owner, other):
    baton = call(owner, execute("BEGIN"))[1]["baton"]
    status, error = call(other, CLOSE, baton=baton)
    assert (status, error["code"]) == (400, "STREAM_EXPIRED")
    assert baton not in error["message"]
    assert call(owner, execute("COMMIT"), CLOSE, baton=baton)[1]["results"][0]["type"] == "ok"


@pytest.mark.parametrize(
    "write",
    [
        "INSERT INTO kv (key, value) VALUES ('hrana-refused', '1')",
        "CREATE TABLE hrana_refused (a)",
        "PRAGMA user_version = 1",
        "SELECT * FROM kv WHERE key = 'hrana-refused' FOR UPDATE",
        "EXPLAIN ANALYZE DELETE FROM kv WHERE key = 'hrana-refused'",
    ],
)
def test_the_read_only_token_reads_and_cannot_write(call, write):
    read = "SELECT * FROM kv WHERE key = 'hrana-refused'"
    inside = batch(write, "BEGIN IMMEDIATE", write, read, "COMMIT")
    _, answer = call(READ_TOKEN, inside, whole(read, write), CLOSE)
    assert [codes(result["response"]["result"]) for result in answer["results"][:2]] == [
        ["SQLITE_READONLY", "ok", "SQLITE_READONLY", "ok", "ok"],
        ["ok", "ok", "SQLITE_READONLY", None, "ok"],
    ]


def test_requests_and_the_errors_inside_them_are_counted(call):
    def counts():
        own = call(TOKEN, method="GET", path="/v1/traffic")[1]["nodes"]["n1"]
        return sum(own["requests"].get("POST /v2/pipeline", [])), own["errors"].get("sql_error", 0)

    requests, errors = counts()
    call(TOKEN, execute("wrong"), batch("wrong"), CLOSE)
    assert counts() == (requests + 1, errors + 2)


@pytest.mark.parametrize("header", [{"Origin": "https://page.test"}, {"Host": "page.test"}])
def test_another_sites_page_is_refused(cluster, header):
    body = {"requests": [execute("SELECT 1"), CLOSE]}
    assert send(HTTPConnection(*address(cluster)), "POST", "/v2/pipeline", body, {})[0] == 200
    status, error = send(HTTPConnection(*address(cluster)), "POST", "/v2/pipeline", body, header)
    assert (status, error["code"]) == (403, "SQLITE_READONLY")
