"""The HTTP API of real processes, byte for byte."""

import asyncio
import json
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import quote, urlencode

import aiohttp
import jsonschema
import msgspec
import pytest
from openapi_spec_validator import validate

import quorlite
from quorlite.protocol.answers import Error
from quorlite.protocol.limits import MIB
from support import add, delete, get, keys_of, put, scan, sql


def caller(url):
    def call(method, target, body=None, **headers):
        if isinstance(body, dict):
            body = json.dumps(body)
        with closing(HTTPConnection(url.removeprefix("http://"), timeout=100)) as connection:
            connection.request(method, target, body, headers)
            response = connection.getresponse()
            assert response.headers["Content-Type"] == "application/json"
            call.text = response.read().decode()
        answer = json.loads(call.text)
        if response.status != 200:
            answer = msgspec.convert(answer, Error).error
        return response.status, answer

    return call


@pytest.fixture
def call(cluster):
    return caller(cluster.urls["n2"])


def test_awkward_keys_stay_apart(call):
    names = ["m/n", "m//n", "m%2Fn", "/m", "m/", "m/../n", "n", "..", "m n", "m+n", "m?n#o"]
    names += ["é", "e\u0301", "nul\0", "line\n"]
    targets = {f"http-keys/{name}": "/v1/kv/http-keys/" + quote(name, safe="/+") for name in names}
    for key, target in targets.items():
        assert call("PUT", target, json.dumps(key))[0] == 200
    left = sorted(targets)
    for key, target in targets.items():
        assert keys_of(call("GET", "/v1/kv?prefix=http-keys/")[1]) == left
        assert call("GET", target)[1]["value"] == key
        assert call("DELETE", target)[1]["deleted"] is True
        assert call("GET", target)[0] == 404
        left.remove(key)


@pytest.mark.parametrize("key", ["..", "/m", ".", "//"])
def test_a_path_is_not_normalised(call, key):
    call("PUT", f"/v1/kv/{key}", "1")
    assert call("GET", "/v1/kv/" + quote(key, safe=""))[1]["key"] == key
    assert call("DELETE", f"/v1/kv/{key}")[1]["deleted"] is True


@pytest.mark.parametrize("key", ["q/../r", "q//r", "q r+s", "q&ttl=1#?%2F", "é\0"])
def test_a_key_in_the_query_is_the_same_request(call, key):
    in_path, in_query = "/v1/kv/" + quote(key, safe=""), "/v1/kv/?" + urlencode({"key": key})
    once = {"Idempotency-Key": in_path}
    written = call("PUT", in_query + "&if_version=0&ttl=99", "1", **once)
    assert written[0] == 200
    assert call("PUT", in_path + "?if_version=0&ttl=99", "1", **once) == written
    assert call("PUT", in_query + "x&if_version=0&ttl=99", "1", **once)[0] == 400
    assert call("GET", in_query + "&consistency=strict")[1]["key"] == key
    assert call("DELETE", in_query)[1]["deleted"] is True
    assert call("GET", in_path)[0] == 404


def test_prefixes(call):
    top = "\U0010ffff"
    keys = ["j", "k", "k_1", "kx1", "K_2", "k😀", f"k{top}", f"k{top}z", "l"]
    call("POST", "/v1/atomic", {"ops": [put(f"http-p/{key}", 1) for key in keys]})
    for prefix, start, expected in [("k", "", 6), ("k", "a", 6), ("k_", "", 1), (f"k{top}", "", 2)]:
        target = f"/v1/kv?prefix=http-p/{quote(prefix)}&start={start}&end=&limit=&reverse=&cursor="
        assert len(call("GET", target)[1]["items"]) == expected
    assert len(call("GET", "/v1/kv?prefix=http-p/")[1]["items"]) == 9


@pytest.mark.parametrize(
    "text",
    [
        *("9007199254740993", "-9223372036854775808", "4.0", "1e400", "0.10000000000000000001"),
        *("null", "-0", "1" + "0" * 400, '"\\u0000"', '{"b":1,"a":[]}', "[" * 100 + "]" * 100),
        '"' + "[" * 300 + '\\""',
    ],
    ids=lambda text: text[:22],
)
def test_values_come_back_exactly(call, text):
    call("PUT", "/v1/kv/http-exact/1", text, **{"Content-Type": "text/plain"})
    call(
        "POST", "/v1/atomic", f'{{"ops": [{{"op":"put", "key":"http-exact/2", "value": {text}}}]}}'
    )
    assert call("GET", "/v1/kv?prefix=http-exact/")[0] == 200
    assert call.text.count(f'"value":{text},') == 2


