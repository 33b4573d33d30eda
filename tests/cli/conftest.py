import os
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack

import pytest

import quorlite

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
