"""Parses the one form of SELECT that reads a partition: some columns, and a condition on a row.

No row's fate depends on another's, so the partitions together give what the statement would.
"""

from contextlib import closing
from dataclasses import dataclass

import apsw

from quorlite.nodes.sqlite import SQLITE_FAILURES, connect
from quorlite.protocol.errors import NotFound, SqlError, Unsupported
from quorlite.query.analysis.expressions import TRUTH_VALUES, NotPortable, Rewriter
from quorlite.query.parse.parameters import Parameters
from quorlite.query.parse.statement import Statement
from quorlite.query.parse.tokens import Token, Tokens, find, folded, split, words
from quorlite.query.parse.variables import OverflowBindings
from quorlite.query.schema.errors import place_of, translated
from quorlite.query.schema.model import GENERATED, Field, Relation, Schema
from quorlite.query.schema.staleness import require_built

_FORM = (
    "Partitions are read with SELECT columns FROM table WHERE condition. The condition may use "
    "one row's stored columns, parameters and deterministic functions, and no subquery."
)


@dataclass(frozen=True)
class PartitionSelect:
    """Holds the table, the columns and the condition of a partition's SELECT."""

    relation: Relation
    fields: list[Field]
    condition: Tokens
    parameters: Parameters

    def condition_on(self, alias: str) -> str:
        """Return the condition as SQL over a replica's stored row that has this alias."""

        def resolve(_: str | None, name: str) -> str:
            if name in TRUTH_VALUES and name not in self.relation.by_name:
                return name
            if not (field := _stored_field(self.relation, name)).is_portable:
                raise SqlError(f"no such collation sequence in this SQLite, for {field.name}")
            return f"{alias}.c{field.slot}"

        try:
            return Rewriter(resolve).rewrite(self.condition).sql or "1"
        except NotPortable:
            raise Unsupported(_FORM) from None


def partition_select(
    statement: Statement, parameters: Parameters, schema: Schema
) -> PartitionSelect:
    """Take a statement apart, refusing it unless it has the form that partitions allow."""
    tokens = statement.tokens
    start = find(tokens, "FROM")
    items, source = split(tokens[1:start]), tokens[start + 1 :]
    plain = tokens[0].word == "SELECT" and not (statement.explain or statement.locking)
    if not (plain and source and source[0].is_name and words(source[1:2]) in ((), ("WHERE",))):
        raise Unsupported(_FORM)
    relation = _relation(schema, source[0])
    if relation.derivation:
        require_built(schema, relation)
    fields = [field for item in items for field in _fields(relation, item)]
    # Only a well-formed condition is sure to stay inside the parentheses that it is put in.
    _compile(statement, parameters, schema.sql_of[folded(relation.name)])
    select = PartitionSelect(relation, fields, source[2:], parameters)
    select.condition_on("checked")
    return select


def _relation(schema: Schema, table: Token) -> Relation:
    if table.name in schema.relations:
        return schema.relations[table.name]
    if table.name in schema.views:
        raise Unsupported(
            f"{table.text[:100]} is a view, which has no shards to read. Read its tables, or "
            "store its rows with CREATE TABLE ... AS SELECT."
        )
    raise NotFound(f"There is no table {table.text[:100]} in this snapshot.")


def _fields(relation: Relation, item: Tokens) -> list[Field]:
    if words(item) == ("*",):
        fields = [f for f in relation.fields[: relation.declared] if f.slot != GENERATED]
    elif len(item) == 1 and item[0].is_name:
        fields = [_stored_field(relation, item[0].name)]
    else:
        raise Unsupported(_FORM)
    return fields


def _stored_field(relation: Relation, name: str) -> Field:
    if name not in relation.by_name:
        raise SqlError(f"no such column: {name[:100]}")
    field = relation.by_name[name]
    if field.slot == GENERATED:
        raise Unsupported(
            f"The column {field.name} is generated, and a partition has only stored columns."
        )
    return field


def _compile(statement: Statement, parameters: Parameters, definition: str) -> None:
    """Have SQLite compile the statement against the empty table, to report any error in it."""
    with closing(connect()) as connection:
        connection.execute(definition)
        overflow = OverflowBindings(statement.text, parameters.values)
        overflow.define_in(connection)
        try:
            connection.execute(overflow.sql, overflow.bindings, explain=1)
        except SQLITE_FAILURES as failure:
            if isinstance(failure, apsw.Error):
                overflow.correct(failure)
            raise translated(failure, place_of(failure, statement)) from None
