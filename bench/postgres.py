"""PostgreSQL on loopback: a primary that waits for either of two standbys to flush each commit."""

import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path
from signal import SIGQUIT

from processes import free_ports, start_server, wait_until

STANDBYS = ("s1", "s2")
SETTINGS = f"""
listen_addresses = '127.0.0.1'
unix_socket_directories = ''
fsync = on
synchronous_commit = on
synchronous_standby_names = 'ANY 1 ({", ".join(STANDBYS)})'
default_transaction_isolation = 'serializable'
# A scan of a small table would make each transaction conflict with all the others.
enable_seqscan = off
# Serialization failures are many, and logging them would be charged to PostgreSQL.
log_min_messages = fatal
"""


def program(name: str) -> str:
    """Debian keeps the server's programs off the PATH."""
    installed = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    return str(installed[-1]) if installed else name


class Postgres:
    def __init__(self, stack: ExitStack) -> None:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="postgres-")))
        # The server refuses to run as root.
        user = "postgres" if os.geteuid() == 0 else None
        if user:
            shutil.chown(directory, user)
        ports = dict(zip(("primary", *STANDBYS), free_ports(3), strict=True))
        self.address = f"host=127.0.0.1 port={ports['primary']} user=postgres dbname=postgres"

        def make(tool: str, name: str, *options: str) -> None:
            # This --no-sync is about the first copy of the files, and not about commits.
            command = [program(tool), f"--pgdata={name}", "--no-sync", *options]
            subprocess.run(command, check=True, cwd=directory, user=user, stdout=subprocess.DEVNULL)

        def start(name: str) -> None:
            command = [program("postgres"), "-D", name, f"--port={ports[name]}"]
            command.append(f"--cluster_name={name}")
            start_server(stack, command, directory / "log", SIGQUIT, user)

        make("initdb", "primary", "--username=postgres", "--auth=trust", "--no-locale")
        with (directory / "primary/postgresql.conf").open("a") as settings:
            settings.write(SETTINGS)
        start("primary")
        ping = [program("pg_isready"), "--quiet", f"--dbname={self.address}"]
        wait_until(lambda: subprocess.call(ping) == 0, "PostgreSQL to start")
        for name in STANDBYS:
            source = f"--dbname={self.address}"
            make("pg_basebackup", name, source, "--write-recovery-conf", "--checkpoint=fast")
            start(name)
        in_quorum = "SELECT count(*) FROM pg_stat_replication WHERE sync_state = 'quorum'"
        wait_until(lambda: self.numbers(in_quorum) == [len(STANDBYS)], "both standbys")
        # Or the copies would be flushed during the measurement.
        os.sync()

    def run(self, sql: str) -> str:
        options = ["--no-psqlrc", "--quiet", "--tuples-only", "--no-align", "--field-separator= "]
        command = [program("psql"), *options, f"--command={sql}", self.address]
        return subprocess.check_output(command, text=True)

    def numbers(self, query: str) -> list[int]:
        return [int(field) for field in self.run(query).split()]
