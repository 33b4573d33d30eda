"""Decides which tables a recursion fetches in rounds, and by which of their columns."""

from collections.abc import Iterator
from dataclasses import replace

from quorlite.query.analysis.expressions import ColumnRef
from quorlite.query.analysis.recursion import Match, Recursion
from quorlite.query.analysis.scope import TableReference
from quorlite.query.planner.costs import COPY_ROW, ROUND
from quorlite.query.planner.inputs import PlannerInput
from quorlite.query.planner.join_order import leads_an_index
from quorlite.query.planner.plan import FollowedTable, KeySource, RecursionPlan, Step

_ANY_TYPE = (int, float, str, bytes)


def recursion_plans_of(planner_input: PlannerInput, forced: bool) -> list[RecursionPlan]:
    """Plan each recursion that is worth following in rounds, or if `forced`, each that can be."""
    recursion_plans: list[RecursionPlan] = []
    for recursion in planner_input.shape.recursions:
        followed = _followed_tables(
            without_followed_tables(planner_input, recursion_plans), recursion
        )
        recurses = any(each.reference.number in recursion.references for each in followed)
        if recurses and (
            forced or any(whole_cost(planner_input, f.reference) > ROUND for f in followed)
        ):
            recursion_plans.append(
                RecursionPlan(recursion, followed, forced, _summary(recursion, followed))
            )
    return recursion_plans


def without_followed_tables(
    planner_input: PlannerInput, recursion_plans: list[RecursionPlan]
) -> PlannerInput:
    """Return the input without the tables that recursions fetch. The rest are fetched first."""
    taken = {followed.reference for each in recursion_plans for followed in each.followed}
    return replace(
        planner_input,
        references=[reference for reference in planner_input.references if reference not in taken],
    )


def whole_cost(planner_input: PlannerInput, reference: TableReference, fetched: int = 0) -> float:
    """Estimate the cost of fetching all of a reference's rows but the `fetched` ones."""
    width = planner_input.row_width(reference, planner_input.slots[reference.number])
    return max(planner_input.rows(reference) - fetched, 0) * (COPY_ROW + width)


def _followed_tables(planner_input: PlannerInput, recursion: Recursion) -> list[FollowedTable]:
    """Choose the tables to follow, from the recursion outwards.

    Each is reached by the join that is the quickest to look up.
    """
    free = (
        {reference.number for reference in planner_input.references}
        - planner_input.opaque
        - planner_input.keyed.keys()
    )
    # A statement that reads its own changes can reach rows that no replica's rows lead to.
    if not planner_input.changing.isdisjoint(recursion.references):
        return []
    free -= planner_input.changing
    hops: dict[int, int] = {}
    found: list[FollowedTable] = []

    def candidates() -> Iterator[tuple[list[KeySource], int]]:
        for join in recursion.joins:
            key_sources = [
                key_source
                for match in join
                if (key_source := _key_source(planner_input, recursion, match))
            ]
            if len(key_sources) == len(join):
                yield key_sources, 0
        for edge in planner_input.edges:
            if edge.source.reference in hops:
                indexed = _is_indexed(planner_input, edge.target, edge.collation)
                key_source = KeySource(
                    target=edge.target,
                    collation=edge.collation,
                    indexed=indexed,
                    origins=frozenset([edge.source]),
                    kinds=_ANY_TYPE,
                )
                yield [key_source], hops[edge.source.reference] + 1

    def merit(candidate: tuple[list[KeySource], int]) -> tuple[bool, bool]:
        key_sources, _ = candidate
        # A column that every step only copies says little about which rows come next.
        moving = (f.origins or (f.column and f.column.computed) for f in key_sources)
        return all(moving), all(key_source.indexed for key_source in key_sources)

    while remaining := [c for c in candidates() if c[0][0].target.reference in free]:
        key_sources, distance = max(remaining, key=merit)
        reference = planner_input.reference_of(key_sources[0].target)
        free.remove(reference.number)
        hops[reference.number] = distance
        found.append(
            FollowedTable(
                reference=reference,
                key_sources=key_sources,
                hops=distance,
                step=_step(planner_input, recursion, reference, key_sources),
            )
        )
    return found


def _key_source(
    planner_input: PlannerInput, recursion: Recursion, match: Match
) -> KeySource | None:
    """Return how a recursion's column gives keys for a stored one, or None if it cannot.

    SQLite compares by an affinity and a collation that it infers for the recursion's column. Its
    rules for that differ between versions, so a key is trusted only if neither could matter.
    """
    place, target = match
    column, stored = recursion.columns[place], planner_input.shape.field_of(target)
    like = [planner_input.shape.field_of(other) for other in column.typed_like or ()]
    alike = column.typed_like is not None and all(
        _family(other.affinity) == _family(stored.affinity)
        and other.collation in ("BINARY", stored.collation)
        for other in like
    )
    kinds: tuple[type, ...]
    if alike:
        kinds = (str, bytes) if stored.affinity == "TEXT" else _ANY_TYPE
    elif stored.affinity in ("TEXT", "BLOB"):
        return None
    else:
        kinds = (int,)
    return KeySource(
        target=target,
        collation=stored.collation,
        indexed=_is_indexed(planner_input, target, stored.collation),
        origins=frozenset(column.origins),
        kinds=kinds,
        place=place,
        column=column,
        may_round=not alike or stored.affinity == "REAL",
    )


def _family(affinity: str) -> str:
    return "INTEGER" if affinity == "NUMERIC" else affinity


def _is_indexed(planner_input: PlannerInput, column: ColumnRef, collation: str) -> bool:
    return leads_an_index(planner_input.reference_of(column), column.slot, collation)


def _step(
    planner_input: PlannerInput,
    recursion: Recursion,
    reference: TableReference,
    key_sources: list[KeySource],
) -> Step:
    """Return the step that EXPLAIN shows for a followed table. It estimates the whole table."""

    def test(key_source: KeySource) -> str:
        target = planner_input.named(key_source.target)
        if key_source.column:
            return f"{target} is among {recursion.name}.{key_source.column.name}"
        return f"{target} is among {planner_input.named(min(key_source.origins))}"

    slots, rows = planner_input.slots[reference.number], planner_input.rows(reference)
    title = f"fetch {planner_input.described(reference)} if {' or '.join(map(test, key_sources))}"
    step = Step(title, "", planner_input.sites.reads(reference, slots), estimated_rows=rows)
    step.estimated_bytes = planner_input.sites.delivery_bytes(
        planner_input.sites.shares(reference), rows * planner_input.row_width(reference, slots)
    )
    return step


def _summary(recursion: Recursion, followed: list[FollowedTable]) -> Step:
    """Return the step that EXPLAIN shows for a whole recursion."""
    steps = [each.step for each in followed]
    return Step(
        title=f"semijoin in rounds: follow {recursion.name}, to at most the whole tables",
        sql="",
        reads=dict.fromkeys(sorted({site for step in steps for site in step.reads}), ()),
        inputs=steps,
        estimated_rows=sum(step.estimated_rows for step in steps),
        estimated_bytes=sum(step.estimated_bytes for step in steps),
    )
