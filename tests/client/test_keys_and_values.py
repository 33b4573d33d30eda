import json
from decimal import Decimal
from urllib.parse import quote
from urllib.request import ProxyHandler, build_opener

import pytest

import quorlite
from quorlite import BadRequest, CheckFailed, RawJSON, TooLarge

AWKWARD_KEYS = [
    *("m/n", "m//n", "m%2Fn", "/m", "m/", "m/../n", "n", "..", "m n", "m+n", "m?n#o"),
    *("\u00e9", "e\u0301"),
]
LAST = "\U0010ffff"


def keys(items):
    return [item.key for item in items]


def put_all(db, values):
    db.atomic([{"op": "put", "key": key, "value": value} for key, value in values.items()])


@pytest.fixture(scope="module")
def private_cluster():
    with quorlite.local_cluster(nodes=1) as running:
        yield running


@pytest.fixture
def empty_db(connect, private_cluster):
    """For keys that a prefix would make harmless."""
    db = connect(private_cluster.url)
    db.delete_range("")
    return db


def test_awkward_keys_stay_apart(empty_db, private_cluster):
    for number, key in enumerate(AWKWARD_KEYS):
        empty_db.put(key, number)
    assert keys(empty_db.scan()) == sorted(AWKWARD_KEYS, key=str.encode)
    for number, key in enumerate(AWKWARD_KEYS):
        url = f"{private_cluster.url}/v1/kv/{quote(key)}"
        with build_opener(ProxyHandler({})).open(url) as response:
            assert json.load(response)["value"] == number
        assert empty_db.get(key) == number
        assert key in keys(empty_db.scan(key))
        assert empty_db.delete(key) is True
        assert set(keys(empty_db.scan())) == set(AWKWARD_KEYS[number + 1 :])


def test_a_prefix_is_not_a_pattern(empty_db):
    names = ["j", "k", "k_1", "kx1", "K_2", "k😀", f"k{LAST}", f"k{LAST}z", "l"]
    put_all(empty_db, dict.fromkeys(names, 1))
    counts = {prefix: len(list(empty_db.scan(prefix))) for prefix in ("k", "k_", f"k{LAST}", "")}
    assert counts == {"k": 6, "k_": 1, f"k{LAST}": 2, "": 9}
    assert len(list(empty_db.scan("k", start="a"))) == 6


def test_control_characters_and_the_longest_key_survive(db, prefix):
    for key in (prefix + "\0\r\n{}", prefix + "é" * ((4096 - len(prefix)) // 2)):
        version = db.put(key, 1)
        assert db.get_item(key) == quorlite.Item(key, "1", version)


@pytest.mark.parametrize("length", [4097, 1_000_000])
def test_a_long_key_is_too_large(db, length):
    with pytest.raises(TooLarge):
        db.put("é" * (length // 2 + 1), 1)


def test_numbers_come_back_exact(db, key):
    numbers = [9007199254740993, -9223372036854775808, 10**40, 4.0, -0.0, 0.1, 1e300, True]
    numbers += [Decimal("0.1234567890123456789012345"), Decimal("1e400"), Decimal("1e-400")]
    db.put(key, numbers)
    read = db.atomic([{"op": "get", "key": key}]).results[0]["value"]
    assert repr(db.get(key)) == repr(read) == repr(numbers)


def test_numbers_past_pythons_own_limits_do_not_break_a_scan(db, prefix):
    huge_exponent = RawJSON("1e99999999999999999999")
    put_all(db, {prefix + "a": 10**5000, prefix + "b": huge_exponent})
    assert [item.value for item in db.scan(prefix)] == [10**5000, huge_exponent]


def test_raw_json_is_sent_as_written(db, key):
    db.put(key, RawJSON('{"price":1.50}'))
    assert db.get_item(key).json == '{"price":1.50}'
    put_all(db, {key: [RawJSON("1E+2")]})
    assert db.get_item(key).json == "[1E+2]"


def test_null_is_not_absence(db, key):
    assert (db.get(key, "absent"), db.get_item(key)) == ("absent", None)
    db.put(key, None)
    assert (db.get(key, "absent"), db.get_item(key).json) == (None, "null")
    with db.transaction() as txn:
        assert (txn.get(key, "absent"), txn.get(key + "2", "absent")) == (None, "absent")


def test_what_would_change_is_refused(db, key):
    cycle = []
    cycle.append(cycle)
    smuggled_op = RawJSON('1},{"op":"put","key":"smuggled","value":2')
    for value in [
        *(float("nan"), [float("inf")], Decimal("NaN"), {1: "a"}, 1j, {1}, (1, 2), "\ud800"),
        *({"\udc00": 1}, object(), cycle, RawJSON(""), RawJSON("NaN"), smuggled_op),
    ]:
        with pytest.raises(BadRequest):
            db.put(key, value)
        with pytest.raises(BadRequest):
            put_all(db, {key: value})
    assert db.get_item(key) is None


def test_bad_arguments_are_refused(db, key):
    for call in [
        lambda: db.get(""),
        lambda: db.get(b"key"),
        lambda: db.put(7, 1),
        lambda: db.put("\ud800", 1),
        lambda: db.put(key, 1, if_version=False),
        lambda: db.put(key, 1, idempotency_key="a\r\nb"),
        lambda: db.put(key, 1, idempotency_key=""),
        lambda: db.atomic({"op": "get", "key": key}),
        lambda: db.atomic([{"op": "get", "key": key, "colour": "red"}]),
        lambda: db.delete_range(),
        lambda: next(db.scan(limit=-1)),
    ]:
        with pytest.raises(BadRequest):
            call()


def test_a_large_value_survives_and_a_larger_one_is_refused(db, key):
    db.put(key, "x" * 2_000_000)
    assert db.get(key) == "x" * 2_000_000
    with pytest.raises(TooLarge):
        db.put(key, "x" * 34_000_000)
    db.delete(key)


def test_versions_guard_writes(db, key):
    first = db.put(key, "a", if_version=0)
    with pytest.raises(CheckFailed, match=key):
        db.put(key, "b", if_version=0)
    second = db.put(key, "b", if_version=first)
    with pytest.raises(CheckFailed):
        db.delete(key, if_version=first)
    assert db.delete(key, if_version=second) is True
    assert db.delete(key) is False


def test_add_keeps_to_its_bounds(db, key):
    assert db.add(key, 5, max=5) == 5
    with pytest.raises(CheckFailed):
        db.add(key, -6, min=0)
    assert db.add(key, 0.5) == 5.5


def test_scan_pages_share_a_snapshot(db, prefix, monkeypatch):
    monkeypatch.setattr("quorlite._core.database.PAGE_ITEMS", 2)
    names = [prefix + letter for letter in "abcde"]
    put_all(db, dict.fromkeys(names, 1))
    assert keys(db.scan(prefix, limit=3, reverse=True)) == names[:1:-1]
    assert keys(db.scan(prefix, start=names[1], end=names[4])) == names[1:4]
    assert keys(db.scan(prefix, limit=0)) == []
    scan = db.scan(prefix)
    assert next(scan).key == names[0]
    assert db.delete_range(prefix, start=names[1]) == 4
    assert keys(scan) == names[1:]
    assert keys(db.scan(prefix)) == names[:1]


def test_status_and_locate(db, key):
    assert [node["name"] for node in db.status()["nodes"]] == ["n1", "n2", "n3"]
    assert sorted(db.locate(key)["replicas"]) == ["n1", "n2", "n3"]
