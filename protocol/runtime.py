"""Defines what a node needs from the world, so that a simulator can stand in for it.

Elapsed time and timers come from the running event loop, which the simulator replaces as well.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Protocol, TypeVar

import apsw

ProtocolFactory = Callable[[], asyncio.Protocol]
Result = TypeVar("Result")


@dataclass(frozen=True)
class Space:
    """Gives the size of a node's disk, what is free on it, and what the node's files take."""

    capacity: int
    free: int
    reserve: int
    database: int
    log: int


class Disk(Protocol):
    """Opens a node's database, and makes its commits durable."""

    def open(self) -> apsw.Connection:
        """Open the node's database. Whatever can be read from it at first is durable.

        Raises `Damaged` or `Outdated` for one that must be rewritten first.
        """

    def rewrite(self, damaged: bool, go_on: Callable[[], bool]) -> bool:
        """Replace the closed database by all that can be read of it. Say whether it was damaged.

        This is for a worker's thread.
        """

    def discard_damaged(self) -> None:
        """Delete the damaged databases that `rewrite` has kept."""

    def scrub(self, start: int, count: int) -> int | None:
        """Check some stored pages, and give where to go on, or None at the end."""

    def sync(self, done: Callable[[OSError | None], None]) -> None:
        """Make everything committed so far durable, then call `done` on the event loop."""

    def note_synced(self, commits: int) -> None:
        """Record, apart from the database, that so many of its commits are durable."""

    def space(self) -> Space:
        """Refill the reserve as far as there is room, and measure the disk."""

    def open_reader(self) -> apsw.Connection:
        """Open a read-only connection for a worker. It sees at least what was committed before."""

    def close_reader(self, reader: apsw.Connection, reusable: bool) -> None: ...

    def close(self, failed: bool) -> None:
        """Close the database, dropping what is not committed."""


class Network(Protocol):
    """Opens and accepts the connections between nodes."""

    async def listen(self, address: str, factory: ProtocolFactory) -> Callable[[], None]:
        """Accept connections at `host:port` until the returned function is called."""

    async def connect(self, address: str, factory: ProtocolFactory) -> None:
        """Open a connection, or raise OSError."""


class Workers(Protocol):
    """Runs blocking jobs away from the event loop."""

    def start(self, job: Callable[[], Result]) -> asyncio.Future[Result]:
        """Run a job without holding up the event loop."""

    def clock(self) -> float:
        """Read a clock in seconds, for a job to time itself by."""


@dataclass(frozen=True)
class Runtime:
    """Bundles a node's disk, network, workers, randomness and wall clock."""

    disk: Disk
    network: Network
    workers: Workers
    random: Random
    wall_micros: Callable[[], int]
