"""Which rows of which tables a statement can depend on.

Every mention of a table is a use. A use's rows may be cut down in three ways: by the conditions
on it alone, by its first rows under a LIMIT, and along a edge, to the rows whose column equals
that of some remaining row of another use. Each cut drops only rows that can be in no result, and
whose absence lets no new row through. So the user's own statement gives the same answer on any
database that has at least the rows that are left.
"""

from dataclasses import dataclass, field

from quorlite.query.analysis.expressions import ColumnRef, Rewritten
from quorlite.query.analysis.recursion import Recursion
from quorlite.query.analysis.scope import Scope, TableReference
from quorlite.query.analysis.subqueries import OuterQuery, Subquery
from quorlite.query.schema.model import Field

_NUMERIC = ("INTEGER", "REAL", "NUMERIC")


@dataclass(frozen=True)
class JoinEdge:
    """Of `target`'s use, only rows that equal some remaining `source` can matter."""

    source: ColumnRef
    target: ColumnRef
    collation: str


@dataclass
class Condition:
    rewritten: Rewritten
    # The use whose LEFT JOIN it decides. Otherwise it must hold of every result row.
    left_join: int | None
    equality: JoinEdge | None = None
    # Whether filtering its use has already seen to it.
    pushed_down: bool = False
    subqueries: list[Subquery] = field(default_factory=list)


@dataclass
class FlatSelect:
    """One SELECT over tables, all of whose conditions can run on a node."""

    scope: Scope
    conditions: list[Condition]
    nullable: set[int]
    # The rest of the statement, if this is a subquery in its FROM.
    outer_query: OuterQuery | None = None

    @property
    def subqueries(self) -> list[Subquery]:
        return [subquery for condition in self.conditions for subquery in condition.subqueries]


@dataclass
class Shape:
    references: list[TableReference] = field(default_factory=list)
    edges: list[JoinEdge] = field(default_factory=list)
    flat: FlatSelect | None = None
    recursions: list[Recursion] = field(default_factory=list)
    # Whether the statement is done with reading before it changes a row.
    reads_first: bool = False
    # SQLite's authorizer is not told of the columns that USING and NATURAL compare.
    using: set[str] = field(default_factory=set)
    natural: bool = False

    def field_of(self, column: ColumnRef) -> Field:
        return self.references[column.reference].relation.by_slot[column.slot]

    def edge_between(self, left: ColumnRef, right: ColumnRef) -> JoinEdge | None:
        one, other = self.field_of(left), self.field_of(right)
        # Between a numeric column and any other, SQLite converts text before it compares.
        if (one.affinity in _NUMERIC) != (other.affinity in _NUMERIC):
            return None
        return JoinEdge(left, right, one.collation)
