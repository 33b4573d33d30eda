"""Chooses the index by which a virtual table serves some constraints and an ORDER BY.

SQLite has already planned the statement on the real tables. Preferring the indexes that it chose
there, at the prices that it would assume, leads it to the same plan here.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import apsw

from quorlite.nodes import sqlite
from quorlite.protocol.items import Record
from quorlite.query.schema.model import Index
from quorlite.query.search.columns import Column, Columns, Source

_EQUALITIES = {
    apsw.SQLITE_INDEX_CONSTRAINT_EQ: "=",
    apsw.SQLITE_INDEX_CONSTRAINT_IS: "IS",
    apsw.SQLITE_INDEX_CONSTRAINT_ISNULL: "IS",
}
_LOWER_BOUNDS = {
    apsw.SQLITE_INDEX_CONSTRAINT_GT: ">",
    apsw.SQLITE_INDEX_CONSTRAINT_GE: ">=",
    apsw.SQLITE_INDEX_CONSTRAINT_ISNOTNULL: "NOTNULL",
}
_UPPER_BOUNDS = {apsw.SQLITE_INDEX_CONSTRAINT_LT: "<", apsw.SQLITE_INDEX_CONSTRAINT_LE: "<="}
_PATTERNS = {apsw.SQLITE_INDEX_CONSTRAINT_LIKE: "LIKE", apsw.SQLITE_INDEX_CONSTRAINT_GLOB: "GLOB"}
_WITHOUT_COLLATION = (apsw.SQLITE_INDEX_CONSTRAINT_ISNULL, apsw.SQLITE_INDEX_CONSTRAINT_ISNOTNULL)
# A pattern's prefix bounds its matches only if blobs never match, and only ASCII is folded.
_PREFIXES_HOLD = "LIKE_DOESNT_MATCH_BLOBS" in apsw.compile_options and "icu" not in sqlite.BUILD

# SQLite assumes these of a table that has no statistics.
_TABLE_ROWS = 1_000_000
_ROWS_PER_VALUE = 10
_SEEK, _ROW = 20, 3


# These operators carry an IN list and a row comparison, on the columns that are for that.
CARRIES_LIST, CARRIES_ROW = apsw.SQLITE_INDEX_CONSTRAINT_ISNOT, apsw.SQLITE_INDEX_CONSTRAINT_NE


class Access(Record, frozen=True):
    """Says how a cursor reads its table. Its arguments are one value for each operator."""

    table: int
    # With no index, the arguments are a row's key.
    index: str | None
    # These compare the index's leading terms, and then these bound its next one.
    equal: tuple[str, ...] = ()
    bounds: tuple[str, ...] = ()
    # This leaves out the rows whose next term is NULL.
    not_null: bool = False
    reverse: bool = False
    # The index gives the order of the first `presorted` of these columns, and the cursor the rest.
    order: tuple[tuple[int, bool], ...] = ()
    presorted: int = 0
    skipping: bool = False
    # This is true if it goes through every row of the table, unless it is stopped.
    is_scan: bool = False
    # So many further arguments each hold a comparison of a row of values.
    row_bounds: int = 0
    # A number among these arguments might be compared as text or as it is.
    ambiguous: tuple[int, ...] = ()


@dataclass(frozen=True)
class Constraint:
    """Holds one condition that SQLite offers, at its place among the others."""

    place: int
    column: Column
    operator: int
    collation: str
    is_in: bool


@dataclass
class Hints:
    """Holds what is known of a statement before its virtual tables are asked for their plans."""

    # SQLite chose these indexes on the real tables.
    preferred: Collection[str] = ()
    # These columns, by table and source, are converted before some comparison.
    converted: Collection[tuple[int, Source]] = ()
    # These text columns are compared with other columns, whose numbers are not converted.
    mixed: Collection[tuple[int, Source]] = ()
    # With this, no constraint is used, so that the program shows every comparison.
    scans_only: bool = False


@dataclass
class Choice:
    """Holds an access, the constraints that give its arguments, and its price."""

    access: Access
    arguments: list[Constraint] = field(default_factory=list)
    rows: float = 1
    ordered: bool = False

    @property
    def cost(self) -> float:
        return _SEEK + _ROW * self.rows

    @property
    def has_pattern(self) -> bool:
        return any(bound in _PATTERNS.values() for bound in self.access.bounds)


@dataclass(frozen=True)
class Request:
    """Holds what SQLite asks of a virtual table for one loop."""

    columns: Columns
    constraints: list[Constraint]
    # Each term is a column's number, and whether it descends.
    order: list[tuple[int, bool]]
    # The statement's conditions imply those of these partial indexes.
    implied: Collection[str]
    used: Collection[Source]
    skipping: bool
    # Each of these has the column whose values it carries.
    carried: list[Constraint]


def choose_access(request: Request, hints: Hints) -> Choice:
    if choice := _by_key(request):
        return choice
    base, *others = request.columns.relation.searchable
    own = _by_index(request, base)
    preferred, possible = [], []
    for index in others:
        if index.where and index.name not in request.implied:
            continue
        choice = _by_index(request, index)
        covering = set(request.columns.sources[index.name]).issuperset(request.used)
        helps = not choice.access.is_scan or choice.ordered
        if index.name in hints.preferred and (
            helps or (covering and own.access.is_scan and not own.ordered)
        ):
            preferred.append(choice)
        elif index.where or choice.has_pattern:
            # Whether SQLite would choose one of these depends on the parameters.
            possible.append(choice)
    if own.access.equal or own.has_pattern or not preferred:
        possible.insert(0, own)
    return min([*preferred, *possible], key=lambda choice: _cost_with_sorting(request, choice))


def _cost_with_sorting(request: Request, choice: Choice) -> float:
    sorts = bool(request.order) and not choice.ordered
    return choice.cost + sorts * _ROW * choice.rows * math.log2(choice.rows + 1)


def _by_key(request: Request) -> Choice | None:
    relation, arguments = request.columns.relation, []
    for part in relation.key:
        equalities = [
            each
            for each in request.constraints
            if each.column.source == part.slot
            and each.operator == apsw.SQLITE_INDEX_CONSTRAINT_EQ
            and (each.collation in ("BINARY", part.collation) or part.slot == relation.rowid_slot)
        ]
        if not equalities:
            return None
        arguments.append(min(equalities, key=lambda each: each.is_in))
    access = Access(relation.table.id, None, ("=",) * len(arguments), skipping=request.skipping)
    return Choice(access, arguments, ordered=True)


def _by_index(request: Request, index: Index) -> Choice:
    arguments: list[Constraint] = []
    for place in range(len(index.terms)):
        if not (equalities := list(_on_term(request, index, place, _EQUALITIES))):
            break
        arguments.append(min(equalities, key=lambda each: each.is_in))
    direction, presorted = _order_given(request, index, len(arguments))
    # With a list in hand, the cursor can merge its ranges and so keep the order.
    lists = {c.column.source: c for c in request.carried if c.operator == CARRIES_LIST}
    listed = [each.column.source for each in arguments if each.is_in]
    if merges := presorted and len(listed) == 1 and listed[0] in lists:
        collation = lists[listed[0]].collation
        arguments = [
            lists[listed[0]] if c.is_in and c.collation == collation else c for c in arguments
        ]
    equal = tuple(_EQUALITIES.get(each.operator, "IN") for each in arguments)
    row_bounds = [each for each in request.carried if each.operator == CARRIES_ROW]
    rows: float = max(_ROWS_PER_VALUE + 1 - len(equal), 5) if equal else _TABLE_ROWS
    if index.unique and len(equal) >= len(index.spelled) and set(equal) == {"="}:
        rows = 1
    bounding = _bounds(request, index, len(equal)) if len(equal) < len(index.terms) else []
    bounds = tuple((_LOWER_BOUNDS | _UPPER_BOUNDS | _PATTERNS)[each.operator] for each in bounding)
    narrowing = [bound for bound in bounds if bound != "NOTNULL"]
    if narrowing:
        rows /= 4 if narrowing[0] not in _PATTERNS.values() and len(narrowing) == 1 else 64
    ordered = presorted > 0
    access = Access(
        request.columns.relation.table.id,
        index.name,
        equal,
        bounds,
        not_null=ordered
        and len(equal) < len(index.terms)
        and request.columns.at(request.order[0][0]).claims_not_null
        and direction is not None,
        reverse=direction == "down",
        order=tuple(request.order) if merges or 0 < presorted < len(request.order) else (),
        presorted=presorted,
        skipping=request.skipping,
        is_scan=not (equal or narrowing or index.where),
        row_bounds=len(row_bounds),
    )
    rows = max(rows / (1 + bool(index.where)), 1)
    return Choice(access, arguments + bounding + row_bounds, rows, ordered)


def _on_term(
    request: Request, index: Index, place: int, operators: Collection[int]
) -> Iterator[Constraint]:
    """Yield the constraints with these operators that compare as an index's term does."""
    source, collation = request.columns.sources[index.name][place], index.terms[place].collation
    for each in request.constraints:
        alike = collation in ("", each.collation) or each.operator in _WITHOUT_COLLATION
        if each.column.source == source and each.operator in operators and alike:
            yield each


