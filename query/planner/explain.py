"""Builds the answer to an EXPLAIN: the plan as data, and the same drawn as a tree of text."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from quorlite.protocol.answers.plan import (
    PlanCost,
    PlanEstimate,
    PlanMeasurement,
    PlanRounds,
    PlanStep,
    QueryPlan,
    RejectedPlan,
    Strategy,
)
from quorlite.protocol.fragments import Form
from quorlite.query.planner.plan import Plan, RecursionRound, Step
from quorlite.query.planner.rejections import COSTS_MORE, DOES_NOT_APPLY
from quorlite.query.scratch.results import Work

# A tree is a line, and the trees under it.
Tree = tuple[str, list["Tree"]]

# Any further rounds of a recursion are added up.
ROUNDS_SHOWN = 10
_STRATEGY_OF_FORM: dict[Form, Strategy] = {Form.KEYS: "semijoin", Form.BLOOM: "bloom"}


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:,.1f} {unit}"
    return f"{count:,.0f} B"


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if round(count) == 1 else 's'}"


@dataclass(frozen=True)
class Choice:
    """Holds how a statement gets its rows, which is by a plan, by key or by searching indexes."""

    plan: Plan | None = None
    rejected: list[RejectedPlan] = field(default_factory=list)
    # These are the titles of the reads by key, or of the searches if it is `searched`.
    gets: list[str] = field(default_factory=list)
    searched: bool = False
    # This says why indexes are not searched, if they might have been.
    unsearched: str = ""
    work: Work | None = None


def described(choice: Choice, node: str, actual: PlanMeasurement | None) -> QueryPlan:
    """Give the choice as data. `actual` is the whole statement's, if it has been run."""
    plan = choice.plan
    steps = [
        PlanStep(title=title, nodes=[], inputs=[], estimated=None, actual=None, rounds=[])
        for title in choice.gets
    ]
    inputs = list(range(len(steps)))
    places: dict[Step, int] = {}

    def place_of(step: Step, rounds: list[RecursionRound]) -> int:
        if step not in places:
            sources = [place_of(source, []) for source in step.inputs]
            places[step] = len(steps)
            steps.append(_described_step(step, sources, rounds, analyzed=actual is not None))
        return places[step]

    if plan:
        inputs += [place_of(delivery.step, []) for delivery in plan.deliveries]
        inputs += [place_of(each.step, each.rounds) for each in plan.recursion_plans]
    # The planner calls a plan `local` if it stays on one node, whatever its steps do there.
    reducing = [_STRATEGY_OF_FORM[step.form] for step in places if step.form in _STRATEGY_OF_FORM]
    return QueryPlan(
        title=f"SQLite {'finishes' if plan and plan.final_sql else 'runs'} the statement",
        node=node,
        inputs=inputs,
        steps=steps,
        strategies=list(dict.fromkeys([*plan.strategies, *reducing]))
        if plan
        else ["index"] * choice.searched,
        estimated=PlanCost(bytes_moved=plan.bytes, cost=plan.cost) if plan else None,
        actual=actual,
        rejected=choice.rejected
        + [RejectedPlan(strategy="index", estimated=None, reason=choice.unsearched)]
        * bool(choice.unsearched),
    )


def _described_step(
    step: Step, inputs: list[int], rounds: list[RecursionRound], analyzed: bool
) -> PlanStep:
    actual = PlanMeasurement(rows=step.rows, bytes_moved=step.bytes, seconds=step.seconds)
    recursive = [each for each in rounds if each.recursive]
    groups = [[each] for each in recursive[:ROUNDS_SHOWN]]
    groups += [recursive[ROUNDS_SHOWN:], rounds[len(recursive) :]]
    return PlanStep(
        title=step.title,
        nodes=list(step.reads),
        inputs=inputs,
        estimated=PlanEstimate(rows=step.estimated_rows, bytes_moved=step.estimated_bytes),
        actual=actual if analyzed else None,
        rounds=[_added_up(group) for group in groups if group],
    )


