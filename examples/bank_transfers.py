"""Threads move money between accounts while an auditor adds it up, and the total never changes.

Start a cluster with `quorlite up`, then run `python examples/bank_transfers.py`.
"""

import random
from concurrent.futures import ThreadPoolExecutor

import quorlite

PREFIX = "example/account/"
ACCOUNTS = [f"{PREFIX}{number}" for number in range(10)]
TRANSFERS = 100


@quorlite.transactional
def transfer(txn: quorlite.Transaction, source: str, target: str, amount: int) -> None:
    balance = txn.get(source, for_update=True)
    if balance >= amount:
        txn.put(source, balance - amount)
        txn.add(target, amount)


def total(db: quorlite.Database) -> int:
    """A scan is one snapshot, so it never sees half of a transfer."""
    return sum(item.value for item in db.scan(PREFIX))


def main() -> None:
    with quorlite.connect() as db, ThreadPoolExecutor(4) as threads:
        db.atomic({"op": "put", "key": account, "value": 100} for account in ACCOUNTS)
        transfers = [
            threads.submit(transfer, db, *random.sample(ACCOUNTS, 2), random.randint(1, 80))
            for _ in range(TRANSFERS)
        ]
        totals = set()
        for each in transfers:
            each.result()
            totals.add(total(db))
    print(f"Totals seen during {TRANSFERS} transfers: {sorted(totals)}")


if __name__ == "__main__":
    main()
