"""Holds everything that a plan is chosen from, so that planning needs no I/O."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from quorlite.query.analysis.expressions import ColumnRef
from quorlite.query.analysis.scope import Limit, TableReference
from quorlite.query.analysis.shape import JoinEdge, Shape
from quorlite.query.parse.parameters import Parameters
from quorlite.query.planner.replica_choice import ReplicaChoice
from quorlite.query.planner.statistics import ColumnStatistics, TableStatistics, filters_key

UNMEASURED_WIDTH = 8


@dataclass
class PlannerInput:
    """Describes one run of a statement: its shape, parameters, replicas and statistics.

    Table references are named by their numbers in all the sets and dictionaries but `statistics`,
    which is by table id.
    """

    shape: Shape
    # These are the references that replicas have rows of, and the slots that the coordinator needs
    # of each.
    references: list[TableReference]
    slots: dict[int, tuple[int, ...]]
    sites: ReplicaChoice
    parameters: Parameters
    # The transaction or the statement changes these references' tables, so the replicas' rows are
    # not the whole truth. They can be filtered, but cannot give the keys of a semijoin.
    unsettled: set[int]
    # These references must be fetched with no filter, limit or semijoin.
    opaque: set[int]
    # This is the most rows that each reference can have, if it is read by key.
    keyed: dict[int, int]
    # The statement may change these unsettled references while it is still reading them.
    changing: set[int]
    statistics: dict[int, TableStatistics] = field(default_factory=dict)

    @property
    def edges(self) -> list[JoinEdge]:
        """Return the join edges along which a semijoin is safe in this run."""
        usable = {reference.number for reference in self.references} - self.opaque
        return [
            edge
            for edge in dict.fromkeys(self.shape.edges)
            if {edge.source.reference, edge.target.reference} <= usable
            and edge.source.reference not in self.unsettled
        ]

    def reference_of(self, column: ColumnRef) -> TableReference:
        return self.shape.references[column.reference]

    def filters(self, reference: TableReference) -> list[str]:
        """Return the SQL of the conditions that can be tested where a reference's rows are."""
        return (
            []
            if reference.number in self.opaque
            else [rewritten.sql for rewritten, _ in reference.filters]
        )

    def filter_slots(self, reference: TableReference) -> set[int]:
        """Return the slots that a reference's filters read."""
        filters = [] if reference.number in self.opaque else reference.filters
        return {column.slot for rewritten, _ in filters for column in rewritten.columns}

    def described(self, reference: TableReference) -> str:
        """Return a reference and its filters as EXPLAIN shows them."""
        written = [] if reference.number in self.opaque else [text for _, text in reference.filters]
        shown = [
            f"({text})" if len(written) > 1 and " or " in text.lower() else text for text in written
        ]
        return reference.label + (" where " + " AND ".join(shown) if shown else "")

    def named(self, column: ColumnRef) -> str:
        """Return a column's qualified name as EXPLAIN shows it."""
        reference = self.reference_of(column)
        return f"{reference.label.rpartition(' ')[2]}.{self.shape.field_of(column).name}"

    def table_rows(self, reference: TableReference) -> float:
        """Return the rows of a reference's whole table, or 0 if it has not been measured."""
        known = self.statistics.get(reference.relation.table.id)
        return known.rows if known else 0

    def rows(self, reference: TableReference) -> float:
        """Estimate how many rows of a reference pass its filters."""
        if reference.number in self.keyed:
            return self.keyed[reference.number]
        known = self.statistics.get(reference.relation.table.id)
        return known.matching.get(filters_key(reference), known.rows) if known else 0

    def width(self, columns: Iterable[ColumnRef]) -> float:
        """Estimate the bytes that a row of these columns takes on the network."""
        width = 1.0
        for column in columns:
            known = self.statistics.get(self.reference_of(column).relation.table.id)
            width += known.widths.get(column.slot, 1) if known else UNMEASURED_WIDTH
        return width

    def row_width(self, reference: TableReference, slots: Collection[int]) -> float:
        return self.width(ColumnRef(reference.number, slot) for slot in slots)

    def column(self, column: ColumnRef, collation: str) -> ColumnStatistics | None:
        """Return a column's statistics under a collation, if they have been measured."""
        known = self.statistics.get(self.reference_of(column).relation.table.id)
        return known.columns.get((column.slot, collation)) if known else None

    def first_rows(self, limit: Limit | None) -> int | None:
        """Return a LIMIT plus its OFFSET, or None if those set no known bound."""
        return limit.first_rows(self.parameters) if limit else None
