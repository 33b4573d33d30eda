"""A plan: steps that run on the nodes, and what the coordinator does with their output."""

from dataclasses import dataclass, field

from quorlite.protocol.fragments import Form, Read
from quorlite.protocol.operations import Strategy
from quorlite.query.scope import Use

# Costs are in bytes moved. Work is priced at what moving so many bytes would be worth.
# A row that moves passes through Python twice, and is inserted again.
COPY_ROW = 20
HASH_ROW = 1.0
SCAN_ROW = 0.1
# Every plan reads each table once. This is for a row of any further pass.
REREAD_ROW = 1.0
START_STEP = 60
# What a fragment's request and report weigh, and a pull's.
FRAGMENT_BYTES = 190
PULL_BYTES = 45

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
    reads: dict[str, tuple[Read, ...]]
    inputs: list["Step"] = field(default_factory=list)
    form: Form = Form.ROWS
    collation: str = "BINARY"
    bits_per_key: int = 0
    partitioning: Partitioning | None = None
    # The definitions of its output's columns.
    columns: str = "key"
    # The terms of an index that its receivers make.
    index: str = ""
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
    use: Use | None = None
    slots: tuple[int, ...] = ()


@dataclass
class Plan:
    deliveries: list[Delivery]
    strategies: list[Strategy]
    bytes: float
    work: float
    # What to run over the joined rows. Without it, the user's own statement runs.
    final_sql: str | None = None
    steps: list[Step] = field(default_factory=list)

    @property
    def cost(self) -> float:
        return self.bytes + self.work


def numbered(steps: list[Step], step: Step) -> str:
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
