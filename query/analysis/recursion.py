"""Analyses recursive common tables: where their values come from, and what they are joined to.

Nothing here is needed for a right answer. Whatever is not recognised is left out, and its tables
are then fetched as any others are.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from quorlite.query.analysis.ctes import CommonTable, is_repeatable, needed_by
from quorlite.query.analysis.expressions import ColumnRef, has_collate, is_name, name_at
from quorlite.query.analysis.scope import Scope
from quorlite.query.analysis.subqueries import spelled
from quorlite.query.parse import syntax
from quorlite.query.parse.tokens import Kind, Token, Tokens, find, split, unwrapped, words

# A result column is a stored column, one of the recursion's own by place, or any other expression.
_Value = ColumnRef | int | Tokens
# A match is a column of the recursion, by place, and a stored column that is equal to it.
Match = tuple[int, ColumnRef]


@dataclass
class RecursiveColumn:
    """Says where the values of one column of a recursive table can come from."""

    name: str
    # Its values are among the seeds' values in these places, and those of these stored columns.
    places: set[int] = field(default_factory=set)
    origins: set[ColumnRef] = field(default_factory=set)
    # This is true if it can also have other values, which only running the recursion can tell.
    computed: bool = False
    # It may have the affinity and collation of these stored columns, or with None, any at all.
    typed_like: set[ColumnRef] | None = field(default_factory=set)


@dataclass
class Recursion:
    """Describes a recursive common table whose stored rows can be fetched in rounds."""

    name: str
    columns: list[RecursiveColumn]
    # These are the numbers of the table references in its body.
    references: range
    # In each of these joins, a stored row can matter only if one of the matches holds of it.
    joins: list[list[Match]]
    # These queries give its first rows.
    seeds: list[str]
    # This WITH clause defines it. It is None unless an early run shows what the statement reaches.
    trial: str | None
    # This is true if it may stop short of some row that the joins lead to.
    bounded: bool
    # This is true if its own LIMIT is kept in `trial`.
    limited: bool


def recursions_of(
    tables: Sequence[CommonTable], scopes: Sequence[Scope], subqueries: Mapping[Token, Scope]
) -> Iterator[Recursion]:
    """Yield the recursions among these common tables, in an order in which they can be followed.

    Each reads only tables that come before it.
    """
    earlier: dict[str, CommonTable] = {}
    for table in tables:
        needed = needed_by(table, earlier) if table.name in table.others else None
        if needed is not None and (
            found := _RecursionAnalyzer(table, subqueries).read(needed, scopes)
        ):
            yield found
        earlier[table.name] = table


class _RecursionAnalyzer:
    """Analyses one common table. Its steps are the arms that read it, and its seeds the others."""

    def __init__(self, table: CommonTable, subqueries: Mapping[Token, Scope]) -> None:
        self._table = table
        self._subqueries = subqueries
        self._steps = [arm for arm in table.arms if self._mentions(arm)]
        self._seeds = [arm for arm in table.arms if arm not in self._steps]
        self._names: list[str] = []

    def read(self, needed: list[CommonTable], scopes: Sequence[Scope]) -> Recursion | None:
        """Describe the recursion, or return None if its first rows cannot be found ahead of it."""
        table = self._table
        if table.body[0].word == "WITH" or not (self._seeds and self._steps):
            return None
        if table.arms != self._seeds + self._steps:
            return None
        seeds = syntax.arms(table.body)[: len(self._seeds)]
        # A SELECT is listed before its subqueries.
        first_step = table.scopes.index(self._steps[0])
        ahead = [(other.body, other.scopes) for other in needed]
        ahead += [(seed, table.scopes[:first_step]) for seed in seeds]
        self._names = self._column_names()
        columns = self._columns()
        if not (columns and all(is_repeatable(*part, self._subqueries) for part in ahead)):
            return None

        joins = [join for scope in scopes for join in self._joins(scope)]
        definitions = [_sql(other.definition) for other in needed]
        prefix = f"WITH {', '.join(definitions)} " if needed else ""
        clauses = self._steps[-1].select.clauses
        limit = clauses.get("LIMIT", ())
        # A plain queue is emptied level by level, so the order of rows cannot change the level at
        # which a LIMIT falls. ORDER BY can, and OFFSET hides rows that lead to others.
        limited = "ORDER" not in clauses and 0 < find(limit, ",", "OFFSET") == len(limit)
        body = table.body if limited else table.body[: find(table.body, "ORDER", "LIMIT")]
        definitions.append(f"{_sql(table.definition[:-1])} ({_sql(body)})")
        within = [scope for scope in table.scopes[first_step:] if scope not in self._steps]
        repeatable = is_repeatable(body, within, self._subqueries)
        return Recursion(
            name=table.name,
            columns=columns,
            references=table.references,
            joins=joins,
            seeds=[prefix + _sql(seed) for seed in seeds],
            trial=f"WITH {', '.join(definitions)}" if repeatable else None,
            bounded=limited or not all(map(_is_bare_join, self._steps)),
            limited=limited,
        )

    def _mentions(self, scope: Scope) -> list[syntax.FromItem]:
        return [s for s in scope.select.sources if s.name == self._table.name and not s.group]

    def _column_names(self) -> list[str]:
        listed = self._table.definition[1]
        if listed.kind is Kind.GROUP:
            return [name[0].name for name in split(listed.items)]
        first = self._seeds[0]
        names = [name for _, name in self._results(first, first.select.items)]
        # SQLite makes a name up for an expression, and it could be that of a later column.
        return names if all(names) else []

    def _results(self, scope: Scope, items: list[Tokens]) -> list[tuple[_Value, str]]:
        """Return a SELECT's results and names, with stars spelled out, or nothing if in doubt."""
        results: list[tuple[_Value, str]] = []
        for item in items:
            if words(item[-2:]) not in (("*",), (".", "*")):
                expression, alias = syntax.aliased(item)
                named = is_name(expression) and expression[-1].name
                results.append((expression, alias or named or ""))
                continue
            if scope.merges_columns:
                return []
            for source, reference in zip(scope.select.sources, scope.references, strict=True):
                if len(item) > 1 and item[-3].name != source.alias:
                    continue
                if source in self._mentions(scope):
                    results += enumerate(self._names)
                elif reference and len(reference.relation.slots) == len(reference.relation.fields):
                    declared = reference.relation.declared_names.items()
                    results += [(ColumnRef(reference.number, f.slot), name) for name, f in declared]
                else:
                    return []
        return results

    def _columns(self) -> list[RecursiveColumn]:
        """Trace each column's values through every arm, or return nothing if that fails."""
        own = [RecursiveColumn(name, {place}) for place, name in enumerate(self._names)]
        copies: list[set[int]] = [set() for _ in own]
        for arm in self._table.arms:
            listed = arm.select.clauses.get("VALUES", ())
            for items in [split(row.items) for row in listed if row.items] or [arm.select.items]:
                results = self._results(arm, items)
                if len(results) != len(own):
                    return []
                for column, copied, (result, _) in zip(own, copies, results, strict=True):
                    for value in self._values(arm, result):
                        if isinstance(value, int):
                            copied.add(value)
                        else:
                            _note(column, value, arm in self._steps)
        return [_with_copies(place, own, copies) for place in range(len(own))]

    def _values(self, scope: Scope, result: _Value) -> list[_Value]:
        """Return the values that a result can take, with one for each branch of a CASE."""
        if isinstance(result, (ColumnRef, int)):
            return [result]
        if branches := _branches(unwrapped(result)):
            return [value for branch in branches for value in self._values(scope, branch)]
        place = self._place(scope, result)
        return [scope.column(result) or unwrapped(result) if place is None else place]

    def _place(self, scope: Scope, tokens: Tokens) -> int | None:
        """Return the place of the recursion's column, if an expression is only its name."""
        tokens = unwrapped(tokens)
        if not is_name(tokens):
            return None
        qualifier, name, _ = name_at(tokens, 0)
        meant = [s for s in self._mentions(scope) if qualifier in (None, s.alias)]
        stored = any(qualifier in (None, reference.alias) for reference in scope.holders(name))
        # Without USING, SQLite has refused a name that two sources have.
        shared = scope.merges_columns and scope.references.count(None) > 1
        if len(meant) != 1 or stored or shared or name not in self._names:
            return None
        return self._names.index(name)

    def _joins(self, scope: Scope) -> Iterator[list[Match]]:
        """Yield each condition of a SELECT that ties a stored table's rows to the recursion."""
        if scope.keeps_both_sides:
            return
        own = scope.numbers
        terms = [(term, own) for term in syntax.conjuncts(scope.select.clauses.get("WHERE", ()))]
        for source, reference in zip(scope.select.sources, scope.references, strict=True):
            # The ON of a LEFT JOIN drops rows of its right side alone.
            dropped = (
                own if "LEFT" not in source.join else {reference.number} if reference else set()
            )
            terms += [(term, dropped) for term in syntax.conjuncts(source.on)]
            if len(scope.references) == 2 and self._mentions(scope):
                for name in (name for name in source.using if name in self._names):
                    for holder in scope.holders(name):
                        slot = holder.relation.by_name[name].slot
                        if holder.number in dropped and slot in holder.relation.slots:
                            yield [(self._names.index(name), ColumnRef(holder.number, slot))]
        for term, dropped in terms:
            either = split(term, lambda token: token.keyword == "OR")
            matches = [match for part in either if (match := self._match(scope, unwrapped(part)))]
            references = {target.reference for _, target in matches}
            if len(matches) == len(either) and len(references) == 1 and references <= dropped:
                yield matches

    def _match(self, scope: Scope, term: Tokens) -> Match | None:
        middle = find(term, "=", "==", "IN")
        left, right = term[:middle], term[middle + 1 :]
        if right and term[middle].keyword == "IN":
            sides = [(self._listed(right), scope.column(left))]
        else:
            sides = [
                (self._place(scope, a), scope.column(b)) for a, b in ((left, right), (right, left))
            ]
        return next(((p, target) for p, target in sides if p is not None and target), None)

    def _listed(self, tokens: Tokens) -> int | None:
        """Return the place of the recursion's column that has every value on the right of an IN."""
        if len(tokens) != 1:
            return None
        if tokens[0].is_name:
            return 0 if tokens[0].name == self._table.name else None
        inner = self._subqueries.get(tokens[0])
        results = self._results(inner, inner.select.items) if inner else []
        if inner is None or len(results) != 1:
            return None
        values = self._values(inner, results[0][0])
        return values[0] if len(values) == 1 and isinstance(values[0], int) else None


