"""Defines a history: each transaction's steps and outcome, and when it began and ended."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct


class _Step(Struct, array_like=True, frozen=True, gc=False, forbid_unknown_fields=True):
    key: str


class Append(_Step, tag="append", frozen=True):
    """An append adds to a list an element that no other append gives it."""

    element: int


class ReadList(_Step, tag="read list", frozen=True):
    """A list read gives all the elements that a transaction found in a list."""

    elements: tuple[int, ...]


class Write(_Step, tag="write", frozen=True):
    """A write sets a register to a value that no other write gives it.

    All the writes of one transaction have the same version, which is None if it is unknown.
    """

    value: int
    version: int | None = None


class Read(_Step, tag="read", frozen=True):
    """A read gives a register's value and version: None and 0 if it was never written."""

    value: int | None
    version: int


Step = Append | ReadList | Write | Read
Outcome = Literal["committed", "failed", "unknown"]


class Transaction(Struct, gc=False, omit_defaults=True, forbid_unknown_fields=True):
    """This is one transaction as its client saw it."""

    id: int
    began: float
    ended: float
    outcome: Outcome
    steps: list[Step]
    # For the reader: what the client was doing, and the error that it got.
    label: str = ""
    error: str = ""
    # Whether it failed with an error that was drawn from its reads, which must then be valid.
    validated: bool = False


def save(history: Iterable[Transaction], path: Path) -> None:
    path.write_bytes(msgspec.json.Encoder().encode_lines(history))


def load(path: Path) -> list[Transaction]:
    """Read a history. Raise ValueError, naming the line, for what `save` would not write."""
    history, decode = [], msgspec.json.Decoder(Transaction).decode
    with path.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            try:
                history += [decode(line)] if line.strip() else []
            except (msgspec.DecodeError, RecursionError) as failure:
                raise ValueError(f"line {number}: {failure}") from None
    if not history:
        raise ValueError("it has no transactions")
    return history
