"""Rewrites the subqueries that need not stop a SELECT from running on the nodes.

One in WHERE can run beside the rows that it tests, once its own table's rows are there. One in FROM
can run by itself, and the coordinator then runs the rest of the statement over its result.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from quorlite.query.analysis.expressions import (
    ColumnRef,
    NotPortable,
    Rewriter,
    Rewritten,
    is_aggregate,
)
from quorlite.query.analysis.scope import Scope, TableReference
from quorlite.query.parse import syntax
from quorlite.query.parse.tokens import (
    Kind,
    Token,
    Tokens,
    find,
    quoted,
    split,
    unwrapped,
    walk,
    words,
)
from quorlite.query.schema.model import ROWID_NAMES

# The values of these aggregates do not depend on the order of the rows.
_AGGREGATES = ("count", "sum", "total", "avg", "min", "max")


@dataclass
class Subquery:
    """Describes a subquery over one table, in a WHERE."""

    reference: TableReference
    # This lists every mention of a column of that table, other than in its filters.
    columns: list[ColumnRef]
    # These pairs of columns are compared. Rows for which a pair differs play no part.
    equalities: list[tuple[ColumnRef, ColumnRef]]
    # This is true of an EXISTS of the rows themselves, to which one row is as good as many.
    any_row: bool

    @property
    def placeholder(self) -> str:
        """Return the text that stands for the table until a plan has placed its rows.

        It cannot be mistaken for the user's, since no statement has a NUL.
        """
        return f"\0{self.reference.number}\0"


@dataclass(frozen=True)
class OuterQuery:
    """Holds a statement's text before and after its one FROM subquery, and that one's columns."""

    before: str
    names: list[str]
    after: str

    def around(self, query: str) -> str:
        """Return the whole statement, with this query in the place of the subquery."""
        columns = ", ".join(f"o{n} AS {quoted(name)}" for n, name in enumerate(self.names))
        return f"{self.before} (SELECT {columns} FROM ({query})) {self.after}"


def with_subqueries(
    term: Tokens, scope: Scope, scopes: Mapping[Token, Scope]
) -> tuple[Rewritten, list[Subquery]] | None:
    """Rewrite a term and its subqueries to run on the nodes, or return None if they cannot.

    The rewritten term lists only the columns from outside the subqueries.
    """
    subqueries: list[Subquery] = []
    mentioned: list[ColumnRef] = []

    def on_query(token: Token, opening: str) -> str:
        if token not in scopes:
            raise NotPortable
        rewriter = _SubqueryRewriter(scopes[token], opening)
        # Only where NULL is as good as false may IN be shown fewer rows than there are.
        if token is term[-1] and opening == "IN" and (tested := scope.column(term[:-2])):
            rewriter.compared_with(tested)
        subqueries.append(rewriter.subquery)
        mentioned.extend(rewriter.outer_columns)
        return rewriter.sql

    try:
        rewritten = Rewriter(scope.resolve, on_query=on_query).rewrite(term)
    except NotPortable:
        return None
    return Rewritten(rewritten.sql, rewritten.columns + mentioned), subqueries


class _SubqueryRewriter:
    """Rewrites one subquery, or raises `NotPortable`. `opening` is the keyword before it."""

    def __init__(self, scope: Scope, opening: str) -> None:
        select, reference = (
            scope.select,
            scope.references[0] if len(scope.references) == 1 else None,
        )
        if reference is None or select.clauses.keys() - {"WHERE", "GROUP", "HAVING"}:
            raise NotPortable
        self._scope = scope
        self._grouping = [scope.column(term) for term in split(select.clauses.get("GROUP", ()))]
        self._aggregates = False
        self._bare: list[ColumnRef] = []
        self.subquery = Subquery(reference, [], [], any_row=False)
        self.outer_columns: list[ColumnRef] = []

        self._items = [syntax.aliased(item)[0] for item in select.items]
        starred = opening == "EXISTS" and [words(item) for item in self._items] == [("*",)]
        items = "1" if starred else ", ".join(map(self._summary, self._items))
        sql = f"SELECT {'DISTINCT ' * select.distinct}{items} FROM {self.subquery.placeholder}"
        sql += self._where()
        if self._grouping:
            sql += " GROUP BY " + self._plain(select.clauses["GROUP"])
        if "HAVING" in select.clauses:
            sql += " HAVING " + self._summary(select.clauses["HAVING"])
        self.sql = f"({sql})"

        self._summarises = self._aggregates or bool(self._grouping)
        loose = [
            c for c in self._bare if c.reference == reference.number and c not in self._grouping
        ]
        one_row = self._aggregates and not self._grouping
        # Any of these would let the order of the rows show.
        if (
            None in self._grouping
            or (self._summarises and loose)
            or (opening not in ("EXISTS", "IN") and not one_row)
        ):
            raise NotPortable
        self.subquery.any_row = opening == "EXISTS" and not self._summarises

    def compared_with(self, tested: ColumnRef) -> None:
        """Record that the subquery's result is compared with this column, by IN."""
        given = self._scope.column(self._items[0])
        if given and (given in self._grouping or not self._summarises):
            self.subquery.equalities.append((tested, given))

    def _where(self) -> str:
        scope, terms = self._scope, []
        filters = {rewritten.sql for rewritten, _ in self.subquery.reference.filters}
        for term in syntax.conjuncts(scope.select.clauses.get("WHERE", ())):
            if (rewritten := scope.rewrite(term)) and rewritten.sql in filters:
                continue
            terms.append(f"({self._plain(term)})")
            place = find(term, "=", "==")
            left, right = scope.column(term[:place]), scope.column(term[place + 1 :])
            if left and right:
                self.subquery.equalities.append((left, right))
        return f" WHERE {' AND '.join(terms)}" if terms else ""

    def _plain(self, tokens: Tokens) -> str:
        return self._record_columns(Rewriter(self._scope.resolve).rewrite(tokens))

    def _summary(self, tokens: Tokens) -> str:
        """Rewrite an expression that may have aggregates, and note the columns outside them."""
        if words(tokens[-1:]) == ("*",):
            raise NotPortable
        rewritten = Rewriter(self._scope.resolve, self._aggregate).rewrite(tokens)
        self._bare += rewritten.columns
        return self._record_columns(rewritten)

    def _aggregate(self, name: str, arguments: Tokens) -> str | None:
        if not (name in _AGGREGATES and is_aggregate(name, arguments)):
            return None
        self._aggregates = True
        return f"{name}({self._plain(arguments)})"

    def _record_columns(self, rewritten: Rewritten) -> str:
        for column in rewritten.columns:
            own = column.reference == self.subquery.reference.number
            (self.subquery.columns if own else self.outer_columns).append(column)
        return rewritten.sql