def _sql(tokens: Tokens) -> str:
    """Return the SQL of part of a common table, in which an unknown quoted name is an error.

    Where the statement reads the table, such a name can mean a column from outside.
    """
    return spelled(tokens, names_only=True)


def _is_bare_join(scope: Scope) -> bool:
    """Say whether a step has one table, and one condition besides that table's filters."""
    select = scope.select
    conditions = [select.clauses.get("WHERE", ()), *(source.on for source in select.sources)]
    terms = sum(len(syntax.conjuncts(condition)) for condition in conditions)
    terms += sum(len(source.using) for source in select.sources)
    return len(scope.references) == 2 and terms == 1 + sum(
        len(r.filters) for r in scope.references if r
    )


def _branches(tokens: Tokens) -> list[Tokens]:
    """Return the possible results of a CASE or an iif(), or nothing for any other expression."""
    keywords = [token.keyword for token in tokens]
    if has_collate(tokens):
        return []
    if len(tokens) == 2 and tokens[0].word == "IIF":
        arguments = split(tokens[1].items)
        return arguments[1:] if len(arguments) == 3 else []
    if keywords[0] != "CASE" or keywords.count("CASE") > 1 or keywords[-1] != "END":
        return []
    starts = (place + 1 for place, word in enumerate(keywords) if word in ("THEN", "ELSE"))
    return [tokens[s : s + find(tokens[s:], "WHEN", "ELSE", "END")] for s in starts]