@pytest.mark.parametrize(
    ("before", "by", "total"),
    [
        ("9007199254740993", "2", "9007199254740995"),
        ("0.1", "0.2", "0.3"),
        ("1.5", "2.5", "4.0"),
        ("1e2", "1", "101.0"),
        ("5", "-5", "0"),
    ],
)
def test_add_is_exact(call, before, by, total):
    call("PUT", "/v1/kv/http-add", before)
    call("POST", "/v1/atomic", f'{{"ops": [{{"op": "add", "key": "http-add", "by": {by}}}]}}')
    assert f'[{{"value":{total}}}]' in call.text


def ops(*operations):
    return "POST", "/v1/atomic", {"ops": [put("http-refused", 1), *operations]}


KEY = "/v1/kv/http-refused"
REFUSALS = [
    (("PUT", KEY, "hello"), "bad_request", "quotes"),
    (("PUT", KEY, ""), "bad_request", "JSON"),
    (("PUT", KEY, "NaN"), "bad_request", "JSON"),
    (("PUT", KEY, b'"\xff"'), "bad_request", "UTF-8"),
    (("PUT", KEY, '"\\ud800"'), "bad_request", "JSON"),
    (("PUT", KEY + "?if_verison=1", "1"), "bad_request", "if_verison"),
    (("PUT", KEY + "?if_version=-1", "1"), "bad_request", "if_version"),
    (("PUT", KEY + "?if_version=", "1"), "bad_request", "if_version"),
    (("PUT", KEY + "?if_version=0&if_version=1", "1"), "bad_request", "twice"),
    (("PUT", KEY + "?if_version=9", "1"), "check_failed", "http-refused"),
    (("PUT", KEY + "?ttl=0", "1"), "bad_request", "ttl"),
    (("PUT", KEY + "%ff", "1"), "bad_request", "UTF-8"),
    (("PUT", "/v1/kv/", "1"), "bad_request", "empty"),
    (("PUT", "/v1/kv/?key=", "1"), "bad_request", "empty"),
    (("PUT", "/v1/kv/?key=http-refused&key=b", "1"), "bad_request", "twice"),
    (("PUT", "/v1/kv/?key=http-refused&if_version=9", "1"), "check_failed", "http-refused"),
    (("PUT", "/v1/kv/?key=%ff", "1"), "bad_request", "UTF-8"),
    (("PUT", KEY + "?key=b", "1"), "bad_request", "key"),
    (("PUT", "/v1/kv/" + "%C3%A9" * 2049, "1"), "too_large", "key_bytes"),
    (("PUT", "/v1/kv/" + "k" * 70_000, "1"), "too_large", "key_bytes"),
    (("PUT", KEY, '"' + "x" * 4 * MIB + '"'), "too_large", "value_bytes"),
    (("PUT", KEY, " " * 32 * MIB + "1"), "too_large", "request_bytes"),
    (("PUT", KEY, "[" * 101 + "]" * 101), "too_large", "json_depth"),
    (("PUT", KEY, "[" * 1_000_000), "too_large", "json_depth"),
    (("POST", KEY, "1"), "method_not_allowed", "PUT"),
    (("GET", KEY + "?consistency=any"), "bad_request", "stale"),
    (("GET", "/v1/kv?limit=0"), "bad_request", "limit"),
    (("GET", "/v1/kv?cursor=abc"), "bad_request", "cursor"),
    (("GET", "/v1/locate"), "bad_request", "key"),
    (("GET", "/v2/kv"), "not_found", "route"),
    (("POST", "/v1/txns/nothing/commit"), "unknown_txn", "nothing"),
    (("POST", "/v1/txns", {"retry_of": "x"}), "bad_request", "retry_of"),
    (("POST", "/v1/atomic", "[]"), "bad_request", "object"),
    (("POST", "/v1/atomic", {}), "bad_request", "ops"),
    (("POST", "/v1/atomic", {"ops": [], "extra": {}}), "bad_request", "extra"),
    (ops({"op": "swap"}), "bad_request", "swap"),
    (ops({"op": "put", "key": "k"}), "bad_request", "value"),
    (ops(get("k", forupdate=True)), "bad_request", "forupdate"),
    (ops(get(5)), "bad_request", "key"),
    (ops(get("")), "bad_request", "key"),
    (ops(add("k", "1")), "bad_request", "by"),
    (ops(add("k", True)), "bad_request", "by"),
    (ops(put("http-refused", "text"), add("http-refused", 1)), "bad_request", "text"),
    (ops(add("http-refused", 1, max=1)), "check_failed", "max"),
]


