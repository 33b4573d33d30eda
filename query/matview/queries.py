"""Analyses a materialized view's query: what each row adds, or why it cannot be maintained."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from quorlite.protocol.errors import Unsupported
from quorlite.query.analysis.compile import check
from quorlite.query.analysis.expressions import (
    TIME_FUNCTIONS,
    TRUTH_VALUES,
    NotPortable,
    Rewriter,
    aggregates,
    is_aggregate,
)
from quorlite.query.parse.statement import Statement, blanked, parse
from quorlite.query.parse.syntax import Select, UnrecognizedSyntax, aliased, parse_query
from quorlite.query.parse.tokens import (
    Kind,
    Tokens,
    find,
    is_query,
    quoted,
    source_text,
    split,
    unwrapped,
    walk,
)
from quorlite.query.schema.model import Derivation, Keeping, Measure, Output, Relation, Schema
from quorlite.query.scratch.database import FIXED_TIME, ScratchDatabase

_KEEPING: dict[str, Keeping] = {
    "count": "count",
    "sum": "sum",
    "avg": "sum",
    "min": "order",
    "max": "order",
}
_REFUSED_CLAUSES = {
    "VALUES": "VALUES",
    "HAVING": "HAVING",
    "ORDER": "ORDER BY",
    "LIMIT": "LIMIT",
    "WINDOW": "A window function",
}
_SHOWN_CHARACTERS = 100


@dataclass(frozen=True)
class ViewAnalysis:
    """Holds how a view is derived from its table, and what is needed to declare its columns."""

    derivation: Derivation
    # These give each result column's collation, and whether its expression has a CAST.
    collations: list[str]
    casts: list[bool]


def refused(feature: str) -> Unsupported:
    return Unsupported(f"{feature} is not supported in a materialized view.")


def analysis_of(scratch: ScratchDatabase, statement: Statement, schema: Schema) -> ViewAnalysis:
    """Analyse a CREATE MATERIALIZED VIEW whose syntax SQLite has accepted, on a worker thread."""
    start = statement.tokens[find(statement.tokens, "AS") + 1].start
    query = parse(blanked(statement.text[:start]) + statement.text[start:])
    check(scratch, query)
    select = _only_select(query.tokens)
    return _ViewAnalyzer(scratch, query.text, select, _base_of(select, schema)).analysis()


def _only_select(tokens: Tokens) -> Select:
    """Return the query's one SELECT, refusing every form that a view cannot have."""
    try:
        query = parse_query(tokens)
    except UnrecognizedSyntax:
        raise refused("A query of this form") from None
    select = query.selects[0]
    if query.common_tables:
        raise refused("WITH")
    if len(query.selects) > 1:
        raise refused("UNION, INTERSECT or EXCEPT")
    if select.distinct:
        raise refused("SELECT DISTINCT")
    for clause, feature in _REFUSED_CLAUSES.items():
        if clause in select.clauses:
            raise refused(feature)
    if len(select.sources) != 1:
        raise refused("A join" if select.sources else "A query without FROM")
    if any(map(is_query, walk(tokens))):
        raise refused("A subquery")
    if "GROUP" not in select.clauses and not any(map(aggregates, select.items)):
        raise refused("A query with neither GROUP BY nor an aggregate")
    return select


def _base_of(select: Select, schema: Schema) -> Relation:
    [source] = select.sources
    if source.group:
        raise refused("A table-valued function" if source.name else "A FROM in parentheses")
    base = schema.relations.get(source.name)
    if source.name in schema.views or (base and base.derivation):
        raise refused("Reading another view")
    # Key operations write kv without SQL, so they would pass the view by.
    if base is None or source.name == "kv":
        raise refused(f"Reading {source.name}")
    return base


def _before_collate(term: Tokens) -> Tokens:
    """Return the operand of `operand COLLATE name`, or else the term itself.

    In `a = b COLLATE name` the COLLATE applies to `b` alone, so that term is returned whole.
    """
    operand = term[:-2]
    if operand and term[-2].keyword == "COLLATE" and all(t.keyword in ("", ".") for t in operand):
        return unwrapped(operand)
    return term


