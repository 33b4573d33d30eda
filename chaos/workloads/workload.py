"""Defines what every workload provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from random import Random

from quorlite.chaos.check.checker import Violation
from quorlite.chaos.check.history import Write
from quorlite.chaos.workloads.attempts import Action, Attempt, Json


class Workload(ABC):
    """A workload is a set of client actions, with the checks on their answers.

    It names its keys and tables after `space`, so that any workloads can run together.
    """

    # Whether its transactions take several times as long to simulate as those on keys.
    heavy = False
    # Whether its checks hold if writes of a few rows are treated as large ones.
    may_spill = False
    # A table of this many rows is too large for a transaction of the cluster under test.
    large_rows = 0

    def __init__(self, space: str, random: Random, numbers: Iterator[int]) -> None:
        self.space = space
        self.random = random
        # Gives the unique values that the checker needs.
        self.numbers = numbers

    def set_up(self) -> list[Json]:
        """Return the operations of a transaction that runs before any fault."""
        return []

    def tear_down(self) -> list[Json]:
        return [{"op": "delete_range", "prefix": f"{self.space}/"}]

    @abstractmethod
    def actions(self) -> list[Action]:
        """Return the actions among which clients pick at random."""

    @abstractmethod
    async def read_all(self, attempt: Attempt) -> None:
        """Read everything once the faults have healed, so that no write goes unchecked."""


async def write_register(attempt: Attempt, register: str, writer: int, ops: list[Json]) -> None:
    """Commit operations that write a register. The last must return its new revision."""
    attempt.steps = [Write(register, writer)]
    [[revision]] = (await attempt.commit(ops))["results"][-1]["rows"]
    attempt.steps = [Write(register, writer, revision)]


def expect(attempt: Attempt, what: str, found: object, wanted: object) -> None:
    """Raise a Violation unless a value is as wanted. Use it only on reads known to be valid."""
    if found != wanted:
        raise Violation(f"Through {attempt.node}, {what} was {found} and not {wanted}.")
