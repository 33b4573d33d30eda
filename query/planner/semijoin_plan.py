"""Plans that cut each table down where it lives and run the user's statement on what is left.

Semijoins are tried from the smallest set of keys upwards, wherever they would drop rows. Each is
then taken out again if the plan is cheaper without it. One that saves nothing by itself thus
stays when it makes a later one pay.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from math import log2, prod

from quorlite.protocol.answers.plan import Strategy
from quorlite.protocol.fragments import Form
from quorlite.query.analysis.expressions import ColumnRef
from quorlite.query.analysis.scope import TableReference
from quorlite.query.analysis.shape import JoinEdge
from quorlite.query.planner.chunks import BLOOM_FALSE_POSITIVES
from quorlite.query.planner.inputs import PlannerInput
from quorlite.query.planner.join_order import FETCH, SEEK, leads_an_index
from quorlite.query.planner.plan import (
    COPY_ROW,
    HASH_ROW,
    REREAD_ROW,
    SCAN_ROW,
    START_STEP,
    Delivery,
    Plan,
    Step,
    numbered,
    where,
)
from quorlite.query.planner.streams import Stream

# A table with fewer rows costs less to fetch than a semijoin's messages do.
REDUCIBLE_ROWS = 32
WORTH_TRYING = 0.9
BLOOM_FROM_KEYS = 1000
# Bounds the planning of a statement with very many joins, and SQLite's work at each step.
MOST_REDUCTIONS = 64


@dataclass(frozen=True)
class Reduction:
    link: JoinEdge
    # The size of its Bloom filter. With 0, the keys themselves are sent.
    bits_per_key: int = 0


class _Estimate:
    """The rows that are left, and the cost so far, as reductions are made in turn."""

    def __init__(self, planner_input: PlannerInput, reductions: list[Reduction]) -> None:
        self._input = planner_input
        self._kept: defaultdict[int, dict[JoinEdge, float]] = defaultdict(dict)
        self.bytes = self.work = 0.0
        # The keys and the bytes that each reduction sends.
        self.sent: list[tuple[float, float]] = []
        for reduction in reductions:
            self.make(reduction)

    def rows(self, reference: TableReference) -> float:
        return self._input.rows(reference) * prod(self._kept[reference.number].values())

    def key_share(self, link: JoinEdge, but_for: JoinEdge | None = None) -> float:
        """The share of the source column's distinct values that are still there."""
        planner_input, source = self._input, link.source
        reference, known = (
            planner_input.shape.references[source.reference],
            planner_input.column(source, link.collation),
        )
        total = planner_input.table_rows(reference)
        if not (known and known.distinct and total):
            return 1
        by_value, by_row = 1.0, min(1, planner_input.rows(reference) / total)
        for earlier, kept in self._kept[reference.number].items():
            if earlier != but_for and earlier.target == source:
                by_value *= kept
            elif earlier != but_for:
                by_row *= kept
        return float(by_value * (1 - (1 - by_row) ** max(1, total / known.distinct)))

    def keys(self, link: JoinEdge) -> float:
        known = self._input.column(link.source, link.collation)
        return known.distinct * self.key_share(link) if known else 0

    def would_keep(self, link: JoinEdge) -> float:
        source = self._input.column(link.source, link.collation)
        target = self._input.column(link.target, link.collation)
        if not (source and target):
            return 1
        # The same join in the other direction dropped only values that the target lacks.
        reverse = JoinEdge(link.target, link.source, link.collation)
        return target.rows_found_in(source) * self.key_share(link, but_for=reverse)

    def make(self, reduction: Reduction) -> None:
        planner_input, link = self._input, reduction.link
        source, target = (
            planner_input.shape.references[link.source.reference],
            planner_input.shape.references[link.target.reference],
        )
        known, kept = planner_input.column(link.source, link.collation), self.would_keep(link)
        keys = min(self.keys(link) * (known.copies if known else 1), self.rows(source))
        if reduction.bits_per_key:
            size = keys * reduction.bits_per_key / 8
            filters = len(planner_input.sites.of(source))
            kept += (1 - kept) * min(1, filters * BLOOM_FALSE_POSITIVES[reduction.bits_per_key])
            self.work += HASH_ROW * planner_input.rows(target)
        else:
            # The gaps between the keys widen as they are thinned out.
            share = max(self.key_share(link), 1e-9)
            thinning = min(1 - share, 0.25) + log2(1 / share) / 8
            size = keys * ((known.packed_bytes_per_key if known else 1) + thinning)
        moved = planner_input.sites.broadcast_bytes(
            planner_input.sites.shares(source), size, planner_input.sites.of(target)
        )
        self.bytes += moved
        self.work += START_STEP + REREAD_ROW * self._rows_read(source) + SCAN_ROW * keys
        self.sent.append((keys, moved))
        self._kept[target.number][link] = kept

    def _rows_read(self, reference: TableReference) -> float:
        """A scan reads them all. An index finds those that an earlier semijoin keeps."""
        if reference.number in self._input.keyed:
            return self._input.rows(reference)
        searches = [
            (SEEK + FETCH) * kept
            for link, kept in self._kept[reference.number].items()
            if leads_an_index(reference, link.target.slot, link.collation)
        ]
        return self._input.table_rows(reference) * min([1.0, *searches])

    def delivered(self, reference: TableReference) -> tuple[float, float]:
        """The rows of a use that reach the coordinator, and the bytes that cross."""
        planner_input, shares = self._input, self._input.sites.shares(reference)
        rows, first = self.rows(reference), _first_rows(planner_input, reference)
        if first is not None:
            rows = min(rows, first * len(shares))
        size = rows * planner_input.row_width(reference, planner_input.slots[reference.number])
        return rows, planner_input.sites.delivery_bytes(shares, size)

    def totals(self) -> tuple[float, float]:
        delivered = [self.delivered(reference) for reference in self._input.references]
        return (
            self.bytes + sum(moved for _, moved in delivered),
            self.work + sum(START_STEP + COPY_ROW * rows for rows, _ in delivered),
        )


