"""Quorlite beside etcd on this machine. Needs `etcd` and `wrk` on the PATH."""

import argparse
import asyncio
import shutil
import sys
from statistics import median

import workloads
from rich.console import Console
from rich.table import Table
from systems import Etcd, Quorlite, running

DEADLOCKS = 10
MEASURES = ("puts a second", "gets a second", "longest pause in writes, ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=10, help="of each throughput run")
    arguments = parser.parse_args()
    if not (shutil.which("etcd") and shutil.which("wrk")):
        sys.exit("Install etcd and wrk first, as with `apt-get install etcd-server wrk`.")

    results: dict[str, list[tuple[float, float, float]]] = {Quorlite.name: [], Etcd.name: []}
    deadlocks: list[float] = []
    for attempt in range(arguments.rounds):
        # Taking turns to go first spreads any drift in the machine over both.
        for kind in (Etcd, Quorlite) if attempt % 2 else (Quorlite, Etcd):
            with running(kind) as system:
                puts, gets = workloads.throughput(system, arguments.seconds)
                if kind is Quorlite:
                    for number in range(DEADLOCKS):
                        deadlocks.append(1000 * workloads.deadlock_seconds(system.urls, number))
                victim = system.worst_to_lose(attempt)
                pause = 1000 * asyncio.run(workloads.longest_pause(system, victim))
            results[kind.name].append((puts, gets, pause))
            print(f"{kind.name}: {puts:.0f} puts/s, {gets:.0f} gets/s, paused {pause:.0f} ms")

    table = Table("median of the rounds", *results, "ratio", "range of the ratio")
    for place, measure in enumerate(MEASURES):
        ours, theirs = ([row[place] for row in rows] for rows in results.values())
        ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
        figures = (f"{median(ours):,.0f}", f"{median(theirs):,.0f}", f"{median(ratios):.2f}")
        table.add_row(measure, *figures, f"{min(ratios):.2f} to {max(ratios):.2f}")
    Console().print(table)
    print(
        f"Quorlite broke {len(deadlocks)} deadlocks in a median of {median(deadlocks):.0f} ms, "
        f"the slowest in {max(deadlocks):.0f} ms."
    )


if __name__ == "__main__":
    main()
