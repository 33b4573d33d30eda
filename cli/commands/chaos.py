"""Defines `quorlite chaos`, which runs fault tests in simulation and on real processes."""

import asyncio
import logging
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import click

from quorlite.cli.common.failure import Failure
from quorlite.cli.common.terminal import printable


def _choices(command: Callable[..., None]) -> Any:
    """Add the options that choose what to run. They are checked later, as loading is slow."""
    for name, text in (("fault", "Only this fault."), ("workload", "Only this workload.")):
        option = click.option(
            f"--{name}", f"{name}s", multiple=True, metavar="NAME", help=f"{text} May be repeated."
        )
        command = option(command)
    return click.option("--plant", metavar="NAME", help="Plant a bug, to see it caught.")(command)


def _check_choices(plant: str | None, workloads: Sequence[str], faults: Sequence[str]) -> None:
    from quorlite.chaos.faults.nemesis import FAULTS
    from quorlite.chaos.plants import PLANTS
    from quorlite.chaos.workloads.clients import WORKLOADS

    def among(option: str, given: Iterable[str], known: Collection[str]) -> None:
        for name in given:
            if name not in known:
                message = f"{name!r} is not one of {', '.join(known)}."
                raise click.BadParameter(message, param_hint=option)

    among("--plant", [] if plant is None else [plant], PLANTS)
    among("--workload", workloads, WORKLOADS)
    among("--fault", faults, FAULTS)


def _outcomes(counts: Counter[Any]) -> str:
    return ", ".join(f"{counts[name]:,} {name}" for name in ("committed", "failed", "unknown"))


def _end_with(violation: str | None) -> None:
    if violation:
        click.echo("\n".join(map(printable, f"VIOLATION: {violation}".split("\n"))))
        sys.exit(1)
    click.echo("No violation.")


@click.group()
def chaos() -> None:
    """Check the guarantees under faults. A violation exits with status 1."""


@chaos.command()
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="The first seed.")
@click.option("--runs", type=click.IntRange(1), default=1, metavar="K", help="How many seeds.")
@click.option("--jobs", type=click.IntRange(1), default=1, metavar="J", help="Seeds at a time.")
@_choices
def sim(
    seed: int, runs: int, jobs: int, plant: str | None, workloads: list[str], faults: list[str]
) -> None:
    """Run the nodes' code in a deterministic simulation."""
    from multiprocessing import get_context

    from quorlite.chaos.seeded import rare_paths
    from quorlite.chaos.seeded.run import ignore_interrupts, run_seed

    _check_choices(plant, workloads, faults)
    logging.disable()
    run_one = partial(run_seed, plant=plant, workloads=workloads, faults=faults)
    outcomes: Counter[str] = Counter()
    struck: Counter[str] = Counter()
    reached: Counter[str] = Counter()
    with ExitStack() as stack:
        each: Any = map
        if jobs > 1:
            pool = get_context("fork").Pool(jobs, ignore_interrupts, maxtasksperchild=50)
            each = stack.enter_context(pool).imap
        for verdict in each(run_one, range(seed, seed + runs)):
            click.echo(
                f"seed {verdict.seed}: {verdict.setting}; {verdict.faults.total()} faults; "
                f"{_outcomes(verdict.outcomes)}; trace {verdict.trace}"
            )
            if verdict.violation:
                _end_with(verdict.violation)
            outcomes += verdict.outcomes
            struck += verdict.faults
            reached += verdict.rare_paths
    click.echo(f"\nTransactions: {_outcomes(outcomes)}.")
    click.echo("Faults: " + ", ".join(f"{struck[name]:,} {name}" for name in sorted(struck)) + ".")
    click.echo("Rare paths:")
    for path in rare_paths.NAMES:
        click.echo(f"{reached[path]:>11,}  {path}")
    _end_with(None)


@chaos.command()
@click.option(
    "--seconds", type=click.IntRange(1), default=60, metavar="S", help="Of faults; 60 by default."
)
@click.option("--nodes", type=click.IntRange(1, 9), default=3, metavar="N", help="3 by default.")
@click.option("--seed", type=click.IntRange(0), metavar="N", help="For the choice of faults.")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="quorlite-chaos",
    metavar="DIR",
    help="Where the history, the report and the nodes' logs go; quorlite-chaos by default.",
)
@_choices
def run(
    seconds: int,
    nodes: int,
    seed: int | None,
    out: Path,
    plant: str | None,
    workloads: list[str],
    faults: list[str],
) -> None:
    """Do the same to real processes on loopback."""
    if sys.platform != "linux":
        raise Failure("`chaos run` needs Linux. `chaos sim` runs anywhere.")
    import shutil

    from quorlite.chaos.check import history
    from quorlite.chaos.real import report
    from quorlite.chaos.real import run as real_run

    _check_choices(plant, workloads, faults)
    out.mkdir(parents=True, exist_ok=True)
    seed = random.randrange(10**6) if seed is None else seed
    setting = real_run.RunSettings(seconds, nodes, seed, workloads, faults, plant)
    with tempfile.TemporaryDirectory(prefix="nodes-", dir=out) as directory:
        record = asyncio.run(real_run.run(setting, Path(directory), click.echo))
        for log in Path(directory).glob("*.log"):
            shutil.copy(log, out)
    history.save(record.history, out / "history.jsonl")
    (out / "report.html").write_text(report.page(record), encoding="utf-8")
    outcomes = Counter(txn.outcome for txn in record.history)
    click.echo(f"{len(record.episodes):,} faults. Transactions: {_outcomes(outcomes)}.")
    click.echo(f"The report is {out / 'report.html'}")
    _end_with(record.violation)


@chaos.command()
@click.argument("file", type=click.Path(path_type=Path))
def check(file: Path) -> None:
    """Judge a history that `chaos run` wrote."""
    from quorlite.chaos.check import checker, history

    try:
        transactions = history.load(file)
        click.echo(f"Transactions: {_outcomes(Counter(txn.outcome for txn in transactions))}.")
        checker.check(transactions)
    except checker.Violation as violation:
        _end_with(str(violation))
    except ValueError as failure:
        raise click.UsageError(printable(f"{file} is not a history: {failure}.")) from None
    _end_with(None)
