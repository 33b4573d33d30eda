"""Statements that search indexes give SQLite's answers, and read about as few rows as it does.

QUORLITE_SEARCH_SEEDS=0-200 tries those databases in place of the usual few.
"""

import os
from contextlib import nullcontext
from random import Random

import apsw
import pytest
from random_searches import Searches
from simulated_twins import simulated_twins

FIRST, LAST = map(int, os.environ.get("QUORLITE_SEARCH_SEEDS", "0-1").split("-"))


def fill(twins, seed, rows, blobs):
    maker = Searches(Random(seed), rows, blobs)
    for sql, params in maker.definitions():
        assert not twins.check(sql, params).error
    return maker


def steps_of_sqlite(twins, sql, params):
    """SQLite takes at least three steps for each row that it visits."""
    steps = []
    twins.sqlite.trace_v2(
        apsw.SQLITE_TRACE_PROFILE,
        lambda event: steps.append(event["stmt_status"]["SQLITE_STMTSTATUS_VM_STEP"]),
    )
    twins.sqlite.execute(sql, params).fetchall()
    twins.sqlite.trace_v2(0, None)
    return steps[0]


@pytest.mark.long
@pytest.mark.parametrize("seed", range(FIRST, LAST))
def test_answers_in_and_out_of_transactions(seed):
    with simulated_twins(seed) as twins:
        maker = fill(twins, seed, rows=60, blobs=(b"a", b"", b"\xff"))
        for _ in range(10):
            twins.via = maker.random.choice(twins.sim.names)
            with twins.transaction() if maker.chance(0.5) else nullcontext():
                for _ in range(2):
                    table, sql = maker.write()
                    twins.check(
                        sql, maker.params, strategies=[maker.random.choice([None, "index"])]
                    )
                    twins.script(f"SELECT * FROM {table}")
                    for _ in range(4):
                        sql, ordered = maker.query()
                        twins.check(sql, maker.params, ordered=ordered, strategies=["index"])
        assert twins.strategies["index"] > 80


@pytest.mark.long
@pytest.mark.parametrize("seed", range(FIRST, LAST))
def test_few_rows_are_read_whenever_sqlite_visits_few(seed):
    with simulated_twins(seed) as twins:
        maker = fill(twins, seed, rows=600, blobs=(b"a", b""))
        read, excessive = [], []
        for _ in range(70):
            sql, ordered = maker.query()
            visited = steps_of_sqlite(twins, sql, maker.params) // 3
            plan = [step[-1] for step in twins.sqlite.execute(sql, maker.params, explain=2)]
            # It may have visited few rows only because an inner scan was never begun.
            scans = any(
                "SCAN" in step or "AUTOMATIC" in step for step in plan[1:] if "(" not in step[:6]
            )
            # The manual lists these two among the cases that are read in bulk.
            outside_view = (
                " v x " in sql
                and maker.has_unusual_indexes("t")
                and any(word in sql for word in ("ORDER", "AS m", " OR ", "COLLATE"))
            )
            collated_extreme = "NOCASE) AS m" in sql
            if visited < 100 and not (scans or outside_view or collated_extreme):
                twins.check(sql, maker.params, ordered=ordered)
                read.append(twins.last_stats["rows_read"])
                # Each of five nodes sends a page of its own.
                excessive += [(sql, maker.params, plan)] * (read[-1] > 10 * visited + 50)
        assert sum(map(bool, read)) > 3
        # One may compare a column with another of a different type, which the manual lists too.
        assert len(excessive) <= 1, excessive


@pytest.mark.long
@pytest.mark.parametrize(
    "query",
    [
        "SELECT id FROM t WHERE word > '' ORDER BY word COLLATE NOCASE, id LIMIT 3",
        "SELECT id FROM t WHERE id > 0 ORDER BY word COLLATE NOCASE, id LIMIT 3",
        "SELECT lower(min(folded)), lower(min(word COLLATE NOCASE)) FROM t WHERE id < 9",
        "SELECT id FROM t WHERE word IN (SELECT loose FROM t WHERE id = 4)",
        "SELECT id FROM t WHERE (word, id) IN (SELECT loose, id FROM t WHERE id = 4)",
        "SELECT id FROM t WHERE word IN (SELECT id FROM t WHERE id = 5)",
        "SELECT id FROM t WHERE word IN (SELECT word COLLATE NOCASE FROM t WHERE id = 1)",
        "SELECT b.id FROM t a JOIN t b ON b.word > a.loose WHERE a.id = 4 ORDER BY 1",
        "SELECT id FROM t WHERE lower(loose) > 'a' ORDER BY id",
    ],
)
def test_comparisons_of_which_a_virtual_table_is_told_too_little(twins, query):
    twins.script(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, word TEXT, folded TEXT COLLATE NOCASE, loose)",
        "CREATE INDEX by_word ON t (word)",
        "CREATE INDEX by_any_case ON t (word COLLATE NOCASE)",
        "CREATE INDEX by_folded ON t (folded)",
        "CREATE INDEX by_lower ON t (lower(loose))",
        "INSERT INTO t VALUES (1, 'a', 'a', x'ff'), (2, 'B', 'B', 'B'), (3, 'A', NULL, NULL), "
        "(4, '5', 'c', 5), (5, '5.0', 'C', 0), (6, '!', 'd', 0)",
    )
    twins.check(query, ordered="ORDER" in query, strategies=["index"])
