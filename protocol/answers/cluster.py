"""Defines the answers that show a cluster: its status, its activity and its damage."""

from typing import Annotated, Literal

from msgspec import Meta

from quorlite.protocol.answers import Answer
from quorlite.protocol.answers.data import StatementProgress

Unreachable = Annotated[list[str], Meta(description="The nodes that did not answer")]
FOREIGN_KEYS_OFF = (
    "Foreign keys are off for connections that do not choose, so none is checked and no cascade "
    "runs. `quorlite cluster set foreign_keys on` looks for orphans and switches."
)


class Location(Answer):
    """Says where a key lives."""

    shard: int
    replicas: list[str]


class Health(Answer, kw_only=True):
    """Says that a node can commit."""

    status: Literal["ok"] = "ok"
    node: str
    caught_up: Annotated[bool, Meta(description="Whether it has all but the latest writes")]
    disk: Literal["ok", "low", "full"]


class DiskStatus(Answer):
    """Describes one node's disk."""

    state: Annotated[Literal["ok", "low", "full"], Meta(description="A full one refuses growth")]
    database_bytes: Annotated[int, Meta(description="Its database and write-ahead log")]
    free_bytes: int
    room_bytes: Annotated[int, Meta(description="What it can add before it is full")]


class CatchingUp(Answer):
    """Estimates what a node lacks. A figure is null until it is known."""

    lacking_bytes: int | None
    bytes_per_second: Annotated[
        int | None, Meta(description="How fast that shrinks. It is negative if it grows.")
    ]
    seconds_left: float | None


class NodeStatus(Answer):
    """Describes one member of the cluster."""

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
    behind: Annotated[CatchingUp | None, Meta(description="What it lacks, if it is behind")] = None
    disk: DiskStatus | None = None
    zone: str | None = None


class Status(Answer):
    """Describes the cluster as one node sees it."""

    node: str
    cluster: str | None
    replicas: int
    shards: int
    can_commit: bool
    can_grow: Annotated[bool, Meta(description="Whether it can commit writes that add data")]
    problem: str | None
    nodes: list[NodeStatus]
    summary: str
    problems: list[str]
    can_lose: Annotated[
        int, Meta(description="How many more nodes may be lost, whichever they are")
    ]
    can_lose_zones: Annotated[
        list[str], Meta(description="The zones of which any one may be lost whole")
    ]
    changing: Annotated[bool, Meta(description="Whether a change of members is unfinished")]
    moving: Annotated[int, Meta(description="The shards that are still to be copied somewhere")]
    sqlite: Annotated[str, Meta(description="The build of SQLite that this node runs")]
    damaged: Annotated[bool, Meta(description="Whether `problems` names damage or lost writes")]
    idempotency_seconds: Annotated[
        float, Meta(description="How long this node remembers an idempotency key")
    ]
    placement: Annotated[list[list[str]], Meta(description="Each shard's replicas")]
    foreign_keys: Annotated[
        bool | None, Meta(description="Whether they are enforced by default, if the node knows")
    ]
    notices: Annotated[list[str], Meta(description="What is worth knowing, and is not a fault")]


class ForeignKeysSet(Answer):
    """Says that the cluster's default for foreign keys is set."""

    cascades: Annotated[
        list[str], Meta(description="The actions that now change child rows, in words")
    ]


class OpenTransaction(Answer):
    """Describes a transaction or a statement that is under way."""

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
    progress: StatementProgress | None = None


class WantedLock(Answer):
    """Names a transaction and the lock that it wants."""

    transaction: str
    lock: Annotated[str, Meta(description="What it waits for, in words")]
    exclusive: bool


class LockWait(WantedLock):
    """Describes a transaction's wait for a lock."""

    node: Annotated[str, Meta(description="The replica that it queues at")]
    seconds: float
    holders: list[str]
    behind: Annotated[list[str], Meta(description="The waiters that it must let go first")]


class BrokenDeadlock(Answer):
    """Describes a recent deadlock, and names the transaction that was rolled back."""

    seconds_ago: float
    victim: str
    cycle: Annotated[
        list[WantedLock], Meta(description="Each waited for the next, and the last for the first")
    ]


class IndexBuild(Answer):
    """Describes an index that one replica is building in the background, or has yet to."""

    node: str
    table: str
    progress: StatementProgress


class Activity(Answer):
    """Lists the cluster's open transactions, lock waits and recent deadlocks."""

    transactions: list[OpenTransaction]
    waits: list[LockWait]
    unlisted: Annotated[int, Meta(description="Younger transactions and waits, left out")]
    deadlocks: list[BrokenDeadlock]
    index_builds: list[IndexBuild]
    unreachable: Unreachable


class TransactionCancelled(Answer):
    """Says whether a transaction was rolled back."""

    cancelled: Annotated[bool, Meta(description="False if it was already committing")]


class NodeTraffic(Answer):
    """Counts one node's requests and errors."""

    requests: Annotated[
        dict[str, list[int]], Meta(description="For each route, the requests in each bucket")
    ]
    errors: dict[str, int]
    clock_seconds: Annotated[
        float, Meta(description="The node's steady clock, to work out rates between two readings")
    ]


class Traffic(Answer):
    """Counts every node's requests and errors."""

    bounds_seconds: Annotated[
        list[float], Meta(description="The upper bound of each bucket but the last")
    ]
    nodes: dict[str, NodeTraffic]
    unreachable: Unreachable


class PagesChecked(Answer):
    """Says how far a check of pages has got."""

    next: Annotated[int | None, Meta(description="Where to go on, or null at the end")]


class RowsCompared(Answer):
    """Says what a comparison of some rows found, and how far it has got."""

    rows: int
    outvoted: Annotated[dict[str, int], Meta(description="The rows that each node is mending")]
    unreachable: Unreachable
    cursor: Annotated[str | None, Meta(description="Where to go on, or null at the end")]


class Damage(Answer):
    """Lists what is damaged or lost."""

    problems: Annotated[list[str], Meta(description="What is damaged or lost, by name")]
    unreachable: Unreachable
