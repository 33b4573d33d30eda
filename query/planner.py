"""Choosing between the two kinds of plan, and saying which statistics the choice needs."""

from typing import get_args

from quorlite.protocol.operations import Strategy
from quorlite.query.expressions import ColumnRef
from quorlite.query.finishing import Finishing
from quorlite.query.joining import joining_plan
from quorlite.query.plan import COPY_ROW, START_STEP, Plan
from quorlite.query.problem import Problem
from quorlite.query.reductions import REDUCIBLE_ROWS, reducing_plan
from quorlite.query.walks import rest_of, walks_of

STRATEGIES: tuple[Strategy, ...] = get_args(Strategy)
_REDUCING = ("semijoin", "bloom", "ship")
# Running the user's own statement keeps SQLite's order of rows, and with it the last digit of a
# sum of reals. A plan that gives those up must be clearly cheaper.
JOINING_HANDICAP = 1.25
JOINING_HANDICAP_BYTES = 1000


def can_join(problem: Problem, finishing: Finishing | None) -> bool:
    whole = len(problem.uses) == len(problem.shape.uses) and not problem.unsettled | problem.opaque
    return bool(finishing and whole and (len(problem.uses) > 1 or finishing.grouped))


def has_choices(problem: Problem, finishing: Finishing | None) -> bool:
    return bool(problem.links or problem.shape.recursions) or can_join(problem, finishing)


def is_small(problem: Problem) -> bool:
    return all(problem.table_rows(use) <= REDUCIBLE_ROWS for use in problem.uses)


def columns_to_measure(
    problem: Problem, finishing: Finishing | None
) -> list[tuple[ColumnRef, str]]:
    links = rest_of(problem, walks_of(problem, insisted=False)).links
    wanted = [(c, link.collation) for link in links for c in (link.source, link.target)]
    if finishing and finishing.grouped and can_join(problem, finishing):
        wanted += [(column, "BINARY") for column in finishing.carried]
    return wanted


def _fetching_plan(problem: Problem, strategy: Strategy | None) -> Plan:
    """Rounds for the tables that recursions lead to, and reductions for the rest."""
    walks = walks_of(problem, bool(strategy)) if strategy in (None, "semijoin") else []
    if not walks:
        return reducing_plan(problem, strategy)
    plan = reducing_plan(rest_of(problem, walks), strategy)
    plan.walks = walks
    plan.strategies = ["semijoin", *(s for s in plan.strategies if s not in ("semijoin", "local"))]
    for followed in (followed for walk in walks for followed in walk.followed):
        plan.bytes += followed.step.estimated_bytes
        plan.work += START_STEP + COPY_ROW * followed.step.estimated_rows
    return plan


def forced_plan(problem: Problem, finishing: Finishing | None, strategy: Strategy) -> Plan | None:
    """None if the strategy cannot be used for any of the statement's joins."""
    if strategy in _REDUCING:
        plan = _fetching_plan(problem, strategy)
    elif finishing and can_join(problem, finishing):
        plan = joining_plan(problem, finishing, strategy)
    else:
        return None
    # With one table, `local` is to aggregate where the rows are.
    always = strategy == "ship" or (strategy == "local" and len(problem.uses) == 1)
    return plan if always or strategy in plan.strategies else None


def choose(problem: Problem, finishing: Finishing | None, strategy: Strategy | None) -> Plan:
    if strategy and (plan := forced_plan(problem, finishing, strategy)):
        return plan
    plan = _fetching_plan(problem, None)
    if finishing and can_join(problem, finishing) and not is_small(problem):
        joining = joining_plan(problem, finishing, None)
        if joining.cost * JOINING_HANDICAP + JOINING_HANDICAP_BYTES < plan.cost:
            return joining
    return plan
