"""From a row as SQLite shows it, generated columns and all, to the items that it occupies."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import apsw

from quorlite.nodes.sqlite import connect
from quorlite.protocol.items import Item, Values, Write
from quorlite.query.schema import Relation, Unique
from quorlite.query.tokens import quoted


class RowKeys:
    """For a worker's thread."""

    def __init__(self, relation: Relation, uniques: Sequence[Unique]) -> None:
        self._relation = relation
        self._uniques = uniques
        self._places = relation.places
        self._probe: apsw.Connection | None = None

    def stored(self, shown: Values) -> Values:
        if self._places is None:
            return shown
        return tuple(None if place is None else shown[place] for place in self._places)

    def writes(self, shown: Values) -> list[Write]:
        """The row itself, and then its entry in each hidden table."""
        row = self.stored(shown)
        item = self._relation.item(row)
        if not self._uniques:
            return [Write(item, row)]
        entries = (Write(entry, (item.key, item.shard)) for entry in self._entries(shown, row))
        return [Write(item, row), *entries]

    def close(self) -> None:
        if self._probe:
            self._probe.close()

    def _entries(self, shown: Values, row: Values) -> Iterator[Item]:
        for unique in self._uniques:
            if unique.parts:
                values = tuple(row[part.slot] for part in unique.parts)
            else:
                values = self._computed(unique, shown)
            if values and (entry := self._relation.entry(unique, values)):
                yield entry

    def _computed(self, unique: Unique, shown: Values) -> Values:
        """Have SQLite work out an index's expressions, in a table that holds only this row."""
        table = quoted(self._relation.name)
        if self._probe is None:
            self._probe = connect()
            fields = self._relation.fields
            # The WHERE of a partial index may name the rowid.
            columns = (
                f"{quoted(f.name)} {f.affinity} COLLATE {f.collation}"
                + " PRIMARY KEY" * (f.slot == self._relation.rowid_slot)
                for f in fields
            )
            self._probe.execute(f"CREATE TABLE {table} ({', '.join(columns)})")
        self._probe.execute(f"DELETE FROM {table}")
        self._probe.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(shown))})", shown)
        found = None
        # A row that the expression fails on was only attempted: SQLite did not take it either.
        with suppress(apsw.SQLError):
            query = f"SELECT {unique.terms} FROM {table} WHERE {unique.where or 1}"
            found = self._probe.execute(query).fetchone()
        return found or ()
