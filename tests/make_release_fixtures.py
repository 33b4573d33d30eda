"""Writes the fixtures that only a real cluster of storage format 2 can make.

    python tests/make_release_fixtures.py 3.40 PYTHON
    python tests/make_release_fixtures.py mixed PYTHON_WITH_3.40 PYTHON_WITH_3.46
    python tests/make_release_fixtures.py 3.53 PYTHON
    python tests/make_release_fixtures.py icu PYTHON

Each PYTHON has commit fb9ccd9 installed, and that build of SQLite (conda-forge's `libsqlite`).
Every scenario ends with SIGKILL in the middle of a stream of writes.
"""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

from release_fixtures import FIXTURES, archive_of

import quorlite
from quorlite._local.cluster import free_addresses
from quorlite._local.processes import write_config

NODES = ("n1", "n2", "n3")
WRITERS = 4
WRITES_BEFORE_THE_KILL = 60
SOON = "datetime('now', '+3 seconds')"
NEVER = "'9999-01-01 00:00:00'"
# It stands for a build of SQLite that has a function and a collation of its own.
SITE_CUSTOMIZE = """
import sqlite3

plain_connect = sqlite3.connect

def connect(*arguments, **options):
    connection = plain_connect(*arguments, **options)
    connection.create_function("slug", 1, lambda text: text.replace(" ", "-"), deterministic=True)
    connection.create_collation("backwards", lambda one, other: (one < other) - (one > other))
    return connection

sqlite3.connect = connect
"""


class Release:
    """Three nodes, each of which may run on another Python."""

    def __init__(self, directory, cleanup):
        self.directory = directory
        self._processes = {}
        self._environment = {**os.environ, "PYTHONPATH": str(directory)}
        free = free_addresses()
        addresses = {name: (next(free), next(free)) for name in NODES}
        write_config(directory / "cluster.toml", addresses, 3)
        self._urls = {name: f"http://{http}" for name, (http, _) in addresses.items()}
        cleanup.callback(self.kill)

    def start(self, python, *names):
        """Start these nodes, or all, on this Python. One that is running is stopped first."""
        for name in names or NODES:
            if name in self._processes:
                self._processes[name].terminate()
                self._processes[name].wait()
            options = ["--config", "cluster.toml", "--name", name, "--dir", name]
            self._processes[name] = self._spawn(python, "node", *options)
        while True:
            with suppress(quorlite.Unavailable), quorlite.connect(self._urls["n1"]) as db:
                status = db.status()
                if status["can_commit"] and all(node["up"] for node in status["nodes"]):
                    return
            assert all(process.poll() is None for process in self._processes.values())
            time.sleep(0.1)

    def run(self, *statements):
        with quorlite.connect(self._urls["n1"]) as db:
            for statement in statements:
                db.sql(statement)

    def back_up(self, python, name):
        (FIXTURES / name).unlink(missing_ok=True)
        assert self._spawn(python, "backup", FIXTURES / name, "--url", self._urls["n1"]).wait() == 0

    def kill(self):
        for process in self._processes.values():
            process.kill()
        for process in self._processes.values():
            process.wait()

    def kill_in_mid_write(self):
        """Give the numbers of the acknowledged transactions. Each writes a row and a key."""
        acknowledged, numbers = [], count(1)
        db = quorlite.connect(self._urls["n1"])

        def write():
            with suppress(quorlite.QuorliteError):
                for number in numbers:
                    insert = f"INSERT INTO stream VALUES ({number}, 'Note {number}')"
                    put = {"op": "put", "key": f"stream/{number}", "value": number}
                    db.atomic([{"op": "sql", "sql": insert}, put])
                    acknowledged.append(number)

        writers = [threading.Thread(target=write) for _ in range(WRITERS)]
        for writer in writers:
            writer.start()
        while len(acknowledged) < WRITES_BEFORE_THE_KILL:
            assert all(writer.is_alive() for writer in writers)
            time.sleep(0.001)
        self.kill()
        db.close()
        for writer in writers:
            writer.join()
        return sorted(acknowledged)

    def _spawn(self, python, *arguments):
        command = [python, "-P", "-m", "quorlite.cli", *arguments]
        return subprocess.Popen(command, cwd=self.directory, env=self._environment)


def add_prices(release):
    """SQLite 3.40 rounds 2.675 to 2.68, and later ones to 2.67."""
    release.run(
        "CREATE TABLE prices (id INTEGER PRIMARY KEY, price REAL)",
        "CREATE UNIQUE INDEX one_price ON prices (round(price, 2))",
        "CREATE MATERIALIZED VIEW by_price AS "
        "SELECT round(price, 2) AS rounded, count(*) AS n FROM prices GROUP BY rounded",
        "INSERT INTO prices VALUES (1, 2.675), (2, 5.0)",
    )