@pytest.mark.parametrize(("sent", "code", "named"), REFUSALS, ids=range(len(REFUSALS)))
def test_bad_requests_name_their_cause_and_write_nothing(call, sent, code, named):
    status, error = call(*sent)
    assert (error.code, error.retryable) == (code, False)
    assert status == quorlite.protocol.errors.ERRORS_BY_CODE[code].status
    assert named in error.message
    assert call("GET", KEY)[0] == 404


def test_a_web_page_cannot_write(call):
    assert call(*ops(), Origin="http://example.test")[0] == 403


def test_answers_have_the_documented_shapes(call):
    document = call("GET", "/openapi.json")[1]
    validate(document)
    unseen = {
        (method, path)
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
        if "application/json" in operation["responses"]["200"]["content"]
    }

    def shaped(method, path, options="", body=None, **subject):
        status, answer = call(method.upper(), path.format(**subject) + options, body)
        assert status == 200
        content = document["paths"][path][method]["responses"]["200"]["content"]
        schema = content["application/json"]["schema"]
        jsonschema.validate(answer, schema | {"components": document["components"]})
        unseen.discard((method, path))
        return answer

    key = "http-shape"
    everything = [add(key, 1), get(key), scan(key), delete(key), put(key, 1)]
    shaped("get", "/v1/health")
    assert [node["up"] for node in shaped("get", "/v1/status")["nodes"]] == [True] * 3
    assert sorted(shaped("get", "/v1/locate", "?key=k")["replicas"]) == ["n1", "n2", "n3"]
    version = shaped("put", "/v1/kv/{key}", body="1", key=key)["version"]
    assert shaped("get", "/v1/changes", f"?prefix={key}&after={version - 1}&wait=2")["commits"]
    shaped("get", "/v1/kv/{key}", "?consistency=stale", key=key)
    shaped("get", "/v1/kv", f"?prefix={key}")
    shaped("delete", "/v1/kv/{key}", key=key)
    shaped("put", "/v1/kv/", f"?key={key}", body="1")
    shaped("get", "/v1/kv/", f"?key={key}")
    shaped("delete", "/v1/kv/", f"?key={key}")
    shaped("post", "/v1/sql/cancel", body={"id": "nothing"})
    shaped("get", "/v1/sql/progress", "?id=nothing")
    shaped("post", "/v1/atomic", body={"ops": everything})
    shaped("post", "/v1/sql", body={"sql": "SELECT 1, 2.5, 'a', x'00', NULL, 9e999"})
    shaped("post", "/v1/sql/{id}/cancel", id="nothing")
    for ending in ("commit", "rollback"):
        txn = shaped("post", "/v1/txns")["txn"]
        shaped("post", "/v1/txns/{txn}", body={"ops": everything}, txn=txn)
        shaped("post", "/v1/txns/{txn}/" + ending, txn=txn)

    select = {"sql": "SELECT 1, 2.5, 'a', x'00', NULL"}
    requests = [
        {"type": "execute", "stmt": select},
        {"type": "batch", "batch": {"steps": [{"stmt": select}, {"stmt": {"sql": "wrong"}}]}},
        {"type": "describe", **select},
        {"type": "sequence", "sql": "wrong"},
        {"type": "get_autocommit"},
        {"type": "close"},
    ]
    for hrana in ("/v2", "/v3"):
        shaped("get", hrana)
        shaped("post", f"{hrana}/pipeline", body={"requests": requests})

    shaped("get", "/v1/traffic")
    shaped("post", "/v1/txns", body={"ops": [put(key, 2)]})
    listed = shaped("get", "/v1/activity")["transactions"]
    [ours] = [txn for txn in listed if key in (txn["statement"] or "")]
    shaped("post", "/v1/activity/cancel", body={"id": ours["id"]})

    created = shaped("post", "/v1/sql", body={"sql": "CREATE TABLE shape (id INTEGER PRIMARY KEY)"})
    shaped("post", "/v1/restore/clock", body={"version": created["version"]})
    shaped("post", "/v1/restore/ids", body={"table": "shape", "highest_id": 5})
    written = shaped(
        "post", "/v1/restore/rows", body={"ops": [sql("INSERT INTO shape VALUES (1)")]}
    )
    shaped("get", "/v1/backup/manifest", f"?version={written['version']}")
    shaped("get", "/v1/backup/rows", f"?version={written['version']}&table=shape")
    select, at = {"sql": "SELECT * FROM shape"}, f"?version={written['version']}"
    shaped("post", "/v1/partitions", at, select)
    shaped("post", "/v1/partitions/rows", at + "&shards=0,1", select)
    shaped("post", "/v1/sql", body={"sql": "DROP TABLE shape"})
    shaped("post", "/v1/cluster/set", body={"foreign_keys": True})
    shaped("post", "/v1/verify/pages", body={"node": "n1"})
    shaped("post", "/v1/verify/rows", body={})
    shaped("get", "/v1/verify/damage")
    shaped("post", "/v1/verify/accept-loss")
    # These would change the cluster that all tests share.
    assert unseen == {("post", "/v1/cluster/remove"), ("post", "/v1/cluster/replicas")}


