"""Transactions lose their node, their place on it, or the answer to their commit."""

import time

import pytest
from orm_models import BALANCES, Account, balances, open_accounts, url_of
from sqlalchemy import insert, select, text, update
from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session, sessionmaker

import quorlite
from quorlite.protocol.errors import SnapshotTooOld
from quorlite.sqlalchemy import OutcomeUnknown, transactional

DEPOSIT = update(Account).filter_by(id=1).values(balance=Account.balance + 1)


@pytest.fixture
def proxied(bank, proxy, make_engine):
    return make_engine(url_of(proxy.url, "?discover=false"))


def expire_next(proxy):
    proxy.refuse("/v1/txns/", quorlite.TransactionExpired)


def test_a_reader_keeps_its_snapshot_and_commits(bank, proxied, proxy):
    with proxied.begin() as connection:
        assert connection.scalars(BALANCES).all() == [10, 10, 10]
        with bank.begin() as other:
            other.execute(DEPOSIT)
        expire_next(proxy)
        for _ in range(2):
            assert connection.scalars(BALANCES).all() == [10, 10, 10]
    assert proxy.faults == []


def test_a_reader_may_write_if_what_it_read_stands(bank, proxied, proxy):
    with Session(proxied) as session, session.begin():
        account = session.get(Account, 2)
        nested = session.begin_nested()
        session.get(Account, 3)
        with bank.begin() as other:
            other.execute(DEPOSIT)
        expire_next(proxy)
        session.execute(DEPOSIT)
        nested.rollback()
        account.balance += 5
    assert (balances(bank), proxy.faults) == ([11, 15, 10], [])


@pytest.mark.parametrize("change", [DEPOSIT, text("ALTER TABLE account RENAME balance TO b")])
def test_a_reader_may_not_write_if_it_has_changed(bank, proxied, proxy, change):
    with proxied.connect() as connection:
        connection.scalar(select(Account.id).filter_by(id=2))
        expire_next(proxy)
        connection.scalar(select(Account.balance).filter_by(id=1))
        with bank.begin() as other:
            other.execute(change)
        with pytest.raises(OperationalError, match="locked"):
            connection.execute(insert(Account).values(id=4))
        with pytest.raises(OperationalError):
            connection.commit()


def test_a_reader_outlives_the_history_if_what_it_read_stands(bank, proxied, proxy):
    with proxied.connect() as connection:
        connection.scalar(select(Account.balance).filter_by(id=2))
        with bank.begin() as other:
            other.execute(DEPOSIT)
        proxy.refuse("/v1/txns/", quorlite.Conflict)
        proxy.refuse("/v1/atomic", SnapshotTooOld)
        assert connection.scalars(BALANCES).all() == [11, 10, 10]


def test_too_many_reads_are_not_repeated(proxied, proxy, monkeypatch):
    monkeypatch.setattr("quorlite.sqlalchemy._session.REPEATABLE_READS", 2)
    with proxied.connect() as connection:
        for _ in range(3):
            connection.execute(BALANCES)
        expire_next(proxy)
        with pytest.raises(OperationalError) as raised:
            connection.execute(DEPOSIT)
        assert raised.value.connection_invalidated


@pytest.mark.parametrize("first", [DEPOSIT, BALANCES.with_for_update()])
def test_losing_a_transaction_with_locks_is_a_disconnect(bank, proxied, proxy, first):
    with proxied.connect() as connection:
        connection.execute(first)
        expire_next(proxy)
        with pytest.raises(OperationalError) as raised:
            connection.execute(BALANCES)
        assert raised.value.connection_invalidated
        connection.rollback()
        connection.execute(DEPOSIT)
        connection.commit()
    assert balances(bank)[0] == 11


def test_a_lost_answer_to_a_commit_is_asked_for_again(bank, proxied, proxy):
    with proxied.begin() as connection:
        connection.execute(DEPOSIT)
        proxy.lose_answer("/commit")
    assert (balances(bank)[0], proxy.faults) == (11, [])


@pytest.mark.parametrize(
    ("level", "route"), [("SERIALIZABLE", "/commit"), ("AUTOCOMMIT", "/v1/atomic")]
)
def test_an_unknown_outcome_says_so_and_is_not_rerun(bank, proxied, proxy, impatient, level, route):
    @transactional
    def deposit(session):
        proxy.lose_answer(route)
        proxy.refuse(route, quorlite.Unavailable, times=1000)
        session.execute(DEPOSIT)

    with pytest.raises(OutcomeUnknown, match="may or may not have committed") as raised:
        deposit(sessionmaker(proxied.execution_options(isolation_level=level)))
    assert raised.value.connection_invalidated
    assert balances(proxied)[0] == 11


def test_a_ping_opens_no_transaction(bank, proxy, make_engine, impatient):
    engine = make_engine(url_of(proxy.url, "?discover=false"), pool_pre_ping=True)
    with engine.connect() as connection:
        first = connection.connection.dbapi_connection
    with engine.connect() as connection:
        assert connection.connection.dbapi_connection is first
        assert not first.in_transaction
    proxy.refuse("/v1/atomic", quorlite.Unavailable, times=1000)
    with engine.connect() as connection:
        assert connection.connection.dbapi_connection is not first


@pytest.mark.long
def test_the_idle_limit(make_engine):
    with quorlite.local_cluster(nodes=1, limits={"idle_transaction_seconds": 1}) as cluster:
        engine = make_engine(url_of(cluster.url))
        open_accounts(engine)
        with Session(engine) as reader, Session(engine) as late, Session(engine) as writer:
            reader.get(Account, 1)
            account = late.get(Account, 2)
            writer.execute(DEPOSIT)
            time.sleep(2)
            account.balance += 1
            late.commit()
            assert reader.get(Account, 2).balance == 10
            reader.commit()
            with pytest.raises(OperationalError, match="idle"):
                writer.commit()
        assert balances(engine) == [10, 11, 10]


@pytest.mark.long
def test_a_node_dies(make_engine):
    with quorlite.local_cluster(nodes=3) as cluster:
        engine, runs = make_engine(url_of(cluster.urls["n1"]), pool_pre_ping=True), []
        open_accounts(engine)

        @transactional
        def deposit(session):
            session.execute(DEPOSIT)
            runs.append(1)
            if len(runs) == 1:
                cluster.kill("n1")

        with Session(engine) as reader, Session(engine) as writer:
            account = reader.get(Account, 2)
            writer.execute(update(Account).filter_by(id=3).values(balance=0))
            deposit(sessionmaker(engine))
            account.balance += 5
            reader.commit()
            with pytest.raises(OperationalError) as raised:
                writer.execute(BALANCES)
            assert raised.value.connection_invalidated
        assert balances(engine) == [11, 15, 10]
        assert len(runs) >= 2
