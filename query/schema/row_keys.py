"""Finds the items that a stored row occupies: its own, and an entry for each unique value."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from quorlite.nodes.sqlite import connect
from quorlite.protocol.items import Item, Values
from quorlite.query.parse.tokens import quoted
from quorlite.query.schema.errors import ROW_FAILURES
from quorlite.query.schema.inert_columns import InertColumns, bare_columns
from quorlite.query.schema.model import Relation, Unique


class RowKeys:
    """Finds the items of one table's rows. It may run SQLite, so use it on a worker's thread."""

    def __init__(self, relation: Relation, uniques: Sequence[Unique]) -> None:
        self._relation = relation
        self._uniques = uniques
        self._evaluator: _ExpressionEvaluator | None = None

    def items(self, row: Values) -> list[Item]:
        """Give the row's own item, and then its entry in each hidden table."""
        item = self._relation.item(row)
        return [item, *self.entries(row)] if self._uniques else [item]

    def close(self) -> None:
        if self._evaluator:
            self._evaluator.connection.close()

    def entries(self, row: Values) -> Iterator[Item]:
        for unique in self._uniques:
            if unique.parts:
                values = tuple(row[part.slot] for part in unique.parts)
            else:
                self._evaluator = self._evaluator or _ExpressionEvaluator(self._relation)
                values = self._evaluator.terms(unique, row)
            if values and (entry := self._relation.entry(unique, values)):
                yield entry


class _ExpressionEvaluator:
    """Has SQLite work out an index's expressions, in a table that holds one row at a time."""

    def __init__(self, relation: Relation) -> None:
        self.connection = connect()
        self._inert_columns = InertColumns(self.connection)
        self._slots = relation.slots
        self._table = quoted(relation.name)
        self._row: Values | None = None
        # The WHERE of a partial index may name the rowid.
        columns = bare_columns(relation.fields, relation.rowid_slot)
        self.connection.execute(f"CREATE TABLE {self._table} ({columns})")

    def terms(self, unique: Unique, row: Values) -> Values:
        """Return a row's values in an index, or nothing if it is left out or a term fails."""
        execute, table = self.connection.execute, self._table
        if row is not self._row:
            self._row, values = row, [row[slot] for slot in self._slots]
            execute(f"DELETE FROM {table}")
            with self._inert_columns.loading():
                execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(values))})", values)
        found = None
        with suppress(*ROW_FAILURES):
            query = f"SELECT {unique.terms} FROM {table} WHERE {unique.where or 1}"
            found = execute(query).fetchone()
        return found or ()
