"""Rewrites a statement so that a virtual table hears of what only an unusual index can serve.

An indexed expression becomes a hidden column, and conditions that imply a partial index's get its
flag added. Each change is made only where it cannot alter a result.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise

from quorlite.protocol.sql_values import SqlValue
from quorlite.query.analysis.constants import is_constant, literal_value
from quorlite.query.analysis.expressions import is_name
from quorlite.query.analysis.scope import Scope, TableReference
from quorlite.query.analysis.shape import Shape
from quorlite.query.parse.definition_text import Edit
from quorlite.query.parse.syntax import aliased, conjuncts, ordering
from quorlite.query.parse.tokens import (
    Kind,
    Token,
    Tokens,
    is_query,
    quoted,
    source_text,
    split,
    tokenize,
    unwrapped,
    walk,
)
from quorlite.query.schema.model import Relation
from quorlite.query.search.columns import Column, Columns, may_give_json, without_collation
from quorlite.query.search.database import PACK

_COMPARISONS = ("=", "==", "<", "<=", ">", ">=")
_SEARCHABLE = (*_COMPARISONS, "IS", "IN", "BETWEEN", "ISNULL", "NOTNULL")
# These bind no tighter than a comparison does.
_LOOSE = (*_SEARCHABLE, "<>", "!=", "NOT", "LIKE", "GLOB", "MATCH", "REGEXP", "AND", "OR", "FROM")
_PATTERNS = ("LIKE", "GLOB")
_LITERALS = (Kind.NUMBER, Kind.STRING, Kind.BLOB)
_SYNONYMS = {"==": "=", "!=": "<>"}
MOST_CARRIED = 50
_NOT_NULL = ("IS", "NOT", "NULL")

# Two expressions are the same if their forms are equal.
Form = tuple[object, ...]
# A literal comes with its type, since 1 and 1.0 are different expressions.
Constant = tuple[type, SqlValue]


def constants_of(relation: Relation) -> set[Constant]:
    """Return the literals in a table's index definitions, for which a parameter may stand."""
    texts = (text for index in relation.searchable for text in (*index.spelled, index.where))
    tokens = (token for text in texts for token in walk(tokenize(text)))
    return {_constant(token) for token in tokens if token.kind in _LITERALS}


def index_edits(
    text: str,
    shape: Shape,
    scope: Scope,
    columns_of: Callable[[Relation], Columns],
    parameters: Mapping[int, Constant],
) -> Iterator[Edit]:
    """Yield the edits of one SELECT. `parameters` has the values of some of them, by number."""
    replaced = set()
    for place, reference in enumerate(scope.references):
        if reference and not reference.target and not scope.keeps_both_sides:
            rewriter = _Rewriter(
                text, shape, scope, reference, columns_of(reference.relation), parameters
            )
            for edit in rewriter.edits(place):
                if edit.start == edit.end or edit.start not in replaced:
                    replaced.update([edit.start] * (edit.start < edit.end))
                    yield edit


def _constant(token: Token) -> Constant:
    value = literal_value([token])
    return type(value), value


def _outside_case(tokens: Tokens, keywords: tuple[str, ...]) -> list[int]:
    """Return the places of these keywords that are in no parentheses and no CASE."""
    places, depth = [], 0
    for place, token in enumerate(tokens):
        depth += (token.keyword == "CASE") - (token.keyword == "END")
        if depth == 0 and token.keyword in keywords:
            places.append(place)
    return places


def _disjuncts(tokens: Tokens) -> list[Tokens]:
    tokens = unwrapped(tokens)
    cuts = [-1, *_outside_case(tokens, ("OR",)), len(tokens)]
    return [tokens[start + 1 : end] for start, end in pairwise(cuts)]


def _tests_in(condition: Tokens) -> Iterator[Tokens]:
    """Yield the parts of a condition that AND and OR put together."""
    for term in conjuncts(condition):
        arms = _disjuncts(term)
        yield from arms if len(arms) == 1 else (test for arm in arms for test in _tests_in(arm))


def _lists_json(group: Token) -> bool:
    """Say whether a subquery gives the values of `json_each`, which have no type or collation."""
    names = [token.name for token in group.items[:4] if token.kind is not Kind.GROUP]
    return names == ["select", "value", "from", "json_each"] and len(group.items) == 5


