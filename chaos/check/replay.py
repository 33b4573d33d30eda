"""Judges transactions by replaying those that committed on a model, in the order of their versions.

Each writing transaction also writes a receipt under a key of its own. Once the faults have healed,
the receipts say which transactions committed and at what version, whatever their clients were
told. That gives the one serial order, so every result can be checked.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any, Protocol

from quorlite.chaos.check.checker import Violation


@dataclass(eq=False)
class Record:
    """A record holds one transaction as its client saw it."""

    began: float
    ended: float = 0
    ops: list[Any] = field(default_factory=list)
    # The results that arrived, which are those of the first operations.
    results: list[Any] = field(default_factory=list)
    receipt: str = ""
    # The version of its commit or its snapshot, if the client was told one.
    version: int | None = None
    # The code of the error that ended it, and whether that error said that nothing was written.
    error: str = ""
    refused: bool = False
    # Whether that error was drawn from its reads, which must then be valid.
    validated: bool = False


class Model(Protocol):
    """A model is a plain copy of the data, which runs one transaction at a time."""

    def commit(self, record: Record, version: int) -> str | None:
        """Apply a transaction, and describe any result that should have been different."""

    def read(self, record: Record) -> str | None:
        """Do the same for a transaction that wrote nothing."""


def replay(records: list[Record], receipts: dict[str, int], model: Model) -> None:
    """Raise a Violation unless the order of the receipts explains every answer, in real time."""
    writers: dict[int, list[Record]] = defaultdict(list)
    readers: list[Record] = []
    for record in sorted(records, key=lambda record: record.began):
        if version := receipts.get(record.receipt):
            _require(record.version in (None, version), f"was applied at {version}", record)
            _require(not record.refused, f"was refused, yet applied at {version}", record)
            writers[version].append(record)
        elif record.validated or not record.error:
            _require(record.validated or not record.receipt, "was acknowledged, and lost", record)
            readers.append(record)

    # A commit whose outcome was unknown may have taken effect after its client gave up.
    answered = [record for batch in writers.values() for record in batch if not record.error]
    order = _Order(model, readers, answered)
    for version in sorted(writers):
        order.place_readers(below=version)
        order.place_writers(writers[version], version)
    order.place_readers(below=float("inf"))
    order.finish()
    _check_versions_rise([*readers, *answered])


def _check_versions_rise(records: list[Record]) -> None:
    """Require that no answer has a lower version than one that came before its request."""
    told = [(record, record.version) for record in records if record.version is not None]
    by_end, highest = deque(sorted(told, key=lambda pair: pair[0].ended)), 0
    for record, version in sorted(told, key=lambda pair: pair[0].began):
        while by_end[0][0].ended < record.began:
            highest = max(highest, by_end.popleft()[1])
        _require(version >= highest, "read from a stale snapshot", record)


class _Order:
    """Builds the serial order from its start, placing each transaction as early as it can go.

    A transaction can be placed once all that ended before it began have been. A reader that was
    told no version goes to the first state that explains it, which leaves the most room for others.
    """

    def __init__(self, model: Model, readers: list[Record], writers: list[Record]) -> None:
        self._model = model
        self._readers = deque(readers)
        self._by_end = deque(sorted([*readers, *writers], key=lambda record: record.ended))
        self._placed: set[Record] = set()
        self._version = 0

    def place_writers(self, batch: list[Record], version: int) -> None:
        """Apply the transactions that share a version, none of which may follow another."""
        for record in batch:
            if earlier := self._must_follow(record):
                self._require_explained(earlier)
                _require(False, f"got {version}, below an earlier answer", record, earlier)
        for record in batch:
            wrong = self._model.commit(record, version)
            _require(not wrong, f"committed at {version}, but {wrong}", record)
        self._placed.update(batch)
        self._version = version

    def place_readers(self, below: float) -> None:
        """Place the readers of the model's present state, which lasts until the version `below`."""
        later: list[Record] = []
        while self._readers and not self._must_follow(self._readers[0]):
            record = self._readers.popleft()
            if record.version is None:
                fits = not self._model.read(record)
            elif fits := record.version < below:
                _require(record.version >= self._version, "read from a stale snapshot", record)
                wrong = self._model.read(record)
                _require(not wrong, f"misread its snapshot: {wrong}", record)
            if fits:
                self._placed.add(record)
            else:
                later.append(record)
        self._readers.extendleft(reversed(later))

    def finish(self) -> None:
        for record in self._readers:
            self._require_explained(record)

    def _must_follow(self, record: Record) -> Record | None:
        """Return a transaction that ended before this one began, and has no place yet."""
        while self._by_end and self._by_end[0] in self._placed:
            self._by_end.popleft()
        return self._by_end[0] if self._by_end and self._by_end[0].ended < record.began else None

    @staticmethod
    def _require_explained(unplaced: Record) -> None:
        """Blame a transaction that has run out of time, unless its version gives it a place."""
        otherwise = "got an answer that no state of its time would give"
        _require(unplaced.version is not None, otherwise, unplaced)


def _require(holds: bool, otherwise: str, *records: Record) -> None:
    if not holds:
        raise Violation("\n  ".join([f"A transaction {otherwise}.", *map(str, records)]))
