"""What every workload has. It names its keys and tables after `space`, so any can run together."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from random import Random

from quorlite.chaos.check.checker import Violation
from quorlite.chaos.workloads.attempts import Attempt, Json

Action = Callable[[Attempt], Awaitable[None]]


class Workload(ABC):
    # Whether its transactions take several times as long to simulate as those on keys.
    heavy = False

    def __init__(self, space: str, random: Random, numbers: Iterator[int]) -> None:
        self.space = space
        self.random = random
        # Gives the unique values that the checker needs.
        self.numbers = numbers

    def set_up(self) -> list[Json]:
        """The operations of a transaction that comes before any fault."""
        return []

    def tear_down(self) -> list[Json]:
        return [{"op": "delete_range", "prefix": f"{self.space}/"}]

    @abstractmethod
    def actions(self) -> list[Action]:
        """Clients pick among these at random."""

    @abstractmethod
    async def read_all(self, attempt: Attempt) -> None:
        """Once the faults have healed, so that no acknowledged write goes unchecked."""


def expect(attempt: Attempt, what: str, found: object, wanted: object) -> None:
    """For an invariant over what a transaction read, once its commit has vouched for that."""
    if found != wanted:
        raise Violation(f"Through {attempt.node}, {what} was {found} and not {wanted}.")
