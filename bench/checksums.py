"""What checksums cost: each work beside the same nodes with all of them taken out.

\b
    apt-get install wrk
    uv run --group bench python bench/checksums.py [NAME...]

The peer has no checksums on pages or messages, no count of synced commits, and no scrub.
"""

import os
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

import click
from compare import MEASURES, run
from measures import Figures, Measure, Row, Side, Trial, WrongAnswer
from results import cpu_table, ratio_table

import quorlite

SCANNED_ROWS = 300_000
SCAN = Row("a scan that only counts", "ms")


def scan(trial: Trial) -> Figures:
    """The worst case, with the least work for each page."""
    with quorlite.local_cluster(3) as cluster, quorlite.connect(cluster.urls["n1"]) as db:
        db.sql("CREATE TABLE t (id INTEGER PRIMARY KEY, n, body)")
        for start in range(0, SCANNED_ROWS, 50_000):
            db.sql(
                "WITH n(i) AS (SELECT ? UNION ALL SELECT i + 1 FROM n LIMIT 50000) "
                "INSERT INTO t SELECT i, i % 10, printf('%60d', i) FROM n",
                [start],
            )
        seconds = []
        for _ in range(41):
            started = time.perf_counter()
            if db.sql("SELECT count(*) FROM t WHERE n = 3").rows != [[SCANNED_ROWS // 10]]:
                raise WrongAnswer("the count")
            seconds.append(time.perf_counter() - started)
    return {SCAN: 1000 * median(seconds)}


WORKS = {name: MEASURES[name] for name in ("puts", "gets", "latency", "tpcb", "tpch")}
WORKS["scan"] = Measure("scan", "", [SCAN], scan, None)


def bounded(row: Row) -> Row:
    is_rate = row.unit == "/s"
    return replace(row, at_least=0.9 if is_rate else None, at_most=None if is_rate else 1.11)


def side(work: Side, checked: bool, trial: Trial) -> Figures:
    # Each side has files of its own, since one writes what the other would take for damage.
    own = replace(trial, directory=trial.directory / str(checked), cpu_microseconds={})
    own.directory.mkdir(exist_ok=True)
    patched = {} if checked else {"PYTHONPATH": str(Path(__file__).parent / "unchecked")}
    with patch.dict(os.environ, patched):
        figures = work(own)
    trial.cpu_microseconds.update({bounded(r): cpu for r, cpu in own.cpu_microseconds.items()})
    return {bounded(row): figure for row, figure in figures.items()}


@click.command(help=__doc__, epilog=f"The names: {', '.join(WORKS)}.")
@click.argument("names", nargs=-1, type=click.Choice(list(WORKS)), metavar="[NAME]...")
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True)
@click.option("--seconds", type=click.IntRange(1), default=4, show_default=True, help="Of a load.")
def main(names: tuple[str, ...], rounds: int, seconds: int) -> None:
    results = []
    for work in (WORKS[name] for name in names or WORKS):
        ours, theirs = (partial(side, work.ours, checked) for checked in (True, False))
        rows = [bounded(row) for row in work.rows]
        results += run(Measure(work.name, "unchecked", rows, ours, theirs), rounds, seconds, False)
    print(f"{ratio_table(results)}\n\n{cpu_table(results)}".strip())


if __name__ == "__main__":
    main()
