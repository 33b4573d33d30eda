"""Whether statements that search an index stay flat as a table grows, and how fast a job queue is.

Each figure is a ratio to the same statement on a tenth of the rows, or to work by key in the same
run. With no PART, both run.
"""

import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from typing import Any

import click
from closed_loop import Timings, repeat_over_http
from light_http import Connection, post
from measures import WrongAnswer
from results import markdown, rounded

import quorlite

LOADED_AT_ONCE = 20_000
USERS = 2000
REPEATS = 41
WORKERS = 6
PENDING_JOBS = 20_000
SCHEMA = (
    "CREATE TABLE users (id INTEGER PRIMARY KEY, name TEXT)",
    "CREATE TABLE posts (id INTEGER PRIMARY KEY, user_id INT, created INT, status TEXT, body TEXT,"
    " slug TEXT AS ('post-' || id))",
    "CREATE INDEX by_time ON posts (created, id)",
    "CREATE INDEX by_user ON posts (user_id, created)",
    "CREATE INDEX by_slug ON posts (slug)",
    "CREATE INDEX by_serial ON posts (json_extract(body, '$.serial'))",
    "CREATE INDEX by_email ON kv (value ->> '$.email')",
    "CREATE VIEW published AS SELECT * FROM posts WHERE status = 'pub'",
)
NUMBERS = "WITH RECURSIVE n(i) AS (SELECT ?1 UNION ALL SELECT i + 1 FROM n WHERE i < ?2)"
NEWEST = "SELECT * FROM posts ORDER BY created DESC LIMIT 20"
BY_KEY = "a lookup by key"
# Each statement comes with the number of rows that it must give.
STATEMENTS = {
    BY_KEY: ("SELECT * FROM posts WHERE id = 777", 1),
    "by key, on a view": ("SELECT * FROM published WHERE id = 777", 1),
    "by key, on a CTE": ("WITH p AS (SELECT * FROM posts) SELECT * FROM p WHERE id = 777", 1),
    "`EXISTS`": ("SELECT EXISTS (SELECT 1 FROM posts WHERE status = 'pub')", 1),
    "`IN json_each`": (
        "SELECT * FROM posts WHERE id IN (SELECT value FROM json_each('[1,5,9]'))",
        3,
    ),
    "the newest 20, joined": (f"SELECT name FROM ({NEWEST}) JOIN users u ON u.id = user_id", 20),
    "the newest 20, with a subquery": (
        NEWEST.replace("*", "(SELECT name FROM users WHERE id = user_id)"),
        20,
    ),
    "a join with `LIMIT 20`": (NEWEST.replace("posts", "posts JOIN users u ON u.id = user_id"), 20),
    "`max(id)`": ("SELECT max(id) FROM posts", 1),
    "a generated column": ("SELECT * FROM posts WHERE slug = 'post-777'", 1),
    "`json_extract`": ("SELECT * FROM posts WHERE json_extract(body, '$.serial') = 777", 1),
    "`kv` by prefix": ("SELECT * FROM kv WHERE key LIKE 'user/777/%'", 1),
    "`kv` by an index": ("SELECT * FROM kv WHERE value ->> '$.email' = '777@example.com'", 1),
    "`DELETE` of 1,000": (
        "DELETE FROM posts WHERE id IN (SELECT id FROM posts ORDER BY created LIMIT 1000) "
        "RETURNING 1",
        1000,
    ),
}
NEXT_JOB = "SELECT id FROM jobs WHERE status = 'pending' ORDER BY created LIMIT 1"


def grow(db: quorlite.Database, first: int, last: int) -> None:
    for start in range(first, last + 1, LOADED_AT_ONCE):
        numbers = [start, min(start + LOADED_AT_ONCE - 1, last)]
        post_row = f"i, 1 + i % {USERS}, i, 'pub', json_object('serial', i)"
        key_row = "'user/' || i || '/profile', json_object('email', i || '@example.com')"
        db.sql(f"{NUMBERS} INSERT INTO posts SELECT {post_row} FROM n", numbers)
        db.sql(f"{NUMBERS} INSERT INTO kv SELECT {key_row} FROM n", numbers)
    # The replicas finish applying and comparing what was loaded.
    time.sleep(5)


