"""Answers SQLite's calls on a virtual table, from the rows that have been fetched.

The methods that begin with a capital have the names that APSW calls them by.
"""

import heapq
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from typing import Any

import apsw
import msgspec
from msgspec.structs import replace

from quorlite.nodes.orderings import after
from quorlite.protocol.items import Item, Values
from quorlite.protocol.key_encoding import encode, inverted
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.analysis.constants import compared_as
from quorlite.query.search.access import Access, Constraint, Hints, Request, choose_access
from quorlite.query.search.bounds import IndexBounds, item_named
from quorlite.query.search.columns import Column, Columns
from quorlite.query.search.known_rows import (
    ChangedRows,
    Changes,
    KnownRows,
    NeedsBulk,
    RangeUse,
    Run,
)

# The virtual tables in this database pass by the rows that other transactions have locked.
SKIPPING = "quorlite_skipping"
Found = tuple[Item, Values]


@lru_cache(maxsize=4096)
def access_named(text: str) -> Access:
    return msgspec.json.decode(text, type=Access)


class Module:
    """Makes one connection's virtual tables, and holds the state of the statement that it runs."""

    def __init__(self, columns_of: Callable[[str], Columns]) -> None:
        self.hints = Hints()
        self.run = Run({}, 0)
        # SQLite may leave the loops of these accesses before their ends.
        self.stoppable: Collection[Access] = ()
        # Cursors show the rows as a write has changed them, just as real tables would.
        self.changes: Changes | None = None
        self._columns_of = columns_of

    def Connect(
        self, connection: apsw.Connection, module: str, database: str, table: str
    ) -> tuple[str, "VirtualTable"]:
        columns = self._columns_of(table)
        return columns.definition(), VirtualTable(self, columns, database == SKIPPING)

    Create = Connect


class VirtualTable:
    """Stands for one table, and tells SQLite how it can be searched."""

    def __init__(self, module: Module, columns: Columns, skipping: bool) -> None:
        self._module = module
        self._columns = columns
        self._skipping = skipping

    def BestIndexObject(self, info: apsw.IndexInfo) -> bool:
        columns, hints = self._columns, self._module.hints
        constraints, carried, implied = [], [], set()
        for place in range(0 if hints.scans_only else info.nConstraint):
            number, operator = info.get_aConstraint_iColumn(place), info.get_aConstraint_op(place)
            is_limit = operator in (
                apsw.SQLITE_INDEX_CONSTRAINT_LIMIT,
                apsw.SQLITE_INDEX_CONSTRAINT_OFFSET,
            )
            if is_limit or not info.get_aConstraint_usable(place):
                continue
            column = columns.at(number)
            if number in columns.flags:
                implied.add(columns.flags[number].name)
            elif number in columns.carriers:
                field = columns.relation.by_slot[columns.carriers[number]]
                column = Column(field.name, field.slot)
                carried.append(Constraint(place, column, operator, field.collation, False))
            elif (columns.relation.table.id, column.source) not in hints.converted:
                collation = info.get_aConstraint_collation(place).upper()
                is_in = info.get_aConstraintUsage_in(place)
                constraints.append(Constraint(place, column, operator, collation, is_in))
        order = [
            (info.get_aOrderBy_iColumn(place), info.get_aOrderBy_desc(place))
            for place in range(info.nOrderBy)
        ]
        used = [
            columns.all[n].source
            for n in info.colUsed
            if n < len(columns.all) and n not in columns.carriers
        ]
        request = Request(columns, constraints, order, implied, used, self._skipping, carried)
        choice = choose_access(request, hints)
        for number, constraint in enumerate(choice.arguments, 1):
            info.set_aConstraintUsage_argvIndex(constraint.place, number)
        sources = ((choice.access.table, each.column.source) for each in choice.arguments)
        ambiguous = tuple(place for place, source in enumerate(sources) if source in hints.mixed)
        info.idxStr = msgspec.json.encode(replace(choice.access, ambiguous=ambiguous)).decode()
        info.orderByConsumed = choice.ordered and bool(order)
        info.estimatedRows, info.estimatedCost = int(choice.rows), choice.cost
        return True

    def Open(self) -> "Cursor":
        return Cursor(self._module, self._columns)

    def Disconnect(self) -> None:
        pass

    Destroy = Disconnect


