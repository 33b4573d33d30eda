"""Defines table references, and resolves the names in one SELECT to their columns."""

from dataclasses import dataclass, field

from quorlite.query.analysis.constants import is_constant, value_of
from quorlite.query.analysis.expressions import (
    TRUTH_VALUES,
    ColumnRef,
    NotPortable,
    Rewriter,
    Rewritten,
    is_name,
)
from quorlite.query.parse.parameters import Parameters
from quorlite.query.parse.syntax import Select, aliased, ordering
from quorlite.query.parse.tokens import (
    Kind,
    Token,
    Tokens,
    find,
    folded,
    quoted,
    split,
    unwrapped,
    words,
)
from quorlite.query.schema.model import ROWID_NAMES, Relation


@dataclass
class Limit:
    """Says that only the first rows in this order matter. The bounds are as the user wrote them."""

    order: str
    count: Tokens
    offset: Tokens

    def first_rows(self, parameters: Parameters) -> int | None:
        """Return the count plus the offset, or None if those set no known bound."""
        count, offset = (
            value_of(bound, parameters) if is_constant(bound) else None if bound else 0
            for bound in (self.count, self.offset)
        )
        if not (isinstance(count, int) and isinstance(offset, int)) or count < 0:
            return None
        return min(count + max(offset, 0), 2**62)


@dataclass(eq=False)
class TableReference:
    """Describes one mention of a table in a statement, and which of its rows can matter there."""

    number: int
    relation: Relation
    alias: str
    # Each filter is given as the nodes run it, and as the user wrote it.
    filters: list[tuple[Rewritten, str]] = field(default_factory=list)
    # Each of these slots must equal one of its constants.
    allowed_values: dict[int, list[Tokens]] = field(default_factory=dict)
    limit: Limit | None = None
    # This is true if the statement changes these rows.
    target: bool = False

    @property
    def label(self) -> str:
        name = self.relation.name
        return name if self.alias in ("", folded(name)) else f"{name} {self.alias}"


class Scope:
    """Resolves the names in one SELECT, as SQLite would.

    `references` has an entry for each item of the FROM, which is None for a subquery, a view or a
    function.
    """

    def __init__(
        self, select: Select, references: list[TableReference | None], outer: "Scope | None"
    ) -> None:
        self.select = select
        self.references = references
        # These are the numbers of the table references in this SELECT's own FROM.
        self.numbers = {reference.number for reference in references if reference}
        self.outer = outer
        self.merges_columns = any(s.using or "NATURAL" in s.join for s in select.sources)
        self.keeps_both_sides = any(s.join & {"RIGHT", "FULL"} for s in select.sources)
        self._aliases = {aliased(item)[1] for item in select.items}
        self._holders: dict[str, list[TableReference]] = {}
        for reference in filter(None, references):
            for name in reference.relation.by_name:
                self._holders.setdefault(name, []).append(reference)

    def holders(self, name: str) -> list[TableReference]:
        """Return the references of this SELECT that have a column of this name."""
        return self._holders.get(name, [])

    def resolve(self, qualifier: str | None, name: str) -> ColumnRef | str:
        """Return the column that a name means, or raise `NotPortable` if that is in any doubt."""
        holders = [
            reference for reference in self.holders(name) if qualifier in (None, reference.alias)
        ]
        opaque = None in self.references
        if qualifier is None and holders:
            if name in ROWID_NAMES and len(self.references) > 1:
                raise NotPortable
            # After USING, a shared name means the column of the leftmost table that has it,
            # unless that table's row can be missing.
            if self.merges_columns and (opaque or self.keeps_both_sides):
                raise NotPortable
            if self.merges_columns:
                holders = holders[:1]
        if len(holders) == 1:
            column = holders[0].relation.by_name[name]
            if not column.is_portable:
                raise NotPortable
            return ColumnRef(holders[0].number, column.slot)
        if holders or opaque or (qualifier is None and name in self._aliases):
            raise NotPortable
        if not self.outer and qualifier is None and name in TRUTH_VALUES:
            return name
        if self.outer and all(source.alias != qualifier for source in self.select.sources):
            return self.outer.resolve(qualifier, name)
        raise NotPortable

    def rewrite(self, tokens: Tokens) -> Rewritten | None:
        """Rewrite an expression to run on the nodes, or return None if it cannot run there."""
        try:
            return Rewriter(self.resolve).rewrite(tokens)
        except NotPortable:
            return None

    def column(self, tokens: Tokens) -> ColumnRef | None:
        """Return the column that an expression names, if it is nothing more than that."""
        tokens = unwrapped(tokens)
        if not is_name(tokens):
            return None
        rewritten = self.rewrite(tokens)
        return rewritten.columns[0] if rewritten and rewritten.columns else None

    def results(self) -> list[tuple[Tokens, str | None]]:
        """Return each result column's expression and alias, with stars spelled out."""
        results: list[tuple[Tokens, str | None]] = []
        for item in self.select.items:
            if words(item[-2:]) not in (("*",), (".", "*")):
                results.append(aliased(item))
                continue
            if self.merges_columns or None in self.references:
                raise NotPortable
            for reference in filter(None, self.references):
                if len(item) == 1 or item[-3].name == reference.alias:
                    names = reference.relation.declared_names
                    results += [(self._spelled(reference.alias, name), name) for name in names]
        return results

    def sort_keys(self) -> list[tuple[int | Tokens, str]]:
        """Return each ORDER BY term as a result's place or an expression, and how it sorts."""
        aliases = [alias for _, alias in self.results()]
        keys: list[tuple[int | Tokens, str]] = []
        for term in split(self.select.clauses.get("ORDER", ())):
            expression, manner = ordering(term)
            core, collated = unwrapped(expression), manner
            while len(core) > 2 and core[-2].keyword == "COLLATE":
                core, collated = unwrapped(core[:-2]), f"COLLATE {core[-1].text} {collated}"
            if len(core) == 1 and core[0].is_name and core[0].name in aliases:
                keys.append((aliases.index(core[0].name), collated))
            elif len(core) == 1 and core[0].kind is Kind.NUMBER and core[0].text.isdigit():
                keys.append((int(core[0].text) - 1, collated))
            else:
                keys.append((expression, manner))
        return keys

    def limit(self) -> Limit | None:
        """Return the SELECT's own ORDER BY and LIMIT, if they can run on a node."""
        if (bounds := self.bounds()) is None:
            return None
        terms = []
        try:
            results = self.results()
            for key, manner in self.sort_keys():
                rewritten = self.rewrite(results[key][0] if isinstance(key, int) else key)
                if not (rewritten and rewritten.columns and rewritten.references <= self.numbers):
                    return None
                terms.append(f"({rewritten.sql}) {manner}")
        except NotPortable:
            return None
        return Limit(", ".join(terms), bounds.count, bounds.offset)

    def bounds(self) -> Limit | None:
        """Return the SELECT's LIMIT, without its order."""
        if not (clause := self.select.clauses.get("LIMIT")):
            return None
        bounds = split(clause, lambda token: token.keyword in (",", "OFFSET"))
        if find(clause, ",") < len(clause):
            bounds.reverse()
        return Limit("", bounds[0], bounds[1] if len(bounds) > 1 else ())

    @staticmethod
    def _spelled(alias: str, column: str) -> Tokens:
        dot = Token(Kind.SYMBOL, ".")
        dot.word = dot.keyword = "."
        return [Token(Kind.QUOTED, quoted(alias)), dot, Token(Kind.QUOTED, quoted(column))]
