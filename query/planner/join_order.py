"""Chooses the order of a join's nested loops on a node, and the index that each loop uses.

A replica's SQLite has no statistics: it takes every table to be large, and every index to be as
good as any other. The planner knows better, so it pins the order with CROSS JOIN.

A loop may go by an equality that the statement only implies. Otherwise a filter's few rows could
not lead straight to a table that the statement joins to them through a third.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import combinations, takewhile
from math import prod

from quorlite.query.analysis.expressions import ColumnRef, Rewritten
from quorlite.query.analysis.scope import TableReference
from quorlite.query.analysis.shape import Condition, JoinEdge
from quorlite.query.planner.inputs import PlannerInput

# These costs are in units of reading a table's next row.
SEEK = 4
FETCH = 4
INDEX_ROW = 8
# Every subset of the sources is priced, so a larger join is left to SQLite.
MOST_SOURCES = 8

_INDEX_TERM = re.compile(r"c(\d+)(?: COLLATE (\w+))?(?: DESC)?")


@dataclass(frozen=True, eq=False)
class LoopInput:
    """Describes one item of a fragment's FROM: a stored table, or rows that a step has sent."""

    sql: str
    references: frozenset[int]
    rows: float
    stored: TableReference | None = None


@dataclass
class NestedLoops:
    """Holds an order of loops, outermost first, with its estimated rows and cost."""

    sources: tuple[LoopInput, ...] = ()
    # The inner loops should look their rows up in an index by these equalities.
    lookups: tuple[Condition, ...] = ()
    # These equalities are only tested, since they would tempt SQLite to use a worse index.
    tests: tuple[Condition, ...] = ()
    # The loops go by these equalities too, which the statement only implies.
    implied: tuple[Condition, ...] = ()
    rows: float = 1
    cost: float = 0


@dataclass(frozen=True, eq=False)
class _Equality:
    """Describes an equality as a way to find the rows of the source that has `target`."""

    condition: Condition
    target: ColumnRef
    collation: str
    # These are its other side, the target's distinct values, and the share of pairs that match.
    other: LoopInput
    distinct: float
    share: float
    implied: bool


def best_loops(
    planner_input: PlannerInput, sources: list[LoopInput], conditions: list[Condition]
) -> NestedLoops | None:
    """Return the cheapest order for some inner joins, or None to leave the order to SQLite."""
    if not 1 < len(sources) <= MOST_SOURCES or any(c.subqueries for c in conditions):
        return None
    equalities = _equalities(planner_input, sources, conditions)
    if equalities is None:
        return None
    best = {frozenset([source]): _outermost(planner_input, source) for source in sources}
    for _ in sources[1:]:
        longer: dict[frozenset[LoopInput], NestedLoops] = {}
        for placed, loops in best.items():
            for source in sources:
                bound = [e for e in equalities[source] if e.other in placed]
                if source in placed or not bound:
                    continue
                extended, key = (
                    _with_inner_loop(planner_input, loops, source, bound),
                    placed | {source},
                )
                if extended and (key not in longer or extended.cost < longer[key].cost):
                    longer[key] = extended
        best = longer
    return best.get(frozenset(sources))


def _equalities(
    planner_input: PlannerInput, sources: list[LoopInput], conditions: list[Condition]
) -> dict[LoopInput, list[_Equality]] | None:
    """Return the equalities that lead to each source, or None if a column is not measured."""
    holder = {reference: source for source in sources for reference in source.references}
    found: dict[LoopInput, list[_Equality]] = {source: [] for source in sources}
    stated = [condition for condition in conditions if condition.equality]
    for place, condition in enumerate([*stated, *_implied(stated)]):
        edge, implied = condition.equality, place >= len(stated)
        assert edge
        if holder[edge.source.reference] is holder[edge.target.reference]:
            continue
        for target, other in ((edge.target, edge.source), (edge.source, edge.target)):
            own, theirs = (planner_input.column(c, edge.collation) for c in (target, other))
            if not (own and theirs):
                return None
            share = 1 / max(own.distinct, theirs.distinct, 1)
            found[holder[target.reference]].append(
                _Equality(
                    condition=condition,
                    target=target,
                    collation=edge.collation,
                    other=holder[other.reference],
                    distinct=own.distinct,
                    share=share,
                    implied=implied,
                )
            )
    return found


