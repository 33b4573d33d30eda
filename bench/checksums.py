"""What checksums cost: each work beside the same nodes with all of them taken out.

\b
    apt-get install wrk
    uv run --group bench python bench/checksums.py [NAME...]

The peer has no checksums on pages or messages, no cache of checked pages, no count of synced
commits, and no scrub. For a rate the two clusters run one after the other. For a time both are up,
and requests alternate between them, since a machine drifts by more than the difference.
"""

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from unittest.mock import patch

import click
import tpch
from compare import MEASURES, run
from measures import Figures, Measure, Row, Side, Trial, WrongAnswer
from results import Result, ratio_table

import quorlite

PEER = "unchecked"
RATES = ("puts", "gets", "tpcb")
SCANNED_ROWS = {"a count over 200,000 rows": 200_000, "a count over 1,500,000 rows": 1_500_000}

Pair = list[quorlite.Database]
Request = Callable[[quorlite.Database], object]


def nodes_that_check(checked: bool):
    return patch.dict(
        os.environ, {} if checked else {"PYTHONPATH": f"{Path(__file__).parent}/{PEER}"}
    )


def rate(work: Side, checked: bool, trial: Trial) -> Figures:
    with nodes_that_check(checked):
        return {replace(row, at_least=0.9): figure for row, figure in work(trial).items()}


def rates(name: str, rounds: int) -> list[Result]:
    work = MEASURES[name]
    ours, theirs = (partial(rate, work.ours, checked) for checked in (True, False))
    rows = [replace(row, at_least=0.9) for row in work.rows]
    return run(Measure(name, PEER, rows, ours, theirs), rounds, 4, False)


@contextmanager
def both(nodes: int, loaded: Path | None = None) -> Iterator[Pair]:
    """Each side has files of its own, since one writes what the other would take for damage."""
    with ExitStack() as stack:
        pair, directory = [], Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for checked in (True, False):
            own = directory / str(checked)
            if loaded:
                shutil.copytree(loaded, own)
            with nodes_that_check(checked):
                cluster = stack.enter_context(quorlite.local_cluster(nodes, directory=own))
            pair.append(stack.enter_context(quorlite.connect(cluster.urls["n1"])))
        os.sync()
        yield pair


def alternating(label: str, pair: Pair, requests: list[Request], times: int, rounds: int) -> Result:
    """Time the requests on both sides. The figure of several is their geometric mean."""

    def milliseconds(request: Request, db: quorlite.Database) -> float:
        started = time.perf_counter()
        request(db)
        return 1000 * (time.perf_counter() - started)

    def medians(request: Request) -> list[float]:
        timed = [[milliseconds(request, db) for db in pair] for _ in range(times)]
        return [median(side) for side in zip(*timed, strict=True)]

    result = Result(Row(label, "ms", at_most=1.11), PEER)
    # The first round only fills the caches.
    for figures in [list(map(medians, requests)) for _ in range(1 + rounds)][1:]:
        ours, theirs = map(geometric_mean, zip(*figures, strict=True))
        result.ours.figures.append(ours)
        result.theirs.figures.append(theirs)
    return result


def query(sql: str, expected: tpch.Rows, db: quorlite.Database) -> None:
    if not tpch.agree(db.sql(sql).rows, expected):
        raise WrongAnswer(sql)


def latency(rounds: int) -> list[Result]:
    with both(3) as pair:
        return [
            alternating("one client's put", pair, [lambda db: db.put("k", "x" * 100)], 500, rounds),
            alternating("one client's get", pair, [lambda db: db.get("k")], 500, rounds),
        ]


def queries(rounds: int) -> list[Result]:
    with tempfile.TemporaryDirectory() as name:
        answers = tpch.right_answers(Path(name))
        requests = [partial(query, sql, answers[label]) for label, sql in tpch.QUERIES.items()]
        with both(tpch.NODES, tpch.loaded_cluster(Path(name))) as pair:
            return [alternating("TPC-H-shaped queries, geometric mean", pair, requests, 1, rounds)]


def scans(rounds: int) -> list[Result]:
    """The worst case, with the least work for each page. The larger table outgrows the cache."""
    with tempfile.TemporaryDirectory() as name:
        with quorlite.local_cluster(1, directory=name) as alone, quorlite.connect(alone.url) as db:
            for size in SCANNED_ROWS.values():
                db.sql(f"CREATE TABLE t{size} (id INTEGER PRIMARY KEY, n, body)")
                for start in range(0, size, 50_000):
                    db.sql(
                        "WITH n(i) AS (SELECT ? UNION ALL SELECT i + 1 FROM n LIMIT 50000) "
                        f"INSERT INTO t{size} SELECT i, i % 10, printf('%200d', i) FROM n",
                        [start],
                    )
        results = []
        for label, size in SCANNED_ROWS.items():
            count = partial(query, f"SELECT count(*) FROM t{size} WHERE n = 3", [[size // 10]])
            with both(1, Path(name)) as pair:
                results.append(alternating(label, pair, [count], 3, rounds))
        return results


WORKS = {name: partial(rates, name) for name in RATES}
WORKS |= {"latency": latency, "tpch": queries, "scans": scans}


@click.command(help=__doc__, epilog=f"The names: {', '.join(WORKS)}.")
@click.argument("names", nargs=-1, type=click.Choice(list(WORKS)), metavar="[NAME]...")
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True)
def main(names: tuple[str, ...], rounds: int) -> None:
    print(ratio_table([result for name in names or WORKS for result in WORKS[name](rounds)]))


if __name__ == "__main__":
    main()
