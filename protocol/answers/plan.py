"""Defines the `plan` in the answer to an EXPLAIN, for programs that draw or compare plans."""

from typing import Annotated, Literal

from msgspec import Meta

from quorlite.protocol.answers import Answer

Strategy = Literal["index", "local", "semijoin", "bloom", "broadcast", "repartition", "ship"]
Inputs = Annotated[
    list[int], Meta(description="The steps whose output it reads, by their places in `steps`")
]


class PlanEstimate(Answer):
    """Holds what the planner expects of a step."""

    rows: float
    bytes_moved: float


class PlanMeasurement(Answer):
    """Holds what a step did, under EXPLAIN ANALYZE."""

    rows: int
    bytes_moved: int
    seconds: float


class PlanRounds(Answer):
    """Describes one round of a recursion, or the totals of several in a row."""

    recursive: Annotated[
        bool, Meta(description="False for the tables that the recursion's result is joined to")
    ]
    count: int
    keys: int
    rows: int
    bytes_moved: int
    fetched_whole: Annotated[
        list[str], Meta(description="The tables whose remaining rows were fetched")
    ]


class PlanStep(Answer):
    """Describes one step of a plan."""

    title: Annotated[str, Meta(description="What it does, in words that may change")]
    nodes: Annotated[list[str], Meta(description="Where it runs. Empty for a read by key.")]
    inputs: Inputs
    estimated: Annotated[PlanEstimate | None, Meta(description="Null for a read by key")]
    actual: Annotated[PlanMeasurement | None, Meta(description="Measured by EXPLAIN ANALYZE")]
    rounds: list[PlanRounds]


class PlanCost(Answer):
    """Holds the estimated cost of a whole plan."""

    bytes_moved: float
    cost: Annotated[float, Meta(description="The bytes moved, plus work priced in bytes")]


class RejectedPlan(Answer):
    """Describes a plan that was considered and not chosen."""

    strategy: Strategy
    estimated: Annotated[PlanCost | None, Meta(description="Null if it does not apply")]
    reason: Annotated[str, Meta(description="Why it was not chosen, in words that may change")]


class QueryPlan(Answer):
    """Describes how a statement gets its rows."""

    title: Annotated[str, Meta(description="What the coordinator does, in words that may change")]
    node: Annotated[str, Meta(description="The coordinator")]
    inputs: Inputs
    steps: Annotated[list[PlanStep], Meta(description="Each comes after its inputs")]
    strategies: Annotated[list[Strategy], Meta(description="Every strategy that a step uses")]
    estimated: Annotated[PlanCost | None, Meta(description="Null if every read is by key")]
    actual: Annotated[PlanMeasurement | None, Meta(description="Measured by EXPLAIN ANALYZE")]
    rejected: Annotated[
        list[RejectedPlan], Meta(description="The other plans that forcing a strategy would give")
    ]
