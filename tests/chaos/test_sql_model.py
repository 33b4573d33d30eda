"""The replay of the `predicates` workload rejects phantoms, write skew and missed rows."""

import pytest

from quorlite.chaos.check.checker import Violation
from quorlite.chaos.check.replay import Record, replay
from quorlite.chaos.check.sql_model import SqlModel
from quorlite.chaos.workloads.attempts import sql

SET_UP = [sql("CREATE TABLE t (id INTEGER PRIMARY KEY, n)"), sql("INSERT INTO t VALUES (1, 5)")]
SEARCH = sql("SELECT id FROM t WHERE n = 5")


def result(*rows, changes=0):
    return {"rows": [list(row) for row in rows], "changes": changes}


def search_and_insert(key, *seen):
    ops = [SEARCH, sql("INSERT INTO t VALUES (?, 5)", key)]
    return Record(1, 2, ops, [result(*seen), result(changes=1)], receipt=f"r{key}")


def judge(*records):
    replay(list(records), {"r2": 10, "r3": 20}, SqlModel(SET_UP))


def test_rows_in_any_order_pass_unless_the_query_orders_them():
    judge(search_and_insert(2, [1]), search_and_insert(3, [2], [1]))
    ordered = Record(3, 4, [sql("SELECT id FROM t ORDER BY id")], [result([2], [1])], version=10)
    with pytest.raises(Violation, match="misread its snapshot"):
        judge(search_and_insert(2, [1]), ordered)


def test_write_skew_is_a_violation():
    with pytest.raises(Violation, match=r"committed at 20.*gave \[\[1\]\] and not"):
        judge(search_and_insert(2, [1]), search_and_insert(3, [1]))


def test_a_write_that_missed_a_row_is_a_violation():
    update = Record(1, 2, [sql("UPDATE t SET n = 6 WHERE n = 5")], [result(changes=1)], "r3")
    with pytest.raises(Violation, match="should have changed 2 rows"):
        judge(search_and_insert(2, [1]), update)


def test_a_real_does_not_pass_for_an_integer():
    with pytest.raises(Violation, match="no state"):
        judge(Record(1, 2, [SEARCH], [result([1.0])]))
