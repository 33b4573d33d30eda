"""Gives each database of a test run a cluster of its own: one node, on loopback.

Its data is temporary, or with `--keepdb` in a folder of `.quorlite-test`. No setting is ever taken
for a path, so no run can open or delete the directory of a live node.
"""

import fcntl
import os
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

from django.db import DEFAULT_DB_ALIAS
from django.db.backends.base.creation import BaseDatabaseCreation

from quorlite._local.cluster import LocalCluster, local_cluster
from quorlite.django.settings import TEST_PREFIX, TEST_URLS
from quorlite.protocol.errors import StartupError

KEPT = Path(".quorlite-test")
# A `TestCase` has one transaction for all its tests, and may be stopped in a debugger.
_LIMITS = {"idle_transaction_seconds": 24 * 3600}
_NODE = "n1"
_URL_VARIABLE = "QUORLITE_URL"

# Each running cluster, by its `NAME`, has what stops it and removes its files.
_running: dict[str, tuple[LocalCluster, ExitStack]] = {}


class DatabaseCreation(BaseDatabaseCreation):  # type: ignore[misc]
    def _get_test_db_name(self) -> str:
        entry = self.connection.settings_dict
        name = str(entry["TEST"]["NAME"] or "")
        # pytest-django gives every database of one worker the same name, if it has no `NAME`.
        return TEST_PREFIX + quote("-".join(filter(None, (self.connection.alias, name))), safe="")

    def test_db_signature(self) -> tuple[str, ...]:
        """Aliases that name the same nodes and the same `NAME` share one test cluster."""
        entry = self.connection.settings_dict
        place = [str(entry[key] or "") for key in ("ENGINE", "HOST", "PORT", "NAME")]
        # Two entries with nothing but the engine are distinct, as SQLite's in memory are.
        return (*place, str(entry["TEST"]["NAME"] or any(place[1:]) or self.connection.alias))

    def _create_test_db(self, verbosity: int, autoclobber: bool, keepdb: bool = False) -> str:
        name = self._get_test_db_name()
        _stop(name)
        with ExitStack() as cleanup:
            kept = KEPT / name
            if keepdb:
                kept.mkdir(parents=True, exist_ok=True)
                (KEPT / ".gitignore").write_text("*\n")
                if not _lock(kept, cleanup):
                    raise StartupError(f"Another test run is using the cluster in {kept}.")
            elif kept.exists() and _lock(kept, cleanup):
                shutil.rmtree(kept)
            cluster = self._start(name, kept if keepdb else None, cleanup)
        if self.connection.alias == DEFAULT_DB_ALIAS:
            _redirect_other_clients(cluster.url, _running[name][1])
        return name

    def _clone_test_db(self, suffix: str, verbosity: int, keepdb: bool = False) -> None:
        """Copy the migrated cluster for one worker. A kept copy could lack the last migration."""
        source, _ = _running[self.connection.settings_dict["NAME"]]
        name = self.get_test_db_clone_settings(suffix)["NAME"]
        _stop(name)
        self.connection.close()
        with ExitStack() as cleanup:
            directory = Path(cleanup.enter_context(TemporaryDirectory(prefix=TEST_PREFIX)))
            source.stop(_NODE)
            shutil.copytree(source.directory / _NODE, directory / _NODE)
            source.start()
            self._start(name, directory, cleanup)
        source.wait_until_healthy()

    def _start(self, name: str, directory: Path | None, cleanup: ExitStack) -> LocalCluster:
        test = self.connection.settings_dict["TEST"]
        limits = {**_LIMITS, **test.get("LIMITS", {})}
        cluster = cleanup.enter_context(local_cluster(1, directory=directory, limits=limits))
        urls = test.setdefault(TEST_URLS, {})
        urls[name] = cluster.url
        cleanup.callback(urls.pop, name)
        _running[name] = cluster, cleanup.pop_all()
        return cluster

    def set_as_test_mirror(self, primary_settings_dict: Mapping[str, Any]) -> None:
        self.connection.close()
        super().set_as_test_mirror(primary_settings_dict)
        urls = primary_settings_dict["TEST"].get(TEST_URLS, {})
        self.connection.settings_dict["TEST"][TEST_URLS] = urls

    def setup_worker_connection(self, _worker_id: int) -> None:
        super().setup_worker_connection(_worker_id)
        entry = self.connection.settings_dict
        url = entry["TEST"].get(TEST_URLS, {}).get(entry["NAME"])
        if url and self.connection.alias == DEFAULT_DB_ALIAS:
            os.environ[_URL_VARIABLE] = url

    def destroy_test_db(
        self,
        old_database_name: str | None = None,
        verbosity: int = 1,
        keepdb: bool = False,
        suffix: str | None = None,
    ) -> None:
        entry = self.connection.settings_dict
        name = (entry if suffix is None else self.get_test_db_clone_settings(suffix))["NAME"]
        super().destroy_test_db(old_database_name, verbosity, keepdb, suffix)
        if keepdb:
            _stop(name)

    def _destroy_test_db(self, test_database_name: str, verbosity: int) -> None:
        _stop(test_database_name)


def _stop(name: str) -> None:
    if running := _running.pop(name, None):
        running[1].close()


def _lock(directory: Path, cleanup: ExitStack) -> bool:
    """Keep other test runs out of a directory until the cleanup, and say whether it was free."""
    descriptor = os.open(directory, os.O_RDONLY)
    cleanup.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _redirect_other_clients(url: str, cleanup: ExitStack) -> None:
    """Have a plain `quorlite.connect()` reach the test cluster too, until the cleanup."""
    if (before := os.environ.get(_URL_VARIABLE)) is None:
        cleanup.callback(os.environ.pop, _URL_VARIABLE, None)
    else:
        cleanup.callback(os.environ.update, {_URL_VARIABLE: before})
    os.environ[_URL_VARIABLE] = url
