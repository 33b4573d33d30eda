"""What a table with two indexes costs three nodes at each of two sizes, for `growth.py`."""

import os
import random
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from closed_loop import repeat_over_http
from large_table import COLUMNS, code_of, fill, require_totals
from light_http import Connection, post
from measures import WrongAnswer
from processes import wait_until
from systems import Quorlite
from usage import Usage

import quorlite

NOTE_BYTES = 20
CLIENTS = 16
PATIENCE_SECONDS = 3600


def rates(system: Quorlite, rows: int, seconds: int) -> dict[str, float]:
    async def one_row(connection: Connection, sql: str, value: Callable[[int], object]) -> None:
        number = random.randrange(rows)
        request = post("/v1/sql", {"sql": sql, "params": [value(number)]})
        if (found := (await connection.send_until_accepted(request))["rows"]) != [[number]]:
            raise WrongAnswer(f"{sql} gave {found} for row {number}")

    work = {
        "reads by key": ("SELECT amount FROM t WHERE id = ?", int),
        "reads by an index": ("SELECT amount FROM t WHERE code = ?", code_of),
        "updates": ("UPDATE t SET customer = customer + 1 WHERE id = ? RETURNING amount", int),
    }
    return {
        f"{name} a second": repeat_over_http(
            partial(one_row, sql=sql, value=value), system.ports, CLIENTS, seconds
        ).rate
        for name, (sql, value) in work.items()
    }


def timed(name: str, system: Quorlite, work: Callable[[], object]) -> dict[str, float]:
    with Usage(system) as usage:
        work()
    return {f"{name}, s": usage.seconds, f"{name}, a node's MB": usage.memory_megabytes}


def command(name: str, system: Quorlite, file: Path) -> dict[str, float]:
    """Time `quorlite backup` or `restore`, and note the command's own memory too."""
    program = Path(sys.executable).with_name("quorlite")
    kibibytes = []

    def run() -> None:
        arguments = [program, name, file, "--url", system.cluster.url]
        with subprocess.Popen(arguments, stdout=subprocess.DEVNULL) as process:
            _, status, used = os.wait4(process.pid, 0)
        if status:
            raise WrongAnswer(f"`quorlite {name}` failed")
        kibibytes.append(used.ru_maxrss)

    return timed(name, system, run) | {f"{name}, the command's MB": kibibytes[0] * 1024 / 1e6}


def add_indexes(system: Quorlite, db: quorlite.Database) -> None:
    db.sql("CREATE INDEX by_customer ON t (customer)")
    db.sql("CREATE INDEX by_code ON t (code)")
    system.wait_until_indexed(PATIENCE_SECONDS)


def rebuild_node(system: Quorlite, rows: int) -> dict[str, float]:
    name = system.names[-1]

    def is_rebuilt() -> bool:
        own = system.members(-1)[-1:]
        return any(n["up"] and n["state"] == "member" and n["lag_seconds"] is not None for n in own)

    def wait() -> None:
        wait_until(is_rebuilt, f"{name} to be rebuilt", PATIENCE_SECONDS)
        system.wait_until_indexed(PATIENCE_SECONDS)

    system.cluster.kill(name)
    shutil.rmtree(system.cluster.directory / name)
    system.cluster.start(name)
    figures = timed("rebuilding a node", system, wait)
    # A query reads the replica of the node that it is sent to.
    with quorlite.connect(system.cluster.urls[name], discover=False) as rebuilt:
        require_totals(rebuilt, "t", range(rows))
    return figures


def at_size(rows: int, seconds: int) -> dict[str, float]:
    """Measure a new cluster, so that no size inherits another's history."""
    with tempfile.TemporaryDirectory(prefix="growth-") as directory:
        backup = Path(directory, "backup.db")
        with ExitStack() as stack:
            system = Quorlite(stack)
            db = stack.enter_context(quorlite.connect(system.cluster.url))
            db.sql(f"CREATE TABLE t {COLUMNS}")
            figures = timed("loading", system, partial(fill, db, "t", range(rows), NOTE_BYTES))
            figures |= timed("building two indexes", system, partial(add_indexes, system, db))
            figures |= rates(system, rows, seconds)
            figures |= command("backup", system, backup)
            figures |= rebuild_node(system, rows)
        with ExitStack() as stack:
            system = Quorlite(stack)
            figures |= command("restore", system, backup)
            require_totals(
                stack.enter_context(quorlite.connect(system.cluster.url)), "t", range(rows)
            )
    return figures
