"""The replay of the `model` workload rejects each kind of wrong answer."""

import pytest

from quorlite.chaos.check.checker import Violation
from quorlite.chaos.workloads.model import Record, verify
from support import check, get, put

FINAL = {"k": (7, 10), "receipt": (1, 10)}
ABSENT = {"key": "k", "value": None, "version": 0}
PRESENT = {"key": "k", "value": 7, "version": 10}


def write(*first, floor=0, **fields):
    return Record(
        floor, 1, 2, [*first, put("k", 7), put("receipt", 1)], receipt="receipt", **fields
    )


def later(ops, results=(), **fields):
    return Record(10, 3, 4, ops, list(results), **fields)


def test_right_answers_pass():
    failed = later([get("k"), check("k", 0)], [PRESENT], error="check_failed")
    concurrent = Record(0, 1, 2, [get("k")], [ABSENT])
    verify([write(version=10), failed, concurrent, later([get("k")], [PRESENT], version=11)], FINAL)


@pytest.mark.parametrize(
    ("records", "final", "named"),
    [
        ([write(version=10)], {}, "and lost"),
        ([write(version=9)], FINAL, "was applied at 10"),
        ([write(error="conflict", refused=True)], FINAL, "was refused"),
        ([write(floor=10)], FINAL, "below an earlier answer"),
        ([write(check("k", 3))], FINAL, "despite its check"),
        ([write(get("k"), results=[PRESENT])], FINAL, "missed"),
        ([write()], FINAL | {"k": (8, 10)}, "The keys ended"),
        ([write(), later([get("k")], [ABSENT])], FINAL, "no state"),
        ([write(), Record(0, 0, 0.5, [get("k")], [PRESENT])], FINAL, "no state"),
        ([write(), later([get("k")], [ABSENT], version=9)], FINAL, "stale snapshot"),
        ([write(), later([check("k", 10)], error="check_failed")], FINAL, "no state"),
        ([write(), later([get("k"), check("k", 0)], [ABSENT], error="check_failed")], FINAL, "no "),
    ],
)
def test_a_wrong_answer_is_a_violation(records, final, named):
    with pytest.raises(Violation, match=named):
        verify(records, final)
