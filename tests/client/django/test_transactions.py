"""`atomic` loses nothing silently, `select_for_update` locks, and a rerun doubles nothing."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import BytesIO
from itertools import count

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import IntegrityError, OperationalError, connection, transaction
from django.db.models import F
from django.db.models.signals import pre_save
from django.test import Client, override_settings

from quorlite.dbapi import _connection
from quorlite.django import outcome_is_unknown, transactional
from quorlite.protocol.errors import Conflict, Unavailable

RAISE = "UPDATE shop_account SET balance = balance + 100"


def balance(client):
    return client.execute("SELECT balance FROM shop_account WHERE id = 1").fetchone()[0]


def test_atomic_refuses_to_overwrite_a_change_and_its_reads_block_nobody(shop, other):
    with pytest.raises(OperationalError, match="database is locked"), transaction.atomic():
        account = shop.Account.objects.get()
        other.execute(RAISE)
        account.save()
    assert shop.Account.objects.get().balance == 110


def test_a_savepoint_undoes_its_own_block(shop, other):
    with transaction.atomic():
        shop.Account.objects.update(balance=11)
        with pytest.raises(IntegrityError), transaction.atomic():
            shop.Account.objects.update(balance=12)
            shop.Account.objects.create(name="ada")
    assert balance(other) == 11


def test_a_conflict_that_is_caught_outside_an_inner_block_still_fails_the_outer(shop, other):
    with pytest.raises(OperationalError), transaction.atomic():
        account = shop.Account.objects.get()
        other.execute(RAISE)
        with suppress(OperationalError), transaction.atomic():
            account.save()
    assert shop.Account.objects.get().balance == 110


def test_select_for_update_locks(shop, other):
    accounts = shop.Account.objects
    second = accounts.create(name="bob")
    orders = [shop.Order.objects.create(account=account) for account in accounts.order_by("pk")]
    other.execute("BEGIN IMMEDIATE")
    other.execute("SELECT * FROM shop_account WHERE id = 1 FOR UPDATE")
    other.execute("SELECT * FROM shop_order WHERE id = ? FOR UPDATE", [orders[0].pk])
    with transaction.atomic():
        with pytest.raises(OperationalError, match="locked"), transaction.atomic():
            accounts.select_for_update(nowait=True, no_key=True).get(pk=1)
        assert accounts.select_for_update(skip_locked=True).first() == second
        assert list(accounts.select_for_update(skip_locked=True).filter(balance__gte=0)) == [second]
        joined = shop.Order.objects.select_related("account")
        assert joined.select_for_update(skip_locked=True, of=["self"]).first() == orders[1]
        with pytest.raises(other.OperationalError, match="locked"):
            other.execute("SELECT * FROM shop_account WHERE id = ? FOR UPDATE NOWAIT", [second.pk])


def test_concurrent_deposits_all_count(shop, other):
    @transactional
    def deposit():
        account = shop.Account.objects.get(pk=1)
        account.balance += 1
        account.save()

    def deposit_often(_):
        for _ in range(5):
            deposit()
        connection.close()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(deposit_often, range(4)))
    assert balance(other) == 30


@pytest.fixture
def runs():
    return []


@pytest.fixture
def deposit(shop, runs):
    @transactional
    def add_one(then=lambda: None):
        runs.append(shop.Account.objects.update(balance=F("balance") + 1))
        then()

    return add_one


@pytest.fixture
def proxied(reconnect, proxy, monkeypatch):
    monkeypatch.setattr(_connection, "DEFAULT_TIMEOUT_SECONDS", 0.5)
    reconnect(HOST=proxy.url, OPTIONS={"discover": False})
    return proxy


def test_a_commit_whose_answer_is_lost_counts_once(deposit, runs, proxied, other):
    proxied.lose_answer("/commit")
    deposit()
    assert (len(runs), balance(other)) == (1, 11)


def test_a_commit_in_doubt_is_reported_as_such_and_never_rerun(deposit, runs, proxied, other):
    def fail_from_the_commit_on():
        proxied.lose_answer("/commit")
        proxied.lose_request("/v1/", times=1000)

    with pytest.raises(OperationalError) as raised:
        deposit(fail_from_the_commit_on)
    assert outcome_is_unknown(raised.value)
    assert (len(runs), balance(other)) == (1, 11)
    proxied.faults.clear()
    deposit()
    assert balance(other) == 12


def test_a_refused_commit_is_rerun(deposit, runs, proxied, other):
    proxied.refuse("/commit", Conflict)
    deposit()
    assert (len(runs), balance(other)) == (2, 11)


def test_a_cluster_that_is_down_is_tried_only_twice(deposit, runs, proxied):
    proxied.refuse("/commit", Unavailable, times=3)
    with pytest.raises(OperationalError) as raised:
        deposit()
    assert len(runs) == 2
    assert not outcome_is_unknown(raised.value)


def conflict():
    raise OperationalError("database is locked") from Conflict("A row has changed.")


def test_a_conflict_in_a_hook_does_not_repeat_the_commit(deposit, runs, other):
    with pytest.raises(OperationalError):
        deposit(lambda: transaction.on_commit(conflict))
    assert (len(runs), balance(other)) == (1, 11)


def test_only_the_outermost_transaction_is_rerun(deposit, runs, other):
    with pytest.raises(OperationalError), transaction.atomic():
        deposit(conflict)
    assert len(runs) == 1
    transactional(lambda: deposit(lambda: len(runs) == 2 and conflict()))()
    assert (len(runs), balance(other)) == (3, 11)


def test_reruns_end_in_time(shop):
    with pytest.raises(OperationalError):
        transactional(seconds=0.05)(conflict)()


@pytest.fixture
def meanwhile(shop):
    """Each of these is called in one attempt of the view, between its read and its write."""
    from shop.urls import has_read

    steps = []

    def take_a_step(**_):
        if steps:
            steps.pop(0)()

    has_read.connect(take_a_step)
    yield steps
    has_read.disconnect(take_a_step)


def post(client):
    return client.post("/deposit", {"amount": BytesIO(b"5")})


def test_a_request_is_rerun_with_its_body_and_a_fresh_session(meanwhile, other):
    client = Client()
    assert post(client).content == b"15 on visit 1"
    meanwhile.append(lambda: other.execute(RAISE))
    assert post(client).content == b"120 on visit 2"


@pytest.mark.parametrize("refused_save", [1, 2], ids=["new session", "known session"])
def test_a_refused_save_of_the_session_is_rerun_without_the_view(shop, other, refused_save):
    from django.contrib.sessions.models import Session

    saves = count(1)

    def overtake(**_):
        if next(saves) == refused_save:
            shop.Account.objects.get()
            other.execute(RAISE)

    client = Client()
    pre_save.connect(overtake, Session)
    try:
        answers = [post(client).content for _ in range(3)]
    finally:
        pre_save.disconnect(overtake, Session)
    assert [answer.split()[-1] for answer in answers] == [b"1", b"2", b"3"]
    assert balance(other) == 125


def write_first(get_response):
    def handle(request):
        with connection.cursor() as cursor:
            cursor.execute("UPDATE shop_account SET balance = balance + 1000")
        return get_response(request)

    return handle


def test_a_request_that_has_committed_anything_is_not_rerun(meanwhile, other):
    from django.conf import settings

    meanwhile.append(lambda: other.execute(RAISE))
    with (
        override_settings(MIDDLEWARE=[*settings.MIDDLEWARE, f"{__name__}.write_first"]),
        pytest.raises(OperationalError, match="locked"),
    ):
        post(Client())
    assert balance(other) == 1110


def test_the_middleware_refuses_to_come_after_the_session(shop):
    from django.conf import settings

    late = override_settings(MIDDLEWARE=[*settings.MIDDLEWARE[1:], settings.MIDDLEWARE[0]])
    with late, pytest.raises(ImproperlyConfigured, match="before SessionMiddleware"):
        post(Client())
