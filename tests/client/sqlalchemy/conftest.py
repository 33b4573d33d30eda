from contextlib import ExitStack

import pytest
from orm_models import open_accounts, url_of
from sqlalchemy import create_engine

import quorlite


@pytest.fixture(scope="session")
def one_node():
    """These tests look at the whole schema, so they have a cluster to themselves."""
    with quorlite.local_cluster(nodes=1) as running:
        yield running


@pytest.fixture
def cluster(one_node):
    yield one_node
    with quorlite.connect(one_node.url) as db, db.transaction() as txn:
        txn.sql("PRAGMA foreign_keys = OFF")
        tables = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
        for [name] in txn.sql(f"{tables} AND name <> 'kv'").rows:
            txn.sql(f'DROP TABLE "{name}"')


@pytest.fixture
def make_engine():
    with ExitStack() as engines:

        def make(url, **options):
            engine = create_engine(url, **options)
            engines.callback(engine.dispose)
            return engine

        yield make


@pytest.fixture
def url(cluster):
    return url_of(cluster.url)


@pytest.fixture
def engine(url, make_engine):
    return make_engine(url)


@pytest.fixture
def bank(engine):
    """An engine whose database has three accounts of 10."""
    open_accounts(engine)
    return engine


@pytest.fixture
def impatient(monkeypatch):
    """Makes clients soon stop resending."""
    monkeypatch.setattr("quorlite._transport.router._retry_seconds", lambda *_: 0.05)
