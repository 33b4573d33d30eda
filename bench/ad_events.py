"""Batched ingest of ad events into three nodes, with a materialized view and without it.

The view has the events and distinct users per campaign, event type, country and minute. The two
sides take turns, each on a new cluster, and every answer is checked against one SQLite.
"""

import argparse
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from random import Random
from statistics import median
from typing import NamedTuple

from measures import WrongAnswer
from processes import CpuMeter

import quorlite

NODES = 3
USERS = 100_000
EVENTS_A_MINUTE = 20_000
KINDS = {"impression": 85, "view": 10, "click": 4, "purchase": 1}
TARGET = 1 / 3
# Campaigns and countries. The first has popular groups with thousands of users each, and in the
# second most of a batch's events are in groups of their own.
STREAMS = {"narrow": (5, 5), "middling": (100, 20), "wide": (2000, 50)}

TABLE = (
    "CREATE TABLE events (id INTEGER PRIMARY KEY, campaign INT, kind TEXT, country TEXT, "
    "user INT, seconds INT)"
)
QUERY = (
    "SELECT campaign, kind, country, seconds / 60 AS minute, count(*) AS events, "
    "count(DISTINCT user) AS users FROM events GROUP BY campaign, kind, country, minute"
)

Event = tuple[int, int, str, str, int, int]


class Ingest(NamedTuple):
    events_a_second: float
    # Of all the nodes together, for one event.
    cpu_microseconds: float


def stream(count: int, campaigns: int, countries: int) -> list[Event]:
    random = Random(0)

    def by_zipf(choices: int) -> list[int]:
        return random.choices(range(choices), [1 / (n + 1) for n in range(choices)], k=count)

    return list(
        zip(
            range(count),
            by_zipf(campaigns),
            random.choices(list(KINDS), list(KINDS.values()), k=count),
            (f"c{country}" for country in by_zipf(countries)),
            random.choices(range(USERS), k=count),
            (number * 60 // EVENTS_A_MINUTE for number in range(count)),
            strict=True,
        )
    )


def groups_of(events: list[Event]) -> list[tuple[object, ...]]:
    with closing(sqlite3.connect(":memory:")) as single:
        single.execute(TABLE)
        single.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)", events)
        return sorted(single.execute(QUERY))


def ingest(events: list[Event], with_view: bool, options: argparse.Namespace) -> Ingest:
    batches = [events[at : at + options.batch] for at in range(0, len(events), options.batch)]
    with quorlite.local_cluster(NODES) as cluster, quorlite.connect(cluster.url) as db:
        db.sql(TABLE)
        if with_view:
            db.sql(f"CREATE MATERIALIZED VIEW counts AS {QUERY}")

        def insert(batch: list[Event]) -> None:
            rows = ",".join(["(?,?,?,?,?,?)"] * len(batch))
            db.sql(f"INSERT INTO events VALUES {rows}", [value for row in batch for value in row])

        with ThreadPoolExecutor(options.writers) as writers:
            meter = CpuMeter([cluster.pid(name) for name in cluster.urls])
            started = time.perf_counter()
            list(writers.map(insert, batches))
            rate = len(events) / (time.perf_counter() - started)
            measured = Ingest(rate, meter.microseconds_each(len(events)))
        found = db.sql("SELECT * FROM counts" if with_view else QUERY).rows
    if sorted(map(tuple, found)) != groups_of(events):
        raise WrongAnswer(f"the {'view' if with_view else 'query'} differs from SQLite's answer")
    return measured


def compare(name: str, options: argparse.Namespace) -> None:
    events = stream(options.events, *STREAMS[name])
    runs: dict[bool, list[Ingest]] = {False: [], True: []}
    for round_number in range(options.rounds):
        for with_view in (True, False) if round_number % 2 else (False, True):
            runs[with_view].append(ingest(events, with_view, options))
    ratios = [
        kept.events_a_second / bare.events_a_second
        for kept, bare in zip(runs[True], runs[False], strict=True)
    ]
    in_a_batch = len(groups_of(events[: options.batch]))
    print(f"{name}: {len(groups_of(events)):,} groups, {in_a_batch:,} in a batch")
    for with_view, label in ((False, "without the view"), (True, "with it")):
        rate, cpu = map(median, zip(*runs[with_view], strict=True))
        print(f"  {label}: {rate:,.0f} events/s, {cpu:,.0f} µs of the nodes' CPU each")
    print(
        f"  ratio {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}), "
        f"which {'meets' if median(ratios) >= TARGET else 'misses'} the target of a third",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stream", choices=STREAMS, action="append", help="by default, all")
    parser.add_argument("--events", type=int, default=100_000)
    parser.add_argument("--batch", type=int, default=1000)
    parser.add_argument("--writers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in options.stream or STREAMS:
        compare(name, options)


if __name__ == "__main__":
    main()