def on_3_40(release, python):
    add_prices(release)
    release.run(
        "CREATE TABLE offers (id INTEGER PRIMARY KEY, price REAL, "
        "virtual_cents AS (round(price, 2)), stored_cents AS (round(price, 2)) STORED)",
        "CREATE UNIQUE INDEX one_offer ON offers (round(price, 2))",
        # The first two collide only under a later SQLite.
        "INSERT INTO offers VALUES (1, 2.675), (2, 2.67), (3, 5.0)",
        "CREATE TABLE s (id INTEGER PRIMARY KEY, tok TEXT UNIQUE, "
        "expires TEXT CHECK (expires > CURRENT_TIMESTAMP))",
        f"INSERT INTO s VALUES (1, 'a', {SOON}), (2, 'b', {SOON}), (3, 'c', {SOON})",
        "CREATE TABLE owned (id INTEGER PRIMARY KEY, owner TEXT, "
        "expires TEXT CHECK (expires > CURRENT_TIMESTAMP)) WITH (shard_key = 'owner')",
        f"INSERT INTO owned VALUES (1, 'ann', {SOON})",
    )
    time.sleep(4)
    release.back_up(python, "backup-2-sqlite-3.40.db")
    release.run(
        f"INSERT INTO s VALUES (4, 'b', {NEVER})",
        f"INSERT INTO owned VALUES (1, 'bob', {NEVER})",
        "CREATE TABLE documents (id INTEGER PRIMARY KEY, j TEXT)",
        """INSERT INTO documents VALUES (1, '{"a":1}'), (2, 'oops'), (3, 'oops')""",
        "ALTER TABLE documents ADD a AS (json_extract(j, '$.a'))",
        "CREATE TABLE typed (id INTEGER PRIMARY KEY, v TEXT) STRICT",
        "INSERT INTO typed VALUES (1, 'one')",
        "ALTER TABLE typed ADD k BLOB DEFAULT ''",
    )


def on_3_40_and_3_46(release, older, newer):
    add_prices(release)
    release.start(newer, "n1")
    release.run(
        "INSERT INTO prices VALUES (3, 2.675)",
        "CREATE TABLE notes (id INTEGER PRIMARY KEY, body TEXT CHECK (octet_length(body) < 1000))",
        "INSERT INTO notes VALUES (1, 'short')",
    )


def on_3_53(release, python):
    release.run(
        "CREATE TABLE required (id INTEGER PRIMARY KEY, v TEXT)",
        "INSERT INTO required VALUES (1, 'one'), (2, NULL)",
        "ALTER TABLE required ALTER v SET NOT NULL",
        "CREATE TABLE checked (id INTEGER PRIMARY KEY, n INTEGER)",
        "INSERT INTO checked VALUES (1, 1), (2, -2)",
        "ALTER TABLE checked ADD CONSTRAINT positive CHECK (n > 0)",
    )


def with_icu(release, python):
    release.run(
        "CREATE TABLE users (id INTEGER PRIMARY KEY, email TEXT, visits INTEGER)",
        "CREATE INDEX by_email ON users (lower(email))",
        "INSERT INTO users VALUES (1, 'Émile@x.fr', 0), (2, 'Bob@x.fr', 0)",
    )
    tables = {
        "indexed": "name TEXT",
        "uniquely_indexed": "name TEXT",
        "with_check": "name TEXT CHECK (name REGEXP '[A-Z].*')",
        "with_default": "name TEXT, tag TEXT DEFAULT (slug('no tag'))",
        "with_generated": "name TEXT, tag TEXT AS (slug(name))",
        "with_collation": "name TEXT COLLATE backwards",
        "viewed": "name TEXT",
    }
    for table, columns in tables.items():
        release.run(
            f"CREATE TABLE {table} (id INTEGER PRIMARY KEY, {columns})",
            f"INSERT INTO {table} (id, name) VALUES (1, 'Ann Lee'), (2, 'Bo Ek')",
        )
    release.run(
        "CREATE INDEX in_turkish ON indexed (lower(name, 'tr_TR'))",
        "CREATE UNIQUE INDEX one_slug ON uniquely_indexed (slug(name))",
        "CREATE VIEW slugs AS SELECT slug(name) AS tag FROM viewed",
        "CREATE MATERIALIZED VIEW by_name AS "
        "SELECT lower(name, 'tr_TR') AS lowered, count(*) AS n FROM viewed GROUP BY lowered",
    )
    release.back_up(python, "backup-2-sqlite-icu.db")


SCENARIOS = {"3.40": on_3_40, "mixed": on_3_40_and_3_46, "3.53": on_3_53, "icu": with_icu}


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main(build, *pythons):
    with ExitStack() as cleanup:
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        if build == "icu":
            (directory / "sitecustomize.py").write_text(SITE_CUSTOMIZE)
        release = Release(directory, cleanup)
        release.start(pythons[0])
        release.run("CREATE TABLE stream (id INTEGER PRIMARY KEY, note TEXT UNIQUE)")
        SCENARIOS[build](release, *pythons)
        (directory / "acknowledged.json").write_text(json.dumps(release.kill_in_mid_write()))
        kept = ["acknowledged.json", "n?/quorlite.db", "n?/quorlite.db-wal"]
        with tarfile.open(archive_of(build), "w:xz", preset=9) as tar:
            for path in (path for pattern in kept for path in sorted(directory.glob(pattern))):
                tar.add(path, path.relative_to(directory), filter=anonymous)


if __name__ == "__main__":
    main(*sys.argv[1:])
