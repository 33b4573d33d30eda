"""Plans that cut each table down where it lives and run the user's statement on what is left.

Semijoins are tried from the smallest set of keys upwards, wherever they would drop rows. Each is
then taken out again if the plan is cheaper without it. One that saves nothing by itself thus
stays when it makes a later one pay.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from math import log2, prod

from quorlite.protocol.fragments import Form
from quorlite.protocol.operations import Strategy
from quorlite.query.expressions import ColumnRef
from quorlite.query.loop_order import FETCH, SEEK, leads_an_index
from quorlite.query.packing import BLOOM_FALSE_POSITIVES
from quorlite.query.plan import (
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
from quorlite.query.problem import Problem
from quorlite.query.scope import Use
from quorlite.query.shape import Link
from quorlite.query.streams import Stream

# A table with fewer rows costs less to fetch than a semijoin's messages do.
REDUCIBLE_ROWS = 32
WORTH_TRYING = 0.9
BLOOM_FROM_KEYS = 1000
# Bounds the planning of a statement with very many joins, and SQLite's work at each step.
MOST_REDUCTIONS = 64


@dataclass(frozen=True)
class Reduction:
    link: Link
    # The size of its Bloom filter. With 0, the keys themselves are sent.
    bits_per_key: int = 0


class _Estimate:
    """The rows that are left, and the cost so far, as reductions are made in turn."""

    def __init__(self, problem: Problem, reductions: list[Reduction]) -> None:
        self._problem = problem
        self._kept: defaultdict[int, dict[Link, float]] = defaultdict(dict)
        self.bytes = self.work = 0.0
        # The keys and the bytes that each reduction sends.
        self.sent: list[tuple[float, float]] = []
        for reduction in reductions:
            self.make(reduction)

    def rows(self, use: Use) -> float:
        return self._problem.rows(use) * prod(self._kept[use.number].values())

    def key_share(self, link: Link, but_for: Link | None = None) -> float:
        """The share of the source column's distinct values that are still there."""
        problem, source = self._problem, link.source
        use, known = problem.shape.uses[source.use], problem.column(source, link.collation)
        total = problem.table_rows(use)
        if not (known and known.distinct and total):
            return 1
        by_value, by_row = 1.0, min(1, problem.rows(use) / total)
        for earlier, kept in self._kept[use.number].items():
            if earlier != but_for and earlier.target == source:
                by_value *= kept
            elif earlier != but_for:
                by_row *= kept
        return float(by_value * (1 - (1 - by_row) ** max(1, total / known.distinct)))

    def keys(self, link: Link) -> float:
        known = self._problem.column(link.source, link.collation)
        return known.distinct * self.key_share(link) if known else 0

    def would_keep(self, link: Link) -> float:
        source = self._problem.column(link.source, link.collation)
        target = self._problem.column(link.target, link.collation)
        if not (source and target):
            return 1
        # The same join in the other direction dropped only values that the target lacks.
        reverse = Link(link.target, link.source, link.collation)
        return target.rows_found_in(source) * self.key_share(link, but_for=reverse)

    def make(self, reduction: Reduction) -> None:
        problem, link = self._problem, reduction.link
        source, target = problem.shape.uses[link.source.use], problem.shape.uses[link.target.use]
        known, kept = problem.column(link.source, link.collation), self.would_keep(link)
        keys = min(self.keys(link) * (known.copies if known else 1), self.rows(source))
        if reduction.bits_per_key:
            size = keys * reduction.bits_per_key / 8
            filters = len(problem.sites.of(source))
            kept += (1 - kept) * min(1, filters * BLOOM_FALSE_POSITIVES[reduction.bits_per_key])
            self.work += HASH_ROW * problem.rows(target)
        else:
            # The gaps between the keys widen as they are thinned out.
            share = max(self.key_share(link), 1e-9)
            thinning = min(1 - share, 0.25) + log2(1 / share) / 8
            size = keys * ((known.packed_bytes_per_key if known else 1) + thinning)
        moved = problem.sites.broadcast_bytes(
            problem.sites.shares(source), size, problem.sites.of(target)
        )
        self.bytes += moved
        self.work += START_STEP + REREAD_ROW * self._rows_read(source) + SCAN_ROW * keys
        self.sent.append((keys, moved))
        self._kept[target.number][link] = kept

    def _rows_read(self, use: Use) -> float:
        """A scan reads them all. An index finds those that an earlier semijoin keeps."""
        if use.number in self._problem.keyed:
            return self._problem.rows(use)
        searches = [
            (SEEK + FETCH) * kept
            for link, kept in self._kept[use.number].items()
            if leads_an_index(use, link.target.slot, link.collation)
        ]
        return self._problem.table_rows(use) * min([1.0, *searches])

    def delivered(self, use: Use) -> tuple[float, float]:
        """The rows of a use that reach the coordinator, and the bytes that cross."""
        problem, shares = self._problem, self._problem.sites.shares(use)
        rows, first = self.rows(use), _first_rows(problem, use)
        if first is not None:
            rows = min(rows, first * len(shares))
        size = rows * problem.row_width(use, problem.slots[use.number])
        return rows, problem.sites.delivery_bytes(shares, size)

    def totals(self) -> tuple[float, float]:
        delivered = [self.delivered(use) for use in self._problem.uses]
        return (
            self.bytes + sum(moved for _, moved in delivered),
            self.work + sum(START_STEP + COPY_ROW * rows for rows, _ in delivered),
        )