def _bounds(request: Request, index: Index, place: int) -> list[Constraint]:
    source = request.columns.sources[index.name][place]
    lower = sorted(
        _on_term(request, index, place, _LOWER_BOUNDS),
        key=lambda each: each.operator in _WITHOUT_COLLATION,
    )
    bounds = lower[:1] + list(_on_term(request, index, place, _UPPER_BOUNDS))[:1]
    if len(bounds) < 2 and _PREFIXES_HOLD and index.terms[place].collation in ("BINARY", "NOCASE"):
        for each in request.constraints:
            is_text = each.column.affinity == "TEXT"
            if each.column.source == source and each.operator in _PATTERNS and is_text:
                return [*bounds, each]
    return bounds


def _order_given(
    request: Request, index: Index, equal: int
) -> tuple[Literal["up", "down"] | None, int]:
    """Return the way to go through an index, and how many terms of the ORDER BY that gives.

    A cursor can sort out the rest. No way is needed if each term is constant.
    """
    sources: Sequence[Source] = request.columns.sources[index.name]
    place, reverse = equal, None
    for given, (number, descending) in enumerate(request.order):
        column = request.columns.at(number)
        alike = [
            source == column.source and term.collation in ("", column.collation)
            for source, term in zip(sources, index.terms, strict=True)
        ]
        if place == len(sources) or any(alike[:place]):
            continue
        backwards = descending != index.terms[place].descending
        if not alike[place] or reverse not in (None, backwards):
            return (None, 0) if reverse is None else ("down" if reverse else "up", given)
        place, reverse = place + 1, backwards
    return None if reverse is None else "down" if reverse else "up", len(request.order)
