"""Runs clients that move money between shards, and keep their own record of what they were told."""

import itertools
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import Enum
from typing import Self

import quorlite
from quorlite.cli.common.failure import Failure

BANK_PREFIX = "bank/"
ACCOUNTS = [f"{BANK_PREFIX}account/{number:02}" for number in range(40)]
OPENING_BALANCE = 1000
PROGRESS_SECONDS = 30.0


class TransferOutcome(Enum):
    """Names what a client was told of its transfer."""

    ACKNOWLEDGED = "acknowledged"
    REFUSED = "refused"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Transfer:
    """Holds one transfer, with the key of the receipt that it leaves."""

    receipt: str
    """A key that the transfer adds 1 to. Overwriting it would hide a second application."""
    source: str
    target: str
    amount: int


@quorlite.transactional
def _transfer_step_by_step(txn: quorlite.Transaction, transfer: Transfer) -> None:
    txn.put(transfer.source, txn.get(transfer.source, for_update=True) - transfer.amount)
    txn.put(transfer.target, txn.get(transfer.target, for_update=True) + transfer.amount)
    txn.add(transfer.receipt, 1)


def _transfer_in_one_request(db: quorlite.Database, transfer: Transfer) -> None:
    db.atomic(
        [
            {"op": "add", "key": transfer.source, "by": -transfer.amount},
            {"op": "add", "key": transfer.target, "by": transfer.amount},
            {"op": "add", "key": transfer.receipt, "by": 1},
        ]
    )


class Transfers:
    """Opens the accounts, and runs one client for each node for the length of a `with` block."""

    def __init__(self, urls: list[str]) -> None:
        self._databases = [quorlite.connect(url) for url in urls]
        db = self._databases[0]
        db.atomic({"op": "put", "key": key, "value": OPENING_BALANCE} for key in ACCOUNTS)
        shards = {account: db.locate(account)["shard"] for account in ACCOUNTS}
        self._pairs = [
            (source, target)
            for source, target in itertools.permutations(ACCOUNTS, 2)
            if shards[source] != shards[target]
        ]
        self._stopping = threading.Event()
        self._threads = ThreadPoolExecutor(len(urls))
        self.outcomes: dict[Transfer, TransferOutcome] = {}

    def __enter__(self) -> Self:
        self._clients = [
            self._threads.submit(self._run_client, number, db)
            for number, db in enumerate(self._databases)
        ]
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._stopping.set()
        try:
            if error_type is None:
                for client in self._clients:
                    client.result()
        finally:
            for db in self._databases:
                db.close()  # Ends a client's resending to nodes that may never come back.
            self._threads.shutdown()

    def tally(self) -> Counter[TransferOutcome]:
        return Counter(self.outcomes.copy().values())

    def wait_for_more(self, count: int) -> None:
        """Return once this many further transfers have been acknowledged."""
        goal = self.tally()[TransferOutcome.ACKNOWLEDGED] + count
        deadline = time.monotonic() + PROGRESS_SECONDS
        while self.tally()[TransferOutcome.ACKNOWLEDGED] < goal:
            for client in self._clients:
                if client.done():
                    client.result()
            if time.monotonic() > deadline:
                raise Failure(f"{count} transfers took over {PROGRESS_SECONDS:.0f} seconds.")
            time.sleep(0.05)

    def _run_client(self, client_number: int, db: quorlite.Database) -> None:
        for number in itertools.count():
            if self._stopping.is_set():
                return
            receipt = f"{BANK_PREFIX}receipt/{client_number}/{number}"
            transfer = Transfer(receipt, *random.choice(self._pairs), random.randint(1, 20))
            self.outcomes[transfer] = _attempt(db, transfer)


def _attempt(db: quorlite.Database, transfer: Transfer) -> TransferOutcome:
    try:
        if random.random() < 0.5:
            _transfer_step_by_step(db, transfer)
        else:
            _transfer_in_one_request(db, transfer)
    except quorlite.OutcomeUnknown:
        return TransferOutcome.UNKNOWN
    except quorlite.QuorliteError as error:
        if not error.retryable and not isinstance(error, quorlite.UnknownTransaction):
            raise
        return TransferOutcome.REFUSED
    return TransferOutcome.ACKNOWLEDGED