class _ViewAnalyzer:
    def __init__(self, scratch: ScratchDatabase, text: str, select: Select, base: Relation) -> None:
        self._scratch = scratch
        self._text = text
        self._select = select
        self._base = base
        self._results = [(unwrapped(tokens), alias) for tokens, alias in map(aliased, select.items)]
        self._reads: dict[str, None] = {}
        self._terms: list[Measure] = []
        self._measures: list[Measure] = []

    def analysis(self) -> ViewAnalysis:
        where = self._sql(self._select.clauses.get("WHERE", ()), aliases=True)
        plain = {
            place: self._plain_result(tokens)
            for place, (tokens, _) in enumerate(self._results)
            if not aggregates(tokens)
        }
        grouped = self._grouping_collations(plain)
        outputs, collations = [], []
        for place, (tokens, _) in enumerate(self._results):
            if place not in plain:
                output, sql = self._aggregate(tokens)
            elif place in grouped:
                output, sql = Output("group", len(self._terms)), plain[place]
                self._terms.append(Measure("group", sql, grouped[place]))
            else:
                raise refused(f"The column {self._shown(tokens)}, which is not in GROUP BY,")
            outputs.append(output)
            collations.append(self._collation(sql))
        derivation = Derivation(
            self._base.table.id,
            tuple(self._reads),
            where,
            tuple(self._terms),
            tuple(self._measures),
            tuple(outputs),
        )
        casts = [any(t.word == "CAST" for t in walk(tokens)) for tokens, _ in self._results]
        return ViewAnalysis(derivation, collations, casts)

    def _plain_result(self, tokens: Tokens) -> str:
        if tokens[-1].keyword == "*":
            raise refused("SELECT *")
        return self._sql(tokens)

    def _grouping_collations(self, plain: dict[int, str]) -> dict[int, str]:
        """Map the position of each result column that GROUP BY names to its collation."""
        grouped: dict[int, str] = {}
        for term in map(unwrapped, split(self._select.clauses.get("GROUP", ()))):
            operand = _before_collate(term)
            sql = bare = self._sql(self._meant_by(operand), aliases=True)
            if operand is not term:
                sql = f"({bare}) COLLATE {term[-1].text}"
            whole = bare if operand is term else self._sql(term, aliases=True)
            # Failing `a COLLATE x` itself, the column `a` stands for it.
            wanted = whole if whole in plain.values() else bare
            collation = self._collation(sql)
            places = [place for place, result in plain.items() if result == wanted]
            for place in places:
                grouped.setdefault(place, collation)
            if not any(grouped[place] == collation for place in places):
                raise refused(f"GROUP BY {self._shown(term)}, which is not a result column,")
        return grouped

    def _meant_by(self, term: Tokens) -> Tokens:
        """Resolve a GROUP BY term that is the number or the alias of a result column."""
        if len(term) == 1 and term[0].kind is Kind.NUMBER and term[0].text.isdigit():
            place = int(term[0].text) - 1
            return self._results[place][0] if 0 <= place < len(self._results) else term
        if len(term) == 1 and term[0].is_name and term[0].name not in self._base.by_name:
            return self._aliased(term[0].name) or term
        return term

    def _aliased(self, name: str) -> Tokens | None:
        return next((tokens for tokens, alias in self._results if alias == name), None)

    def _aggregate(self, tokens: Tokens) -> tuple[Output, str]:
        """Analyse an aggregate, and return its output with SQL that has the result's collation."""
        for before, token in pairwise(tokens):
            if token.word in ("OVER", "FILTER") and before.kind is Kind.GROUP:
                raise refused("A window function" if token.word == "OVER" else "FILTER")
        if len(tokens) != 2 or not is_aggregate(tokens[0].name, tokens[1].items):
            raise refused(f"An expression over an aggregate, as {self._shown(tokens)} is,")
        function, argument = tokens[0].name, tokens[1].items
        if function not in _KEEPING:
            raise refused(f"The aggregate {function}()")
        opening = argument[0].keyword if argument else "*"
        if opening == "*":
            return Output("rows", 0), "1"
        keeping = _KEEPING[function]
        if opening == "DISTINCT" and keeping == "sum":
            raise refused(f"{function}(DISTINCT)")
        if opening == "DISTINCT" and keeping == "count":
            function = keeping = "distinct"
        argument = argument[opening in ("DISTINCT", "ALL") :]
        if not argument:
            return Output("rows", 0), "1"
        sql = self._sql(unwrapped(argument))
        compares = keeping in ("distinct", "order")
        measure = Measure(keeping, sql, self._collation(sql) if compares else "BINARY")
        if measure not in self._measures:
            self._measures.append(measure)
        return Output(function, self._measures.index(measure)), f"ifnull({sql}, NULL)"

    def _sql(self, tokens: Tokens, aliases: bool = False) -> str:
        """Rewrite an expression over unqualified columns, spelled alike however it was written.

        `aliases` is for the clauses that can name a result column.
        """
        try:
            return self._rewriter(aliases).rewrite(tokens).sql
        except NotPortable:
            raise refused(self._unrepeatable(tokens, aliases)) from None

    def _rewriter(self, aliases: bool) -> Rewriter:
        return Rewriter(partial(self._resolve, aliases), partial(self._call, aliases))

    def _resolve(self, aliases: bool, _: str | None, name: str) -> str:
        if field := self._base.by_name.get(name):
            self._reads[field.name] = None
            return quoted(field.name)
        if aliases and (expression := self._aliased(name)):
            return f"({self._sql(expression)})"
        if name in TRUTH_VALUES:
            return name
        raise refused(f'A string in double quotes, as "{name[:_SHOWN_CHARACTERS]}" is,')

    def _call(self, aliases: bool, name: str, arguments: Tokens) -> str | None:
        """Rewrite a call. A time function checks its arguments, since a column may hold 'now'."""
        if name in self._scratch.stand_ins:
            return f"{name}({self._sql(arguments, aliases)})"
        if name not in TIME_FUNCTIONS:
            return None
        given = split(arguments)
        if not given[name == "strftime" :]:
            raise refused(f"{name}() of the present time")
        checked = [f"{FIXED_TIME}({self._sql(argument, aliases)})" for argument in given]
        for place, argument in enumerate(given):
            if len(argument) == 1 and argument[0].kind is Kind.STRING:
                with self._scratch.guarded():
                    self._scratch.execute(f"SELECT {checked[place]}")
                checked[place] = argument[0].text
        return f"{name}({', '.join(checked)})"

    def _unrepeatable(self, tokens: Tokens, aliases: bool) -> str:
        """Describe the innermost part of an expression that is to blame for its refusal."""
        for place, token in enumerate(tokens):
            called = place > 0 and tokens[place - 1].is_name and token.kind is Kind.GROUP
            if called and tokens[place - 1].word == "CAST":
                self._sql(token.items[: find(token.items, "AS")], aliases)
            elif token.kind is Kind.GROUP:
                self._sql(token.items, aliases)
            if called:
                try:
                    self._rewriter(aliases).rewrite(tokens[place - 1 : place + 1])
                except NotPortable:
                    return f"The function {tokens[place - 1].name}(), whose value can change,"
            if token.word.startswith("CURRENT_") and token.name not in self._base.by_name:
                return f"{token.word}, whose value changes,"
        return f"The expression {self._shown(tokens)}"

    def _collation(self, sql: str) -> str:
        """Find an expression's collation, by seeing which texts a UNION treats as equal.

        SQLite does not report it, but a UNION uses the collation of its first arm.
        """
        [(kept,)] = self._scratch.execute(
            f"SELECT count(*) FROM (SELECT {sql} FROM {quoted(self._base.name)} WHERE 0 "
            "UNION SELECT 'a' UNION SELECT 'A' UNION SELECT 'a ' UNION SELECT 'a  ')"
        )
        return {4: "BINARY", 3: "NOCASE", 2: "RTRIM"}[kept]

    def _shown(self, tokens: Tokens) -> str:
        return source_text(self._text, tokens)[:_SHOWN_CHARACTERS]
