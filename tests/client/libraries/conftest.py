from contextlib import closing

import pytest

import quorlite
from quorlite import dbapi


@pytest.fixture(scope="session")
def lone_node():
    with quorlite.local_cluster(nodes=1) as running:
        yield running


@pytest.fixture
def url(lone_node):
    """The URL of a cluster that has no tables and no keys."""
    yield lone_node.url
    with closing(dbapi.connect(lone_node.url)) as connection:
        listed = "SELECT type, name FROM sqlite_master WHERE type IN ('table', 'view')"
        drops = "".join(f'DROP {kind} "{name}";' for kind, name in connection.execute(listed))
        connection.executescript(f"PRAGMA foreign_keys = OFF; BEGIN; {drops} DELETE FROM kv; END")


@pytest.fixture
def connection(url):
    with closing(dbapi.connect(url)) as opened:
        yield opened
