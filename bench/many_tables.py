"""What many statements at once cost a node that has many tables, beside one that has a single one.

The statements take turns at reading by key, searching an index, scanning, inserting and updating.
It fails if the many tables take over twice the CPU time or the memory.
"""

import asyncio
import time

import click
from measures import WrongAnswer
from processes import CpuMeter, memory_megabytes
from results import markdown, rounded

import quorlite

MOST_RATIO = 2
CPU, MEMORY = "the node's CPU time, s", "its peak memory, MB"
# Each gives one row, which is the number that it was given.
STATEMENTS = (
    "SELECT {number} FROM {table} WHERE id = 0",
    "SELECT {number} FROM {table} WHERE name = 'first'",
    "SELECT {number} FROM {table} WHERE note LIKE 'f%'",
    "INSERT INTO {table} VALUES ({number}, 'later', 'later') RETURNING id",
    "UPDATE {table} SET note = 'f{number}' WHERE id = 0 RETURNING {number}",
)


async def run_at_once(url: str, tables: int, statements: int) -> None:
    async def run(db: quorlite.AsyncDatabase, number: int) -> None:
        sql = STATEMENTS[number % len(STATEMENTS)].format(
            table=f"t{number % tables}", number=number
        )
        if (rows := (await db.sql(sql)).rows) != [[number]]:
            raise WrongAnswer(f"{sql} gave {rows}")

    async with await quorlite.connect_async(url) as db:
        await asyncio.gather(*[run(db, number) for number in range(1, statements + 1)])


def measure(tables: int, statements: int) -> dict[str, float]:
    with quorlite.local_cluster(1) as cluster:
        [(name, url)] = cluster.urls.items()
        with quorlite.connect(url) as db:
            for table in (f"t{number}" for number in range(tables)):
                db.sql(f"CREATE TABLE {table} (id INTEGER PRIMARY KEY, name TEXT, note TEXT)")
                db.sql(f"CREATE INDEX {table}_name ON {table} (name)")
                db.sql(f"INSERT INTO {table} VALUES (0, 'first', 'first')")
        # What it took to create the tables is left out, and nothing is cached.
        cluster.stop(name)
        cluster.start(name)
        cluster.wait_until_healthy(name)
        pid = cluster.pid(name)
        began, meter = time.monotonic(), CpuMeter([pid])
        asyncio.run(run_at_once(url, tables, statements))
        return {
            "time, s": time.monotonic() - began,
            CPU: meter.seconds(),
            MEMORY: memory_megabytes(pid, peak=True),
        }


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--tables", type=click.IntRange(2), default=500)
@click.option("--statements", type=click.IntRange(1), default=300)
def main(tables: int, statements: int) -> None:
    one, many = measure(1, statements), measure(tables, statements)
    rows = [(label, *map(rounded, (one[label], n, n / one[label]))) for label, n in many.items()]
    print(markdown((f"{statements:,} statements", "1 table", f"{tables:,} tables", "ratio"), rows))
    if any(many[label] > MOST_RATIO * one[label] for label in (CPU, MEMORY)):
        raise click.ClickException(f"A ratio is above {MOST_RATIO}.")


if __name__ == "__main__":
    main()
