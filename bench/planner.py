"""The bytes that the planner's choice moves, beside those of the best forced strategy."""

import sys
from collections import Counter
from itertools import product
from typing import get_args

from rich.console import Console
from rich.table import Table

import quorlite
from quorlite.protocol.answers.plan import Strategy

R_ROWS = (100, 2_000, 20_000)
S_ROWS = (2_000, 20_000)
MATCHING_PERCENT = (0.1, 1, 10, 50, 100)
PLACEMENTS = {
    "apart": ("WITH (nodes = 'n1', replicas = 1)", "WITH (nodes = 'n2', replicas = 1)"),
    "sharded": ("", ""),
}
QUERIES = {"rows": "a, c", "count": "count(*), max(a), max(c)"}
CLOSE_ENOUGH = 1.5
NEEDED_SHARE = 0.9


def scattered(number: str) -> str:
    """Neighbouring keys would compress to nothing."""
    return f"({number}) * 48271 % 2147483647"


def create(db: quorlite.Database, table: str, rows: int, columns: dict[str, str], at: str) -> None:
    db.sql(f"CREATE TABLE {table} ({', '.join(columns)}) {at}")
    db.sql(
        f"WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i + 1 < {rows}) "
        f"INSERT INTO {table} SELECT {', '.join(columns.values())} FROM n"
    )


def load(db: quorlite.Database, placement: str, r_rows: int, s_rows: int) -> None:
    """S has a join column for each percentage of its rows that find a partner in R."""
    r_at, s_at = PLACEMENTS[placement]
    text = "hex(randomblob(20))"
    keys = {
        f"d{place} INT": scattered(
            f"CASE WHEN i < {s_rows * percent / 100} THEN i % {r_rows} ELSE {r_rows} + i END"
        )
        for place, percent in enumerate(MATCHING_PERCENT)
    }
    db.sql("DROP TABLE IF EXISTS r")
    db.sql("DROP TABLE IF EXISTS s")
    create(db, "r", r_rows, {"a TEXT": text, "b INT": scattered("i")}, r_at)
    create(db, "s", s_rows, {"c TEXT": text, **keys}, s_at)


def measure(db: quorlite.Database, query: str) -> tuple[str, int, str, int]:
    """The chosen strategy and its bytes, then the best forced one and its bytes."""
    chosen = db.sql(query)
    moved = {}
    for strategy in get_args(Strategy):
        forced = db.sql(query, strategy=strategy)
        if Counter(map(tuple, forced.rows)) != Counter(map(tuple, chosen.rows)):
            sys.exit(f"{strategy} gave another answer to {query}")
        if strategy in forced.stats["strategies"]:
            moved[strategy] = forced.stats["bytes_moved"]
    best = min(moved, key=moved.__getitem__)
    return " + ".join(chosen.stats["strategies"]), chosen.stats["bytes_moved"], best, moved[best]


def main() -> None:
    table = Table("tables", "R", "S", "%", "query", "chosen", "bytes", "best", "bytes", "ratio")
    ratios = []
    with quorlite.local_cluster(nodes=5) as cluster, quorlite.connect(cluster.urls["n1"]) as db:
        for placement, r_rows, s_rows in product(PLACEMENTS, R_ROWS, S_ROWS):
            load(db, placement, r_rows, s_rows)
            for (place, percent), kind in product(enumerate(MATCHING_PERCENT), QUERIES):
                query = f"SELECT {QUERIES[kind]} FROM r, s WHERE r.b = s.d{place}"
                chosen, moved, best, least = measure(db, query)
                ratios.append(moved / least)
                case = (placement, r_rows, s_rows, percent, kind)
                table.add_row(*map(str, (*case, chosen, moved, best, least)), f"{ratios[-1]:.2f}")
    Console(width=120).print(table)
    close = sum(ratio <= CLOSE_ENOUGH for ratio in ratios)
    print(
        f"In {close} of {len(ratios)} cases the choice moved at most {CLOSE_ENOUGH} times the "
        f"bytes of the best strategy. The worst ratio was {max(ratios):.2f}."
    )
    sys.exit(close < NEEDED_SHARE * len(ratios))


if __name__ == "__main__":
    main()
