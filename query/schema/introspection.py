"""Reads a table's definition back from SQLite, and decides how its rows are stored."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import apsw
from msgspec.structs import replace

from quorlite.protocol.catalog import Column, Table
from quorlite.protocol.errors import SqlError, Unsupported
from quorlite.protocol.items import Term
from quorlite.query.parse.definition_text import TableText
from quorlite.query.parse.tokens import folded, quoted, source_text, tokenize, walk
from quorlite.query.schema.indexes import DeclaredIndex, indexes_of
from quorlite.query.schema.model import (
    DISABLED_COLLATION,
    GENERATED,
    ROWID_NAMES,
    Field,
    KeyPart,
    Numbering,
    Relation,
    Unique,
)
from quorlite.query.schema.orderings import replica_indexes, searchable_indexes

_ENTRY_COLUMNS = (Column("BLOB"), Column("INTEGER"))
# A stored row has four columns of its own, and SQLite allows 2,000.
MOST_SLOTS = 1990
# This names an INTEGER PRIMARY KEY, which has no index in SQLite.
PRIMARY_KEY = "the primary key"
# This names the constraint on a hidden rowid. No user's index can begin so.
_UNIQUE_ROWID = "sqlite_rowid"
# A relation records these fields, which its definition does not give.
_NOT_IN_SQL = (
    "derivation",
    "tallies",
    "built_by",
    "rebuilding",
    "disabled",
    "numbering",
    "first_id",
)


@dataclass(frozen=True)
class TablePlacement:
    """Says which shards a table goes in. With no `shard_key`, the primary key is used."""

    shards: tuple[int, ...]
    shard_key: Sequence[str] = ()
    stated: tuple[str, ...] | None = None


class ShardKeyDropped(Exception):
    """Means that a table must be moved before it can lose a column, which is in its shard key."""

    def __init__(self, relation: Relation) -> None:
        self.relation = relation


def affinity_of(declared: str, strict: bool) -> str:
    """Return the affinity that SQLite gives a column of this declared type."""
    declared = folded(declared)
    if "int" in declared:
        return "INTEGER"
    if any(word in declared for word in ("char", "clob", "text")):
        return "TEXT"
    if "blob" in declared or not declared or (strict and declared == "any"):
        return "BLOB"
    return "REAL" if any(word in declared for word in ("real", "floa", "doub")) else "NUMERIC"


class Introspector:
    """Builds a `Relation` from a table that exists on a connection.

    Use it on a worker's thread, inside a SQLite transaction that is then rolled back.
    """

    def __init__(
        self, connection: apsw.Connection, revision: int, new_id: Callable[[], int]
    ) -> None:
        self._execute = connection.execute
        self._connection = connection
        self._revision = revision
        self._new_id = new_id

    def describe(
        self,
        name: str,
        sql: str,
        before: Relation | TablePlacement,
        moved: TablePlacement | None = None,
        unique_rowids: bool = False,
    ) -> Relation:
        """Describe a table, given its relation before this change or, if it is new, its placement.

        An existing table keeps its id, key and slots, so no stored row has to be rewritten. One
        that is `moved` keeps only its slots. With `unique_rowids`, a hidden rowid gets entries.
        """
        earlier = before if isinstance(before, Relation) else None
        before, kept = moved or before, None if moved else earlier
        [(without_rowid, strict)] = self._execute(
            "SELECT wr, strict FROM pragma_table_list(?) WHERE schema = 'main'", (name,)
        )
        listed = self._execute("SELECT * FROM pragma_table_xinfo(?)", (name,)).fetchall()
        fields, columns = self._fields(name, sql, listed, strict, earlier)
        declared = len(fields)
        indexes = indexes_of(self._connection, name, fields)
        primary = next((index.parts for index in indexes if index.primary), ())
        aliases = [field for field, row in zip(fields, listed, strict=True) if row[5]]
        rowid_slot = None
        if aliases and not primary:
            rowid_slot = aliases[0].slot
        elif not without_rowid:
            rowid_slot = earlier.rowid_slot if earlier else len(columns)
            assert rowid_slot is not None
            fields.append(Field(_rowid_name(name, fields), rowid_slot, "INTEGER", "BINARY", True))
            columns += [] if earlier else [Column("INTEGER")]
        if len(columns) > MOST_SLOTS:
            raise Unsupported(
                f"A table may have had {MOST_SLOTS:,} columns, dropped ones included."
            )
        if not primary:
            assert rowid_slot is not None
            primary = (KeyPart(rowid_slot, "BINARY"),)
            terms, spelled = (Term(rowid_slot),), (quoted((aliases or fields[-1:])[0].name),)
            indexes.append(DeclaredIndex(PRIMARY_KEY, bool(aliases), True, terms, spelled))

        if isinstance(before, Relation):
            key, shard_parts = before.key, before.shard_parts
            if not {part.slot for part in key} <= {field.slot for field in fields}:
                raise ShardKeyDropped(before)
        else:
            key, shard_parts = _key(name, fields[:declared], primary, before.shard_key)
        if unique_rowids or (kept and any(each.name == _UNIQUE_ROWID for each in kept.uniques)):
            terms, spelled = (Term(rowid_slot),), (quoted(fields[-1].name),)
            indexes.append(DeclaredIndex(_UNIQUE_ROWID, True, False, terms, spelled))
        words = {token.keyword for token in walk(tokenize(sql))}
        computes = any(f.slot == GENERATED for f in fields) or any(i.computes for i in indexes)
        relation = Relation(
            name=name,
            table=Table(
                id=kept.table.id if kept else self._new_id(),
                columns=tuple(columns),
                revision=self._revision,
                reindexed=earlier.table.reindexed if earlier else 0,
            ),
            shards=before.shards,
            fields=tuple(fields),
            declared=declared,
            rowid_slot=rowid_slot,
            key=key,
            shard_parts=shard_parts,
            uniques=self._uniques(indexes, key, kept),
            required=_required(fields, indexes, rowid_slot, computes),
            computes=computes,
            numbering=Numbering(),
            has_checks="CHECK" in words,
            autoincrement="AUTOINCREMENT" in words,
            stated=before.stated,
        )
        searchable = searchable_indexes(relation, indexes)
        table = replace(relation.table, indexes=replica_indexes(searchable))
        relation = replace(relation, table=table, indexes=searchable)
        if earlier is None:
            return relation
        return replace(relation, **{name: getattr(earlier, name) for name in _NOT_IN_SQL})

    def _fields(
        self, name: str, sql: str, listed: list[Any], strict: bool, earlier: Relation | None
    ) -> tuple[list[Field], list[Column]]:
        """Return the declared fields, and the stored columns with a slot added for each new one."""
        columns = list(earlier.table.columns) if earlier else []
        renamed = earlier is not None and earlier.declared == len(listed)
        clauses = TableText(sql).of_kind("AS") if any(row[6] for row in listed) else []
        expressions = {clause.column: source_text(sql, clause.operand) for clause in clauses}
        fields = []
        for row in listed:
            place, column, declared, not_null, _, _, generated = row
            affinity = affinity_of(declared, strict)
            collation = self._connection.column_metadata("main", name, column)[1].upper()
            if generated:
                slot = GENERATED
            elif earlier and renamed:
                slot = earlier.fields[place].slot
            elif earlier and folded(column) in earlier.declared_names:
                slot = earlier.declared_names[folded(column)].slot
            else:
                slot = len(columns)
                comparable = collation != DISABLED_COLLATION
                columns.append(Column(affinity, collation if comparable else "BINARY"))
            expression = expressions.get(folded(column), "")
            fields.append(Field(column, slot, affinity, collation, bool(not_null), expression))
        return fields, columns

    def _uniques(
        self, indexes: list[DeclaredIndex], key: tuple[KeyPart, ...], earlier: Relation | None
    ) -> tuple[Unique, ...]:
        """Give each unique index a hidden table, which is the one that it had before, if any."""
        kept = (
            {u.parts or _stable_name(u.name): u.table for u in earlier.uniques} if earlier else {}
        )
        uniques: dict[object, Unique] = {}
        for index in indexes:
            parts = () if index.computes else index.parts
            # A primary key that takes in the shard key is the key of the rows themselves.
            if not index.unique or (index.primary and set(key) <= set(parts)):
                continue
            identity = parts or _stable_name(index.name)
            table = kept.get(identity) or Table(self._new_id(), _ENTRY_COLUMNS, (), self._revision)
            unique = Unique(table, index.name, parts)
            if index.computes:
                collations = tuple(term.collation for term in index.terms)
                terms = ", ".join(index.spelled)
                unique = replace(unique, terms=terms, collations=collations, where=index.where)
            uniques.setdefault(identity, unique)
        return tuple(uniques.values())


def _stable_name(index: str) -> str:
    """Give an index a name that renaming its table does not change."""
    return re.sub(r"(?s)^(sqlite_autoindex_).*_", r"\1", index)


def _rowid_name(table: str, fields: list[Field]) -> str:
    taken = {folded(field.name) for field in fields}
    for name in ROWID_NAMES:
        if name not in taken:
            return name
    raise Unsupported(f"{table} has columns named rowid, _rowid_ and oid; one must be left free.")


def _key(
    table: str, fields: list[Field], primary: tuple[KeyPart, ...], shard_key: Sequence[str]
) -> tuple[tuple[KeyPart, ...], int]:
    """Return the parts of a new table's row key, and how many of them are its shard key."""
    named = {folded(field.name): field for field in fields if field.slot != GENERATED}
    in_primary = {part.slot: part for part in primary}
    leading = []
    for name in dict.fromkeys(shard_key):
        if name not in named:
            raise SqlError(f"shard_key names {name!r}, which is not a stored column of {table}")
        field = named[name]
        leading.append(in_primary.get(field.slot, KeyPart(field.slot, field.collation)))
    key = tuple(dict.fromkeys((*leading, *primary)))
    return key, len(leading) or len(key)


def _required(
    fields: list[Field], indexes: list[DeclaredIndex], rowid_slot: int | None, computes: bool
) -> tuple[int, ...]:
    """Return the slots that must be loaded with real values, whatever a statement reads.

    A filler in any other column breaks no constraint and upsets no expression.
    """
    stored = [field for field in fields if field.slot != GENERATED]
    if computes:
        return tuple(field.slot for field in stored)
    unique = {part.slot for index in indexes if index.unique for part in index.parts}
    return tuple(
        f.slot for f in stored if f.slot == rowid_slot or (f.not_null and f.slot in unique)
    )
