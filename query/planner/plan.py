"""A plan: steps that run on the nodes, and what the coordinator does with their output."""

from dataclasses import dataclass, field

from quorlite.protocol.answers.plan import Strategy
from quorlite.protocol.fragments import Form, TableRead
from quorlite.query.analysis.expressions import ColumnRef
from quorlite.query.analysis.recursion import Recursion, RecursiveColumn
from quorlite.query.analysis.scope import TableReference

# The share of a step's rows that each of its nodes has.
Shares = dict[str, float]


@dataclass(frozen=True)
class Partitioning:
    """A row goes to `sites[hash of its column, modulo their number]`."""

    column: int
    collation: str
    sites: tuple[str, ...]


@dataclass(eq=False)
class Step:
    title: str
    sql: str
    # The nodes that run it, and the shards that each reads.
    reads: dict[str, tuple[TableRead, ...]]
    inputs: list["Step"] = field(default_factory=list)
    form: Form = Form.ROWS
    collation: str = "BINARY"
    bits_per_key: int = 0
    partitioning: Partitioning | None = None
    # The definitions of its output's columns.
    columns: str = "key"
    # The terms of an index that its receivers make.
    index: str = ""
    # Packed keys that the coordinator sends to each node. The SQL sees them under the step's name.
    keys: dict[str, tuple[bytes, ...]] = field(default_factory=dict)
    estimated_rows: float = 0
    estimated_bytes: float = 0
    # Counted as it runs.
    rows: int = 0
    bytes: int = 0
    seconds: float = 0


@dataclass(frozen=True)
class Delivery:
    """A step whose rows go into the scratch database: as a use's table, or as the joined rows."""

    step: Step
    reference: TableReference | None = None
    slots: tuple[int, ...] = ()


@dataclass(frozen=True)
class KeySource:
    """Where the keys come from by which a stored column is asked for."""

    target: ColumnRef
    collation: str
    indexed: bool
    # The fetched columns that give keys, and the types that a key must have to be trusted.
    origins: frozenset[ColumnRef]
    kinds: tuple[type, ...]
    # The recursion's column that the target is joined to, unless that is a stored one.
    place: int = 0
    column: RecursiveColumn | None = None
    # Whether SQLite may turn an integer key into a real.
    may_round: bool = False


@dataclass(frozen=True)
class FollowedTable:
    """A use of which only the rows that some feed has a key for are fetched."""

    reference: TableReference
    key_sources: list[KeySource]
    # The stored tables that are joined between it and the recursion.
    hops: int
    step: Step


@dataclass
class RecursionRound:
    # If not, it is for the tables that the recursion's result is joined to.
    recursive: bool
    keys: int = 0
    rows: int = 0
    bytes: int = 0
    # The uses whose remaining rows it fetched.
    wholes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class RecursionPlan:
    """A recursion that is followed in rounds. Its steps are for show: each round makes its own."""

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
    deliveries: list[Delivery]
    strategies: list[Strategy]
    bytes: float
    work: float
    # What to run over the joined rows. Without it, the user's own statement runs.
    final_sql: str | None = None
    steps: list[Step] = field(default_factory=list)
    # In turn, after the deliveries.
    recursion_plans: list[RecursionPlan] = field(default_factory=list)

    @property
    def cost(self) -> float:
        return self.bytes + self.work


def add_step(steps: list[Step], step: Step) -> str:
    """Add a step to a plan's list, and give the name under which later steps read it."""
    steps.append(step)
    return f"s{len(steps) - 1}"


def where(conditions: list[str]) -> str:
    """Nested in halves, since SQLite limits how deep an expression is."""

    def together(terms: list[str]) -> str:
        if len(terms) == 1:
            return f"({terms[0]})"
        half = len(terms) // 2
        return f"({together(terms[:half])} AND {together(terms[half:])})"

    return f" WHERE {together(conditions)}" if conditions else ""
