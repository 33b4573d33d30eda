"""Everything that the planner chooses from. Planning itself is plain synchronous code."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from quorlite.query.constants import value_of
from quorlite.query.expressions import ColumnRef
from quorlite.query.parameters import Parameters
from quorlite.query.scope import Limit, Use
from quorlite.query.shape import Link, Shape, is_constant
from quorlite.query.sites import Sites
from quorlite.query.statistics import ColumnStatistics, TableStatistics, filters_key
from quorlite.query.tokens import Tokens

UNMEASURED_WIDTH = 8


@dataclass
class Problem:
    shape: Shape
    # The uses that replicas have rows of, and the slots that the coordinator needs of each.
    uses: list[Use]
    slots: dict[int, tuple[int, ...]]
    sites: Sites
    parameters: Parameters
    # Uses whose rows on the replicas are not the whole truth, since the transaction or the
    # statement changes them. They can be filtered, but nothing can be concluded from them.
    unsettled: set[int]
    # Uses that must be fetched as they are.
    opaque: set[int]
    # How many rows each use that is reached by key can have.
    keyed: dict[int, int]
    # Those of the unsettled uses that the statement may change while it is still reading them.
    changing: set[int]
    statistics: dict[int, TableStatistics] = field(default_factory=dict)

    @property
    def links(self) -> list[Link]:
        usable = {use.number for use in self.uses} - self.opaque
        return [
            link
            for link in dict.fromkeys(self.shape.links)
            if {link.source.use, link.target.use} <= usable
            and link.source.use not in self.unsettled
        ]

    def filters(self, use: Use) -> list[str]:
        return [] if use.number in self.opaque else [rewritten.sql for rewritten, _ in use.filters]

    def filter_slots(self, use: Use) -> set[int]:
        filters = [] if use.number in self.opaque else use.filters
        return {column.slot for rewritten, _ in filters for column in rewritten.columns}

    def described(self, use: Use) -> str:
        written = [] if use.number in self.opaque else [text for _, text in use.filters]
        shown = [
            f"({text})" if len(written) > 1 and " or " in text.lower() else text for text in written
        ]
        return use.label + (" where " + " AND ".join(shown) if shown else "")

    def named(self, column: ColumnRef) -> str:
        use = self.shape.uses[column.use]
        return f"{use.label.rpartition(' ')[2]}.{self.shape.field_of(column).name}"

    def table_rows(self, use: Use) -> float:
        known = self.statistics.get(use.relation.table.id)
        return known.rows if known else 0

    def rows(self, use: Use) -> float:
        """Those that pass its filters."""
        if use.number in self.keyed:
            return self.keyed[use.number]
        known = self.statistics.get(use.relation.table.id)
        return known.matching.get(filters_key(use), known.rows) if known else 0

    def width(self, columns: Iterable[ColumnRef]) -> float:
        width = 1.0
        for column in columns:
            known = self.statistics.get(self.shape.uses[column.use].relation.table.id)
            width += known.widths.get(column.slot, 1) if known else UNMEASURED_WIDTH
        return width

    def row_width(self, use: Use, slots: Collection[int]) -> float:
        return self.width(ColumnRef(use.number, slot) for slot in slots)

    def column(self, column: ColumnRef, collation: str) -> ColumnStatistics | None:
        known = self.statistics.get(self.shape.uses[column.use].relation.table.id)
        return known.columns.get((column.slot, collation)) if known else None

    def first_rows(self, limit: Limit | None) -> int | None:
        """How many rows a LIMIT and its OFFSET reach through, if that can be told."""
        if limit is None:
            return None
        count, offset = self._whole(limit.count), self._whole(limit.offset) if limit.offset else 0
        if count is None or offset is None or count < 0:
            return None
        return min(count + max(offset, 0), 2**62)

    def _whole(self, tokens: Tokens) -> int | None:
        value = value_of(tokens, self.parameters) if is_constant(tokens) else None
        return value if isinstance(value, int) else None
