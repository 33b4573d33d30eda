"""Defines a plan: the steps that run on the nodes, and what the coordinator does with them.

A step's SQL reads table reference N as `uN`, whose column in slot S is `cN_S`. It reads the output
of the plan's step N as `sN`. What one node runs of a step is a fragment.
"""

from dataclasses import dataclass, field

from quorlite.protocol.answers.plan import Strategy
from quorlite.protocol.fragments import Form, TableRead
from quorlite.query.analysis.expressions import ColumnRef
from quorlite.query.analysis.recursion import Recursion, RecursiveColumn
from quorlite.query.analysis.scope import TableReference

# This maps each of a step's nodes to the fraction of the step's rows that it has.
Shares = dict[str, float]


@dataclass(frozen=True)
class Partitioning:
    """Sends each row of a step to `sites[hash of its column, modulo their number]`."""

    column: int
    collation: str
    sites: tuple[str, ...]


@dataclass(eq=False)
class Step:
    """Describes one query that runs on some nodes, for later steps or the coordinator to read.

    A later step's nodes each receive all of its output, unless it has a `partitioning`.
    """

    title: str
    sql: str
    # The keys are the nodes that run it, and the values are the shards that each reads.
    reads: dict[str, tuple[TableRead, ...]]
    inputs: list["Step"] = field(default_factory=list)
    form: Form = Form.ROWS
    collation: str = "BINARY"
    bits_per_key: int = 0
    partitioning: Partitioning | None = None
    # Its receivers create a table with these column definitions for its output.
    columns: str = "key"
    # Its receivers index that table by these terms, if there are any.
    index: str = ""
    # The coordinator sends these packed keys to each node. The SQL reads them by the step's name.
    keys: dict[str, tuple[bytes, ...]] = field(default_factory=dict)
    estimated_rows: float = 0
    estimated_bytes: float = 0
    # The executor counts these as the step runs.
    rows: int = 0
    bytes: int = 0
    seconds: float = 0


@dataclass(frozen=True)
class Delivery:
    """Names a step whose rows go into the coordinator's scratch database.

    They fill these slots of `reference`'s table. With no reference, they are the joined rows.
    """

    step: Step
    reference: TableReference | None = None
    slots: tuple[int, ...] = ()


@dataclass(frozen=True)
class KeySource:
    """Says where a recursion finds the keys to look up in one stored column, `target`."""

    target: ColumnRef
    collation: str
    indexed: bool
    # These fetched columns give the keys, and a key is trusted only if it has one of these types.
    origins: frozenset[ColumnRef]
    kinds: tuple[type, ...]
    # The target is joined to this column of the recursion. It is None for a stored column.
    place: int = 0
    column: RecursiveColumn | None = None
    # This is true if SQLite may turn an integer key into a real.
    may_round: bool = False


@dataclass(frozen=True)
class FollowedTable:
    """Describes a table of which a recursion fetches only the rows that its keys lead to."""

    reference: TableReference
    key_sources: list[KeySource]
    # This counts the stored tables that are joined between it and the recursion.
    hops: int
    step: Step


@dataclass
class RecursionRound:
    """Records what one round of a recursion fetched, for EXPLAIN ANALYZE."""

    # A round that is not recursive fetches the tables that the recursion's result is joined to.
    recursive: bool
    keys: int = 0
    rows: int = 0
    bytes: int = 0
    # The round fetched all the remaining rows of the references that have these labels.
    wholes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class RecursionPlan:
    """Describes a recursion whose tables are fetched in rounds.

    Its steps are only for EXPLAIN, since each round makes its own from the keys that it has.
    """

    recursion: Recursion
    followed: list[FollowedTable]
    forced: bool
    step: Step
    rounds: list[RecursionRound] = field(default_factory=list)

    def add(self, finished: RecursionRound) -> None:
        self.rounds.append(finished)
        self.step.rows += finished.rows
        self.step.bytes += finished.bytes


@dataclass
class Plan:
    """Holds one way to get a statement's rows to the coordinator, and its estimated cost."""

    deliveries: list[Delivery]
    strategies: list[Strategy]
    bytes: float
    work: float
    # The coordinator runs this over the joined rows. Without it, the user's own statement runs.
    final_sql: str | None = None
    steps: list[Step] = field(default_factory=list)
    # These run in order, after the deliveries.
    recursion_plans: list[RecursionPlan] = field(default_factory=list)

    @property
    def cost(self) -> float:
        return self.bytes + self.work


def add_step(steps: list[Step], step: Step) -> str:
    """Add a step to a plan's list, and return the name by which later steps read it."""
    steps.append(step)
    return f"s{len(steps) - 1}"


def where(conditions: list[str]) -> str:
    """Return a WHERE clause that requires all the conditions, or nothing if there are none.

    The terms are nested in halves, since SQLite limits how deep an expression may be.
    """

    def together(terms: list[str]) -> str:
        if len(terms) == 1:
            return f"({terms[0]})"
        half = len(terms) // 2
        return f"({together(terms[:half])} AND {together(terms[half:])})"

    return f" WHERE {together(conditions)}" if conditions else ""