def _is_untyped(tokens: Tokens) -> bool:
    """Say whether an expression is sure to have neither an affinity nor a collation."""
    if len(tokens) == 1:
        return tokens[0].kind is not Kind.GROUP and not tokens[0].is_name
    return find(tokens, "||", "-", "*", "/", "%") < len(tokens) and not has_collate(tokens)


def _note(column: RecursiveColumn, value: ColumnRef | Tokens, recursive: bool) -> None:
    """Record that a column can take this value, in a seed or in a `recursive` step."""
    if isinstance(value, ColumnRef):
        if recursive:
            column.origins.add(value)
        if column.typed_like is not None:
            column.typed_like.add(value)
        return
    column.computed |= recursive and words(value) != ("NULL",)
    if not _is_untyped(value):
        column.typed_like = None


def _with_copies(place: int, own: list[RecursiveColumn], copies: list[set[int]]) -> RecursiveColumn:
    """Return a column with the sources added of every column that a step may copy into it."""
    reached = [place]
    for known in reached:
        reached += sorted(copies[known].difference(reached))
    sources = [own[known] for known in reached]
    types = [column.typed_like for column in sources if column.typed_like is not None]
    return replace(
        own[place],
        places=set(reached),
        origins={origin for column in sources for origin in column.origins},
        computed=any(column.computed for column in sources),
        typed_like=set().union(*types) if len(types) == len(sources) else None,
    )
