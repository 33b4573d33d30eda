"""Lists the columns of a table's virtual table: the declared ones, and then hidden ones.

SQLite tells a virtual table only of conditions and orders on its columns. So whatever else an index
can serve gets a hidden column, which `expressions` writes into the statement.
"""

from dataclasses import dataclass, replace

from quorlite.nodes.computations import compute
from quorlite.protocol.items import Computation, Term, Values
from quorlite.protocol.key_encoding import encode
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.parse.tokens import (
    Kind,
    Tokens,
    find,
    folded,
    quoted,
    source_text,
    tokenize,
    unwrapped,
    walk,
)
from quorlite.query.schema.introspection import affinity_of
from quorlite.query.schema.model import GENERATED, Field, Index, Relation
from quorlite.query.schema.orderings import computation_of

# This column numbers the rows that a run has met, for a statement that finds the rows to change.
HANDLE = '"quorlite row"'
# What a column or an index term holds: a slot, or else the SQL that computes it.
Source = int | str


@dataclass(frozen=True)
class Column:
    """Describes one column of a virtual table."""

    name: str
    source: Source
    affinity: str = "BLOB"
    collation: str = "BINARY"
    computation: Computation | None = None
    # SQLite asks for an order to find a minimum only if it believes that no value is NULL.
    claims_not_null: bool = False
    # SQLite ignores a hidden column's collation, so such a one gives bytes that sort as it would.
    is_sort_key: bool = False

    def value_in(self, row: Values) -> SqlValue:
        value: SqlValue
        if self.computation:
            value = compute(self.computation, row)
        else:
            value = row[self.source] if isinstance(self.source, int) else 1
        return encode(value, self.collation) if self.is_sort_key and value is not None else value


def may_give_json(expression: str) -> bool:
    """Say whether SQLite may mark an expression's text as JSON, which a column here cannot."""
    return any(t.word == "->" or t.name.startswith("json") for t in walk(tokenize(expression)))


def without_collation(tokens: Tokens) -> tuple[Tokens, str | None]:
    """Split off a COLLATE that applies to the whole of an expression."""
    tokens = unwrapped(tokens)
    if len(tokens) > 2 and tokens[-2].keyword == "COLLATE":
        operand = tokens[:-2]
        if all(token.keyword in ("", ".") for token in operand):
            return unwrapped(operand), tokens[-1].name.upper()
    return tokens, None


class Columns:
    """Holds one virtual table's columns, and says which of them stand for an index's terms."""

    def __init__(self, relation: Relation) -> None:
        self.relation = relation
        self.all = [self._of_field(field) for field in relation.fields[: relation.declared]]
        self.handle = len(self.all)
        self.all.append(Column(HANDLE, HANDLE))
        # Each index term's own column, with its SQL, by source.
        self.terms: dict[Source, tuple[Column, str]] = {}
        # The name of each hidden column, by its source, its collation and `claims_not_null`.
        self.hidden: dict[tuple[Source, str, bool], str] = {}
        # A statement that meets a partial index's condition tests that index's flag, which is 1.
        self.flags: dict[int, Index] = {}
        # A condition on one of these is always true. Its operand lists values for a slot.
        self.carriers: dict[int, int] = {}
        self.sources: dict[str, list[Source]] = {}
        for index in relation.searchable:
            own = [self._add_term(*pair) for pair in zip(index.terms, index.spelled, strict=False)]
            self.sources[index.name] = own + [term.slot or 0 for term in index.terms[len(own) :]]
            if index.where:
                self.flags[len(self.all)] = index
                self.all.append(Column(self._next_name(), ""))
        for slot in sorted(relation.indexed_slots):
            self.carriers[len(self.all)] = slot
            self.all.append(Column(self._next_name(), ""))

    def carrier_of(self, slot: int) -> str | None:
        return next((self.all[n].name for n, each in self.carriers.items() if each == slot), None)

    def at(self, number: int) -> Column:
        """Return a column by SQLite's number for it, where -1 is the rowid."""
        if number >= 0:
            return self.all[number]
        rowid = self.relation.rowid_slot
        return Column("rowid", "" if rowid is None else rowid, "INTEGER")

    def affinity_of(self, source: Source) -> str:
        if isinstance(source, int):
            return self.relation.by_slot[source].affinity
        return self.terms[source][0].affinity if source in self.terms else "BLOB"

    def definition(self) -> str:
        columns = (
            f"{column.name} {column.affinity} "
            + ("HIDDEN" if number >= self.handle else f"COLLATE {column.collation}")
            + " NOT NULL" * column.claims_not_null
            for number, column in enumerate(self.all)
        )
        if self.relation.rowid_slot is None:
            return f"CREATE TABLE x ({', '.join(columns)}, PRIMARY KEY ({HANDLE})) WITHOUT ROWID"
        return f"CREATE TABLE x ({', '.join(columns)})"

    def _of_field(self, field: Field) -> Column:
        name = quoted(field.name)
        if field.slot == GENERATED:
            computation = computation_of(self.relation, name)
            return Column(name, name, field.affinity, field.collation, computation)
        return Column(name, field.slot, field.affinity, field.collation)

    def _add_term(self, term: Term, sql: str) -> Source:
        tokens, _ = without_collation(tokenize(sql))
        field = self.relation.by_name.get(tokens[0].name) if len(tokens) == 1 else None
        text = source_text(sql, tokens)
        column = self._of_field(field) if field else self._of_expression(text, tokens)
        if column is None:
            return text
        self.terms.setdefault(column.source, (column, text))
        collation = term.collation or column.collation
        variants = [] if field else [replace(column, collation="BINARY")]
        if collation != column.collation:
            variants.append(replace(column, collation=collation, is_sort_key=collation != "BINARY"))
        if collation == "BINARY":
            variants.append(replace(column, collation=collation, claims_not_null=True))
        for variant in variants:
            if (
                key := (column.source, variant.collation, variant.claims_not_null)
            ) not in self.hidden:
                self.hidden[key] = self._next_name()
                self.all.append(replace(variant, name=self.hidden[key]))
        return column.source

    def _of_expression(self, sql: str, tokens: Tokens) -> Column | None:
        """Return a column that compares as an expression does, if one can."""
        is_cast = len(tokens) == 2 and tokens[0].word == "CAST"
        names = {token.name for token in walk(tokens) if token.kind is not Kind.GROUP}
        collated = any(
            field.collation != "BINARY" and folded(field.name) in names
            for field in self.relation.fields
        )
        # These would pass a collation on to a comparison.
        if "collate" in names or (collated and (is_cast or tokens[0].word == "+")):
            return None
        affinity = "BLOB"
        if is_cast:
            declared = tokens[1].items[find(tokens[1].items, "AS") + 1 :]
            affinity = affinity_of(" ".join(token.text for token in declared), strict=False)
        return Column("", sql, affinity, computation=computation_of(self.relation, sql))

    def _next_name(self) -> str:
        return f'"quorlite column {len(self.all)}"'
