"""Splits a flat SELECT into what the nodes send and the final stage that the coordinator runs.

For an aggregate, each node groups by every column that is still needed afterwards. That may be
finer than the statement's own GROUP BY, and is then still right: the coordinator groups again.
"""

import re
from dataclasses import dataclass, field

from quorlite.query.analysis.expressions import (
    ColumnRef,
    NotPortable,
    Rewriter,
    Rewritten,
    aggregates,
    has_collate,
    is_aggregate,
)
from quorlite.query.analysis.scope import Limit
from quorlite.query.analysis.shape import FlatSelect, Shape
from quorlite.query.parse.tokens import Tokens, split, unwrapped
from quorlite.query.scratch.database import JOINED

# An expression that starts with one of these may have an affinity or a collation.
_INHERITING = ("cast", "+", "likely", "unlikely", "likelihood")
# To another JSON function, the result of one is more than the text that a node would send.
_GIVES_JSON = re.compile(r"json|->")
_TAKES_JSON = re.compile(r"json|subtype")
_FAILURE = "abs(-9223372036854775807 - 1)"


@dataclass
class FinalStage:
    """Holds the coordinator's query over the joined rows, and what the nodes must send for it."""

    # The coordinator runs this on the nodes' rows.
    sql: str = ""
    # This maps each output's expression on the nodes to its column definition at the coordinator.
    outputs: dict[str, str] = field(default_factory=dict)
    # Those expressions read the `needed` columns. The `carried` ones are sent as they are.
    needed: dict[ColumnRef, None] = field(default_factory=dict)
    carried: dict[ColumnRef, None] = field(default_factory=dict)
    # If this is true, the nodes group by `grouping` and send partial aggregates.
    grouped: bool = False
    grouping: list[str] = field(default_factory=list)
    # This counts the grouping terms that are more than a column.
    computed: int = 0
    limit: Limit | None = None
    # These are the columns that rows are grouped by, and each aggregate's argument if a column.
    grouped_by: set[ColumnRef] = field(default_factory=set)
    aggregated: list[ColumnRef | None] = field(default_factory=list)

    def ignores_unmatched(self, reference: int) -> bool:
        """Say whether extra rows in which a LEFT JOIN left this reference NULL change no group."""
        return (
            self.grouped
            and all(column.reference != reference for column in self.grouped_by)
            and all(column and column.reference == reference for column in self.aggregated)
        )


def column_definition(shape: Shape, column: ColumnRef) -> str:
    """Define a column that converts and compares its values as the stored one does."""
    known = shape.field_of(column)
    return f"{column} {known.affinity} COLLATE {known.collation}"


def final_stage_of(shape: Shape) -> FinalStage | None:
    """Split a statement, or return None if only the coordinator can run it.

    If its aggregates cannot be split, the nodes send the joined rows ungrouped.
    """
    flat = shape.flat
    if flat is None or not shape.references or "WINDOW" in flat.scope.select.clauses:
        return None
    select = flat.scope.select
    summarises = (
        select.distinct
        or bool(select.clauses.keys() & {"GROUP", "HAVING"})
        or any(map(aggregates, [*select.items, select.clauses.get("ORDER", ())]))
    )
    for grouped in (True, False) if summarises else (False,):
        try:
            final_stage = _Splitter(shape, flat, grouped).split()
        except NotPortable:
            continue
        final_stage.limit = None if summarises else flat.scope.limit()
        if flat.outer_query:
            final_stage.sql = flat.outer_query.around(final_stage.sql)
        return final_stage
    return None


