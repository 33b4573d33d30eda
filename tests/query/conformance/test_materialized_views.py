"""Random materialized views under random writes, against their queries on one SQLite."""

import os
from collections import Counter
from random import Random

import pytest
from simulated_twins import simulated_twins

from quorlite.query.matview import backfill, groups

SEEDS = int(os.environ.get("QUORLITE_VIEW_SEEDS", 3))
TABLE = (
    "CREATE TABLE t (id INTEGER PRIMARY KEY, u UNIQUE{}, i INT, r REAL, n NUMERIC, anything, "
    "s TEXT COLLATE NOCASE, p TEXT COLLATE RTRIM, g AS (i % 3))"
)
COLUMNS = ("i", "r", "n", "anything", "s", "p")
# Every sum of these is exact, in any order.
VALUES = (None, 0, 1, 1.0, -0.0, 2, 61, -7, 2.5, -0.25, 2**40, "1", "1.5", " 2", "3x", b"4", b"")
VALUES += ("a", "A", "a ", "b", "B ", "", "é", "a\0b", 9e999, -9e999)
EXPRESSIONS = (
    *COLUMNS,
    *("g", "i / 64", "t.i > 1", "+s", "lower(p)", "s COLLATE BINARY", "anything COLLATE NOCASE"),
    *("CAST(anything AS NUMERIC)", "CAST(s AS TEXT)", "typeof(anything)", "ifnull(i, r)", "id % 4"),
    *("CASE WHEN s = 'a' THEN p ELSE n END", "i = '1'", "date(i, 'unixepoch')"),
)
FILTERS = ("1", "1", "i > 0", "s <> 'a'", "r IS NOT NULL OR p = 'a'", "n IN ('1', 2)", "rowid % 3")
EXACT = ("count({})", "count(DISTINCT {})", "sum({})", "avg({})", "count(*)")
CHOSEN = ("min({})", "max({})")


class View:
    def __init__(self, name, random):
        terms = random.sample(EXPRESSIONS, random.choice((0, 1, 1, 1, 2)))
        calls = [(random.choice(EXACT + CHOSEN * 2), random.choice(EXPRESSIONS)) for _ in range(4)]
        columns = [*(("{}", term) for term in terms), *calls]
        random.shuffle(columns)
        self.name, self.where = name, random.choice(FILTERS)
        # Where SQLite may show any of several values that it holds equal: what it chooses among.
        self.choices = [None if call in EXACT else argument for call, argument in columns]
        items = (f"{call.format(arg)} AS c{n}" for n, (call, arg) in enumerate(columns, 1))
        grouping = [
            random.choice((argument, str(n), f"c{n}"))
            for n, (call, argument) in enumerate(columns, 1)
            if call == "{}"
        ]
        self.query = f"SELECT {', '.join(items)} FROM t WHERE {self.where}"
        self.query += f" GROUP BY {', '.join(grouping)}" if grouping else ""

    def create(self, twins):
        made = twins.ask_cluster(f"CREATE MATERIALIZED VIEW {self.name} AS {self.query}")
        assert not made.error, self.query

    def check(self, twins):
        ours = twins.ask_cluster(f"SELECT * FROM {self.name}")
        theirs = twins.ask_sqlite(self.query)
        assert (ours.error, ours.columns) == (theirs.error, theirs.columns), self.query
        assert self._loosely(ours.rows) == self._loosely(theirs.rows), self.query
        for place, choice in enumerate(self.choices):
            if choice:
                there = twins.sqlite.execute(f"SELECT {choice} FROM t WHERE {self.where}")
                spellings = {(type(value), value) for (value,) in [*there, (None,)]}
                assert {(type(row[place]), row[place]) for row in ours.rows} <= spellings

    def _loosely(self, rows):
        def loose(value):
            return value.lower().rstrip(" ") if isinstance(value, str) else value

        return Counter(
            tuple(loose(v) if c else (type(v), v) for v, c in zip(row, self.choices, strict=True))
            for row in rows
        )


def write(twins, random):
    some = random.choice(("id = ?", "id = ?", "u = ?", "id % 5 = ? % 5", "id > ? + 10"))
    key, column = random.randrange(30), random.choice(COLUMNS)
    rows = [
        [random.randrange(30), random.choice((None, *range(30))), *random.choices(VALUES, k=6)]
        for _ in range(random.choice((1, 2, 12)))
    ]
    into = f"INTO t VALUES {', '.join(['(?, ?, ?, ?, ?, ?, ?, ?)'] * len(rows))}"
    inserted = [value for row in rows for value in row]
    twins.check(
        *random.choice(
            [
                (f"INSERT {into}", inserted),
                (f"INSERT OR IGNORE {into}", inserted),
                (f"REPLACE {into}", inserted),
                (f"INSERT {into} ON CONFLICT DO UPDATE SET {column} = excluded.i", inserted),
                (f"UPDATE t SET {column} = ? WHERE {some}", [random.choice(VALUES), key]),
                ("UPDATE OR REPLACE t SET id = ?, u = ? WHERE id = ?", [*rows[0][:2], key]),
                ("UPDATE t SET u = ? WHERE id = ?", [rows[0][1], key]),
                (f"DELETE FROM t WHERE {some}", [key]),
            ]
        )
    )


@pytest.mark.long
@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_view_equals_its_query(seed, monkeypatch):
    random = Random(seed)
    if seed % 2:
        monkeypatch.setattr(groups, "INLINE_BYTES", 20)
        monkeypatch.setattr(backfill, "ROWS_AT_ONCE", 3)
        monkeypatch.setattr("quorlite.query.write.backfill.BACKFILL_ROWS", 5)
    with simulated_twins(seed) as twins:
        twins.script(TABLE.format(random.choice(("", " ON CONFLICT REPLACE"))))
        views = []
        for step in range(24):
            twins.via = random.choice(twins.sim.names)
            if step % 5 == 0:
                views.append(View(f"v{step}", random))
                views[-1].create(twins)
            with twins.transaction(random.choice(("COMMIT", "COMMIT", "COMMIT", "ROLLBACK"))):
                for _ in range(random.randrange(3)):
                    write(twins, random)
                    if random.random() < 0.3:
                        random.choice(views).check(twins)
            write(twins, random)
            random.choice(views).check(twins)
        for view in views:
            view.check(twins)
        twins.script("DELETE FROM t")
        for view in views:
            view.check(twins)
