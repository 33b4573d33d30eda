"""Ties a foreign key to the stored tables at its ends, to find parents and children."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import count, product

from quorlite.nodes.computations import compute
from quorlite.protocol.items import Computation, Item, Values
from quorlite.protocol.key_encoding import encode
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.analysis.constants import compared_as
from quorlite.query.parse.tokens import quoted, split, tokenize
from quorlite.query.schema.foreign_keys import ForeignKey, foreign_keys_in
from quorlite.query.schema.model import GENERATED, Field, Relation, Schema, Unique
from quorlite.query.schema.orderings import computation_of

# A query looks for the children of this many parents, by so many of their columns.
KEYS_AT_ONCE, MOST_COLUMNS = 4096, 3
MOST_COMBINATIONS = 256
LOCKING = "FOR UPDATE"


class Columns:
    """Takes the values of some columns from a table's stored rows."""

    def __init__(self, relation: Relation, names: Sequence[str]) -> None:
        self.fields = [relation.declared_names[name] for name in names]
        self.affinities = [field.affinity for field in self.fields]
        self._sources: list[int | Computation] = [
            computation_of(relation, quoted(field.name)) if field.slot == GENERATED else field.slot
            for field in self.fields
        ]

    def of(self, row: Values) -> Values:
        return tuple([row[s] if isinstance(s, int) else compute(s, row) for s in self._sources])


@dataclass(frozen=True, eq=False)
class Link:
    """Describes a foreign key whose parent exists, and has a unique constraint on its columns."""

    key: ForeignKey
    child: Relation
    parent: Relation
    # Without one, the columns are the key of the parent's rows.
    unique: Unique | None
    # This has the place among the foreign key's columns of each part of that key or constraint.
    order: tuple[int, ...]
    collations: tuple[str, ...]

    @cached_property
    def in_child(self) -> Columns:
        return Columns(self.child, self.key.columns)

    @cached_property
    def in_parent(self) -> Columns:
        return Columns(self.parent, self.key.parent_columns)

    @cached_property
    def is_indexed(self) -> bool:
        """Say whether an index of the child can find the children of a parent."""
        pairs = zip(self.in_child.fields, self.in_parent.fields, strict=True)
        # Text that is compared with numbers is in no useful order.
        usable = (one for one, other in pairs if one.affinity != "TEXT" or other.affinity == "TEXT")
        names = {quoted(field.name) for field in usable}
        return any(index.spelled[0] in names for index in self.child.searchable)

    def item_of(self, values: Values) -> Item | None:
        """Return the row or unique entry that these values refer to, or None if one is NULL."""
        if None in values:
            return None
        converted = self.as_in_parent(values)
        parts = list(map(converted.__getitem__, self.order))
        if self.unique:
            return self.parent.entry(self.unique, parts)
        return Item(self.parent.table.id, *self.parent.encode_key(parts))

    def as_in_parent(self, values: Values) -> Values:
        return tuple(map(compared_as, values, self.in_parent.affinities))

    def children_queries(
        self, keys: Sequence[Values], ending: str
    ) -> Iterator[tuple[str, list[SqlValue]]]:
        """Yield queries for whole stored rows, among which are all children of these parents."""
        names = ", ".join(quoted(field.name) for field in self.child.stored_fields)
        for batch in self._batches(keys):
            lists = [_padded(each) for each in zip(*batch, strict=True)][:MOST_COLUMNS]
            numbers = count(1)
            tests = (
                _tests(child, parent, ", ".join(f"?{next(numbers)}" for _ in values))
                for child, parent, values in zip(
                    self.in_child.fields, self.in_parent.fields, lists, strict=False
                )
            )
            select = f"SELECT {names} FROM {quoted(self.child.name)} WHERE"
            arms = [f"{select} {' AND '.join(each)}" for each in product(*tests)]
            # Other arms lock ranges that the deleter of any parent needs too.
            is_shared = len(arms) > 1 and ending == LOCKING
            sql = f"{' UNION ALL '.join(arms)} {'' if is_shared else ending}"
            yield sql, [value for values in lists for value in values]

    def among(self, rows: list[Values], keys: Iterable[Values]) -> list[Values]:
        """Leave out the rows that a query for these parents found by mixing their columns."""
        if len(self.order) == 1:
            return rows
        wanted = set(map(_roughly, keys))
        return [row for row in rows if _roughly(self.in_child.of(row)) in wanted]

    def _batches(self, keys: Sequence[Values]) -> Iterator[list[Values]]:
        """Cut keys into batches. An index is searched for every combination of a batch's values."""
        most = MOST_COMBINATIONS if self.is_indexed and len(self.order) > 1 else math.inf
        batch: list[Values] = []
        columns: list[set[SqlValue]] = [set() for _ in self.order[:MOST_COLUMNS]]
        for key in sorted(keys, key=lambda key: list(map(encode, key))):
            if len(batch) == KEYS_AT_ONCE or math.prod(map(len, columns)) > most:
                yield batch
                batch, columns = [], [set() for _ in columns]
            batch.append(key)
            for column, value in zip(columns, key, strict=False):
                column.add(value)
        yield from [batch] * bool(batch)

    @cached_property
    def orphans_query(self) -> str:
        """Return a query for the values that children have and no parent has."""
        columns = [f"+child.{quoted(field.name)}" for field in self.in_child.fields]
        matches = " AND ".join(
            f"parent.{quoted(self.in_parent.fields[place].name)} = {columns[place]} COLLATE {name}"
            for place, name in zip(self.order, self.collations, strict=True)
        )
        return (
            f"SELECT {', '.join(columns)} FROM main.{quoted(self.child.name)} AS child WHERE NOT "
            f"EXISTS (SELECT 1 FROM main.{quoted(self.parent.name)} AS parent WHERE {matches})"
        )