class _Splitter:
    """Splits one SELECT, and raises `NotPortable` if it cannot."""

    def __init__(self, shape: Shape, flat: FlatSelect, grouped: bool) -> None:
        self._shape = shape
        self._scope = flat.scope
        self._select = flat.scope.select
        self._result = FinalStage(grouped=grouped)
        self._results = flat.scope.results()
        self._aliases: list[str | None] = []
        self._grouped_expressions = self._expressions_grouped_by() if grouped else set()

    def split(self) -> FinalStage:
        result, clauses = self._result, self._select.clauses
        items = [
            f"{self._on_coordinator(tokens)} AS o{n}" for n, (tokens, _) in enumerate(self._results)
        ]
        self._aliases = [alias for _, alias in self._results]
        sql = f"SELECT {'DISTINCT ' * self._select.distinct}{', '.join(items)} FROM {JOINED}"
        if "GROUP" in clauses:
            sql += " GROUP BY " + ", ".join(map(self._on_coordinator, split(clauses["GROUP"])))
        if "HAVING" in clauses:
            sql += " HAVING " + self._on_coordinator(clauses["HAVING"])
        if keys := self._scope.sort_keys():
            sql += " ORDER BY " + ", ".join(
                f"{key + 1 if isinstance(key, int) else self._on_coordinator(key)} {manner}"
                for key, manner in keys
            )
        if limit := clauses.get("LIMIT"):
            bounds = split(limit, lambda token: token.keyword == "OFFSET")
            sql += " LIMIT " + " OFFSET ".join(map(self._on_coordinator, bounds))
        result.sql = sql
        if _TAKES_JSON.search(sql) and any(map(_GIVES_JSON.search, result.outputs)):
            raise NotPortable
        for column in result.carried:
            result.needed[column] = None
            result.grouped_by.add(column)
            result.outputs[str(column)] = column_definition(self._shape, column)
            # Values that compare equal can still be told apart by what is done with them later.
            result.grouping.append(f"{column} COLLATE BINARY")
            if self._shape.field_of(column).affinity == "BLOB":
                result.grouping.append(f"typeof({column})")
        if not result.outputs:
            result.outputs["NULL"] = "nothing_needed"
        return result

    def _expressions_grouped_by(self) -> set[str]:
        """Return the GROUP BY terms, other than columns, that the nodes can compute and send."""
        expressions = set()
        for term in map(unwrapped, split(self._select.clauses.get("GROUP", ()))):
            if len(term) == 1 and term[0].text.isdigit():
                term = self._results[int(term[0].text) - 1][0]
            elif len(term) == 1 and not self._scope.holders(term[0].name):
                term = next((e for e, alias in self._results if alias == term[0].name), term)
            term = unwrapped(term)
            rewritten = self._scope.rewrite(term)
            inherits = term[0].name in _INHERITING or has_collate(term) or self._scope.column(term)
            if rewritten and rewritten.columns and not inherits:
                expressions.add(rewritten.sql)
        return expressions

    def _resolve(self, qualifier: str | None, name: str) -> ColumnRef | str:
        if qualifier is None and name in self._aliases and not self._scope.holders(name):
            return f"o{self._aliases.index(name)}"
        return self._scope.resolve(qualifier, name)

    def _on_coordinator(self, tokens: Tokens) -> str:
        """Rewrite an expression to run on the joined rows, and note the columns that it needs."""
        if self._grouped_expressions and (
            whole := self._grouped_by(self._scope.rewrite(unwrapped(tokens)))
        ):
            return whole
        rewritten = Rewriter(self._resolve, self._call).rewrite(tokens)
        self._result.carried.update(dict.fromkeys(rewritten.columns))
        return rewritten.sql

    def _on_node(self, tokens: Tokens) -> Rewritten:
        return Rewriter(self._scope.resolve).rewrite(tokens)

    def _output(self, expression: str, read: Rewritten, collation: str = "BINARY") -> str:
        """Have the nodes send an expression, and return its column's name in the joined rows."""
        outputs = self._result.outputs
        self._result.needed.update(dict.fromkeys(read.columns))
        outputs.setdefault(expression, f"p{len(outputs)} BLOB COLLATE {collation}")
        return outputs[expression].partition(" ")[0]

    def _call(self, name: str, arguments: Tokens) -> str | None:
        """Return the coordinator's SQL for a call, or None to rewrite the call as usual.

        An aggregate becomes a partial one on the nodes, and another that combines those.
        """
        if not is_aggregate(name, arguments):
            read = self._scope.rewrite(arguments)
            return self._grouped_by(read and Rewritten(f"{name}({read.sql})", read.columns))
        opening = arguments[0].keyword if arguments else ""
        if opening == "ALL":
            arguments = arguments[1:]
        # Grouping loses only duplicates, which DISTINCT ignores anyway.
        if not self._result.grouped or opening == "DISTINCT":
            return f"{name}({self._on_coordinator(arguments)})"
        read = self._on_node(arguments)
        if has_collate(arguments):
            raise NotPortable
        self._result.aggregated.append(self._scope.column(arguments))
        if name == "count":
            return f"coalesce(sum({self._output(f'count({read.sql})', read)}), 0)"
        if name in ("sum", "total"):
            return f"{name}({self._partial_sum(name, read)})"
        if name == "avg":
            total, count = (
                self._partial_sum("total", read),
                self._output(f"count({read.sql})", read),
            )
            return f"(total({total}) / sum({count}))"
        if name in ("min", "max"):
            collations = {self._shape.field_of(column).collation for column in read.columns}
            if collations - {"BINARY"} and not self._scope.column(arguments):
                raise NotPortable
            partial = self._output(f"{name}({read.sql})", read, min(collations, default="BINARY"))
            return f"{name}({partial})"
        raise NotPortable

    def _partial_sum(self, function: str, read: Rewritten) -> str:
        """Have the nodes send a partial sum, and return the name of its column.

        Opposite infinities add up to NULL, which would pass for a node with nothing to add. The
        fragment fails instead, and the statement then runs on the rows themselves.
        """
        failure = f"CASE WHEN count({read.sql}) THEN {_FAILURE} END"
        return self._output(f"ifnull({function}({read.sql}), {failure})", read)

    def _grouped_by(self, read: Rewritten | None) -> str | None:
        """Return the coordinator's SQL for an expression, if the statement groups by it."""
        if read is None or read.sql not in self._grouped_expressions:
            return None
        if read.sql not in self._result.outputs:
            self._result.grouping += [read.sql, f"typeof({read.sql})"]
            self._result.computed += 1
            self._result.grouped_by.update(read.columns)
        # Like the expression, this has no affinity and no collation.
        return f"ifnull({self._output(read.sql, read)}, NULL)"
