"""Run a JSON file of cases on a cluster and on one SQLite, each query under every strategy.

python bench/sql_cases.py cases.json

The file is a list of {"name", "setup": [statement, ...], "query", "ordered"}.
"""

import json
import sys
from pathlib import Path

import click
from clusters import cluster_and_sqlite, simulator_option
from twins import Difference


@click.command(help=__doc__)
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@simulator_option
def main(file: Path, simulator: bool) -> None:
    cases, failed = json.loads(file.read_bytes()), 0
    with cluster_and_sqlite(simulator) as twins:
        for case in cases:
            try:
                twins.script(*case["setup"])
                twins.query(case["query"], ordered=case["ordered"])
            except Difference as difference:
                failed += 1
                click.echo(f"{case['name']}: {difference}\n")
            twins.drop_everything()
        click.echo(f"{len(cases)} cases, {failed} failed. {twins.strategies_used()}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
