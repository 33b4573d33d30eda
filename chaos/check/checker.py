"""Judges strict serializability from a history alone. It shares no code with the database.

Every written value is unique, so a read names its writer. The longest read of a list gives the
order of its appends, and the versions that clients were told give that of a register's writes.
Those orders and real time say which transactions must come before which. The history is strictly
serializable exactly when that has no cycle.

A transaction of unknown outcome counts as committed if any other saw it, and is otherwise left
out, which no read can contradict. All the writes of a transaction have one version, so a read of
one of them places them all.

A transaction that failed with an error drawn from its reads is validated: it takes its place in
the order as one that only read. The reads of any other that did not commit need not fit together,
but each value that they show must have been committed.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import msgspec

from quorlite.chaos.check.cycles import Graph
from quorlite.chaos.check.history import Append, Read, ReadList, Transaction, Write

SHOWN_CHARACTERS = 300


class Violation(Exception):
    """A violation is a broken guarantee. Its message says what was seen."""


@dataclass
class _Key:
    """This collects the reads and writes of one key. Transactions go by index in the history."""

    is_list: bool
    writer_of: dict[int, int] = field(default_factory=dict)
    # Each committed transaction's values, in the order that it wrote them.
    written: dict[int, list[int]] = field(default_factory=dict)
    # What others had written, as each reader found it.
    list_reads: list[tuple[int, tuple[int, ...]]] = field(default_factory=list)
    register_reads: list[tuple[int, int | None]] = field(default_factory=list)


def check(history: Sequence[Transaction]) -> None:
    """Raise a Violation unless the history is strictly serializable.

    Raise a ValueError if it breaks the rules for a history, so that there can be no verdict.
    """
    _Checker(history).check()


def _values_from_others(txn: Transaction) -> Iterator[tuple[Read | ReadList, set[int]]]:
    """Yield each read with the values in it that the transaction had not written itself."""
    own: defaultdict[str, set[int | None]] = defaultdict(set)
    for step in txn.steps:
        if isinstance(step, ReadList):
            yield step, set(step.elements) - own[step.key]
        elif not isinstance(step, Read):
            own[step.key].add(step.element if isinstance(step, Append) else step.value)
        elif step.value is not None:
            yield step, {step.value} - own[step.key]


class _Checker:
    def __init__(self, history: Sequence[Transaction]) -> None:
        self._history = history
        self._keys: dict[str, _Key] = {}
        self._versions: dict[int, int] = {}
        self._graph = Graph(len(history))

    def check(self) -> None:
        self._find_writers()
        committed = self._committed()
        validated = [index for index, txn in enumerate(self._history) if txn.validated]
        ordered = committed + validated
        for index in ordered:
            self._note_steps(index)
        for index in sorted(set(range(len(self._history))).difference(ordered)):
            self._check_unordered_reads(index)
        for name, key in self._keys.items():
            (self._order_list if key.is_list else self._order_register)(name, key)
        self._order_in_time(ordered)
        if cycle := self._graph.short_cycle():
            indexes = [index for index, _ in cycle]
            lines = [
                f"T{self._history[index].id} comes before T{self._history[later].id}: {reason}."
                for (index, reason), later in zip(cycle, indexes[1:] + indexes[:1], strict=True)
            ]
            raise self._violation(
                "\n".join(["No order fits these transactions.", *lines]), *indexes
            )
        for name, key in self._keys.items():
            if not key.is_list and (unplaced := key.written.keys() - self._versions.keys()):
                txn = self._history[min(unplaced)]
                raise ValueError(f"nothing gives the version at which T{txn.id} wrote {name}")

    def _violation(self, message: str, *indexes: int) -> Violation:
        for txn in (self._history[index] for index in dict.fromkeys(indexes)):
            steps = msgspec.json.encode(txn.steps).decode()
            message += (
                f"\n  T{txn.id} {txn.label} ({txn.outcome}, {txn.began:.4f} to {txn.ended:.4f} s) "
                f"{steps[:SHOWN_CHARACTERS]}{'...' * (len(steps) > SHOWN_CHARACTERS)}"
            )
        return Violation(message)

    def _find_writers(self) -> None:
        for index, txn in enumerate(self._history):
            if txn.ended < txn.began:
                raise ValueError(f"T{txn.id} ends before it begins")
            if txn.validated and txn.outcome != "failed":
                raise ValueError(f"T{txn.id} is validated, which only a failed one can be")
            for step in txn.steps:
                is_list = isinstance(step, (Append, ReadList))
                key = self._keys.get(step.key) or self._keys.setdefault(step.key, _Key(is_list))
                if key.is_list != is_list:
                    raise ValueError(f"{step.key} is both a list and a register")
                if isinstance(step, (Append, Write)):
                    value = step.element if isinstance(step, Append) else step.value
                    if value in key.writer_of:
                        raise ValueError(f"{value} is written to {step.key} twice")
                    key.writer_of[value] = index

    def _committed(self) -> list[int]:
        """Return the transactions that were acknowledged, or whose writes another has read."""
        history = self._history
        committed = {p: None for p, txn in enumerate(history) if txn.outcome == "committed"}
        checked: defaultdict[str, set[int]] = defaultdict(set)
        for index, txn in enumerate(history):
            for step, values in _values_from_others(txn):
                for value in sorted(values - checked[step.key]):
                    writer = self._keys[step.key].writer_of.get(value)
                    if writer is None:
                        raise self._violation(f"Nobody wrote {value} to {step.key}.", index)
                    if history[writer].outcome == "failed":
                        message = f"A failed transaction's {value} was read from {step.key}."
                        raise self._violation(message, writer, index)
                    checked[step.key].add(value)
                    committed[writer] = None
        return list(committed)

    def _check_unordered_reads(self, index: int) -> None:
        """Check that a transaction outside the order read only what could have been committed."""
        txn = self._history[index]
        for step, values in _values_from_others(txn):
            key = self._keys[step.key]
            for value in sorted(values):
                writer = key.writer_of[value]
                if txn.outcome == "failed" and self._history[writer].began > txn.ended:
                    message = f"{value} was read from {step.key} before it was written."
                    raise self._violation(message, writer, index)
                if isinstance(step, Read):
                    if value != key.written[writer][-1]:
                        message = f"A read of {step.key} has part of a transaction."
                        raise self._violation(message, writer, index)
                    self._note_version(index, step)

    def _note_steps(self, index: int) -> None:
        """Record an ordered transaction's reads and writes, and check its reads of its own."""
        txn = self._history[index]
        # Only the transaction itself may see the writes of one that failed.
        discarded: defaultdict[str, dict[int, list[int]]] = defaultdict(dict)
        for step in txn.steps:
            key = self._keys[step.key]
            written = discarded[step.key] if txn.validated else key.written
            own = written.get(index, [])
            if isinstance(step, Append):
                written.setdefault(index, own).append(step.element)
            elif isinstance(step, ReadList):
                others = max(0, len(step.elements) - len(own))
                if list(step.elements[others:]) != own:
                    raise self._violation(f"A read of {step.key} misses its own appends.", index)
                if own and not set(own).isdisjoint(step.elements[:others]):
                    raise self._violation(f"A read of {step.key} has an element twice.", index)
                key.list_reads.append((index, step.elements[:others]))
            elif isinstance(step, Write):
                written.setdefault(index, own).append(step.value)
                self._note_version(index, step)
            elif not own:
                key.register_reads.append((index, step.value))
                self._note_version(index, step)
            elif step.value != own[-1]:
                raise self._violation(f"A read of {step.key} misses its own write.", index)

    def _note_version(self, index: int, step: Read | Write) -> None:
        if step.version is None:
            return
        if (step.value is None) != (step.version == 0):
            message = f"{step.key} has version 0 and a value, or a version and no value."
            raise self._violation(message, index)
        if step.value is not None:
            writer = self._keys[step.key].writer_of[step.value]
            if self._versions.setdefault(writer, step.version) != step.version:
                message = f"The write of {step.value} to {step.key} has two versions."
                raise self._violation(message, writer, index)

    def _order_list(self, name: str, key: _Key) -> None:
        fullest, longest = max(key.list_reads, key=lambda read: len(read[1]), default=(0, ()))
        writers: list[int] = []
        # How many writers a read of each length has seen.
        seen_at, length = {0: 0}, 0
        while length < len(longest):
            writers.append(key.writer_of[longest[length]])
            appended = key.written[writers[-1]]
            if list(longest[length : length + len(appended)]) != appended:
                message = f"A read of {name} has a transaction's appends split or out of order."
                raise self._violation(message, writers[-1], fullest)
            length += len(appended)
            seen_at[length] = len(writers)
        if len(set(writers)) < len(writers):
            raise self._violation(f"A read of {name} has an element twice.", fullest)
        for index, elements in key.list_reads:
            if elements != longest[: len(elements)]:
                raise self._violation(f"Two reads of {name} disagree.", index, fullest)
            if len(elements) not in seen_at:
                raise self._violation(f"A read of {name} has part of a transaction.", index)
        reads = [(index, seen_at[len(elements)]) for index, elements in key.list_reads]
        self._order_writes(name, writers, reads)
        observed = set(writers)
        last = [index for index, seen in reads if seen == len(writers)]
        self._order_unread(name, writers[-1:], last, [w for w in key.written if w not in observed])

    def _order_register(self, name: str, key: _Key) -> None:
        versions = self._versions
        writers = sorted((w for w in key.written if w in versions), key=versions.__getitem__)
        for earlier, later in pairwise(writers):
            if versions[earlier] == versions[later]:
                raise self._violation(f"Two writes to {name} share a version.", earlier, later)
        seen: dict[int | None, int] = {key.written[w][-1]: n for n, w in enumerate(writers, 1)}
        seen[None] = 0
        for index, value in key.register_reads:
            if value not in seen:
                raise self._violation(f"A read of {name} has part of a transaction.", index)
        self._order_writes(name, writers, [(p, seen[value]) for p, value in key.register_reads])

    def _order_writes(self, name: str, writers: list[int], reads: list[tuple[int, int]]) -> None:
        """Order a key's writers and readers. Each read comes with how many writers it saw."""
        for earlier, later in pairwise(writers):
            self._graph.order(earlier, later, f"it wrote {name} first")
        position = {writer: number for number, writer in enumerate(writers)}
        for index, seen in reads:
            if position.get(index, seen) < seen:
                raise self._violation(f"A read of {name} has its own later write.", index)
            if seen:
                self._graph.order(writers[seen - 1], index, f"its write to {name} was read")
            if seen < len(writers):
                self._graph.order(index, writers[seen], f"it missed the other's write to {name}")

    def _order_unread(
        self, name: str, last_writer: list[int], readers: list[int], unread: list[int]
    ) -> None:
        """Put the appends that nobody read after everything that was read, in any order."""
        if not unread:
            return
        # One that both read and appended goes between the rest. Through a junction, it would
        # seem to follow itself.
        both = set(readers).intersection(unread)
        middle = min(both) if both else self._graph.junction()
        missed = f"it missed the other's write to {name}"
        for writer in last_writer:
            self._graph.order(writer, middle, f"it wrote {name} first")
        for reader in readers:
            self._graph.order(reader, middle, missed)
        for writer in unread:
            self._graph.order(middle, writer, missed)

    def _order_in_time(self, ordered: list[int]) -> None:
        """Put each transaction after those that were answered before it began.

        A chain of junctions, one for each answer, keeps the edges linear in number.
        """
        history, graph = self._history, self._graph
        answered = sorted((history[p].ended, p) for p in ordered if history[p].outcome != "unknown")
        moments = [graph.junction() for _ in answered]
        for earlier, later in pairwise(moments):
            graph.order(earlier, later)
        for (_, index), moment in zip(answered, moments, strict=True):
            graph.order(index, moment, "it ended before the other began")
        for index in ordered:
            if earlier := bisect_left(answered, (history[index].began, -1)):
                graph.order(moments[earlier - 1], index)
