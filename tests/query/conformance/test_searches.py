"""Statements that search indexes give SQLite's answers, and read about as few rows as it does.

QUORLITE_SEARCH_SEEDS=0-200 tries those databases in place of the usual few.
"""

import os
from collections import Counter
from contextlib import nullcontext
from random import Random

import apsw
import pytest
from random_searches import Searches
from simulated_twins import simulated_twins

FIRST, LAST = map(int, os.environ.get("QUORLITE_SEARCH_SEEDS", "0-2").split("-"))


def fill(twins, seed, rows):
    maker = Searches(Random(seed), rows)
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


@pytest.mark.parametrize("seed", range(FIRST, LAST))
def test_answers_in_and_out_of_transactions(seed):
    with simulated_twins(seed) as twins:
        maker = fill(twins, seed, rows=60)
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


@pytest.mark.parametrize("seed", range(FIRST, LAST))
def test_few_rows_are_read_whenever_sqlite_visits_few(seed):
    with simulated_twins(seed) as twins:
        maker, seen = fill(twins, seed, rows=600), Counter()
        for _ in range(70):
            sql, ordered = maker.query()
            visited = steps_of_sqlite(twins, sql, maker.params) // 3
            plan = [step[-1] for step in twins.sqlite.execute(sql, maker.params, explain=2)]
            # It may have visited few rows only because an inner scan was never begun.
            scans = any(
                "SCAN" in step or "AUTOMATIC" in step for step in plan[1:] if "(" not in step[:6]
            )
            # A condition outside a view is matched only with the plain indexes of its tables.
            hidden = " v x " in sql and maker.has_unusual_indexes("t")
            if visited < 100 and not (scans or hidden):
                twins.check(sql, maker.params, ordered=ordered)
                # Each of five nodes sends a page of its own.
                assert twins.last_stats["rows_read"] <= 10 * visited + 50, (sql, maker.params, plan)
                assert twins.last_stats["strategies"] in ([], ["index"]), (sql, maker.params, plan)
                seen[bool(twins.last_stats["rows_read"])] += 1
        assert seen[True] > 3