def _added_up(rounds: list[RecursionRound]) -> PlanRounds:
    return PlanRounds(
        recursive=rounds[0].recursive,
        count=len(rounds),
        keys=sum(each.keys for each in rounds),
        rows=sum(each.rows for each in rounds),
        bytes_moved=sum(each.bytes for each in rounds),
        fetched_whole=[label for each in rounds for label in each.wholes],
    )


def lines_of(plan: QueryPlan, choice: Choice) -> Iterator[str]:
    """Draw the plan as a tree, followed by the planner's verdict on each strategy."""
    root = f"{plan.title} on {plan.node}"
    if actual := plan.actual:
        moved = f"{size(actual.bytes_moved)} moved in all"
        root += f" (actual {counted(actual.rows, 'row')}, {moved}, {_time(actual)})"
    for tree in [(root, _branches(plan)), *_verdict(choice)]:
        yield from _drawn(tree)
    if work := choice.work:
        rows, rounds = counted(work.rows_read, "row"), counted(work.rounds, "round")
        yield f"read {rows} in {rounds}, and took {counted(work.locks, 'lock')}"


def _drawn(tree: Tree, first: str = "", rest: str = "") -> Iterator[str]:
    line, branches = tree
    yield first + " ".join(line.split())
    for place, branch in enumerate(branches):
        last = place == len(branches) - 1
        yield from _drawn(
            branch, rest + ("└─ " if last else "├─ "), rest + ("   " if last else "│  ")
        )


def _branches(plan: QueryPlan) -> list[Tree]:
    shown: set[int] = set()

    def tree(place: int) -> Tree:
        step = plan.steps[place]
        if place in shown:
            return f"{step.title} (as above)", []
        shown.add(place)
        if step.estimated is None:
            return step.title, []
        figures = f"estimated {_amount(step.estimated)}"
        if step.actual:
            figures += f"; actual {_amount(step.actual)}, {_time(step.actual)}"
        line = f"{step.title}, on {', '.join(step.nodes)} ({figures})"
        return line, [*map(tree, step.inputs), *_rounds(step.rounds)]

    return [tree(place) for place in plan.inputs]


def _rounds(groups: list[PlanRounds]) -> Iterator[Tree]:
    for first, group in enumerate(groups, 1):
        if not group.recursive:
            name = "joined to the result"
        elif group.count == 1:
            name = f"round {first}"
        else:
            name = f"rounds {first} to {first + group.count - 1:,}"
        asked = [counted(group.keys, "key")] if group.keys else []
        asked += [f"the rest of {label}" for label in group.fetched_whole]
        yield f"{name}: {' and '.join(asked)}, {_amount(group)}", []


def _amount(figures: PlanEstimate | PlanMeasurement | PlanRounds) -> str:
    return f"{counted(figures.rows, 'row')}, {size(figures.bytes_moved)}"


def _time(actual: PlanMeasurement) -> str:
    return f"{actual.seconds * 1000:,.1f} ms"


def _verdict(choice: Choice) -> list[Tree]:
    """Return the lines that name the chosen strategies, and price the rejected ones."""
    if (plan := choice.plan) is None:
        return []
    chosen = " + ".join(plan.strategies) or "no join"
    trees: list[Tree] = [(f"chosen: {chosen}, {_estimate(plan.bytes, plan.cost)}", [])]
    rejected = [
        _rejection(other)
        for other in choice.rejected
        # Forcing the chosen strategy on every join is worth a line only if that costs no more.
        if [other.strategy] != plan.strategies or other.reason not in (COSTS_MORE, DOES_NOT_APPLY)
    ]
    if choice.unsearched:
        rejected.append((f"index: {choice.unsearched}", []))
    return [*trees, ("rejected", rejected)] if rejected else trees


def _rejection(other: RejectedPlan) -> Tree:
    """Return a rejected plan's line, with the reason under it unless the line shows that."""
    if other.estimated is None:
        return f"{other.strategy}: does not apply", []
    line = f"{other.strategy}: {_estimate(other.estimated.bytes_moved, other.estimated.cost)}"
    return line, [] if other.reason == COSTS_MORE else [(f"because {other.reason}", [])]


def _estimate(moved: float, cost: float) -> str:
    return f"estimated {size(moved)} moved, cost {cost:,.0f}"
