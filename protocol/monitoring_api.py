"""The shapes of the routes that show a cluster at work."""

from typing import Annotated, Literal

from pydantic import Field

from quorlite.protocol.operations import Model

Unreachable = Annotated[list[str], Field(description="The nodes that did not answer")]


class OpenTransaction(Model):
    id: Annotated[str, Field(description="Its name here and in lock waits, and not its token")]
    node: str
    interactive: Annotated[bool, Field(description="False for a statement in a single request")]
    read_only: bool
    state: Literal["running", "waiting", "idle", "committing"]
    seconds: float
    idle_seconds: float | None
    statement: Annotated[
        str | None, Field(description="The running or latest operation, without parameters")
    ]
    blocking: Annotated[int, Field(description="How many of the listed waiters want its locks")]


class WantedLock(Model):
    transaction: str
    lock: Annotated[str, Field(description="What it waits for, in words")]
    exclusive: bool


class LockWait(WantedLock):
    node: Annotated[str, Field(description="The replica that it queues at")]
    seconds: float
    holders: list[str]
    behind: Annotated[list[str], Field(description="The waiters that it must let go first")]


class BrokenDeadlock(Model):
    seconds_ago: float
    victim: str
    cycle: Annotated[
        list[WantedLock], Field(description="Each waited for the next, and the last for the first")
    ]


class Activity(Model):
    transactions: list[OpenTransaction]
    waits: list[LockWait]
    unlisted: Annotated[int, Field(description="Younger transactions and waits, left out")]
    deadlocks: list[BrokenDeadlock]
    unreachable: Unreachable


class TransactionToCancel(Model):
    id: Annotated[str, Field(min_length=1, max_length=255, description="As /v1/activity lists it")]


class TransactionCancelled(Model):
    cancelled: Annotated[bool, Field(description="False if it was already committing")]


class NodeTraffic(Model):
    requests: Annotated[
        dict[str, list[int]], Field(description="For each route, the requests in each bucket")
    ]
    errors: dict[str, int]
    clock_seconds: Annotated[
        float, Field(description="The node's steady clock, to work out rates between two readings")
    ]


class Traffic(Model):
    bounds_seconds: Annotated[
        list[float], Field(description="The upper bound of each bucket but the last")
    ]
    nodes: dict[str, NodeTraffic]
    unreachable: Unreachable
