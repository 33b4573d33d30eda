"""A proxy loses or replaces answers. A write applies once, and doubt is never called failure."""

import json
import time

import pytest

import quorlite
from quorlite import (
    BadRequest,
    CheckFailed,
    Conflict,
    Deadlock,
    OutcomeUnknown,
    Overloaded,
    QuorliteError,
    TransactionExpired,
    Unavailable,
)
from quorlite.protocol.errors import DataLost


@pytest.fixture
def proxied(connect, proxy):
    return connect(proxy.url, discover=False)


@pytest.fixture
def impatient(proxied, monkeypatch):
    """Soon stops resending, though unlike a short timeout it cuts no slow attempt short."""
    monkeypatch.setattr("quorlite._transport.router._retry_seconds", lambda *_: 0.1)
    return proxied


def test_each_kind_of_write_is_applied_once(proxied, proxy, key):
    for request in ("PUT", "/v1/atomic", "/commit", "DELETE"):
        proxy.lose_answer(request, times=2)
    proxied.put(key, 1, if_version=0)
    assert proxied.add(key, 10) == 11
    with proxied.transaction() as txn:
        txn.add(key, 100)
    assert proxied.get_item(key) == quorlite.Item(key, "111", txn.version)
    assert proxied.delete(key) is True
    assert proxy.faults == []


def test_another_node_answers_for_a_lost_commit(connect, cluster, proxy, key):
    db = connect([proxy.url, cluster.urls["n2"]])
    proxy.lose_answer("/commit")
    with db.transaction() as txn:
        txn.add(key, 1)
    assert db.get_item(key) == quorlite.Item(key, "1", txn.version)
    assert len(proxy.requests("/commit")) == 1


def test_a_failed_check_is_still_reported(proxied, proxy, key):
    proxy.lose_answer("PUT")
    with pytest.raises(CheckFailed):
        proxied.put(key, 1, if_version=7)


def test_refusals_after_a_lost_answer_prove_nothing(proxied, proxy, key):
    proxy.lose_answer("/v1/atomic")
    for error_type in (Unavailable, Overloaded, Conflict, Deadlock, OutcomeUnknown):
        proxy.refuse("/v1/atomic", error_type)
    assert proxied.add(key, 1) == 1
    assert proxy.faults == []


def test_unresolved_doubt_carries_the_key_that_resolves_it(impatient, db, proxy, key):
    proxy.lose_answer("/v1/atomic")
    proxy.refuse("/v1/atomic", Unavailable, times=1000)
    with pytest.raises(OutcomeUnknown) as raised:
        impatient.add(key, 1)
    assert db.add(key, 1, idempotency_key=raised.value.idempotency_key) == 1
    assert db.get(key) == 1


@pytest.fixture
def forgetful(connect, proxy):
    """A client of a node that says it remembers idempotency keys for a moment."""

    def shorten(relay):
        status = json.loads(relay.forward()[1])
        assert status["idempotency_seconds"] == 600
        relay.answer(200, json.dumps(status | {"idempotency_seconds": 0.2}).encode())

    proxy.on("/v1/status", shorten)
    return connect(proxy.url, discover=False, timeout=100)


def test_nothing_is_resent_once_its_key_may_be_forgotten(forgetful, proxy, key):
    proxy.lose_answer("/v1/atomic")
    proxy.refuse("/v1/atomic", Unavailable, times=1000)
    with pytest.raises(OutcomeUnknown, match="forgotten") as raised:
        forgetful.add(key, 1)
    sent = len(proxy.requests("/v1/atomic"))
    with pytest.raises(OutcomeUnknown, match="forgotten"):
        forgetful.add(key, 1, idempotency_key=raised.value.idempotency_key)
    assert len(proxy.requests("/v1/atomic")) == sent


def test_a_late_commit_is_not_told_that_it_failed(forgetful, proxy, key):
    proxy.on("/commit", lambda relay: (relay.forward(), time.sleep(0.2)))
    txn = forgetful.transaction()
    txn.put(key, 1)
    for _ in range(2):
        with pytest.raises(OutcomeUnknown, match="forgotten"):
            txn.commit()
    assert len(proxy.requests("/commit")) == 1


def test_a_repeat_that_is_refused_is_still_in_doubt(connect, proxy, key):
    db = connect(proxy.url, discover=False)
    proxy.refuse("PUT", QuorliteError)
    with pytest.raises(OutcomeUnknown) as raised:
        db.put(key, 1)
    proxy.refuse("PUT", Conflict)
    assert db.put(key, 1, idempotency_key=raised.value.idempotency_key)