async def test_a_client_that_hangs_up_leaves_a_whole_commit_and_no_lock(cluster, call):
    holder = call("POST", "/v1/txns", {"ops": [put("http-gone/a", 0)]})[1]["txn"]
    body = {"ops": [add("http-gone/a", 1), add("http-gone/b", 1)]}
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=0.5)) as session:
        with pytest.raises(TimeoutError):
            await session.post(cluster.urls["n2"] + "/v1/atomic", json=body)
    call("POST", f"/v1/txns/{holder}/commit")
    assert call("POST", "/v1/atomic", body)[1]["results"] == [{"value": 2}, {"value": 2}]


async def test_a_body_sent_after_100_continue(cluster):
    async with aiohttp.ClientSession(cluster.urls["n1"]) as session:
        response = await session.put("/v1/kv/http-expect", json="x" * MIB, expect100=True)
        assert response.status == 200


@pytest.mark.long
async def test_limits_come_from_the_config():
    limits = {"concurrent_requests": 2, "open_transactions": 1, "transaction_rows": 3}
    with quorlite.local_cluster(1, limits=limits | {"result_bytes": 200}) as cluster:
        call = caller(cluster.url)
        rows = [put(key, "x" * 100) for key in "abcd"]
        assert "transaction_rows" in call("POST", "/v1/atomic", {"ops": rows})[1].message
        assert call("POST", "/v1/atomic", {"ops": rows[:3]})[0] == 200
        assert "result_bytes" in call("POST", "/v1/atomic", {"ops": [scan()]})[1].message
        page = call("GET", "/v1/kv")[1]
        assert keys_of(page) + keys_of(call("GET", "/v1/kv?cursor=" + page["cursor"])[1]) == [
            "a",
            "b",
        ]

        holder = call("POST", "/v1/txns", {"ops": [put("a", 0)]})[1]["txn"]
        assert call("POST", "/v1/txns")[0] == 429
        call("POST", f"/v1/txns/{holder}/rollback")
        call("POST", "/v1/txns", {"ops": [put("a", 0)]})
        async with aiohttp.ClientSession(cluster.url) as session:
            writes = [asyncio.ensure_future(session.put("/v1/kv/a", json=1)) for _ in range(3)]
            (refused,), waiting = await asyncio.wait(writes, return_when=asyncio.FIRST_COMPLETED)
            assert (await refused.result().json())["error"]["code"] == "overloaded"
            assert call("GET", "/v1/health")[0] == 200
            for write in waiting:
                write.cancel()