class _Rewriter:
    """Finds the edits for one table reference."""

    def __init__(
        self,
        text: str,
        shape: Shape,
        scope: Scope,
        reference: TableReference,
        columns: Columns,
        parameters: Mapping[int, Constant],
    ) -> None:
        self._text = text
        self._shape = shape
        self._scope = scope
        self._reference = reference
        self._columns = columns
        self._parameters = parameters
        self._terms = {
            self._form(tokenize(sql), in_definition=True): column
            for column, sql in columns.terms.values()
        }

    def edits(self, place: int) -> Iterator[Edit]:
        select = self._scope.select
        # A LEFT JOIN can make up a row, in which an expression need not be NULL as a column is.
        if "LEFT" in select.sources[place].join:
            conditions = [select.sources[place].on]
        else:
            inner = (source.on for source in select.sources if "LEFT" not in source.join)
            conditions = [*inner, select.clauses.get("WHERE", ())]
            yield from self._order_edits()
        yield from self._flag_edits([term for each in conditions for term in conjuncts(each)])
        for term in (term for each in conditions for term in conjuncts(each)):
            if carried := self._carried(term):
                yield Edit(term[0].start, term[0].start, " (")
                yield Edit(term[-1].end, term[-1].end, f") AND {carried} ")
        for condition in conditions:
            for test in _tests_in(condition):
                yield from self._comparison_edits(test)

    def _carried(self, term: Tokens) -> str | None:
        """Return a condition that tells a cursor of a row comparison, or of a short IN list.

        SQLite itself tells it only of a row's first value, and will not let it sort under an IN.
        """
        if len(term) < 3 or term[-1].kind is not Kind.GROUP:
            return None
        operator, values = term[-2].keyword, split(term[-1].items)
        is_list = operator == "IN" and self._scope.select.clauses.keys() >= {"ORDER", "LIMIT"}
        is_row = operator in ("<", "<=", ">", ">=") and len(term) == 3 and len(values) > 1
        if not (is_list or is_row) or not 0 < len(values) <= MOST_CARRIED:
            return None
        named = [
            self._scope.column(each) for each in (split(term[0].items) if is_row else [term[:-2]])
        ]
        slots = [each.slot for each in named if each and each.reference == self._reference.number]
        carrier = self._columns.carrier_of(slots[0]) if named and len(slots) == len(named) else None
        if carrier is None or not all(map(is_constant, values)):
            return None
        listed = source_text(self._text, term[-1].items)
        if is_list:
            return f"{self._qualified(carrier)} IS NOT {PACK}({listed})"
        return f"{self._qualified(carrier)} <> {PACK}('{operator}', {str(slots)[1:-1]}, {listed})"

    def _comparison_edits(self, test: Tokens) -> Iterator[Edit]:
        places = _outside_case(test, _LOOSE)
        if not places or test[places[0]].keyword not in (*_SEARCHABLE, *_PATTERNS):
            return
        operator, left, right = test[places[0]].keyword, test[: places[0]], test[places[0] + 1 :]
        following = [test[place].keyword for place in places[1:]]
        # Each side that may be replaced comes with the operands that it is compared with.
        sides: list[tuple[Tokens, list[Tokens]]] = []
        is_list = len(right) == 1 and right[0].kind is Kind.GROUP and not is_query(right[0])
        is_list |= len(right) == 1 and _lists_json(right[0])
        is_not_null = tuple(token.keyword for token in test[places[0] :]) == _NOT_NULL
        if operator in _PATTERNS or not right or is_not_null or (operator == "IN" and is_list):
            sides = [(left, [])]
        elif operator == "BETWEEN" and following == ["AND"]:
            sides = [(left, [test[places[0] + 1 : places[1]], test[places[1] + 1 :]])]
        elif operator != "IN" and not following:
            sides = [(left, [right]), (right, [left])]
        for side, others in sides:
            operand, _ = without_collation(side)
            column = self._terms.get(self._form(operand))
            if (
                column
                and not column.name
                and all(self._is_neutral(column, each) for each in others)
            ):
                yield from self._replacement(operand, column, column.collation, False)

    def _is_neutral(self, column: Column, operand: Tokens) -> bool:
        """Say whether an operand compares with an expression as it does with its hidden column.

        An expression would take the operand's affinity and collation, and a column would not.
        """
        operand = unwrapped(operand)
        while len(operand) > 2 and operand[-2].keyword == "COLLATE":
            operand = unwrapped(operand[:-2])
        if named := self._scope.column(operand):
            field = self._shape.field_of(named)
            unconverted = field.affinity == "BLOB" or column.affinity != "BLOB"
            return unconverted and field.collation == "BINARY"
        if not operand or is_name(operand) or operand[0].word in ("CAST", "+"):
            return False
        return not (len(operand) == 1 and operand[0].kind is Kind.GROUP)

    def _order_edits(self) -> Iterator[Edit]:
        select = self._scope.select
        if select.distinct or "GROUP" in select.clauses:
            return
        named = {alias: item for item, alias in map(aliased, reversed(select.items)) if alias}
        for term in split(select.clauses.get("ORDER", ())):
            whole = ordering(term)[0]
            operand, collation = without_collation(whole)
            if len(operand) == 1 and operand[0].is_name:
                # A star may bring another table's column of that name, which would come first.
                if len(select.sources) > 1 and any(item[-1].word == "*" for item in select.items):
                    continue
                operand = named.get(operand[0].name, operand)
            if column := self._terms.get(self._form(operand)):
                yield from self._replacement(whole, column, collation or column.collation, False)
        if len(select.sources) == len(select.items) == 1:
            yield from self._extreme_edits(select.items[0])

    def _extreme_edits(self, item: Tokens) -> Iterator[Edit]:
        expression, alias = aliased(item)
        for name, arguments in pairwise(walk(expression)):
            if name.word in ("MIN", "MAX") and arguments.items and not is_query(arguments):
                operand, collation = without_collation(arguments.items)
                column = self._terms.get(self._form(operand))
                is_binary = column and (collation or column.collation) == "BINARY"
                nested = any(map(is_query, walk(expression)))
                if column and is_binary and not (nested or may_give_json(str(column.source))):
                    not_null = name.word == "MIN"
                    edits = list(self._replacement(arguments.items, column, "BINARY", not_null))
                    yield from edits
                    if edits and alias is None:
                        alias = quoted(source_text(self._text, item))
                        yield Edit(item[-1].end, item[-1].end, f" AS {alias} ")

    def _flag_edits(self, terms: list[Tokens]) -> Iterator[Edit]:
        if not (self._columns.flags and terms):
            return
        for arms in map(_disjuncts, terms):
            for arm in arms if len(arms) > 1 else ():
                yield from self._flag_edits(conjuncts(arm))
        known = {form for term in terms for form in self._implied_by(term)}
        for number, index in self._columns.flags.items():
            needed = ([*_disjuncts(term), term] for term in conjuncts(tokenize(index.where)))
            if all(any(self._form(arm, True) in known for arm in arms) for arms in needed):
                flag = self._qualified(self._columns.all[number].name)
                last = max(terms, key=lambda term: term[-1].end)
                yield Edit(last[0].start, last[0].start, " (")
                yield Edit(last[-1].end, last[-1].end, f") AND {flag} = 1 ")

    def _implied_by(self, term: Tokens) -> Iterator[Form]:
        yield self._form(term)
        places = _outside_case(term, _LOOSE)
        keywords = [term[place].keyword for place in places]
        if not places or keywords not in (*([each] for each in _SEARCHABLE), ["BETWEEN", "AND"]):
            return
        left, right = term[: places[0]], term[places[0] + 1 :]
        if keywords[0] in ("=", "==") and len(left) == 1 and not left[0].is_name:
            yield (*self._form(right), "=", *self._form(left))
        if keywords[0] in (*_COMPARISONS, "BETWEEN", "NOTNULL", "IN"):
            for side in (left, right) if keywords[0] in _COMPARISONS else (left,):
                yield (*self._form(side), *_NOT_NULL)
                yield (*self._form(side), "NOTNULL")

    def _replacement(
        self, tokens: Tokens, column: Column, collation: str, not_null: bool
    ) -> Iterator[Edit]:
        if name := self._columns.hidden.get((column.source, collation, not_null)):
            yield Edit(tokens[0].start, tokens[-1].end, self._qualified(name))

    def _qualified(self, name: str) -> str:
        return f" {quoted(self._reference.alias)}.{name} "

    def _form(self, tokens: Tokens, in_definition: bool = False) -> Form:
        return self._flat_form(unwrapped(tokens), in_definition)

    def _flat_form(self, tokens: Tokens, in_definition: bool) -> Form:
        """Return tokens without what cannot matter, and with this reference's columns resolved."""
        form: list[object] = []
        scope, reference, qualifier = self._scope, self._reference, None
        for token, following in zip(tokens, [*tokens[1:], None], strict=False):
            if token.keyword == "." or (following and following.keyword == "."):
                qualifier = qualifier if token.keyword == "." else token.name
                continue
            field = reference.relation.by_name.get(token.name) if token.is_name else None
            if token.kind is Kind.GROUP:
                form.append(self._flat_form(token.items, in_definition))
            elif field and not (following and following.kind is Kind.GROUP):
                unqualified = qualifier is None and not scope.merges_columns
                is_own = (
                    in_definition
                    or qualifier == reference.alias
                    or (unqualified and token.name in reference.relation.declared_names)
                )
                form.append(field if is_own else token)
            elif token.kind in _LITERALS:
                form.append(_constant(token))
            elif token.kind is Kind.PARAMETER:
                form.append(self._parameters.get(token.number, token))
            elif token.kind is Kind.QUOTED or qualifier:
                form.append(token)
            else:
                form.append(_SYNONYMS.get(token.word, token.word))
            qualifier = None
        return tuple(form)