class Cursor:
    """Goes through the fetched rows of some ranges, and notes what it uses and what is missing."""

    _changed: ChangedRows

    def __init__(self, module: Module, columns: Columns) -> None:
        self._module = module
        self._columns = columns
        self._rows: Iterator[Found] = iter(())
        self._current: Any = None

    def Filter(self, number: int, name: str, arguments: Sequence[SqlValue]) -> None:
        access, run = access_named(name), self._module.run
        run.step()
        if any(isinstance(arguments[place], (int, float)) for place in access.ambiguous):
            raise NeedsBulk("it compares a number with text")
        known = run.tables[access.table]
        self._changed = run.changed_in(access.table, self._module.changes)
        read = self._by_index if access.index else self._by_key
        if "IN" in access.equal:
            parts = [read(run, known, access, each) for each in self._each_value(access, arguments)]
        else:
            parts = [read(run, known, access, arguments)]
        self._rows = self._sorted(parts, access) if access.order else parts[0]
        self.Next()

    def Next(self) -> None:
        self._current = next(self._rows, None)

    def Eof(self) -> bool:
        return self._current is None

    def Column(self, number: int) -> SqlValue:
        if number == self._columns.handle:
            return self._handle()
        return self._columns.at(number).value_in(self._current[1])

    def Rowid(self) -> int:
        rowid: int = self._current[1][self._columns.relation.rowid_slot]
        return rowid

    def Close(self) -> None:
        pass

    def _each_value(self, access: Access, arguments: Sequence[Any]) -> list[list[SqlValue]]:
        """Return the arguments with each distinct value of a carried list in the list's place."""
        place = access.equal.index("IN")
        slot = self._columns.sources[access.index or ""][place]
        field = self._columns.relation.by_slot[int(slot)]
        values = (
            compared_as(each, field.affinity) for each in msgspec.msgpack.decode(arguments[place])
        )
        distinct = {encode(value, field.collation): value for value in values if value is not None}
        return [[*arguments[:place], each, *arguments[place + 1 :]] for each in distinct.values()]

    def _handle(self) -> int:
        handles = self._module.run.handles
        return handles.setdefault(self._current[0], len(handles))

    def _by_key(
        self, run: Run, known: KnownRows, access: Access, arguments: Sequence[SqlValue]
    ) -> Iterator[Found]:
        item, use = item_named(known.relation, arguments), run.uses[access.table]
        if item is None or (access.skipping and run.skips(known, item)):
            return
        if item in self._changed.rows:
            yield from [(item, row)] if (row := self._changed.rows[item]) else ()
            return
        if not known.knows(item):
            use.missing_items[item] = None
            run.misses += 1
            return
        use.items[item] = access.skipping or use.items.get(item, False)
        if (row := known.values_of(item)) is not None:
            yield item, row

    def _by_index(
        self, run: Run, known: KnownRows, access: Access, arguments: Sequence[SqlValue]
    ) -> Iterator[Found]:
        index = next(each for each in known.relation.searchable if each.name == access.index)
        bounds = IndexBounds(self._columns, index, access, arguments)
        ordering, reverse, skipping = index.ordering, access.reverse, access.skipping
        use, shards, stoppable = run.uses[access.table], bounds.shards(), self._module.stoppable
        count = 0
        for low, high in bounds.ranges()[:: -1 if reverse else 1]:
            start, end = known.reach((ordering, skipping), low, high, reverse)
            used = RangeUse(ordering, start, end, shards, skipping)
            use.ranges.append(used)
            misses_before, count_before = run.misses, count
            for entry, item in self._changed.laid_over(known, ordering, start, end, reverse):
                if skipping and run.skips(known, item):
                    continue
                run.step()
                count += 1
                # SQLite may stop at this row, and has then not depended on what lies beyond it.
                if reverse:
                    used.low = entry
                else:
                    used.high = after(ordering, entry)
                if row := self._changed.rows.get(item):
                    yield item, row
                    continue
                use.items[item] = skipping or use.items.get(item, False)
                yield item, known.values_of(item) or ()
            used.low, used.high = start, end
            if (start, end) == (low, high):
                continue
            rest = (low, start) if reverse else (end, high)
            # Rows that were missing elsewhere may be all that made SQLite come this far.
            if access not in stoppable or run.misses == misses_before:
                rows_before = count - count_before if access in stoppable else None
                missing = RangeUse(ordering, *rest, shards, skipping, reverse, rows_before)
                use.missing_ranges.append(missing)
            run.misses += 1

    def _sorted(self, parts: list[Iterator[Found]], access: Access) -> Iterator[Found]:
        """Merge ranges by the ORDER BY, and sort the rows that the index leaves tied."""
        terms = [(self._columns.at(number), descending) for number, descending in access.order]

        def key_of(found: Found) -> list[bytes]:
            keys = (encode(column.value_in(found[1]), column.collation) for column, _ in terms)
            return [
                inverted(key) if term[1] else key for key, term in zip(keys, terms, strict=True)
            ]

        def in_order(rows: Iterator[Found]) -> Iterator[tuple[list[bytes], Found]]:
            keyed = ((key_of(found), found) for found in rows)
            if access.presorted == len(terms):
                yield from keyed
            for _, tied in groupby(keyed, key=lambda pair: pair[0][: access.presorted]):
                yield from sorted(tied, key=itemgetter(0))

        return map(itemgetter(1), heapq.merge(*map(in_order, parts), key=itemgetter(0)))
