"""Builds fetching plans, which cut each table down where it is and send the coordinator the rest.

The user's own statement then runs on those rows. Semijoins are tried from the smallest set of keys
upwards, wherever they would drop rows. Each is then taken out again if the plan is cheaper without
it. One that saves nothing by itself thus stays when it makes a later one pay.
"""

from collections import defaultdict
from dataclasses import replace

from quorlite.protocol.answers.plan import Strategy
from quorlite.protocol.fragments import Form
from quorlite.query.analysis.expressions import ColumnRef
from quorlite.query.analysis.scope import TableReference
from quorlite.query.analysis.shape import JoinEdge
from quorlite.query.planner.bloom import BLOOM_FALSE_POSITIVES
from quorlite.query.planner.inputs import PlannerInput
from quorlite.query.planner.plan import Delivery, Plan, Step, add_step, where
from quorlite.query.planner.semijoin_estimate import Reduction, ReductionEstimate, limit_rows

# A table with fewer rows costs less to fetch than a semijoin's messages do.
REDUCIBLE_ROWS = 32
# A semijoin is a candidate if it keeps less than this share of its target's rows.
WORTH_TRYING = 0.9
BLOOM_FROM_KEYS = 1000
# This bounds the planning of a statement with very many joins, and SQLite's work at each step.
MOST_REDUCTIONS = 64


def _cost(planner_input: PlannerInput, reductions: list[Reduction]) -> float:
    return sum(ReductionEstimate(planner_input, reductions).totals())


def _candidates(planner_input: PlannerInput, bits_per_key: int) -> list[Reduction]:
    """Return every reduction that would drop rows, those with the fewest keys first."""
    references = planner_input.shape.references
    edges = [
        edge
        for edge in planner_input.edges
        if planner_input.rows(references[edge.target.reference]) > REDUCIBLE_ROWS
    ]
    estimate = ReductionEstimate(planner_input, [])
    chosen: list[Reduction] = []
    while len(chosen) < MOST_REDUCTIONS:
        useful = [edge for edge in edges if estimate.would_keep(edge) < WORTH_TRYING]
        if not useful:
            break
        edge = min(useful, key=estimate.keys)
        edges.remove(edge)
        chosen.append(Reduction(edge, bits_per_key))
        estimate.make(chosen[-1])
    return chosen


def _improved(
    planner_input: PlannerInput, chosen: list[Reduction], strategy: Strategy | None
) -> list[Reduction]:
    """Drop each reduction, or give it a Bloom filter, if that makes the plan cheaper."""
    best = _cost(planner_input, chosen) if chosen else 0
    sent = ReductionEstimate(planner_input, chosen).sent
    for place in reversed(range(len(chosen))):
        variants: list[list[Reduction]] = [[]]
        if strategy == "bloom" or (strategy is None and sent[place][0] >= BLOOM_FROM_KEYS):
            variants += [[replace(chosen[place], bits_per_key=b)] for b in BLOOM_FALSE_POSITIVES]
        before, after = chosen[:place], chosen[place + 1 :]
        for variant in variants:
            if (cost := _cost(planner_input, before + variant + after)) < best:
                best, chosen = cost, before + variant + after
    return chosen


def _with_forced(
    planner_input: PlannerInput, chosen: list[Reduction], bits_per_key: int
) -> list[Reduction]:
    """Add a reduction for each joined pair that has none, in the direction with fewer keys."""
    pairs = {frozenset((r.edge.source.reference, r.edge.target.reference)) for r in chosen}
    for edge in sorted(planner_input.edges, key=ReductionEstimate(planner_input, chosen).keys):
        pair = frozenset((edge.source.reference, edge.target.reference))
        if pair not in pairs and len(chosen) < MOST_REDUCTIONS:
            pairs.add(pair)
            chosen = [*chosen, Reduction(edge, bits_per_key)]
    return chosen


def plan_semijoins(planner_input: PlannerInput, strategy: Strategy | None) -> Plan:
    """Build a fetching plan by `semijoin`, `bloom` or `ship`, or with None by the best mix."""
    chosen: list[Reduction] = []
    if strategy != "ship":
        bits_per_key = 12 if strategy == "bloom" else 0
        chosen = _improved(planner_input, _candidates(planner_input, bits_per_key), strategy)
        if strategy:
            chosen = _with_forced(planner_input, chosen, bits_per_key)
    return _PlanBuilder(planner_input).build(chosen, strategy)


def key_step(planner_input: PlannerInput, edge: JoinEdge, keys: float, moved: float) -> Step:
    """Return the step that sends the distinct keys of an edge's source, with these estimates."""
    return _PlanBuilder(planner_input).keys(Reduction(edge), keys, moved)


