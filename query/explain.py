"""A plan drawn as a tree, with the alternatives that were rejected.

The console draws a plan from these lines, so server/console/plan.js changes with their wording.
"""

from collections.abc import Iterator

from quorlite.protocol.operations import Strategy
from quorlite.query.plan import Plan, Round, Step

# A line, and the lines under it.
Tree = tuple[str, list["Tree"]]

# Any further rounds of a recursion share a line.
ROUNDS_SHOWN = 10


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:,.1f} {unit}"
    return f"{count:,.0f} B"


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if round(count) == 1 else 's'}"


def drawn(tree: Tree, first: str = "", rest: str = "") -> Iterator[str]:
    line, branches = tree
    yield first + " ".join(line.split())
    for place, branch in enumerate(branches):
        last = place == len(branches) - 1
        yield from drawn(
            branch, rest + ("└─ " if last else "├─ "), rest + ("   " if last else "│  ")
        )


def branches_of(plan: Plan, analyzed: bool) -> list[Tree]:
    shown: set[Step] = set()

    def tree(step: Step) -> Tree:
        if step in shown:
            return f"{step.title} (as above)", []
        shown.add(step)
        figures = f"estimated {counted(step.estimated_rows, 'row')}, {size(step.estimated_bytes)}"
        if analyzed:
            figures += (
                f"; actual {counted(step.rows, 'row')}, {size(step.bytes)}, "
                f"{step.seconds * 1000:,.1f} ms"
            )
        line = f"{step.title}, on {', '.join(step.reads)} ({figures})"
        return line, [tree(given) for given in step.inputs]

    trees = [tree(delivery.step) for delivery in plan.deliveries]
    for walk in plan.walks:
        line, branches = tree(walk.step)
        trees.append((line, branches + [(shown, []) for shown in _rounds(walk.rounds)]))
    return trees


def _rounds(rounds: list[Round]) -> Iterator[str]:
    recursive = [each for each in rounds if each.recursive]
    for number, each in enumerate(recursive[:ROUNDS_SHOWN], 1):
        yield f"round {number}: {_totals([each])}"
    if later := recursive[ROUNDS_SHOWN:]:
        first = f"s {ROUNDS_SHOWN + 1} to" if len(later) > 1 else ""
        yield f"round{first} {len(recursive):,}: {_totals(later)}"
    if joined := rounds[len(recursive) :]:
        yield f"joined to the result: {_totals(joined)}"


def _totals(rounds: list[Round]) -> str:
    keys = sum(each.keys for each in rounds)
    asked = [counted(keys, "key")] if keys else []
    asked += [f"the rest of {label}" for each in rounds for label in each.wholes]
    rows = counted(sum(each.rows for each in rounds), "row")
    return f"{' and '.join(asked)}, {rows}, {size(sum(each.bytes for each in rounds))}"


def verdict(plan: Plan, alternatives: dict[Strategy, Plan | None]) -> list[Tree]:
    chosen = " + ".join(plan.strategies) or "no join"
    trees: list[Tree] = [(f"chosen: {chosen}, {_estimate(plan)}", [])]
    rejected: list[Tree] = [
        (f"{strategy}: {_estimate(other) if other else 'does not apply'}", [])
        for strategy, other in alternatives.items()
        if [strategy] != plan.strategies
    ]
    return [*trees, ("rejected", rejected)] if rejected else trees


def _estimate(plan: Plan) -> str:
    return f"estimated {size(plan.bytes)} moved, cost {plan.cost:,.0f}"
