"""Runs large statements on three nodes under steady traffic, and reports the longest waits.

Each node gets a put, and a read of the large table, every 20 ms. While an index is built, it also
gets a write to that table. The steps run in the order below, and every result is checked.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import click
from large_table import COLUMNS, code_of, fill, require_totals
from light_http import post
from measures import WrongAnswer
from processes import wait_until
from results import markdown, rounded
from steady_traffic import steady_traffic
from systems import Quorlite
from usage import Usage

import quorlite
from quorlite._wire.exchange import Request

# Dropped tables keep their space for this long.
HISTORY_SECONDS = 20
PATIENCE_SECONDS = 1800
# The traffic reads and writes only these rows, which no step removes from the large table.
TOUCHED_ROWS = 1000
# That is just under the default `transaction_rows`, past which a write is spilled.
UNSPILLED_ROWS = 95_000
SELECTS, SELECT_SECONDS = 4, 20
SLOW_SELECT = "SELECT count(*) FROM t a, t b WHERE a.id < 3000 AND b.id < 3000 AND a.code < b.code"


def put(number: int) -> Request:
    return Request("PUT", f"/v1/kv/steady{number % TOUCHED_ROWS}", b"%d" % number)


def by_id(sql: str, number: int) -> Request:
    return post("/v1/sql", {"sql": sql, "params": [number % TOUCHED_ROWS]})


PUTS = {"put": put}
READS = PUTS | {"read": partial(by_id, "SELECT amount FROM t WHERE id = ?")}
WRITES = READS | {"write": partial(by_id, "UPDATE t SET customer = customer + 1 WHERE id = ?")}


class Steps:
    """Holds what the large table, `t`, should have after the steps so far."""

    def __init__(self, system: Quorlite, db: quorlite.Database, rows: int) -> None:
        self._system = system
        self._db = db
        self._numbers = range(rows)
        self._added = 0

    def index(self) -> None:
        self._db.sql("CREATE INDEX by_customer ON t (customer)")
        self._system.wait_until_indexed(PATIENCE_SECONDS)

    def unique_index(self) -> None:
        self._db.sql("CREATE UNIQUE INDEX by_code ON t (code)")
        self._system.wait_until_indexed(PATIENCE_SECONDS)
        try:
            self._db.sql("INSERT INTO t (code) VALUES (?)", [code_of(self._numbers[-1])])
        except quorlite.ConstraintViolation:
            return
        raise WrongAnswer("the unique index took a duplicate")

    def drop_indexes(self) -> None:
        for name in ("by_customer", "by_code"):
            self._db.sql(f"DROP INDEX IF EXISTS {name}")

    def long_selects(self) -> None:
        until = time.monotonic() + SELECT_SECONDS

        def keep_selecting(_: int) -> None:
            while time.monotonic() < until:
                self._db.sql(SLOW_SELECT)

        with ThreadPoolExecutor(SELECTS) as threads:
            list(threads.map(keep_selecting, range(SELECTS)))

    def unspilled_writes(self) -> None:
        """Insert, update and delete as many rows as a transaction holds in memory."""
        numbers = self._numbers[:UNSPILLED_ROWS]
        self._db.sql(f"CREATE TABLE part {COLUMNS}")
        self._db.sql("INSERT INTO part SELECT * FROM t WHERE id < ?", [len(numbers)])
        require_totals(self._db, "part", numbers, self._added)
        self._db.sql("UPDATE part SET amount = amount + 1")
        require_totals(self._db, "part", numbers, self._added + 1)
        self._db.sql("DELETE FROM part WHERE amount >= 0")
        require_totals(self._db, "part", range(0))

    def update(self) -> None:
        self._db.sql("UPDATE t SET amount = amount + 1")
        self._added += 1

    def insert_select(self) -> None:
        self._db.sql(f"CREATE TABLE copy {COLUMNS}")
        self._db.sql("INSERT INTO copy SELECT * FROM t")
        require_totals(self._db, "copy", self._numbers, self._added)
        self._db.sql("DELETE FROM copy")
        require_totals(self._db, "copy", range(0))

    def rebuild(self) -> None:
        with self._db.transaction() as txn:
            txn.sql(f"CREATE TABLE rebuilt {COLUMNS} STRICT")
            txn.sql("INSERT INTO rebuilt SELECT * FROM t")
            txn.sql("DROP TABLE t")
            txn.sql("ALTER TABLE rebuilt RENAME TO t")

    def delete(self) -> None:
        self._numbers = self._numbers[: len(self._numbers) // 2]
        self._db.sql("DELETE FROM t WHERE id >= ?", [len(self._numbers)])

    def drop(self) -> None:
        """Drop the table, and wait until nine tenths of the nodes' space has come back."""
        usage = Usage(self._system)
        wanted = usage.disk_megabytes("*.db") / 10
        self._db.sql("DROP TABLE t")
        wait_until(lambda: usage.disk_megabytes("*.db") < wanted, "the space", PATIENCE_SECONDS)

    def check(self) -> None:
        require_totals(self._db, "t", self._numbers, self._added)


STEPS: dict[str, tuple[Callable[[Steps], None], dict[str, Callable[[int], Request]]]] = {
    "index": (Steps.index, WRITES),
    "unique-index": (Steps.unique_index, WRITES),
    "drop-indexes": (Steps.drop_indexes, WRITES),
    "long-selects": (Steps.long_selects, WRITES),
    "unspilled-writes": (Steps.unspilled_writes, READS),
    "update": (Steps.update, READS),
    "insert-select": (Steps.insert_select, READS),
    "rebuild": (Steps.rebuild, READS),
    "delete": (Steps.delete, READS),
    "drop": (Steps.drop, PUTS),
}
HEADER = (
    *("step", "seconds", *(f"longest {kind}, ms" for kind in WRITES)),
    *("a node's memory, MB", "its WAL, MB", "its disk before, MB", "at most", "after"),
)


def measured(name: str, steps: Steps, system: Quorlite) -> list[str]:
    step, traffic = STEPS[name]
    usage = Usage(system)
    before = usage.disk_megabytes()
    with steady_traffic(system.ports, traffic) as longest, usage:
        step(steps)
    if step is not Steps.drop:
        steps.check()
    waits = [rounded(longest[kind]) if kind in longest else "" for kind in WRITES]
    sizes = (usage.memory_megabytes, usage.wal_megabytes, before, usage.most_disk_megabytes)
    return [name, rounded(usage.seconds), *waits, *map(rounded, (*sizes, usage.disk_megabytes()))]


@click.command(help=__doc__, epilog=f"The steps: {', '.join(STEPS)}.")
@click.argument("names", nargs=-1, type=click.Choice(list(STEPS)), metavar="[STEP]...")
@click.option(
    "--rows", type=click.IntRange(10 * TOUCHED_ROWS), default=5_000_000, show_default=True
)
@click.option("--note-bytes", default=20, show_default=True, help="The size of a row's text.")
def main(names: tuple[str, ...], rows: int, note_bytes: int) -> None:
    with ExitStack() as stack:
        system = Quorlite(stack, {"history_seconds": HISTORY_SECONDS})
        db = stack.enter_context(quorlite.connect(system.cluster.url))
        db.sql(f"CREATE TABLE t {COLUMNS}")
        fill(db, "t", range(rows), note_bytes)
        steps = Steps(system, db, rows)
        print(markdown(HEADER, []))
        for name in (name for name in STEPS if name in names or not names):
            print(f"| {' | '.join(measured(name, steps, system))} |", flush=True)


if __name__ == "__main__":
    main()
