"""Conditional requests, HEAD and the other methods, as RFC 9110 has them."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

from probing import call, dial, head, until_closed


@pytest.fixture
def key():
    return "/v1/kv/?key=conditions/" + secrets.token_hex(6)


def code(response):
    return json.loads(response.text)["error"]["code"]


# The headers, where V is the key's version; then the status of a write, of a read, and of a write
# to an absent key.
CASES = [
    (['If-Match: "V"'], 200, 200, 412),
    (['If-Match: "5"'], 412, 412, 412),
    (['If-Match: "a,b" ,, "V",'], 200, 200, 412),
    (['If-Match: "5"', 'if-match: "V"'], 200, 200, 412),
    (['If-Match: W/"V"'], 412, 412, 412),
    (['If-Match: "0V", "0", "", "é"'], 412, 412, 412),
    (["If-Match: *"], 200, 200, 412),
    (["If-Match: "], 412, 412, 412),
    (["If-None-Match: *"], 412, 304, 200),
    (['If-None-Match: "5", W/"V"'], 412, 304, 200),
    (['If-None-Match: "5", "0"'], 200, 200, 200),
    (['If-Match: "V"', 'If-None-Match: "V"'], 412, 304, 412),
    (['If-Match: "5"', 'If-None-Match: "V"'], 412, 412, 412),
    (["If-Match: *", 'If-None-Match: "5"'], 200, 200, 412),
    (["If-Match: V"], 400, 400, 400),
    (['If-None-Match: *, "5"'], 400, 400, 400),
    (['If-None-Match: "5" "6"'], 400, 400, 400),
    (["If-Unmodified-Since: Sat, 29 Oct 1994 19:43:31 GMT"], 400, 200, 400),
    (['If-Match: "V"', "If-Unmodified-Since: Sat, 29 Oct 1994 19:43:31 GMT"], 200, 200, 412),
]


@pytest.mark.parametrize(("headers", "write", "read", "create"), CASES, ids=str)
def test_conditions(cluster, key, headers, write, read, create):
    def send(method, tag, body=None):
        given = [header.replace("V", tag.strip('"')) for header in headers]
        return call(cluster, method, key, body, *given)

    assert send("GET", "7").status == (400 if read == 400 else 404)
    assert send("PUT", "7", b"1").status == create
    assert call(cluster, "HEAD", key).status == (200 if create == 200 else 404)
    tag = call(cluster, "PUT", key, b"1").headers["ETag"]
    for method in ("GET", "HEAD"):
        answer = send(method, tag)
        assert (answer.status, answer.headers["ETag"]) == (read, tag if read < 400 else None)
    written = send("PUT", tag, b"2")
    assert written.status == write
    assert write != 412 or code(written) == "precondition_failed"
    now = call(cluster, "GET", key)
    assert now.headers["ETag"] == written.headers.get("ETag", tag)
    assert now.headers["ETag"] == f'"{json.loads(now.text)["version"]}"'
    assert send("DELETE", now.headers["ETag"]).status == write
    assert call(cluster, "GET", key).status == (404 if write == 200 else 200)


def test_one_of_many_conditional_writers_wins(cluster, key):
    def race(header):
        with ThreadPoolExecutor(12) as threads:
            answers = list(
                threads.map(lambda _: call(cluster, "PUT", key, b"1", header), range(12))
            )
        assert sorted(answer.status for answer in answers) == [200] + [412] * 11
        return call(cluster, "GET", key).headers["ETag"]

    race(f'If-Match: "1", {race("If-None-Match: *")}')


def test_conditions_are_part_of_what_a_repeat_must_repeat(cluster, key):
    first, second = (f"Idempotency-Key: {key}{number}" for number in (1, 2))
    created = call(cluster, "PUT", key, b"1", first, "If-None-Match: *")
    again = call(cluster, "PUT", key, b"1", first, "If-None-Match: *")
    assert (again.status, again.headers["ETag"]) == (200, created.headers["ETag"])
    for other in ([], ["If-Match: *"], ['If-None-Match: "é"']):
        assert code(call(cluster, "PUT", key, b"1", first, *other)) == "bad_request"
    for _ in range(2):
        assert call(cluster, "PUT", key, b"2", second, "If-None-Match: *").status == 412
        call(cluster, "DELETE", key)


def test_conditions_go_with_the_options(cluster):
    key = "/v1/kv/conditions/options"
    tag = call(cluster, "PUT", key + "?ttl=99", b"1", "If-None-Match: *").headers["ETag"]
    assert call(cluster, "GET", key).headers["Cache-Control"] == "no-store"
    assert call(cluster, "PUT", key + "?if_version=5", b"2", f"If-Match: {tag}").status == 409
    assert call(cluster, "PUT", key + "?keep_ttl=true", b"2", f"If-Match: {tag}").status == 200
    past = key + "?as_of=" + tag.strip('"')
    assert call(cluster, "GET", past, None, f"If-None-Match: {tag}").status == 304


@pytest.mark.parametrize("header", ['If-Match: "5"', "If-None-Match: *"])
def test_a_route_that_cannot_check_a_condition_refuses_it(cluster, header):
    body = b'{"ops": [{"op": "put", "key": "conditions/never", "value": 1}]}'
    for target in ("/v1/atomic", "/v1/txns", "/v1/txns/none/commit"):
        assert "`check`" in call(cluster, "POST", target, body, header).text
    assert call(cluster, "GET", "/v1/kv/conditions/never").status == 404
    assert call(cluster, "GET", "/v1/kv?limit=1", None, header).status == 200


@pytest.mark.parametrize(
    "target",
    ["/v1/kv/conditions/head", "/v1/kv/conditions/none", "/", "/v1/health", "/openapi.json"],
)
def test_head_is_get_without_the_body(cluster, target):
    call(cluster, "PUT", "/v1/kv/conditions/head", b"1")
    whole, bare = call(cluster, "GET", target), call(cluster, "HEAD", target)
    assert bare.status == whole.status
    for name in ("Content-Type", "Content-Length", "ETag"):
        assert bare.headers[name] == whole.headers[name]


@pytest.mark.parametrize("target", ["/v1/watch", "/metrics", "/v1/kv", "/v1/kv/conditions/none"])
def test_nothing_follows_the_answer_to_head(cluster, target):
    with dial(cluster) as connection:
        connection.sendall(head(f"HEAD {target}", "Connection: close"))
        received = until_closed(connection)
    assert received[9:12] in (b"200", b"404")
    assert received.partition(b"\r\n\r\n")[2] == b""


@pytest.mark.parametrize(
    ("method", "target", "allowed"),
    [
        ("POST", "/v1/kv/k", "GET, HEAD, PUT, DELETE"),
        ("PATCH", "/v1/kv/?key=k", "GET, HEAD, PUT, DELETE"),
        ("DELETE", "/v1/kv", "GET, HEAD"),
        ("HEAD", "/v1/sql", "POST"),
        ("GET", "/v1/txns/t/commit", "POST"),
        ("PUT", "/openapi.json", "GET, HEAD"),
    ],
)
def test_a_wrong_method_is_told_the_right_ones(cluster, method, target, allowed):
    answer = call(cluster, method, target)
    assert (answer.status, answer.headers["Allow"]) == (405, allowed)


def test_part_of_a_value_is_not_taken_for_the_whole(cluster, key):
    with dial(cluster) as connection:
        headers = "Content-Range: bytes 0-0/5", "Content-Length: 1", "Connection: close"
        connection.sendall(head(f"PUT {key}", *headers) + b"1")
        assert until_closed(connection)[9:12] == b"400"
    assert call(cluster, "GET", key).status == 404
