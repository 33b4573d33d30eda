"""What clients saw: each transaction's steps, its outcome, and when it began and ended."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct


class _Step(Struct, array_like=True, frozen=True, gc=False, forbid_unknown_fields=True):
    key: str


class Append(_Step, tag="append", frozen=True):
    """Adds to a list. No two appends to one list have the same element."""

    element: int


class ReadList(_Step, tag="read list", frozen=True):
    elements: tuple[int, ...]


class Write(_Step, tag="write", frozen=True):
    """Sets a register, to a value that no other write gives it. The version is None if unknown.

    All the writes of one transaction have the same version.
    """

    value: int
    version: int | None = None


class Read(_Step, tag="read", frozen=True):
    """A register that was never written has no value, and version 0."""

    value: int | None
    version: int


Step = Append | ReadList | Write | Read
Outcome = Literal["committed", "failed", "unknown"]


class Transaction(Struct, gc=False, omit_defaults=True, forbid_unknown_fields=True):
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
    """Raises ValueError, naming the line, for anything that `save` would not have written."""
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
