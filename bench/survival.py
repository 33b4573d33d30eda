"""The demo's story at full size, through the installed `quorlite` command as a user runs it.

python bench/survival.py cities.csv --key id
"""

import csv
import os
import random
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import click

import quorlite
from quorlite.cli.common.failure import EXPECTED_ERRORS, Failure, describe
from quorlite.cli.common.interrupts import unwind_on_signals
from quorlite.cli.demo.survival import check_survivors, transfer_through_crashes

NODES = 5
PREFIX = "row/"
HEALTHY_SECONDS = 60


class CommandLineCluster:
    """`quorlite up`, with single nodes restarted by the command that it prints for them."""

    def __init__(self, directory: Path) -> None:
        self.urls: dict[str, str] = {}
        self._directory = directory
        self._port = _free_port()
        self._pids: dict[str, int] = {}
        self._restarted: dict[str, subprocess.Popen[bytes]] = {}
        self._restart_commands: dict[str, list[str]] = {}
        self._up: subprocess.Popen[str] | None = None

    def pid(self, name: str) -> int:
        return self._pids[name]

    def kill(self, name: str) -> None:
        if name in self._restarted:
            node = self._restarted.pop(name)
            node.kill()
            node.wait()
        else:
            with suppress(ProcessLookupError):
                os.kill(self._pids[name], signal.SIGKILL)
            self._restart_commands[name] = shlex.split(self._expect(r"\s+(quorlite node .*)")[1])

    def start(self, *names: str) -> None:
        if not names:
            self._run_up()
        for name in names:
            with (self._directory / f"{name}.log").open("ab") as log:
                self._restarted[name] = subprocess.Popen(self._restart_commands[name], stderr=log)
            self._pids[name] = self._restarted[name].pid

    def wait_until_healthy(self, *names: str) -> None:
        deadline = time.monotonic() + HEALTHY_SECONDS
        for name in names or self.urls:
            while not _can_commit(self.urls[name]):
                if time.monotonic() > deadline:
                    raise Failure(f"Node {name} cannot commit after {HEALTHY_SECONDS} seconds.")
                time.sleep(0.05)

    def close(self) -> None:
        for process in filter(None, [self._up, *self._restarted.values()]):
            process.terminate()
            process.communicate()

    def _run_up(self) -> None:
        if self._up:
            self._up.communicate()  # It exits by itself once all of its own nodes are dead.
        command = ["quorlite", "up", "--nodes", str(NODES), "--dir", str(self._directory)]
        command += ["--port", str(self._port)]
        self._up = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        for _ in range(NODES):
            name, url, pid = self._expect(r"(n\d+) +(\S+) +pid (\d+)").groups()
            self.urls[name], self._pids[name] = url, int(pid)
        self._expect("The cluster is ready")

    def _expect(self, pattern: str) -> re.Match[str]:
        assert self._up and self._up.stdout
        line = ""
        for line in self._up.stdout:
            if found := re.match(pattern, line):
                return found
        raise Failure(f"`quorlite up` ended early: {line.strip()}")


def _can_commit(url: str) -> bool:
    try:
        with quorlite.connect(url, discover=False) as db:
            return bool(db.status()["can_commit"])
    except quorlite.Unavailable:
        return False


def _free_port() -> int:
    """The first of a run of free HTTP ports, whose peer ports are free too."""
    while True:
        first = random.randrange(10_000, 32_000)
        with suppress(OSError):
            for port in range(first, first + NODES):
                socket.create_server(("127.0.0.1", port)).close()
                socket.create_server(("127.0.0.1", port + 100)).close()
            return first


def _survive(cluster: CommandLineCluster, csv_file: Path, column: str, transfers: int) -> None:
    click.echo(f"quorlite up --nodes {NODES}")
    cluster.start()
    url = ",".join(cluster.urls.values())

    arguments = ["--prefix", PREFIX, "--key", column]
    click.echo(shlex.join(["quorlite", "import", csv_file.name, *arguments]))
    if subprocess.call(["quorlite", "import", csv_file, *arguments, "--url", url]):
        sys.exit(1)
    with csv_file.open(encoding="utf-8-sig", newline="") as text:
        rows = {PREFIX + row[column]: row for row in csv.DictReader(text)}

    click.echo(f"Transfers between shards from {NODES} clients:")
    outcomes = transfer_through_crashes(cluster, transfers)
    with quorlite.connect(url) as db:
        check_survivors(db, outcomes, PREFIX, rows)


@click.command()
@click.argument("csv_file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--key", "column", required=True, metavar="COLUMN", help="A unique column.")
@click.option("--transfers", default=300, show_default=True, help="How many after each kill.")
def main(csv_file: Path, column: str, transfers: int) -> None:
    """Import CSV_FILE, crash the nodes under load, and check that nothing was lost."""
    unwind_on_signals()
    started = time.monotonic()
    try:
        with (
            tempfile.TemporaryDirectory(prefix="quorlite-") as directory,
            closing(CommandLineCluster(Path(directory))) as cluster,
        ):
            _survive(cluster, csv_file, column, transfers)
    except EXPECTED_ERRORS as error:
        raise Failure(describe(error), error) from error
    click.echo(f"Passed in {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()
