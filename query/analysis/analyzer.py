"""Builds a statement's shape from its tokens: its table references, filters and join edges.

`shape` says what makes each of those safe. Whatever is not recognised here cuts no rows.
"""

from quorlite.query.analysis.constants import is_constant
from quorlite.query.analysis.ctes import CommonTable
from quorlite.query.analysis.expressions import TRUTH_VALUES, ColumnRef, Rewritten, aggregates
from quorlite.query.analysis.recursion import recursions_of
from quorlite.query.analysis.scope import Scope, TableReference
from quorlite.query.analysis.shape import Condition, FlatSelect, JoinEdge, Shape
from quorlite.query.analysis.subqueries import outer_query_of, with_subqueries
from quorlite.query.parse import syntax
from quorlite.query.parse.statement import QUERIES, Statement
from quorlite.query.parse.syntax import Select, UnrecognizedSyntax
from quorlite.query.parse.tokens import (
    Kind,
    Token,
    Tokens,
    find,
    is_query,
    source_text,
    split,
    tokenize,
    unwrapped,
    walk,
    words,
)
from quorlite.query.schema.model import Schema

_COMPARISONS = ("=", "==", "<", ">", "<=", ">=", "<>", "!=")


def shape_of(statement: Statement, schema: Schema, replaces: bool) -> Shape:
    """Analyse a statement that SQLite has accepted, or raise `UnrecognizedSyntax`.

    `replaces` is true of an UPDATE that may replace rows.
    """
    analyzer = _Analyzer(schema, statement.text, replaces)
    analyzer.statement(statement)
    analyzer.find_recursions()
    # A subquery that is analysed by itself would take such a column for the constant.
    if any(
        name in reference.relation.by_name
        for reference in analyzer.shape.references
        for name in TRUTH_VALUES
    ):
        raise UnrecognizedSyntax("a column is named true or false")
    return analyzer.shape


def _sides(tokens: Tokens, operators: tuple[str, ...]) -> tuple[Tokens, Tokens]:
    """Split an expression at the first of these operators."""
    place = find(tokens, *operators)
    return unwrapped(tokens[:place]), tokens[place + 1 :]


def is_plain(select: Select) -> bool:
    """Say whether each row of a SELECT's FROM and WHERE is one result row, but for DISTINCT."""
    expressions = [*select.items, select.clauses.get("ORDER", ())]
    grouped = select.clauses.keys() & {"GROUP", "HAVING", "VALUES"}
    return not grouped and not any(map(aggregates, expressions))


def _tests_before_deleting(scope: Scope) -> bool:
    """Say whether a DELETE is sure to run all its subqueries before it deletes a row.

    SQLite may put a subquery off until it is needed, but every row needs `column IN (...)`.
    """
    clauses = scope.select.clauses
    return not clauses.keys() & {"SET", "RETURNING"} and all(
        (words(term[-2:-1]) == ("IN",) and scope.column(term[:-2]))
        or not any(is_query(token) or token.keyword == "IN" for token in walk(term))
        for term in syntax.conjuncts(clauses.get("WHERE", ()))
    )