def milliseconds(db: quorlite.Database, sql: str, rows: int) -> float:
    """Return a statement's median time. A write is rolled back, and that is not counted."""
    writes, times = sql.startswith("DELETE"), []
    for _ in range(REPEATS // 6 if writes else REPEATS):
        target = db.transaction() if writes else db
        started = time.perf_counter()
        found = len(target.sql(sql).rows)
        times.append(1000 * (time.perf_counter() - started))
        if writes:
            target.rollback()
        if found != rows:
            raise WrongAnswer(f"{sql} gave {found} rows")
    return median(times)


def flatness(nodes: int, rows: int) -> str:
    with quorlite.local_cluster(nodes) as cluster, quorlite.connect(cluster.url) as db:
        for definition in SCHEMA:
            db.sql(definition)
        db.sql(f"{NUMBERS} INSERT INTO users SELECT i, 'user ' || i FROM n", [1, USERS])
        sizes = []
        for first, last in ((1, rows // 10), (rows // 10 + 1, rows)):
            grow(db, first, last)
            sizes.append({name: milliseconds(db, *each) for name, each in STATEMENTS.items()})
    small, large = sizes
    header = [
        f"on {nodes} nodes",
        f"ms at {rows:,} rows",
        "over a tenth of the rows",
        "over by key",
    ]
    figures = ((n, large[n], large[n] / small[n], large[n] / large[BY_KEY]) for n in STATEMENTS)
    return markdown(header, ([name, *map(rounded, numbers)] for name, *numbers in figures))


@contextmanager
def job_queue() -> Iterator[tuple[quorlite.Database, list[int]]]:
    with quorlite.local_cluster(3) as cluster, quorlite.connect(cluster.url) as db:
        db.sql("CREATE TABLE jobs (id INTEGER PRIMARY KEY, status TEXT, created INT, tries INT)")
        db.sql("CREATE INDEX by_status ON jobs (status, created)")
        db.sql(f"{NUMBERS} INSERT INTO jobs SELECT i, 'pending', i, 0 FROM n", [1, PENDING_JOBS])
        time.sleep(2)
        yield db, [int(url.rpartition(":")[2]) for url in cluster.urls.values()]


def queue_rates(clause: str, seconds: float, later_claims: int) -> list[Any]:
    """Return the rate of updates by key, that of claims, and that of claims after many more."""
    claim = f"UPDATE jobs SET status = 'running' WHERE id = ({NEXT_JOB} {clause}) RETURNING id"
    claimed: list[int] = []

    async def by_key(connection: Connection) -> None:
        body = {"sql": "UPDATE jobs SET tries = tries + 1 WHERE id = ?"}
        row = random.randint(1, PENDING_JOBS)
        await connection.send_until_accepted(post("/v1/sql", body | {"params": [row]}))

    async def take_job(connection: Connection) -> None:
        claimed.extend(
            (await connection.send_until_accepted(post("/v1/sql", {"sql": claim})))["rows"][0]
        )

    with job_queue() as (db, ports):

        def run(operation: Any) -> Timings:
            return repeat_over_http(operation, ports, WORKERS, seconds)

        updates, first = run(by_key), run(take_job)
        while len(claimed) < later_claims:
            run(take_job)
        later = run(take_job)
        running = db.sql("SELECT count(*) FROM jobs WHERE status = 'running'").rows[0][0]
    if not running == len(claimed) == len(set(claimed)):
        raise WrongAnswer("a job was claimed twice, or not at all")
    return [updates.rate, first.rate, first.rate / updates.rate, later.rate / first.rate]


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(["flat", "queue"]), metavar="[PART]...")
@click.option("--rows", default=200_000, show_default=True, help="The larger size of the table.")
@click.option("--nodes", multiple=True, default=[3, 5], show_default=True)
@click.option("--seconds", default=5.0, show_default=True, help="The length of a run of the queue.")
@click.option("--claims", default=10_000, show_default=True, help="Claims before its last run.")
def main(parts: list[str], rows: int, nodes: list[int], seconds: float, claims: int) -> None:
    for count in nodes if not parts or "flat" in parts else ():
        click.echo(flatness(count, rows) + "\n")
    if not parts or "queue" in parts:
        header = [
            "claim",
            "updates by key a second",
            "claims a second",
            "ratio",
            "later over first",
        ]
        clauses = {"waiting": "", "`SKIP LOCKED`": "FOR UPDATE SKIP LOCKED"}
        rates = ([n, *map(rounded, queue_rates(c, seconds, claims))] for n, c in clauses.items())
        click.echo(markdown(header, rates))


if __name__ == "__main__":
    main()
