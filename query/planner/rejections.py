"""Lists the plans that forcing each strategy would give, and says why each was not chosen.

The cheapest plan does not always win. Every rule in `choose`, `semijoin_plan` and `recursion_plan`
that can pass one over has its reason here.
"""

from quorlite.protocol.answers.plan import PlanCost, RejectedPlan, Strategy
from quorlite.protocol.fragments import Form
from quorlite.query.planner.choose import (
    JOINING_HANDICAP,
    JOINING_HANDICAP_BYTES,
    STRATEGIES,
    forced_plan,
    is_small,
    is_worth_joining_on_nodes,
)
from quorlite.query.planner.inputs import PlannerInput
from quorlite.query.planner.plan import Plan
from quorlite.query.planner.semijoin_plan import BLOOM_FROM_KEYS, REDUCIBLE_ROWS, WORTH_TRYING
from quorlite.query.planner.split_select import FinalStage

DOES_NOT_APPLY = "it does not apply"
COSTS_MORE = "it costs more"


def rejected_plans(
    planner_input: PlannerInput,
    final_stage: FinalStage | None,
    forced: Strategy | None,
    chosen: Plan,
) -> list[RejectedPlan]:
    """Return the other plans. Only a join also lists the strategies that do not apply."""
    plans = {each: forced_plan(planner_input, final_stage, each) for each in STRATEGIES}
    obeyed = forced if forced and plans[forced] else None
    rejected = []
    for strategy, other in plans.items():
        if other and _outline(other) != _outline(chosen):
            cost = PlanCost(bytes_moved=other.bytes, cost=other.cost)
            reason = _reason(planner_input, obeyed, chosen, other)
            rejected.append(RejectedPlan(strategy=strategy, estimated=cost, reason=reason))
        elif not other and len(planner_input.references) > 1:
            rejected.append(RejectedPlan(strategy=strategy, estimated=None, reason=DOES_NOT_APPLY))
    return rejected


def _outline(plan: Plan) -> list[tuple[str, list[str]]]:
    """Return what each step does and where, by which two plans can be told apart."""
    steps = [*plan.steps, *(each.step for each in plan.recursion_plans)]
    return [(step.title, list(step.reads)) for step in steps]


def _reason(planner_input: PlannerInput, forced: Strategy | None, chosen: Plan, other: Plan) -> str:
    # Costs are shown as whole numbers.
    if round(other.cost) > round(chosen.cost):
        return COSTS_MORE
    if forced:
        return f"the request forces {forced}"
    if len(chosen.recursion_plans) > len(other.recursion_plans):
        return "rounds are priced as if they fetched whole tables, and usually fetch far less"
    if round(other.cost) == round(chosen.cost):
        return "it costs the same"
    if other.final_sql:
        return _why_not_on_nodes(planner_input, chosen, other)
    return _why_not_fetched(planner_input, chosen, other)


def _why_not_on_nodes(planner_input: PlannerInput, chosen: Plan, other: Plan) -> str:
    """Say why a cheaper plan that joins or aggregates on the nodes was passed over."""
    if is_small(planner_input):
        return f"tables of up to {REDUCIBLE_ROWS} rows are always fetched"
    if not (chosen.final_sql or is_worth_joining_on_nodes(other, chosen)):
        needed = max(0, (chosen.cost - JOINING_HANDICAP_BYTES) / JOINING_HANDICAP)
        return f"it gives up SQLite's order of rows, so it must cost under {needed:,.0f}"
    return "each join's strategy is chosen by that join's cost alone, which missed this plan"


def _why_not_fetched(planner_input: PlannerInput, chosen: Plan, other: Plan) -> str:
    """Say why a cheaper fetching plan was passed over."""
    if len(other.recursion_plans) > len(chosen.recursion_plans):
        return "a recursion's tables are fetched whole if each costs less than one round"
    if any(s.form is Form.BLOOM and s.estimated_rows < BLOOM_FROM_KEYS for s in other.steps):
        return f"a Bloom filter is tried only for {BLOOM_FROM_KEYS:,} keys or more"
    reduced = (each.reference for each in other.deliveries if each.step.inputs)
    if any(each and planner_input.rows(each) <= REDUCIBLE_ROWS for each in reduced):
        return f"no semijoin is tried on {REDUCIBLE_ROWS} rows or fewer"
    return (
        f"semijoins are tried one at a time, and only if they drop over {1 - WORTH_TRYING:.0%} "
        "of the rows, which missed this plan"
    )