class _Analyzer:
    """Visits every SELECT of a statement and of its views, and fills in `shape`."""

    def __init__(self, schema: Schema, text: str, replaces: bool) -> None:
        self.shape = Shape()
        self._schema = schema
        self._text = self._own_text = text
        self._replaces = replaces
        self._views_seen = self.shape.views = set[str]()
        self._scopes: dict[Token, Scope] = {}
        self._selects: list[Scope] = []
        # These list each mention of what is not a stored table, and each name that a WITH defines.
        self._others: list[str] = []
        self._defined: list[str] = []
        self._own_tables: list[CommonTable] = []
        self._flats: dict[Scope, FlatSelect | None] = {}

    def statement(self, statement: Statement) -> None:
        tokens = statement.tokens
        if statement.verb in QUERIES:
            scope = self._query(tokens, None, own=True)
            if scope and statement.verb_place == 0:
                self.shape.flat = self._only_flat(tokens, scope)
            return
        common_tables, rest = syntax.take_with(tokens)
        self._common_tables(syntax.Query(common_tables, []), own=True)
        if statement.verb in ("UPDATE", "DELETE"):
            change = syntax.parse_change(rest)
            scope = self._select(change, None, compound=True, changes=True)
            self.shape.reads_first = _tests_before_deleting(scope)
            return
        insert = syntax.parse_insert(tokens, statement.verb_place)
        if insert.source:
            self._query(insert.source, None, own=not common_tables)
        self._visit_subqueries(insert.tail, None)
        self.shape.reads_first = not insert.tail

    def find_recursions(self) -> None:
        # Telling which of two tables a name means would need SQLite's rules of scope.
        if self._own_tables and len(set(self._defined)) == len(self._defined):
            found = recursions_of(self._own_tables, self._selects, self._scopes)
            self.shape.recursions = list(found)

    def _only_flat(self, tokens: Tokens, scope: Scope) -> FlatSelect | None:
        """Return the flat SELECT that does all of a query's reading, if there is one."""
        flat, sources, selects = self._flats[scope], scope.select.sources, 1
        if len(sources) == 1 and (group := sources[0].group) and group in self._scopes:
            flat, selects = self._flats[self._scopes[group]], 2
            if flat is None or group.items[0].word != "SELECT":
                return None
            flat.outer_query = outer_query_of(tokens, group, flat.scope)
            if flat.outer_query is None:
                return None
        if flat is None or len(self._selects) != selects + len(flat.subqueries):
            return None
        return (
            flat
            if len(flat.scope.references) + len(flat.subqueries) == len(self.shape.references)
            else None
        )

    def _common_tables(self, query: syntax.Query, own: bool) -> None:
        """Visit the tables of a WITH, which is the statement's `own` if in no subquery or view."""
        references, selects, others = self.shape.references, self._selects, self._others
        for name, definition in query.common_tables.items():
            # Telling which of the two a mention means would need SQLite's rules of scope.
            if name in self._schema.relations or name in self._schema.views:
                raise UnrecognizedSyntax("a common table has the name of a stored one")
            self._defined.append(name)
            first_reference, first_select, first_other = len(references), len(selects), len(others)
            arms = self._arms(definition[-1].items, None)
            if own:
                within = (
                    selects[first_select:],
                    range(first_reference, len(references)),
                    others[first_other:],
                )
                self._own_tables.append(CommonTable(definition, arms, *within))

    def _query(self, tokens: Tokens, outer: Scope | None, own: bool = False) -> Scope | None:
        """Visit a query, and return its scope if it is a single SELECT."""
        scopes = self._arms(tokens, outer, own)
        return scopes[0] if len(scopes) == 1 else None

    def _arms(self, tokens: Tokens, outer: Scope | None, own: bool = False) -> list[Scope]:
        """Visit a query, and return the scope of each SELECT of its compound."""
        query = syntax.parse_query(tokens)
        self._common_tables(query, own)
        return [self._select(select, outer, len(query.selects) > 1) for select in query.selects]

    def _visit_subqueries(self, tokens: Tokens, outer: Scope | None) -> None:
        for place, token in enumerate(tokens):
            if is_query(token):
                if scope := self._query(token.items, outer):
                    self._scopes[token] = scope
            elif token.items:
                self._visit_subqueries(token.items, outer)
            elif token.keyword == "IN" and tokens[place + 1].kind is not Kind.GROUP:
                qualified = words(tokens[place + 2 : place + 3]) == (".",)
                self._mention(tokens[place + (3 if qualified else 1)].name, "")

    def _mention(self, name: str, alias: str) -> TableReference | None:
        """Add a reference for a stored table's name. A view is visited instead, and gives None."""
        if relation := self._schema.relations.get(name):
            self.shape.references.append(
                TableReference(len(self.shape.references), relation, alias)
            )
            return self.shape.references[-1]
        self._others.append(name)
        if name in self._schema.views and name not in self._views_seen:
            self._views_seen.add(name)
            text, self._text = self._text, self._schema.sql_of[name]
            tokens = tokenize(self._text)
            self._query(tokens[find(tokens, "AS") + 1 :], None)
            self._text = text
        return None

    def _source(self, source: syntax.FromItem) -> TableReference | None:
        """Visit one item of a FROM, and return its reference if it is a stored table."""
        self.shape.using.update(source.using)
        self.shape.natural |= "NATURAL" in source.join
        group = source.group
        if group is None:
            return self._mention(source.name, source.alias)
        if source.name:
            self._others.append(source.name)
            self._visit_subqueries(group.items, None)
        elif is_query(group):
            self._visit_subqueries([group], None)
        else:
            for inner in syntax.parse_sources(group.items):
                self._source(inner)
                self._visit_subqueries(inner.on, None)
        return None

    def _select(
        self, select: Select, outer: Scope | None, compound: bool, changes: bool = False
    ) -> Scope:
        """Visit one SELECT. With `changes`, it is an UPDATE or a DELETE of its first table."""
        place = len(self._selects)
        scope = Scope(select, [self._source(source) for source in select.sources], outer)
        self._selects.insert(place, scope)
        if self._text is self._own_text:
            self.shape.scopes.append(scope)
        if changes and scope.references[0]:
            scope.references[0].target = True
        # Rows on either side of these joins can go unmatched, so none is cut.
        reducible = not scope.keeps_both_sides
        for item in select.items:
            self._visit_subqueries(item, scope if reducible else None)
        for name, clause in select.clauses.items():
            # A row that replaces another can be updated again, with values that no replica has.
            correlated = name == "WHERE" or (name == "SET" and not self._replaces)
            self._visit_subqueries(clause, scope if reducible and correlated else None)
        for source in select.sources:
            self._visit_subqueries(source.on, None)
        flat = self._flats[scope] = self._conditions(scope) if reducible else None
        alone = (
            scope.references[0]
            if len(scope.references) == 1 and flat and not flat.subqueries
            else None
        )
        if alone and not (compound or select.distinct) and is_plain(select):
            alone.limit = scope.limit()
        return scope

    def _conditions(self, scope: Scope) -> FlatSelect | None:
        """Take the filters and join edges from a SELECT's ON and WHERE clauses.

        Return it as a flat SELECT if a node could run every term.
        """
        select = scope.select
        joined = list(zip(select.sources, scope.references, strict=True))
        flat = FlatSelect(
            scope,
            [],
            {reference.number for s, reference in joined if reference and "LEFT" in s.join},
        )
        whole = None not in scope.references
        for place, (source, reference) in enumerate(joined):
            left_join = reference.number if reference and "LEFT" in source.join else None
            if reference is None and "LEFT" in source.join:
                continue
            for term in syntax.conjuncts(source.on):
                whole &= self._condition(flat, term, left_join)
            if source.using or "NATURAL" in source.join:
                whole &= self._merged_columns(flat, place, left_join)
        for term in syntax.conjuncts(select.clauses.get("WHERE", ())):
            whole &= self._condition(flat, term, None) or self._subquery_condition(flat, term)
            self._subquery_edges(scope, term)
        return flat if whole else None

    def _condition(self, flat: FlatSelect, term: Tokens, left_join: int | None) -> bool:
        """Take any filter or edge from one term, and say whether a node could run the term."""
        scope = flat.scope
        rewritten = scope.rewrite(term)
        if rewritten is None:
            return False
        own = scope.numbers
        condition = Condition(rewritten, left_join)
        flat.conditions.append(condition)
        left, right = map(scope.column, _sides(term, ("=", "==")))
        if left and right and left.reference != right.reference:
            self._equate(condition, left, right, own)
        # A term with no columns is as true or false of any table's rows.
        subjects = sorted(rewritten.references) or (
            sorted(own)[:1] if left_join is None else [left_join]
        )
        subject = subjects[0] if len(subjects) == 1 else None
        if subject is not None and subject in own and left_join in (None, subject):
            # A row made up by a LEFT JOIN is judged by WHERE too, so only a test that NULLs fail
            # may drop the real rows that it stands in for.
            condition.pushed_down = left_join is not None or subject not in flat.nullable
            if condition.pushed_down or self._rejects_null(scope, term):
                reference = self.shape.references[subject]
                reference.filters.append((rewritten, source_text(self._text, term)))
                self._note_allowed_values(scope, reference, term)
        return rewritten.references <= own

    def _subquery_condition(self, flat: FlatSelect, term: Tokens) -> bool:
        """Add a term that has subqueries, and say whether a node could run it."""
        rewritten, subqueries = with_subqueries(term, flat.scope, self._scopes) or (None, [])
        if not (rewritten and subqueries):
            return False
        flat.conditions.append(Condition(rewritten, None, subqueries=subqueries))
        return rewritten.references <= flat.scope.numbers

    def _merged_columns(self, flat: FlatSelect, place: int, left_join: int | None) -> bool:
        """Add the equalities of a USING or NATURAL join, and say whether a node could run them."""
        scope = flat.scope
        reference, source = scope.references[place], scope.select.sources[place]
        if reference is None or None in scope.references[:place]:
            return False
        own = scope.numbers
        for name in source.using or reference.relation.declared_names:
            earlier = [
                other
                for other in scope.holders(name)
                if other.number < reference.number and name in other.relation.declared_names
            ]
            if not earlier:
                continue
            left, right = (
                ColumnRef(r.number, r.relation.by_name[name].slot) for r in (earlier[0], reference)
            )
            if not all(r.relation.by_name[name].is_portable for r in (earlier[0], reference)):
                return False
            flat.conditions.append(
                Condition(Rewritten(f"{left} = {right}", [left, right]), left_join)
            )
            self._equate(flat.conditions[-1], left, right, own)
        return True

    def _equate(
        self, condition: Condition, left: ColumnRef, right: ColumnRef, own: set[int]
    ) -> None:
        """Add the edges of an equality. That of a LEFT JOIN may cut down only its right side."""
        condition.equality = edge = self.shape.edge_between(left, right)
        for source, target in ((left, right), (right, left)):
            if edge and target.reference in own and condition.left_join in (None, target.reference):
                self.shape.edges.append(JoinEdge(source, target, edge.collation))

    def _subquery_edges(self, scope: Scope, term: Tokens) -> None:
        """Add the edges of a term that is `column IN (SELECT column ...)` or `EXISTS (...)`."""
        inner = self._scopes.get(term[-1])
        if inner is None or len(term) < 2 or not is_plain(inner.select):
            return
        outside = scope.numbers
        inside = inner.numbers
        if words(term[:-1]) == ("EXISTS",):
            for condition in syntax.conjuncts(inner.select.clauses.get("WHERE", ())):
                left, right = map(inner.column, _sides(condition, ("=", "==")))
                if left and right and (edge := self.shape.edge_between(left, right)):
                    for source, target in ((left, right), (right, left)):
                        if source.reference in inside and target.reference in outside:
                            self.shape.edges.append(JoinEdge(source, target, edge.collation))
        elif term[-2].keyword == "IN" and len(inner.select.items) == 1:
            left = scope.column(term[:-2])
            right = inner.column(syntax.aliased(inner.select.items[0])[0])
            edge = self.shape.edge_between(left, right) if left and right else None
            if edge and edge.source.reference in outside and edge.target.reference in inside:
                self.shape.edges.append(JoinEdge(edge.target, edge.source, edge.collation))
                if "LIMIT" not in inner.select.clauses and not inner.keeps_both_sides:
                    self.shape.edges.append(edge)

    @staticmethod
    def _rejects_null(scope: Scope, term: Tokens) -> bool:
        """Say whether a term compares a column with a constant, so that a NULL must fail it."""
        left, right = _sides(term, _COMPARISONS)
        return bool(scope.column(left)) and is_constant(right)

    @staticmethod
    def _note_allowed_values(scope: Scope, reference: TableReference, term: Tokens) -> None:
        """Record the constants of `column = constant` or `column IN (...)`, for a read by key."""
        left, right = _sides(term, ("=", "==", "IN"))
        constants: list[Tokens]
        if term[len(term) - len(right) - 1].keyword == "IN":
            constants = split(right[0].items) if len(right) == 1 else [()]
        elif is_constant(left):
            left, constants = right, [left]
        else:
            constants = [unwrapped(right)]
        column = scope.column(left)
        if column and right and all(map(is_constant, constants)):
            reference.allowed_values.setdefault(column.slot, constants)
