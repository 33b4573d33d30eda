"""Recursive queries over a large graph, on five nodes beside one SQLite: bytes moved, and time.

The graph is random within islands, one of which has a twentieth of the edges. A chain of 5,000
edges lies beside them. The table's bytes are what the same query moves with `ship` forced.
"""

import sqlite3
import sys
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import click
from rich.console import Console
from rich.table import Table

import quorlite

NODES = 5
TIMED_RUNS = 3
EDGES_A_VERTEX = 5
ISLAND_VERTICES = 1000
CHAIN_EDGES = 5000
EDGES_A_STATEMENT = 20_000
MOST_SHARE = 0.1

SCHEMA = "CREATE TABLE edges (src INT, dst INT, PRIMARY KEY (src, dst)) WITHOUT ROWID"
REACH = (
    "WITH RECURSIVE r (n) AS (SELECT ? UNION SELECT dst FROM r JOIN edges ON src = n) "
    "SELECT count(*), sum(n) FROM r"
)
NEAR = (
    "WITH RECURSIVE r (n, hops) AS (SELECT ?, 0 UNION SELECT dst, hops + 1 FROM r "
    "JOIN edges ON src = n WHERE hops < 3) SELECT count(DISTINCT n), sum(n) FROM r"
)


def inserts(edges: int) -> list[str]:
    large = edges // EDGES_A_VERTEX // 20
    src, scattered = f"i / {EDGES_A_VERTEX}", "(i * 48271 % 2147483647 * 16807 % 2147483647)"
    # Each of a vertex's edges has its own remainder, so no two are the same.
    spread = f"({scattered} * {EDGES_A_VERTEX} + i % {EDGES_A_VERTEX})"
    island = f"{src} / {ISLAND_VERTICES} * {ISLAND_VERTICES} + {spread} % {ISLAND_VERTICES}"
    random = f"{src}, iif({src} < {large}, {spread} % {large}, {island})"
    count = edges - CHAIN_EDGES
    batches = [
        (start, min(start + EDGES_A_STATEMENT, count), random)
        for start in range(0, count, EDGES_A_STATEMENT)
    ]
    return [
        f"WITH RECURSIVE n (i) AS (SELECT {start} UNION ALL SELECT i + 1 FROM n "
        f"WHERE i + 1 < {end}) INSERT INTO edges SELECT {columns} FROM n"
        for start, end, columns in [*batches, (1, CHAIN_EDGES + 1, "-i, -i - 1")]
    ]


def timed(run: Callable[[], Any], runs: int = TIMED_RUNS) -> tuple[Any, float]:
    """The last answer, and the median seconds."""
    seconds = []
    for _ in range(runs):
        started = time.perf_counter()
        answer = run()
        seconds.append(time.perf_counter() - started)
    return answer, median(seconds)


@click.command(help=__doc__)
@click.option("--edges", type=click.IntRange(100_000), default=1_000_000, show_default=True)
def main(edges: int) -> None:
    edges -= edges % 100_000
    cases = {
        "a small island": (REACH, edges // EDGES_A_VERTEX // 2),
        "the large island": (REACH, 0),
        "3 hops into it": (NEAR, 0),
        "the chain": (REACH, -1),
    }
    table = Table("reach", "vertices", "bytes", "of table", "ms", "SQLite ms", "ratio")
    shares = {}
    with (
        TemporaryDirectory() as directory,
        closing(sqlite3.connect(Path(directory, "single.db"), isolation_level=None)) as single,
        quorlite.local_cluster(NODES) as cluster,
        quorlite.connect(cluster.urls["n1"]) as db,
    ):
        db.sql(f"{SCHEMA} WITH (shard_key = 'src')")
        single.execute(SCHEMA)
        for statement in inserts(edges):
            db.sql(statement)
            single.execute(statement)
        shipped, ship_seconds = timed(partial(db.sql, REACH, [0], strategy="ship"), runs=1)
        whole = shipped.stats["bytes_moved"]
        # The first run has the node measure the table.
        db.sql(NEAR, [0])
        for name, (query, start) in cases.items():
            ours, seconds = timed(partial(db.sql, query, [start]))
            expected, theirs = timed(lambda q=query, s=start: single.execute(q, [s]).fetchone())
            if [tuple(row) for row in ours.rows] != [expected]:
                sys.exit(f"{name}: SQLite gives {expected}, and the cluster {ours.rows}.")
            moved = ours.stats["bytes_moved"]
            shares[name] = moved / whole
            times = (f"{1000 * seconds:,.1f}", f"{1000 * theirs:,.2f}", f"{seconds / theirs:,.0f}")
            table.add_row(name, f"{expected[0]:,}", f"{moved:,}", f"{moved / whole:.2%}", *times)
    Console(width=120).print(table)
    print(f"Shipping all {edges:,} edges moves {whole:,} bytes in {1000 * ship_seconds:,.0f} ms.")
    # A chain has a round for each edge, and so may well move more.
    del shares["the chain"]
    sys.exit(max(shares.values()) >= MOST_SHARE)


if __name__ == "__main__":
    main()