def _first_rows(problem: Problem, use: Use) -> int | None:
    unknown = use.number in problem.unsettled or use.number in problem.opaque
    return None if unknown else problem.first_rows(use.limit)


def _cost(problem: Problem, reductions: list[Reduction]) -> float:
    return sum(_Estimate(problem, reductions).totals())


def _candidates(problem: Problem, bits_per_key: int) -> list[Reduction]:
    uses = problem.shape.uses
    links = [link for link in problem.links if problem.rows(uses[link.target.use]) > REDUCIBLE_ROWS]
    estimate = _Estimate(problem, [])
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
    problem: Problem, chosen: list[Reduction], strategy: Strategy | None
) -> list[Reduction]:
    best = _cost(problem, chosen) if chosen else 0
    sent = _Estimate(problem, chosen).sent
    for place in reversed(range(len(chosen))):
        variants: list[list[Reduction]] = [[]]
        if strategy == "bloom" or (strategy is None and sent[place][0] >= BLOOM_FROM_KEYS):
            variants += [[replace(chosen[place], bits_per_key=b)] for b in BLOOM_FALSE_POSITIVES]
        before, after = chosen[:place], chosen[place + 1 :]
        for variant in variants:
            if (cost := _cost(problem, before + variant + after)) < best:
                best, chosen = cost, before + variant + after
    return chosen


def _insisted(problem: Problem, chosen: list[Reduction], bits_per_key: int) -> list[Reduction]:
    """Add a reduction for each pair of uses that has none, in the direction with fewer keys."""
    pairs = {frozenset((r.link.source.use, r.link.target.use)) for r in chosen}
    for link in sorted(problem.links, key=_Estimate(problem, chosen).keys):
        pair = frozenset((link.source.use, link.target.use))
        if pair not in pairs and len(chosen) < MOST_REDUCTIONS:
            pairs.add(pair)
            chosen = [*chosen, Reduction(link, bits_per_key)]
    return chosen


def reducing_plan(problem: Problem, strategy: Strategy | None) -> Plan:
    """`strategy` is semijoin, bloom or ship; or None, for the best mix of them."""
    chosen: list[Reduction] = []
    if strategy != "ship":
        bits_per_key = 12 if strategy == "bloom" else 0
        chosen = _improved(problem, _candidates(problem, bits_per_key), strategy)
        if strategy:
            chosen = _insisted(problem, chosen, bits_per_key)
    return _Builder(problem).build(chosen, strategy)


@dataclass(frozen=True)
class Semijoin:
    """One reduction by itself, for a plan of the other kind."""

    link: Link
    kept: float
    keys: float
    bytes: float
    work: float
    # The node that gathers the rows so far, if those give the keys and not the source's table.
    gathered_on: str | None = None


def semijoins_of(problem: Problem, use: Use) -> Iterator[Semijoin]:
    """From each filtered use whose column is linked to one of this use's, through any others."""
    links = problem.links
    reached = [link for link in links if link.target.use == use.number]
    for link in reached:
        for earlier in links:
            chained = Link(earlier.source, link.target, link.collation)
            meets = (earlier.target, earlier.collation) == (link.source, link.collation)
            if meets and chained.source.use != use.number and chained not in reached:
                reached.append(chained)
        if problem.filters(problem.shape.uses[link.source.use]):
            estimate = _Estimate(problem, [])
            kept = estimate.would_keep(link)
            estimate.make(Reduction(link))
            yield Semijoin(link, kept, *estimate.sent[0], estimate.work)


