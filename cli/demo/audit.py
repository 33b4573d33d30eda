"""Compares what a cluster holds with what its clients were told. Each check lists the faults."""

from collections.abc import Mapping

import quorlite
from quorlite.cli.demo.transfers import ACCOUNTS, OPENING_BALANCE, Transfer, TransferOutcome

_TIMES_APPLIED = {
    TransferOutcome.ACKNOWLEDGED: (1,),
    TransferOutcome.REFUSED: (0,),
    TransferOutcome.UNKNOWN: (0, 1),
}


def read_all(db: quorlite.Database, prefix: str) -> dict[str, object]:
    return {item.key: item.value for item in db.scan(prefix)}


def audit_transfers(
    outcomes: Mapping[Transfer, TransferOutcome], bank: Mapping[str, object]
) -> list[str]:
    """List the faults in the transfers. `bank` is one snapshot of everything under BANK_PREFIX."""
    faults = []
    expected = dict.fromkeys(ACCOUNTS, OPENING_BALANCE)
    for transfer, outcome in outcomes.items():
        times = bank.get(transfer.receipt, 0)
        if times not in _TIMES_APPLIED[outcome]:
            faults.append(f"{transfer.receipt} was {outcome.value}, but applied {times} times")
        if isinstance(times, int) and times:
            expected[transfer.receipt] = times
            expected[transfer.source] -= times * transfer.amount
            expected[transfer.target] += times * transfer.amount
    return faults + audit_values(expected, bank)


def audit_values(expected: Mapping[str, object], stored: Mapping[str, object]) -> list[str]:
    faults = [f"{key} was never written" for key in stored if key not in expected]
    for key, value in expected.items():
        if key not in stored:
            faults.append(f"{key} is missing")
        elif stored[key] != value:
            faults.append(f"{key} is {stored[key]!r}, not {value!r}")
    return faults
