"""Quorlite beside its peers, all started here on loopback, with durability on and answers checked.

\b
    apt-get install etcd-server postgresql wrk
    uv run --group bench python bench/compare.py [NAME...]

It prints the median of each round's ratio as Markdown, and its progress to stderr. To add a
comparison, see measures.py.
"""

import shutil
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import click
from chart import chart
from floor import floor_of
from measures import Measure, Trial, WrongAnswer
from results import Result, cpu_table, floor_table, ratio_table, rounded

MODULES = (
    "point_rates",
    "latency",
    "transfers",
    "pauses",
    "deadlocks",
    "client_rates",
    "watchers",
    "expiry",
    "tpcb",
    "tpcc",
    "bulk_import",
    "tpch",
)
MEASURES: dict[str, Measure] = {
    measure.name: measure for module in MODULES for measure in import_module(module).MEASURES
}


def run(measure: Measure, rounds: int, seconds: int, alone: bool, floors: bool) -> list[Result]:
    results = [Result(row, measure.peer) for row in measure.rows]
    sides = [("Quorlite", measure.ours, [result.ours for result in results])]
    if measure.theirs and not alone:
        sides.append((measure.peer, measure.theirs, [result.theirs for result in results]))
    if floors and (floor := measure.floor or floor_of(measure)):
        sides.append(("the floor", floor, [result.floor for result in results]))
    with tempfile.TemporaryDirectory(prefix="bench-") as directory:
        for number in range(rounds):
            # Taking turns to go first spreads any drift in the machine over both.
            for name, side, columns in reversed(sides) if number % 2 else sides:
                trial = Trial(number, seconds, Path(directory))
                try:
                    figures = side(trial)
                except WrongAnswer as error:
                    raise click.ClickException(f"{measure.name}, {name}: {error}") from error
                for row, series in zip(measure.rows, columns, strict=True):
                    series.figures.append(figures[row])
                    if row in trial.cpu_microseconds:
                        series.cpu_microseconds.append(trial.cpu_microseconds[row])
                shown = ", ".join(f"{rounded(figures[row])} {row.unit}" for row in measure.rows)
                print(f"{measure.name}, round {number + 1}, {name}: {shown}", file=sys.stderr)
    return results


@click.command(help=__doc__, epilog=f"The names: {', '.join(MEASURES)}.")
@click.argument("names", nargs=-1, type=click.Choice(list(MEASURES)), metavar="[NAME]...")
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
@click.option("--seconds", type=click.IntRange(1), default=4, show_default=True, help="Of a load.")
@click.option("--alone", is_flag=True, help="Leave the peers out.")
@click.option("--floors", is_flag=True, help="Measure the floors too, where there are any.")
@click.option("--chart", "chart_file", type=click.File("w"), help="Draw the ratios in this SVG.")
def main(
    names: tuple[str, ...], rounds: int, seconds: int, alone: bool, floors: bool, chart_file
) -> None:
    chosen = [MEASURES[name] for name in names or MEASURES]
    programs = {program for measure in chosen for program in measure.programs}
    if missing := sorted(program for program in programs if not shutil.which(program)):
        raise click.ClickException(f"Install {', '.join(missing)} first. See --help.")
    results: list[Result] = []
    try:
        for measure in chosen:
            results += run(measure, rounds, seconds, alone, floors)
    finally:
        # A late failure should not cost the minutes of measuring that came before it.
        if results:
            tables = (table(results) for table in (ratio_table, cpu_table, floor_table))
            print("\n\n".join(filter(None, tables)))
    if chart_file:
        chart_file.write(chart(results))


if __name__ == "__main__":
    main()
