"""A new client whose given node is down goes to the members that earlier clients found."""

import json
import time

import pytest

from quorlite import Unauthorized, Unavailable


def answer_with(proxy, **changes):
    def change(relay):
        relay.answer(200, json.dumps(json.loads(relay.forward()[1]) | changes).encode())

    proxy.on("/v1/status", change)


def test_the_members_serve_while_the_given_node_is_down(connect, proxy, key):
    proxy.lose_request("/v1/status")
    with pytest.raises(Unavailable):
        connect(proxy.url)
    connect(proxy.url)
    proxy.lose_request("/v1/status", times=2)
    connect(proxy.url).put(key, 1)
    assert proxy.requests("PUT") == []
    with pytest.raises(Unavailable):
        connect(proxy.url, discover=False)
    assert connect(proxy.url).get(key) == 1
    assert len(proxy.requests("/v1/kv")) == 1


def test_members_of_another_cluster_are_refused(connect, proxy):
    connect(proxy.url)
    answer_with(proxy, cluster="a new one")
    connect(proxy.url)
    proxy.lose_request("/v1/status")
    with pytest.raises(Unavailable, match="another cluster"):
        connect(proxy.url)


def test_a_client_of_the_old_cluster_does_not_bring_it_back(connect, proxy, key):
    old = connect(proxy.url)
    answer_with(proxy, cluster="a new one", nodes=[])
    connect(proxy.url)
    proxy.lose_request("", times=2)
    old.get(key)
    with pytest.raises(Unavailable):
        connect(proxy.url)


def test_a_refused_token_is_not_tried_elsewhere(connect, proxy):
    connect(proxy.url)
    proxy.refuse("/v1/status", Unauthorized)
    with pytest.raises(Unauthorized):
        connect(proxy.url)


def test_members_are_judged_by_the_new_clients_own_rules(connect, proxy, monkeypatch):
    connect(proxy.url)
    monkeypatch.setattr("quorlite._transport.access.Access.url_of", lambda *_: None)
    proxy.lose_request("/v1/status")
    with pytest.raises(Unavailable):
        connect(proxy.url)


def test_a_frozen_node_is_waited_for_once(connect, proxy, monkeypatch, key):
    monkeypatch.setattr("quorlite._transport.memory.SLOW_FAILURE_SECONDS", 0.02)
    connect(proxy.url)
    proxy.on("/v1/status", lambda _: time.sleep(0.03))
    for _ in range(3):
        connect(proxy.url).get(key)
    assert len(proxy.seen) == 2