def _implied(stated: list[Condition]) -> Iterator[Condition]:
    """Yield `a = c` wherever `a = b` and `b = c` are stated under one collation.

    That is safe because a join edge converts the type of neither side.
    """
    edges = [condition.equality for condition in stated if condition.equality]
    for collation in dict.fromkeys(edge.collation for edge in edges):
        pairs = [{edge.source, edge.target} for edge in edges if edge.collation == collation]
        classes: list[set[ColumnRef]] = []
        for pair in pairs:
            merged = pair.union(*(columns for columns in classes if columns & pair))
            classes = [*(columns for columns in classes if not columns & pair), merged]
        for columns in classes:
            for left, right in combinations(sorted(columns), 2):
                if {left, right} not in pairs:
                    rewritten = Rewritten(f"{left} = {right} COLLATE {collation}", [left, right])
                    yield Condition(rewritten, None, JoinEdge(left, right, collation))


@lru_cache(1024)
def _columns_of(terms: str) -> tuple[tuple[int, str | None], ...]:
    """Return the slots that lead an index, with their collations. A rowid's index has None."""
    matches = takewhile(bool, map(_INDEX_TERM.fullmatch, terms.split(", ")))
    return tuple((int(match[1]), match[2]) for match in matches if match)


def leads_an_index(reference: TableReference, slot: int, collation: str) -> bool:
    """Say whether the replicas have an index that starts with this column and collation."""
    leading = (_columns_of(terms)[:1] for terms in reference.relation.table.indexes)
    return any(first in (((slot, collation),), ((slot, None),)) for first in leading)


def _may_search(planner_input: PlannerInput, source: LoopInput) -> bool:
    """Say whether an index may be able to find the rows that pass a source's filters."""
    if source.stored is None:
        return False
    filtered = planner_input.filter_slots(source.stored)
    leading = (_columns_of(terms)[:1] for terms in source.stored.relation.table.indexes)
    return any(first[0][0] in filtered for first in leading if first)


def _scanned(planner_input: PlannerInput, source: LoopInput) -> float:
    return planner_input.table_rows(source.stored) if source.stored else source.rows


def _outermost(planner_input: PlannerInput, source: LoopInput) -> NestedLoops:
    cost = _scanned(planner_input, source)
    if _may_search(planner_input, source):
        cost = min(cost, FETCH * source.rows)
    return NestedLoops((source,), rows=max(source.rows, 1), cost=cost)


def _with_inner_loop(
    planner_input: PlannerInput, outer: NestedLoops, source: LoopInput, bound: list[_Equality]
) -> NestedLoops | None:
    """Add a source as the innermost loop, or return None if SQLite would run that badly.

    `bound` has its equalities with the outer loops.
    """
    deciding = _one_per_column(bound)
    # Equalities with one other source are often parts of one key, and far from independent.
    others = dict.fromkeys(equality.other for equality in deciding)
    shares = (min(e.share for e in deciding if e.other is other) for other in others)
    rows = max(outer.rows * source.rows * prod(shares), 1)
    loops = replace(outer, sources=(*outer.sources, source), rows=rows)
    loops.implied += tuple(e.condition for e in deciding if e.implied)
    scanned = _scanned(planner_input, source)
    if key := _best_key(source.stored, deciding) if source.stored else []:
        loops.lookups += (key[0].condition,)
        loops.tests += tuple(
            e.condition for e in bound if e not in key and (e in deciding or not e.implied)
        )
        loops.cost += outer.rows * (SEEK + FETCH * scanned * min(e.share for e in key))
        return loops
    # SQLite expects few rows of a search, and would scan for each rather than build an index.
    if _may_search(planner_input, outer.sources[0]):
        return None
    loops.cost += scanned + INDEX_ROW * source.rows + SEEK * outer.rows + rows
    return loops


def _one_per_column(bound: list[_Equality]) -> list[_Equality]:
    """Keep one equality for each column, since the outer loops have made the others agree."""
    parts = Counter(equality.other for equality in bound)
    best_last = sorted(bound, key=lambda e: (parts[e.other], e.share, not e.implied))
    return list({(e.target, e.collation): e for e in best_last}.values())


def _best_key(reference: TableReference, bound: list[_Equality]) -> list[_Equality]:
    """Return the equalities that give the leading columns of the most selective index."""
    by_column: dict[tuple[int, str | None], _Equality] = {
        (e.target.slot, collation): e for e in bound for collation in (e.collation, None)
    }
    keys = (
        [by_column[column] for column in takewhile(by_column.__contains__, _columns_of(terms))]
        for terms in reference.relation.table.indexes
    )
    return max(filter(None, keys), key=lambda key: prod(e.distinct for e in key), default=[])
