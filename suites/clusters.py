"""Gives each database that an outside test opens a one-node cluster of its own.

It is a pytest plugin. A test that names one file twice gets the same cluster, and every cluster
is emptied between tests. Foreign keys are off by default, as they are in SQLite.
"""

import os
from contextlib import closing, suppress
from pathlib import Path

import pytest

import quorlite
from quorlite import dbapi
from quorlite.cli.transfer.backup_calls import BackupCalls

# A test that opens more databases than this, as Hypothesis does, has finished with the oldest.
MOST_CLUSTERS = 3


class Clusters:
    """Starts clusters as they are needed, and keeps them for later tests."""

    def __init__(self) -> None:
        self._running: dict[str, quorlite.LocalCluster] = {}
        self.was_used = False
        self._idle: list[str] = []
        self._lent: dict[object, str] = {}
        self._connections: list[tuple[str, dbapi.Connection]] = []

    def url_of(self, name: object) -> str:
        """Return the cluster that stands for a file, or a new one for `:memory:`."""
        text = os.fspath(name)  # type: ignore[call-overload]
        key = object() if text in (":memory:", "") else text
        if isinstance(key, str) and not key.startswith("file:"):
            key = path = Path(key).resolve()
            if not path.exists():
                # Programs look for the file, and delete it to start afresh.
                self._take_back(key)
                path.touch()
        if key not in self._lent:
            if len(self._lent) == MOST_CLUSTERS:
                self._take_back(next(iter(self._lent)))
            self._lent[key] = self._idle.pop() if self._idle else self._start()
        return self._lent[key]

    def note(self, url: str, connection: dbapi.Connection) -> dbapi.Connection:
        """Remember a connection, whose locks must go before its cluster can be emptied."""
        self.was_used = True
        self._connections.append((url, connection))
        return connection

    def take_all_back(self) -> None:
        for key in list(self._lent):
            self._take_back(key)

    def _start(self) -> str:
        cluster = quorlite.local_cluster(nodes=1)
        url = cluster.url
        self._running[url] = cluster
        with quorlite.connect(url) as db:
            BackupCalls(db).set_foreign_keys(False)
        return url

    def _take_back(self, key: object) -> None:
        if (url := self._lent.pop(key, None)) is None:
            return
        for connection in (each for its_url, each in self._connections if its_url == url):
            with suppress(dbapi.Error):
                connection.rollback()
        self._connections = [pair for pair in self._connections if pair[0] != url]
        with closing(dbapi.connect(url)) as connection, connection:
            listed = connection.execute(
                "SELECT type, name FROM sqlite_master WHERE type IN ('table', 'view')"
            ).fetchall()
            connection.execute("BEGIN IMMEDIATE")
            for kind, name in listed:
                if name != "sqlite_sequence":
                    connection.execute(f"""DROP {kind} "{name.replace('"', '""')}" """)
            connection.execute("PRAGMA user_version = 0")
            connection.execute("PRAGMA application_id = 0")
        # As in SQLite, nothing can drop sqlite_sequence, so its cluster is not used again.
        if ("table", "sqlite_sequence") in listed:
            self._running.pop(url).close()
        else:
            self._idle.append(url)

    def close(self) -> None:
        for cluster in self._running.values():
            cluster.close()


CLUSTERS = Clusters()


def pytest_runtest_setup() -> None:
    CLUSTERS.was_used = False


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item):  # type: ignore[no-untyped-def]
    try:
        return (yield)
    finally:
        if CLUSTERS.was_used:
            item.user_properties.append(("opened", "quorlite"))
        CLUSTERS.take_all_back()


def pytest_unconfigure() -> None:
    CLUSTERS.close()