def _first_rows(planner_input: PlannerInput, reference: TableReference) -> int | None:
    unknown = (
        reference.number in planner_input.unsettled or reference.number in planner_input.opaque
    )
    return None if unknown else planner_input.first_rows(reference.limit)


def _cost(planner_input: PlannerInput, reductions: list[Reduction]) -> float:
    return sum(_Estimate(planner_input, reductions).totals())


def _candidates(planner_input: PlannerInput, bits_per_key: int) -> list[Reduction]:
    references = planner_input.shape.references
    links = [
        link
        for link in planner_input.links
        if planner_input.rows(references[link.target.reference]) > REDUCIBLE_ROWS
    ]
    estimate = _Estimate(planner_input, [])
    chosen: list[Reduction] = []
    while len(chosen) < MOST_REDUCTIONS:
        useful = [link for link in links if estimate.would_keep(link) < WORTH_TRYING]
        if not useful:
            break
        link = min(useful, key=estimate.keys)
        links.remove(link)
        chosen.append(Reduction(link, bits_per_key))
        estimate.make(chosen[-1])
    return chosen


def _improved(
    planner_input: PlannerInput, chosen: list[Reduction], strategy: Strategy | None
) -> list[Reduction]:
    best = _cost(planner_input, chosen) if chosen else 0
    sent = _Estimate(planner_input, chosen).sent
    for place in reversed(range(len(chosen))):
        variants: list[list[Reduction]] = [[]]
        if strategy == "bloom" or (strategy is None and sent[place][0] >= BLOOM_FROM_KEYS):
            variants += [[replace(chosen[place], bits_per_key=b)] for b in BLOOM_FALSE_POSITIVES]
        before, after = chosen[:place], chosen[place + 1 :]
        for variant in variants:
            if (cost := _cost(planner_input, before + variant + after)) < best:
                best, chosen = cost, before + variant + after
    return chosen


def _forced(
    planner_input: PlannerInput, chosen: list[Reduction], bits_per_key: int
) -> list[Reduction]:
    """Add a reduction for each pair of uses that has none, in the direction with fewer keys."""
    pairs = {frozenset((r.link.source.reference, r.link.target.reference)) for r in chosen}
    for link in sorted(planner_input.links, key=_Estimate(planner_input, chosen).keys):
        pair = frozenset((link.source.reference, link.target.reference))
        if pair not in pairs and len(chosen) < MOST_REDUCTIONS:
            pairs.add(pair)
            chosen = [*chosen, Reduction(link, bits_per_key)]
    return chosen


def reducing_plan(planner_input: PlannerInput, strategy: Strategy | None) -> Plan:
    """`strategy` is semijoin, bloom or ship; or None, for the best mix of them."""
    chosen: list[Reduction] = []
    if strategy != "ship":
        bits_per_key = 12 if strategy == "bloom" else 0
        chosen = _improved(planner_input, _candidates(planner_input, bits_per_key), strategy)
        if strategy:
            chosen = _forced(planner_input, chosen, bits_per_key)
    return _Builder(planner_input).build(chosen, strategy)


@dataclass(frozen=True)
class Semijoin:
    """One reduction by itself, for a plan of the other kind."""

    link: JoinEdge
    kept: float
    keys: float
    bytes: float
    work: float
    # The node that gathers the rows so far, if those give the keys and not the source's table.
    gathered_on: str | None = None


def semijoins_of(planner_input: PlannerInput, reference: TableReference) -> Iterator[Semijoin]:
    """From each filtered use whose column is linked to one of this use's, through any others."""
    links = planner_input.links
    reached = [link for link in links if link.target.reference == reference.number]
    for link in reached:
        for earlier in links:
            chained = JoinEdge(earlier.source, link.target, link.collation)
            meets = (earlier.target, earlier.collation) == (link.source, link.collation)
            if meets and chained.source.reference != reference.number and chained not in reached:
                reached.append(chained)
        if planner_input.filters(planner_input.shape.references[link.source.reference]):
            estimate = _Estimate(planner_input, [])
            kept = estimate.would_keep(link)
            estimate.make(Reduction(link))
            yield Semijoin(link, kept, *estimate.sent[0], estimate.work)