def outer_query_of(statement: Tokens, source: Token, scope: Scope) -> OuterQuery | None:
    """Return the statement around `source`, or None if the two cannot run apart.

    `source` is a subquery that is the statement's whole FROM, and `scope` is its scope.
    """
    # An order, or JSON's hidden subtype, might not pass through one more layer of SELECT.
    if scope.select.clauses.keys() & {"ORDER", "LIMIT"} or any(map(_is_json, walk([source]))):
        return None
    try:
        names = [alias or _name_of(scope.column, item) for item, alias in scope.results()]
    except NotPortable:
        return None
    if len(set(names)) < len(names) or set(names) & {*ROWID_NAMES, "true", "false"}:
        return None
    place = statement.index(source)
    return OuterQuery(spelled(statement[:place]), names, spelled(statement[place + 1 :]))


def _is_json(token: Token) -> bool:
    return token.keyword in ("->", "->>") or (token.is_name and "json" in token.name)


def _name_of(column: Callable[[Tokens], ColumnRef | None], item: Tokens) -> str:
    if not column(item):
        raise NotPortable
    return unwrapped(item)[-1].name


def spelled(tokens: Tokens, names_only: bool = False) -> str:
    """Return tokens as SQL, with their parameters named as in a fragment.

    With `names_only`, SQLite cannot take a double-quoted name that it lacks for a string.
    """

    def text(token: Token) -> str:
        if names_only and token.text[0] == '"':
            return "`" + token.text[1:-1].replace('""', '"').replace("`", "``") + "`"
        if token.kind is Kind.GROUP:
            return f"({spelled(token.items, names_only)})"
        return f":p{token.number}" if token.kind is Kind.PARAMETER else token.text

    return " ".join(map(text, tokens))
