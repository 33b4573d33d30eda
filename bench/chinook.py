"""Load the Chinook sample database, and hold joins and reports over it against one SQLite.

python bench/chinook.py Chinook_Sqlite.sql

The script is Luis Rocha's, from github.com/lerocha/chinook-database (MIT).
"""

import sys
from pathlib import Path

import click
from clusters import cluster_and_sqlite, simulator_option
from twins import Difference, statements_of

REPORTS = Path(__file__).with_name("chinook_reports.sql")
# Prices such as 0.99 are not exact in binary, so the last digits of their sums depend on the order.
TOLERANCE = 1e-12


@click.command(help=__doc__)
@click.argument("script", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@simulator_option
def main(script: Path, simulator: bool) -> None:
    failed = 0
    with cluster_and_sqlite(simulator) as twins:
        twins.script(*statements_of(script.read_text(encoding="utf-8-sig")))
        tables = twins.query("SELECT name FROM sqlite_master WHERE type = 'table'")
        rows = sum(len(twins.check(f"SELECT * FROM {name!s}").rows) for (name,) in tables)
        click.echo(f"Loaded {rows:,} rows in {len(tables)} tables.")
        reports = list(statements_of(REPORTS.read_text()))
        for report in reports:
            try:
                if not twins.query(report, ordered=True, tolerance=TOLERANCE):
                    raise Difference(f"{report}\nhas no rows, and so shows nothing")
            except Difference as difference:
                failed += 1
                click.echo(f"{difference}\n")
        click.echo(f"{len(reports)} reports, {failed} failed. {twins.strategies_used()}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