def gathering_semijoins(
    planner_input: PlannerInput,
    stream: Stream,
    size: float,
    links: list[JoinEdge],
    receivers: Collection[str],
) -> Iterator[Semijoin]:
    """From a stream's own rows, of `size` bytes, which every condition so far has thinned out.

    The rows are sent whole, and the plan goes on from them. To work them out again might give
    others: a sum of reals depends on the order of its terms.
    """
    sites = planner_input.sites
    site = sites.here if sites.here in stream.shares else next(iter(stream.shares))
    receivers = dict.fromkeys([*receivers, site])
    moved = sites.broadcast_bytes(stream.shares, size, receivers)
    work = COPY_ROW * stream.rows * len(receivers)
    for link in links:
        source, target = (
            planner_input.column(c, link.collation) for c in (link.source, link.target)
        )
        if source and target:
            keys = min(stream.rows, source.distinct)
            kept = target.rows_found_in(source) * keys / max(source.distinct, 1)
            yield Semijoin(link, kept, keys, moved, work, site)


def keys_step(planner_input: PlannerInput, semijoin: Semijoin) -> Step:
    return _Builder(planner_input).keys(Reduction(semijoin.link), semijoin.keys, semijoin.bytes)


class _Builder:
    def __init__(self, planner_input: PlannerInput) -> None:
        self._input = planner_input
        self._steps: list[Step] = []
        self._keys: dict[tuple[str, int], tuple[Step, str]] = {}
        # For each use, the earlier steps that it is tested against, and the tests.
        self._tests: defaultdict[int, list[tuple[Step, ColumnRef, str]]] = defaultdict(list)

    def build(self, reductions: list[Reduction], strategy: Strategy | None) -> Plan:
        planner_input = self._input
        estimate = _Estimate(planner_input, reductions)
        for reduction, sent in zip(reductions, estimate.sent, strict=True):
            self._add_keys(reduction, *sent)
        deliveries = [
            self._delivery(reference, *estimate.delivered(reference))
            for reference in planner_input.references
        ]
        strategies = self._strategies(reductions, strategy)
        return Plan(deliveries, strategies, *estimate.totals(), steps=self._steps)

    def _strategies(self, reductions: list[Reduction], forced: Strategy | None) -> list[Strategy]:
        planner_input = self._input
        if len(planner_input.references) < 2:
            return []
        if not forced and all(
            site == planner_input.sites.here for s in self._steps for site in s.reads
        ):
            return ["local"]
        used: list[Strategy] = ["bloom" if r.bits_per_key else "semijoin" for r in reductions]
        linked = {column.reference for r in reductions for column in (r.link.source, r.link.target)}
        if len(linked) < len(planner_input.references):
            used.append("ship")
        return list(dict.fromkeys(used))

    def _step(
        self, reference: TableReference, title: str, results: list[str], slots: set[int], *more: str
    ) -> Step:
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
        planner_input, link = self._input, reduction.link
        reference, source, target = (
            planner_input.shape.references[link.source.reference],
            link.source,
            link.target,
        )
        strategy = "bloom" if reduction.bits_per_key else "semijoin"
        title = (
            f"{strategy}: keep {planner_input.named(target)} "
            f"if among {planner_input.named(source)} of {planner_input.described(reference)}"
        )
        # To save a sort, SQLite would walk the column's index, and fetch rows it then drops.
        column = (
            f"+{source}"
            if planner_input.filters(reference) or self._tests[reference.number]
            else str(source)
        )
        step = self._step(reference, title, [str(source)], {source.slot}, f"{column} NOTNULL")
        key = f"{column} COLLATE {link.collation}"
        step.sql += f" GROUP BY {key} ORDER BY {key}"
        step.form = Form.BLOOM if reduction.bits_per_key else Form.KEYS
        step.collation, step.bits_per_key = link.collation, reduction.bits_per_key
        step.estimated_rows, step.estimated_bytes = keys, moved
        return step

    def _add_keys(self, reduction: Reduction, keys: float, moved: float) -> None:
        link, target = reduction.link, reduction.link.target
        step = self.keys(reduction, keys, moved)
        # Two uses can be cut down by the same keys.
        same = (step.sql, step.bits_per_key)
        if same not in self._keys:
            self._keys[same] = step, numbered(self._steps, step)
        step, name = self._keys[same]
        if reduction.bits_per_key:
            test = f"{name}({target}, '{link.collation}')"
        else:
            test = f"{target} COLLATE {link.collation} IN {name}"
        self._tests[target.reference].append((step, target, test))

    def _delivery(self, reference: TableReference, rows: float, moved: float) -> Delivery:
        planner_input, slots = self._input, self._input.slots[reference.number]
        relation, first = reference.relation, _first_rows(planner_input, reference)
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
        numbered(self._steps, step)
        return Delivery(step, reference, slots)
