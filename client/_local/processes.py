"""Starts, watches and stops the node processes of a cluster on this machine."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from quorlite._transport.access import PLAIN_HTTP
from quorlite._transport.blocking import BlockingTransport, run_inline
from quorlite._wire.exchange import NoAnswer, ask_once
from quorlite._wire.requests import HEALTH
from quorlite.protocol.credentials import READ_TOKEN_VARIABLE, TOKEN_VARIABLE
from quorlite.protocol.errors import NotAMember, StartupError
from quorlite.protocol.private_files import make_private_directory, private_opener

START_SECONDS = 60.0
STOP_SECONDS = 15.0
POLL_SECONDS = 0.02
HEALTH_SECONDS = 1.0


def make_cluster_directory(directory: Path) -> None:
    """Make the directory of a cluster on this machine, or close an earlier one to other users."""
    nodes = [path.parent.name for path in directory.glob("n*/quorlite.db")]
    logs = [f"{name}.log" for name in nodes]
    make_private_directory(directory, ["cluster.toml", "up.lock", *nodes, *logs])


def write_config(
    path: Path,
    addresses: Mapping[str, tuple[str, str]],
    replicas: int,
    limits: Mapping[str, float] | None = None,
    zones: Mapping[str, str] | None = None,
) -> None:
    """Write a cluster's config file. `addresses` gives each node's HTTP and peer `host:port`."""
    tables = {
        f"nodes.{name}": {"http": http, "peer": peer} for name, (http, peer) in addresses.items()
    }
    for name, zone in (zones or {}).items():
        tables[f"nodes.{name}"]["zone"] = zone
    lines = [f"replicas = {replicas}"]
    for title, table in {**tables, **({"limits": limits} if limits else {})}.items():
        # JSON's strings and numbers are TOML's too.
        lines += ["", f"[{title}]", *(f"{name} = {json.dumps(table[name])}" for name in table)]
    with open(path, "w", opener=private_opener) as file:
        file.write("\n".join(lines) + "\n")


class NodeProcesses:
    """Runs one process for each node of a cluster.

    A node keeps its data in `directory/NAME`, and appends its output to `directory/NAME.log`.
    """

    def __init__(
        self,
        config_path: Path,
        directory: Path,
        urls: dict[str, str],
        commands: Mapping[str, list[str]] | None = None,
        with_tokens: bool = False,
    ) -> None:
        """Prepare to run the nodes, without starting any.

        `commands` gives each node another module to run, and its first arguments. The nodes require
        the tokens in this process's environment only if `with_tokens` is set.
        """
        # The environment is copied now, so that a restarted node has the same secrets as its peers.
        hidden = () if with_tokens else (TOKEN_VARIABLE, READ_TOKEN_VARIABLE)
        self._environment = {name: text for name, text in os.environ.items() if name not in hidden}
        self._commands = commands or {name: ["quorlite.cli", "node"] for name in urls}
        self._config_path = config_path.absolute()
        self._directory = directory.absolute()
        self._urls = urls
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._log_offsets: dict[str, int] = {}

    def start(self, *names: str) -> None:
        """Start these nodes, or all, unless they run already. Return once their ports answer."""
        stopped = [name for name in self._chosen(names) if not self._is_running(name)]
        # Whatever holds a node's port now must not be taken for the node, which is about to fail.
        displaced = {name for name in stopped if self._health(name) is not None}
        for name in stopped:
            self._spawn(name)
        self._wait_for(
            stopped, lambda name: name not in displaced and self._health(name) is not None, "answer"
        )

    def wait_until_healthy(self, *names: str) -> None:
        """Wait until these nodes, or all, can commit."""
        self._wait_for(
            self._chosen(names), lambda name: self._health(name) == 200, "become healthy"
        )

    def kill(self, name: str) -> None:
        process = self._process(name)
        process.kill()
        _reap(process)

    def stop(self, name: str) -> None:
        _stop_all([self._process(name)])

    def pid(self, name: str) -> int:
        return self._process(name).pid

    def exited(self) -> dict[str, int]:
        """Return each ended node's exit status, or the negated number of its signal."""
        statuses = {name: process.poll() for name, process in self._processes.items()}
        return {name: status for name, status in statuses.items() if status is not None}

    def last_log_line(self, name: str) -> str:
        """Return the last line that the node logged since it was started, or "" if it has none."""
        with self._log_path(name).open("rb") as log:
            log.seek(self._log_offsets[name])
            return log.read().decode(errors="replace").strip().rpartition("\n")[2]

    def was_removed(self, name: str) -> bool:
        """Say whether the node has ended because it is no longer a member."""
        return self._process(name).poll() == NotAMember.EXIT_STATUS

    def close(self) -> None:
        _stop_all(list(self._processes.values()))

    def _spawn(self, name: str) -> None:
        if name in self._processes:
            _reap(self._processes[name])
        command = [sys.executable, "-P", "-m", *self._commands[name]]
        command += ["--config", str(self._config_path)]
        command += ["--name", name, "--dir", str(self._directory / name), "--stop-with-stdin"]
        with open(self._log_path(name), "ab", opener=private_opener) as log:
            self._log_offsets[name] = log.tell()
            # The pipe closes however this process dies, which stops the node. Its own session
            # keeps a terminal's Ctrl-C from reaching it behind this process's back.
            self._processes[name] = subprocess.Popen(
                command,
                env=self._environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _wait_for(self, names: Iterable[str], is_ready: Callable[[str], bool], goal: str) -> None:
        """Wait until each node is ready, and raise `StartupError` if one stops or time runs out."""
        watched = list(names)
        waiting = watched
        deadline = time.monotonic() + START_SECONDS
        while waiting := [n for n in waiting if not (self.was_removed(n) or is_ready(n))]:
            for name in watched:
                if (status := self._process(name).poll()) is not None and not self.was_removed(
                    name
                ):
                    reason = self.last_log_line(name) or f"It exited with status {status}."
                    raise StartupError(f"Node {name} stopped: {reason.removeprefix('Error: ')}")
            if time.monotonic() > deadline:
                raise StartupError(
                    f"Node {waiting[0]} did not {goal} within {START_SECONDS:.0f} seconds. "
                    f"{self.last_log_line(waiting[0])}".strip()
                )
            time.sleep(POLL_SECONDS)

    def _health(self, name: str) -> int | None:
        """Return the HTTP status of a node's health check, or None if it does not answer."""
        transport = BlockingTransport(PLAIN_HTTP)
        try:
            return run_inline(ask_once(transport, self._urls[name], HEALTH, HEALTH_SECONDS)).status
        except NoAnswer:
            return None
        finally:
            run_inline(transport.close())

    def _chosen(self, names: tuple[str, ...]) -> list[str]:
        for name in names:
            if name not in self._urls:
                raise ValueError(f"There is no node {name!r}, only {', '.join(self._urls)}.")
        return list(dict.fromkeys(names or self._urls))

    def _process(self, name: str) -> subprocess.Popen[bytes]:
        self._chosen((name,))
        return self._processes[name]

    def _is_running(self, name: str) -> bool:
        return name in self._processes and self._processes[name].poll() is None

    def _log_path(self, name: str) -> Path:
        return self._directory / f"{name}.log"


def _stop_all(processes: list[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        process.terminate()
        process.send_signal(signal.SIGCONT)  # A frozen process cannot act on SIGTERM.
    deadline = time.monotonic() + STOP_SECONDS
    for process in processes:
        try:
            process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            process.kill()
        _reap(process)


def _reap(process: subprocess.Popen[bytes]) -> None:
    process.wait()
    assert process.stdin is not None
    process.stdin.close()