class Links:
    """Finds a schema's links. SQLite refuses any write that needs a foreign key which is none."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._keys = foreign_keys_in(schema)
        self._links: dict[ForeignKey, Link | None] = {}
        self._of: dict[str, list[Link]] = {}
        self._to: dict[str, list[Link]] = {}

    def of(self, child: Relation) -> list[Link]:
        if child.name not in self._of:
            self._of[child.name] = list(filter(None, map(self.link, self._keys.of(child))))
        return self._of[child.name]

    def to(self, parent: Relation) -> list[Link]:
        if parent.name not in self._to:
            self._to[parent.name] = list(filter(None, map(self.link, self._keys.to(parent))))
        return self._to[parent.name]

    def link(self, key: ForeignKey) -> Link | None:
        if key not in self._links:
            self._links[key] = _linked(key, self._schema)
        return self._links[key]


@lru_cache(maxsize=8)
def links_in(schema: Schema) -> Links:
    return Links(schema)


def _linked(key: ForeignKey, schema: Schema) -> Link | None:
    parent = schema.relations.get(key.parent)
    if parent is None or len(key.columns) != len(key.parent_columns):
        return None
    wanted = [parent.declared_names.get(name) for name in key.parent_columns]
    found: list[tuple[bool, Link]] = []
    for unique, fields, collations in _unique_keys(parent):
        if len(fields) == len(wanted) and set(fields) == set(wanted):
            order = tuple(map(wanted.index, fields))
            is_default = all(
                f and f.collation == c for f, c in zip(fields, collations, strict=True)
            )
            found.append(
                (
                    is_default,
                    Link(
                        key, schema.relations[key.child], parent, unique, order, tuple(collations)
                    ),
                )
            )
    return max(found, key=lambda pair: pair[0])[1] if found else None


def _unique_keys(table: Relation) -> Iterator[tuple[Unique | None, list[Field | None], list[str]]]:
    """Yield each unique constraint's columns and collations, the key of the rows first."""
    for unique in (None, *table.uniques):
        if parts := (unique.parts if unique else table.key):
            yield unique, [table.by_slot[p.slot] for p in parts], [p.collation for p in parts]
        elif unique and not unique.where:
            terms = split(tokenize(unique.terms))
            names = (term[0].name if len(term) == 1 else "" for term in terms)
            yield unique, list(map(table.declared_names.get, names)), list(unique.collations)


def _roughly(values: Values) -> Values:
    """Return what is the same for any values that some affinity or collation would match."""
    numbers = (compared_as(value, "NUMERIC") for value in values)
    return tuple(each.lower().rstrip() if isinstance(each, str) else each for each in numbers)


def _padded(values: Sequence[SqlValue]) -> list[SqlValue]:
    """Return distinct values, repeated to a power of two so that few queries need compiling."""
    distinct = [value for _, value in dict.fromkeys(zip(map(type, values), values, strict=True))]
    return distinct + distinct[-1:] * ((1 << (len(distinct) - 1).bit_length()) - len(distinct))


def _tests(child: Field, parent: Field, values: str) -> list[str]:
    """Return tests, of which one holds wherever SQLite would match a column with these values.

    A parent is referred to by any value that its column would convert to its own. With a query for
    each test, an index on an untyped column serves them both.
    """
    column = quoted(child.name)
    collate = f" COLLATE {parent.collation}" * (child.collation != parent.collation)
    plain, is_numeric = f"{column}{collate} IN ({values})", parent.affinity not in ("TEXT", "BLOB")
    as_number = f"CAST({column} AS NUMERIC) IN ({values})"
    if child.affinity == "TEXT" and is_numeric:
        return [f"({plain} OR {as_number})"]
    if child.affinity == "BLOB" and is_numeric:
        return [plain, f"{column} >= '' AND {as_number}"]
    if child.affinity == "BLOB" and parent.affinity == "TEXT":
        return [plain, f"{column} < '' AND CAST({column} AS TEXT){collate} IN ({values})"]
    return [plain]
