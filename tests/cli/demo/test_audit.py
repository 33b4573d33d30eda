import pytest

from quorlite.cli.common.failure import Failure
from quorlite.cli.demo.audit import audit_transfers, audit_values
from quorlite.cli.demo.survival import check_survivors
from quorlite.cli.demo.transfers import ACCOUNTS, OPENING_BALANCE, Transfer, TransferOutcome

TRANSFER = Transfer("bank/receipt/0", ACCOUNTS[0], ACCOUNTS[1], 5)


def bank_after(times):
    bank = dict.fromkeys(ACCOUNTS, OPENING_BALANCE)
    bank[TRANSFER.source] -= 5 * times
    bank[TRANSFER.target] += 5 * times
    return bank | ({TRANSFER.receipt: times} if times else {})


@pytest.mark.parametrize(
    "outcome, allowed",
    [
        (TransferOutcome.ACKNOWLEDGED, [1]),
        (TransferOutcome.REFUSED, [0]),
        (TransferOutcome.UNKNOWN, [0, 1]),
    ],
)
def test_a_lost_doubled_or_resurrected_transfer_is_a_fault(outcome, allowed):
    passing = [n for n in range(3) if not audit_transfers({TRANSFER: outcome}, bank_after(n))]
    assert passing == allowed


def test_half_a_transfer_is_a_fault():
    bank = bank_after(1) | {TRANSFER.target: OPENING_BALANCE}
    assert audit_transfers({TRANSFER: TransferOutcome.UNKNOWN}, bank) == [
        f"{TRANSFER.target} is 1000, not 1005"
    ]


def test_a_missing_changed_or_extra_row_is_a_fault():
    assert audit_values({"a": "1", "b": "2", "c": "3"}, {"a": "1", "b": 2, "d": "4"}) == [
        "d was never written",
        "b is 2, not '2'",
        "c is missing",
    ]


def test_a_fault_fails_the_demo(db, prefix):
    with pytest.raises(Failure, match="acknowledged, but applied 0 times"):
        check_survivors(db, {TRANSFER: TransferOutcome.ACKNOWLEDGED}, prefix, {})
