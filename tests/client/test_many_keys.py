"""Many keys in one call, bytes as values, leases and a leader's value, through both clients."""

import pytest

import quorlite


def test_many_keys_share_a_commit_and_a_snapshot(db, prefix):
    a, b, absent = (prefix + name for name in "abc")
    version = db.put_many({a: None, b: [2]}, ttl=100)
    assert [db.get_item(key).version for key in (a, b)] == [version] * 2
    with db.transaction() as txn:
        txn.put_many({a: 1}, keep_ttl=True)
        assert txn.get_many([a, absent], for_update=True) == {a: 1}
    assert db.get_item(a).ttl
    assert db.get_many(iter([b, absent, a, b]), as_of=version) == {b: [2], a: None}
    assert db.get_many([]) == {}
    for wrong in ({absent: 1, a: {1}}, {absent: 1, "": 1}, {absent: 1, 5: 1}, [absent]):
        with pytest.raises(quorlite.BadRequest):
            db.put_many(wrong)
    with pytest.raises(quorlite.BadRequest, match="list of keys"):
        db.get_many(a)
    assert db.get(absent) is None


def test_bytes_and_dicts_that_resemble_them_come_back_as_they_were(db, key):
    watch = db.watch(key)
    value = [b"", bytes(range(256)), {"in": bytearray(b"\0")}, {"$base64": "AA=="}]
    value += [{name: "AA=="} for name in ("$quorlite_bytes", "$$quorlite_bytes")]
    value += [{"$quorlite_bytes": b"\xff"}, {"$quorlite_bytes": "AA==", "more": 1}]
    db.put(key, value)
    assert db.get(key) == next(db.scan(key)).value == watch.poll(30).changes[0].value == value
    db.put(key, quorlite.RawJSON('[{"$quorlite_bytes": "AP8Q"}, {"$quorlite_bytes": "é"}]'))
    assert db.get(key) == [b"\0\xff\x10", {"$quorlite_bytes": "é"}]


def test_a_lease_takes_its_keys_with_it(db, prefix):
    with db.lease(ttl=100) as lease:
        db.put(prefix + "a", 1, lease=lease)
        with db.transaction() as txn:
            txn.put(prefix + "b", 2, lease=lease.name)
        assert [item.lease for item in db.scan(prefix)] == [lease.name] * 2
        assert lease.held
    assert not lease.held and list(db.scan(prefix)) == []
    with pytest.raises(quorlite.BadRequest, match="not been acquired"):
        db.put(prefix + "a", 1, lease=lease)
    with pytest.raises(quorlite.CheckFailed, match="has ended"), db.lease() as lease:
        db.atomic([{"op": "revoke", "lease": lease.name}])
