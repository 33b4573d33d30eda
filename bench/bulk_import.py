"""`quorlite import` of a CSV file into three nodes, beside `sqlite-utils insert` into one file."""

import csv
import os
import random
import sqlite3
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from datetime import date, timedelta
from functools import cache, partial
from itertools import zip_longest
from pathlib import Path

from measures import Figures, Measure, Row, Trial, WrongAnswer
from processes import CpuMeter
from systems import Quorlite, on_fresh

import quorlite

ROWS = int(os.environ.get("QUORLITE_IMPORT_ROWS", 1_000_000))
CITIES = ("Lagos", "Lima", "Osaka", "Oslo", "Perth", "Pune", "Quito", "São Paulo")
COLUMNS = ("id", "name", "city", "day", "quantity", "price")
CHECKED_AT_ONCE = 50_000
SECONDS = Row(f"import of {ROWS:,} rows of CSV", "s", at_most=0.6)

Sale = tuple[int, str, str, str, int, float]


def sales() -> Iterator[Sale]:
    chance = random.Random(0)
    for number in range(ROWS):
        day = date(2020, 1, 1) + timedelta(chance.randrange(2000))
        name, city = f"customer {chance.getrandbits(40):x}", chance.choice(CITIES)
        yield number, name, city, str(day), chance.randrange(1, 50), chance.randrange(10**5) / 100


@cache
def sales_file(directory: Path) -> Path:
    with (directory / "sales.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(COLUMNS)
        writer.writerows(sales())
    return directory / "sales.csv"


def timed(program: str, *arguments: str | Path) -> Figures:
    started = time.perf_counter()
    command = [Path(sys.executable).with_name(program), *arguments]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return {SECONDS: time.perf_counter() - started}


def check(found: Iterable[tuple[object, ...]]) -> None:
    for row, sale in zip_longest(found, sales()):
        if row != sale:
            raise WrongAnswer(f"the table has {row} for {sale}")


def ours(system: Quorlite, trial: Trial) -> Figures:
    path, url = sales_file(trial.directory), ",".join(system.urls)
    meter = CpuMeter(system.pids)
    figures = timed("quorlite", "import", path, "--table", "sales", "--key", "id", "--url", url)
    trial.cpu_microseconds[SECONDS] = meter.microseconds_each(ROWS)
    with quorlite.connect(url) as db:
        query = "SELECT * FROM sales WHERE id >= ? AND id < ? ORDER BY id"
        pages = (db.sql(query, [n, n + CHECKED_AT_ONCE]) for n in range(0, ROWS, CHECKED_AT_ONCE))
        check(tuple(row) for page in pages for row in page.rows)
    return figures


def theirs(trial: Trial) -> Figures:
    path, database = sales_file(trial.directory), trial.directory / "sales.db"
    # Its default is to commit every 100 rows, which is slower.
    options = ("--csv", "--pk", "id", "--batch-size", "5000")
    figures = timed("sqlite-utils", "insert", database, "sales", path, *options)
    with closing(sqlite3.connect(database)) as single:
        check(single.execute("SELECT * FROM sales ORDER BY id"))
    database.unlink()
    return figures


MEASURES = [Measure("import", "sqlite-utils", [SECONDS], partial(on_fresh, Quorlite, ours), theirs)]
