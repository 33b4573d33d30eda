"""Computes what some rows of a base table add to, or take from, each group of a view.

A change is nothing but counts, so any number of them combine by addition, in any order.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from operator import add

import msgspec

from quorlite.nodes.bulk_insert import insert_rows
from quorlite.protocol.errors import TooLarge
from quorlite.protocol.items import Item, Values
from quorlite.protocol.key_encoding import encode
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.matview.exact_sums import ExactSum, sum_of
from quorlite.query.parse.tokens import quoted
from quorlite.query.schema.inert_columns import bare_columns
from quorlite.query.schema.model import GENERATED, LONGEST_ENTRY_KEY, Derivation, Relation
from quorlite.query.scratch.database import ScratchDatabase

# A view without GROUP BY has one row, and this rowid is its key.
ONLY_ROWID = 1
_LENGTH_BYTES = 4

# A tally counts the rows that have each value, under a key that stands for the value.
Tally = dict[bytes, int]

_pack, _unpack = msgspec.msgpack.encode, msgspec.msgpack.decode


@dataclass(slots=True)
class GroupChange:
    """Holds the counts that some rows add to one group. Removed rows count as negative."""

    # The number of rows comes first, and then the fields of each count or sum.
    totals: list[int]
    # The first tally counts the ways in which rows spell the group, such as 1 or 1.0, and 'a' or
    # 'A'. Each measure that compares values has a tally too.
    tallies: list[Tally]

    def copy(self) -> "GroupChange":
        return GroupChange(self.totals, [dict(tally) for tally in self.tallies])

    def merge(self, other: "GroupChange") -> None:
        self.totals = list(map(add, self.totals, other.totals))
        for tally, more in zip(self.tallies, other.tallies, strict=True):
            for key, count in more.items():
                if total := tally.get(key, 0) + count:
                    tally[key] = total
                else:
                    del tally[key]

    @property
    def is_empty(self) -> bool:
        return not (any(self.totals) or any(self.tallies))


Changes = dict[Item, GroupChange]


def places_of(derivation: Derivation) -> tuple[list[int], int, int]:
    """Return each measure's index among the totals or the tallies, and the number of each."""
    places, totals, tallies = [], 1, 1
    for measure in derivation.measures:
        if measure.keeping in ("count", "sum"):
            places.append(totals)
            totals += len(ExactSum._fields) if measure.keeping == "sum" else 1
        else:
            places.append(tallies)
            tallies += 1
    return places, totals, tallies


def spelling_in(key: bytes) -> list[SqlValue]:
    """Decode a key of a group's first tally into the values of its GROUP BY terms."""
    values: list[SqlValue] = _unpack(key)
    return values


def value_in(key: bytes) -> SqlValue:
    """Decode the value from a key of a tally that is kept in order."""
    end = len(key) - _LENGTH_BYTES
    value: SqlValue = _unpack(key[end - int.from_bytes(key[end:]) : end])
    return value


def _key_in_order(value: SqlValue, collation: str) -> bytes:
    """Return a key that sorts as the value does, and from which the exact value can be read."""
    exact = _pack(value)
    return encode(value, collation) + exact + len(exact).to_bytes(_LENGTH_BYTES)


def _key_of_equals(value: SqlValue, collation: str) -> bytes:
    """Return a key that equal values share. A long one is hashed."""
    key = encode(value, collation)
    return key if len(key) <= LONGEST_ENTRY_KEY else blake2b(key).digest()


class ChangeCalculator:
    """Turns rows of a base table into changes to one view's groups, on a worker thread."""

    def __init__(self, scratch: ScratchDatabase, view: Relation, longest_key: int) -> None:
        assert view.derivation
        self._scratch = scratch
        self._view = view
        self._derivation = view.derivation
        self._longest_key = longest_key

    def changes(self, base: Relation, removed: list[Values], added: list[Values]) -> Changes:
        """Return the changes that a write makes, given its rows as replicas store them."""
        changes: Changes = {}
        for sign, rows in ((-1, removed), (1, added)):
            if rows:
                self.count_into(changes, self._measured(base, rows), sign)
        return {item: change for item, change in changes.items() if not change.is_empty}

    def count_into(self, changes: Changes, measured: Iterable[Values], sign: int) -> None:
        """Add, or with a sign of -1 take away, rows that `measuring_sql` has given."""
        terms = len(self._derivation.terms)
        by_spelling: dict[bytes, list[Values]] = {}
        for row in measured:
            by_spelling.setdefault(_pack(row[:terms]), []).append(row)
        for spelling, rows in by_spelling.items():
            key, shard = self._view.encode_key(rows[0][:terms] or (ONLY_ROWID,))
            self._check_length(max(len(key), len(spelling)), "The terms of GROUP BY")
            change = self._change(spelling, rows, sign)
            earlier = changes.setdefault(Item(self._view.table.id, key, shard), change)
            if earlier is not change:
                earlier.merge(change)

    def _measured(self, base: Relation, rows: list[Values]) -> list[Values]:
        """Evaluate the view's expressions, in a table with the base's affinities and collations."""
        scratch, reads = self._scratch, self._derivation.reads
        fields = [field for field in base.fields if field.name in reads] or base.stored_fields[:1]
        if any(field.slot == GENERATED for field in fields):
            fields = base.fields
        slots = [field.slot for field in fields if field.slot != GENERATED]
        table = f"temp.{quoted(f'quorlite view {self._view.name}')}"
        scratch.execute(f"CREATE TABLE IF NOT EXISTS {table} ({bare_columns(fields)})")
        scratch.execute("BEGIN")
        try:
            with scratch.stored.inert_columns.loading():
                insert_rows(scratch.connection, table, [tuple([r[s] for s in slots]) for r in rows])
            with scratch.guarded(len(self._view.fields)):
                return scratch.execute(self._derivation.measuring_sql(table)).fetchall()
        finally:
            if scratch.connection.in_transaction:
                scratch.execute("ROLLBACK")

    def _change(self, spelling: bytes, rows: Sequence[Values], sign: int) -> GroupChange:
        totals, tallies = [len(rows)], [{spelling: sign * len(rows)}]
        for place, measure in enumerate(self._derivation.measures, len(self._derivation.terms)):
            values = [row[place] for row in rows if row[place] is not None]
            if measure.keeping == "count":
                totals.append(len(values))
            elif measure.keeping == "sum":
                totals += sum_of(map(self._number, values))
            else:
                tally: Tally = {}
                ordered, collation = measure.keeping == "order", measure.collation
                key_of = _key_in_order if ordered else _key_of_equals
                for value in values:
                    key = key_of(value, collation)
                    tally[key] = tally.get(key, 0) + sign
                    if ordered and len(key) > self._longest_key:
                        self._check_length(len(encode(value)), "A value in min() or max()")
                tallies.append(tally)
        return GroupChange(totals if sign > 0 else [-total for total in totals], tallies)

    def _number(self, value: int | float | str | bytes) -> int | float:
        """Convert text or a blob to a number as SQLite's sum() does."""
        if isinstance(value, (int, float)):
            return value
        number: int | float = self._scratch.execute("SELECT sum(?)", (value,)).get
        return number

    def _check_length(self, length: int, what: str) -> None:
        if length > self._longest_key:
            raise TooLarge(
                f"{what} may have {self._longest_key:,} bytes (key_bytes) in a materialized "
                f"view, and a row would give {self._view.name} {length:,}.",
                "key_bytes",
            )
