"""Defines the answers that show a cluster: its status, its activity and its damage."""

from typing import Annotated, Literal

from msgspec import Meta

from quorlite.protocol.answers import Answer

Unreachable = Annotated[list[str], Meta(description="The nodes that did not answer")]


class Location(Answer):
    shard: int
    replicas: list[str]


class Health(Answer, kw_only=True):
    status: Literal["ok"] = "ok"
    node: str


class NodeStatus(Answer):
    name: str
    up: Annotated[bool, Meta(description="Whether the answering node can get its vote")]
    http: str
    shards: Annotated[int, Meta(description="How many shards it has a replica of")]
    council: bool
    lag_seconds: Annotated[
        float | None, Meta(description="It has every write that is older than this")
    ]
    problem: str | None
    peer: str
    state: Literal["member", "joining", "rebuilding", "leaving"]
    rows_copied: Annotated[int, Meta(description="What it has copied in this step of a change")]
    mended: Annotated[
        str | None, Meta(description="The latest damage that it has found since it was started")
    ]


class Status(Answer):
    node: str
    cluster: str | None
    replicas: int
    shards: int
    can_commit: bool
    problem: str | None
    nodes: list[NodeStatus]
    summary: str
    problems: list[str]
    can_lose: Annotated[
        int, Meta(description="How many more nodes may be lost, whichever they are")
    ]
    changing: Annotated[bool, Meta(description="Whether a change of members is unfinished")]
    moving: Annotated[int, Meta(description="The shards that are still to be copied somewhere")]
    sqlite: Annotated[str, Meta(description="The build of SQLite that this node runs")]
    damaged: Annotated[bool, Meta(description="Whether `problems` names damage or lost writes")]
    idempotency_seconds: Annotated[
        float, Meta(description="How long this node remembers an idempotency key")
    ]
    placement: Annotated[list[list[str]], Meta(description="Each shard's replicas")]


class OpenTransaction(Answer):
    id: Annotated[str, Meta(description="Its name here and in lock waits, and not its token")]
    node: str
    interactive: Annotated[bool, Meta(description="False for a statement in a single request")]
    read_only: bool
    state: Literal["running", "waiting", "idle", "committing"]
    seconds: float
    idle_seconds: float | None
    statement: Annotated[
        str | None, Meta(description="The running or latest operation, without parameters")
    ]
    blocking: Annotated[int, Meta(description="How many of the listed waiters want its locks")]


class WantedLock(Answer):
    transaction: str
    lock: Annotated[str, Meta(description="What it waits for, in words")]
    exclusive: bool


class LockWait(WantedLock):
    node: Annotated[str, Meta(description="The replica that it queues at")]
    seconds: float
    holders: list[str]
    behind: Annotated[list[str], Meta(description="The waiters that it must let go first")]


class BrokenDeadlock(Answer):
    seconds_ago: float
    victim: str
    cycle: Annotated[
        list[WantedLock], Meta(description="Each waited for the next, and the last for the first")
    ]


class Activity(Answer):
    transactions: list[OpenTransaction]
    waits: list[LockWait]
    unlisted: Annotated[int, Meta(description="Younger transactions and waits, left out")]
    deadlocks: list[BrokenDeadlock]
    unreachable: Unreachable


class TransactionCancelled(Answer):
    cancelled: Annotated[bool, Meta(description="False if it was already committing")]


class NodeTraffic(Answer):
    requests: Annotated[
        dict[str, list[int]], Meta(description="For each route, the requests in each bucket")
    ]
    errors: dict[str, int]
    clock_seconds: Annotated[
        float, Meta(description="The node's steady clock, to work out rates between two readings")
    ]


class Traffic(Answer):
    bounds_seconds: Annotated[
        list[float], Meta(description="The upper bound of each bucket but the last")
    ]
    nodes: dict[str, NodeTraffic]
    unreachable: Unreachable


class PagesChecked(Answer):
    next: Annotated[int | None, Meta(description="Where to go on, or null at the end")]


class RowsCompared(Answer):
    rows: int
    outvoted: Annotated[dict[str, int], Meta(description="The rows that each node is mending")]
    unreachable: Unreachable
    cursor: Annotated[str | None, Meta(description="Where to go on, or null at the end")]


class Damage(Answer):
    problems: Annotated[list[str], Meta(description="What is damaged or lost, by name")]
    unreachable: Unreachable