def test_a_node_that_dies_with_the_answer_leaves_doubt(impatient, proxy, key):
    proxy.on("PUT", lambda relay: (proxy.close(), relay.forward()))
    with pytest.raises(OutcomeUnknown):
        impatient.put(key, 1)


def test_a_fault_in_the_node_leaves_doubt(proxied, proxy, key):
    proxy.refuse("PUT", QuorliteError)
    with pytest.raises(OutcomeUnknown):
        proxied.put(key, 1)


def test_a_refusal_without_doubt_is_reported_as_it_is(proxied, proxy, key, monkeypatch):
    proxy.refuse("PUT", Conflict)
    with pytest.raises(Conflict):
        proxied.put(key, 1)
    monkeypatch.setattr("quorlite._transport.router.UNAVAILABLE_SECONDS", 0)
    proxy.refuse("PUT", Unavailable)
    with pytest.raises(Unavailable, match="Refused"):
        proxied.put(key, 1)
    proxy.refuse("PUT", Overloaded, times=3)
    assert proxied.put(key, 1, if_version=0)


def test_a_gateways_error_page_is_judged_by_its_status(proxied, proxy, key):
    def too_long(relay):
        relay.answer(414, b"<html>")

    proxy.on("/v1/atomic", too_long)
    with pytest.raises(BadRequest, match="HTTP 414"):
        proxied.add(key, 1)
    proxy.on("/v1/atomic", lambda relay: (relay.forward(), relay.answer(502, b"<html>")))
    proxy.on("/v1/atomic", too_long)
    assert proxied.add(key, 1) == 1


def test_a_slow_answer_from_a_live_node_is_waited_for(proxied, proxy, key, monkeypatch):
    def answer_after_many_probes(relay):
        while len(proxy.requests("/v1/health")) < 10 and len(proxy.requests("PUT")) == 1:
            time.sleep(0.005)
        relay.answer(*relay.forward())

    monkeypatch.setattr("quorlite._transport.nodes.PROBE_AFTER_SECONDS", 0.005)
    proxy.on("PUT", answer_after_many_probes)
    proxied.put(key, 1)
    assert len(proxy.requests("PUT")) == 1


def test_the_timeout_ends_a_wait_on_a_live_node(cluster, key):
    with (
        quorlite.connect(cluster.url) as db,
        quorlite.connect(cluster.url, timeout=1) as hurried,
        db.transaction() as holder,
    ):
        holder.put(key, 1)
        with pytest.raises(OutcomeUnknown):
            hurried.put(key, 2)


def test_an_op_is_never_sent_twice(proxied, proxy, key):
    with pytest.raises(TransactionExpired), proxied.transaction() as txn:
        proxy.lose_answer("/v1/txns/")
        txn.add(key, 1)
    assert proxied.add(key, 5) == 5


def test_an_unresolved_commit_can_be_asked_about_again(impatient, proxy, key):
    txn = impatient.transaction()
    txn.add(key, 1)
    proxy.lose_answer("/commit", times=1000)
    with pytest.raises(OutcomeUnknown):
        txn.commit()
    with pytest.raises(BadRequest, match="too late"):
        txn.rollback()
    proxy.faults.clear()
    assert txn.commit() == impatient.get_item(key).version


def test_transactional_does_not_rerun_an_unresolved_commit(proxy, key):
    runs = []
    proxy.refuse("/commit", QuorliteError)
    with quorlite.connect(proxy.url, discover=False) as db, pytest.raises(OutcomeUnknown):
        quorlite.transactional(lambda txn: runs.append(txn.add(key, 1)))(db)
    assert runs == [1]


def test_a_commit_that_never_arrived_applies_once(proxy, key):
    proxy.lose_request("/commit")
    with quorlite.connect(proxy.url, discover=False) as db:
        quorlite.transactional(lambda txn: txn.add(key, 1))(db)
        assert db.get(key) == 1


def test_a_lost_row_after_a_lost_answer_proves_nothing(impatient, db, proxy, key):
    proxy.lose_answer("/v1/atomic")
    proxy.refuse("/v1/atomic", DataLost, times=1000)
    with pytest.raises(OutcomeUnknown):
        impatient.add(key, 1)
    assert db.get(key) == 1
