"""Queries in the shapes of TPC-H's, on five nodes beside one SQLite. This is not TPC-H itself."""

import csv
import math
import os
import re
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cache, partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from measures import Figures, Measure, Row, Trial, WrongAnswer
from processes import side_thread_seconds

import quorlite
from quorlite.cli.importer.table_import import import_table

NODES = 5
SCALE = os.environ.get("QUORLITE_TPCH_SCALE", "0.1")
TIMED_RUNS = 5
# As much as a node's own connection has.
SQLITE_CACHE_KIB = 64 * 1024
GENERATOR = str(Path(sys.executable).with_name("tpchgen-cli"))

_HERE = Path(__file__).parent
SCHEMA = (_HERE / "tpch_schema.sql").read_text()
TABLES = re.findall(r"CREATE TABLE (\w+)", SCHEMA)
QUERIES = dict(re.findall(r"-- (.*)\n([^;]*);", (_HERE / "tpch_queries.sql").read_text()))
ROWS = {name: Row(f"query {name}", "ms", at_most=6) for name in QUERIES}
MEAN = Row(f"geometric mean of the TPC-H-shaped queries, scale {SCALE}", "ms", at_most=2)
# SQLite chooses a poor plan for this query, which flatters the mean.
FLATTERING = "14"
FAIR_MEAN = Row(f"the same without query {FLATTERING}", "ms", at_most=0.9)

Rows = Sequence[Sequence[Any]]


@cache
def table_files(directory: Path) -> dict[str, Path]:
    subprocess.run([GENERATOR, "csv", "-s", SCALE, "-o", directory, "--quiet"], check=True)
    return {table: directory / f"{table}.csv" for table in TABLES}


@cache
def loaded_cluster(directory: Path) -> Path:
    with (
        quorlite.local_cluster(NODES, directory=directory / "cluster") as cluster,
        quorlite.connect(cluster.url) as db,
    ):
        for statement in SCHEMA.split(";")[:-1]:
            db.sql(statement)
        for table, path in table_files(directory).items():
            import_table(db, path, table)
        return cluster.directory


@cache
def loaded_sqlite(directory: Path) -> Path:
    with closing(sqlite3.connect(directory / "single.db")) as single, single:
        single.executescript(re.sub(r"WITH \(.*\)", "", SCHEMA))
        for table, path in table_files(directory).items():
            with path.open(newline="") as file:
                rows = csv.reader(file)
                places = ", ".join("?" * len(next(rows)))
                single.executemany(f"INSERT INTO {table} VALUES ({places})", rows)
        single.execute("ANALYZE")
    return directory / "single.db"


@cache
def right_answers(directory: Path) -> dict[str, Rows]:
    with closing(sqlite3.connect(loaded_sqlite(directory))) as single:
        return {name: single.execute(query).fetchall() for name, query in QUERIES.items()}


def agree(ours: Rows, theirs: Rows) -> bool:
    """Sums of reals may differ in their last digits, being added in another order."""
    return len(ours) == len(theirs) and all(
        type(one) is type(other)
        and (math.isclose(one, other, rel_tol=1e-9) if isinstance(one, float) else one == other)
        for row, expected in zip(ours, theirs, strict=True)
        for one, other in zip(row, expected, strict=True)
    )


def milliseconds(
    trial: Trial, answer: Callable[[str], Rows], clock: Callable[[], float] = time.perf_counter
) -> Figures:
    """A query's first run is not timed: it fills caches, and has Quorlite measure the tables."""
    figures = {}
    for name, expected in right_answers(trial.directory).items():
        seconds = []
        for _ in range(1 + TIMED_RUNS):
            started = clock()
            rows = answer(QUERIES[name])
            seconds.append(clock() - started)
            if not agree(rows, expected):
                raise WrongAnswer(f"query {name}")
        figures[ROWS[name]] = 1000 * median(seconds[1:])
    fair = [figures[row] for name, row in ROWS.items() if not name.startswith(FLATTERING)]
    return figures | {MEAN: geometric_mean(figures.values()), FAIR_MEAN: geometric_mean(fair)}


def ours(trial: Trial, as_floor: bool = False) -> Figures:
    """The floor counts only the threads that run SQLite, as if they shared the cores evenly."""
    with (
        quorlite.local_cluster(NODES, directory=loaded_cluster(trial.directory)) as cluster,
        quorlite.connect(cluster.urls[f"n{1 + trial.round % NODES}"]) as db,
    ):
        pids, cores = [cluster.pid(name) for name in cluster.urls], len(os.sched_getaffinity(0))

        def share_of_a_core() -> float:
            return sum(map(side_thread_seconds, pids)) / cores

        clock = share_of_a_core if as_floor else time.perf_counter
        return milliseconds(trial, lambda query: db.sql(query).rows, clock)


def theirs(trial: Trial) -> Figures:
    with closing(sqlite3.connect(loaded_sqlite(trial.directory))) as single:
        single.execute(f"PRAGMA cache_size = -{SQLITE_CACHE_KIB}")
        return milliseconds(trial, lambda query: single.execute(query).fetchall())


MEASURES = [
    Measure(
        "tpch",
        "SQLite",
        [MEAN, FAIR_MEAN, *ROWS.values()],
        ours,
        theirs,
        [GENERATOR],
        partial(ours, as_floor=True),
    )
]
