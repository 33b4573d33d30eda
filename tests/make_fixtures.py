"""Writes tests/fixtures for the current storage and backup formats. See docs/upgrades.md.

The directories come from the simulator, which can cut the power in the middle of a commit.
"""

import asyncio
import json
import shutil
import subprocess
import sys
import tempfile

from release_fixtures import FIXTURES
from stored_files import write_directories

import quorlite
from quorlite._wire.statements import sql_op
from quorlite.cli.backup import format
from quorlite.cli.transfer.backup_calls import BackupCalls
from quorlite.nodes import formats
from quorlite.protocol.messages import Apply
from support import Cluster, put

STATEMENTS = [
    "CREATE TABLE people (id INTEGER PRIMARY KEY AUTOINCREMENT, email TEXT UNIQUE, old, age INT)",
    "CREATE INDEX by_age ON people (age DESC)",
    "INSERT INTO people (email, age) VALUES ('a@example.org', 30), ('b@example.org', 12), ('c', 1)",
    "DELETE FROM people WHERE id = 3",
    "ALTER TABLE people DROP COLUMN old",
    "ALTER TABLE people ADD COLUMN photo BLOB DEFAULT x'00ff'",
    "CREATE VIEW adults AS SELECT email FROM people WHERE age >= 18",
    "CREATE TABLE events (kind TEXT COLLATE NOCASE, size REAL) "
    "WITH (shard_key = 'kind', nodes = 'n2,n3', replicas = 2)",
    "INSERT INTO events VALUES ('start', 4), ('STOP', 0.5)",
]
# Only a restore lets these rows in. A backup sets the second aside, and the index too.
UNSOUND_STATEMENTS = [
    "CREATE TABLE aside (id INTEGER PRIMARY KEY, v CHECK (id = 1))",
    "CREATE UNIQUE INDEX failing ON aside (v ->> 'a')",
    "INSERT INTO aside VALUES (1, 'oops'), (2, x'00')",
]


async def live(sim):
    """Gives the versions that a test cannot know."""
    n1, n2 = sim["n1"], sim["n2"]
    await n1.script(*STATEMENTS)
    await sim.request("n1", "PUT", "/v1/kv/exact", b'{"n":[9007199254740993,4.10]}')
    await n1.atomic(put("changed", "before"), put("deleted", "before"))
    versions = {"history": (await n1.page())["version"]}
    versions["changed"] = await n1.put("changed", "after", idempotency_key="once")
    await n1.delete("deleted")
    await n1.put("expiring", False, "?ttl=4")
    await n1.put("expiring", True, "?keep_ttl=true")
    await asyncio.sleep(2)

    def prepared(name):
        return len(sim.node(name).replica.participant.prepared)

    # One commit is decided and has reached no table. Another is prepared and has no version.
    sim.hold(Apply, source="n1")
    versions["decided"] = await n1.put("decided", True)
    sim.network.hold(lambda _, receiver, message: receiver == "n2" and prepared("n2") == 2)
    undecided = asyncio.ensure_future(n2.put("undecided", True))
    await asyncio.sleep(0.05)
    assert prepared("n2") == prepared("n3") == 2
    sim.crash(*sim.names)
    await asyncio.gather(undecided, return_exceptions=True)
    return versions


def main():
    storage = FIXTURES / f"storage-{formats.CURRENT}"
    backup = FIXTURES / f"backup-{format.FORMAT}.db"
    shutil.rmtree(storage, ignore_errors=True)
    with Cluster() as sim:
        versions = sim.run(live(sim))
        write_directories(sim, storage, *sim.names)
    (storage / "versions.json").write_text(json.dumps(versions) + "\n")
    if backup.exists():
        return
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(storage, scratch, dirs_exist_ok=True)
        with quorlite.local_cluster(3, directory=scratch) as cluster:
            with quorlite.connect(cluster.url) as db:
                for statement in UNSOUND_STATEMENTS:
                    BackupCalls(db).commit([sql_op(statement)])
            command = [sys.executable, "-m", "quorlite.cli", "backup", backup, "--url", cluster.url]
            subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
