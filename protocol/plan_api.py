"""The shape of the `plan` in the answer to an EXPLAIN, for programs that draw or compare plans."""

from typing import Annotated

from pydantic import Field

from quorlite.protocol.operations import Model, Strategy

Inputs = Annotated[
    list[int], Field(description="The steps whose output it reads, by their places in `steps`")
]


class PlanEstimate(Model):
    rows: float
    bytes_moved: float


class PlanMeasurement(Model):
    rows: int
    bytes_moved: int
    seconds: float


class PlanRounds(Model):
    """One round of a recursion, or the totals of several in a row."""

    recursive: Annotated[
        bool, Field(description="False for the tables that the recursion's result is joined to")
    ]
    count: int
    keys: int
    rows: int
    bytes_moved: int
    fetched_whole: Annotated[
        list[str], Field(description="The tables whose remaining rows were fetched")
    ]


class PlanStep(Model):
    title: Annotated[str, Field(description="What it does, in words that may change")]
    nodes: Annotated[list[str], Field(description="Where it runs. Empty for a read by key.")]
    inputs: Inputs
    estimated: Annotated[PlanEstimate | None, Field(description="Null for a read by key")]
    actual: Annotated[PlanMeasurement | None, Field(description="Measured by EXPLAIN ANALYZE")]
    rounds: list[PlanRounds]


class PlanCost(Model):
    bytes_moved: float
    cost: Annotated[float, Field(description="The bytes moved, plus work priced in bytes")]


class RejectedPlan(Model):
    strategy: Strategy
    estimated: Annotated[PlanCost | None, Field(description="Null if it does not apply")]


class QueryPlan(Model):
    title: Annotated[str, Field(description="What the coordinator does, in words that may change")]
    node: Annotated[str, Field(description="The coordinator")]
    inputs: Inputs
    steps: Annotated[list[PlanStep], Field(description="Each comes after its inputs")]
    strategies: Annotated[list[Strategy], Field(description="Every strategy that a step uses")]
    estimated: Annotated[PlanCost | None, Field(description="Null if every read is by key")]
    actual: Annotated[PlanMeasurement | None, Field(description="Measured by EXPLAIN ANALYZE")]
    rejected: Annotated[
        list[RejectedPlan], Field(description="The other plans that forcing a strategy would give")
    ]
