"""How fast inserts with automatic ids are, against inserts with given ids in the same run.

Each request inserts one row. The clients are spread over three nodes. To measure another installed
version, run this file with that version's Python.
"""

from collections.abc import Sequence
from itertools import count
from statistics import median
from urllib.parse import urlsplit

import click
from closed_loop import repeat_over_http
from light_http import Connection, post, send
from measures import WrongAnswer
from results import markdown, rounded

import quorlite

NODES = 3
WARM_UP_SECONDS = 0.5


def inserts_a_second(
    ports: Sequence[int], table: str, automatic: bool, clients: int, seconds: float
) -> float:
    """Fill a new table for a while, and check that it has every row that was acknowledged."""
    send(ports[0], post("/v1/sql", {"sql": f"CREATE TABLE {table} (id INTEGER PRIMARY KEY, n)"}))
    numbers = count(1)
    columns = "(n) VALUES (?1)" if automatic else "(id, n) VALUES (?1, ?1)"

    async def insert(connection: Connection) -> None:
        body = {"sql": f"INSERT INTO {table} {columns}", "params": [next(numbers)]}
        await connection.send_until_accepted(post("/v1/sql", body))

    warm_up = repeat_over_http(insert, ports, clients, WARM_UP_SECONDS)
    timings = repeat_over_http(insert, ports, clients, seconds)
    counted = post("/v1/sql", {"sql": f"SELECT count(DISTINCT n) FROM {table}"})
    [[stored]] = send(ports[0], counted)["rows"]
    if stored != warm_up.count + timings.count:
        raise WrongAnswer(f"{table} has {stored} of {warm_up.count + timings.count} rows")
    return timings.rate


@click.command(help=__doc__)
@click.option("--clients", "-c", type=int, multiple=True, default=(1, 3, 48), show_default=True)
@click.option("--seconds", default=4.0, show_default=True, help="The length of each trial.")
@click.option("--trials", default=3, show_default=True, help="The median of so many is shown.")
def main(clients: Sequence[int], seconds: float, trials: int) -> None:
    tables = (f"t{number}" for number in count())
    lines = []
    with quorlite.local_cluster(NODES) as cluster:
        ports = [urlsplit(url).port or 0 for url in cluster.urls.values()]
        for many in clients:
            rates: dict[bool, list[float]] = {True: [], False: []}
            for _ in range(trials):
                for automatic, found in rates.items():
                    found.append(inserts_a_second(ports, next(tables), automatic, many, seconds))
            automatic_rate, given_rate = map(median, rates.values())
            ratio = f"{automatic_rate / given_rate:.2f}"
            lines.append([str(many), rounded(automatic_rate), rounded(given_rate), ratio])
    click.echo(f"Quorlite from {quorlite.__path__[0]}\n")
    click.echo(markdown(["clients", "automatic ids /s", "given ids /s", "ratio"], lines))


if __name__ == "__main__":
    main()
