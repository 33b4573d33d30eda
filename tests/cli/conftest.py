import os
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack

import pytest
from click.testing import CliRunner

import quorlite
from quorlite.cli.main import main
from quorlite.cli.transfer.backup_calls import BackupCalls
from quorlite.query.parse.tokens import quoted as identifier
from quorlite.query.schema.view_tables import view_sql_in

COMMAND = [sys.executable, "-m", "quorlite.cli"]
# No node can have this port, so a test that forgets its URL cannot reach a developer's cluster.
NO_URL = "http://127.0.0.1:0"


class CommandLine:
    """Runs the real command, and ends whatever a test leaves running."""

    def __init__(self, cleanup):
        self._cleanup = cleanup
        self.environment = {**os.environ, "QUORLITE_URL": NO_URL}

    def spawn(self, *arguments, **streams):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = subprocess.Popen(
            [*COMMAND, *map(str, arguments)],
            env=self.environment,
            encoding="utf-8",
            **pipes | streams,
        )
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.terminate)
        return process

    def succeeds(self, *arguments, stdin=""):
        process = self.spawn(*arguments)
        output, errors = process.communicate(stdin)
        assert (process.returncode, errors) == (0, "")
        return output

    def fails(self, *arguments, stdin="", status=1):
        return self.failure_of(self.spawn(*arguments), stdin=stdin, status=status)

    def failure_of(self, process, stdin="", status=1):
        _, errors = process.communicate(stdin)
        assert process.returncode == status, errors
        *usage, sentence = errors.splitlines()
        assert sentence.startswith("Error: ")
        assert bool(usage) == (status == 2), errors
        return sentence


@pytest.fixture
def cli():
    with ExitStack() as cleanup:
        yield CommandLine(cleanup)


@pytest.fixture
def db(cluster, cli):
    """A client of the shared cluster, at which `cli` is then pointed too."""
    cli.environment["QUORLITE_URL"] = cluster.url
    with quorlite.connect(cluster.url) as database:
        yield database


@pytest.fixture
def prefix():
    return f"{uuid.uuid4().hex}/"


@pytest.fixture
def wait_until():
    def wait(condition):
        while not condition():  # The test's own timeout bounds this.
            time.sleep(0.02)

    return wait


@pytest.fixture(scope="session")
def small_node():
    """One node whose limits a few rows can reach."""
    limits = {"result_bytes": 200_000, "value_bytes": 100_000}
    with quorlite.local_cluster(nodes=1, limits=limits) as running:
        yield running


@pytest.fixture
def empty_db(small_node, cli):
    """A client of a database with nothing in it, at which `cli` and `run` are pointed too."""
    cli.environment["QUORLITE_URL"] = small_node.url
    with quorlite.connect(small_node.url) as database:
        clear(database)
        yield database


def clear(database):
    query = "SELECT type, name, sql FROM sqlite_master WHERE type IN ('table', 'view')"
    listed = database.sql(query).rows
    # A materialized view must go before its base table.
    for kind, name, sql in sorted(listed, key=lambda row: not view_sql_in(row[2])):
        if name != "sqlite_sequence":
            dropped = "MATERIALIZED VIEW" if view_sql_in(sql) else kind
            drop = {"op": "sql", "sql": f"DROP {dropped} {identifier(name)}"}
            database.atomic([drop | {"settings": {"foreign_keys": False}}])
    for (name,) in database.sql("SELECT name FROM quorlite_schema WHERE type = 'index'").rows:
        database.sql(f"DROP INDEX {identifier(name)}")
    for (name,) in database.sql("PRAGMA cluster_databases").rows:
        database.sql("DROP DATABASE ?", [name])
    database.delete_range("")
    settings = "SELECT * FROM pragma_user_version, pragma_application_id, pragma_foreign_keys"
    if database.sql(settings).rows != [[0, 0, 1]]:
        database.sql("PRAGMA user_version = 0")
        database.sql("PRAGMA application_id = 0")
        BackupCalls(database).set_foreign_keys(True)


@pytest.fixture
def start_afresh(empty_db):
    return lambda: clear(empty_db)


@pytest.fixture
def run(cli, empty_db, tmp_path, monkeypatch):
    """Runs a command in this process and in `tmp_path`, and gives all that it printed."""
    monkeypatch.chdir(tmp_path)

    def invoke(name, *arguments, status=0):
        runner = CliRunner(env=cli.environment, catch_exceptions=False)
        result = runner.invoke(main.commands[name], arguments)
        assert result.exit_code == status, result.output
        return result.output

    return invoke


@pytest.fixture
def pipe(small_node, run):
    """Runs a script in the shell, and gives all that it printed."""

    def into_shell(script, *options, status=0):
        arguments = ["--url", small_node.url, *options]
        result = CliRunner(catch_exceptions=False).invoke(main.commands["shell"], arguments, script)
        assert result.exit_code == status, result.output
        return result.output

    return into_shell


@pytest.fixture
def stored(empty_db):
    """A query's rows as text, in which 1, 1.0 and '1' differ."""
    return lambda query: repr(empty_db.sql(query).rows)
