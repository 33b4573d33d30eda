"""Defines a statement's shape, which says which rows of which tables it can depend on.

Every mention of a table is a table reference. Its rows may be cut down in three ways: by its
filters, which are the conditions on it alone; to its first rows under a LIMIT; and along a join
edge, to the rows whose column equals that of some remaining row of another reference. Each cut
drops only rows that can be in no result, and whose absence lets no new row through. So the user's
own statement gives the same answer on any database that has at least the rows that are left.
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
    """Says that a row of `target`'s reference matters only if it equals a remaining `source`."""

    source: ColumnRef
    target: ColumnRef
    collation: str


@dataclass
class Condition:
    """Holds one term of a WHERE or an ON clause, rewritten to run on the nodes."""

    rewritten: Rewritten
    # If it is in the ON of a LEFT JOIN, this is the reference on the right. Otherwise the condition
    # must hold of every result row.
    left_join: int | None
    equality: JoinEdge | None = None
    # This is true if a reference's filter already does all that the condition does.
    pushed_down: bool = False
    subqueries: list[Subquery] = field(default_factory=list)


@dataclass
class FlatSelect:
    """Describes one SELECT over stored tables, all of whose conditions can run on the nodes."""

    scope: Scope
    conditions: list[Condition]
    # These references are the right sides of LEFT JOINs.
    nullable: set[int]
    # This is the rest of the statement, if the SELECT is a subquery in its FROM.
    outer_query: OuterQuery | None = None

    @property
    def subqueries(self) -> list[Subquery]:
        return [subquery for condition in self.conditions for subquery in condition.subqueries]


@dataclass
class Shape:
    """Holds a statement's table references, and the join edges and recursions between them."""

    references: list[TableReference] = field(default_factory=list)
    edges: list[JoinEdge] = field(default_factory=list)
    # This SELECT does all of the statement's reading. Without one, nothing joins on the nodes.
    flat: FlatSelect | None = None
    recursions: list[Recursion] = field(default_factory=list)
    # These are the SELECTs of the statement's own text, without those of its views.
    scopes: list[Scope] = field(default_factory=list)
    # It reads these views. None means that this could not be told.
    views: set[str] | None = None
    # This is true if the statement has done all its reading before it changes a row.
    reads_first: bool = False
    # SQLite's authorizer is not told of the columns that USING and NATURAL compare.
    using: set[str] = field(default_factory=set)
    natural: bool = False

    def field_of(self, column: ColumnRef) -> Field:
        return self.references[column.reference].relation.by_slot[column.slot]

    def edge_between(self, left: ColumnRef, right: ColumnRef) -> JoinEdge | None:
        """Return the edge for `left = right`, or None if the comparison may convert a value."""
        one, other = self.field_of(left), self.field_of(right)
        # Between a numeric column and any other, SQLite converts text before it compares.
        if (one.affinity in _NUMERIC) != (other.affinity in _NUMERIC):
            return None
        return JoinEdge(left, right, one.collation)
