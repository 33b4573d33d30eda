"""Chooses between a fetching plan and one that joins on the nodes.

It also says which statistics the choice needs, so that the caller can measure them first.
"""

from typing import get_args

from quorlite.protocol.answers.plan import Strategy
from quorlite.query.analysis.expressions import ColumnRef
from quorlite.query.planner.costs import COPY_ROW, START_STEP
from quorlite.query.planner.inputs import PlannerInput
from quorlite.query.planner.join_plan import plan_joins_on_nodes
from quorlite.query.planner.plan import Plan
from quorlite.query.planner.recursion_plan import recursion_plans_of, without_followed_tables
from quorlite.query.planner.semijoin_plan import REDUCIBLE_ROWS, plan_semijoins
from quorlite.query.planner.split_select import FinalStage

# `index` is no plan of this package's. See `execute/search_choice.py`.
STRATEGIES: tuple[Strategy, ...] = tuple(each for each in get_args(Strategy) if each != "index")
# `semijoin_plan` builds these. Every other strategy belongs to `join_plan`.
_FETCHING_STRATEGIES = ("semijoin", "bloom", "ship")
# Running the user's own statement keeps SQLite's order of rows, and with it the last digit of a
# sum of reals. A plan that gives those up must be clearly cheaper.
JOINING_HANDICAP = 1.25
JOINING_HANDICAP_BYTES = 1000


def can_join_on_nodes(planner_input: PlannerInput, final_stage: FinalStage | None) -> bool:
    """Say whether the nodes can do the statement's joins or its aggregation.

    The replicas must have the true rows of every table, and the SELECT must have a final stage.
    """
    whole = (
        len(planner_input.references) == len(planner_input.shape.references)
        and not planner_input.unsettled | planner_input.opaque
    )
    return bool(
        final_stage and whole and (len(planner_input.references) > 1 or final_stage.grouped)
    )


def has_choices(planner_input: PlannerInput, final_stage: FinalStage | None) -> bool:
    """Say whether more than one plan is possible, so that statistics are worth measuring."""
    return bool(planner_input.edges or planner_input.shape.recursions) or can_join_on_nodes(
        planner_input, final_stage
    )


def is_small(planner_input: PlannerInput) -> bool:
    """Say whether every table is so small that no plan can beat fetching it."""
    return all(
        planner_input.table_rows(reference) <= REDUCIBLE_ROWS
        for reference in planner_input.references
    )


def is_worth_joining_on_nodes(joining: Plan, fetching: Plan) -> bool:
    return joining.cost * JOINING_HANDICAP + JOINING_HANDICAP_BYTES < fetching.cost


def columns_to_measure(
    planner_input: PlannerInput, final_stage: FinalStage | None
) -> list[tuple[ColumnRef, str]]:
    """Return the joined and grouped columns that need statistics, each with its collation."""
    edges = without_followed_tables(
        planner_input, recursion_plans_of(planner_input, forced=False)
    ).edges
    wanted = [(c, edge.collation) for edge in edges for c in (edge.source, edge.target)]
    if final_stage and final_stage.grouped and can_join_on_nodes(planner_input, final_stage):
        wanted += [(column, "BINARY") for column in final_stage.carried]
    return wanted


def _fetching_plan(planner_input: PlannerInput, strategy: Strategy | None) -> Plan:
    """Build a fetching plan, with rounds for a recursion's tables and semijoins for the rest."""
    recursion_plans = (
        recursion_plans_of(planner_input, bool(strategy)) if strategy in (None, "semijoin") else []
    )
    if not recursion_plans:
        return plan_semijoins(planner_input, strategy)
    plan = plan_semijoins(without_followed_tables(planner_input, recursion_plans), strategy)
    plan.recursion_plans = recursion_plans
    plan.strategies = ["semijoin", *(s for s in plan.strategies if s not in ("semijoin", "local"))]
    for followed in (followed for each in recursion_plans for followed in each.followed):
        plan.bytes += followed.step.estimated_bytes
        plan.work += START_STEP + COPY_ROW * followed.step.estimated_rows
    return plan


def forced_plan(
    planner_input: PlannerInput, final_stage: FinalStage | None, strategy: Strategy
) -> Plan | None:
    """Build the plan that forcing a strategy gives, or return None if no join can use it."""
    if strategy in _FETCHING_STRATEGIES:
        plan = _fetching_plan(planner_input, strategy)
    elif final_stage and can_join_on_nodes(planner_input, final_stage):
        plan = plan_joins_on_nodes(planner_input, final_stage, strategy)
    else:
        return None
    # With one table, `local` is to aggregate where the rows are.
    always = strategy == "ship" or (strategy == "local" and len(planner_input.references) == 1)
    return plan if always or strategy in plan.strategies else None


def choose(
    planner_input: PlannerInput, final_stage: FinalStage | None, strategy: Strategy | None
) -> Plan:
    """Return the plan of the forced strategy if that applies, and otherwise the cheapest."""
    if strategy and (plan := forced_plan(planner_input, final_stage, strategy)):
        return plan
    plan = _fetching_plan(planner_input, None)
    if (
        final_stage
        and can_join_on_nodes(planner_input, final_stage)
        and not is_small(planner_input)
    ):
        joining = plan_joins_on_nodes(planner_input, final_stage, None)
        if is_worth_joining_on_nodes(joining, plan):
            return joining
    return plan
