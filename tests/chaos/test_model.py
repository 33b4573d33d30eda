"""The replay of the `model` workload rejects each kind of wrong answer."""

import pytest

from quorlite.chaos.check.checker import Violation
from quorlite.chaos.check.replay import Record, replay
from quorlite.chaos.workloads.model import DictModel
from support import check, get, put

RECEIPTS = {"receipt": 10}
ABSENT = {"key": "k", "value": None, "version": 0}
PRESENT = {"key": "k", "value": 7, "version": 10}
FAILED = {"error": "check_failed", "validated": True}


def write(*first, receipt="receipt", began=1, ended=2, **fields):
    ops = [*first, put("k", 7), put(receipt, 1)]
    return Record(began, ended, ops, receipt=receipt, **fields)


def read(began, ended, entry, **fields):
    return Record(began, ended, [get("k")], [entry], **fields)


def later(ops, results=(), **fields):
    return Record(3, 4, ops, list(results), **fields)


def test_right_answers_pass():
    failed = later([get("k"), check("k", 0)], [PRESENT], **FAILED)
    records = [write(version=10), failed, read(1, 2, ABSENT), read(3, 4, PRESENT, version=11)]
    replay(records, RECEIPTS, DictModel())


def test_a_commit_of_unknown_outcome_may_take_effect_after_its_client_gave_up():
    records = [write(error="outcome_unknown"), read(3, 4, ABSENT), read(5, 6, PRESENT)]
    replay(records, RECEIPTS, DictModel())


@pytest.mark.parametrize(
    ("records", "receipts", "named"),
    [
        ([write(version=10)], {}, "and lost"),
        ([write(version=9)], RECEIPTS, "was applied at 10"),
        ([write(error="conflict", refused=True)], RECEIPTS, "was refused"),
        ([read(0, 0.5, PRESENT, version=10), write()], RECEIPTS, "below an earlier answer"),
        (
            [write(version=10), write(receipt="second", began=3, ended=4)],
            RECEIPTS | {"second": 10},
            "below an earlier answer",
        ),
        ([write(check("k", 3))], RECEIPTS, "check should have failed"),
        ([write(get("k"), results=[PRESENT])], RECEIPTS, "missed"),
        ([write(), read(3, 4, PRESENT | {"value": 8}, version=10)], RECEIPTS, "misread"),
        ([write(), read(3, 4, ABSENT)], RECEIPTS, "no state"),
        ([write(), read(0, 0.5, PRESENT)], RECEIPTS, "no state"),
        ([write(ended=9), read(2, 3, PRESENT), read(4, 5, ABSENT)], RECEIPTS, "no state"),
        ([write(), read(3, 4, ABSENT, version=9)], RECEIPTS, "stale snapshot"),
        ([read(1, 2, ABSENT, version=5), read(3, 4, ABSENT, version=4)], {}, "stale snapshot"),
        ([write(), later([check("k", 10)], **FAILED)], RECEIPTS, "no state"),
        ([write(), later([get("k"), check("k", 0)], [ABSENT], **FAILED)], RECEIPTS, "no state"),
    ],
)
def test_a_wrong_answer_is_a_violation(records, receipts, named):
    with pytest.raises(Violation, match=named):
        replay(records, receipts, DictModel())