def gathering_semijoins(
    problem: Problem, stream: Stream, size: float, links: list[Link], receivers: Collection[str]
) -> Iterator[Semijoin]:
    """From a stream's own rows, of `size` bytes, which every condition so far has thinned out.

    The rows are sent whole, and the plan goes on from them. To work them out again might give
    others: a sum of reals depends on the order of its terms.
    """
    sites = problem.sites
    site = sites.here if sites.here in stream.shares else next(iter(stream.shares))
    receivers = dict.fromkeys([*receivers, site])
    moved = sites.broadcast_bytes(stream.shares, size, receivers)
    work = COPY_ROW * stream.rows * len(receivers)
    for link in links:
        source, target = (problem.column(c, link.collation) for c in (link.source, link.target))
        if source and target:
            keys = min(stream.rows, source.distinct)
            kept = target.rows_found_in(source) * keys / max(source.distinct, 1)
            yield Semijoin(link, kept, keys, moved, work, site)


def keys_step(problem: Problem, semijoin: Semijoin) -> Step:
    return _Builder(problem).keys(Reduction(semijoin.link), semijoin.keys, semijoin.bytes)


class _Builder:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._steps: list[Step] = []
        self._keys: dict[tuple[str, int], tuple[Step, str]] = {}
        # For each use, the earlier steps that it is tested against, and the tests.
        self._tests: defaultdict[int, list[tuple[Step, ColumnRef, str]]] = defaultdict(list)

    def build(self, reductions: list[Reduction], strategy: Strategy | None) -> Plan:
        problem = self._problem
        estimate = _Estimate(problem, reductions)
        for reduction, sent in zip(reductions, estimate.sent, strict=True):
            self._add_keys(reduction, *sent)
        deliveries = [self._delivery(use, *estimate.delivered(use)) for use in problem.uses]
        strategies = self._strategies(reductions, strategy)
        return Plan(deliveries, strategies, *estimate.totals(), steps=self._steps)

    def _strategies(self, reductions: list[Reduction], forced: Strategy | None) -> list[Strategy]:
        problem = self._problem
        if len(problem.uses) < 2:
            return []
        if not forced and all(site == problem.sites.here for s in self._steps for site in s.reads):
            return ["local"]
        used: list[Strategy] = ["bloom" if r.bits_per_key else "semijoin" for r in reductions]
        linked = {column.use for r in reductions for column in (r.link.source, r.link.target)}
        if len(linked) < len(problem.uses):
            used.append("ship")
        return list(dict.fromkeys(used))

    def _step(self, use: Use, title: str, results: list[str], slots: set[int], *more: str) -> Step:
        problem, tests = self._problem, self._tests[use.number]
        conditions = [*problem.filters(use), *(test for _, _, test in tests), *more]
        slots = slots | problem.filter_slots(use) | {column.slot for _, column, _ in tests}
        sql = f"SELECT {', '.join(results)} FROM u{use.number}{where(conditions)}"
        return Step(title, sql, problem.sites.reads(use, slots), [step for step, _, _ in tests])

    def keys(self, reduction: Reduction, keys: float, moved: float) -> Step:
        problem, link = self._problem, reduction.link
        use, source, target = problem.shape.uses[link.source.use], link.source, link.target
        title = (
            f"{'bloom' if reduction.bits_per_key else 'semijoin'}: keep {problem.named(target)} "
            f"if among {problem.named(source)} of {problem.described(use)}"
        )
        # To save a sort, SQLite would walk the column's index, and fetch rows it then drops.
        column = f"+{source}" if problem.filters(use) or self._tests[use.number] else str(source)
        step = self._step(use, title, [str(source)], {source.slot}, f"{column} NOTNULL")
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
        self._tests[target.use].append((step, target, test))

    def _delivery(self, use: Use, rows: float, moved: float) -> Delivery:
        problem, slots = self._problem, self._problem.slots[use.number]
        relation, first = use.relation, _first_rows(problem, use)
        results = [str(ColumnRef(use.number, slot)) for slot in slots]
        # With a limit, ORDER BY may name any column.
        readable = set(slots if first is None else relation.slots)
        step = self._step(use, f"fetch {problem.described(use)}", results, readable)
        if use.limit and first is not None:
            # Ties go as in SQLite's own scan of the table.
            rowid = relation.rowid_slot
            identity = [part.slot for part in relation.key] if rowid is None else [rowid]
            order = [use.limit.order, *(str(ColumnRef(use.number, slot)) for slot in identity)]
            step.sql += f" ORDER BY {', '.join(filter(None, order))} LIMIT {first}"
            step.title += f", the first {first:,} on each node"
        step.estimated_rows, step.estimated_bytes = rows, moved
        numbered(self._steps, step)
        return Delivery(step, use, slots)