class _PlanBuilder:
    """Turns a list of reductions into steps and their SQL."""

    def __init__(self, planner_input: PlannerInput) -> None:
        self._input = planner_input
        self._steps: list[Step] = []
        self._keys: dict[tuple[str, int], tuple[Step, str]] = {}
        # Each reference is tested against these earlier steps, by these columns and conditions.
        self._tests: defaultdict[int, list[tuple[Step, ColumnRef, str]]] = defaultdict(list)

    def build(self, reductions: list[Reduction], strategy: Strategy | None) -> Plan:
        planner_input = self._input
        estimate = ReductionEstimate(planner_input, reductions)
        for reduction, sent in zip(reductions, estimate.sent, strict=True):
            self._add_keys(reduction, *sent)
        deliveries = [
            self._delivery(reference, *estimate.delivered(reference))
            for reference in planner_input.references
        ]
        strategies = self._strategies(reductions, strategy)
        moved, work = estimate.totals()
        return Plan(deliveries, strategies, bytes=moved, work=work, steps=self._steps)

    def _strategies(self, reductions: list[Reduction], forced: Strategy | None) -> list[Strategy]:
        """Return the strategies that the plan reports. One that stays on this node is `local`."""
        planner_input = self._input
        if len(planner_input.references) < 2:
            return []
        if not forced and all(
            site == planner_input.sites.here for s in self._steps for site in s.reads
        ):
            return ["local"]
        used: list[Strategy] = ["bloom" if r.bits_per_key else "semijoin" for r in reductions]
        joined = {column.reference for r in reductions for column in (r.edge.source, r.edge.target)}
        if len(joined) < len(planner_input.references):
            used.append("ship")
        return list(dict.fromkeys(used))

    def _step(
        self, reference: TableReference, title: str, results: list[str], slots: set[int], *more: str
    ) -> Step:
        """Return a step that scans a reference with its filters and its semijoins so far."""
        planner_input, tests = self._input, self._tests[reference.number]
        conditions = [*planner_input.filters(reference), *(test for _, _, test in tests), *more]
        slots = (
            slots | planner_input.filter_slots(reference) | {column.slot for _, column, _ in tests}
        )
        sql = f"SELECT {', '.join(results)} FROM u{reference.number}{where(conditions)}"
        return Step(
            title, sql, planner_input.sites.reads(reference, slots), [step for step, _, _ in tests]
        )

    def keys(self, reduction: Reduction, keys: float, moved: float) -> Step:
        """Return the step that sends a reduction's keys, or a Bloom filter of them."""
        planner_input, edge = self._input, reduction.edge
        reference, source, target = (
            planner_input.reference_of(edge.source),
            edge.source,
            edge.target,
        )
        strategy = "bloom" if reduction.bits_per_key else "semijoin"
        title = (
            f"{strategy}: keep {planner_input.named(target)} "
            f"if among {planner_input.named(source)} of {planner_input.described(reference)}"
        )
        # To save a sort, SQLite would scan the column's index, and fetch rows it then drops.
        column = (
            f"+{source}"
            if planner_input.filters(reference) or self._tests[reference.number]
            else str(source)
        )
        step = self._step(reference, title, [str(source)], {source.slot}, f"{column} NOTNULL")
        key = f"{column} COLLATE {edge.collation}"
        step.sql += f" GROUP BY {key} ORDER BY {key}"
        step.form = Form.BLOOM if reduction.bits_per_key else Form.KEYS
        step.collation, step.bits_per_key = edge.collation, reduction.bits_per_key
        step.estimated_rows, step.estimated_bytes = keys, moved
        return step

    def _add_keys(self, reduction: Reduction, keys: float, moved: float) -> None:
        """Add a reduction's step to the plan, and make later scans of its target test the keys."""
        edge, target = reduction.edge, reduction.edge.target
        step = self.keys(reduction, keys, moved)
        # Two references can be cut down by the same keys.
        same = (step.sql, step.bits_per_key)
        if same not in self._keys:
            self._keys[same] = step, add_step(self._steps, step)
        step, name = self._keys[same]
        if reduction.bits_per_key:
            test = f"{name}({target}, '{edge.collation}')"
        else:
            test = f"{target} COLLATE {edge.collation} IN {name}"
        self._tests[target.reference].append((step, target, test))

    def _delivery(self, reference: TableReference, rows: float, moved: float) -> Delivery:
        """Add the step that sends the coordinator what is left of a reference."""
        planner_input, slots = self._input, self._input.slots[reference.number]
        relation, first = reference.relation, limit_rows(planner_input, reference)
        results = [str(ColumnRef(reference.number, slot)) for slot in slots]
        # With a limit, ORDER BY may name any column.
        readable = set(slots if first is None else relation.slots)
        step = self._step(
            reference, f"fetch {planner_input.described(reference)}", results, readable
        )
        if reference.limit and first is not None:
            # Ties go as in SQLite's own scan of the table.
            rowid = relation.rowid_slot
            identity = [part.slot for part in relation.key] if rowid is None else [rowid]
            order = [
                reference.limit.order,
                *(str(ColumnRef(reference.number, slot)) for slot in identity),
            ]
            step.sql += f" ORDER BY {', '.join(filter(None, order))} LIMIT {first}"
            step.title += f", the first {first:,} on each node"
        step.estimated_rows, step.estimated_bytes = rows, moved
        add_step(self._steps, step)
        return Delivery(step, reference, slots)
