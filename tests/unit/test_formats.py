"""Migrations, with ones that the tests supply, and the refusal of newer formats."""

import subprocess
import sys

import pytest
from stored_files import contents, rows_in

from quorlite.nodes import formats
from quorlite.nodes.database import Database
from quorlite.nodes.directory import DATABASE_FILE
from quorlite.protocol.errors import StartupError
from quorlite.protocol.supervisor import Supervisor
from quorlite.server.disk import FileDisk
from support import simulated

NOW = formats.current_format()


def add_notes(database):
    database.table("notes").insert_all(({"id": n, "text": "x" * 100} for n in range(50)), pk="id")


def rename_text(database):
    database.table("notes").transform(rename={"text": "body"})


@pytest.fixture
def newer(monkeypatch):
    """Makes this a later version, which has these migrations more."""
    released = list(formats.MIGRATIONS)
    return lambda *added: monkeypatch.setattr(formats, "MIGRATIONS", [*released, *added])


@pytest.fixture
async def reopen(tmp_path):
    """Opens a directory that has one fact in it, as a node does, and gives all of it as SQL."""
    disk = FileDisk(tmp_path)

    def open_and_dump(prepare=lambda database: None):
        supervisor = Supervisor()
        try:
            database = Database(disk, supervisor)
            prepare(database)
            database.connection.commit()
            return [formats.stored_format(database.connection), *database.connection.iterdump()]
        finally:
            supervisor.stop()

    open_and_dump(lambda database: database.remember("kept", 7))
    return open_and_dump


async def test_each_older_format_gets_the_migrations_that_it_lacks(reopen, newer, tmp_path):
    newer(add_notes)
    assert reopen()[0] == NOW + 1
    # The first would fail if it ran again.
    newer(add_notes, rename_text, lambda database: database.table("notes").delete(0))
    assert reopen()[0] == reopen()[0] == NOW + 3
    query = "SELECT count(body), (SELECT name FROM facts) FROM notes"
    assert rows_in(tmp_path / DATABASE_FILE, query) == [[49, "kept"]]


@pytest.mark.parametrize(
    "faulty",
    [lambda database: database.execute("DROP TABLE absent"), lambda db: db.conn.commit()],
    ids=["fails", "commits"],
)
async def test_a_faulty_migration_undoes_those_before_it(reopen, newer, faulty):
    before = reopen()
    newer(add_notes, rename_text, faulty)
    with pytest.raises(StartupError, match=f"still has format {NOW}"):
        reopen()
    newer()
    assert reopen() == before


def run_and_die(script, directory):
    """The script gets `connection`, and ends as a killed process does."""
    opening = "import os, sqlite3, sys; connection = sqlite3.connect(sys.argv[1])\n"
    command = [sys.executable, "-c", opening + script, directory / DATABASE_FILE]
    assert subprocess.run(command).returncode == 9


DYING_MIGRATION = """
from quorlite.nodes import formats

def first(database):
    database.table("facts").add_column("other", str)
    database.table("notes").insert_all({"text": "x" * 1000} for _ in range(500))

stored = formats.current_format()
formats.MIGRATIONS += [first, lambda database: os._exit(9)]
connection.execute("PRAGMA cache_size = 5")
formats.migrate(connection, stored)
"""


async def test_a_crash_in_a_migration_leaves_the_older_format(reopen, newer, tmp_path):
    before = reopen()
    run_and_die(DYING_MIGRATION, tmp_path)
    assert (tmp_path / f"{DATABASE_FILE}-wal").stat().st_size > 100_000
    assert reopen() == before
    newer(add_notes)
    assert reopen()[0] == NOW + 1


@pytest.mark.parametrize("ending", ["connection.close()", "pass"], ids=["stopped", "killed"])
async def test_a_newer_format_is_refused_with_every_file_unchanged(reopen, tmp_path, ending):
    script = f"connection.execute('PRAGMA user_version = {NOW + 1}'); {ending}; os._exit(9)"
    run_and_die(script, tmp_path)
    before = contents(tmp_path)
    assert (tmp_path / f"{DATABASE_FILE}-wal" in before) == (ending == "pass")
    with pytest.raises(StartupError, match=f"format {NOW + 1}, .* upgrade Quorlite"):
        reopen()
    assert contents(tmp_path) == before


@simulated()
async def test_nodes_are_upgraded_one_at_a_time(sim, newer):
    newer(add_notes, rename_text)
    for name in sim.names:
        await sim[name].put(name, 1)
        sim.crash(name)
        await sim.restart(name)
        assert sim.count(name, "notes") == 50
    assert await sim["n1"].values(*sim.names) == [1, 1, 1]


def test_a_node_starts_without_sqlite_utils():
    script = "import sys, quorlite.server.process; assert 'sqlite_utils' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
